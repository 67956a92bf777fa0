//! Turns chitchat's incarnations into members: which are live, and which one stands for a name.
//!
//! Seniority is by time spent gossiping, never by generation, which may come from a wrong clock.
//! What we know of another's age is always a lower bound, so an incumbent never finds a node of the
//! same name older than itself.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use chitchat::{ChitchatId, NodeState};
use tokio::time::Instant;

use super::{
    Liveness, Member,
    record::{self, AGE_KEY, NodeRecord, Phase},
};
use crate::{
    collections::{VecMap, VecSet, sort_by_key},
    ids::{Generation, NodeName},
    transport::is_client,
};

/// Gossip intervals without a heartbeat that are never held against a node. chitchat's detector
/// scales with the rate of news, so after a burst it would suspect a node within one interval.
pub(super) const SILENT_INTERVALS: u32 = 5;

/// A rival must outrank us this long: more than stale heartbeats can keep a dead node live.
const OUTRANKED_INTERVALS: u32 = 8;

/// After this long, a contest that age has not settled is between nodes that started together.
const DEADLOCK_INTERVALS: u32 = 16;

/// How long a client stays in the view after it was last live: until all have seen it go.
const CLIENT_MEMORY: Duration = Duration::from_secs(30);

pub(super) struct MemberTracker {
    us: ChitchatId,
    interval: Duration,
    began: Instant,
    observed: Instant,
    incarnations: VecMap<ChitchatId, Incarnation>,
    contested_since: Option<Instant>,
    outranked_since: Option<Instant>,
}

struct Incarnation {
    /// Kept while chitchat resets and refills the node's state.
    record: Option<NodeRecord>,
    values: BTreeMap<String, String>,
    version: (u64, u64),
    heartbeat: u64,
    /// When its heartbeat last rose.
    beat_at: Option<Instant>,
    first_seen: Instant,
    /// It began to gossip at most this many milliseconds after we did.
    began_ms: i128,
    beat_state: HeartbeatState,
    last_live: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HeartbeatState {
    /// Just heard of. Left out of the view, so that no node joins as a suspect.
    Unproven,
    Live,
    Silent,
}

#[derive(Default)]
pub(super) struct Observation {
    /// Whether [`MemberTracker::members`] may give another answer.
    pub(super) changed: bool,
    /// Nodes that may be live; an exchange with them settles it without waiting for a round.
    pub(super) maybe_live: VecSet<SocketAddr>,
}

/// Where this node stands with its name.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum NameStatus {
    Sole,
    Contested,
    LostTo(SocketAddr),
}

type Candidate<'a> = (&'a ChitchatId, &'a Incarnation, &'a NodeRecord);

impl MemberTracker {
    pub(super) fn new(us: ChitchatId, interval: Duration, now: Instant) -> Self {
        Self {
            us,
            interval,
            began: now,
            observed: now,
            incarnations: VecMap::new(),
            contested_since: None,
            outranked_since: None,
        }
    }

    pub(super) fn age(&self, now: Instant) -> Duration {
        now - self.began
    }

    /// Must be called at least once an interval: a longer gap is taken for a pause of this process.
    pub(super) fn observe(
        &mut self,
        states: &BTreeMap<ChitchatId, NodeState>,
        detected_live: &VecSet<&ChitchatId>,
        now: Instant,
    ) -> Observation {
        let patience = self.interval * SILENT_INTERVALS;
        let paused = (now - self.observed).saturating_sub(self.interval * 2);
        let our_age = self.age(now).as_millis() as i128;
        self.observed = now;
        let before = self.incarnations.len();
        self.incarnations.retain(|id, _| states.contains_key(id));
        let mut seen = Observation { changed: self.incarnations.len() < before, ..<_>::default() };
        for (id, state) in states {
            let heartbeat = state.heartbeat().into();
            let mut is_new = false;
            let known = self.incarnations.entry(id.clone()).or_insert_with(|| {
                is_new = true;
                Incarnation::new(heartbeat, our_age, now)
            });
            seen.changed |= known.read(state, our_age);

            known.beat_at = known.beat_at.map(|at| at + paused);
            let recent = known.beat_at.is_some_and(|at| now - at < patience);
            let rose = heartbeat > known.heartbeat;
            if rose {
                known.heartbeat = heartbeat;
                known.beat_at = Some(now);
            }
            let beat_state = match known.beat_state {
                _ if *id == self.us => HeartbeatState::Live,
                // One rise may be old news of a dead node, so coming to life takes two.
                _ if rose && recent => HeartbeatState::Live,
                HeartbeatState::Live if rose || recent || detected_live.contains(id) => {
                    HeartbeatState::Live
                }
                HeartbeatState::Unproven if now - known.first_seen < patience => {
                    HeartbeatState::Unproven
                }
                _ => HeartbeatState::Silent,
            };
            seen.changed |= std::mem::replace(&mut known.beat_state, beat_state) != beat_state;
            if beat_state == HeartbeatState::Live {
                known.last_live = Some(now);
            } else if is_new || rose {
                seen.maybe_live.insert(id.gossip_advertise_addr);
            }
        }
        seen
    }

