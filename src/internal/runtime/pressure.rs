//! Holds back the senders of a target that does not keep up, and nobody else.
//!
//! The stream from shard to shard never skips a message, so one that is stamped must be taken in.
//! What is held back is therefore the work that would send it. A target's shard reports pressure in
//! its replies to that stream, and the sender's shard adds what it has yet to send.
//!
//! All limits are [weights](super::Depth::weight).

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use super::{OwnerId, ServiceClient, ShardRuntime, backlog::Backlog, inbox::MessageBatch};
use crate::{ids::ShardId, remote::Place};

const MIB: u64 = 1024 * 1024;

/// Where [`Pressure::Slow`], `Refuse` and `Stop` begin.
type Limits = [u64; 3];

/// One target's inbox. The last is far off, because parties whose messages make messages for each
/// other would wait for ever if all of them had reached it.
const INBOX: Limits = [MIB, 16 * MIB, 256 * MIB];

/// What the outbox has for one target. Messages to others wait behind it.
const OUTBOX_FOR_TARGET: Limits = [MIB / 2, 2 * MIB, 16 * MIB];

/// What the outbox has for one shard, which may be lost.
const OUTBOX_FOR_SHARD: Limits = [128 * MIB, 128 * MIB, 256 * MIB];

/// What one sender has parked at one target. To slow it would not help.
pub(super) const PARKED_BY_SENDER: Limits = [8 * MIB, 8 * MIB, 16 * MIB];

/// What all senders have parked at one target, for each of those senders.
const PARKED_AT_TARGET: Limits = [128 * MIB, 128 * MIB, 256 * MIB];

/// The same, for any sender. It takes tens of thousands whose messages fail.
const PARKED_AT_TARGET_FOR_ALL: Limits = [512 * MIB; 3];

/// Past either, the shard as a whole is behind, and others keep their messages for it.
const INBOX_TARGETS_MAX: usize = 100_000;
const INBOX_TOTAL_MAX: u64 = 4096 * MIB;

/// How long a caller's command may wait for its target.
const SLOWED_FOR: Duration = Duration::from_millis(500);

/// Commands of one shard that wait so at once. They keep their callers' places meanwhile.
pub(super) const SLOWED_MAX: usize = 256;

const RENEWAL_INTERVAL: Duration = Duration::from_millis(20);

/// A report that no sender has met lately is renewed this often.
const IDLE_RENEWAL_INTERVAL: Duration = Duration::from_secs(5);

/// The reports that one renewal asks for.
const RENEWED_AT_ONCE: usize = 256;

/// What a sender should do about one target.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Pressure {
    None,
    /// New work waits a moment before it sends.
    Slow,
    /// New work is refused.
    Refuse,
    /// Work that has begun waits too.
    Stop,
}

impl Pressure {
    fn of(weight: u64, limits: Limits) -> Self {
        let passed = limits.iter().filter(|limit| weight >= **limit).count();
        [Self::None, Self::Slow, Self::Refuse, Self::Stop][passed]
    }
}

/// A target, and the sender if it is about that one alone.
type Subject = (OwnerId, Option<OwnerId>);

pub(super) type Report = (Subject, Pressure);

/// The last reports of other shards, but for [`Pressure::None`].
#[derive(Default)]
pub(super) struct Reports {
    pressures: BTreeMap<Subject, Pressure>,
    /// Those that a sender has lately met, with the time until which they are renewed.
    in_use: BTreeMap<ShardId, BTreeMap<Subject, Instant>>,
}

pub(super) fn is_inbox_full(backlog: &Backlog) -> bool {
    backlog.inbox.count() >= INBOX_TARGETS_MAX || backlog.inbox.total_weight() >= INBOX_TOTAL_MAX
}

/// What a target's shard says of these senders and targets.
pub(super) fn report(
    backlog: &Backlog,
    pairs: impl Iterator<Item = (OwnerId, OwnerId)>,
) -> Vec<Report> {
    let mut reports = BTreeMap::new();
    for (from, to) in pairs {
        let (at_target, by_sender) = backlog.parked.weights(&from, &to);
        let for_all = Pressure::of(backlog.inbox.weight(&to), INBOX)
            .max(Pressure::of(at_target, PARKED_AT_TARGET_FOR_ALL));
        let for_sender = match by_sender {
            0 => Pressure::None,
            _ if backlog.parked.is_full() => Pressure::Stop,
            _ => Pressure::of(by_sender, PARKED_BY_SENDER)
                .max(Pressure::of(at_target, PARKED_AT_TARGET)),
        };
        for (sender, pressure) in [(None, for_all), (Some(from), for_sender)] {
            if pressure > Pressure::None {
                reports.insert((to.clone(), sender), pressure);
            }
        }
    }
    reports.into_iter().collect()
}

