//! The architect: an actor on each node that watches load, and acts on it.
//!
//! It samples, applies rules that are pure functions of the samples, acts, and checks that the
//! action took effect. Each node's architect sizes that node's pools and gossips a summary; the one
//! on the control shard's leader also moves leads and replaces lost nodes.

mod actor;
mod cluster;
mod decision;
mod leads;
mod losses;
mod summary;
mod workers;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::decision::{Action, Decision, Figures, Outcome};
pub(crate) use self::{
    actor::{Architect, Levers},
    decision::DecisionLog,
};

/// The `[architect]` section.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The mean utilisation of a node's schedulers from which it counts as saturated: 0.85.
    pub saturation: f64,
    /// How long a node must be saturated, with work waiting, before a lead is moved off it: 5 s.
    #[serde(with = "crate::codec::units::duration")]
    pub move_after: Duration,
    /// How long a moved shard must be quiet before its lead returns to the ring's choice: 5 min.
    #[serde(with = "crate::codec::units::duration")]
    pub return_after: Duration,
    /// How long workers must have been spare before they are removed: 20 s.
    #[serde(with = "crate::codec::units::duration")]
    pub shrink_after: Duration,
    /// How long a node must be gone before its replicas are placed elsewhere: 1 min. Set it above
    /// the time that a restart takes.
    #[serde(with = "crate::codec::units::duration")]
    pub replace_after: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            saturation: 0.85,
            move_after: Duration::from_secs(5),
            return_after: Duration::from_secs(300),
            shrink_after: Duration::from_secs(20),
            replace_after: Duration::from_secs(60),
        }
    }
}
