//! Why there is no plan.

/// Why there is no plan. Too little history is no error: the [`Plan`](super::Plan) says so.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The growth or a limit cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The node cannot do the work now: it is stopping, or busy with other plans.
    #[error("{0}")]
    Unavailable(String),
}
