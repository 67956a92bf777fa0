//! The route that judges the whole cluster.

use std::time::Duration;

use axum::{Json, extract::State};
use serde::Deserialize;

use super::{Problem, request::Query};
use crate::{
    codec::units::duration,
    node::{Health, Node, WINDOW_MAX},
};

const WINDOW: Duration = Duration::from_secs(60);
const WINDOW_MIN: Duration = Duration::from_secs(1);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    window: Option<String>,
    probe: bool,
}

/// 200 whatever the verdict: one node's loss must not make a balancer drop all the others.
pub(super) async fn judge(
    State(node): State<Node>,
    Query(Options { window, probe }): Query<Options>,
) -> Result<Json<Health>, Problem> {
    let bad = |why: String| Problem::bad_request("bad_query", format!("`window`: {why}"));
    let window = window.map_or(Ok(WINDOW), |it| duration::parse(&it)).map_err(bad)?;
    if !(WINDOW_MIN..=WINDOW_MAX).contains(&window) {
        return Err(bad(format!("use {WINDOW_MIN:?} to {WINDOW_MAX:?}")));
    }
    Ok(Json(node.health(window, probe).await))
}
