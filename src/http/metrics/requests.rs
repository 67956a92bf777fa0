//! Times every request, for the histogram and for the node's recent traffic.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::{MatchedPath, Request, State},
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Sheet;
use crate::{
    actor::LatencyCounts,
    http::{request::waits, server::Refusals},
    node::Node,
};

/// The routes that do an application's work. Probes, scrapes and operators' requests would only
/// blur its figures. A host may have put a prefix before them.
const WORK: [&str; 5] =
    ["/v1/cache/{", "/v1/pools/{", "/v1/entities/{", "/v1/workflows/{", "/v1/activities/{"];

/// A route's pattern and a status. There is none if the client left before the answer.
type Key = (String, Option<StatusCode>);

#[derive(Clone)]
pub(in crate::http) struct Requests(Arc<(Node, Mutex<BTreeMap<Key, LatencyCounts>>)>);

impl Requests {
    pub(in crate::http) fn new(node: &Node) -> Self {
        Self(Arc::new((node.clone(), Mutex::default())))
    }

    pub(super) fn add_to(&self, sheet: &mut Sheet) {
        let series = |((route, status), times): (&Key, &LatencyCounts)| {
            let status = status.as_ref().map_or("abandoned", StatusCode::as_str);
            (vec![("route", route.clone()), ("status", status.into())], times.read())
        };
        let all = self.0.1.lock().iter().map(series).collect();
        sheet.histogram("http_request_seconds", "The time from request to answer", all);
    }
}

/// Counts a request when it is dropped, so that a node whose clients all give up does not look idle.
struct Underway {
    requests: Requests,
    key: Key,
    is_work: bool,
    start: Instant,
}

impl Drop for Underway {
    fn drop(&mut self) {
        let (node, times) = &*self.requests.0;
        let latency = self.start.elapsed();
        let status = self.key.1.map(|it| it.as_u16());
        // Strangers, who are refused at once, must not improve the figures.
        if self.is_work && !matches!(status, Some(401 | 403)) {
            node.traffic().record(latency, matches!(status, None | Some(429 | 500..)));
        }
        let key = std::mem::take(&mut self.key);
        times.lock().entry(key).or_insert_with(LatencyCounts::new).record(latency, 1);
    }
}

pub(in crate::http) async fn count(
    State(requests): State<Requests>,
    request: Request,
    next: Next,
) -> Response {
    for _ in 0..request.extensions().get::<Refusals>().map_or(0, Refusals::take) {
        let key = ("none".to_owned(), Some(StatusCode::SERVICE_UNAVAILABLE));
        drop(Underway { requests: requests.clone(), key, is_work: true, start: Instant::now() });
    }
    let route = request.extensions().get::<MatchedPath>().map_or("none", MatchedPath::as_str);
    let waits = waits(request.uri());
    let is_work = !waits && WORK.iter().any(|work| route.contains(work));
    let key = (if waits { format!("{route}?wait") } else { route.to_owned() }, None);
    let mut underway = Underway { requests, key, is_work, start: Instant::now() };
    let response = next.run(request).await;
    underway.key.1 = Some(response.status());
    drop(underway);
    response
}
