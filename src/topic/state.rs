//! The state that a node's topics, subscriptions and driver share, and what peers' frames do to it.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    interest::Interest,
    limits::MESSAGE_BYTES_MAX,
    outages::Outages,
    queue::SubscriberQueue,
    remote_subscribers::RemoteSubscribers,
    wire::{Frame, INTEREST_FLOW, is_subscriber},
};
use crate::{
    codec::{self, frame},
    collections::VecMap,
    membership::Membership,
    remote::Remotes,
    transport::{Identity, Link, LinkService, Receiver, Transport},
};

pub(super) struct TopicsState {
    pub(super) remotes: Remotes,
    pub(super) transport: Transport,
    pub(super) membership: Membership,
    /// How long a peer that seems to be up may take to accept a link.
    pub(super) patience: Duration,
    pub(super) interest: Mutex<Interest>,
    pub(super) outages: Mutex<Outages>,
    pub(super) remote_subscribers: Mutex<RemoteSubscribers>,
    /// Every open link of every lane, by id: any of them shows that its peer is connected.
    pub(super) links: Mutex<VecMap<u64, Link>>,
    /// Gives the driver a turn.
    pub(super) wake_driver: Notify,
    pub(super) received: AtomicU64,
    pub(super) closed: AtomicBool,
}

impl TopicsState {
    /// Does `change` to the queue of each of this node's subscribers.
    pub(super) fn deliver(&self, topic: &str, change: impl Fn(&SubscriberQueue) -> Option<Waker>) {
        // Woken outside the lock, because waking a dying task may drop its subscription.
        let sleepers: Vec<_> = self.interest.lock().queues(topic).filter_map(change).collect();
        sleepers.into_iter().for_each(Waker::wake);
    }

    fn count_arrival(&self, link: &Link) {
        if self.interest.lock().count_arrival(&link.peer().name) {
            self.complete(link);
        }
    }

    /// The peer's last publication has arrived, so the end of its link is no gap.
    fn complete(&self, link: &Link) {
        self.outages.lock().finish(&link.peer().name, link.peer().generation);
        link.answer(LinkService::Topics, INTEREST_FLOW, frame::encode(&Frame::Complete));
    }
}

impl Receiver for TopicsState {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        let peer = &link.peer().name;
        match (frame::decode(&payload)?, is_subscriber(link)) {
            (Frame::Change(change), false) => self.remote_subscribers.lock().apply(link, change)?,
            (Frame::Complete, false) => self.remote_subscribers.lock().complete(link),
            (Frame::Confirmed(published), true) => {
                self.interest.lock().confirm(peer)?;
                let readers = self.interest.lock().interrupt(&published, peer);
                readers.into_iter().for_each(Waker::wake);
                self.wake_driver.notify_one();
            }
            (Frame::Total(total), true) => {
                if self.interest.lock().set_total(peer, total) {
                    self.complete(link);
                }
            }
            (Frame::Publication(_, body), true) if body.len() > MESSAGE_BYTES_MAX => {
                return Err(codec::Error::new(format!("a publication of {} bytes", body.len())));
            }
            (Frame::Publication(topic, body), true) => {
                self.received.fetch_add(1, Relaxed);
                self.deliver(&topic, |queue| queue.push(body.clone()));
                self.count_arrival(link);
            }
            (Frame::Missed(topic, count), true) => {
                self.deliver(&topic, |queue| queue.miss(count));
                self.count_arrival(link);
            }
            _ => return Err(codec::Error::new("a frame of topics came the wrong way")),
        }
        Ok(())
    }

    fn opened(&self, link: &Link) {
        self.links.lock().insert(link.id(), link.clone());
        if is_subscriber(link) {
            self.interest.lock().linked(&link.peer().name);
        }
        self.wake_driver.notify_one();
    }

    fn closed(&self, link: &Link) {
        self.links.lock().remove(&link.id());
        self.remote_subscribers.lock().forget(link);
        if is_subscriber(link) {
            let Identity { name, generation, .. } = link.peer();
            self.interest.lock().unlinked(name);
            if !self.outages.lock().has_finished(name, *generation) {
                let readers = self.interest.lock().interrupt_all(name);
                readers.into_iter().for_each(Waker::wake);
            }
        }
        self.wake_driver.notify_one();
    }
}
