//! The simulator of the seat service: the same code, on virtual time and under faults.
//!
//! ```sh
//! cargo run --example seats-sim -- storm --seed 7
//! cargo run --release --example seats-sim -- storm --seeds 0..100
//! ```

mod booking;
mod payment;
mod prices;
mod seat;
#[cfg(test)]
mod tests;
mod tickets;

use std::{collections::BTreeSet, process::ExitCode};

use greenroom::{
    prelude::*,
    sim::{Operation, Simulation},
    workflow::{Filter, Status},
};

use self::{
    booking::{BOOKING, Order},
    payment::{Paid, Payment},
    seat::{Holder, Seat},
};

greenroom::replayable!();

fn main() -> ExitCode {
    simulation().main()
}

fn simulation() -> Simulation {
    Simulation::new(booking::describe)
        .scenario("storm", include_str!("storm.toml"))
        .workload("bookings", book)
        .invariant("books_agree", books_agree)
}

async fn book(node: Node, Operation { id, key, random, .. }: Operation) -> Result<(), BoxError> {
    let seat = format!("{}{}", key + 1, ["A", "B", "C", "D"][random as usize % 4]);
    let card = if id % 4 == 0 { "expired" } else { "good" };
    node.workflow(BOOKING, &id.to_string()).run(&Order { seat, card: card.into() }).await?;
    Ok(())
}

/// The bookings that have a ticket, those that have paid and those that hold a seat are the same.
async fn books_agree(node: Node) -> Result<(), BoxError> {
    let [mut ticketed, mut paid, mut seated] = [const { BTreeSet::new() }; 3];
    for booking in node.workflows().list(&Filter::default(), None, usize::MAX).await?.workflows {
        if !booking.status.has_ended() {
            return Err(format!("booking {} is {}", booking.id, booking.status).into());
        }
        if node.sharded::<Durable<Payment>>(&booking.id).ask(Paid).await? > 0 {
            paid.insert(booking.id.clone());
        }
        if booking.status == Status::Completed {
            ticketed.insert(booking.id);
        }
    }
    for seat in node.entities::<Durable<Seat>>().list(None, usize::MAX).await? {
        seated.extend(node.sharded::<Durable<Seat>>(&seat).ask(Holder).await?);
    }
    if ticketed != paid || ticketed != seated {
        return Err(format!("ticketed: {ticketed:?}, paid: {paid:?}, seated: {seated:?}").into());
    }
    Ok(())
}
