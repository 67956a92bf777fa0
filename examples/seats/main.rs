//! Seat reservations: the service that `docs/tutorial.md` builds.
//!
//! ```sh
//! cargo run --example seats -- node
//! curl -X PUT --json '{"seat": "12A", "card": "good"}' localhost:8101/bookings/first
//! curl localhost:8101/seats/12A
//! cargo test --example seats-sim
//! cargo test --test processes seats
//! ```

mod booking;
mod payment;
mod prices;
mod routes;
mod seat;
mod tickets;

use std::process::ExitCode;

use greenroom::cli::App;

fn main() -> ExitCode {
    App::new("seats", "1.0.0").hosts(booking::describe).routes(routes::router).run()
}
