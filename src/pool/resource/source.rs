//! What an application's own pool must offer.

use crate::codec::BoxError;

/// An existing pool.
///
/// Its futures run in the context of the [host's runtime](crate::actor::Actors::host_runtime), so
/// the sockets and tasks that they make outlive any scheduler.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a source of resources",
    note = "wrap a pool of deadpool in `Deadpool::new(pool)`, or implement `Source`"
)]
pub trait Source: Send + Sync + 'static {
    /// A resource on loan, which goes back to the pool when it is dropped.
    type Item: Send;

    /// Lends a resource. No more are asked for at once than the size allows.
    fn get(&self) -> impl Future<Output = Result<Self::Item, BoxError>> + Send;

    /// Whether what is behind the pool works. It should not wait for a pooled resource, or a pool
    /// that is merely busy would count as sick.
    fn check(&self) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Makes room for `size` resources, and lets go of idle ones beyond that. It must not block. A
    /// pool that cannot be resized can do nothing here, if it was built for the largest size.
    fn resize(&self, size: usize);
}
