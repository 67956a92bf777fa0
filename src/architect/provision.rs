//! Whoever adds and removes nodes for the architect.

use std::net::SocketAddr;

use futures_util::future::BoxFuture;

use crate::{codec::BoxError, ids::NodeName};

/// Starts and releases the machines, containers or processes that nodes run in.
///
/// One architect calls it, for one node at a time, but that may be any node's, so give every node
/// one. Its futures run on the [host's runtime](crate::actor::Actors::host_runtime), and
/// are dropped after [`provision_timeout`](super::Config::provision_timeout).
pub trait Provisioner: Send + Sync + 'static {
    /// Starts a node, under the suggested name or another. It need not wait until that has joined.
    /// A node under another name is not given back when it does not help.
    fn add(&self, order: &Provision) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Releases a node that has been drained, and stops by itself; or one that never joined.
    /// After a change of the control shard's leader it may be asked again for the same node.
    fn remove(&self, order: &Provision) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Whether the architect may choose `node` for removal. It must not block.
    fn may_remove(&self, node: &NodeName) -> bool;
}

/// What a [`Provisioner`] is asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provision {
    /// The node to release, or an unused name for a new one. Those begin with `auto-`.
    pub node: NodeName,
    /// The number of nodes that there should be after this step.
    pub nodes: usize,
    /// The members' addresses, for a new node's `cluster.seeds`.
    pub seeds: Vec<SocketAddr>,
}

impl Provision {
    pub(crate) const NAME_PREFIX: &str = "auto-";
}

/// A [`Provisioner`] with its type erased.
pub(crate) trait AnyProvisioner: Send + Sync {
    fn add<'a>(&'a self, order: &'a Provision) -> BoxFuture<'a, Result<(), BoxError>>;

    fn remove<'a>(&'a self, order: &'a Provision) -> BoxFuture<'a, Result<(), BoxError>>;

    fn may_remove(&self, node: &NodeName) -> bool;
}

impl<P: Provisioner> AnyProvisioner for P {
    fn add<'a>(&'a self, order: &'a Provision) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(Provisioner::add(self, order))
    }

    fn remove<'a>(&'a self, order: &'a Provision) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(Provisioner::remove(self, order))
    }

    fn may_remove(&self, node: &NodeName) -> bool {
        Provisioner::may_remove(self, node)
    }
}
