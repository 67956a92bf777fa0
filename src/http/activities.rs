//! The routes by which an outside system ends an activity.

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::IntoResponse,
    routing::{MethodRouter, post},
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;

use super::{
    json,
    problem::Problem,
    request::{NoQuery, Path, idempotency_key},
    workflows::payload,
};
use crate::{
    node::Node,
    workflow::{ActivityReport, Token},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FailureBody {
    error: String,
    #[serde(default)]
    retry: bool,
}

pub(super) fn routes() -> Router<Node> {
    let complete = route(|body| payload(body).map(ActivityReport::Completed));
    let heartbeat = route(|body| payload(body).map(ActivityReport::Alive));
    let fail = route(|body| {
        let FailureBody { error, retry } = json::fields(body)?;
        Ok(ActivityReport::Failed { error, is_final: !retry })
    });
    Router::new()
        .route("/v1/activities/{token}/complete", complete)
        .route("/v1/activities/{token}/fail", fail)
        .route("/v1/activities/{token}/heartbeat", heartbeat)
}

/// The routes differ only in the report that they read from the body.
fn route(read: fn(&[u8]) -> Result<ActivityReport, Problem>) -> MethodRouter<Node> {
    post(
        move |node: State<Node>, Path::<String>(token), _: NoQuery, headers, body: Bytes| async move {
            let report = read(&body)?;
            let is_heartbeat = matches!(report, ActivityReport::Alive(_));
            let token: Token =
                token.parse().map_err(|why| Problem::bad_request("bad_path", why))?;
            let is_cancelled =
                node.workflows().report(token, idempotency_key(&headers)?, report).await?;
            Ok::<_, Problem>(match is_heartbeat {
                true => Json(json!({ "cancelled": is_cancelled })).into_response(),
                false => StatusCode::ACCEPTED.into_response(),
            })
        },
    )
}
