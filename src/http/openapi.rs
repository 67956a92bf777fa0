//! Serves the OpenAPI document.

use axum::{
    Json,
    extract::{NestedPath, Request},
};
use serde_json::Value;

use super::request::NoQuery;

const DOCUMENT: &str = include_str!("openapi.json");

/// It names the prefix under which an application has nested the routes.
pub(super) async fn document(_: NoQuery, request: Request) -> Json<Value> {
    let mut document: Value = serde_json::from_str(DOCUMENT).expect("the document is JSON");
    if let Some(prefix) = request.extensions().get::<NestedPath>() {
        document["servers"][0]["url"] = prefix.as_str().into();
    }
    Json(document)
}
