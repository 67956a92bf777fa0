//! The activations of one type of sharded actor, shard by shard.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use actix::{Actor, Context};
use bytes::Bytes;
use dashmap::DashMap;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Activation, Load, ShardedSpec, Species, luggage, remembered};
use crate::{
    actor::{Address, Exit, Reason},
    ids::{NodeName, ShardId},
    placement,
    remote::{
        Bound, CallTarget, Endpoint, Envelope, Gate, Place, Refused, Remotes, Responder, ShardHost,
    },
    shard::{Format, Lease, Releases, Verdict},
};

/// Residents looked at in one sweep of one shard, which holds the shard's lock meanwhile.
const SWEEP_MAX: usize = 2048;

/// When memory is short, an actor is passivated after this part of its idle time…
const SHED_DIVISOR: u32 = 4;

/// …and one of the library's own, which loses nothing by it, after this.
const SHED_BUILT_IN_AFTER: Duration = Duration::from_secs(3);

/// Schedulers that have all been stalled for this long will stop no actor in time.
const WEDGED_AFTER: Duration = Duration::from_secs(3);

/// Packed state that waits for the actor's next instance. It is empty if packing failed.
type Locker = Arc<Mutex<Option<Bytes>>>;

pub(super) struct Population<A: Actor<Context = Context<A>>> {
    sharded: Arc<ShardedSpec<A>>,
    remotes: Remotes,
    releases: Releases,
    houses: DashMap<ShardId, Arc<House<A>>>,
    /// States that should have been handed over, and are gone.
    lost: Arc<AtomicU64>,
}

/// One shard under one lease.
struct House<A: Actor<Context = Context<A>>> {
    lease: Arc<Lease>,
    back_door: Arc<BackDoor>,
    inside: Mutex<Inside<A>>,
}

/// The gate for calls from the shard's own actors. A type that stops last keeps it open during a
/// hand-over, so that the handlers and hooks which the hand-over waits for can finish.
struct BackDoor {
    lease: Lease,
    lingers: AtomicBool,
}

impl Gate for BackDoor {
    fn admits(&self) -> bool {
        if self.lingers.load(SeqCst) { self.lease.is_held() } else { self.lease.is_serving() }
    }
}

struct Inside<A: Actor<Context = Context<A>>> {
    residents: BTreeMap<Arc<str>, Resident<A>>,
    messages: u64,
    /// Where the next sweep starts.
    swept_to: Option<Arc<str>>,
    /// Keys that are always on, while their type is not in use.
    unstarted: Vec<Arc<str>>,
    /// The highest version among the states that were last packed, here or by the last leader.
    packed_version: u32,
    /// Whether a hand-over has taken the states, and so answers for them.
    is_handed_over: bool,
}

struct Resident<A: Actor<Context = Context<A>>> {
    address: Address<A>,
    /// Its count of handled messages, and since when that has stood.
    handled: u64,
    idle_since: Instant,
    /// Whether the log has been told to start it after a failover.
    is_remembered: bool,
    /// For a type that hands over its state.
    locker: Option<Locker>,
}

impl<A: Actor<Context = Context<A>>> Population<A> {
    pub(super) fn new(sharded: ShardedSpec<A>, remotes: Remotes, releases: Releases) -> Self {
        Self {
            sharded: Arc::new(sharded),
            remotes,
            releases,
            houses: DashMap::with_shard_amount(16),
            lost: Arc::default(),
        }
    }

    fn is_in_use(&self) -> bool {
        matches!(self.releases.check(&Format::actor(self.name()).at(1)), Verdict::Open)
    }

    fn house(&self, shard: ShardId) -> Option<Arc<House<A>>> {
        self.houses.get(&shard).map(|house| house.clone())
    }

