//! The route: it gathers the figures, and answers in the format that the scraper accepts.

use axum::{
    Extension,
    extract::State,
    http::{
        HeaderMap,
        header::{ACCEPT, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use futures_util::future::join;
use serde::Deserialize;

use super::{
    actors, cluster, data,
    logs::DroppedLogLines,
    page::{Format, MetricsPage},
    pools, queues,
    requests::Requests,
    waiting,
};
use crate::{http::request::Query, node::Node};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    /// The queues and the verdict are the only figures for which other nodes are asked.
    queues: Option<bool>,
}

pub(crate) async fn scrape(
    State((node, requests)): State<(Node, Requests)>,
    Query(options): Query<Options>,
    dropped: Option<Extension<DroppedLogLines>>,
    headers: HeaderMap,
) -> Response {
    let mut page = MetricsPage::new();
    let report = node.layers().add_waiting(node.layers().report());
    let shards = node.layers().shards.counts();
    cluster::add(&mut page, &node, &report, &shards);
    actors::add(&mut page, &node, &report);
    pools::add(&mut page, &node);
    data::add(&mut page, &node, &report);
    waiting::add(&mut page, &node, &report);
    if options.queues != Some(false) {
        let (is_healthy, queues) = join(node.is_healthy(shards), queues::ask(&node, &shards)).await;
        page.gauge("healthy", "1 if any one node can stop now", is_healthy);
        queues::add(&mut page, queues);
    }
    requests.add_to(&mut page);
    let dropped = dropped.unwrap_or_default().count();
    page.counter("dropped_log_lines", "Lines that standard error did not take", dropped);

    let accepted = headers.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let (format, content_type) = match accepted.contains("application/openmetrics-text") {
        true => (Format::OpenMetrics, "application/openmetrics-text; version=1.0.0; charset=utf-8"),
        false => (Format::Prometheus, "text/plain; version=0.0.4; charset=utf-8"),
    };
    ([(CONTENT_TYPE, content_type)], page.into_text(format)).into_response()
}
