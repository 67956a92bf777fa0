//! Why a node did not start, stopped, or is not ready.

use std::sync::Arc;

use crate::{config::ConfigError, membership, shard, storage, transport};

/// Why a node did not start, or stopped by itself.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work.
    #[error(transparent)]
    Config(Arc<ConfigError>),
    /// The application's protocols conflict, or one has a bad name.
    #[error("{0}")]
    Protocol(String),
    /// The data folder cannot be used, or a write to it failed.
    #[error("{0}")]
    Storage(String),
    /// A port cannot be listened on.
    #[error("{0}")]
    Listen(String),
    /// The cluster will not have this node: it is another cluster, the name is in use, the node
    /// was drained, or its release cannot read what is stored.
    #[error("{0}")]
    Refused(String),
    /// A step of [`Builder::on_start`](super::Builder::on_start) failed with this error.
    #[error("the application did not start: {0}")]
    Application(String),
    /// A part of the node has failed beyond repair.
    #[error("{0}")]
    Broken(String),
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::Config(Arc::new(error))
    }
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<transport::Error> for Error {
    fn from(error: transport::Error) -> Self {
        Self::Listen(error.to_string())
    }
}

impl From<membership::Error> for Error {
    fn from(error: membership::Error) -> Self {
        use membership::Error::{Listen, NameInUse, Refused, Stopped};
        match error {
            Listen { .. } => Self::Listen(error.to_string()),
            Refused { .. } | NameInUse { .. } => Self::Refused(error.to_string()),
            Stopped(_) => Self::Broken(error.to_string()),
        }
    }
}

impl From<shard::Error> for Error {
    fn from(error: shard::Error) -> Self {
        use shard::Error::{Broken, NamedLikeMember, StartRefused, Storage, TooOld, Unreadable};
        match error {
            StartRefused(shard::StartRefusal::Removed) | TooOld(_) | NamedLikeMember(_) => {
                Self::Refused(error.to_string())
            }
            Storage(_) | Unreadable(_) | StartRefused(_) => Self::Storage(error.to_string()),
            Broken(_) => Self::Broken(error.to_string()),
        }
    }
}

/// Why a node should get no traffic.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the node is not ready: {0}")]
pub struct NotReady(pub(super) String);
