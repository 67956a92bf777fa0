//! The activations of one type of sharded actor on one node, shard by shard.

mod idle;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, atomic::Ordering::SeqCst},
    time::Duration,
};

use actix::{Actor, Context};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

pub(super) use self::idle::IdleActor;
use super::{
    Activation, MemoryBudget, ShardedSpec,
    memory::{ActivationFence, Counted, TypeCounts},
    packing, remembered,
    sharded::Settings,
    typed::{AnyAddress, AnySpec, PackedState, report_loss},
};
use crate::{
    actor::{Exit, Reason},
    collections::VecSet,
    ids::{NodeName, ShardId},
    placement,
    remote::{
        AdmissionGate, CallTarget, Endpoint, Envelope, ErasedProtocol, RefusedCall, Remotes,
        Responder, ShardHost,
    },
    runtime::{Admitted, Leased, LedShards},
    shard::{Availability, Format, Lease, Release, Releases},
};

/// Schedulers that have all been stalled for this long will stop no actor in time.
const WEDGED_AFTER: Duration = Duration::from_secs(3);

/// A [`ShardedSpec`] with the actor's type erased.
pub(crate) struct ShardedDefinition {
    name: Arc<str>,
    messages: Vec<String>,
    settings: Settings,
    /// The newest version of its state, if it hands that over.
    state_version: Option<u32>,
    spec: Arc<dyn AnySpec>,
}

impl ShardedDefinition {
    pub(crate) fn new<A: Actor<Context = Context<A>>>(
        spec: ShardedSpec<A>,
    ) -> (ErasedProtocol, Self) {
        let kind = ErasedProtocol::of(&spec.protocol);
        let definition = Self {
            name: spec.protocol.name.clone(),
            messages: spec.protocol.message_names().map(String::from).collect(),
            settings: spec.settings.clone(),
            state_version: spec.state_codec.as_ref().map(|codec| codec.version),
            spec: Arc::new(spec),
        };
        (kind, definition)
    }

    pub(crate) fn describe(&self, release: &mut Release) {
        let version = self.state_version.unwrap_or(1);
        release.add(Format::actor(&self.name), version, Some(version));
        for message in &self.messages {
            release.add(Format::message(&self.name, message), 1, None);
        }
    }
}

/// What one shard asks of the node that leads it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) actors: usize,
    /// Messages that have arrived under the present lease.
    pub(crate) messages: u64,
}

pub(crate) struct Activations {
    definition: ShardedDefinition,
    remotes: Remotes,
    releases: Releases,
    shards: LedShards<Mutex<ShardActors>>,
    /// Set before any shard is opened.
    counts: OnceLock<Arc<TypeCounts>>,
}

type LedShard = Leased<Mutex<ShardActors>>;

/// What an activation is started for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    /// A new call, which is refused if memory is full.
    Called,
    /// Work that has begun: a durable message, a reminder, a hand-over, an actor that must run.
    Owed,
}

/// The actors of one shard under one lease.
struct ShardActors {
    /// For each kind of [`Start`].
    fences: [Arc<ActivationFence>; 2],
    by_key: BTreeMap<Arc<str>, LiveActor>,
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

impl ShardActors {
    fn fence(&self, start: Start) -> &Arc<ActivationFence> {
        &self.fences[start as usize]
    }
}

#[derive(Clone)]
struct LiveActor {
    address: Arc<dyn AnyAddress>,
    /// Its count of handled messages, and since when that has stood.
    handled: u64,
    idle_since: Instant,
    /// Whether the log has been told to start it after a failover.
    is_remembered: bool,
    /// For a type that hands over its state.
    state: Option<PackedState>,
}

impl LiveActor {
    fn has_stopped_normally(&self) -> bool {
        self.address.watch().now_or_never() == Some(Exit::Normal)
    }
}

impl Activations {
    pub(super) fn new(
        definition: ShardedDefinition,
        remotes: &Remotes,
        releases: &Releases,
    ) -> Arc<Self> {
        Arc::new(Self {
            definition,
            remotes: remotes.clone(),
            releases: releases.clone(),
            shards: LedShards::new(),
            counts: OnceLock::new(),
        })
    }

    /// Counts its activations together with those of the node's other types.
    pub(super) fn join_budget(&self, memory: &Arc<MemoryBudget>) {
        self.counts.get_or_init(|| TypeCounts::new(memory));
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.definition.name
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.definition.settings
    }

