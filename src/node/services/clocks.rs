//! Keeps the cluster's time, by reading every member's wall clock, and reports those that stray.
//!
//! The time is an offset against the monotonic clock. So a jump of this node's wall clock shows only
//! as one reading among the others, and is outvoted before anything has used it.

mod median;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    future::{pending, ready},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};

use self::median::{Reading, doubt, first_estimate, median};
use super::Footing;
use crate::{
    codec::cbor::Record,
    env::{Agreement, Offset, SharedEnv, offset_of, time_at},
    ids::NodeName,
    shard::{Roster, Shards},
    storage::{Batch, Space, Store},
    transport::{Lane, Request, Transport},
};

/// With fewer, no clock can be outvoted.
const MEMBERS_MIN: usize = 3;

/// Also how long the time lags when most clocks are set at once.
const READ_EVERY: Duration = Duration::from_secs(1);

/// The same, while shards wait for the time to be known.
const READ_AT_START_EVERY: Duration = Duration::from_millis(50);

/// How long nodes that start with different clocks wait for another to settle it.
const DOUBT_AFTER: Duration = Duration::from_secs(2);

/// 1 January 2020. A clock that is before it has never been set.
const PLAUSIBLE_FROM: Duration = Duration::from_secs(1_577_836_800);

/// The stored time only has to expose a clock that is hours behind.
const STORE_EVERY: Duration = Duration::from_secs(60);

/// In the space `Meta`.
const STORED_KEY: &[u8] = b"time";

#[derive(Serialize, Deserialize)]
struct StoredTime(SystemTime);

impl Record for StoredTime {}

#[derive(Serialize, Deserialize)]
struct ReadClock;

impl Request for ReadClock {
    const NAME: &'static str = "clock.read";
    const LANE: Lane = Lane::Calls;
    type Reply = Times;
}

#[derive(Serialize, Deserialize)]
struct Times {
    wall_clock: SystemTime,
    agreed: Option<SystemTime>,
}

impl Times {
    fn of(env: &SharedEnv) -> Self {
        Self {
            // An earlier time could not be encoded.
            wall_clock: env.wall_clock().max(SystemTime::UNIX_EPOCH),
            agreed: env.agreed_time().of_majority().map(|offset| time_at(env.now(), offset)),
        }
    }
}

/// As long as a link may be silent.
fn timeout(roster: &Roster) -> Duration {
    roster.lease * 2
}

/// Decides what time it is.
struct Judge {
    floor: Offset,
    /// When enough nodes were first up for a shard to serve. Until then, waiting loses nothing.
    could_serve_since: Option<Instant>,
}

impl Judge {
    fn decide(
        &mut self,
        readings: &[Reading],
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

pub(in crate::node) struct Running {
    env: SharedEnv,
    store: Arc<dyn Store>,
    transport: Transport,
    shards: Shards,
    is_client: bool,
    strays: Mutex<Vec<(NodeName, i64)>>,
}

impl Running {
    pub(super) fn start(footing: &Footing<'_>) -> Self {
        let env = footing.actors.env().clone();
        let answering = env.clone();
        footing.transport.handle::<ReadClock, _>(move |_, ReadClock| ready(Times::of(&answering)));
        Self {
            env,
            store: footing.store.clone(),
            transport: footing.transport.clone(),
            shards: footing.shards.clone(),
            is_client: footing.config.node.client,
            strays: Mutex::default(),
        }
    }

    /// The members whose wall clocks disagree with the cluster's time, each with the milliseconds
    /// by which it is ahead. Of two members that disagree, each names the other.
    pub(in crate::node) fn strays(&self) -> Vec<(NodeName, i64)> {
        self.strays.lock().clone()
    }

    pub(super) async fn run(&self) -> Infallible {
        if self.is_client {
            return pending().await;
        }
        tokio::select! {
            biased;
            never = self.follow_clocks() => never,
            never = self.store_time() => never,
        }
    }

    async fn follow_clocks(&self) -> Infallible {
        let mut readings = BTreeMap::<NodeName, Reading>::new();
        // One question to a member at a time, so that a silent one delays no other's reading.
        let mut asked = BTreeSet::new();
        let mut answers = FuturesUnordered::new();
        let mut next_round = Instant::now();
        let mut judge = Judge { floor: self.floor(), could_serve_since: None };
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
                    let pause = if is_decided { READ_EVERY } else { READ_AT_START_EVERY };
                    next_round = Instant::now() + pause;
                    let Some(roster) = self.shards.roster() else { continue };
                    for member in self.members(&roster) {
                        if asked.insert(member.clone()) {
                            answers.push(self.read(member.clone(), timeout(&roster)));
                        }
                    }
                }
            }
            let Some(roster) = self.shards.roster() else { continue };
            let members = self.members(&roster);
            // After a pause of this process, clocks that strayed at different times would add up.
            let age_max = READ_EVERY + timeout(&roster);
            let now = self.env.now();
            readings
                .retain(|member, it| members.contains(member) && now.since(it.asked) <= age_max);
            let all: Vec<_> = readings.values().copied().collect();
            let so_far = self.env.agreed_time().of_majority();
            if let Some(agreement) = judge.decide(&all, so_far, members.len(), roster.replicas) {
                self.env.agreed_time().set(agreement);
                is_decided = true;
                self.report_strays(&readings);
            }
        }
    }

    /// With this node, even before the roster lists it.
    fn members<'a>(&'a self, roster: &'a Roster) -> BTreeSet<&'a NodeName> {
        roster.members.keys().chain([&self.transport.identity().name]).collect()
    }

    async fn read(&self, member: NodeName, timeout: Duration) -> (NodeName, Option<Reading>) {
        let asked = self.env.now();
        let times = match member == self.transport.identity().name {
            true => Some(Times::of(&self.env)),
            false => self.transport.call(&member, &ReadClock, timeout).await.ok(),
        };
        let answered = self.env.now();
        let reading = times.map(|times| Reading {
            asked,
            lowest: offset_of(times.wall_clock, answered),
            highest: offset_of(times.wall_clock, asked),
            agreed: times.agreed.map(|agreed| offset_of(agreed, answered)),
        });
        (member, reading)
    }

    fn report_strays(&self, readings: &BTreeMap<NodeName, Reading>) {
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

    /// Of a clock that goes on from the time that was last stored.
    fn floor(&self) -> Offset {
        let record = self.store.view().get(Space::Meta, STORED_KEY).ok().flatten();
        let stored = record.and_then(|record| StoredTime::from_record(&record).ok());
        offset_of(stored.map_or(SystemTime::UNIX_EPOCH + PLAUSIBLE_FROM, |it| it.0), self.env.now())
    }

    async fn store_time(&self) -> Infallible {
        self.env.agreed_time().known().await;
        loop {
            if let Some(agreed) = Times::of(&self.env).agreed {
                let mut batch = Batch::default();
                batch.put(Space::Meta, STORED_KEY, StoredTime(agreed).to_record());
                // A store that fails stops the node by itself.
                let _ = self.store.write(batch).await;
            }
            sleep(STORE_EVERY).await;
        }
    }
}

#[cfg(test)]
impl crate::Node {
    pub(crate) fn stray_clocks(&self) -> Vec<(NodeName, i64)> {
        self.0.parts.services.clocks.strays()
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
