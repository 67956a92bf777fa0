//! Continues the trace of a request that has one.

use axum::{
    extract::{MatchedPath, Request, State},
    http::HeaderMap,
    middleware::Next,
    response::Response,
};

use crate::{
    env::SharedEnv,
    trace::{self, TraceContext},
};

pub(super) async fn follow(State(env): State<SharedEnv>, request: Request, next: Next) -> Response {
    let step = context(request.headers()).map(|caller| {
        let route = request.extensions().get::<MatchedPath>().map_or("none", MatchedPath::as_str);
        trace::step!(&caller, env.random(), "request", method = %request.method(), route)
    });
    trace::within(step, next.run(request)).await
}

/// The standard has a malformed or repeated `traceparent` ignored, and its `tracestate` with it.
fn context(headers: &HeaderMap) -> Option<TraceContext> {
    let mut parents = headers.get_all("traceparent").iter();
    let parent = parents.next().filter(|_| parents.next().is_none())?;
    let context: TraceContext = parent.to_str().ok()?.parse().ok()?;
    let states = headers.get_all("tracestate").iter().filter_map(|it| it.to_str().ok());
    Some(context.with_state(&states.collect::<Vec<_>>().join(",")))
}
