//! chitchat's socket, which sends its messages as fragments, encrypted if there is a secret.

use std::{collections::VecDeque, io::ErrorKind, mem::discriminant, net::SocketAddr, sync::Arc};

use anyhow::Context;
use async_trait::async_trait;
use chitchat::{ChitchatMessage, Deserializable, Serializable};
use parking_lot::Mutex;

use super::{
    Error,
    cipher::{GossipCipher, Opened, Session},
    datagram::{Assembler, DATAGRAM_BYTES_MAX, DropReason, Sender},
    shared::MembershipState,
};
use crate::{
    actor::{Backoff, Retries},
    env::Datagrams,
    ids::ClusterId,
    transport::{LogThrottle, Stranger},
};

/// An error ends gossip, so a socket counts as broken only after about five seconds of them.
const ERRORS_MAX: u32 = 70;

/// A delta without entries is only its end mark.
const EMPTY_DELTA_BYTES: usize = 1;

pub(super) struct GossipSocket {
    shared: Arc<MembershipState>,
    datagrams: Box<dyn Datagrams>,
    buffer: Vec<u8>,
    cipher: GossipCipher,
    /// What the latest datagram calls for. It is sent before the next one is read.
    replies: VecDeque<(SocketAddr, Vec<u8>)>,
    assembler: Assembler,
    sent: u32,
    /// Failures to receive, in a row.
    errors: u32,
    retries: Retries,
    log: LogThrottle,
}

impl GossipSocket {
    pub(super) fn new(
        shared: Arc<MembershipState>,
        datagrams: Box<dyn Datagrams>,
    ) -> Result<Self, Error> {
        let keyring = shared.transport.keyring.clone();
        let mut session = Session::default();
        if !keyring.accepted().is_empty() {
            let drawn = shared.transport.env().fill_key(&mut session);
            drawn.map_err(|cause| Error::Stopped(format!("no randomness for keys: {cause}")))?;
        }
        Ok(Self {
            cipher: GossipCipher::new(keyring, session),
            // Longer datagrams are cut short, and then fail their checksum or their tag.
            buffer: vec![0; DATAGRAM_BYTES_MAX],
            replies: VecDeque::new(),
            assembler: Assembler::default(),
            sent: 0,
            errors: 0,
            retries: Backoff::BRIEF.retries(shared.transport.env().random()),
            log: LogThrottle::default(),
            shared,
            datagrams,
        })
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

    fn open(
        &mut self,
        size: usize,
        from: SocketAddr,
    ) -> Result<Option<ChitchatMessage>, DropReason> {
        let transport = &self.shared.transport;
        let us = self.us(transport.cluster());
        let now = transport.env().now();
        let fragment = match self.cipher.open(from, &mut self.buffer[..size], now)? {
            Opened::Gossip(datagram) => us.open(datagram)?,
            Opened::Reply(to, datagrams) => {
                self.replies.extend(datagrams.into_iter().map(|datagram| (to, datagram)));
                return Ok(None);
            }
        };
        if let Some(cluster) = fragment.sender.cluster
            && !transport
                .admits_caller(Stranger { cluster, address: from }, fragment.sender.generation)
        {
            return Err(DropReason::Unvouched(cluster));
        }
        if let Some(filter) = &*self.shared.filter.lock()
            && !filter.contains(&fragment.sender.generation)
        {
            return Err(DropReason::Crowded);
        }
        let Some(message) = self.assembler.add(from, &fragment) else { return Ok(None) };
        ChitchatMessage::deserialize(&mut &message[..]).map(Some).map_err(|_| DropReason::Garbage)
    }
}

#[async_trait]
impl chitchat::transport::Socket for GossipSocket {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> anyhow::Result<()> {
        // An `Ack` carries what the peer's digest lacked.
        if let ChitchatMessage::Ack { delta } = &message
            && delta.serialized_len() == EMPTY_DELTA_BYTES
        {
            self.shared.uninformed.lock().remove(&to);
        }
        self.sent = self.sent.wrapping_add(1);
        // A node that is joining must not carry its cluster's members to other fresh nodes.
        let transport = &self.shared.transport;
        let us = self.us(transport.cluster().or(transport.trust().vouched()));
        let fragments = us.wrap(self.sent, &message.serialize_to_vec()).collect();
        for datagram in self.cipher.seal(to, fragments, self.shared.transport.env().now()) {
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
                        self.retries.wait().await;
                    }
                    continue;
                }
            };
            self.errors = 0;
            self.retries.reset();
            match self.open(size, from) {
                Ok(None) => {}
                Ok(Some(message)) => {
                    self.shared.view_is_stale.notify_one();
                    return Ok((from, message));
                }
                Err(cause) if !self.log.allows(discriminant(&cause), from.ip()) => {}
                // Networks do this by themselves.
                Err(cause @ DropReason::Repeated) => {
                    tracing::debug!(%from, %cause, "dropped a datagram")
                }
                // Also a step of an ordinary join.
                Err(cause @ DropReason::Unvouched(_)) => {
                    tracing::info!(%from, %cause, "dropped gossip")
                }
                Err(cause @ DropReason::Garbage) => {
                    tracing::warn!(%from, %cause, "dropped a datagram")
                }
                Err(cause) => tracing::error!(%from, %cause, "dropped gossip"),
            }
        }
    }
}

/// Hands chitchat a socket that is bound already.
pub(super) struct BoundSocket(pub(super) Mutex<Option<GossipSocket>>);

#[async_trait]
impl chitchat::transport::Transport for BoundSocket {
    async fn open(&self, _: SocketAddr) -> anyhow::Result<Box<dyn chitchat::transport::Socket>> {
        Ok(Box::new(self.0.lock().take().context("the socket is in use")?))
    }
}
