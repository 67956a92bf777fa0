//! The routes that list the cluster's nodes, shards and pools.

use axum::{Json, extract::State};

use super::request::NoQuery;
use crate::{
    cluster::{ClusterStatus, PoolStatus},
    node::Node,
};

pub(super) async fn status(State(node): State<Node>, _: NoQuery) -> Json<ClusterStatus> {
    Json(node.cluster_status().await)
}

pub(super) async fn pools(State(node): State<Node>, _: NoQuery) -> Json<Vec<PoolStatus>> {
    Json(node.cluster_pools().await)
}
