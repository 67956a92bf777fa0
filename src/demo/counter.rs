//! The durable entity `counter`.

use actix::Message;
use serde::{Deserialize, Serialize};

use crate::entity::{Command, Durable, Effects, EntitySpec, State};

/// The state, and every reply.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Counter {
    value: i64,
}

impl State for Counter {}

/// The sum stops at the limits of an `i64`.
#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Counter)]
struct Add {
    n: i64,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rtype(Counter)]
struct Get {}

impl Command<Add> for Counter {
    fn handle(&mut self, Add { n }: Add, _: &mut Effects<Durable<Self>>) -> Self {
        self.value = self.value.saturating_add(n);
        *self
    }
}

impl Command<Get> for Counter {
    fn handle(&mut self, _: Get, _: &mut Effects<Durable<Self>>) -> Self {
        *self
    }
}

pub(super) fn entity() -> EntitySpec<Durable<Counter>> {
    Durable::named("counter").command::<Add>("add").command::<Get>("get")
}
