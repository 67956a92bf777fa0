//! Why a route or a health check was refused.

use crate::actor::SpawnError;

/// Why a router was not made, or a pool's health not described.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The specification cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The workers' type has no protocol on this node.
    #[error("{0} has no protocol on this node; give it to the node's builder")]
    NoProtocol(&'static str),
    /// No pool of this name, with a protocol, runs on this node.
    #[error("no pool named {0:?} runs on this node, or its workers have no protocol")]
    UnknownPool(String),
    /// The actor that runs the health check did not start.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}
