//! The routes that begin, follow and cancel the drain of a node.

use std::convert::Infallible;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;

use super::{
    problem::Problem,
    request::{NoQuery, Path, Query},
};
use crate::{
    cluster::Drain,
    ids::NodeName,
    node::Node,
    shard::{DrainError, DrainState, DrainStatus},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct DrainQuery {
    allow_fewer_replicas: bool,
    follow: bool,
}

pub(super) async fn begin(
    State(node): State<Node>,
    Path(name): Path<NodeName>,
    Query(options): Query<DrainQuery>,
) -> Result<Response, Problem> {
    let drain = node.begin_drain(&name, options.allow_fewer_replicas).await?;
    Ok(match options.follow {
        false => (StatusCode::ACCEPTED, Json(drain.status())).into_response(),
        true => {
            let content_type = [(CONTENT_TYPE, "application/x-ndjson")];
            (StatusCode::ACCEPTED, content_type, follow(drain)).into_response()
        }
    })
}

pub(super) async fn status(
    State(node): State<Node>,
    Path(name): Path<NodeName>,
    _: NoQuery,
) -> Result<Json<DrainStatus>, Problem> {
    Ok(Json(node.drain_status(&name).await?))
}

pub(super) async fn cancel(
    State(node): State<Node>,
    Path(name): Path<NodeName>,
    _: NoQuery,
) -> Result<Json<DrainStatus>, Problem> {
    Ok(Json(node.cancel_drain(&name).await?))
}

/// Streams the status, one line at a time. A client that polled would miss the end when it drains the node that it
/// asks, while an answer that is under way is finished before the node stops.
fn follow(drain: Drain) -> Body {
    let first = json!(drain.status());
    let later = stream::unfold(Some(drain), async |drain| {
        let mut drain = drain.filter(|it| it.status().state == DrainState::Draining)?;
        Some(match drain.refresh().await {
            Ok(status) => (json!(status), Some(drain)),
            Err(error) => (json!({ "error": error.to_string() }), None),
        })
    });
    let lines = stream::iter([first]).chain(later);
    Body::from_stream(lines.map(|line| Ok::<_, Infallible>(format!("{line}\n"))))
}

impl From<DrainError> for Problem {
    fn from(error: DrainError) -> Self {
        let (status, code) = match error {
            DrainError::UnknownNode { .. } => (StatusCode::NOT_FOUND, "unknown_node"),
            DrainError::LastNode(_) => (StatusCode::CONFLICT, "last_node"),
            DrainError::TooFewNodes { .. } => (StatusCode::CONFLICT, "too_few_nodes"),
            DrainError::AlreadyRemoved(_) => (StatusCode::CONFLICT, "already_removed"),
            DrainError::Cancelled(_) => (StatusCode::CONFLICT, "cancelled"),
            DrainError::NoMajority(_) => (StatusCode::GATEWAY_TIMEOUT, "no_majority"),
        };
        Self::new(status, code, error)
    }
}
