//! The death watches that run over this node's links, in both directions.

use std::{collections::BTreeMap, sync::atomic::AtomicU64};

use parking_lot::Mutex;
use tokio::{sync::oneshot, task::AbortHandle};

use crate::{actor::Exit, transport::Link};

#[derive(Default)]
pub(super) struct Watches {
    pub(super) next: AtomicU64,
    /// This node's watches by their id, each with its link's id.
    pub(super) waiting: Mutex<BTreeMap<u64, (u64, oneshot::Sender<Exit>)>>,
    /// The tasks that serve peers' watches, by the link's id and the watch's.
    pub(super) served: Mutex<BTreeMap<(u64, u64), AbortHandle>>,
}

impl Watches {
    pub(super) fn ended(&self, id: u64, exit: Exit) {
        if let Some((_, watcher)) = self.waiting.lock().remove(&id) {
            let _ = watcher.send(exit);
        }
    }

    pub(super) fn unwatch(&self, link: &Link, id: u64) {
        if let Some(task) = self.served.lock().remove(&(link.id(), id)) {
            task.abort();
        }
    }

    pub(super) fn closed(&self, link: &Link) {
        self.waiting.lock().retain(|_, (on, _)| *on != link.id());
        let mut served = self.served.lock();
        let of_link = served.extract_if((link.id(), 0)..=(link.id(), u64::MAX), |_, _| true);
        of_link.for_each(|(_, task)| task.abort());
    }
}
