//! Tells near caches of changes to the keys that they have read or wait for.
//!
//! No write waits for this. A near cache that is not reached falls back on its bound on staleness.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    ops::BitOrAssign,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::sleep};
use xxhash_rust::xxh3::xxh3_64;

use super::{near::Near, wire::Invalidate};
use crate::{
    ids::NodeName,
    membership::{Liveness, Membership},
    transport::Transport,
};

/// Changes that wait for the node's thread: a tenth of a second at the highest rates. The readers
/// of further ones are told to drop everything.
const QUEUED_MAX: usize = 65_536;

/// The keys kept for one node, and sent in one message: 4 MiB at the most. Beyond them, the same.
const KEYS_MAX: usize = 4096;

/// A near cache takes a message without touching its node's disk or schedulers.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// The pause after a failed call.
const RETRY: Duration = Duration::from_millis(500);

/// A node, by a hash of its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Reader(u64);

/// A set of nodes in one word, so that every entry can have one. Nodes may share a bit, and then
/// hear of each other's keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Readers(u64);

impl Reader {
    pub(super) fn of(node: &NodeName) -> Self {
        Self(xxh3_64(node.as_str().as_bytes()))
    }
}

impl Readers {
    pub(super) const NONE: Self = Self(0);

    fn includes(self, reader: Reader) -> bool {
        self.0 & Self::from(reader).0 != 0
    }
}

impl From<Reader> for Readers {
    fn from(reader: Reader) -> Self {
        Self(1 << (reader.0 % 64))
    }
}

impl BitOrAssign for Readers {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// A key that has changed, and who is to hear of it.
pub(super) type Notice = (Arc<str>, Readers);

#[derive(Default)]
pub(super) struct Invalidations {
    queue: Mutex<Queue>,
    queued: Notify,
}

#[derive(Default)]
struct Queue {
    notices: Vec<Notice>,
    /// Those whose notices found no room.
    overrun: Readers,
}

impl Invalidations {
    pub(super) fn post(&self, notices: Vec<Notice>) {
        if notices.is_empty() {
            return;
        }
        let mut queue = self.queue.lock();
        for (key, readers) in notices {
            match queue.notices.len() < QUEUED_MAX {
                true => queue.notices.push((key, readers)),
                false => queue.overrun |= readers,
            }
        }
        drop(queue);
        self.queued.notify_one();
    }

    /// Keeps one call to each node under way, so that a slow node delays no other, and what gathers
    /// meanwhile goes as a batch.
    pub(super) async fn run(
        &self,
        near: &Near,
        transport: &Transport,
        membership: &Membership,
    ) -> Infallible {
        let mut unsent = BTreeMap::<NodeName, Invalidate>::new();
        let mut calls = FuturesUnordered::new();
        let mut called = BTreeSet::<NodeName>::new();
        loop {
            tokio::select! {
                biased;
                Some((node, failed)) = calls.next() => {
                    called.remove(&node);
                    if let Some(failed) = failed {
                        unsent.entry(node).or_default().add(failed);
                    }
                }
                () = self.queued.notified() => {}
            }
            let queue = std::mem::take(&mut *self.queue.lock());
            let view = membership.view();
            let me = &transport.identity().name;
            near.invalidate(&queue.for_node(me));
            let is_peer = |node: &NodeName| {
                node != me && view.members.get(node).is_some_and(|it| it.liveness != Liveness::Left)
            };
            unsent.retain(|node, _| is_peer(node));
            for node in view.members.keys().filter(|node| is_peer(node)) {
                let mut message = unsent.remove(node).unwrap_or_default();
                message.add(queue.for_node(node));
                if message == Invalidate::default() {
                    continue;
                }
                if called.insert(node.clone()) {
                    calls.push(send(transport, node.clone(), message));
                } else {
                    unsent.insert(node.clone(), message);
                }
            }
        }
    }
}

/// Gives the message back if it may not have arrived.
async fn send(
    transport: &Transport,
    node: NodeName,
    message: Invalidate,
) -> (NodeName, Option<Invalidate>) {
    if transport.call(&node, &message, CALL_TIMEOUT).await.is_ok() {
        return (node, None);
    }
    sleep(RETRY).await;
    (node, Some(message))
}

impl Queue {
    fn for_node(&self, node: &NodeName) -> Invalidate {
        let reader = Reader::of(node);
        if self.overrun.includes(reader) {
            return Invalidate::Everything;
        }
        let theirs = self.notices.iter().filter(|(_, readers)| readers.includes(reader));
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
    fn a_node_whose_notices_find_no_room_is_told_to_drop_everything() {
        let [a, b] = ["a", "b"].map(|name| name.parse::<NodeName>().unwrap());
        let notice = |node| (Arc::from("k"), Reader::of(node).into());
        let invalidations = Invalidations::default();
        invalidations.post(vec![notice(&a); QUEUED_MAX]);
        assert_eq!(invalidations.queue.lock().for_node(&b), Invalidate::default());
        invalidations.post(vec![notice(&b)]);
        let queue = invalidations.queue.lock();
        let mut to_a = Invalidate::default();
        to_a.add(queue.for_node(&a));
        assert_eq!((to_a, queue.for_node(&b)), (Invalidate::Everything, Invalidate::Everything));
        assert_eq!(queue.notices.len(), QUEUED_MAX);
    }
}