    fn activate(&self, lease: &Arc<Lease>, key: &Arc<str>, state: Option<Bytes>) -> Resident<A> {
        let shard = lease.shard();
        let term = lease.term();
        let remotes = self.remotes.clone();
        let activation = Activation { key: key.clone(), shard, term, remotes };
        let sharded = self.sharded.clone();
        if sharded.luggage.is_none() && state.is_some() {
            report_loss(self.name(), key, &"this release does not call `hand_over()` for its type");
            self.lost.fetch_add(1, SeqCst);
        }
        let locker = sharded.luggage.as_ref().map(|_| Locker::new(Mutex::new(state)));
        let waiting = locker.clone();
        let lost = self.lost.clone();
        let factory = move || {
            let mut actor = (sharded.factory)(&activation);
            // Only one instance resumes: after a panic the state would be out of date.
            let state = waiting.as_ref().and_then(|locker| locker.lock().take());
            if let (Some(state), Some(luggage)) = (state, &sharded.luggage) {
                if state.is_empty() {
                    // It could not be packed for a move to another scheduler.
                    lost.fetch_add(1, SeqCst);
                } else if let Err(error) =
                    activation.remotes.scope(|| (luggage.unpack)(&mut actor, &state))
                {
                    report_loss(&sharded.protocol.name, &activation.key, &error);
                    lost.fetch_add(1, SeqCst);
                }
            }
            actor
        };
        let loses_nothing = self.is_built_in() && self.sharded.idle.is_some();
        let packer = match &locker {
            Some(locker) => Some(Box::new(self.packer(key, locker)) as _),
            None if loses_nothing => Some(Box::new(|_: &mut A| ()) as _),
            None => None,
        };
        let label = format!("{}/{key}", self.name()).into();
        let address = self.remotes.actors().activate_as(label, factory, packer, lease.clone());
        Resident { address, handled: 0, idle_since: Instant::now(), is_remembered: false, locker }
    }

    /// Puts an actor's state into its locker, unless a move to another scheduler has just done so.
    fn packer(&self, key: &Arc<str>, locker: &Locker) -> impl Fn(&mut A) + Send + Sync + use<A> {
        let key = key.clone();
        let locker = locker.clone();
        let sharded = self.sharded.clone();
        let remotes = self.remotes.clone();
        move |actor| {
            let is_empty = locker.lock().is_none();
            let Some(luggage) = sharded.luggage.as_ref().filter(|_| is_empty) else { return };
            match remotes.scope(|| (luggage.pack)(actor)) {
                Ok(state) => *locker.lock() = state,
                Err(error) => {
                    report_loss(&sharded.protocol.name, &key, &error);
                    *locker.lock() = Some(Bytes::new());
                }
            }
        }
    }

    /// The key's live activation, started if there is none. `None` once `gate` has shut: checked
    /// under the lock, so that `stop` sees every activation.
    fn resident(&self, house: &House<A>, gate: &dyn Gate, key: &str) -> Option<Address<A>> {
        let mut inside = house.inside.lock();
        inside.messages += 1;
        if let Some(resident) = inside.residents.get(key).filter(|it| !it.address.is_closed()) {
            return Some(resident.address.clone());
        }
        gate.admits().then(|| {
            let key = key.into();
            let mut resident = self.activate(&house.lease, &key, None);
            resident.is_remembered =
                self.remembers() && remembered::set(&house.lease, self.name(), &key, true);
            let address = resident.address.clone();
            inside.residents.insert(key, resident);
            address
        })
    }

    /// The key's live activation, for the library's own messages.
    pub(super) fn activation(&self, shard: ShardId, key: &str) -> Option<Address<A>> {
        let house = self.house(shard)?;
        self.resident(&house, &*house.lease, key)
    }

