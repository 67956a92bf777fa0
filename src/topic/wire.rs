//! What nodes say to each other about topics. The subscribing node dials; it sends changes of
//! interest, and all other frames come back on the same link.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Waker,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{MESSAGE_BYTES_MAX, Shared};
use crate::{
    codec::{self, frame},
    transport::{Identity, Lane, Link, Receiver, Service},
};

/// Of changes and their confirmations.
pub(super) const INTEREST_FLOW: u64 = 0;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Change(Change),
    /// The oldest unconfirmed change is in force. It has those of its new topics on which the
    /// listener may have published before.
    Confirmed(Vec<Arc<str>>),
    /// A topic, and a message in CBOR.
    Publication(Arc<str>, Bytes),
    /// So many publications of a topic were skipped at this point.
    Missed(Arc<str>, u64),
    /// The listener is stopping, and has sent so many `Publication` and `Missed` on this link. They
    /// travel in other flows, which this may overtake.
    Total(u64),
    /// The dialer has them all.
    Complete,
}

/// `ended` applies first, because a topic may be in both.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Change {
    pub(super) ended: Vec<Arc<str>>,
    pub(super) begun: Vec<Arc<str>>,
}

/// Whether this node subscribes on `link`.
pub(super) fn is_ours(link: &Link) -> bool {
    link.lane() == Lane::Topics && link.is_outgoing()
}

impl Shared {
    fn count_arrival(&self, link: &Link) {
        if self.interest.lock().count_arrival(&link.peer().name) {
            self.complete(link);
        }
    }

    /// The peer's last publication has arrived, so the end of its link is no gap.
    fn complete(&self, link: &Link) {
        self.outages.lock().finish(&link.peer().name, link.peer().generation);
        link.answer(Service::Topics, INTEREST_FLOW, frame::encode(&Frame::Complete));
    }
}

impl Receiver for Shared {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        let peer = &link.peer().name;
        match (frame::decode(&payload)?, is_ours(link)) {
            (Frame::Change(change), false) => self.audience.lock().apply(link, change)?,
            (Frame::Complete, false) => self.audience.lock().complete(link),
            (Frame::Confirmed(published), true) => {
                self.interest.lock().confirm(peer)?;
                let readers = self.interest.lock().interrupt(&published, peer);
                readers.into_iter().for_each(Waker::wake);
                self.news.notify_one();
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
        if is_ours(link) {
            self.interest.lock().linked(&link.peer().name);
        }
        self.news.notify_one();
    }

    fn closed(&self, link: &Link) {
        self.links.lock().remove(&link.id());
        self.audience.lock().forget(link);
        if is_ours(link) {
            let Identity { name, generation, .. } = link.peer();
            self.interest.lock().unlinked(name);
            if !self.outages.lock().has_finished(name, *generation) {
                let readers = self.interest.lock().interrupt_all(name);
                readers.into_iter().for_each(Waker::wake);
            }
        }
        self.news.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn frames_match_their_fixtures() {
        Samples::default().bincode::<Frame>("frame").check("wire", "topics");
    }
}
