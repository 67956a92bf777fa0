//! The application: durable accounts that pay each other.

use std::time::Duration;

use greenroom::{
    Builder,
    actix::Message,
    entity::{Command, Durable, Effects, State},
};
use serde::{Deserialize, Serialize};

pub const OPENING_BALANCE: u64 = 100;

pub fn describe(node: Builder) -> Builder {
    let accounts = Durable::<Account>::named("account")
        .command::<Pay>("pay")
        .command::<PayLater>("pay_later")
        .command::<Credit>("credit")
        .command::<Balance>("balance");
    node.entity(accounts)
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    balance: u64,
}

impl Default for Account {
    fn default() -> Self {
        Self { balance: OPENING_BALANCE }
    }
}

impl State for Account {}

/// Replies whether the money was there.
#[derive(Message, Serialize, Deserialize)]
#[rtype(bool)]
pub struct Pay {
    pub to: String,
    pub amount: u64,
}

impl Command<Pay> for Account {
    fn handle(&mut self, Pay { to, amount }: Pay, effects: &mut Effects<Durable<Self>>) -> bool {
        let Some(rest) = self.balance.checked_sub(amount) else { return false };
        // The debit and the message commit together, and the message is handled exactly once.
        self.balance = rest;
        effects.send::<Durable<Self>, _>(&to, Credit { amount });
        true
    }
}

/// Replaces any payment that waits for the same account.
#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
pub struct PayLater {
    pub after: Duration,
    pub payment: Pay,
}

impl Command<PayLater> for Account {
    fn handle(&mut self, order: PayLater, effects: &mut Effects<Durable<Self>>) {
        effects.remind(&order.payment.to.clone(), order.after, order.payment);
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
pub struct Credit {
    pub amount: u64,
}

impl Command<Credit> for Account {
    fn handle(&mut self, Credit { amount }: Credit, _: &mut Effects<Durable<Self>>) {
        self.balance += amount;
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
pub struct Balance;

impl Command<Balance> for Account {
    fn handle(&mut self, _: Balance, _: &mut Effects<Durable<Self>>) -> u64 {
        self.balance
    }
}
