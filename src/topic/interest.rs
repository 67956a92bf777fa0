//! What this node's subscribers want, and how much of that each peer has been told. No I/O.
//!
//! Topics are numbered as they get their first subscriber, and told in that order. So one number
//! says how far a peer is, and a new link, which starts from 0, restores everything.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    sync::Arc,
    task::Waker,
};

use tokio::sync::oneshot;

use super::{Error, queue::SubscriberQueue, wire::Change};
use crate::{codec, collections::VecMap, ids::NodeName};

/// A change fits one frame of the transport, and holds up the node's thread only briefly.
const CHANGE_BYTES: usize = 16 * 1024;

/// Unconfirmed changes on one link. Together they are too small to fill it.
const WINDOW: usize = 16;

/// The numbers of a topic and of one of its subscriptions. Neither is used twice.
pub(super) type SubscriptionKey = (u64, u64);

#[derive(Default)]
pub(super) struct Interest {
    limit: usize,
    last_number: u64,
    topics: HashMap<Arc<str>, u64>,
    queues: BTreeMap<SubscriptionKey, Arc<SubscriberQueue>>,
    /// Calls of `subscribe` that have not returned.
    waiting: BTreeMap<SubscriptionKey, oneshot::Sender<()>>,
    peers: VecMap<NodeName, PeerProgress>,
    /// Peers without a link that are worth waiting for.
    expected: Vec<NodeName>,
    closed: bool,
    pub(super) interruptions: u64,
}

/// How far the peer on one link knows this node's interest.
#[derive(Default)]
struct PeerProgress {
    /// The number of the last topic that it was told, and of the last that it has confirmed.
    told: u64,
    confirmed: u64,
    /// `told`, as of each change that is under way.
    unconfirmed: VecDeque<u64>,
    /// Told, and no longer wanted. These go before any new topic, so neither this list nor the
    /// peer's can outgrow the limit.
    ended: Vec<Arc<str>>,
    /// Publications and reports of skipped ones.
    arrived: u64,
    /// Their number in all, once the peer has stopped publishing.
    total: Option<u64>,
}

