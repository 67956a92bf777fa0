//! The routes that judge this node, and the whole cluster.

use std::time::Duration;

use axum::{Json, extract::State};
use serde::Deserialize;

use super::{
    Problem,
    request::{Query, bad_parameter, duration},
};
use crate::{cluster::health::Health, node::Node, status::TRAFFIC_WINDOW_MAX as WINDOW_MAX};

const WINDOW_DEFAULT: Duration = Duration::from_secs(60);
const WINDOW_MIN: Duration = Duration::from_secs(1);

/// The node has long lost its leases by then, and a restart costs nothing more.
const STALLED_AFTER: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    window: Option<String>,
    probe: bool,
}

pub(super) async fn liveness(State(node): State<Node>) -> Result<&'static str, Problem> {
    if node.layers().has_stopped() {
        return Err(Problem::unavailable("stopped", "the node has stopped"));
    }
    let stalled = node.layers().shards.stalled_for();
    if stalled > STALLED_AFTER {
        let why = format!("the node's main thread has been blocked for {}s", stalled.as_secs());
        return Err(Problem::unavailable("stalled", why));
    }
    Ok("ok\n")
}

pub(super) async fn readiness(State(node): State<Node>) -> Result<&'static str, Problem> {
    let ready = node.ready(Duration::ZERO).await;
    ready.map(|()| "ready\n").map_err(|why| Problem::unavailable("not_ready", why))
}

/// 200 whatever the verdict: one node's loss must not make a balancer drop all the others.
pub(super) async fn judge(
    State(node): State<Node>,
    Query(Options { window, probe }): Query<Options>,
) -> Result<Json<Health>, Problem> {
    let window = duration("window", window.as_deref())?.unwrap_or(WINDOW_DEFAULT);
    if !(WINDOW_MIN..=WINDOW_MAX).contains(&window) {
        return Err(bad_parameter("window", format!("use {WINDOW_MIN:?} to {WINDOW_MAX:?}")));
    }
    Ok(Json(node.health(window, probe).await))
}