/// Hands `batch` to the shard `to`, and keeps what that reports. `None` if it did not answer.
pub(super) async fn exchange(
    shard: &ShardRuntime,
    inbox_client: &ServiceClient,
    to: ShardId,
    batch: &MessageBatch,
) -> Option<()> {
    let reports: Vec<Report> = inbox_client.ask(Place::Shard(to), batch).await.ok()?;
    let pressures = &mut shard.backlog.lock().reports.pressures;
    let mut earlier = Vec::new();
    if !pressures.is_empty() {
        let subjects = batch.pairs().flat_map(|(from, to)| [(to.clone(), None), (to, Some(from))]);
        earlier.extend(subjects.filter_map(|it| pressures.remove_entry(&it)));
    }
    pressures.extend(reports);
    if earlier.iter().any(|(subject, _)| !pressures.contains_key(subject)) {
        shard.pressure_eased.notify_waiters();
    }
    Some(())
}

/// Senders that are held back send nothing, so they would never hear that it is over.
pub(super) async fn renew_reports(
    shard: &ShardRuntime,
    inbox_client: &ServiceClient,
) -> Infallible {
    let renew = |to| async move {
        loop {
            let asks: Vec<_> = {
                let Reports { pressures, in_use } = &mut shard.backlog.lock().reports;
                let in_use = in_use.entry(to).or_default();
                in_use.retain(|it, until| *until > Instant::now() && pressures.contains_key(it));
                in_use.keys().cloned().map(|(to, from)| (from.unwrap_or_default(), to)).collect()
            };
            if asks.is_empty() {
                return Some(());
            }
            for asks in asks.chunks(RENEWED_AT_ONCE) {
                let from = shard.lease.shard();
                let batch = MessageBatch { from, messages: Vec::new(), asks: asks.into() };
                exchange(shard, inbox_client, to, &batch).await?;
            }
            sleep(RENEWAL_INTERVAL).await;
        }
    };
    let renew_idle = async {
        loop {
            sleep(IDLE_RENEWAL_INTERVAL).await;
            let Reports { pressures, in_use } = &mut shard.backlog.lock().reports;
            for subject in pressures.keys() {
                let to = shard.shard_of(&subject.0);
                in_use
                    .entry(to)
                    .or_default()
                    .entry(subject.clone())
                    .or_insert(Instant::now() + RENEWAL_INTERVAL);
                shard.to_ask.push(to);
            }
        }
    };
    tokio::select! {
        biased;
        never = shard.to_ask.run(shard.env(), shard.shard_count().into(), renew) => never,
        never = renew_idle => never,
    }
}

impl ShardRuntime {
    /// What `from` should do before it sends more to `to`. A report that this rests on may be old;
    /// it is renewed within moments of being met.
    pub(crate) fn pressure(&self, from: &OwnerId, to: &OwnerId) -> Pressure {
        let shard = self.shard_of(to);
        let Backlog { outbox, outbox_by_target, reports, .. } = &mut *self.backlog.lock();
        let mut pressure = Pressure::of(outbox_by_target.weight(to), OUTBOX_FOR_TARGET)
            .max(Pressure::of(outbox.weight(&shard), OUTBOX_FOR_SHARD));
        if reports.pressures.is_empty() {
            return pressure;
        }
        for subject in [(to.clone(), None), (to.clone(), Some(from.clone()))] {
            if let Some(reported) = reports.pressures.get(&subject) {
                pressure = pressure.max(*reported);
                reports
                    .in_use
                    .entry(shard)
                    .or_default()
                    .insert(subject, Instant::now() + SLOWED_FOR);
                self.to_ask.push(shard);
            }
        }
        pressure
    }

    /// Slows a command that has waited for `waited` already, for a bounded time. Returns whether
    /// `to` has caught up meanwhile.
    pub(crate) async fn slow_down(&self, from: &OwnerId, to: &OwnerId, waited: Duration) -> bool {
        // An entity cannot work off its inbox while it waits.
        let Some(_place) = self.slowed.try_acquire().ok().filter(|_| from != to) else {
            return false;
        };
        let deadline = Instant::now() + SLOWED_FOR.saturating_sub(waited);
        loop {
            let eased = self.pressure_eased.notified();
            if self.pressure(from, to) == Pressure::None {
                return true;
            } else if Instant::now() >= deadline || timeout_at(deadline, eased).await.is_err() {
                return false;
            }
        }
    }
}
