//! The one durable entity of the built-in workloads. Each entity type costs the compiler much, so
//! all that need one share this, under keys of their own.

use std::time::Duration;

use actix::Message;
use serde::{Deserialize, Serialize};

use crate::entity::{Command, Durable, Effects, EntitySpec, State};

#[derive(Default, Serialize, Deserialize)]
pub(in crate::sim) struct Counter {
    value: u64,
    padding: String,
}

impl State for Counter {}

/// Each replies with the counter's value.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
pub(in crate::sim) enum CounterCommand {
    /// Adding 0 changes nothing, so it is a read.
    Add(u64),
    /// Sets a reminder that adds 1.
    IncrementAfter(Duration),
    /// Makes the stored state larger by this many bytes than it need be.
    PadTo(usize),
}

impl Command<CounterCommand> for Counter {
    fn handle(&mut self, command: CounterCommand, effects: &mut Effects<Durable<Self>>) -> u64 {
        match command {
            CounterCommand::Add(n) => self.value += n,
            CounterCommand::IncrementAfter(delay) => {
                effects.remind("increment", delay, CounterCommand::Add(1));
            }
            CounterCommand::PadTo(bytes) => self.padding = "x".repeat(bytes),
        }
        self.value
    }
}

pub(super) fn entity() -> EntitySpec<Durable<Counter>> {
    Durable::<Counter>::named("sim.counter").command::<CounterCommand>("command")
}
