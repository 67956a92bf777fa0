//! Chaos that can be replayed: the production node code on virtual time, under faults.
//!
//! - A [`Cluster`] is for ordinary `#[test]`s: start nodes, call them, break them, let time pass.
//! - A [`Simulation`] plays a scenario file against an application, judges the run, and
//!   gives a [`Report`]. With [`replayable!`](crate::replayable) it makes a simulator binary.
//!
//! ```
//! use greenroom::{Node, sim::Cluster};
//!
//! let mut cluster = Cluster::new(7, 3, Node::builder);
//! cluster.on(0, async |node| node.cache().set("seat", "taken", None).await.unwrap());
//! cluster.run_for(std::time::Duration::from_secs(1));
//! cluster.crash(0);
//! let seat = cluster.on(1, async |node| node.cache().get("seat").await.unwrap());
//! assert_eq!(seat.unwrap().value, "taken");
//! ```

// A scenario and a seed give a `plan`. A runner carries it out, with a `client` for each operation,
// and records a `history`, which `check` judges for the `report`. There are two runners: `run`, on
// the simulated `world`, and `cli::chaos`, on real processes.

#[cfg(test)]
mod altered;
pub(crate) mod check;
pub(crate) mod client;
mod cluster;
#[cfg(feature = "sim")]
mod command;
mod entropy;
pub(crate) mod history;
pub(crate) mod names;
mod page;
mod panics;
pub(crate) mod plan;
mod play;
mod probe;
mod report;
mod run;
pub(crate) mod scenario;
mod simulation;
mod workloads;
pub(crate) mod world;

#[doc(hidden)]
pub use self::entropy::fill_entropy;
pub(crate) use self::scenario::Scenario;
#[cfg(test)]
pub(crate) use self::{
    altered::Alteration,
    workloads::timers,
    world::{SimDisk, SimEnv, Testbed},
};
pub use self::{
    check::Check,
    cluster::Cluster,
    panics::inject_panic,
    probe::Probe,
    report::Report,
    simulation::{Operation, Simulation},
    world::{FolderCopy, Task},
};

/// In a handler, keeps its simulated scheduler busy for `cost`, as a computation would. No time
/// passes within a simulated handler, so this is how a simulation learns that one is slow.
/// On a real scheduler it does nothing.
pub fn spend(cost: std::time::Duration) {
    crate::actor::spend(cost);
}
