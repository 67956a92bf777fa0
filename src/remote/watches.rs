//! The death watches that run over this node's links, in both directions.

use std::{collections::BTreeMap, sync::atomic::AtomicU64};

use parking_lot::Mutex;
use tokio::{sync::oneshot, task::AbortHandle};

use super::admission::is_within_share;
use crate::{actor::Exit, transport::Link};

/// Watches that a node keeps for its peers. One peer gets half of them at most.
const SERVED_MAX: usize = 2_000_000;

#[derive(Default)]
pub(super) struct Watches {
    pub(super) next: AtomicU64,
    /// This node's watches by their id, each with its link's id.
    pub(super) waiting: Mutex<BTreeMap<u64, (u64, oneshot::Sender<Exit>)>>,
    pub(super) served: Mutex<ServedWatches>,
}

/// The tasks that serve peers' watches, by the link's id and then the watch's.
#[derive(Default)]
pub(super) struct ServedWatches(BTreeMap<u64, BTreeMap<u64, AbortHandle>>);

impl ServedWatches {
    pub(super) fn has_room_for(&self, link: u64) -> bool {
        self.has_room_within(link, SERVED_MAX)
    }

    fn has_room_within(&self, link: u64, max: usize) -> bool {
        let all: usize = self.0.values().map(BTreeMap::len).sum();
        is_within_share(self.0.get(&link).map_or(0, BTreeMap::len), max.saturating_sub(all))
    }

    pub(super) fn insert(&mut self, link: u64, id: u64, task: AbortHandle) {
        self.0.entry(link).or_default().insert(id, task);
    }

    pub(super) fn remove(&mut self, link: u64, id: u64) -> Option<AbortHandle> {
        self.0.get_mut(&link)?.remove(&id)
    }
}

impl Watches {
    pub(super) fn ended(&self, id: u64, exit: Exit) {
        if let Some((_, watcher)) = self.waiting.lock().remove(&id) {
            let _ = watcher.send(exit);
        }
    }

    pub(super) fn unwatch(&self, link: &Link, id: u64) {
        if let Some(task) = self.served.lock().remove(link.id(), id) {
            task.abort();
        }
    }

    pub(super) fn closed(&self, link: &Link) {
        self.waiting.lock().retain(|_, (on, _)| *on != link.id());
        let of_link = self.served.lock().0.remove(&link.id());
        of_link.iter().flat_map(BTreeMap::values).for_each(AbortHandle::abort);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_peers_watches_leave_room_for_those_of_the_others() {
        let task = tokio::spawn(async {}).abort_handle();
        let mut served = ServedWatches::default();
        let taken = [1, 2, 3].map(|link| {
            let mut id = 0;
            while served.has_room_within(link, 64) {
                served.insert(link, id, task.clone());
                id += 1;
            }
            id
        });
        assert_eq!(taken, [32, 16, 8]);
    }
}
