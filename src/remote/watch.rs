//! Death watch across nodes.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    task::AbortHandle,
    time::{Instant, sleep},
};

use super::{
    Remotes, Target,
    inbox::Resolved,
    wire::{Frame, Home},
};
use crate::{
    actor::Exit,
    codec::frame,
    ids::NodeName,
    membership::Liveness,
    transport::{Lane, Link, Service},
};

/// Watches that a node keeps for its peers. One more is told that the actor is unreachable.
const WATCHES_MAX: usize = 1_000_000;

/// How long a watch outlasts a lost connection to a node that gossip says is alive.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(5);

const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Watches {
    next: AtomicU64,
    /// Ours, by id, with their link's id.
    waiting: Mutex<BTreeMap<u64, (u64, oneshot::Sender<Exit>)>>,
    /// Peers', by their link's id and their own.
    kept: Mutex<BTreeMap<(u64, u64), AbortHandle>>,
}

impl Watches {
    pub(super) fn ended(&self, id: u64, exit: Exit) {
        if let Some((_, watcher)) = self.waiting.lock().remove(&id) {
            let _ = watcher.send(exit);
        }
    }

    pub(super) fn unwatch(&self, link: &Link, id: u64) {
        self.kept.lock().remove(&(link.id(), id)).iter().for_each(AbortHandle::abort);
    }

    pub(super) fn closed(&self, link: &Link) {
        self.waiting.lock().retain(|_, (on, _)| *on != link.id());
        let mut kept = self.kept.lock();
        let of_link = kept.extract_if((link.id(), 0)..=(link.id(), u64::MAX), |_, _| true);
        of_link.for_each(|(_, task)| task.abort());
    }
}

fn send(link: &Link, frame: &Frame<'_>) {
    link.answer(Service::Calls, 0, frame::encode(frame));
}

impl Remotes {
    /// An actor that is not there counts as having ended normally.
    fn watch_here(&self, target: &Target) -> BoxFuture<'static, Exit> {
        let end = match self.resolve(target.aim()) {
            Ok(Resolved::Actor(endpoint)) => Some(endpoint.watch()),
            Ok(Resolved::Sharded(host, shard, key)) => host.watch(shard, key),
            Err(_) => None,
        };
        end.unwrap_or_else(|| Box::pin(std::future::ready(Exit::Normal)))
    }

    pub(super) fn watch_for(&self, link: &Link, id: u64, target: &Target) {
        let this = self.clone();
        let link = link.clone();
        let end = self.watch_here(target);
        let mut kept = self.0.watches.kept.lock();
        if kept.len() >= WATCHES_MAX {
            return send(&link, &Frame::Ended(id, Exit::Unreachable));
        }
        let key = (link.id(), id);
        let task = tokio::spawn(async move {
            send(&link, &Frame::Ended(id, end.await));
            this.0.watches.kept.lock().remove(&key);
        });
        kept.insert(key, task.abort_handle());
    }

    pub(super) async fn watch(self, target: Arc<Target>) -> Exit {
        let node = match target.place.home(self.0.locator.shard_count()) {
            Home::Node(node) => Some(node.clone()),
            Home::Shard(shard) => {
                shard.and_then(|it| self.0.locator.locate(it)).map(|it| it.node.clone())
            }
        };
        match node {
            Some(node) if node == self.0.transport.identity().name => {
                self.watch_here(&target).await
            }
            Some(node) => self.watch_on(&node, target).await.unwrap_or(Exit::Unreachable),
            None => Exit::Unreachable,
        }
    }

    /// Renews the watch over new connections, for as long as the same incarnation lives.
    async fn watch_on(&self, node: &NodeName, target: Arc<Target>) -> Option<Exit> {
        let incarnation = match target.place {
            super::Place::Exported { generation, .. } => Some(generation),
            _ => None,
        };
        let mut incarnation = incarnation;
        let mut lost_at = Instant::now();
        loop {
            if let Some(link) = self.0.transport.link(node, Lane::Calls) {
                if *incarnation.get_or_insert(link.peer().generation) != link.peer().generation {
                    return None;
                }
                if let Some(exit) = self.watch_over(&link, target.clone()).await {
                    return Some(exit);
                }
                lost_at = Instant::now();
            }
            let view = self.0.membership.view();
            let is_dead = view.members.get(node).is_some_and(|it| it.liveness != Liveness::Live);
            if is_dead || lost_at.elapsed() >= RECONNECT_PATIENCE {
                return None;
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    /// `None` if the link closes first.
    async fn watch_over(&self, link: &Link, target: Arc<Target>) -> Option<Exit> {
        let watches = &self.0.watches;
        let id = watches.next.fetch_add(1, Relaxed);
        let (watcher, ended) = oneshot::channel();
        watches.waiting.lock().insert(id, (link.id(), watcher));
        let _registration = Registration { watches, link, id };
        send(link, &Frame::Watch(id, target));
        // A link that closed before the insertion will not be reported again.
        if link.is_open() { ended.await.ok() } else { None }
    }
}

/// Withdraws a watch that is dropped before it ends.
struct Registration<'a> {
    watches: &'a Watches,
    link: &'a Link,
    id: u64,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        if self.watches.waiting.lock().remove(&self.id).is_some() {
            send(self.link, &Frame::Unwatch(self.id));
        }
    }
}
