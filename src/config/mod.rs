//! The sections of a node's [`Config`].
//!
//! A field has the name of its key in the file. The other sections are
//! [`actor::Config`](crate::actor::Config), [`entity::Config`](crate::entity::Config),
//! [`cache::Config`](crate::cache::Config) and [`architect::Config`](crate::architect::Config).

mod architect;
mod check;
mod cluster;
mod document;
mod error;
#[cfg(test)]
mod fuzz;
mod http;
mod load;
mod log;
mod node;
pub(crate) mod root;

#[cfg(any(test, feature = "sim"))]
pub(crate) use self::document::Document;
pub use self::{
    cluster::ClusterConfig,
    error::ConfigError,
    http::HttpConfig,
    log::{LogConfig, LogFormat},
    node::NodeConfig,
};
pub(crate) use self::{load::Settings, node::AdvertisedHost, root::Config};
pub use crate::codec::Secret;
