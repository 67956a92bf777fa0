//! The entity of the workload `messages`. A sender numbers its messages to each receiver, and a
//! receiver keeps the numbers that it took. Both commit with the messages, so they are the truth
//! whatever a client was told.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use actix::Message;
use serde::{Deserialize, Serialize};

use crate::{
    entity::{Command, Durable, Effects, EntitySpec, State},
    node::Node,
    remote::KEY_BYTES_MAX,
    sim::{inject_panic, spend},
};

pub(super) const KIND: &str = "sim.party";

/// What a message costs its receiver, which a flood can therefore outrun.
const COST: Duration = Duration::from_micros(200);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Party {
    /// By receiver.
    pub(super) sent: BTreeMap<String, Sent>,
    /// By sender: the numbers in the order in which they were taken, as runs.
    pub(super) taken: BTreeMap<String, Vec<Range<u64>>>,
    /// The ids of the poisons that do no harm any more.
    cured: BTreeSet<u64>,
}

impl State for Party {}

/// One sender's messages to one receiver.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Sent {
    pub(super) count: u64,
    /// Those that can only be discarded: the poison's id, by the message's number.
    pub(super) doomed: BTreeMap<u64, u64>,
}

/// Makes a message fail until its receiver is cured of it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Poison {
    pub(super) id: u64,
    /// Otherwise the handler's effects cannot be carried out.
    pub(super) panics: bool,
    pub(super) remedy: Remedy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Remedy {
    /// It is cured, and the shard must try it again by itself.
    Cure,
    CureAndRetry,
    /// It is cured only once it has been discarded, so that it would show if it came after all.
    Discard,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Numbered {
    pub(super) from: String,
    pub(super) number: u64,
    pub(super) poison: Option<Poison>,
}

/// Only `Read` has a reply.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<Party>")]
pub(super) enum PartyCommand {
    /// The message in the middle gets the poison.
    Send {
        to: String,
        count: u64,
        poison: Option<Poison>,
    },
    Take(Numbered),
    Cure(u64),
    Read,
}

impl Command<PartyCommand> for Party {
    fn handle(
        &mut self,
        command: PartyCommand,
        effects: &mut Effects<Durable<Self>>,
    ) -> Option<Self> {
        match command {
            PartyCommand::Send { to, count, poison } => self.send(&to, count, poison, effects),
            PartyCommand::Take(message) => self.take(message, effects),
            PartyCommand::Cure(id) => _ = self.cured.insert(id),
            PartyCommand::Read => return Some(self.clone()),
        }
        None
    }
}

impl Party {
    fn send(
        &mut self,
        to: &str,
        count: u64,
        poison: Option<Poison>,
        effects: &mut Effects<Durable<Self>>,
    ) {
        let sent = self.sent.entry(to.into()).or_default();
        for at in 0..count {
            let poison = poison.filter(|_| at == count / 2);
            let doom = poison.filter(|it| it.remedy == Remedy::Discard);
            sent.doomed.extend(doom.map(|it| (sent.count, it.id)));
            let message = Numbered { from: effects.key().into(), number: sent.count, poison };
            effects.send::<Durable<Self>, _>(to, PartyCommand::Take(message));
            sent.count += 1;
        }
    }

    /// A message fails only after it has changed the state, of which nothing may remain.
    fn take(&mut self, message: Numbered, effects: &mut Effects<Durable<Self>>) {
        let Numbered { from, number, poison } = message;
        spend(COST);
        let runs = self.taken.entry(from).or_default();
        match runs.last_mut().filter(|run| run.end == number) {
            Some(run) => run.end += 1,
            None => runs.push(number..number + 1),
        }
        match poison.filter(|it| !self.cured.contains(&it.id)) {
            Some(Poison { panics: true, .. }) => inject_panic(),
            Some(_) => {
                let impossible_key = "x".repeat(KEY_BYTES_MAX + 1);
                effects.send::<Durable<Self>, _>(&impossible_key, PartyCommand::Read);
            }
            None => {}
        }
    }
}

pub(super) fn entity() -> EntitySpec<Durable<Party>> {
    Durable::<Party>::named(KIND).command::<PartyCommand>("command")
}

pub(super) async fn ask(
    node: &Node,
    key: &str,
    command: PartyCommand,
) -> Result<Option<Party>, String> {
    let asked = node.sharded::<Durable<Party>>(key).ask(command).await;
    asked.map_err(|error| format!("{key}: {error}"))
}

pub(super) async fn read(node: &Node, key: &str) -> Result<Party, String> {
    Ok(ask(node, key, PartyCommand::Read).await?.expect("a read has a reply"))
}