    /// The actor of `key`, wherever it is.
    pub(crate) fn endpoint(&self, key: &str) -> Arc<dyn Endpoint> {
        self.definition.spec.endpoint(&self.remotes, key)
    }

    /// Has `deliver` put a call into the mailbox of its activation, or answers the call.
    pub(super) fn deliver_with(
        &self,
        to: CallTarget<'_>,
        responder: Responder,
        deliver: &dyn Fn(&dyn AnyAddress, Responder) -> Result<(), RefusedCall>,
    ) {
        let Some(Admitted { shard, gate, mut responder }) = self.shards.admit(to, responder) else {
            return;
        };
        // An activation can be passivated between being found and being written to; its
        // successor is new, so a second try is enough unless the node is stopping.
        for _ in 0..2 {
            let address = match self.find_or_activate(&shard, &*gate, to.key, Start::Called) {
                Ok(address) => address,
                Err(Reason::Moved) => return responder.redirect(),
                Err(reason) => return responder.refuse(reason),
            };
            match deliver(&*address, responder) {
                Ok(()) => return,
                Err((returned, _)) if address.is_closed() => responder = returned,
                Err((returned, reason)) => return returned.refuse(reason),
            }
        }
        // Or its scheduler has found no memory for it.
        responder.refuse(self.counts().admit().err().unwrap_or(Reason::Stopped));
    }

    /// The key's activation, started if there is none, while this node serves the shard. It is for
    /// messages and reminders that are already stored, and so is started even if memory is full.
    pub(super) fn address(&self, shard: ShardId, key: &str) -> Option<Arc<dyn AnyAddress>> {
        let shard = self.shards.get(shard)?;
        self.find_or_activate(&shard, &*shard.lease, key, Start::Owed).ok()
    }

    /// Starts taking messages for the lease's shard, and starts the actors that need none.
    pub(super) fn open(
        &self,
        lease: &Lease,
        handed_over: Vec<(Arc<str>, Bytes)>,
        remembered: Vec<Arc<str>>,
    ) {
        let shard_count = self.remotes.shard_count().expect("a node with a lease has a cluster");
        let is_here =
            |key: &&Arc<str>| placement::shard_of(key.as_bytes(), shard_count) == lease.shard();
        let always_on = self.settings().always_on.iter().filter(is_here).cloned();
        let (always_on, unstarted): (Vec<_>, Vec<_>) = always_on.partition(|_| self.is_in_use());
        let packed_version = versions(&handed_over).max().unwrap_or(1);
        let fences = [Start::Called, Start::Owed].map(|start| {
            let may_refuse = start == Start::Called;
            Arc::new(ActivationFence {
                lease: lease.clone(),
                counts: self.counts().clone(),
                may_refuse,
            })
        });
        let mut actors = ShardActors {
            fences,
            by_key: BTreeMap::new(),
            messages: 0,
            swept_to: None,
            unstarted,
            packed_version,
            is_handed_over: false,
        };
        let fence = actors.fence(Start::Owed).clone();
        let with_state = handed_over.into_iter().map(|(key, state)| (key, Some(state)));
        let stateless = always_on.iter().chain(&remembered).map(|key| (key.clone(), None));
        for (key, state) in with_state.chain(stateless) {
            actors.by_key.entry(key).or_insert_with_key(|key| LiveActor {
                is_remembered: remembered.binary_search(key).is_ok(),
                ..self.activate(&fence, key, state)
            });
        }
        let shard = self.shards.insert(lease, Mutex::new(actors));
        shard.serve_own_actors_in_hand_over(self.settings().is_durable);
    }

