//! The architect: an actor on each node that says why it acts and what it expects, and then checks.
//!
//! Rules, model and gate are pure functions of samples. Each node's architect governs what is on
//! that node and gossips its load; the one on the control shard's leader also decides on leads,
//! replicas and nodes. It has a thread of its own, so it goes on while every scheduler is blocked.

mod action;
mod actor;
mod cluster;
mod condition;
mod config;
mod context;
mod decision;
mod gate;
mod local;
mod log;
mod node_load;
mod proposal;
mod provision;
mod rule;
mod sizing;
#[cfg(test)]
mod tests;

pub use self::{
    action::Action,
    config::{Config, Mode, ProvisionerKind},
    decision::{ApprovalError, Decision, Outcome},
    provision::{Provision, Provisioner},
};
pub(crate) use self::{
    actor::Architect, context::ArchitectContext, local::guard_memory, log::DecisionLog,
    provision::AnyProvisioner,
};
