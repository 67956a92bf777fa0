//! The routes of capacity planning.

use axum::{
    Json, Router, extract::State, http::header::CONTENT_TYPE, response::IntoResponse, routing::get,
};
use serde::Deserialize;

use super::{
    problem::Problem,
    request::{NoQuery, Query},
};
use crate::{
    capacity::{Error, Plan},
    node::Node,
};

pub(super) fn routes() -> Router<Node> {
    Router::new().route("/v1/plan", get(plan)).route("/v1/plan/history", get(history))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanQuery {
    growth: Option<f64>,
}

async fn plan(
    State(node): State<Node>,
    Query(PlanQuery { growth }): Query<PlanQuery>,
) -> Result<Json<Plan>, Problem> {
    node.plan(growth.unwrap_or(1.0)).await.map(Json).map_err(problem)
}

async fn history(State(node): State<Node>, _: NoQuery) -> Result<impl IntoResponse, Problem> {
    let history = node.load_history().await.map_err(problem)?;
    Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8")], history.to_csv()))
}

fn problem(error: Error) -> Problem {
    match error {
        Error::Invalid(_) => Problem::bad_request("bad_query", error),
        Error::Unavailable(_) => Problem::unavailable("no_plan", error),
    }
}
