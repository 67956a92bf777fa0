//! The application's routes: plain actix-web.

use actix::Addr;
use actix_web::{
    Result,
    error::ErrorInternalServerError,
    web::{self, Data, Json, Path, ServiceConfig},
};

use super::actors::{Count, Ledger, Split, Splitter};

#[derive(Clone)]
pub struct Addresses {
    pub ledger: Addr<Ledger>,
    pub splitter: Addr<Splitter>,
}

pub fn configure(config: &mut ServiceConfig, addresses: Addresses) {
    config
        .app_data(Data::new(addresses))
        .route("/split/{cents}/{people}", web::post().to(split))
        .route("/bills", web::get().to(bills));
}

async fn split(addresses: Data<Addresses>, path: Path<(u64, u64)>) -> Result<Json<u64>> {
    let (cents, people) = path.into_inner();
    let share = addresses.splitter.send(Split { cents, people }).await;
    share.map(Json).map_err(ErrorInternalServerError)
}

async fn bills(addresses: Data<Addresses>) -> Result<Json<u64>> {
    addresses.ledger.send(Count).await.map(Json).map_err(ErrorInternalServerError)
}