    /// Stops the shard's actors, and kills those that take longer than `limit`. Gives the state of
    /// those that hand theirs over, which is empty where it was lost.
    pub(super) async fn stop(&self, shard: ShardId, limit: Duration) -> Vec<(Arc<str>, Bytes)> {
        let kind = self.name();
        let mut actors = self.stop_admitting(shard);
        actors.retain(|(_, actor)| !actor.address.is_closed());
        for (key, actor) in &actors {
            let spec = self.definition.spec.clone();
            spec.stop(&*actor.address, key, actor.state.clone(), &self.remotes);
        }
        let is_wedged = !actors.is_empty() && self.remotes.actors().wedged_for() >= WEDGED_AFTER;
        let deadline = Instant::now() + if is_wedged { Duration::ZERO } else { limit };
        let all_stopped = async {
            for (_, actor) in &actors {
                actor.address.watch().await;
            }
        };
        if timeout_at(deadline, all_stopped).await.is_err() {
            let late = actors.iter().map(|(_, it)| &it.address).filter(|it| !it.is_closed());
            let late = late.inspect(|address| address.kill()).count();
            tracing::warn!(%kind, %shard, late, "actors did not stop in time and were killed");
        }
        let states = actors.into_iter().filter_map(|(key, actor)| {
            let state = actor.state.as_ref()?.lock().clone();
            if state.is_none() && !actor.has_stopped_normally() {
                report_loss(kind, &key, &"it panicked, or did not stop in time");
                return Some((key, Bytes::new()));
            }
            Some((key, state?))
        });
        let states: Vec<_> = states.collect();
        if let Some(shard) = self.shards.get(shard) {
            shard.lock().packed_version = versions(&states).max().unwrap_or(1);
        }
        for version in versions(&states).collect::<VecSet<_>>() {
            self.put_to_use(version, deadline).await;
        }
        states
    }

    /// The caller of `stop` now answers for the states. Until then, `kill` counts them as lost.
    pub(super) fn mark_handed_over(&self, shard: ShardId) {
        if let Some(shard) = self.shards.get(shard) {
            shard.lock().is_handed_over = true;
        }
    }

    /// Whether `node` could read the shard's states. Only packing shows whether one has an older
    /// form. A planned move finds that out by trying; a node that is stopping has one try, and so
    /// expects the newest.
    pub(super) fn suits(&self, shard: ShardId, node: &NodeName, is_leaving: bool) -> bool {
        let newest = self.definition.state_version.unwrap_or(1);
        let Some(shard) = self.shards.get(shard).filter(|_| newest > 1) else { return true };
        let actors = shard.lock();
        let version = if is_leaving { newest } else { actors.packed_version.min(newest) };
        actors.by_key.is_empty()
            || !self.releases.is_lacked_by(&Format::actor(self.name()).at(version), node)
            || self.remotes.actors().wedged_for() >= WEDGED_AFTER
    }

    /// Notes states that should have been handed over, and are gone.
    pub(super) fn count_lost(&self, states: usize) {
        if states > 0 {
            tracing::error!(kind = &**self.name(), states, "actors have lost their states");
            self.counts().lost.fetch_add(states as u64, SeqCst);
        }
    }

    /// Their number since the node's start.
    pub(crate) fn lost_states(&self) -> u64 {
        self.counts().lost.load(SeqCst)
    }

    /// The actors that were stopped before their own idle time, for their memory, and whose state
    /// was nowhere else.
    pub(crate) fn dropped_states(&self) -> u64 {
        if self.settings().is_durable { 0 } else { self.counts().shed.load(SeqCst) }
    }

    /// The activations that were not started, for lack of memory.
    pub(crate) fn refused_activations(&self) -> u64 {
        self.counts().refused.load(SeqCst)
    }

    pub(super) fn kill(&self, shard: ShardId) {
        let actors = self.stop_admitting(shard);
        if self.shards.remove(shard).is_some_and(|shard| !shard.lock().is_handed_over) {
            // One that has noticed the end of the lease was killed by that.
            let had_state = |actor: &LiveActor| {
                let is_lost =
                    |it: &PackedState| it.lock().is_some() || !actor.has_stopped_normally();
                actor.state.as_ref().is_some_and(is_lost)
            };
            self.count_lost(actors.iter().filter(|(_, actor)| had_state(actor)).count());
        }
        actors.iter().for_each(|(_, actor)| actor.address.kill());
    }

    pub(crate) fn add_load(&self, loads: &mut BTreeMap<ShardId, Load>) {
        for shard in self.shards.all() {
            let actors = shard.lock();
            let load = loads.entry(shard.lease.shard()).or_default();
            load.actors += actors.by_key.len();
            load.messages += actors.messages;
        }
    }

    fn counts(&self) -> &Arc<TypeCounts> {
        self.counts.get().expect("every type joins the budget as its node is put together")
    }

