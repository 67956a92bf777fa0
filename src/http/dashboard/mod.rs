//! The operator's page.

mod files;

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use serde::Deserialize;

pub(super) use self::files::files;
use super::{
    problem::Problem,
    request::{NoQuery, Path, Query},
};
use crate::{
    cluster::dashboard::{LiveView, SupervisionError},
    ids::NodeName,
    node::{Node, Supervision},
};

/// What the page reads beyond the other routes. They change with the page, and are no API.
pub(super) fn routes() -> Router<Node> {
    Router::new()
        .route("/v1/dashboard/live", get(live))
        .route("/v1/dashboard/supervision/{node}", get(supervision))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LiveQuery {
    /// How far back the samples go. Without it, as far as the nodes remember.
    span_ms: Option<u64>,
}

async fn live(
    State(node): State<Node>,
    Query(LiveQuery { span_ms }): Query<LiveQuery>,
) -> Json<LiveView> {
    Json(node.live_view(span_ms.unwrap_or(u64::MAX)).await)
}

async fn supervision(
    State(node): State<Node>,
    Path(name): Path<NodeName>,
    _: NoQuery,
) -> Result<Json<Supervision>, Problem> {
    node.supervision(&name).await.map(Json).map_err(|error| match error {
        SupervisionError::UnknownNode => {
            let detail = format!("the cluster has no node {name}");
            Problem::new(StatusCode::NOT_FOUND, "unknown_node", detail)
        }
        SupervisionError::NoAnswer => {
            Problem::unavailable("unreachable", format!("node {name} does not answer"))
        }
    })
}
