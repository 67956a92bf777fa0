//! What the task that dials a peer shares with those who want a link to it.

use tokio::sync::{Notify, watch};

use super::{Lane, Link, Peer};
use crate::ids::NodeName;

/// The way to one peer on one lane, across the links that come and go.
pub(super) struct PeerRoute {
    pub(super) name: NodeName,
    pub(super) lane: Lane,
    pub(super) peer: watch::Sender<Option<Peer>>,
    /// The outcome of the latest dial that did not time out.
    pub(super) latest: watch::Sender<Option<Result<Link, String>>>,
    pub(super) dial_soon: Notify,
}

impl PeerRoute {
    pub(super) fn new(name: NodeName, lane: Lane, peer: Option<Peer>) -> Self {
        let peer = watch::Sender::new(peer);
        let latest = watch::Sender::new(None);
        Self { name, lane, peer, latest, dial_soon: Notify::new() }
    }

    pub(super) fn link(&self) -> Option<Link> {
        self.latest.borrow().as_ref()?.as_ref().ok().filter(|link| link.is_open()).cloned()
    }

    /// The open link, or the outcome of the next dial.
    pub(super) async fn linked(&self) -> Result<Link, String> {
        let mut latest = self.latest.subscribe();
        loop {
            if let Some(link) = self.link() {
                return Ok(link);
            }
            self.dial_soon();
            latest.changed().await.expect("this route holds the sender");
            if let Some(Err(cause)) = &*latest.borrow_and_update() {
                return Err(cause.clone());
            }
        }
    }

    /// Ends the backoff, because there is reason to think that a dial will work.
    pub(super) fn dial_soon(&self) {
        self.dial_soon.notify_one();
    }

    pub(super) fn set_peer(&self, peer: Option<Peer>) {
        let old = *self.peer.borrow();
        if old != peer {
            self.peer.send_replace(peer);
            self.dial_soon();
        }
    }
}
