//! The routes of capacity planning.

use axum::Router;

use crate::node::Node;

#[cfg(not(feature = "forecast"))]
pub(super) fn routes() -> Router<Node> {
    Router::new()
}

#[cfg(feature = "forecast")]
pub(super) fn routes() -> Router<Node> {
    use axum::routing::get;

    Router::new()
        .route("/v1/plan", get(handlers::plan))
        .route("/v1/plan/history", get(handlers::history))
}

#[cfg(feature = "forecast")]
mod handlers {
    use axum::{Json, extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
    use serde::Deserialize;

    use crate::{
        capacity::{Error, Plan},
        http::{
            Problem,
            request::{NoQuery, Query},
        },
        node::Node,
    };

    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    pub(super) struct WhatIf {
        growth: Option<f64>,
    }

    pub(super) async fn plan(
        State(node): State<Node>,
        Query(WhatIf { growth }): Query<WhatIf>,
    ) -> Result<Json<Plan>, Problem> {
        node.plan(growth.unwrap_or(1.0)).await.map(Json).map_err(problem)
    }

    pub(super) async fn history(
        State(node): State<Node>,
        _: NoQuery,
    ) -> Result<impl IntoResponse, Problem> {
        let history = node.load_history().await.map_err(problem)?;
        Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8")], history.to_csv()))
    }

    fn problem(error: Error) -> Problem {
        match error {
            Error::Invalid(_) => Problem::bad_request("bad_query", error),
            Error::Unavailable(_) => Problem::unavailable("no_plan", error),
        }
    }
}
