//! `/metrics`: this node's figures, read at each scrape.
//!
//! No label holds anything from a request, so callers cannot add series. The names that the
//! application gives to its pools and the like are bounded by the [`MetricsPage`](page::MetricsPage).

mod actors;
mod cluster;
mod data;
mod logs;
mod page;
mod pools;
mod queues;
mod requests;
mod scrape;
mod waiting;

#[cfg(feature = "cli")]
pub(crate) use self::logs::DroppedLogLines;
pub(super) use self::{
    requests::{Requests, count},
    scrape::scrape,
};
