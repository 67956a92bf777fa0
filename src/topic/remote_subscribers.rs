//! What other nodes want from this one, and sending it to them.
//!
//! A peer's interest lives exactly as long as the link that it was told on, and publications go
//! back on that link.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::select_all;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Error,
    limits::{NAME_BYTES_MAX, SUBSCRIPTIONS_MAX},
    wire::{Change, Frame, INTEREST_FLOW},
};
use crate::{
    codec::{self, frame},
    collections::{VecMap, VecSet},
    transport::{Link, LinkService, SendError},
};

/// Longer than a silent link takes to become suspect, so a dead peer holds a publisher up once.
const ROOM_WAIT: Duration = Duration::from_secs(1);

/// Bounds what is remembered of any number of topics. Two that share a hash cost at most a needless
/// gap.
fn short_hash(topic: &str) -> u16 {
    xxh3_64(topic.as_bytes()) as u16
}

#[derive(Default)]
pub(super) struct RemoteSubscribers {
    /// By link id.
    peers: VecMap<u64, Peer>,
    /// The [`short_hash`] of each topic on which this node has published since its start.
    published: VecSet<u16>,
    /// Publications that have been taken, and are not yet sent or skipped on every link.
    unsent: usize,
    is_leaving: bool,
    pub(super) sent: u64,
    pub(super) skipped: u64,
}

struct Peer {
    link: Link,
    topics: HashSet<Arc<str>>,
    /// Skipped publications that the peer has not heard of. Each key is among `topics`.
    missed: BTreeMap<Arc<str>, u64>,
    /// Publications and reports of skipped ones that the link has taken.
    frames: u64,
    /// This node is stopping, and has told the peer the final number of `frames`.
    knows_total: bool,
    /// The peer has confirmed that all of them have arrived.
    is_complete: bool,
}

impl RemoteSubscribers {
    pub(super) fn wanted(&self) -> usize {
        self.peers.values().map(|peer| peer.topics.len()).sum()
    }

    pub(super) fn apply(&mut self, link: &Link, change: Change) -> Result<(), codec::Error> {
        let peer = self.peers.entry(link.id()).or_insert_with(|| Peer {
            link: link.clone(),
            topics: HashSet::new(),
            missed: BTreeMap::new(),
            frames: 0,
            knows_total: false,
            is_complete: false,
        });
        for topic in &change.ended {
            peer.topics.remove(topic);
            peer.missed.remove(topic);
        }
        if change.begun.iter().any(|topic| topic.len() > NAME_BYTES_MAX) {
            return Err(codec::Error::new(format!("a topic of over {NAME_BYTES_MAX} bytes")));
        }
        if peer.topics.len() + change.begun.len() > SUBSCRIPTIONS_MAX {
            return Err(codec::Error::new(format!("interest in over {SUBSCRIPTIONS_MAX} topics")));
        }
        let published = change.begun.iter().filter(|it| self.published.contains(&short_hash(it)));
        // Under the lock, so that it arrives before the topics' next publications.
        let confirmed = frame::encode(&Frame::Confirmed(published.cloned().collect()));
        link.answer(LinkService::Topics, INTEREST_FLOW, confirmed);
        peer.topics.extend(change.begun);
        Ok(())
    }

    pub(super) fn forget(&mut self, link: &Link) {
        self.peers.remove(&link.id());
    }

    /// Tells peers what they missed, as far as their links have room. Without this, a gap would
    /// show only at the topic's next publication.
    pub(super) fn report_gaps(&mut self) {
        for peer in self.peers.values_mut() {
            while let Some(topic) = peer.missed.keys().next().cloned()
                && peer.report_gap(&topic).is_ok()
            {}
        }
    }

    /// Takes no more publications, and tells each peer how many it was sent. Returns whether all
    /// have confirmed that they have them.
    pub(super) fn finish(&mut self) -> bool {
        self.is_leaving = true;
        self.report_gaps();
        for peer in self.peers.values_mut() {
            if self.unsent == 0 && peer.missed.is_empty() && !peer.knows_total {
                let total = frame::encode(&Frame::Total(peer.frames));
                peer.link.answer(LinkService::Topics, INTEREST_FLOW, total);
                peer.knows_total = true;
            }
        }
        self.peers.values().all(|peer| peer.is_complete || peer.link.is_suspect())
    }

