//! A simulated world for the production node code: one thread, virtual time.

mod env;

pub(crate) use self::env::Simulated;
