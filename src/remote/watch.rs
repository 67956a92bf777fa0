//! Watches an actor on another node for its end, and serves other nodes' watches.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{sync::oneshot, time::Instant};

use super::{Place, Remotes, Target, remotes::LocalTarget, watches::Watches, wire::Frame};
use crate::{
    actor::{Backoff, Exit},
    codec::frame,
    ids::NodeName,
    membership::Liveness,
    transport::{Lane, Link, LinkService},
};

/// How long a watch outlasts a lost connection to a node that gossip says is alive.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);

fn send(link: &Link, frame: &Frame<'_>) {
    link.answer(LinkService::Calls, 0, frame::encode(frame));
}

impl Remotes {
    /// An actor that is not there counts as having ended normally.
    fn watch_here(&self, target: &Target) -> BoxFuture<'static, Exit> {
        let end = match self.resolve(target.to_wire()) {
            Ok(LocalTarget::Actor(endpoint)) => Some(endpoint.watch()),
            Ok(LocalTarget::Sharded(host, shard, key)) => host.watch(shard, key),
            Err(_) => None,
        };
        end.unwrap_or_else(|| Box::pin(std::future::ready(Exit::Normal)))
    }

    pub(super) fn serve_watch(&self, link: &Link, id: u64, target: &Target) {
        let this = self.clone();
        let link = link.clone();
        let end = self.watch_here(target);
        let mut served = self.0.watches.served.lock();
        if !served.has_room_for(link.id()) {
            return send(&link, &Frame::Ended(id, Exit::Unreachable));
        }
        let link_id = link.id();
        let task = tokio::spawn(async move {
            send(&link, &Frame::Ended(id, end.await));
            this.0.watches.served.lock().remove(link_id, id);
        });
        served.insert(link_id, id, task.abort_handle());
    }

    pub(super) async fn watch(self, target: Arc<Target>) -> Exit {
        let leader = self.0.context.leader_of(&target.place).map(|it| it.node.clone());
        match target.place.node().cloned().or(leader) {
            Some(node) if node == *self.node() => self.watch_here(&target).await,
            Some(node) => self.watch_on(&node, target).await.unwrap_or(Exit::Unreachable),
            None => Exit::Unreachable,
        }
    }

    /// Renews the watch over new connections, for as long as the same incarnation lives.
    async fn watch_on(&self, node: &NodeName, target: Arc<Target>) -> Option<Exit> {
        let mut incarnation = match target.place {
            Place::Exported { generation, .. } => Some(generation),
            _ => None,
        };
        let mut retries = Backoff::BRIEF.retries(self.actors().env().random());
        let mut lost_at = Instant::now();
        loop {
            if let Some(link) = self.0.context.transport.link(node, Lane::Calls) {
                if *incarnation.get_or_insert(link.peer().generation) != link.peer().generation {
                    return None;
                }
                if let Some(exit) = self.watch_over(&link, target.clone()).await {
                    return Some(exit);
                }
                lost_at = Instant::now();
            }
            let view = self.0.context.membership.view();
            let is_dead = view.members.get(node).is_some_and(|it| it.liveness != Liveness::Live);
            if is_dead || lost_at.elapsed() >= RECONNECT_TIMEOUT {
                return None;
            }
            retries.wait().await;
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
