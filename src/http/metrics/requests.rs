//! Times every request, for the histogram and for the node's recent traffic.

use std::sync::Arc;

use axum::{
    extract::{MatchedPath, Request, State},
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::page::MetricsPage;
use crate::{
    actor::LatencyCounts,
    collections::VecMap,
    http::{request::waits, server::Refusals},
    node::Node,
};

/// The routes that do an application's work. Probes, scrapes and operators' requests would only
/// blur its figures. A host may have put a prefix before them.
const WORK_ROUTES: [&str; 5] =
    ["/v1/cache/{", "/v1/pools/{", "/v1/entities/{", "/v1/workflows/{", "/v1/activities/{"];

/// The labels of one series.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct SeriesKey {
    /// The route's pattern.
    route: String,
    /// `None` if the client left before the answer.
    status: Option<StatusCode>,
}

#[derive(Clone)]
pub(crate) struct Requests {
    node: Node,
    latencies: Arc<Mutex<VecMap<SeriesKey, LatencyCounts>>>,
}

impl Requests {
    pub(crate) fn new(node: &Node) -> Self {
        Self { node: node.clone(), latencies: Arc::default() }
    }

    pub(super) fn add_to(&self, page: &mut MetricsPage) {
        let series = |(key, times): (&SeriesKey, &LatencyCounts)| {
            let status = key.status.as_ref().map_or("abandoned", StatusCode::as_str);
            (vec![("route", key.route.clone()), ("status", status.into())], times.read())
        };
        let all = self.latencies.lock().iter().map(series).collect();
        page.histogram("http_request_seconds", "The time from request to answer", all);
    }

    fn begin(&self, route: String, is_work: bool) -> TimedRequest<'_> {
        let key = SeriesKey { route, status: None };
        TimedRequest { requests: self, key, is_work, start: Instant::now() }
    }
}

/// Counts a request when it is dropped, so that a node whose clients all give up does not look
/// idle.
struct TimedRequest<'a> {
    requests: &'a Requests,
    key: SeriesKey,
    is_work: bool,
    start: Instant,
}

impl TimedRequest<'_> {
    fn end(mut self, status: StatusCode) {
        self.key.status = Some(status);
    }
}

impl Drop for TimedRequest<'_> {
    fn drop(&mut self) {
        let Requests { node, latencies } = self.requests;
        let latency = self.start.elapsed();
        let status = self.key.status.map(|it| it.as_u16());
        // Strangers, who are refused at once, must not improve the figures.
        if self.is_work && !matches!(status, Some(401 | 403)) {
            let has_failed = matches!(status, None | Some(429 | 500..));
            node.layers().recent.requests.record(latency, has_failed);
        }
        let key = std::mem::take(&mut self.key);
        latencies.lock().entry(key).or_insert_with(LatencyCounts::new).record(latency, 1);
    }
}

pub(crate) async fn count(
    State(requests): State<Requests>,
    request: Request,
    next: Next,
) -> Response {
    for _ in 0..request.extensions().get::<Refusals>().map_or(0, Refusals::take) {
        requests.begin("none".into(), true).end(StatusCode::SERVICE_UNAVAILABLE);
    }
    let route = request.extensions().get::<MatchedPath>().map_or("none", MatchedPath::as_str);
    let waits = waits(request.uri());
    let is_work = !waits && WORK_ROUTES.iter().any(|work| route.contains(work));
    let route = if waits { format!("{route}?wait") } else { route.to_owned() };
    let timed = requests.begin(route, is_work);
    let response = next.run(request).await;
    timed.end(response.status());
    response
}
