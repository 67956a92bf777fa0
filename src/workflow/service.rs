//! Joins a node's workflows to the layers below.

use std::sync::Arc;

use super::{Facilities, Registry, Workflows, activity, engine::Directors, wire};
use crate::{
    entity::Durables,
    jobs::{self, Queues},
    remote::{Kind, Remotes},
    shard::{Directory, Shards},
};

pub(crate) struct Service {
    pub(super) registry: Arc<Registry>,
    pub(super) remotes: Remotes,
    pub(super) directory: Arc<Directory>,
}

impl Service {
    /// The protocols of a node that has any workflow or activity.
    pub(crate) fn kinds() -> [Kind; 2] {
        [wire::kind(), jobs::wire::hosted_kind()]
    }

    /// Call it before the shards run. With an empty registry it adds nothing to the node.
    pub(crate) async fn start(
        registry: Registry,
        queues: &Queues,
        (shards, durables): (&Shards, &Durables),
        facilities: Facilities,
    ) -> Result<Workflows, jobs::Error> {
        let registry = Arc::new(registry);
        let remotes = facilities.remotes.clone();
        if let Some(hosting) = queues.hosting() {
            let directors = Arc::new(Directors::new(registry.clone(), remotes.clone(), hosting));
            remotes.host(wire::PROTOCOL.into(), directors.clone());
            remotes.host(jobs::wire::HOSTED.into(), directors.clone());
            durables.lodge(directors);
        }
        if !registry.activities.is_empty() {
            queues.work_hosted(activity::runner(registry.clone(), facilities)).await?;
        }
        let directory = shards.directory().clone();
        Ok(Workflows(Arc::new(Self { registry, remotes, directory })))
    }
}
