//! Capacity planning: a history of load, forecasts from it, and what runs out first.
//!
//! [`Node::plan`](crate::Node::plan) forecasts a running cluster's load against its own limits.
//!
//! A plan has one series for each measure, summed over the cluster:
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

#[cfg(feature = "cli")]
mod backtest;
mod forecast;
mod history;
mod horizon;
#[cfg(feature = "cli")]
mod import;
mod journal;
mod measure;
mod plan;
mod reading;
mod recorder;
#[cfg(all(test, feature = "cli"))]
mod tests;

#[cfg(feature = "cli")]
pub(crate) use self::{
    backtest::{Accuracy, Score},
    history::date,
    import::{CsvOptions, DateOrder, DecimalMark},
    measure::MEMORY,
};
pub(crate) use self::{history::History, plan::Assumptions, reading::Gauges, recorder::Recorder};
pub use self::{
    horizon::{Horizon, Refresh},
    plan::{Estimate, Outlook, Plan, Shortage},
};

/// Why there is no plan. Too little history is no error: the [`Plan`] says so.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The growth or a limit cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The node cannot do the work now: it is stopping, or busy with other plans.
    #[error("{0}")]
    Unavailable(String),
}