impl Interest {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Subscriptions and topics.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.queues.len(), self.topics.len())
    }

    pub(super) fn queues(&self, topic: &str) -> impl Iterator<Item = &SubscriberQueue> {
        self.topics.get(topic).into_iter().flat_map(|&number| self.queues_of(number))
    }

    fn queues_of(&self, topic: u64) -> impl Iterator<Item = &SubscriberQueue> {
        self.queues.range((topic, 0)..(topic + 1, 0)).map(|(_, queue)| &**queue)
    }

    /// The receiver hears once every peer knows of the topic.
    pub(super) fn add(
        &mut self,
        queue: Arc<SubscriberQueue>,
    ) -> Result<(SubscriptionKey, oneshot::Receiver<()>), Error> {
        if self.closed {
            return Err(Error::Stopped);
        }
        if self.queues.len() >= self.limit {
            return Err(Error::TooManySubscriptions { limit: self.limit });
        }
        self.last_number += 1;
        let topic = *self.topics.entry(queue.topic.clone()).or_insert(self.last_number);
        let key = (topic, self.last_number);
        let (confirm, confirmed) = oneshot::channel();
        self.queues.insert(key, queue);
        self.waiting.insert(key, confirm);
        Ok((key, confirmed))
    }

    pub(super) fn remove(&mut self, key: SubscriptionKey) {
        let Some(queue) = self.queues.remove(&key) else { return };
        self.waiting.remove(&key);
        let (topic, _) = key;
        if self.queues_of(topic).next().is_none() {
            self.topics.remove(&queue.topic);
            for peer in self.peers.values_mut().filter(|peer| peer.told >= topic) {
                peer.ended.push(queue.topic.clone());
            }
        }
    }

    pub(super) fn linked(&mut self, peer: &NodeName) {
        self.peers.insert(peer.clone(), PeerProgress::default());
    }

    pub(super) fn unlinked(&mut self, peer: &NodeName) {
        self.peers.remove(peer);
    }

    /// Counts a publication or a report of skipped ones. Returns whether it was the peer's last.
    pub(super) fn count_arrival(&mut self, peer: &NodeName) -> bool {
        self.peers.get_mut(peer).is_some_and(|peer| {
            peer.arrived += 1;
            peer.total == Some(peer.arrived)
        })
    }

    /// The peer has sent `total` of those, and sends no more. Returns whether all have arrived.
    pub(super) fn set_total(&mut self, peer: &NodeName, total: u64) -> bool {
        self.peers.get_mut(peer).is_some_and(|peer| {
            peer.total = Some(total);
            peer.arrived == total
        })
    }

    /// Gives every subscription a gap, except those that have yet to begin. Returns their readers.
    pub(super) fn interrupt_all(&mut self, peer: &NodeName) -> Vec<Waker> {
        let mut readers = Vec::new();
        for (key, queue) in &self.queues {
            if !self.waiting.contains_key(key) || !queue.is_empty() {
                self.interruptions += 1;
                readers.extend(queue.interrupt(peer));
            }
        }
        readers
    }

    /// `peer` has published on `topics` before it knew of this node's interest. That is a gap for
    /// the subscriptions that began without waiting for it. Returns their readers.
    pub(super) fn interrupt(&mut self, topics: &[Arc<str>], peer: &NodeName) -> Vec<Waker> {
        let mut readers = Vec::new();
        for &topic in topics.iter().filter_map(|topic| self.topics.get(topic)) {
            let all = self.queues.range((topic, 0)..(topic + 1, 0));
            for (_, queue) in all.filter(|(key, _)| !self.waiting.contains_key(key)) {
                self.interruptions += 1;
                readers.extend(queue.interrupt(peer));
            }
        }
        readers
    }

    /// What to tell `peer` next, if anything. The caller must send it or close the link.
    pub(super) fn next_change(&mut self, peer: &NodeName) -> Option<Change> {
        let peer = self.peers.get_mut(peer).filter(|peer| peer.unconfirmed.len() < WINDOW)?;
        let mut change = Change::default();
        let mut bytes = 0;
        while bytes < CHANGE_BYTES {
            let (list, topic) = if let Some(topic) = peer.ended.pop() {
                (&mut change.ended, topic)
            } else if let Some((&(number, _), queue)) =
                self.queues.range((peer.told + 1, 0)..).next()
            {
                peer.told = number;
                (&mut change.begun, queue.topic.clone())
            } else {
                break;
            };
            bytes += topic.len() + 1;
            list.push(topic);
        }
        (bytes > 0).then(|| {
            peer.unconfirmed.push_back(peer.told);
            change
        })
    }

    /// `peer` has applied the oldest change that was under way.
    pub(super) fn confirm(&mut self, peer: &NodeName) -> Result<(), codec::Error> {
        let confirmed = self.peers.get_mut(peer).and_then(|peer| {
            peer.confirmed = peer.unconfirmed.pop_front()?;
            Some(())
        });
        confirmed.ok_or_else(|| codec::Error::new("a confirmation of no change of interest"))
    }

    /// Takes the waiting calls of `subscribe` whose topics every peer knows. The `expected` peers
    /// lack a link, and so know none. If a peer is `overdue`, those subscriptions begin with a gap.
    pub(super) fn confirm_subscriptions(
        &mut self,
        expected: Vec<NodeName>,
        overdue: Option<&NodeName>,
    ) -> Vec<oneshot::Sender<()>> {
        self.expected = expected;
        let known = self.confirmations().map(|(_, number)| number).min().unwrap_or(u64::MAX);
        let later = self.waiting.split_off(&(known, u64::MAX));
        let settled = mem::replace(&mut self.waiting, later);
        if let Some(peer) = overdue {
            self.interruptions += settled.len() as u64;
            // They have no reader yet.
            settled.keys().for_each(|key| _ = self.queues[key].interrupt(peer));
        }
        settled.into_values().collect()
    }

    /// The peers that a call still waits for.
    pub(super) fn unconfirmed(&self, key: SubscriptionKey) -> Vec<NodeName> {
        let (topic, _) = key;
        let late = self.confirmations().filter(|&(_, confirmed)| confirmed < topic);
        late.map(|(name, _)| name.clone()).collect()
    }

    fn confirmations(&self) -> impl Iterator<Item = (&NodeName, u64)> {
        let linked = self.peers.iter().map(|(name, peer)| (name, peer.confirmed));
        linked.chain(self.expected.iter().map(|name| (name, 0)))
    }

    /// Takes all that it holds, for the caller to [`end`](Self::end) outside the lock.
    pub(super) fn close(&mut self) -> Self {
        mem::replace(self, Self { closed: true, ..Self::new(self.limit) })
    }

    /// Ends the subscriptions, and fails the calls that wait.
    pub(super) fn end(self) {
        self.queues.values().filter_map(|queue| queue.end()).for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn add(interest: &mut Interest, topic: &str) -> Result<SubscriptionKey, Error> {
        interest.add(Arc::new(SubscriberQueue::new(topic.into(), 1))).map(|(key, _)| key)
    }

    #[test]
    fn a_subscription_over_the_limit_is_refused_until_one_is_dropped() {
        let mut interest = Interest::new(2);
        let [first, _] = ["x", "y"].map(|topic| add(&mut interest, topic).unwrap());
        assert_eq!(add(&mut interest, "z"), Err(Error::TooManySubscriptions { limit: 2 }));
        interest.remove(first);
        add(&mut interest, "z").unwrap();
        assert_eq!(interest.size(), (2, 2));
    }

    #[test]
    fn a_second_subscriber_waits_until_a_new_link_has_confirmed_its_topic() {
        let mut interest = Interest::new(9);
        let peer = "b".parse::<NodeName>().unwrap();
        add(&mut interest, "x").unwrap();
        assert_eq!(interest.confirm_subscriptions(Vec::new(), None).len(), 1);
        let second = add(&mut interest, "x").unwrap();
        assert!(interest.confirm_subscriptions(vec![peer.clone()], None).is_empty());
        interest.linked(&peer);
        interest.next_change(&peer).unwrap();
        assert!(interest.confirm_subscriptions(Vec::new(), None).is_empty());
        assert_eq!(interest.unconfirmed(second), std::slice::from_ref(&peer));
        interest.confirm(&peer).unwrap();
        assert_eq!(interest.confirm_subscriptions(Vec::new(), None).len(), 1);
        assert!(interest.confirm(&peer).is_err());
    }

    #[test]
    fn a_peer_that_lags_behind_churn_stays_within_the_limit_and_ends_up_right() {
        const LIMIT: usize = 300;
        let mut interest = Interest::new(LIMIT);
        let peer = "b".parse::<NodeName>().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut keys = vec![];
        let mut known = BTreeSet::new();
        interest.linked(&peer);
        let mut tell = |interest: &mut Interest| {
            let Some(Change { ended, begun }) = interest.next_change(&peer) else { return false };
            assert!(ended.iter().all(|topic| known.remove(topic)));
            assert!(begun.into_iter().all(|topic| known.insert(topic)));
            assert!(known.len() <= LIMIT);
            interest.confirm(&peer).is_ok()
        };
        for _ in 0..20_000 {
            match add(&mut interest, &format!("{:0200}", rng.u32(..500))) {
                Ok(key) => keys.push(key),
                Err(_) => interest.remove(keys.swap_remove(rng.usize(..keys.len()))),
            }
            if rng.u32(..200) == 0 {
                tell(&mut interest);
            }
        }
        while tell(&mut interest) {}
        assert_eq!(known, interest.topics.into_keys().collect());
    }
}
