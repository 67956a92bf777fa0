//! Prices, which are in the host's database, and the actor that adds them up.

use axum::BoxError;
use deadpool_postgres::Manager;
use greenroom::{
    actix::Message,
    actor::{AsyncActor, AsyncHandler, Ctx},
    pool::resource::{Deadpool, ResourcePool},
};

use crate::cart::Items;

pub type Database = ResourcePool<Deadpool<Manager>>;

/// In cents. It works the same in an axum handler and in an actor.
pub async fn price(database: &Database, sku: &str) -> Result<Option<i64>, BoxError> {
    let connection = database.get().await?;
    let row = connection.query_opt("select cents from products where sku = $1", &[&sku]).await?;
    Ok(row.map(|row| row.try_get(0)).transpose()?)
}

pub struct Cashier(pub Database);

#[derive(Message)]
#[rtype("Result<i64, BoxError>")]
pub struct Total(pub Items);

impl AsyncActor for Cashier {}

impl AsyncHandler<Total> for Cashier {
    async fn handle(&mut self, Total(items): Total, _: &mut Ctx<Self>) -> Result<i64, BoxError> {
        let mut total = 0;
        for (sku, count) in items {
            let cents = price(&self.0, &sku).await?;
            total += cents.ok_or_else(|| format!("{sku:?} is no longer sold"))? * i64::from(count);
        }
        Ok(total)
    }
}
