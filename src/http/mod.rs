//! A node's HTTP API: health, metrics, the cluster's state, the cache, and calls in JSON.
//!
//! Any node answers any request. Errors are RFC 9457 problem documents. In your own axum
//! handlers, a [`CallError`](crate::actor::CallError) and the errors of the cache and of workflows
//! give the same answers: return [`axum::response::Result`], and use `?`.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let config = greenroom::Config::standalone(&folder);
//! # let stop = async {};
//! use greenroom::{Node, http};
//!
//! let server = http::Server::bind(&config.http).await?;
//! let node = Node::builder(config).start().await?;
//! server.serve(http::router(node.clone()), stop).await;
//! node.shutdown().await?;
//! # Ok(())
//! # }
//! ```

mod access;
mod activities;
mod backup;
mod body;
mod cache;
mod calls;
mod cluster;
mod conditions;
mod dashboard;
mod drain;
mod errors;
mod health;
mod jobs;
mod json;
mod limits;
mod metrics;
mod openapi;
pub(crate) mod parked;
mod party;
mod places;
#[cfg(feature = "forecast")]
mod plan;
mod problem;
pub(crate) mod repeats;
pub(crate) mod request;
mod scaling;
mod server;
pub(crate) mod tls;
mod trace;
mod workflows;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, Uri},
    middleware::{from_fn, from_fn_with_state, map_response_with_state},
    routing::{any, get, post},
};

#[cfg(feature = "cli")]
pub(crate) use self::metrics::DroppedLogLines;
pub use self::server::{BindError, Server};
use self::{
    access::Access,
    limits::RequestLimits,
    metrics::Requests,
    problem::{Problem, RetrySafety},
};
use crate::node::Node;

/// All routes of `node`'s API, to serve with a [`Server`] or to nest in an application's router.
///
/// It asks for the token and keeps the limits on requests that `node`'s `[http]` section sets,
/// wherever it is mounted. Routes that an application adds to it get neither. Without a token it
/// authenticates nobody, so serve it on loopback only.
pub fn router(node: Node) -> Router {
    let config = &node.config().http;
    let requests = Requests::new(&node);
    // From the outside in. One call of `layer` boxes each route once.
    let layers = (
        from_fn_with_state(Arc::new(Access::new(config)), access::guard),
        from_fn_with_state(Arc::new(RequestLimits::new(&node)), limits::admit),
        from_fn_with_state(node.actors().env().clone(), trace::follow),
        from_fn(repeats::advise),
        DefaultBodyLimit::disable(),
    );
    let guarded = guarded_routes(&node, &requests)
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(layers);
    open_routes()
        .method_not_allowed_fallback(wrong_method)
        .merge(guarded)
        .layer(from_fn_with_state(requests, metrics::count))
        .with_state(node)
}

/// They need no token, read no body, and count against no limit.
fn open_routes() -> Router<Node> {
    Router::new()
        .route("/healthz", get(health::liveness))
        .route("/readyz", get(health::readiness))
        .merge(dashboard::files())
}

/// Tests read the routes from the router itself, so a new one must be guarded, and must be in
/// `openapi.json`.
fn guarded_routes(node: &Node, requests: &Requests) -> Router<Node> {
    let heeds_key = map_response_with_state(RetrySafety::SameKey, repeats::mark);
    let routes = Router::new();
    #[cfg(feature = "forecast")]
    let routes = routes.merge(plan::routes());
    routes
        .route("/metrics", get(metrics::scrape).with_state((node.clone(), requests.clone())))
        .route("/v1/openapi.json", get(openapi::document))
        .route("/v1/cluster", get(cluster::status))
        .route("/v1/health", get(health::judge))
        .route(
            "/v1/nodes/{name}/drain",
            get(drain::status)
                .post(drain::begin)
                .delete(drain::cancel)
                .route_layer(map_response_with_state(RetrySafety::Safe, repeats::mark)),
        )
        .route("/v1/backup", post(backup::take))
        .route("/v1/cache/", any(cache::no_key))
        .route("/v1/cache/{*key}", get(cache::get).put(cache::put).delete(cache::delete))
        .route("/v1/pools", get(cluster::pools))
        .route("/v1/pools/{pool}/{message}", post(calls::pool))
        .route("/v1/entities/{type}/{id}/{message}", post(calls::entity))
        .merge(activities::routes().route_layer(heeds_key.clone()))
        .merge(dashboard::routes())
        .merge(jobs::routes())
        .merge(parked::routes().route_layer(heeds_key.clone()))
        .merge(scaling::routes())
        .merge(workflows::routes().route_layer(heeds_key))
}

async fn no_route(uri: Uri) -> Problem {
    let detail = format!("there is no route {:?}; /v1/openapi.json lists them", uri.path());
    Problem::new(StatusCode::NOT_FOUND, "no_route", detail)
}

async fn wrong_method(method: Method) -> Problem {
    let detail = format!("this route does not take {method}; the Allow header says what it takes");
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", detail)
}
