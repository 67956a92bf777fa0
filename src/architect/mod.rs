//! The architect: an actor on each node that says why it acts and what it expects, and then checks.
//!
//! Rules, model and gate are pure functions of snapshots. Each node's architect governs what is on
//! that node and gossips a summary; the one on the control shard's leader also decides on leads,
//! replicas and nodes. It has a thread of its own, so it goes on while every scheduler is blocked.

mod action;
mod actor;
mod cluster;
mod config;
mod decision;
mod errand;
mod gate;
mod governor;
mod levers;
mod local;
mod log;
mod overseer;
mod provision;
mod senses;
mod sizing;
mod steward;
mod streak;
#[cfg(test)]
mod tests;

pub(crate) use self::decision::Figures;
pub use self::{
    action::Action,
    config::{Config, Mode, ProvisionerKind},
    decision::{ApprovalError, Decision, Outcome},
    provision::{Provision, Provisioner},
};
pub(crate) use self::{
    actor::{Architect, Means},
    log::DecisionLog,
    provision::AnyProvisioner,
};
