//! The event-sourced entity `account`, which pays others by exactly-once messages.

use actix::Message;
use serde::{Deserialize, Serialize};

use crate::entity::{Decide, Effects, EntitySpec, EventSourced, Sourced, State};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Account {
    balance: u64,
    /// Since version 2.
    #[serde(default)]
    is_jammed: bool,
}

/// A reply, and version 1 of the state.
#[derive(Serialize, Deserialize)]
struct Balance {
    balance: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Deposited(u32),
    Paid {
        to: String,
        amount: u32,
    },
    /// Since version 2.
    Jammed(bool),
}

impl State for Account {
    const VERSION: u32 = 2;

    fn downgrade(&self) -> Option<(u32, impl Serialize)> {
        (!self.is_jammed).then_some((1, self.balance()))
    }
}

impl EventSourced for Account {
    type Event = Event;

    const EVENT_VERSION: u32 = 2;

    fn apply(&mut self, event: &Event) {
        match *event {
            Event::Deposited(amount) => self.balance = self.balance.saturating_add(amount.into()),
            Event::Paid { amount, .. } => self.balance -= u64::from(amount),
            Event::Jammed(on) => self.is_jammed = on,
        }
    }

    fn downgrade_event(event: &Event) -> Option<(u32, impl Serialize)> {
        (!matches!(event, Event::Jammed(_))).then_some((1, event))
    }
}

impl Account {
    fn balance(&self) -> Balance {
        Balance { balance: self.balance }
    }
}

#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Balance)]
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
#[rtype(Balance)]
struct Get {}

/// While it is on, every deposit panics, so payments to the account are parked.
#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Balance)]
struct Jam {
    on: bool,
}

impl Decide<Deposit> for Account {
    fn decide(&self, Deposit { amount }: Deposit, effects: &mut Effects<Sourced<Self>>) -> Balance {
        assert!(!self.is_jammed, "the account is jammed");
        let mut after = *self;
        let event = Event::Deposited(amount);
        after.apply(&event);
        effects.emit(event);
        after.balance()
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
    fn decide(&self, _: Get, _: &mut Effects<Sourced<Self>>) -> Balance {
        self.balance()
    }
}

impl Decide<Jam> for Account {
    fn decide(&self, Jam { on }: Jam, effects: &mut Effects<Sourced<Self>>) -> Balance {
        if on != self.is_jammed {
            effects.emit(Event::Jammed(on));
        }
        self.balance()
    }
}

pub(super) fn entity() -> EntitySpec<Sourced<Account>> {
    Sourced::<Account>::named("account")
        .command::<Deposit>("deposit")
        .command::<Pay>("pay")
        .command::<Get>("get")
        .command::<Jam>("jam")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::value;

    #[test]
    fn a_state_that_was_stored_before_accounts_could_jam_still_reads() {
        // `{"balance": 7}` in CBOR.
        let account: Account = value::decode(b"\xa1\x67balance\x07").unwrap();
        assert_eq!((account.balance, account.is_jammed), (7, false));
    }
}