    pub(super) fn complete(&mut self, link: &Link) {
        if let Some(peer) = self.peers.get_mut(&link.id()) {
            peer.is_complete = true;
        }
    }

    /// False if the link is full. Otherwise there is nothing more to do for it.
    fn offer(&mut self, link: &Link, topic: &Arc<str>, publication: &Bytes) -> bool {
        let Some(peer) = self.interested(link, topic) else { return true };
        let sent = peer.report_gap(topic).and_then(|()| peer.send(topic, publication.clone()));
        self.sent += u64::from(sent.is_ok());
        sent != Err(SendError::Full)
    }

    fn skip(&mut self, link: &Link, topic: &Arc<str>) {
        if let Some(peer) = self.interested(link, topic) {
            *peer.missed.entry(topic.clone()).or_default() += 1;
            self.skipped += 1;
        }
    }

    fn interested(&mut self, link: &Link, topic: &str) -> Option<&mut Peer> {
        self.peers.get_mut(&link.id()).filter(|peer| peer.topics.contains(topic))
    }
}

impl Peer {
    fn report_gap(&mut self, topic: &Arc<str>) -> Result<(), SendError> {
        if let Some(&count) = self.missed.get(topic) {
            self.send(topic, frame::encode(&Frame::Missed(topic.clone(), count)))?;
            self.missed.remove(topic);
        }
        Ok(())
    }

    /// A flow for each topic keeps its order, and keeps its large messages out of others' way.
    fn send(&mut self, topic: &str, frame: Bytes) -> Result<(), SendError> {
        self.link.try_send(LinkService::Topics, xxh3_64(topic.as_bytes()), frame)?;
        self.frames += 1;
        Ok(())
    }
}

/// A publication that some links had no room for. Dropping it counts it as missed on those.
pub(super) struct Unsent<'a> {
    remote_subscribers: &'a Mutex<RemoteSubscribers>,
    topic: &'a Arc<str>,
    publication: Bytes,
    full: Vec<Link>,
}

impl<'a> Unsent<'a> {
    /// Sends `body` to the peers that want `topic`. `None` if that was all.
    pub(super) fn after_sending(
        remote_subscribers: &'a Mutex<RemoteSubscribers>,
        topic: &'a Arc<str>,
        body: Bytes,
    ) -> Result<Option<Self>, Error> {
        let mut locked = remote_subscribers.lock();
        if locked.is_leaving {
            return Err(Error::Stopped);
        }
        locked.published.insert(short_hash(topic));
        let wants = |peer: &Peer| peer.topics.contains(topic).then(|| peer.link.clone());
        let links: Vec<_> = locked.peers.values().filter_map(wants).collect();
        if links.is_empty() {
            return Ok(None);
        }
        locked.unsent += 1;
        drop(locked);
        let publication = frame::encode(&Frame::Publication(topic.clone(), body));
        let mut unsent = Self { remote_subscribers, topic, publication, full: links };
        unsent.offer();
        Ok((!unsent.full.is_empty()).then_some(unsent))
    }

    pub(super) async fn send_when_there_is_room(mut self) {
        let sending = async {
            while self.full.iter().any(|link| !link.is_suspect()) {
                select_all(self.full.iter().map(|link| Box::pin(link.room()))).await;
                self.offer();
            }
        };
        let _ = tokio::time::timeout(ROOM_WAIT, sending).await;
    }

    fn offer(&mut self) {
        let mut remote_subscribers = self.remote_subscribers.lock();
        self.full.retain(|link| !remote_subscribers.offer(link, self.topic, &self.publication));
    }
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        let mut remote_subscribers = self.remote_subscribers.lock();
        self.full.iter().for_each(|link| remote_subscribers.skip(link, self.topic));
        remote_subscribers.unsent -= 1;
    }
}
