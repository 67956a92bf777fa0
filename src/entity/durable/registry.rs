//! All types of durable entity on one node.

use std::sync::Arc;

use super::{
    DurableDefinition, Parked,
    catalog_service::{self, CatalogService},
    host::EntityType,
};
use crate::{
    collections::VecMap,
    entity::{Activations, first_use::FirstUseBuffer},
    remote::{Endpoint, Priority},
    runtime::{Runtime, ServiceClient, ServiceThread},
    shard::{Format, Shards},
};

#[derive(Clone)]
pub(crate) struct DurableEntities {
    pub(super) types: Arc<VecMap<Arc<str>, Arc<dyn EntityType>>>,
    pub(super) catalog: ServiceClient,
    pub(crate) parked: Parked,
    pub(super) shards: Shards,
}

impl DurableEntities {
    pub(crate) fn start(all: Vec<DurableDefinition>, runtime: &Runtime, shards: Shards) -> Self {
        runtime.serve(ServiceThread::Lease, || CatalogService);
        let catalog = runtime.client(catalog_service::ADDRESS).with_priority(Priority::Listing);
        let releases = shards.releases();
        let mut types = VecMap::new();
        for definition in all {
            let entity_type = (definition.start)(&catalog.remotes, releases, runtime);
            let name = entity_type.actors().name().clone();
            // Its versions are put to use when they are first written.
            let need = Format::entity(&name).at(0);
            let host = FirstUseBuffer::before(entity_type.clone(), releases.clone(), need);
            catalog.remotes.host(name.clone(), host);
            runtime.add_host(name.clone(), entity_type.clone());
            types.insert(name, entity_type);
        }
        Self { types: Arc::new(types), catalog, parked: Parked::new(runtime), shards }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.types.keys().map(|name| &**name)
    }

    pub(crate) fn endpoint(
        &self,
        kind: &str,
        key: &str,
        request: Option<&str>,
    ) -> Option<Arc<dyn Endpoint>> {
        Some(self.types.get(kind)?.endpoint(key, request))
    }

    pub(in crate::entity) fn actor_types(&self) -> impl Iterator<Item = Arc<Activations>> {
        self.types.values().map(|entity_type| entity_type.actors())
    }
}
