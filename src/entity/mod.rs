//! Sharded actors and durable entities: one for each key, somewhere in the cluster.
//!
//! A sharded actor starts on its first message, on the node that holds its shard's lease, and is
//! stopped when idle. At most one activation of a key takes messages at any time.
//!
//! [`ShardedSpec`] describes an ordinary actor, whose state is in memory. [`Durable`] and
//! [`Sourced`] entities keep theirs in the shard's log.

mod durable;
mod hand_over;
mod luggage;
mod population;
mod remembered;
mod sharded;
mod unfinished_moves;
mod vestibule;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};

pub(crate) use self::durable::{
    Annex, DurableDefinition, DurablePlan, Durables, Lodger, Mail, Reader, Receipt, Replied,
    ReplyTo, Unaccompanied, millis,
};
pub use self::{
    durable::{
        Catalog, Change, ChangeKind, Command, Config, Cursor, Decide, Durable, Effects, Entity,
        EntitySpec, EventSourced, FeedError, Sourced, State, Stored, Update,
    },
    sharded::{Activation, HandOver, ShardedSpec},
};
use self::{hand_over::States, unfinished_moves::UnfinishedMoves, vestibule::Vestibule};
use crate::{
    actor::{Failure, Reason},
    ids::{NodeName, ShardId},
    remote::{Endpoint, Kind, Remotes, ShardHost},
    shard::{Format, Lease, LeaseHooks, Release, Releases},
};

/// A [`ShardedSpec`] with the actor's type erased, before its node runs.
pub(crate) trait Definition: Send + 'static {
    fn kind(&self) -> Kind;

    /// Adds its type and its messages, unless it is the library's own.
    fn describe(&self, _: &mut Release) {}

    fn into_species(self: Box<Self>, remotes: &Remotes, releases: &Releases) -> Arc<dyn Species>;
}

/// The activations of one type of actor on one node.
pub(crate) trait Species: ShardHost {
    fn name(&self) -> &Arc<str>;

    fn is_built_in(&self) -> bool;

    /// Whether its running actors are recorded in the log.
    fn remembers(&self) -> bool;

    /// The actor of `key`, wherever it is.
    fn endpoint(&self, key: &str) -> Arc<dyn Endpoint>;

    /// Starts taking messages for the lease's shard, and starts the actors that need none.
    fn open(&self, lease: &Lease, handed_over: Vec<(Arc<str>, Bytes)>, remembered: Vec<Arc<str>>);

    /// Stops the shard's actors, and kills those that take longer than `limit`. Gives the state of
    /// those that hand theirs over, which is empty where it was lost.
    fn stop(&self, shard: ShardId, limit: Duration) -> BoxFuture<'static, Vec<(Arc<str>, Bytes)>>;

    /// The caller of `stop` now answers for the states. Until then, `kill` counts them as lost.
    fn mark_handed_over(&self, _shard: ShardId) {}

    /// See [`LeaseHooks::suits`].
    fn suits(&self, _shard: ShardId, _node: &NodeName, _is_leaving: bool) -> bool {
        true
    }

    /// Notes states that should have been handed over, and are gone.
    fn count_lost(&self, _states: usize) {}

    /// Their number since the node's start.
    fn lost_states(&self) -> u64 {
        0
    }

    fn kill(&self, shard: ShardId);

    /// Passivates the shard's idle actors.
    fn sweep(&self, shard: ShardId);

    /// Counts the actors that could be passivated early to free memory, and does so if `for_real`.
    fn shed(&self, _for_real: bool) -> usize {
        0
    }

    fn add_load(&self, loads: &mut BTreeMap<ShardId, Load>);
}

/// Starts the keys of one type, in every table that is ordered by type.
fn kind_prefix(kind: &str) -> Vec<u8> {
    [kind.as_bytes(), &[0]].concat()
}

/// Logs why the shard's own data cannot be read.
fn unreadable(error: impl std::fmt::Display) -> Failure {
    tracing::error!(%error, "a shard's data cannot be read");
    Failure::NotDelivered(Reason::Unreadable(format!("the shard's data: {error}")))
}

/// What one shard asks of the node that leads it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) actors: usize,
    /// Messages that have arrived under the present lease.
    pub(crate) messages: u64,
}

/// All sharded actors of a node.
#[derive(Clone)]
pub(crate) struct Entities {
    all: Arc<[Arc<dyn Species>]>,
    moves: UnfinishedMoves,
}

impl Entities {
    pub(crate) fn new(
        definitions: Vec<Box<dyn Definition>>,
        durables: &Durables,
        remotes: &Remotes,
    ) -> Self {
        let releases = durables.releases();
        let sharded: Vec<_> =
            definitions.into_iter().map(|it| it.into_species(remotes, releases)).collect();
        for species in &sharded {
            let host: Arc<dyn ShardHost> = match species.is_built_in() {
                true => species.clone(),
                false => {
                    let need = Format::actor(species.name()).at(1);
                    Vestibule::before(species.clone(), releases.clone(), need)
                }
            };
            remotes.host(species.name().clone(), host);
        }
        let all = sharded.into_iter().chain(durables.populations()).collect();
        Self { all, moves: UnfinishedMoves::default() }
    }

