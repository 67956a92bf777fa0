//! Keeps the cluster's time, by reading every member's wall clock, and reports those that stray.
//!
//! The time is an offset against the monotonic clock. So a jump of this node's wall clock shows
//! only as one reading among the others, and is outvoted before anything has used it.

mod median;

use std::{
    convert::Infallible,
    future::ready,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};

use self::median::{ClockReading, doubt, first_estimate, median};
use crate::{
    codec::cbor::Record,
    collections::{VecMap, VecSet},
    env::{Agreement, Offset, SharedEnv, offset_of, time_at},
    ids::NodeName,
    shard::{Roster, Shards},
    storage::{Batch, Space, Store},
    transport::{Lane, PeerRequest, Transport},
};

/// With fewer, no clock can be outvoted.
const MEMBERS_MIN: usize = 3;

/// Also how long the time lags when most clocks are set at once.
const READ_INTERVAL: Duration = Duration::from_secs(1);

/// The interval while shards wait for the time to be known.
const FIRST_READS_INTERVAL: Duration = Duration::from_millis(50);

/// How long nodes that start with different clocks wait for another to settle it.
const DOUBT_AFTER: Duration = Duration::from_secs(2);

/// 1 January 2020. A clock that is before it has never been set.
const PLAUSIBLE_FROM: Duration = Duration::from_secs(1_577_836_800);

/// The stored time only has to expose a clock that is hours behind.
const STORE_INTERVAL: Duration = Duration::from_secs(60);

/// In the space `Meta`.
const STORED_KEY: &[u8] = b"time";

#[derive(Serialize, Deserialize)]
struct StoredTime(SystemTime);

impl Record for StoredTime {}

#[derive(Serialize, Deserialize)]
struct ReadClock;

impl PeerRequest for ReadClock {
    const NAME: &'static str = "clock.read";
    const LANE: Lane = Lane::Calls;
    type Reply = ClockReply;
}

#[derive(Serialize, Deserialize)]
struct ClockReply {
    wall_clock: SystemTime,
    agreed: Option<SystemTime>,
}

impl ClockReply {
    fn of(env: &SharedEnv) -> Self {
        Self {
            // An earlier time could not be encoded.
            wall_clock: env.wall_clock().max(SystemTime::UNIX_EPOCH),
            agreed: env.agreed_time().of_majority().map(|offset| time_at(env.now(), offset)),
        }
    }
}

/// As long as a link may be silent.
fn read_timeout(roster: &Roster) -> Duration {
    roster.lease * 2
}

/// Decides from the readings what time it is, or that it is too early to say.
struct TimeDecider {
    floor: Offset,
    /// When enough nodes were first up for a shard to serve. Until then, waiting loses nothing.
    could_serve_since: Option<Instant>,
}

impl TimeDecider {
    fn decide(
        &mut self,
        readings: &[ClockReading],
        so_far: Option<Offset>,
        members: usize,
        replicas: usize,
    ) -> Option<Agreement> {
        if members < MEMBERS_MIN {
            return Some(Agreement::OwnClock);
        }
        if let Some(so_far) = so_far.or_else(|| first_estimate(readings, members)) {
            return Some(Agreement::Majority(median(readings, members, so_far)));
        }
        if readings.len() > replicas.min(members) / 2 {
            self.could_serve_since.get_or_insert_with(Instant::now);
        }
        self.could_serve_since.filter(|since| since.elapsed() >= DOUBT_AFTER)?;
        doubt(readings, self.floor)
    }
}

pub(crate) struct Clocks {
    env: SharedEnv,
    store: Arc<dyn Store>,
    transport: Transport,
    shards: Shards,
    /// The offset of a clock that goes on from the time that was last stored.
    floor: Offset,
    strays: Mutex<Vec<(NodeName, i64)>>,
}

impl Clocks {
    pub(super) fn start(
        env: SharedEnv,
        store: Arc<dyn Store>,
        transport: Transport,
        shards: Shards,
    ) -> Self {
        let answering = env.clone();
        transport.handle::<ReadClock, _>(move |_, ReadClock| ready(ClockReply::of(&answering)));
        let record = store.view().get(Space::Meta, STORED_KEY).ok().flatten();
        let stored = record.and_then(|record| StoredTime::from_record(&record).ok());
        let stored =
            stored.map_or(SystemTime::UNIX_EPOCH + PLAUSIBLE_FROM, |StoredTime(time)| time);
        let floor = offset_of(stored, env.now());
        Self { env, store, transport, shards, floor, strays: Mutex::default() }
    }

