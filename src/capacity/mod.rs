//! Capacity planning: a history of load, forecasts from it, and what runs out first.
//!
//! A [`History`] comes from [`Node::load_history`](crate::Node::load_history) or from CSV.
//! [`Node::plan`](crate::Node::plan) forecasts a running cluster's against its own limits.
//!
//! A history has one series for each measure, summed over the cluster:
//!
//! | Measure | Unit |
//! |---|---|
//! | `load` | Messages handled in a second |
//! | `cpu` | Busy schedulers |
//! | `memory` | Resident bytes |
//! | `actors` | Live actors |
//! | `pool:NAME` | Busy workers of a worker pool |
//! | `resource:NAME` | Resources in use of a resource pool |
#![cfg(feature = "forecast")]

mod backtest;
mod forecast;
mod history;
mod horizon;
mod import;
mod journal;
mod measure;
mod plan;
mod reading;
mod recorder;
#[cfg(test)]
mod tests;

pub use self::{
    backtest::{Accuracy, Score},
    history::History,
    horizon::{Horizon, Refresh},
    import::{CsvError, CsvOptions, DateOrder, DecimalMark},
    plan::{Assumptions, Estimate, Outlook, Plan, Shortage},
};
#[cfg(feature = "cli")]
pub(crate) use self::{history::date, measure::MEMORY};
pub(crate) use self::{reading::Gauges, recorder::Recorder};

/// Why there is no plan. Too little history is no error: the [`Plan`] says so.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the [`Assumptions`] cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The node cannot do the work now: it is stopping, or busy with other plans.
    #[error("{0}")]
    Unavailable(String),
}
