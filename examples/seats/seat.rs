//! A durable entity: one seat, which at most one booking holds.

use greenroom::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Seat {
    booking: Option<String>,
}

impl State for Seat {}

/// Replies whether this booking now holds the seat.
#[derive(Message, Serialize, Deserialize)]
#[rtype(bool)]
pub struct Reserve(pub String);

impl Command<Reserve> for Seat {
    fn handle(&mut self, Reserve(id): Reserve, _: &mut Effects<Durable<Self>>) -> bool {
        *self.booking.get_or_insert(id.clone()) == id
    }
}

/// Frees the seat only if this booking holds it.
#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
pub struct Release(pub String);

impl Command<Release> for Seat {
    fn handle(&mut self, Release(id): Release, _: &mut Effects<Durable<Self>>) {
        self.booking.take_if(|holder| *holder == id);
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<String>")]
pub struct Holder;

impl Command<Holder> for Seat {
    fn handle(&mut self, _: Holder, _: &mut Effects<Durable<Self>>) -> Option<String> {
        self.booking.clone()
    }
}

pub fn describe(node: Builder) -> Builder {
    let seats = Durable::<Seat>::named("seat")
        .command::<Reserve>("reserve")
        .command::<Release>("release")
        .command::<Holder>("holder");
    node.entity(seats)
}
