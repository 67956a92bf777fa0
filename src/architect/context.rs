//! What the architect is given by its node. It outlives restarts of the architect's actor.

use std::sync::{Arc, atomic::AtomicUsize};

use super::{AnyProvisioner, DecisionLog};
use crate::status::ObservedLayers;

pub(crate) struct ArchitectContext {
    pub(crate) layers: Arc<ObservedLayers>,
    pub(crate) provisioner: Option<Arc<dyn AnyProvisioner>>,
    /// The fewest nodes that the `[cluster]` section allows.
    pub(crate) nodes_min: usize,
    pub(crate) log: DecisionLog,
    /// The number of nodes that the architect wants. Zero until it has seen the cluster.
    pub(crate) desired_nodes: AtomicUsize,
}
