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
mod error;
mod estimate;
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
mod stats;
#[cfg(all(test, feature = "cli"))]
mod tests;

#[cfg(feature = "cli")]
pub(crate) use self::{
    backtest::{Accuracy, Score},
    history::date,
    import::CsvOptions,
    measure::MEMORY,
};
pub use self::{
    error::Error,
    estimate::Estimate,
    horizon::{Horizon, Refresh},
    plan::{Outlook, Plan, Shortage},
};
pub(crate) use self::{history::History, plan::Assumptions, reading::Gauges, recorder::Recorder};
