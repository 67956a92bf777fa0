//! Tells near caches of changes to the keys that they have read or wait for.
//!
//! No write waits for this. A near cache that is not reached falls back on its bound on staleness.

use std::{convert::Infallible, mem, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    near::NearCache,
    node_set::{NodeHash, NodeSet},
    wire::Invalidate,
};
use crate::{
    actor::Backoff,
    collections::{VecMap, VecSet},
    ids::NodeName,
    membership::{Liveness, Membership, View},
    transport::Transport,
};

/// Changes that wait for the node's thread: a tenth of a second at the highest rates. The nodes
/// that should hear of further ones are told to drop everything.
const QUEUED_MAX: usize = 65_536;

/// The keys kept for one node, and sent in one message: 4 MiB at the most. A node that
/// should hear of more is told to drop everything.
const KEYS_MAX: usize = 4096;

/// A near cache takes a message without touching its node's disk or schedulers.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// A key that has changed, and who is to hear of it.
pub(super) type Invalidation = (Arc<str>, NodeSet);

#[derive(Default)]
pub(super) struct Invalidations {
    queue: Mutex<InvalidationQueue>,
    queued: Notify,
}

#[derive(Default)]
struct InvalidationQueue {
    invalidations: Vec<Invalidation>,
    /// The nodes whose invalidations found no room.
    overflowed: NodeSet,
}

impl Invalidations {
    pub(super) fn post(&self, invalidations: Vec<Invalidation>) {
        if invalidations.is_empty() {
            return;
        }
        let mut queue = self.queue.lock();
        for (key, subscribers) in invalidations {
            match queue.invalidations.len() < QUEUED_MAX {
                true => queue.invalidations.push((key, subscribers)),
                false => queue.overflowed |= subscribers,
            }
        }
        drop(queue);
        self.queued.notify_one();
    }

    /// Keeps one call to each node under way, so that a slow node delays no other, and what gathers
    /// meanwhile goes as a batch.
    pub(super) async fn run(
        &self,
        near: &NearCache,
        transport: &Transport,
        membership: &Membership,
    ) -> Infallible {
        let me = &transport.identity().name;
        let mut unsent = VecMap::<NodeName, Invalidate>::new();
        let mut calls = FuturesUnordered::new();
        let mut called = VecSet::new();
        loop {
            tokio::select! {
                biased;
                Some(node) = calls.next() => {
                    called.remove(&node);
                }
                () = self.queued.notified() => {}
            }
            let queue = mem::take(&mut *self.queue.lock());
            near.invalidate(&queue.for_node(me));
            let view = membership.view();
            unsent.retain(|node, _| is_member(&view, node));
            for node in view.members.keys().filter(|node| *node != me && is_member(&view, node)) {
                let message = unsent.entry(node.clone()).or_default();
                message.add(queue.for_node(node));
                if *message != Invalidate::default() && called.insert(node.clone()) {
                    calls.push(send(transport, membership, node.clone(), mem::take(message)));
                }
            }
        }
    }
}

fn is_member(view: &View, node: &NodeName) -> bool {
    view.members.get(node).is_some_and(|it| it.liveness != Liveness::Left)
}

/// Tries until `node` has the message, or has left.
async fn send(
    transport: &Transport,
    membership: &Membership,
    node: NodeName,
    message: Invalidate,
) -> NodeName {
    let mut retries = Backoff::PEER.retries(transport.env().random());
    while transport.call(&node, &message, CALL_TIMEOUT).await.is_err()
        && is_member(&membership.view(), &node)
    {
        retries.wait().await;
    }
    node
}

impl InvalidationQueue {
    fn for_node(&self, node: &NodeName) -> Invalidate {
        let hash = NodeHash::of(node);
        if self.overflowed.includes(hash) {
            return Invalidate::Everything;
        }
        let theirs =
            self.invalidations.iter().filter(|(_, subscribers)| subscribers.includes(hash));
        Invalidate::Keys(theirs.map(|(key, _)| key.clone()).collect())
    }
}

impl Invalidate {
    fn add(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Keys(keys), Self::Keys(more)) if keys.len() + more.len() <= KEYS_MAX => {
                keys.extend(more);
            }
            _ => *self = Self::Everything,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_whose_invalidations_find_no_room_is_told_to_drop_everything() {
        let [a, b] = ["a", "b"].map(|name| name.parse::<NodeName>().unwrap());
        let invalidation = |node| (Arc::from("k"), NodeHash::of(node).into());
        let invalidations = Invalidations::default();
        invalidations.post(vec![invalidation(&a); QUEUED_MAX]);
        assert_eq!(invalidations.queue.lock().for_node(&b), Invalidate::default());
        invalidations.post(vec![invalidation(&b)]);
        let queue = invalidations.queue.lock();
        let mut to_a = Invalidate::default();
        to_a.add(queue.for_node(&a));
        assert_eq!((to_a, queue.for_node(&b)), (Invalidate::Everything, Invalidate::Everything));
        assert_eq!(queue.invalidations.len(), QUEUED_MAX);
    }
}