    /// Has `deliver` put a call into the mailbox of its activation, or answers the call.
    pub(super) fn admit(
        &self,
        to: CallTarget<'_>,
        mut responder: Responder,
        deliver: impl Fn(&Address<A>, Responder) -> Result<(), Refused>,
    ) {
        let Some(house) = self.house(to.shard).filter(|house| house.lease.term() == to.term) else {
            return responder.redirect();
        };
        let gate: Arc<dyn Gate> =
            if to.from_within { house.back_door.clone() } else { house.lease.clone() };
        if !gate.admits() {
            return responder.redirect();
        }
        responder.guard(gate.clone());
        // An activation can be passivated between being found and being written to; its
        // successor is new, so a second try is enough unless the node is stopping.
        for _ in 0..2 {
            let Some(address) = self.resident(&house, &*gate, to.key) else {
                return responder.redirect();
            };
            match deliver(&address, responder) {
                Ok(()) => return,
                Err((returned, _)) if address.is_closed() => responder = returned,
                Err((returned, reason)) => return returned.refuse(reason),
            }
        }
        responder.refuse(Reason::Stopped);
    }

    /// Shuts the back door, so that no activation is started after this.
    fn close(&self, shard: ShardId) -> Vec<(Arc<str>, Address<A>, Option<Locker>)> {
        let Some(house) = self.house(shard) else { return Vec::new() };
        house.back_door.lingers.store(false, SeqCst);
        let inside = house.inside.lock();
        let residents = inside.residents.iter();
        residents.map(|(key, it)| (key.clone(), it.address.clone(), it.locker.clone())).collect()
    }

    /// Decides what follows an activation that has ended while its shard is served.
    fn replace(
        &self,
        house: &House<A>,
        key: &Arc<str>,
        ended: &Resident<A>,
    ) -> Option<Resident<A>> {
        let has_stopped_itself = ended.address.watch().now_or_never() == Some(Exit::Normal);
        let is_forgotten =
            || has_stopped_itself && remembered::set(&house.lease, self.name(), key, false);
        let restarts =
            self.sharded.always_on.contains(key) || (self.remembers() && !is_forgotten());
        restarts.then(|| Resident {
            is_remembered: ended.is_remembered,
            ..self.activate(&house.lease, key, None)
        })
    }
}

fn versions(states: &[(Arc<str>, Bytes)]) -> BTreeSet<u32> {
    states.iter().map(|(_, state)| luggage::contents(state).version).collect()
}

/// Has `versions` put to use before they are written. If one cannot be, its states are written even
/// so, and go to a node that reads them.
async fn record_versions(
    releases: &Releases,
    kind: &str,
    versions: &BTreeSet<u32>,
    deadline: Instant,
) {
    for &version in versions {
        let need = Format::actor(kind).at(version);
        let outcome = timeout_at(deadline, releases.require(&need)).await;
        if let Err(reason) = outcome.unwrap_or(Err(Reason::Timeout)) {
            tracing::warn!(
                kind,
                version,
                %reason,
                "a state has no older form, so its shard moves only to a node that reads this one"
            );
        }
    }
}

fn report_loss(kind: &str, key: &str, error: &dyn std::fmt::Display) {
    tracing::error!(kind, ?key, %error, "cannot hand over an actor's state; it is lost");
}

impl<A: Actor<Context = Context<A>>> ShardHost for Population<A> {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        self.admit(to, responder, |address, responder| {
            self.sharded.protocol.deliver(address, envelope, responder)
        });
    }

    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>> {
        Some(Box::pin(self.house(shard)?.inside.lock().residents.get(key)?.address.watch()))
    }
}

impl<A: Actor<Context = Context<A>>> Species for Population<A> {
    fn name(&self) -> &Arc<str> {
        &self.sharded.protocol.name
    }

    fn is_built_in(&self) -> bool {
        self.sharded.is_built_in
    }

    fn remembers(&self) -> bool {
        self.sharded.remembers
    }

    fn endpoint(&self, key: &str) -> Arc<dyn Endpoint> {
        Bound::endpoint(&self.sharded.protocol, self.remotes.address(Place::Keyed(key.into())))
    }

