//! Shards: one Raft group each, a lease for its leader, and moves as nodes come and go.
//!
//! Gossip says who is alive, the ring says where a shard should be, and Raft says where it is.
//! The layers above implement [`LeaseHooks`]: they get a [`Lease`] while this node leads a shard.
//!
//! A write goes from `lease` to the `driver`, which gives it to the shard's `replica`, and writes
//! what all replicas have ready in one batch. `layout` lists the keys that this stores.

pub(crate) mod archive;
mod client;
mod config;
mod control;
#[cfg(any(feature = "http", feature = "sim"))]
mod counts;
mod directory;
mod drain;
mod driver;
mod effects;
mod error;
mod founding;
mod handle;
mod layout;
mod lease;
mod lease_rules;
mod lease_task;
mod majority;
mod members;
mod moves;
mod pacing;
mod readiness;
mod releases;
mod replica;
mod report;
mod rollback;
mod roster;
mod runner;
mod snapshot;
mod state;
mod sweep;
mod threads;
mod uncommitted;
mod wire;

#[cfg(any(feature = "http", feature = "sim"))]
pub(crate) use self::counts::ShardCounts;
#[cfg(any(test, feature = "sim"))]
pub(crate) use self::report::ReplicaFacts;
pub use self::{
    archive::ArchiveError,
    drain::{DrainError, DrainState, DrainStatus},
    releases::FormatStatus,
};
pub(crate) use self::{
    config::Config,
    directory::Directory,
    drain::DrainCommand,
    error::{Error, StartRefusal},
    handle::Shards,
    lease::{CommitListener, Lease},
    lease_task::LeaseHooks,
    releases::{Availability, Format, Need, Release, Releases},
    rollback::RollbackCheck,
    roster::{Member, Roster},
    runner::Runner,
    state::{State, Table, Writes, after, prefix_end},
    threads::Threads,
};
