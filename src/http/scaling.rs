//! The routes of the architect.

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use serde_json::{Value, json};

use super::{
    problem::Problem,
    request::{NoQuery, Path},
};
use crate::{
    architect::{ApprovalError, Decision},
    ids::NodeName,
    membership::Liveness,
    node::Node,
};

pub(super) fn routes() -> Router<Node> {
    Router::new()
        .route("/v1/scaling", get(overview))
        .route("/v1/scaling/decisions", get(decisions))
        .route("/v1/scaling/decisions/{node}/{id}/approve", post(approve))
}

async fn overview(State(node): State<Node>, _: NoQuery) -> Json<Value> {
    let config = &node.config().architect;
    Json(json!({
        "live_nodes": node.count_nodes(Liveness::Live),
        "desired_nodes": node.desired_nodes(),
        "mode": config.mode,
        "off": config.off,
        "recommend": config.recommend,
        "apply": config.apply,
    }))
}

async fn decisions(State(node): State<Node>, _: NoQuery) -> Json<Vec<Decision>> {
    Json(node.decisions().await)
}

async fn approve(
    State(node): State<Node>,
    Path((name, id)): Path<(NodeName, u64)>,
    _: NoQuery,
) -> Result<(StatusCode, Json<Decision>), Problem> {
    Ok((StatusCode::ACCEPTED, Json(node.approve(&name, id).await?)))
}

impl From<ApprovalError> for Problem {
    fn from(error: ApprovalError) -> Self {
        let (status, code) = match error {
            ApprovalError::Unknown { .. } => (StatusCode::NOT_FOUND, "unknown_decision"),
            ApprovalError::Decided(_) | ApprovalError::Advice => {
                (StatusCode::CONFLICT, "not_approvable")
            }
            ApprovalError::Lapsed => (StatusCode::CONFLICT, "out_of_date"),
            ApprovalError::Unreachable(_) => (StatusCode::GATEWAY_TIMEOUT, "outcome_unknown"),
        };
        Self::new(status, code, error)
    }
}
