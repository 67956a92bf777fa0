//! The shop's own routes.

use std::fmt::Display;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::Result,
    routing::{get, post},
};
use greenroom::{
    Node,
    actor::{Address, Async},
    entity::Durable,
};
use serde_json::{Value, json};

use crate::{
    cart::{Add, Cart, List},
    catalog::{self, Cashier, Database, Total},
};

#[derive(Clone)]
pub struct Shop {
    pub node: Node,
    pub database: Database,
    pub cashiers: Address<Async<Cashier>>,
}

pub fn router(shop: Shop) -> Router {
    Router::new()
        .route("/products/{sku}", get(product))
        .route("/carts/{id}", get(show))
        .route("/carts/{id}/{sku}", post(add))
        .with_state(shop)
}

async fn product(State(shop): State<Shop>, Path(sku): Path<String>) -> Result<Json<i64>> {
    let cents = catalog::price(&shop.database, &sku).await.map_err(unavailable)?;
    let unknown = || (StatusCode::NOT_FOUND, format!("there is no product {sku:?}"));
    Ok(Json(cents.ok_or_else(unknown)?))
}

async fn add(
    State(shop): State<Shop>,
    Path((id, sku)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Json<u32>> {
    let _price = product(State(shop.clone()), Path(sku.clone())).await?;
    let mut cart = shop.node.sharded::<Durable<Cart>>(&id);
    if let Some(key) = headers.get("idempotency-key") {
        let not_ascii = |_| (StatusCode::BAD_REQUEST, "Idempotency-Key must be ASCII".to_owned());
        cart = cart.keyed(key.to_str().map_err(not_ascii)?);
    }
    Ok(Json(cart.ask(Add { sku }).await?))
}

async fn show(State(shop): State<Shop>, Path(id): Path<String>) -> Result<Json<Value>> {
    let items = shop.node.sharded::<Durable<Cart>>(&id).ask(List).await?;
    let total = shop.cashiers.ask(Total(items.clone())).await?;
    Ok(Json(json!({ "cents": total.map_err(unavailable)?, "items": items })))
}

fn unavailable(error: impl Display) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}
