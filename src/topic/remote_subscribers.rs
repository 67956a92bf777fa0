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
use tokio::time::Instant;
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

/// A topic that has sent no more than this lately passes a link that others have filled…
const QUIET_BYTES: usize = 16 * 1024;

/// …where "lately" is since the link last took this much in the ordinary way, or anything before a
/// turn of the driver…
const RECENT_BYTES: usize = 2 * 1024 * 1024;

/// …and topics are told apart as so many groups. That bounds what passes at 4 MiB.
const TOPIC_GROUPS: usize = 256;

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
    /// The bytes that were sent lately, by group of topics.
    recent: Box<[usize; TOPIC_GROUPS]>,
    /// Those of them that the link had room for.
    recent_total: usize,
    congestion: Option<Congestion>,
}

/// A time in which a link was full again and again.
#[derive(Clone, Copy)]
struct Congestion {
    since: Instant,
    last: Instant,
}

impl Congestion {
    /// A publisher that has waited its full time finds the link full again a little after that.
    fn goes_on(&self, now: Instant) -> bool {
        now - self.last < 2 * ROOM_WAIT
    }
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
            recent: Box::new([0; TOPIC_GROUPS]),
            recent_total: 0,
            congestion: None,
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

    /// Otherwise a trickle would add up, and count as a flood.
    pub(super) fn forget_recent(&mut self) {
        self.peers.values_mut().filter(|peer| peer.recent_total > 0).for_each(Peer::forget_recent);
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
        let is_full = sent == Err(SendError::Full);
        if is_full {
            let now = Instant::now();
            let since = peer.congestion.filter(|it| it.goes_on(now)).map_or(now, |it| it.since);
            peer.congestion = Some(Congestion { since, last: now });
        }
        self.sent += u64::from(sent.is_ok());
        !is_full
    }

    /// Whether a publisher of `topic` should wait for room on `link`. Not for one that stays behind
    /// while another node keeps up, since that node would be held to its pace.
    fn is_worth_waiting_for(&self, link: &Link, topic: &str) -> bool {
        let now = Instant::now();
        let congestion = |peer: &Peer| peer.congestion.filter(|it| it.goes_on(now));
        let keeps_up = |peer: &Peer| peer.topics.contains(topic) && congestion(peer).is_none();
        let own = self.peers.get(&link.id()).and_then(congestion);
        let lags = own.is_some_and(|it| now - it.since >= ROOM_WAIT);
        !(link.is_suspect() || (lags && self.peers.values().any(keeps_up)))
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
    fn forget_recent(&mut self) {
        self.recent.fill(0);
        self.recent_total = 0;
    }

    fn report_gap(&mut self, topic: &Arc<str>) -> Result<(), SendError> {
        if let Some(&count) = self.missed.get(topic) {
            self.send(topic, frame::encode(&Frame::Missed(topic.clone(), count)))?;
            self.missed.remove(topic);
        }
        Ok(())
    }

    /// A flow for each topic keeps its order, and keeps its large messages out of others' way.
    fn send(&mut self, topic: &str, frame: Bytes) -> Result<(), SendError> {
        let flow = xxh3_64(topic.as_bytes());
        let group = (flow % TOPIC_GROUPS as u64) as usize;
        let bytes = frame.len();
        let is_quiet = self.recent[group] + bytes <= QUIET_BYTES;
        let spare = is_quiet.then(|| frame.clone());
        match (self.link.try_send(LinkService::Topics, flow, frame), spare) {
            (Ok(()), _) => self.recent_total += bytes,
            (Err(SendError::Full), Some(frame)) => {
                self.link.answer(LinkService::Topics, flow, frame)
            }
            (Err(error), _) => return Err(error),
        }
        if self.recent_total >= RECENT_BYTES {
            self.forget_recent();
        }
        self.recent[group] += bytes;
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
            while self.is_worth_waiting() {
                select_all(self.full.iter().map(|link| Box::pin(link.room()))).await;
                self.offer();
            }
        };
        let _ = tokio::time::timeout(ROOM_WAIT, sending).await;
    }

    fn is_worth_waiting(&self) -> bool {
        let remote_subscribers = self.remote_subscribers.lock();
        self.full.iter().any(|link| remote_subscribers.is_worth_waiting_for(link, self.topic))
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
