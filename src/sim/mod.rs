//! Chaos that can be replayed: scenarios, a simulated world for the production node code, and
//! the checkers that judge a run.

pub(crate) mod check;
#[cfg(test)]
mod cluster;
#[cfg(test)]
mod env;
pub(crate) mod history;
pub(crate) mod plan;
pub mod report;
pub(crate) mod scenario;
#[cfg(test)]
mod store;
#[cfg(test)]
mod tests;

#[cfg(test)]
pub(crate) use self::{env::Simulated, store::SimDisk};
pub use self::{report::Report, scenario::Scenario};
