//! `/metrics`: this node's figures, read at each scrape.
//!
//! No label holds anything from a request, so callers cannot add series. The names that the
//! application gives to its pools and the like are bounded by the [`Sheet`].

mod actors;
mod cluster;
mod data;
mod logs;
mod pools;
mod queues;
mod requests;
mod sheet;

use axum::{
    Extension,
    extract::State,
    http::{
        HeaderMap,
        header::{ACCEPT, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use serde::Deserialize;

pub(crate) use self::logs::DroppedLogLines;
pub(super) use self::requests::{Requests, count};
use self::sheet::{Format, Sheet};
use super::request::Query;
use crate::node::Node;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Options {
    /// The queues and the verdict are the only figures for which other nodes are asked.
    queues: Option<bool>,
}

pub(super) async fn scrape(
    State((node, requests)): State<(Node, Requests)>,
    Query(options): Query<Options>,
    dropped: Option<Extension<DroppedLogLines>>,
    headers: HeaderMap,
) -> Response {
    let mut sheet = Sheet::new();
    cluster::add(&mut sheet, &node).await;
    actors::add(&mut sheet, &node);
    pools::add(&mut sheet, &node);
    data::add(&mut sheet, &node);
    if options.queues != Some(false) {
        cluster::add_verdict(&mut sheet, &node).await;
        queues::add(&mut sheet, &node).await;
    }
    requests.add_to(&mut sheet);
    let dropped = dropped.unwrap_or_default().count();
    sheet.counter("dropped_log_lines", "Lines that standard error did not take", dropped);

    let accepted = headers.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let (format, content_type) = match accepted.contains("application/openmetrics-text") {
        true => (Format::OpenMetrics, "application/openmetrics-text; version=1.0.0; charset=utf-8"),
        false => (Format::Prometheus, "text/plain; version=0.0.4; charset=utf-8"),
    };
    ([(CONTENT_TYPE, content_type)], sheet.into_text(format)).into_response()
}
