//! Finds the node that serves a sticky key.
//!
//! Hashing alone would hand some keys to every node that joins or returns. So the node that serves
//! a key remembers it, under a stamp, and a router asks all candidates before its first call: the
//! highest stamp has the key, and only a key that nobody has is placed by rendezvous hashing. Each
//! look-up raises the winner's stamp, so routers that came to differ agree again at their next.
//! Only a router that reaches most nodes raises it to the time, past the stamps of the others.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{
    choice::{Candidate, HealthEpoch, PoolId},
    recent_keys::{KEY_BITS, RecentKeys, route_of},
    wire::{ANSWER_TIMEOUT, ClaimKey},
};
use crate::{
    actor::{Actors, Backoff, Retries},
    collections::VecMap,
    ids::NodeName,
    transport::Transport,
};

/// For the keys that a node holds, and for those that it has looked up: some 20 and 30 MB.
const KEYS_MAX: usize = 1 << 18;

/// Half of the requests of one name that a peer runs at once.
const LOOKUPS_MAX: usize = 512;

/// A key in use is looked up again this often, in the background.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct StickyKeys {
    actors: Actors,
    transport: Transport,
    /// The stamps of the keys that this node serves.
    held: Mutex<RecentKeys<u64>>,
    known: Mutex<KeyLocations>,
}

struct KeyLocations {
    places: RecentKeys<KeyLocation>,
    /// Each one's sender is dropped when the look-up ends.
    lookups: VecMap<u128, watch::Receiver<()>>,
    /// Paces look-ups while they fail.
    retries: Retries,
}

impl KeyLocations {
    /// A route gets a place only while it has fewer than are free, so some are always left.
    fn has_room_to_look_up(&self, key: u128) -> bool {
        let own = self.lookups.keys().filter(|other| route_of(**other) == route_of(key)).count();
        own + self.lookups.len() < LOOKUPS_MAX
    }
}

struct KeyLocation {
    node: NodeName,
    epoch: HealthEpoch,
    found: Instant,
}

impl StickyKeys {
    pub(super) fn new(actors: Actors, transport: Transport) -> Self {
        let retries = Backoff::BRIEF.retries(actors.env().random());
        let known =
            KeyLocations { places: RecentKeys::new(KEYS_MAX), lookups: VecMap::new(), retries };
        Self {
            actors,
            transport,
            held: Mutex::new(RecentKeys::new(KEYS_MAX)),
            known: Mutex::new(known),
        }
    }

    pub(super) fn claim(&self, ClaimKey { key, stamp }: ClaimKey) -> Option<u64> {
        let mut held = self.held.lock();
        let before = held.peek(key).copied();
        if let Some(stamp) = stamp {
            held.put(key, stamp.max(before.unwrap_or_default()));
        }
        before.max(stamp)
    }

    /// The pool of `key` among `candidates`, which are of one pool and at least one. If its node is
    /// not known yet, `Err` has the look-up to wait for, unless that could not begin.
    pub(super) fn locate(
        self: &Arc<Self>,
        key: &str,
        capabilities: &BTreeSet<String>,
        candidates: &[&Candidate],
        may_look_up: bool,
        reaches_majority: impl FnOnce() -> bool,
    ) -> Result<PoolId, Option<watch::Receiver<()>>> {
        let key = identify(&candidates[0].pool_id.pool, capabilities, key);
        let known = &mut *self.known.lock();
        let found = known.places.get(key).and_then(|place| {
            let is_it = |it: &&&Candidate| it.pool_id.node == place.node && it.epoch == place.epoch;
            Some((candidates.iter().find(is_it)?.pool_id.clone(), place.found))
        });
        if found.as_ref().is_none_or(|(_, found)| found.elapsed() >= REFRESH_INTERVAL)
            && may_look_up
            && !known.lookups.contains_key(&key)
            && known.has_room_to_look_up(key)
        {
            let (running, lookup) = watch::channel(());
            known.lookups.insert(key, lookup);
            let nodes = candidates.iter().map(|it| (it.pool_id.node.clone(), it.epoch)).collect();
            self.actors.spawn_background(self.clone().look_up(
                key,
                nodes,
                reaches_majority(),
                running,
            ));
        }
        // Once the actors have shut down, a look-up is dropped. Waiting for it would take no time.
        let running = || known.lookups.get(&key).filter(|lookup| lookup.has_changed().is_ok());
        found.map(|(pool_id, _)| pool_id).ok_or_else(|| running().cloned())
    }