    /// The application's sharded actors.
    pub(crate) fn species(&self) -> impl Iterator<Item = &Arc<dyn Species>> {
        self.all.iter().filter(|species| !species.is_built_in())
    }

    #[cfg(feature = "http")]
    pub(crate) fn all_species(&self) -> impl Iterator<Item = &Arc<dyn Species>> {
        self.all.iter()
    }

    /// See [`Species::lost_states`].
    pub(crate) fn lost_states(&self) -> u64 {
        self.species().map(|species| species.lost_states()).sum()
    }

    /// See [`Species::shed`].
    pub(crate) fn shed(&self, for_real: bool) -> usize {
        self.all.iter().map(|species| species.shed(for_real)).sum()
    }

    /// Of the shards that this node leads.
    pub(crate) fn loads(&self) -> BTreeMap<ShardId, Load> {
        let mut loads = BTreeMap::new();
        self.all.iter().for_each(|species| species.add_load(&mut loads));
        loads
    }
}

/// How often a shard is searched for idle actors, and so how late one may be passivated.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[async_trait]
impl LeaseHooks for Entities {
    async fn open(&self, lease: &Lease) -> Result<(), Failure> {
        let kinds = self.species().map(|species| species.name().clone()).collect();
        let (found, manifest) = hand_over::take(lease, kinds).await?;
        let term = manifest.as_ref().map(|it| it.term);
        let expected = manifest.map(|it| it.expected).unwrap_or_default();
        let mut missing = Missing { all: self.all.clone(), states: expected };
        if term.is_some() {
            hand_over::delete_manifest(lease).await?;
        }
        let mut states = found;
        if let Some(kept) = self.moves.resume(lease, term) {
            missing.states = hand_over::counts(&kept);
            states = kept;
        }
        for species in &*self.all {
            let remembered = species.remembers().then(|| remembered::read(lease, species.name()));
            let remembered = remembered.transpose()?.unwrap_or_default();
            let mut states = states.remove(species.name()).unwrap_or_default();
            states.retain(|(_, state)| !state.is_empty());
            if let Some(count) = missing.states.get_mut(species.name()) {
                *count = count.saturating_sub(states.len());
            }
            species.open(lease, states, remembered);
        }
        let all = self.all.clone();
        let lease = lease.clone();
        tokio::spawn(async move {
            while lease.during(tokio::time::sleep(SWEEP_INTERVAL)).await.is_some() {
                all.iter().for_each(|species| species.sweep(lease.shard()));
            }
        });
        Ok(())
    }

    fn suits(&self, shard: ShardId, node: &NodeName, is_leaving: bool) -> bool {
        (is_leaving || !self.moves.is_put_off(shard))
            && self.species().all(|species| species.suits(shard, node, is_leaving))
    }

    async fn hand_over(
        &self,
        lease: &Lease,
        _: Option<&NodeName>,
        limit: Duration,
    ) -> Result<(), Failure> {
        let stop = |species: &Arc<dyn Species>| species.stop(lease.shard(), limit);
        let stopped = join_all(self.species().map(stop)).await;
        self.species().for_each(|species| species.mark_handed_over(lease.shard()));
        let kinds = self.species().map(|species| species.name().clone());
        let states: States = kinds.zip(stopped).filter(|(_, it)| !it.is_empty()).collect();
        if !states.is_empty() {
            let states = Arc::new(states);
            self.moves.begin(lease, states.clone());
            hand_over::announce(lease, &states).await?;
            self.moves.announced(lease);
            hand_over::leave(lease, &states).await?;
        }
        self.moves.finish(lease);
        // The library's own actors serve the others to the end, and have no state to pass on.
        join_all(self.all.iter().filter(|species| species.is_built_in()).map(stop)).await;
        Ok(())
    }

    fn close(&self, lease: &Lease) {
        let all = self.all.clone();
        self.moves.close(lease, |states| drop(Missing { all, states: hand_over::counts(states) }));
        self.all.iter().for_each(|species| species.kill(lease.shard()));
    }
}

/// States that no actor has resumed, by type. They count as lost when this is dropped, since a
/// lease can end at any `await`.
struct Missing {
    all: Arc<[Arc<dyn Species>]>,
    states: BTreeMap<Arc<str>, usize>,
}

impl Drop for Missing {
    fn drop(&mut self) {
        for species in &*self.all {
            species.count_lost(self.states.get(species.name()).copied().unwrap_or(0));
        }
    }
}
