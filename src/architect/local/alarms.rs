//! The rules that name what the architect cannot mend: deep mailboxes and blocked schedulers.

use std::{cmp::Reverse, collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::time::Instant;

use crate::{
    architect::{
        Action, Config,
        condition::ConditionTrackers,
        proposal::{Candidate, LoadSignal, Proposal, number, percent},
        rule::Rule,
    },
    collections::{VecMap, sort_by_key},
};

/// The message types that are named.
const TYPES_MAX: usize = 3;

#[derive(Debug, Clone, Default)]
pub(crate) struct AlarmsSample {
    pub(crate) mailboxes: Vec<MailboxSample>,
    /// For how long each scheduler has been blocked.
    pub(crate) stalls: Vec<Duration>,
}

#[derive(Debug, Clone)]
pub(crate) struct MailboxSample {
    pub(crate) id: u64,
    pub(crate) actor: String,
    pub(crate) depth: usize,
    pub(crate) capacity: usize,
    /// The messages that its actor has handled since its start.
    pub(crate) handled: u64,
    /// One, or a pool's workers.
    pub(crate) receivers: usize,
    pub(crate) types: BTreeMap<&'static str, usize>,
}

pub(crate) fn is_deep(depth: usize, capacity: usize, config: &Config) -> bool {
    depth > config.mailbox || depth as f64 >= capacity as f64 * config.mailbox_share
}

#[derive(Default)]
pub(crate) struct AlarmsRule {
    deep: ConditionTrackers<u64>,
    /// What each deep mailbox's actor had handled when it became so.
    handled: VecMap<u64, u64>,
}

impl AlarmsRule {
    fn alarm_for(&self, mailbox: &MailboxSample, signal: LoadSignal) -> Proposal {
        let MailboxSample { actor, depth, capacity, .. } = mailbox;
        let mut types: Vec<_> = mailbox.types.iter().collect();
        sort_by_key(&mut types, |(_, count)| Reverse(**count));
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
        Proposal::new(Action::NameMailbox, actor, signal, text).seeing(&[
            ("mailbox_depth", *depth as f64),
            ("mailbox_capacity", *capacity as f64),
            ("handler_ms", millis),
        ])
    }
}

impl Rule for AlarmsRule {
    type Sample = AlarmsSample;
    type Change = Infallible;

    fn observe(&mut self, sample: &AlarmsSample, config: &Config, now: Instant) {
        let deep = || sample.mailboxes.iter().filter(|it| is_deep(it.depth, it.capacity, config));
        self.deep.record_strictly(deep().map(|it| it.id).collect(), now);
        let before = std::mem::take(&mut self.handled);
        for MailboxSample { id, handled, .. } in deep() {
            self.handled.insert(*id, *before.get(id).unwrap_or(handled));
        }
    }

    fn propose(&self, sample: &AlarmsSample, config: &Config) -> Vec<Candidate<Infallible>> {
        let deep = self.deep.sustained(config.move_after).filter_map(|(id, signal)| {
            Some(self.alarm_for(sample.mailboxes.iter().find(|it| it.id == *id)?, signal))
        });
        let stalls = sample.stalls.iter().enumerate().filter(|(_, held)| !held.is_zero());
        let stalls = stalls.map(|(index, &held)| {
            // The schedulers are sampled twice a second.
            let samples = (held.as_millis() / 500) as u32;
            let signal = LoadSignal { held, held_min: config.stall_after, samples, samples_min: 2 };
            let text = format!(
                "look for a handler that blocks: scheduler {index} has been busy for {} s without \
                 finishing a message",
                held.as_secs()
            );
            let proposal =
                Proposal::new(Action::NameStall, format!("scheduler {index}"), signal, text);
            proposal.seeing(&[("stalled_seconds", held.as_secs_f64())])
        });
        deep.chain(stalls).map(Proposal::into_advice).collect()
    }
}
