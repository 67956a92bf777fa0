//! The event-sourced entity `account`, which pays others by exactly-once messages.

use actix::Message;
use serde::{Deserialize, Serialize};

use crate::entity::{Decide, Effects, EntitySpec, EventSourced, Sourced, State};

/// The state, and every reply.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Account {
    balance: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Deposited(u32),
    Paid { to: String, amount: u32 },
}

impl State for Account {}

impl EventSourced for Account {
    type Event = Event;

    fn apply(&mut self, event: &Event) {
        self.balance = match *event {
            Event::Deposited(amount) => self.balance.saturating_add(amount.into()),
            Event::Paid { amount, .. } => self.balance - u64::from(amount),
        };
    }
}

#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Account)]
struct Deposit {
    amount: u32,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Receipt)]
struct Pay {
    to: String,
    amount: u32,
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    /// False if the balance does not cover the amount.
    paid: bool,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Account)]
struct Get {}

impl Decide<Deposit> for Account {
    fn decide(&self, Deposit { amount }: Deposit, effects: &mut Effects<Sourced<Self>>) -> Self {
        let mut after = *self;
        let event = Event::Deposited(amount);
        after.apply(&event);
        effects.emit(event);
        after
    }
}

impl Decide<Pay> for Account {
    fn decide(&self, Pay { to, amount }: Pay, effects: &mut Effects<Sourced<Self>>) -> Receipt {
        let paid = self.balance >= amount.into();
        if paid {
            effects.send::<Sourced<Self>, _>(&to, Deposit { amount });
            effects.emit(Event::Paid { to, amount });
        }
        Receipt { paid }
    }
}

impl Decide<Get> for Account {
    fn decide(&self, _: Get, _: &mut Effects<Sourced<Self>>) -> Self {
        *self
    }
}

pub(super) fn entity() -> EntitySpec<Sourced<Account>> {
    Sourced::<Account>::named("account")
        .command::<Deposit>("deposit")
        .command::<Pay>("pay")
        .command::<Get>("get")
}
