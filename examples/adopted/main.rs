//! An actix-web application whose actors Greenroom has adopted. Its actors and its routes are as
//! they were; only the lines that start the actors have changed.
//!
//! ```sh
//! cargo run --example adopted
//! curl -X POST localhost:8080/split/900/0    # the actor panics, and is restarted
//! curl -X POST localhost:8080/split/900/4
//! ```

mod actors;
mod routes;
#[cfg(test)]
mod tests;

use actix_web::{App, HttpServer};
use greenroom::actor::{Actors, Config, SpawnError, Spec};

use self::{
    actors::{Ledger, Splitter},
    routes::Addresses,
};

#[actix::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let actors = Actors::start(Config::default())?;
    let addresses = start(&actors).await?;
    let app = move || App::new().configure(|it| routes::configure(it, addresses.clone()));
    HttpServer::new(app).bind("127.0.0.1:8080")?.run().await?;
    actors.shutdown().await;
    Ok(())
}

/// Each `adopt` takes the place of an `Actor::start`.
async fn start(actors: &Actors) -> Result<Addresses, SpawnError> {
    let ledger = actors.adopt(Spec::new("ledger", Ledger::default)).await?;
    let records = ledger.clone().recipient();
    let splitter = move || Splitter { ledger: records.clone() };
    Ok(Addresses { ledger, splitter: actors.adopt(Spec::new("splitter", splitter)).await? })
}
