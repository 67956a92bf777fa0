//! Stands in for a payment provider: the payment of each booking, under the booking's id.

use greenroom::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub enum Payment {
    #[default]
    Open,
    Charged(u32),
    /// Refunded, or never to be charged: an attempt that comes late finds this.
    Void,
}

impl State for Payment {}

/// Replies whether the booking is paid. A repeat charges nothing.
#[derive(Message, Serialize, Deserialize)]
#[rtype(bool)]
pub struct Charge {
    pub card: String,
    pub cents: u32,
}

/// A booking's id pays once, for ever. So the front must never give one id to two bookings.
impl Command<Charge> for Payment {
    fn handle(&mut self, charge: Charge, _: &mut Effects<Durable<Self>>) -> bool {
        if matches!(self, Self::Open) && charge.card != "expired" {
            *self = Self::Charged(charge.cents);
        }
        matches!(self, Self::Charged(_))
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
pub struct Refund;

impl Command<Refund> for Payment {
    fn handle(&mut self, _: Refund, _: &mut Effects<Durable<Self>>) {
        *self = Self::Void;
    }
}

/// Replies with the cents that the provider has taken and kept.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u32)]
pub struct Paid;

impl Command<Paid> for Payment {
    fn handle(&mut self, _: Paid, _: &mut Effects<Durable<Self>>) -> u32 {
        if let Self::Charged(cents) = self { *cents } else { 0 }
    }
}

pub fn describe(node: Builder) -> Builder {
    let payments = Durable::<Payment>::named("payment")
        .command::<Charge>("charge")
        .command::<Refund>("refund")
        .command::<Paid>("paid");
    node.entity(payments)
}
