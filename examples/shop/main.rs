//! An axum service with durable carts. Its handlers and its actors share one pool of PostgreSQL
//! connections, and Greenroom's own API is mounted under `/greenroom`.
//!
//! ```sh
//! psql "$DATABASE_URL" -c "create table products (sku text primary key, cents bigint not null);
//!                          insert into products values ('tea', 420)"
//! cargo run --example shop
//! curl -X POST -H 'Idempotency-Key: 1' localhost:8101/carts/mine/tea
//! curl localhost:8101/carts/mine
//! curl localhost:8101/greenroom/v1/cluster
//! ```

mod cart;
mod catalog;
mod routes;
#[cfg(test)]
mod tests;

use axum::{BoxError, Router};
use deadpool_postgres::{Manager, Pool, tokio_postgres::NoTls};
use greenroom::{
    Config, Node,
    actor::Async,
    pool::{
        PoolSpec,
        resource::{Deadpool, ResourceSpec},
    },
};
use tokio::net::TcpListener;

use self::{catalog::Cashier, routes::Shop};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("DATABASE_URL")
        .map_err(|_| "set DATABASE_URL, such as postgres://shop@localhost/shop")?;
    let config = Config::load(None)?;
    let listener = TcpListener::bind(config.http.listen).await?;
    let (node, app) = start(config, &url).await?;

    // Signals are the host's business.
    let interrupted = async { tokio::signal::ctrl_c().await.expect("signals can be caught") };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    Ok(node.shutdown().await?)
}

async fn start(config: Config, database_url: &str) -> Result<(Node, Router), BoxError> {
    let pool = Pool::builder(Manager::new(database_url.parse()?, NoTls)).build()?;
    let node = Node::builder(config).entity(cart::entity()).start().await?;

    // From here on the architect sizes the pool, so both sides take their connections through it.
    let database =
        node.resources().add(ResourceSpec::new("shop", Deadpool::new(pool)).size(1, 16))?;
    let shared = database.clone();
    let cashiers = PoolSpec::new("cashiers", move || Async::new(Cashier(shared.clone())));
    let cashiers = node.pools().spawn(cashiers.workers(2, 32)).await?;

    let shop = Shop { node: node.clone(), database, cashiers };
    let app = routes::router(shop).nest("/greenroom", greenroom::http::router(node.clone()));
    Ok((node, app))
}
