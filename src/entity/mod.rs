//! Sharded actors and durable entities: one for each key, somewhere in the cluster.
//!
//! A sharded actor starts on its first message, on the node that holds its shard's lease, and is
//! stopped when idle. At most one activation of a key takes messages at any time.
//!
//! [`ShardedSpec`] describes an ordinary actor, whose state is in memory. [`Durable`] and
//! [`Sourced`] entities keep theirs in the shard's log.

mod activations;
mod durable;
mod first_use;
mod hand_over;
mod memory;
mod packing;
mod registry;
mod remembered;
mod sharded;
mod typed;
mod unfinished_moves;

pub(crate) use self::{
    activations::{Activations, Load, ShardedDefinition},
    durable::{DurableDefinition, DurableEntities, ReplicaReader},
    memory::{ACTOR_BYTES, MemoryBudget, MemoryLimits, RESERVE_DIVISOR},
    registry::ShardedActors,
};
pub use self::{
    durable::{
        Catalog, Change, ChangeKind, Command, Config, Cursor, Decide, Durable, Effects, Entity,
        EntitySpec, EventSourced, FeedError, Parked, ParkedMessage, ParkedPage, Party, Sourced,
        State, Stored, Update,
    },
    packing::HandOver,
    sharded::{Activation, ShardedSpec},
};
