//! What every service on a shard is built on.

mod admission;

pub(crate) use self::admission::{Admitted, Leased, LedShards};
