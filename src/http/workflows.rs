//! Routes of workflows.

use axum::Router;

use crate::node::Node;

pub(super) fn routes() -> Router<Node> {
    Router::new()
}
