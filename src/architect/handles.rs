//! The parts of a node that its architect reads and acts on.

use std::sync::{Arc, atomic::AtomicUsize};

use super::{AnyProvisioner, DecisionLog};
use crate::{
    actor::Actors,
    cache::Cache,
    entity::Entities,
    membership::Membership,
    pipeline::Pipelines,
    pool::{Pools, resource::Resources},
    shard::Shards,
    status::Reporter,
};

#[derive(Clone)]
pub(crate) struct NodeHandles {
    pub(crate) reporter: Arc<Reporter>,
    pub(crate) actors: Actors,
    pub(crate) pools: Pools,
    pub(crate) pipelines: Pipelines,
    pub(crate) resources: Resources,
    pub(crate) cache: Cache,
    pub(crate) entities: Entities,
    pub(crate) shards: Shards,
    pub(crate) membership: Membership,
    pub(crate) provisioner: Option<Arc<dyn AnyProvisioner>>,
    /// The fewest nodes that the `[cluster]` section allows.
    pub(crate) nodes_min: usize,
    pub(crate) log: DecisionLog,
    /// Where the architect publishes the number of nodes that it wants. Zero until it has one.
    pub(crate) desired_nodes: Arc<AtomicUsize>,
}
