//! `ready`: one node's `/readyz`, for an image that has no other program to ask it with.

use axum::http::Method;

use super::{
    Failure,
    client::{Client, Options},
    output,
};

pub(super) async fn run(options: Options) -> Result<(), Failure> {
    Client::new(&options)?.ask(Method::GET, "/readyz").await?;
    output::report(options.json, &serde_json::json!({ "ready": true }), "ready")
}
