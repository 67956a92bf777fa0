//! The routes that report on the node and its cluster.

use std::time::Duration;

use axum::{Json, extract::State};

use super::{Problem, request::NoQuery};
use crate::{
    architect::Decision,
    node::{ClusterStatus, Node, PoolStatus},
};

pub(super) async fn health(State(node): State<Node>) -> Result<&'static str, Problem> {
    match node.has_stopped() {
        true => Err(Problem::unavailable("stopped", "the node has stopped")),
        false => Ok("ok\n"),
    }
}

pub(super) async fn readiness(State(node): State<Node>) -> Result<&'static str, Problem> {
    let ready = node.ready(Duration::ZERO).await;
    ready.map(|()| "ready\n").map_err(|why| Problem::unavailable("not_ready", why))
}

pub(super) async fn status(State(node): State<Node>, _: NoQuery) -> Json<ClusterStatus> {
    Json(node.cluster_status().await)
}

pub(super) async fn pools(State(node): State<Node>, _: NoQuery) -> Json<Vec<PoolStatus>> {
    Json(node.cluster_pools().await)
}

pub(super) async fn decisions(State(node): State<Node>, _: NoQuery) -> Json<Vec<Decision>> {
    Json(node.decisions().await)
}