    async fn look_up(
        self: Arc<Self>,
        key: u128,
        nodes: Vec<(NodeName, HealthEpoch)>,
        reaches_majority: bool,
        _running: watch::Sender<()>,
    ) {
        let place = self.place(key, nodes, reaches_majority).await;
        if place.is_none() {
            let delay = self.known.lock().retries.next_delay();
            sleep(delay).await;
        }
        let mut known = self.known.lock();
        known.lookups.remove(&key);
        if let Some(place) = place {
            known.retries.reset();
            known.places.put(key, place);
        }
    }

    /// `None` unless all answer: the silent one may have the key, and is not yet known to be gone.
    async fn place(
        &self,
        key: u128,
        nodes: Vec<(NodeName, HealthEpoch)>,
        reaches_majority: bool,
    ) -> Option<KeyLocation> {
        let question = ClaimKey { key, stamp: None };
        let asked: Vec<_> = nodes.iter().map(|(node, _)| self.ask(node, question)).collect();
        let stamps = try_join_all(asked).await.ok()?;
        let ranked = stamps.into_iter().zip(nodes);
        let (stamp, (node, epoch)) =
            ranked.max_by_key(|(stamp, (node, _))| (*stamp, affinity(key, node)))?;
        // The time only orders this claim after those of nodes that are out of reach now.
        let now = self.actors.env().cluster_time().duration_since(UNIX_EPOCH).unwrap_or_default();
        let floor = if reaches_majority { now.as_millis() as u64 } else { 0 };
        let stamp = stamp.unwrap_or_default().saturating_add(1).max(floor);
        self.ask(&node, ClaimKey { key, stamp: Some(stamp) }).await.ok()?;
        Some(KeyLocation { node, epoch, found: Instant::now() })
    }

    async fn ask(&self, node: &NodeName, claim: ClaimKey) -> Result<Option<u64>, ()> {
        if *node == self.transport.identity().name {
            return Ok(self.claim(claim));
        }
        self.transport.call(node, &claim, ANSWER_TIMEOUT).await.map_err(drop)
    }
}

/// Routes that differ in their candidates must not take keys from each other. The highest bits are
/// those of the route alone, for [`route_of`].
fn identify(pool: &str, capabilities: &BTreeSet<String>, key: &str) -> u128 {
    let mut hasher = Xxh3Default::new();
    for part in [pool].into_iter().chain(capabilities.iter().map(String::as_str)) {
        hasher.update(&(part.len() as u64).to_le_bytes());
        hasher.update(part.as_bytes());
    }
    let route = hasher.digest();
    hasher.update(key.as_bytes());
    u128::from(route as u32) << KEY_BITS | hasher.digest128() >> (u128::BITS - KEY_BITS)
}

fn affinity(key: u128, node: &NodeName) -> u64 {
    xxh3_64(&[&key.to_le_bytes()[..], node.as_str().as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_routes_keys_displaces_only_its_own() {
        let key = |pool, number: u32| identify(pool, &BTreeSet::new(), &number.to_string());
        let mut keys = RecentKeys::new(100);
        (0..10).for_each(|number| keys.put(key("quiet", number), ()));
        (0..1000).for_each(|number| keys.put(key("flooded", number), ()));
        let kept =
            |pool| (0..1000).filter(|&it| keys.peek(key(pool, it)).is_some()).collect::<Vec<_>>();
        assert_eq!(kept("quiet"), Vec::from_iter(0..10));
        assert_eq!(kept("flooded"), Vec::from_iter(910..1000));
    }
}
