//! A simulated world for the production node code: one thread, virtual time.

mod env;
mod store;

pub(crate) use self::env::Simulated;
pub(crate) use self::store::SimDisk;