    pub(super) fn members(
        &self,
        before: &BTreeMap<NodeName, Member>,
        now: Instant,
    ) -> BTreeMap<NodeName, Member> {
        let mut by_name = VecMap::<_, Vec<_>>::new();
        for entry @ (_, _, record) in self.candidates() {
            by_name.entry(&record.name).or_default().push(entry);
        }
        let member = |(id, known, record): Candidate<'_>| {
            let generation = Generation(id.generation_id);
            let liveness = known.liveness();
            let unchanged = before.get(&record.name).filter(|old| {
                (old.store, old.generation, old.liveness) == (record.store, generation, liveness)
            });
            Member {
                name: record.name.clone(),
                store: record.store,
                generation,
                address: id.gossip_advertise_addr,
                zone: record.zone.clone(),
                region: record.region.clone(),
                capabilities: record.capabilities.clone(),
                cluster: record.cluster,
                liveness,
                leaving: record.phase != Phase::Up,
                since: unchanged.map_or(now, |old| old.since),
                values: known.values.clone(),
            }
        };
        let holders = by_name.into_iter().filter_map(|(name, entries)| {
            let ours = entries.iter().copied().find(|(id, ..)| **id == self.us);
            Some((name.clone(), member(ours.or_else(|| holder(entries))?)))
        });
        holders.collect()
    }

    /// Judges the live nodes that have our name at other addresses.
    pub(super) fn name_status(&mut self, ours: &NodeRecord, now: Instant) -> NameStatus {
        let us = (self.us.generation_id, self.us.gossip_advertise_addr);
        let lasted = |since: Instant, intervals| now - since >= self.interval * intervals;
        let deadlocked = self.contested_since.is_some_and(|at| lasted(at, DEADLOCK_INTERVALS));
        let gossip_delay = (self.interval * SILENT_INTERVALS).as_millis() as i128;
        let mut contested = false;
        let mut senior = None;
        for (id, rival, record) in self.candidates() {
            let address = id.gossip_advertise_addr;
            let them = (id.generation_id, address);
            if record.name != ours.name
                || address == self.us.gossip_advertise_addr
                || rival.liveness() != Liveness::Live
            {
                continue;
            }
            contested = true;
            let outranks = match (record.cluster, ours.cluster) {
                (Some(_), None) => true,
                (None, Some(_)) => false,
                _ => {
                    rival.began_ms < 0 || (deadlocked && rival.began_ms < gossip_delay && them < us)
                }
            };
            senior = senior.or(outranks.then_some(address));
        }
        let outranked_since = senior.map(|_| self.outranked_since.unwrap_or(now));
        let lost = outranked_since.is_some_and(|at| lasted(at, OUTRANKED_INTERVALS));
        self.outranked_since = outranked_since;
        self.contested_since = contested.then(|| self.contested_since.unwrap_or(now));
        match senior {
            Some(holder) if lost => NameStatus::LostTo(holder),
            _ if contested => NameStatus::Contested,
            _ => NameStatus::Sole,
        }
    }

    /// The incarnations that may appear in the view. Fresh nodes that have gossiped may go on to
    /// join different clusters.
    fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        let ours = self.incarnations.get(&self.us).and_then(|us| us.record.as_ref()?.cluster);
        self.incarnations.iter().filter_map(move |(id, known)| {
            let record = known.record.as_ref()?;
            let foreign = record.cluster.zip(ours).is_some_and(|(theirs, ours)| theirs != ours);
            let shown = match record.phase {
                Phase::Up | Phase::Leaving => known.beat_state != HeartbeatState::Unproven,
                Phase::Left => true,
                Phase::Yielded => *id == self.us,
            };
            let is_forgotten = is_client(Generation(id.generation_id))
                && self.observed - known.last_live.unwrap_or(known.first_seen) > CLIENT_MEMORY;
            (shown && !foreign && !is_forgotten).then_some((id, known, record))
        })
    }
}

/// Which of the incarnations with one name stands for it.
fn holder(mut entries: Vec<Candidate<'_>>) -> Option<Candidate<'_>> {
    sort_by_key(&mut entries, |(id, ..)| std::cmp::Reverse(id.generation_id));
    // A restart supersedes at once. A wiped node's generation may be lower than its predecessor's.
    let mut restarted = VecSet::new();
    entries.retain(|(id, _, record)| restarted.insert((id.gossip_advertise_addr, record.store)));
    let mut taken = VecSet::new();
    let live = entries.iter().filter(|(id, known, _)| {
        known.liveness() == Liveness::Live && taken.insert(id.gossip_advertise_addr)
    });
    let incumbent = live.min_by_key(|(id, known, record)| {
        (record.cluster.is_none(), known.began_ms, id.generation_id)
    });
    // The last one seen live, so that a rival that died does not come to stand for the incumbent.
    let latest = || entries.iter().max_by_key(|(id, known, _)| (known.last_live, id.generation_id));
    incumbent.or_else(latest).copied()
}

impl Incarnation {
    fn new(heartbeat: u64, our_age: i128, now: Instant) -> Self {
        Self {
            record: None,
            values: BTreeMap::new(),
            version: (0, 0),
            heartbeat,
            beat_at: None,
            first_seen: now,
            began_ms: our_age,
            beat_state: HeartbeatState::Unproven,
            last_live: None,
        }
    }

    /// Returns whether the state had changed.
    fn read(&mut self, state: &NodeState, our_age: i128) -> bool {
        if self.version == state.monotonic_property() {
            return false;
        }
        self.version = state.monotonic_property();
        self.record = NodeRecord::read(state).or(self.record.take());
        self.values = record::read_values(state);
        if let Some(age) = state.get(AGE_KEY).and_then(|age| age.parse::<u64>().ok()) {
            self.began_ms = self.began_ms.min(our_age - i128::from(age));
        }
        true
    }

    fn liveness(&self) -> Liveness {
        match (&self.record, self.beat_state) {
            (Some(record), _) if record.phase >= Phase::Left => Liveness::Left,
            (_, HeartbeatState::Live) => Liveness::Live,
            _ => Liveness::Suspect,
        }
    }
}
