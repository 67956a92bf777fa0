//! A simulated world for the production node code: one thread, virtual time.

mod cluster;
mod env;
mod store;
mod tests;

pub(crate) use self::{env::Simulated, store::SimDisk};
