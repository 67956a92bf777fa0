//! The one value that describes a node, and the one place where it is gathered.
//!
//! The cluster's status, its health, the metrics, the dashboard and the architect all start from a
//! [`NodeReport`].

mod report;
mod reporter;
mod traffic;

#[cfg(any(test, feature = "http", feature = "sim"))]
pub(crate) use self::traffic::RequestTally;
#[cfg(feature = "http")]
pub(crate) use self::{report::LoadPoint, reporter::LeaderChange, traffic::TRAFFIC_WINDOW_MAX};
pub(crate) use self::{
    report::{NodeReport, Waiting},
    reporter::{Lookback, ObservedLayers},
};
