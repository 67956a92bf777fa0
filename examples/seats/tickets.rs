//! A pool of workers, which the architect sizes to the load.

use std::time::Duration;

use greenroom::{pool::PoolSpec, prelude::*};

pub const PRINTERS: &str = "printers";

pub struct Printer;

impl AsyncActor for Printer {}

#[derive(Message)]
#[rtype(String)]
pub struct Print {
    pub booking: String,
    pub seat: String,
}

impl AsyncHandler<Print> for Printer {
    async fn handle(&mut self, Print { booking, seat }: Print, _: &mut Ctx<Self>) -> String {
        tokio::time::sleep(Duration::from_millis(100)).await; // Stands in for a slow service.
        format!("seat {seat}, booking {booking}")
    }
}

pub fn describe(node: Builder) -> Builder {
    let printers = PoolSpec::new(PRINTERS, || Async::new(Printer)).workers(2, 64);
    node.on_start(async |node| node.pools().spawn(printers).await)
}