    fn open(&self, lease: &Lease, handed_over: Vec<(Arc<str>, Bytes)>, remembered: Vec<Arc<str>>) {
        let shards = self.remotes.shard_count().expect("a node with a lease has a cluster");
        let packed_version = versions(&handed_over).pop_last().unwrap_or(1);
        let is_here =
            |key: &&Arc<str>| placement::shard_of(key.as_bytes(), shards) == lease.shard();
        let always_on = self.sharded.always_on.iter().filter(is_here).cloned();
        let (always_on, unstarted): (Vec<_>, Vec<_>) = always_on.partition(|_| self.is_in_use());
        let stateless = always_on.iter().chain(&remembered).map(|key| (key.clone(), None));
        let starting: BTreeMap<_, _> = stateless
            .chain(handed_over.into_iter().map(|(key, state)| (key, Some(state))))
            .collect();
        let back_door =
            Arc::new(BackDoor { lease: lease.clone(), lingers: self.is_built_in().into() });
        let lease = Arc::new(lease.clone());
        let start = |(key, state)| {
            let resident = Resident {
                is_remembered: remembered.binary_search(&key).is_ok(),
                ..self.activate(&lease, &key, state)
            };
            (key, resident)
        };
        let residents = starting.into_iter().map(start).collect();
        let inside = Mutex::new(Inside {
            residents,
            messages: 0,
            swept_to: None,
            unstarted,
            packed_version,
            is_handed_over: false,
        });
        self.houses.insert(lease.shard(), Arc::new(House { lease, back_door, inside }));
    }

