//! A node: its configuration, its root supervisor and the builder that starts it.

mod config;

pub use self::config::ConfigError;
