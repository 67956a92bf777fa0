//! The application's actors: plain actix.

use actix::prelude::*;

/// Counts the bills that were split.
#[derive(Default)]
pub struct Ledger {
    bills: u64,
}

#[derive(Message)]
#[rtype("()")]
pub struct Record;

#[derive(Message)]
#[rtype(u64)]
pub struct Count;

impl Actor for Ledger {
    type Context = Context<Self>;
}

impl Handler<Record> for Ledger {
    type Result = ();

    fn handle(&mut self, _: Record, _: &mut Context<Self>) {
        self.bills += 1;
    }
}

impl Handler<Count> for Ledger {
    type Result = u64;

    fn handle(&mut self, _: Count, _: &mut Context<Self>) -> u64 {
        self.bills
    }
}

pub struct Splitter {
    pub ledger: Recipient<Record>,
}

#[derive(Message)]
#[rtype(u64)]
pub struct Split {
    pub cents: u64,
    pub people: u64,
}

impl Actor for Splitter {
    type Context = Context<Self>;
}

impl Handler<Split> for Splitter {
    type Result = u64;

    /// It has a bug: a bill for nobody makes it panic.
    fn handle(&mut self, Split { cents, people }: Split, _: &mut Context<Self>) -> u64 {
        let share = cents.div_ceil(people);
        self.ledger.do_send(Record);
        share
    }
}
