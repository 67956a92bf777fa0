//! Knows which senders have messages parked on a shard, and when each is tried again.
//!
//! Only a message's target changes what is parked, in [its wakes](super::delivery).

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    ops::Bound,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    Depth, OwnerId, ShardRuntime, parked_service::Discard, pressure::PARKED_BY_SENDER,
    records::Stall, sleep_until_any,
};
use crate::actor::Backoff;

/// Past this weight, every sender that has anything parked on the shard is stopped.
const TOTAL_MAX: u64 = 1024 * 1024 * 1024;

/// Only ever new senders get a shard this far. A message of yet another that fails then stays in its
/// target's inbox.
const TOTAL_WITH_NEW_PAIRS_MAX: u64 = 2 * TOTAL_MAX;

/// What a [`Stall`] counts for, on disk and in memory.
const STALL_WEIGHT: u64 = 4096;

/// A shard tries one pair again in this time, so that any number of them cost little. Each that
/// succeeds earns two more tries, so that a repair reaches all of them within moments.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
const RETRIES_AT_ONCE_MAX: usize = 1024;

/// One sender's messages at one target.
struct Pair {
    depth: Depth,
    attempts: u32,
    /// `None` while it is the target's turn.
    next_try: Option<Instant>,
}

impl Pair {
    /// Messages that were on their way can take a sender past its bound. That is no reason to
    /// refuse others.
    fn weight(&self) -> u64 {
        self.depth.weight().min(PARKED_BY_SENDER[2]) + STALL_WEIGHT
    }
}

#[derive(Default)]
struct Target {
    /// By sender.
    pairs: BTreeMap<OwnerId, Pair>,
    /// Each sender is in one of these two.
    waiting: BTreeSet<(Instant, OwnerId)>,
    due: BTreeSet<OwnerId>,
    weight: u64,
}

impl Target {
    fn schedule(&mut self, from: &OwnerId, next_try: Option<Instant>) {
        let Some(pair) = self.pairs.get_mut(from) else { return };
        match std::mem::replace(&mut pair.next_try, next_try) {
            Some(time) => self.waiting.remove(&(time, from.clone())),
            None => self.due.remove(from),
        };
        match next_try {
            Some(time) => self.waiting.insert((time, from.clone())),
            None => self.due.insert(from.clone()),
        };
    }
}

#[derive(Default)]
pub(super) struct ParkedPairs {
    targets: BTreeMap<OwnerId, Target>,
    weight: u64,
    /// Pairs that have lost a message since the last round of retries.
    successes: usize,
    /// The target that was last given a try. They take turns.
    last_tried: OwnerId,
    /// What operators have asked for, with the target that is to do it.
    pub(super) discards: Vec<(OwnerId, Discard)>,
}

impl ParkedPairs {
    /// `stall` has been submitted.
    pub(super) fn update(&mut self, stall: &Stall) {
        // The log's rhythm spreads the retries well enough.
        let delay = Backoff::PATIENT.delay(stall.attempts.saturating_sub(1), 0);
        self.set(stall, (stall.attempts > 0).then(|| Instant::now() + delay));
    }

    /// An earlier term has left `stall`. This node may run other code, so it is tried at once.
    pub(super) fn restore(&mut self, stall: &Stall) {
        self.set(stall, Some(Instant::now()));
    }

    fn set(&mut self, Stall { from, to, depth, attempts, .. }: &Stall, next_try: Option<Instant>) {
        let target = self.targets.entry(to.clone()).or_default();
        let before = target.pairs.get(from).map(|it| (it.weight(), it.attempts));
        let blank = Pair { depth: *depth, attempts: *attempts, next_try: None };
        let pair = target.pairs.entry(from.clone()).or_insert(blank);
        pair.depth = *depth;
        pair.attempts = *attempts;
        let weight = if depth.messages == 0 { 0 } else { pair.weight() };
        let (weight_before, attempts_before) = before.unzip();
        for sum in [&mut target.weight, &mut self.weight] {
            *sum = *sum + weight - weight_before.unwrap_or(0);
        }
        if attempts_before != Some(*attempts) {
            self.successes += usize::from(*attempts == 0);
            target.schedule(from, next_try);
        }
        if depth.messages == 0 {
            target.schedule(from, None);
            target.due.remove(from);
            target.pairs.remove(from);
            if target.pairs.is_empty() {
                self.targets.remove(to);
            }
        }
    }

    /// Has `to` try the sender's first message in its next wake.
    pub(super) fn make_due(&mut self, from: &OwnerId, to: &OwnerId) {
        if let Some(target) = self.targets.get_mut(to) {
            target.schedule(from, None);
        }
    }

    /// The senders whose messages `to` is to try now. `None` if it has nothing parked.
    pub(super) fn due(&self, to: &OwnerId) -> Option<Vec<OwnerId>> {
        Some(self.targets.get(to)?.due.iter().take(RETRIES_AT_ONCE_MAX).cloned().collect())
    }

    /// Of all that is parked at `to`, and of what `from` has sent of it.
    pub(super) fn weights(&self, from: &OwnerId, to: &OwnerId) -> (u64, u64) {
        let Some(target) = self.targets.get(to) else { return (0, 0) };
        (target.weight, target.pairs.get(from).map_or(0, |pair| pair.depth.weight()))
    }

    pub(super) fn is_full(&self) -> bool {
        self.weight >= TOTAL_MAX
    }

    pub(super) fn takes_no_more_pairs(&self) -> bool {
        self.weight >= TOTAL_WITH_NEW_PAIRS_MAX
    }

    pub(super) fn add_to(&self, sum: &mut Depth) {
        let pairs = self.targets.values().flat_map(|target| target.pairs.values());
        pairs.for_each(|pair| sum.add(pair.depth));
    }

    /// Makes the next pair due whose time has come, and gives its target. Otherwise it says when
    /// there will be one.
    fn take_turn(&mut self, now: Instant) -> Result<OwnerId, Option<Instant>> {
        let later = self.targets.range((Bound::Excluded(&self.last_tried), Bound::Unbounded));
        let in_turn = later.chain(self.targets.range(..=&self.last_tried));
        let mut firsts = in_turn.filter_map(|(to, target)| Some((to, target.waiting.first()?)));
        let Some((to, (_, from))) = firsts.clone().find(|(_, (time, _))| *time <= now) else {
            return Err(firsts.by_ref().map(|(_, (time, _))| *time).min());
        };
        let (from, to) = (from.clone(), to.clone());
        self.make_due(&from, &to);
        self.last_tried = to.clone();
        Ok(to)
    }
}

pub(super) async fn retry_when_due(shard: &ShardRuntime) -> Infallible {
    loop {
        let next_try = {
            let parked = &mut shard.backlog.lock().parked;
            let tries = (1 + 2 * std::mem::take(&mut parked.successes)).min(RETRIES_AT_ONCE_MAX);
            let now = Instant::now();
            (0..tries).try_for_each(|_| parked.take_turn(now).map(|to| shard.wake(to))).err()
        };
        sleep(RETRY_INTERVAL).await;
        if let Some(next_try) = next_try {
            tokio::select! {
                biased;
                () = shard.stalls_changed.notified() => {}
                () = sleep_until_any(next_try) => {}
            }
        }
    }
}