    fn stop(&self, shard: ShardId, limit: Duration) -> BoxFuture<'static, Vec<(Arc<str>, Bytes)>> {
        let house = self.house(shard);
        let mut residents = self.close(shard);
        residents.retain(|(_, address, _)| !address.is_closed());
        for (key, address, locker) in &residents {
            let packer = locker.as_ref().map(|locker| self.packer(key, locker));
            address.stop_with(move |actor| packer.into_iter().for_each(|pack| pack(actor)));
        }
        let is_wedged = !residents.is_empty() && self.remotes.actors().wedged_for() >= WEDGED_AFTER;
        let limit = if is_wedged { Duration::ZERO } else { limit };
        let kind = self.name().clone();
        let releases = self.releases.clone();
        Box::pin(async move {
            let deadline = Instant::now() + limit;
            let all_stopped = async {
                for (_, address, _) in &residents {
                    address.watch().await;
                }
            };
            if timeout_at(deadline, all_stopped).await.is_err() {
                let late = residents.iter().filter(|(_, address, _)| !address.is_closed());
                let late = late.inspect(|(_, address, _)| address.kill()).count();
                tracing::warn!(%kind, %shard, late, "actors did not stop in time and were killed");
            }
            let states = residents.into_iter().filter_map(|(key, address, locker)| {
                let state = locker?.lock().clone();
                if state.is_none() && address.watch().now_or_never() != Some(Exit::Normal) {
                    report_loss(&kind, &key, &"it panicked, or did not stop in time");
                    return Some((key, Bytes::new()));
                }
                Some((key, state?))
            });
            let states: Vec<_> = states.collect();
            let versions = versions(&states);
            if let Some(house) = house {
                house.inside.lock().packed_version = versions.last().copied().unwrap_or(1);
            }
            record_versions(&releases, &kind, &versions, deadline).await;
            states
        })
    }

    fn mark_handed_over(&self, shard: ShardId) {
        self.house(shard).inspect(|house| house.inside.lock().is_handed_over = true);
    }

    /// Only packing shows whether a state has an older form. A planned move finds that out by
    /// trying; a node that is stopping has one try, and so expects the newest.
    fn suits(&self, shard: ShardId, node: &NodeName, is_leaving: bool) -> bool {
        let newest = self.sharded.luggage.as_ref().map_or(1, |luggage| luggage.version);
        let Some(house) = self.house(shard).filter(|_| newest > 1) else { return true };
        let inside = house.inside.lock();
        let version = if is_leaving { newest } else { inside.packed_version.min(newest) };
        inside.residents.is_empty()
            || !self.releases.is_lacked_by(&Format::actor(self.name()).at(version), node)
            || self.remotes.actors().wedged_for() >= WEDGED_AFTER
    }

    fn count_lost(&self, states: usize) {
        if states > 0 {
            tracing::error!(kind = &**self.name(), states, "actors have lost their states");
            self.lost.fetch_add(states as u64, SeqCst);
        }
    }

    fn lost_states(&self) -> u64 {
        self.lost.load(SeqCst)
    }

    fn kill(&self, shard: ShardId) {
        let residents = self.close(shard);
        if self.house(shard).is_some_and(|house| !house.inside.lock().is_handed_over) {
            let with_state = residents.iter().filter(|(_, address, locker)| {
                // One that has noticed the end of the lease was killed by that.
                let has_stopped = address.watch().now_or_never() == Some(Exit::Normal);
                locker.as_ref().is_some_and(|it| it.lock().is_some() || !has_stopped)
            });
            self.count_lost(with_state.count());
        }
        residents.iter().for_each(|(_, address, _)| address.kill());
        self.houses.remove(&shard);
    }

    fn sweep(&self, shard: ShardId) {
        let Some(house) = self.house(shard) else { return };
        let now = Instant::now();
        let mut idle = Vec::new();
        let mut ended = Vec::new();
        let mut inside = house.inside.lock();
        if !house.lease.is_serving() {
            return;
        }
        if !inside.unstarted.is_empty() && self.is_in_use() {
            for key in std::mem::take(&mut inside.unstarted) {
                let start = || self.activate(&house.lease, &key, None);
                inside.residents.entry(key.clone()).or_insert_with(start);
            }
        }
        let from = inside.swept_to.take().unwrap_or_default();
        let mut residents = inside.residents.range_mut(from..);
        for (key, resident) in residents.by_ref().take(SWEEP_MAX) {
            let handled = resident.address.handled();
            if resident.address.is_closed() {
                match self.replace(&house, key, resident) {
                    Some(successor) => *resident = successor,
                    None => ended.push(key.clone()),
                }
            } else if self.remembers() {
                resident.is_remembered =
                    resident.is_remembered || remembered::set(&house.lease, self.name(), key, true);
            } else if std::mem::replace(&mut resident.handled, handled) != handled {
                resident.idle_since = now;
            } else if self.sharded.idle.is_some_and(|limit| now - resident.idle_since >= limit)
                && !self.sharded.always_on.contains(key)
            {
                resident.idle_since = now;
                idle.push(resident.address.clone());
            }
        }
        inside.swept_to = residents.next().map(|(key, _)| key.clone());
        for key in ended {
            inside.residents.remove(&key);
        }
        drop(inside);
        idle.iter().for_each(Address::passivate);
    }

    fn shed(&self, for_real: bool) -> usize {
        let Some(limit) = self.sharded.idle.filter(|_| !self.remembers()) else { return 0 };
        let limit = if self.is_built_in() { SHED_BUILT_IN_AFTER } else { limit / SHED_DIVISOR };
        let mut houses: Vec<_> = self.houses.iter().map(|house| house.clone()).collect();
        houses.sort_by_key(|house| house.lease.shard());
        let now = Instant::now();
        let mut count = 0;
        for house in houses {
            let inside = house.inside.lock();
            let idle = inside.residents.iter().filter(|(key, it)| {
                now - it.idle_since >= limit
                    && it.handled == it.address.handled()
                    && !self.sharded.always_on.contains(*key)
            });
            let idle = idle.inspect(|_| count += 1).filter(|_| for_real);
            idle.for_each(|(_, it)| it.address.passivate());
        }
        count
    }

    fn add_load(&self, loads: &mut BTreeMap<ShardId, Load>) {
        let houses: Vec<_> = self.houses.iter().map(|house| house.clone()).collect();
        for house in houses {
            let inside = house.inside.lock();
            let load = loads.entry(house.lease.shard()).or_default();
            load.actors += inside.residents.len();
            load.messages += inside.messages;
        }
    }
}
