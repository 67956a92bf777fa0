//! What tells one stream from another.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    ids::Term,
    remote::{
        Priority,
        context::CallContext,
        wire::{Place, Target},
    },
};

#[derive(Clone, PartialEq, Eq)]
pub(in crate::remote) struct StreamKey {
    /// Of the other fields. Its seed is drawn for each run, so no caller can choose keys that
    /// collide, and no other node's streams have the same.
    pub(super) hash: u64,
    pub(in crate::remote) target: Arc<Target>,
    /// False for calls that are being relayed, so that none is relayed twice.
    pub(super) may_relay: bool,
    /// For calls from the actors of the target's own shard, their term. A hand-over treats them
    /// differently, so they have a stream of their own.
    pub(super) from_within: Option<Term>,
}

impl StreamKey {
    pub(in crate::remote) fn new(context: &CallContext, target: Target) -> Self {
        let seed = mix(context.requests.caller, target.kind.as_bytes());
        let hash = match &target.place {
            Place::Exported { node, generation, id } => {
                let run = mix(mix(seed, node.as_str().as_bytes()), &generation.0.to_le_bytes());
                mix(run, &id.to_le_bytes())
            }
            Place::Named { node, name } => {
                mix(mix(seed, node.as_str().as_bytes()), name.as_bytes())
            }
            Place::Keyed(key) => mix(seed, key.as_bytes()),
            Place::Shard(shard) => mix(!seed, &shard.0.to_le_bytes()),
        };
        Self { hash, target: Arc::new(target), may_relay: true, from_within: None }
    }

    pub(in crate::remote) fn relayed(self) -> Self {
        Self { hash: mix(self.hash, &[]), may_relay: false, ..self }
    }

    /// Each rank has a stream of its own, so that no call waits behind those that it comes before.
    pub(in crate::remote) fn ranked(self, priority: Priority) -> Self {
        match priority.rank() {
            rank if rank == Priority::New.rank() => self,
            rank => Self { hash: mix(self.hash, &[rank as u8]), ..self },
        }
    }

    pub(in crate::remote) fn within(&self, term: Term) -> Self {
        let hash = mix(self.hash, &term.0.to_le_bytes());
        Self { hash, from_within: Some(term), ..self.clone() }
    }
}

fn mix(hash: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, hash)
}

impl Hash for StreamKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Takes a key's hash as it is.
#[derive(Default)]
pub(super) struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn finish(&self) -> u64 {
        // The lowest bits chose the group.
        self.0.rotate_left(u32::BITS)
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = mix(self.0, bytes);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}
