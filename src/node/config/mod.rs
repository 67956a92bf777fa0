//! A node's configuration.

mod load;

pub use self::load::ConfigError;
