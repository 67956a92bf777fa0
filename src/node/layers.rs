//! The handles to a running node's layers.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::clocks::Clocks;
use crate::{
    architect::ArchitectContext, config::Config, entity::DurableEntities, jobs::Queues,
    remote::Remotes, routing::Routing, runtime::Runtime, shard::RollbackCheck,
    status::ObservedLayers, topic::Topics, workflow::Workflows,
};

/// It dereferences to those layers that it shares with the architect.
pub(crate) struct Layers {
    pub(super) config: Config,
    pub(crate) architect: Arc<ArchitectContext>,
    pub(super) remotes: Remotes,
    pub(super) topics: Topics,
    pub(super) runtime: Runtime,
    pub(super) durable_entities: DurableEntities,
    pub(super) queues: Queues,
    pub(super) workflows: Workflows,
    pub(super) routing: Routing,
    pub(super) clocks: Clocks,
    #[cfg(feature = "forecast")]
    pub(super) recorder: crate::capacity::Recorder,
    pub(super) rollback: Arc<RollbackCheck>,
    pub(super) stopped: AtomicBool,
}

impl Layers {
    pub(crate) fn has_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }
}

impl Deref for Layers {
    type Target = ObservedLayers;

    fn deref(&self) -> &ObservedLayers {
        &self.architect.layers
    }
}
