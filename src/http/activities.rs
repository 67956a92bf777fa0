//! The routes by which an outside system ends an activity.

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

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

pub(super) fn routes() -> Router<Node> {
    Router::new()
        .route("/v1/activities/{token}/complete", post(complete))
        .route("/v1/activities/{token}/fail", post(fail))
        .route("/v1/activities/{token}/heartbeat", post(heartbeat))
}

/// Returns whether the activity has been cancelled.
async fn report(
    node: Node,
    token: &str,
    headers: HeaderMap,
    verdict: ActivityReport,
) -> Result<bool, Problem> {
    let token: Token = token.parse().map_err(|why| Problem::bad_request("bad_path", why))?;
    Ok(node.workflows().report(token, idempotency_key(&headers)?, verdict).await?)
}

async fn complete(
    State(node): State<Node>,
    Path(token): Path<String>,
    _: NoQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<StatusCode, Problem> {
    report(node, &token, headers, ActivityReport::Completed(payload(&body)?)).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FailureBody {
    error: String,
    #[serde(default)]
    retry: bool,
}

async fn fail(
    State(node): State<Node>,
    Path(token): Path<String>,
    _: NoQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<StatusCode, Problem> {
    let FailureBody { error, retry } = json::fields(&body)?;
    report(node, &token, headers, ActivityReport::Failed { error, is_final: !retry }).await?;
    Ok(StatusCode::ACCEPTED)
}

async fn heartbeat(
    State(node): State<Node>,
    Path(token): Path<String>,
    _: NoQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Json<Value>, Problem> {
    let is_cancelled =
        report(node, &token, headers, ActivityReport::Alive(payload(&body)?)).await?;
    Ok(Json(json!({ "cancelled": is_cancelled })))
}