    fn is_in_use(&self) -> bool {
        matches!(self.releases.check(&Format::actor(self.name()).at(1)), Availability::Open)
    }

    /// Fails with `Moved` once `gate` has shut. That is checked under the lock, so `stop` sees every
    /// activation.
    fn find_or_activate(
        &self,
        shard: &LedShard,
        gate: &dyn AdmissionGate,
        key: &str,
        start: Start,
    ) -> Result<Arc<dyn AnyAddress>, Reason> {
        let mut actors = shard.lock();
        actors.messages += 1;
        let was_remembered = match actors.by_key.get(key) {
            Some(actor) if !actor.address.is_closed() => return Ok(actor.address.clone()),
            Some(ended) => ended.is_remembered && !ended.has_stopped_normally(),
            None => false,
        };
        if !gate.admits() {
            return Err(Reason::Moved);
        }
        // In a hand-over only the shard's own actors get here, as they save what they have.
        let is_owed =
            was_remembered || self.settings().always_on.contains(key) || !shard.lease.is_serving();
        let start = if is_owed { Start::Owed } else { start };
        if start == Start::Called {
            self.counts().admit()?;
        }
        let key = key.into();
        let mut actor = self.activate(actors.fence(start), &key, None);
        actor.is_remembered =
            self.settings().remembers && remembered::set(&shard.lease, self.name(), &key, true);
        let address = actor.address.clone();
        actors.by_key.insert(key, actor);
        Ok(address)
    }

    fn activate(
        &self,
        fence: &Arc<ActivationFence>,
        key: &Arc<str>,
        state: Option<Bytes>,
    ) -> LiveActor {
        let lease = &fence.lease;
        let hands_over = self.definition.state_version.is_some();
        if !hands_over && state.is_some() {
            report_loss(self.name(), key, &"this release does not call `hand_over()` for its type");
            self.counts().lost.fetch_add(1, SeqCst);
        }
        let state = hands_over.then(|| PackedState::new(Mutex::new(state)));
        let remotes = self.remotes.clone();
        let activation =
            Activation { key: key.clone(), shard: lease.shard(), term: lease.term(), remotes };
        let spec = self.definition.spec.clone();
        let address =
            spec.activate(activation, fence.clone(), state.clone(), Counted::new(self.counts()));
        LiveActor { address, handled: 0, idle_since: Instant::now(), is_remembered: false, state }
    }

    /// Decides what follows an activation that has ended while its shard is served.
    fn successor(
        &self,
        fence: &Arc<ActivationFence>,
        key: &Arc<str>,
        ended: &LiveActor,
    ) -> Option<LiveActor> {
        let Settings { always_on, remembers, .. } = self.settings();
        let lease = &fence.lease;
        let is_forgotten =
            || ended.has_stopped_normally() && remembered::set(lease, self.name(), key, false);
        let restarts = always_on.contains(key) || (*remembers && !is_forgotten());
        restarts.then(|| LiveActor {
            is_remembered: ended.is_remembered,
            ..self.activate(fence, key, None)
        })
    }

    /// Shuts out the calls of the shard's own actors too, so that no activation starts after this.
    fn stop_admitting(&self, shard: ShardId) -> Vec<(Arc<str>, LiveActor)> {
        let Some(shard) = self.shards.get(shard) else { return Vec::new() };
        shard.serve_own_actors_in_hand_over(false);
        shard.lock().by_key.iter().map(|(key, actor)| (key.clone(), actor.clone())).collect()
    }

    /// Has a version of the state put to use before it is written. If it cannot be, the states are
    /// written even so, and go to a node that reads them.
    async fn put_to_use(&self, version: u32, deadline: Instant) {
        let kind = &**self.name();
        let outcome =
            timeout_at(deadline, self.releases.require(&Format::actor(kind).at(version))).await;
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

fn versions(states: &[(Arc<str>, Bytes)]) -> impl Iterator<Item = u32> {
    states.iter().map(|(_, state)| packing::contents(state).version)
}

impl ShardHost for Activations {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        let spec = &self.definition.spec;
        self.deliver_with(to, responder, &|address, responder| {
            spec.deliver(address, envelope, responder)
        });
    }

    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>> {
        Some(self.shards.get(shard)?.lock().by_key.get(key)?.address.watch())
    }
}
