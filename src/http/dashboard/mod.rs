//! The operator's page.

use axum::Router;

use crate::node::Node;

/// The page's static files, which need no token.
pub(super) fn files() -> Router<Node> {
    Router::new()
}

/// What the page reads beyond the other routes.
pub(super) fn routes() -> Router<Node> {
    Router::new()
}
