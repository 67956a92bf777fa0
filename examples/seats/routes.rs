//! The service's own routes.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::Result,
    routing::{get, put},
};
use greenroom::{Node, entity::Durable, workflow};
use serde_json::{Value, json};

use crate::{
    booking::{BOOKING, Order},
    prices,
    seat::{Holder, Seat},
};

pub fn router(node: Node) -> Router {
    Router::new()
        .route("/bookings/{id}", put(book))
        .route("/seats/{seat}", get(show))
        .with_state(node)
}

/// The client chooses the id, and may send the same request again to any node.
async fn book(
    State(node): State<Node>,
    Path(id): Path<String>,
    Json(order): Json<Order>,
) -> Result<Json<Value>> {
    match node.workflow(BOOKING, &id).keyed(&id).run(&order).await {
        Err(workflow::Error::Failed(why)) => {
            Err((StatusCode::CONFLICT, Json(json!({ "refused": why.message() }))).into())
        }
        outcome => Ok(Json(json!({ "ticket": outcome? }))),
    }
}

async fn show(State(node): State<Node>, Path(seat): Path<String>) -> Result<Json<Value>> {
    let cents = prices::price(node.cache(), &seat).await?.ok_or(StatusCode::NOT_FOUND)?;
    let booking = node.sharded::<Durable<Seat>>(&seat).ask(Holder).await?;
    Ok(Json(json!({ "cents": cents, "booking": booking })))
}
