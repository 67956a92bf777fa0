//! The faults that lose a node's data folder, and what an operator would do about each.

use std::{collections::BTreeSet, time::Duration};

use futures_util::FutureExt;

use crate::{
    collections::VecMap,
    node::Error,
    sim::{
        FolderCopy,
        world::{SimHost, World},
    },
};

#[derive(Default)]
pub(super) struct FolderFaults {
    /// By node, from before its last start.
    copies: VecMap<usize, FolderCopy>,
    /// The nodes whose folder is an old copy.
    rolled_back: BTreeSet<usize>,
}

impl FolderFaults {
    /// Whether the node's folder is damaged or an old copy, which the node may not know yet.
    pub(super) fn is_bad(&self, node: usize, host: &SimHost) -> bool {
        self.rolled_back.contains(&node) || host.disk.is_damaged()
    }

    pub(super) fn has_copy(&self, node: usize) -> bool {
        self.copies.contains_key(&node)
    }

    /// Kills the node, so that the copy is from before its next start.
    pub(super) fn copy(&mut self, node: usize, host: &mut SimHost) {
        host.crash();
        self.copies.insert(node, host.disk.copy());
    }

    pub(super) fn roll_back(&mut self, node: usize, host: &mut SimHost) {
        host.crash();
        host.disk.roll_back(&self.copies.remove(&node).expect("it was copied first"));
        self.rolled_back.insert(node);
    }

    pub(super) fn wipe(&mut self, node: usize, host: &mut SimHost) {
        host.crash();
        host.disk.wipe();
        self.rolled_back.remove(&node);
    }

    /// Whether the node's folder explains why it failed. Damage needs only a restart; an old copy
    /// is emptied, as the error advises.
    pub(super) fn recover_from(&mut self, node: usize, host: &mut SimHost, error: &Error) -> bool {
        let Error::Storage(cause) = error else { return false };
        if self.rolled_back.contains(&node) && cause.contains("old copy") {
            self.wipe(node, host);
            return true;
        }
        host.disk.is_damaged() && cause.contains("is damaged")
    }

    /// The nodes that say that they are ready, although their folder is an old copy.
    pub(super) fn ready_on_old_copy(&self, world: &World) -> impl Iterator<Item = usize> {
        self.rolled_back.iter().copied().filter(|&node| says_ready(&world.hosts[node]))
    }
}

/// What the node would answer to a readiness probe.
pub(super) fn says_ready(host: &SimHost) -> bool {
    let probe = || host.peek(|node| node.ready(Duration::ZERO).now_or_never()).flatten();
    !host.paused && matches!(probe(), Some(Ok(())))
}
