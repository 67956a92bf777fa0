//! The rules that name what the architect cannot mend: deep mailboxes and blocked schedulers.

use std::{cmp::Reverse, collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    gate::{Proposal, Signal, number, percent},
    governor::{Finding, Plan, Rule, Trial},
    streak::Streaks,
};

/// The message types that are named.
const TYPES_MAX: usize = 3;

#[derive(Debug, Clone, Default)]
pub(in crate::architect) struct Snapshot {
    pub(in crate::architect) mailboxes: Vec<Mailbox>,
    /// For each scheduler.
    pub(in crate::architect) stalls: Vec<Duration>,
}

#[derive(Debug, Clone)]
pub(in crate::architect) struct Mailbox {
    pub(in crate::architect) id: u64,
    pub(in crate::architect) actor: String,
    pub(in crate::architect) depth: usize,
    pub(in crate::architect) capacity: usize,
    /// Since its start.
    pub(in crate::architect) handled: u64,
    /// One, or a pool's workers.
    pub(in crate::architect) receivers: usize,
    pub(in crate::architect) types: BTreeMap<&'static str, usize>,
}

pub(in crate::architect) fn is_deep(depth: usize, capacity: usize, config: &Config) -> bool {
    depth > config.mailbox || depth as f64 >= capacity as f64 * config.mailbox_share
}

#[derive(Default)]
pub(in crate::architect) struct Alarms {
    deep: Streaks<u64>,
    /// What each deep mailbox's actor had handled when it became so.
    handled: BTreeMap<u64, u64>,
}

impl Alarms {
    fn name(&self, mailbox: &Mailbox, signal: Signal) -> Proposal {
        let Mailbox { actor, depth, capacity, .. } = mailbox;
        let mut types: Vec<_> = mailbox.types.iter().collect();
        types.sort_by_key(|(_, count)| Reverse(**count));
        let all = mailbox.types.values().sum::<usize>() as f64;
        let types = types.iter().take(TYPES_MAX);
        let types: Vec<_> = types
            .map(|(name, count)| format!("{} {name}", percent(**count as f64 / all)))
            .collect();
        let types =
            if types.is_empty() { String::new() } else { format!(" ({})", types.join(", ")) };
        // With a backlog it is never idle, so all its time is its handlers'.
        let handled = mailbox.handled - self.handled.get(&mailbox.id).unwrap_or(&0);
        let millis = signal.held.as_secs_f64() * 1e3 * mailbox.receivers as f64 / handled as f64;
        let pace = match handled {
            0 => format!("it has finished none in {} s", signal.held.as_secs()),
            _ => format!("it takes {} ms for each", number(millis)),
        };
        let text =
            format!("look at actor {actor:?}: {depth} messages wait for it{types}, and {pace}");
        Proposal::new(Action::NameMailbox, actor, signal, text).seeing([
            ("mailbox_depth", *depth as f64),
            ("mailbox_capacity", *capacity as f64),
            ("handler_ms", millis),
        ])
    }
}

impl Rule for Alarms {
    type Snapshot = Snapshot;
    type Change = Infallible;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        let deep = || snapshot.mailboxes.iter().filter(|it| is_deep(it.depth, it.capacity, config));
        self.deep.note_strictly(deep().map(|it| it.id), now);
        let first = |it: &Mailbox| (it.id, *self.handled.get(&it.id).unwrap_or(&it.handled));
        self.handled = deep().map(first).collect();
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<Infallible>> {
        let deep = self.deep.sustained(config.move_after).filter_map(|(id, signal)| {
            Some(self.name(snapshot.mailboxes.iter().find(|it| it.id == *id)?, signal))
        });
        let stalls = snapshot.stalls.iter().enumerate().filter(|(_, held)| !held.is_zero());
        let stalls = stalls.map(|(index, &held)| {
            // The schedulers are sampled twice a second.
            let samples = (held.as_millis() / 500) as u32;
            let signal = Signal { held, held_min: config.stall_after, samples, samples_min: 2 };
            let text = format!(
                "look for a handler that blocks: scheduler {index} has been busy for {} s without finishing a message",
                held.as_secs()
            );
            let proposal = Proposal::new(Action::NameStall, format!("scheduler {index}"), signal, text);
            proposal.seeing([("stalled_seconds", held.as_secs_f64())])
        });
        deep.chain(stalls).map(|proposal| (proposal, None)).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Infallible>,
        _: &Snapshot,
        _: &Config,
    ) -> Option<Finding<Infallible>> {
        match trial.change {}
    }
}
