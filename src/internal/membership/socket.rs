//! chitchat's socket, over [`Datagrams`] and our envelope.

use std::{
    collections::{BTreeSet, VecDeque},
    io::ErrorKind,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use async_trait::async_trait;
use chitchat::{ChitchatMessage, Deserializable, Serializable};
use parking_lot::Mutex;

use super::{
    Error, Shared,
    datagram::{Assembler, DATAGRAM_BYTES_MAX, Dropped, Sender},
    seal::{Opened, Seal, Session},
};
use crate::{
    env::Datagrams,
    ids::ClusterId,
    transport::{Stranger, Throttle},
};

/// An error ends gossip, so a socket counts as broken only after five seconds of them.
const ERRORS_MAX: u32 = 100;
const ERROR_PAUSE: Duration = Duration::from_millis(50);

/// A delta without entries is only its end mark.
const EMPTY_DELTA_BYTES: usize = 1;

/// What the socket and the gossip task tell each other.
#[derive(Default)]
pub(super) struct Notes {
    /// While set, only these incarnations are heard.
    pub(super) admitted: Option<super::gossip::Admitted>,
    /// Peers that have yet to show that they know all that we know.
    pub(super) uninformed: BTreeSet<SocketAddr>,
}

pub(super) struct Socket {
    shared: Arc<Shared>,
    notes: Arc<Mutex<Notes>>,
    datagrams: Box<dyn Datagrams>,
    buffer: Vec<u8>,
    seal: Seal,
    /// What the latest datagram calls for. It is sent before the next one is read.
    replies: VecDeque<(SocketAddr, Vec<u8>)>,
    assembler: Assembler,
    sent: u32,
    errors: u32,
    log: Throttle,
}

impl Socket {
    pub(super) fn new(
        shared: Arc<Shared>,
        notes: Arc<Mutex<Notes>>,
        datagrams: Box<dyn Datagrams>,
    ) -> Result<Self, Error> {
        let keyring = shared.transport.keyring().clone();
        let mut session = Session::default();
        if !keyring.accepted().is_empty() {
            let drawn = shared.transport.env().fill_key(&mut session);
            drawn.map_err(|cause| Error::Stopped(format!("no randomness for keys: {cause}")))?;
        }
        let seal = Seal::new(keyring, session);
        // Longer datagrams are cut short, and then fail their checksum or their tag.
        let buffer = vec![0; DATAGRAM_BYTES_MAX];
        let (replies, assembler, log, sent, errors) = Default::default();
        Ok(Self { shared, notes, datagrams, buffer, seal, replies, assembler, sent, errors, log })
    }

    fn us(&self, cluster: Option<ClusterId>) -> Sender {
        let identity = self.shared.transport.identity();
        Sender::new(&identity.cluster_name, cluster, identity.generation)
    }

    async fn send_to(&self, datagram: &[u8], to: SocketAddr) {
        // Not passed on, because chitchat would log it in every round.
        if let Err(cause) = self.datagrams.send_to(datagram, to).await
            && self.log.allows("send", to.ip())
        {
            tracing::warn!(%to, %cause, "cannot send gossip");
        }
    }

    fn open(&mut self, size: usize, from: SocketAddr) -> Result<Option<ChitchatMessage>, Dropped> {
        let transport = &self.shared.transport;
        let us = self.us(transport.cluster());
        let now = transport.env().now();
        let part = match self.seal.open(from, &mut self.buffer[..size], now)? {
            Opened::Gossip(datagram) => us.open(datagram)?,
            Opened::Reply(to, datagrams) => {
                self.replies.extend(datagrams.into_iter().map(|datagram| (to, datagram)));
                return Ok(None);
            }
        };
        if let Some(cluster) = part.sender.cluster
            && !transport.hears(Stranger { cluster, address: from }, part.sender.generation)
        {
            return Err(Dropped::Unvouched(cluster));
        }
        if let Some(admitted) = &self.notes.lock().admitted
            && !admitted.contains(&part.sender.generation)
        {
            return Err(Dropped::Crowded);
        }
        let Some(message) = self.assembler.add(from, &part) else { return Ok(None) };
        ChitchatMessage::deserialize(&mut &message[..]).map(Some).map_err(|_| Dropped::Garbage)
    }
}

#[async_trait]
impl chitchat::transport::Socket for Socket {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> anyhow::Result<()> {
        // An `Ack` carries what the peer's digest lacked.
        if let ChitchatMessage::Ack { delta } = &message
            && delta.serialized_len() == EMPTY_DELTA_BYTES
        {
            self.notes.lock().uninformed.remove(&to);
        }
        self.sent = self.sent.wrapping_add(1);
        // A node that is joining must not carry its cluster's members to other fresh nodes.
        let transport = &self.shared.transport;
        let us = self.us(transport.cluster().or(transport.trust().vouched()));
        let parts = us.wrap(self.sent, &message.serialize_to_vec()).collect();
        for datagram in self.seal.seal(to, parts, self.shared.transport.env().now()) {
            self.send_to(&datagram, to).await;
        }
        Ok(())
    }

    /// Safe to cancel, as chitchat requires: all progress is kept in `self`.
    async fn recv(&mut self) -> anyhow::Result<(SocketAddr, ChitchatMessage)> {
        loop {
            while let Some((to, datagram)) = self.replies.front() {
                self.send_to(datagram, *to).await;
                self.replies.pop_front();
            }
            let (size, from) = match self.datagrams.recv_from(&mut self.buffer).await {
                Ok(received) => received,
                Err(error) => {
                    // Some systems report here that an earlier datagram found no listener.
                    use ErrorKind::{ConnectionRefused, ConnectionReset};
                    if !matches!(error.kind(), ConnectionRefused | ConnectionReset) {
                        self.errors += 1;
                        anyhow::ensure!(self.errors < ERRORS_MAX, "cannot receive: {error}");
                        tokio::time::sleep(ERROR_PAUSE).await;
                    }
                    continue;
                }
            };
            self.errors = 0;
            match self.open(size, from) {
                Ok(None) => {}
                Ok(Some(message)) => {
                    self.shared.news.notify_one();
                    return Ok((from, message));
                }
                Err(cause) if !self.log.allows(cause.kind(), from.ip()) => {}
                // Networks do this by themselves.
                Err(cause @ Dropped::Repeated) => {
                    tracing::debug!(%from, %cause, "dropped a datagram")
                }
                // Also a step of an ordinary join.
                Err(cause @ Dropped::Unvouched(_)) => {
                    tracing::info!(%from, %cause, "dropped gossip")
                }
                Err(cause @ Dropped::Garbage) => {
                    tracing::warn!(%from, %cause, "dropped a datagram")
                }
                Err(cause) => tracing::error!(%from, %cause, "dropped gossip"),
            }
        }
    }
}

/// Hands chitchat a socket that is bound already.
pub(super) struct Bound(pub(super) Mutex<Option<Socket>>);

#[async_trait]
impl chitchat::transport::Transport for Bound {
    async fn open(&self, _: SocketAddr) -> anyhow::Result<Box<dyn chitchat::transport::Socket>> {
        Ok(Box::new(self.0.lock().take().context("the socket is in use")?))
    }
}
