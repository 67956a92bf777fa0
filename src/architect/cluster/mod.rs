//! The rules about the whole cluster, which are pure, and the controller that feeds them. Every
//! node runs them, so that a new leader of the control shard does not start from nothing, but only
//! that leader decides.

mod bottleneck;
mod controller;
pub(super) mod leads;
pub(super) mod lost_nodes;
pub(super) mod node_count;
mod provisioning;
pub(super) mod read_replicas;
pub(super) mod region;
pub(super) mod roster_change;
pub(super) mod sample;
mod smoothing;
pub(super) mod wedged_nodes;

pub(super) use self::controller::ClusterController;