    /// The members whose wall clocks disagree with the cluster's time, each with the milliseconds
    /// by which it is ahead. Of two members that disagree, each names the other.
    pub(crate) fn strays(&self) -> Vec<(NodeName, i64)> {
        self.strays.lock().clone()
    }

    pub(super) async fn run(&self) -> Infallible {
        tokio::select! {
            biased;
            never = self.follow_clocks() => never,
            never = self.store_time() => never,
        }
    }

    async fn follow_clocks(&self) -> Infallible {
        let mut readings = VecMap::<NodeName, ClockReading>::new();
        // One question to a member at a time, so that a silent one delays no other's reading.
        let mut asked = VecSet::new();
        let mut answers = FuturesUnordered::new();
        let mut next_round = Instant::now();
        let mut decider = TimeDecider { floor: self.floor, could_serve_since: None };
        let mut is_decided = false;
        loop {
            tokio::select! {
                biased;
                Some((member, reading)) = answers.next() => {
                    asked.remove(&member);
                    match reading {
                        Some(reading) => readings.insert(member, reading),
                        None => readings.remove(&member),
                    };
                }
                () = sleep_until(next_round) => {
                    let pause = if is_decided { READ_INTERVAL } else { FIRST_READS_INTERVAL };
                    next_round = Instant::now() + pause;
                    let Some(roster) = self.shards.roster() else { continue };
                    for member in self.members(&roster) {
                        if asked.insert(member.clone()) {
                            answers.push(self.read(member.clone(), read_timeout(&roster)));
                        }
                    }
                }
            }
            let Some(roster) = self.shards.roster() else { continue };
            let members = self.members(&roster);
            // After a pause of this process, clocks that strayed at different times would add up.
            let age_max = READ_INTERVAL + read_timeout(&roster);
            let now = self.env.now();
            readings
                .retain(|member, it| members.contains(member) && now.since(it.asked) <= age_max);
            let all: Vec<_> = readings.values().copied().collect();
            let so_far = self.env.agreed_time().of_majority();
            if let Some(agreement) = decider.decide(&all, so_far, members.len(), roster.replicas) {
                self.env.agreed_time().set(agreement);
                is_decided = true;
                self.report_strays(&readings);
            }
        }
    }

    /// With this node, even before the roster lists it.
    fn members<'a>(&'a self, roster: &'a Roster) -> VecSet<&'a NodeName> {
        roster.members.keys().chain([&self.transport.identity().name]).collect()
    }

    async fn read(&self, member: NodeName, timeout: Duration) -> (NodeName, Option<ClockReading>) {
        let asked = self.env.now();
        let times = match member == self.transport.identity().name {
            true => Some(ClockReply::of(&self.env)),
            false => self.transport.call(&member, &ReadClock, timeout).await.ok(),
        };
        let answered = self.env.now();
        let reading = times.map(|times| ClockReading {
            asked,
            lowest: offset_of(times.wall_clock, answered),
            highest: offset_of(times.wall_clock, asked),
            agreed: times.agreed.map(|agreed| offset_of(agreed, answered)),
        });
        (member, reading)
    }

    fn report_strays(&self, readings: &VecMap<NodeName, ClockReading>) {
        // Without a majority, a node can only say which clocks differ from its own.
        let agreed = self.env.agreed_time().of_majority();
        let offset = agreed.unwrap_or_else(|| offset_of(self.env.wall_clock(), self.env.now()));
        let is_judged = |member| agreed.is_some() || member != &self.transport.identity().name;
        let judged = readings.iter().filter(|(member, _)| is_judged(*member));
        let strays: Vec<_> = judged
            .filter_map(|(member, it)| Some((member.clone(), it.stray_from(offset)? / 1000)))
            .collect();
        let before = self.strays();
        for (member, ahead_ms) in &strays {
            if before.iter().all(|(known, _)| known != member) {
                tracing::warn!(%member, ahead_ms, "a wall clock disagrees with the cluster's time");
            }
        }
        *self.strays.lock() = strays;
    }

    async fn store_time(&self) -> Infallible {
        self.env.agreed_time().known().await;
        loop {
            if let Some(agreed) = ClockReply::of(&self.env).agreed {
                let mut batch = Batch::default();
                batch.put(Space::Meta, STORED_KEY, StoredTime(agreed).to_record());
                // A store that fails stops the node by itself.
                let _ = self.store.write(batch).await;
            }
            sleep(STORE_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn the_stored_time_matches_its_fixtures() {
        Samples::default().record::<StoredTime>("time").check("records", "clocks");
    }
}
