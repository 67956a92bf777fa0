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

/// The names and texts of files in `simulations`.
macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/simulations/", $name, ".toml")))),*]
    };
}

#[cfg(test)]
mod altered;
pub(crate) mod check;
pub(crate) mod cluster;
#[cfg(feature = "sim")]
mod command;
mod disks;
mod entropy;
pub(crate) mod history;
mod page;
mod panics;
pub(crate) mod parts;
pub(crate) mod plan;
mod probe;
pub(crate) mod report;
mod run;
pub(crate) mod scenario;
mod simulation;
pub(crate) mod world;

#[doc(hidden)]
pub use self::entropy::fill_entropy;
pub(crate) use self::scenario::Scenario;
#[cfg(test)]
pub(crate) use self::{
    altered::Alteration,
    parts::timers,
    world::{SimDisk, SimEnv as Simulated, Testbed},
};
pub use self::{
    cluster::{Cluster, Task},
    panics::inject_panic,
    probe::Probe,
    report::{Check, Report},
    simulation::{Operation, Simulation},
    world::FolderCopy,
};

/// In a handler, keeps its simulated scheduler busy for `cost`, as a computation would. No time
/// passes within a simulated handler, so this is how a simulation learns that one is slow.
/// On a real scheduler it does nothing.
pub fn spend(cost: std::time::Duration) {
    crate::actor::spend(cost);
}
