//! What an application has asked a node to host.

use std::sync::Arc;

use crate::{
    architect::AnyProvisioner,
    entity::{DurableDefinition, ShardedDefinition},
    jobs::QueueSettings,
    remote::ErasedProtocol,
    shard::Release,
    workflow::Registry,
};

#[derive(Default)]
pub(super) struct Application {
    pub(super) protocols: Vec<ErasedProtocol>,
    pub(super) sharded: Vec<ShardedDefinition>,
    pub(super) durable: Vec<DurableDefinition>,
    pub(super) queues: Vec<QueueSettings>,
    pub(super) workflows: Registry,
    /// The formats that it lacks on purpose.
    pub(super) dropped: Vec<String>,
    pub(super) provisioner: Option<Arc<dyn AnyProvisioner>>,
}

impl Application {
    /// The formats that it reads and writes.
    pub(super) fn release(&self) -> Result<Release, String> {
        let mut release = Release::default();
        self.queues.iter().for_each(|queue| queue.describe(&mut release));
        self.workflows.describe(&mut release);
        self.sharded.iter().for_each(|sharded| sharded.describe(&mut release));
        self.durable.iter().for_each(|durable| durable.describe(&mut release));
        release.finish(&self.dropped)
    }
}
