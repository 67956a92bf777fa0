//! The sections of a node's [`Config`](crate::Config).
//!
//! A field has the name of its key in the file. The other sections are
//! [`actor::Config`](crate::actor::Config), [`entity::Config`](crate::entity::Config),
//! [`cache::Config`](crate::cache::Config) and [`architect::Config`](crate::architect::Config).

pub use crate::{
    codec::Secret,
    node::{ClusterConfig, ConfigError, HttpConfig, LogConfig, LogFormat, NodeConfig},
};
