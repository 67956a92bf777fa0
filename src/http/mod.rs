//! A node's HTTP API: health, metrics, the cluster's state, the cache, and calls in JSON.
//!
//! Any node answers any request. Errors are RFC 9457 problem documents.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let mut config = greenroom::Config::default();
//! # config.node.data_dir = folder.path().into();
//! # config.node.listen.set_port(0);
//! # config.http.listen.set_port(0);
//! # let stop = async {};
//! use greenroom::{Node, http};
//!
//! let listener = tokio::net::TcpListener::bind(config.http.listen).await?;
//! let node = Node::builder(config).start().await?;
//! http::serve(listener, http::router(node.clone()), stop).await;
//! node.shutdown().await?;
//! # Ok(())
//! # }
//! ```

mod backup;
mod cache;
mod calls;
mod cluster;
mod conditions;
mod dashboard;
mod drain;
mod jobs;
mod metrics;
mod plan;
mod problem;
mod request;
mod scaling;
mod server;
mod workflows;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, Uri},
    middleware::from_fn_with_state,
    routing::{any, get, post},
};

pub use self::server::serve;
use self::{metrics::Requests, problem::Problem};
use crate::node::Node;

/// All routes of `node`'s API. An application can merge its own into it, or nest it in theirs.
///
/// It authenticates nobody, so serve it on loopback only.
pub fn router(node: Node) -> Router {
    let requests = Requests::new();
    let body_limit = usize::try_from(node.config().http.body_limit).unwrap_or(usize::MAX);
    Router::new()
        .route("/healthz", get(cluster::health))
        .route("/readyz", get(cluster::readiness))
        .route("/metrics", get(metrics::scrape).with_state((node.clone(), requests.clone())))
        .route("/v1/cluster", get(cluster::status))
        .route("/v1/scaling/decisions", get(cluster::decisions))
        .route(
            "/v1/nodes/{name}/drain",
            get(drain::status).post(drain::begin).delete(drain::cancel),
        )
        .route("/v1/backup", post(backup::take))
        .route("/v1/cache/", any(cache::no_key))
        .route("/v1/cache/{*key}", get(cache::get).put(cache::put).delete(cache::delete))
        .route("/v1/pools", get(cluster::pools))
        .route("/v1/pools/{pool}/{message}", post(calls::pool))
        .route("/v1/entities/{type}/{id}/{message}", post(calls::entity))
        .merge(dashboard::files())
        .merge(dashboard::routes())
        .merge(jobs::routes())
        .merge(plan::routes())
        .merge(scaling::routes())
        .merge(workflows::routes())
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(DefaultBodyLimit::disable())
        .layer(from_fn_with_state(body_limit, request::read_whole))
        .layer(from_fn_with_state(requests, metrics::count))
        .with_state(node)
}

async fn no_route(uri: Uri) -> Problem {
    let detail = format!(
        "there is no route {:?}; the routes are /healthz, /readyz, /metrics, /v1/cluster, \
         /v1/cache/{{key}}, /v1/queues, /v1/pools, /v1/pools/{{pool}}/{{message}}, \
         /v1/entities/{{type}}/{{id}}/{{message}}, /v1/workflows/{{type}}/{{id}}, \
         /v1/nodes/{{name}}/drain, /v1/backup, \
         /v1/plan, /v1/plan/history and /v1/scaling/decisions",
        uri.path()
    );
    Problem::new(StatusCode::NOT_FOUND, "no_route", detail)
}

async fn wrong_method(method: Method) -> Problem {
    let detail = format!("this route does not take {method}; the Allow header says what it takes");
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", detail)
}
