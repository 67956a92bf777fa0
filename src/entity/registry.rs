//! All types of sharded actor on one node, through the life of each lease.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;

use super::{
    Activations, DurableEntities, Load, MemoryBudget, ShardedDefinition,
    first_use::FirstUseBuffer,
    hand_over::{self, States},
    memory::Shedder,
    remembered,
    unfinished_moves::UnfinishedMoves,
};
use crate::{
    actor::Failure,
    ids::{NodeName, ShardId},
    remote::Remotes,
    shard::{Format, Lease, LeaseHooks, Releases},
};

/// All sharded actors of a node.
#[derive(Clone)]
pub(crate) struct ShardedActors {
    all: Arc<[Arc<Activations>]>,
    moves: UnfinishedMoves,
    memory: Arc<MemoryBudget>,
}

impl ShardedActors {
    pub(crate) fn new(
        definitions: Vec<ShardedDefinition>,
        durable_entities: &DurableEntities,
        remotes: &Remotes,
        releases: &Releases,
    ) -> Self {
        let mut all: Vec<_> =
            definitions.into_iter().map(|it| Activations::new(it, remotes, releases)).collect();
        for actors in &all {
            let need = Format::actor(actors.name()).at(1);
            remotes.host(
                actors.name().clone(),
                FirstUseBuffer::before(actors.clone(), releases.clone(), need),
            );
        }
        all.extend(durable_entities.actor_types());
        let memory = MemoryBudget::new(remotes.actors().env().clone());
        all.iter().for_each(|actors| actors.join_budget(&memory));
        Self { all: all.into(), moves: UnfinishedMoves::default(), memory }
    }

    /// The application's sharded actors.
    pub(crate) fn application_types(&self) -> impl Iterator<Item = &Arc<Activations>> {
        self.all.iter().filter(|actors| !actors.settings().is_durable)
    }

    #[cfg(feature = "http")]
    pub(crate) fn all_types(&self) -> impl Iterator<Item = &Arc<Activations>> {
        self.all.iter()
    }

    /// See [`Activations::lost_states`].
    pub(crate) fn lost_states(&self) -> u64 {
        self.application_types().map(|actors| actors.lost_states()).sum()
    }

    /// See [`Activations::dropped_states`].
    pub(crate) fn dropped_states(&self) -> u64 {
        self.all.iter().map(|actors| actors.dropped_states()).sum()
    }

    /// See [`Activations::refused_activations`].
    pub(crate) fn refused_activations(&self) -> u64 {
        self.all.iter().map(|actors| actors.refused_activations()).sum()
    }

    /// Whether it has lately refused an activation for lack of memory.
    pub(crate) fn is_refusing(&self) -> bool {
        self.memory.is_refusing()
    }

    pub(crate) fn memory_budget(&self) -> &MemoryBudget {
        &self.memory
    }

    /// It sheds durable entities and, if it `may_drop_states`, other actors too.
    pub(crate) fn shedder(&self, may_drop_states: bool) -> Shedder {
        let types = self.all.iter().filter(|it| may_drop_states || it.settings().is_durable);
        Shedder::new(self.memory.clone(), types.cloned().collect())
    }

    /// See [`Activations::shed`].
    pub(crate) fn shed(&self, for_real: bool) -> usize {
        self.all.iter().map(|actors| actors.shed(for_real)).sum()
    }

    /// Of the shards that this node leads.
    pub(crate) fn loads(&self) -> BTreeMap<ShardId, Load> {
        let mut loads = BTreeMap::new();
        self.all.iter().for_each(|actors| actors.add_load(&mut loads));
        loads
    }
}

/// How often a shard is searched for idle actors, and so how late one may be passivated.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[async_trait]
impl LeaseHooks for ShardedActors {
    async fn open(&self, lease: &Lease) -> Result<(), Failure> {
        let kinds = self.application_types().map(|actors| actors.name().clone()).collect();
        let (found, manifest) = hand_over::take_states(lease, kinds).await?;
        let term = manifest.as_ref().map(|it| it.term);
        let expected = manifest.map(|it| it.expected).unwrap_or_default();
        let mut missing = MissingStates { all: self.all.clone(), states: expected };
        if term.is_some() {
            hand_over::delete_manifest(lease).await?;
        }
        let mut states = found;
        if let Some(kept) = self.moves.resume(lease, term) {
            missing.states = hand_over::counts(&kept);
            states = kept;
        }
        for actors in &*self.all {
            let remembered =
                actors.settings().remembers.then(|| remembered::read(lease, actors.name()));
            let remembered = remembered.transpose()?.unwrap_or_default();
            let mut states = states.remove(actors.name()).unwrap_or_default();
            states.retain(|(_, state)| !state.is_empty());
            if let Some(count) = missing.states.get_mut(actors.name()) {
                *count = count.saturating_sub(states.len());
            }
            actors.open(lease, states, remembered);
        }
        let all = self.all.clone();
        let shard = lease.shard();
        lease.spawn(Box::pin(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                for actors in &*all {
                    actors.sweep(shard);
                    for _ in 1..actors.sweeps_due(shard) {
                        // Other shards share this thread.
                        tokio::task::yield_now().await;
                        actors.sweep(shard);
                    }
                }
            }
        }));
        Ok(())
    }

    fn suits(&self, shard: ShardId, node: &NodeName, is_leaving: bool) -> bool {
        (is_leaving || !self.moves.is_put_off(shard))
            && self.application_types().all(|actors| actors.suits(shard, node, is_leaving))
    }

    async fn hand_over(
        &self,
        lease: &Lease,
        _: Option<&NodeName>,
        limit: Duration,
    ) -> Result<(), Failure> {
        let stop_all = |are_durable: bool| {
            let types = self.all.iter().filter(|it| it.settings().is_durable == are_durable);
            join_all(types.map(|it| it.stop(lease.shard(), limit)).collect::<Vec<_>>())
        };
        let stopped = stop_all(false).await;
        self.application_types().for_each(|actors| actors.mark_handed_over(lease.shard()));
        let kinds = self.application_types().map(|actors| actors.name().clone());
        let states: States = kinds.zip(stopped).filter(|(_, it)| !it.is_empty()).collect();
        if !states.is_empty() {
            let states = Arc::new(states);
            self.moves.begin(lease, states.clone());
            hand_over::write_manifest(lease, &states).await?;
            self.moves.announced(lease);
            hand_over::write_states(lease, &states).await?;
        }
        self.moves.finish(lease);
        // Durable entities serve the others to the end, and have no state to pass on.
        stop_all(true).await;
        Ok(())
    }

    fn close(&self, lease: &Lease) {
        let all = self.all.clone();
        self.moves
            .close(lease, |states| drop(MissingStates { all, states: hand_over::counts(states) }));
        self.all.iter().for_each(|actors| actors.kill(lease.shard()));
    }
}

/// States that no actor has resumed, by type. They count as lost when this is dropped, since a
/// lease can end at any `await`.
struct MissingStates {
    all: Arc<[Arc<Activations>]>,
    states: BTreeMap<Arc<str>, usize>,
}

impl Drop for MissingStates {
    fn drop(&mut self) {
        for actors in &*self.all {
            actors.count_lost(self.states.get(actors.name()).copied().unwrap_or(0));
        }
    }
}
