//! chitchat's socket, over [`Datagrams`] and our envelope.

use std::{collections::BTreeSet, io::ErrorKind, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use async_trait::async_trait;
use chitchat::{ChitchatMessage, Deserializable, Serializable};
use parking_lot::Mutex;

use super::{
    Shared,
    datagram::{Assembler, DATAGRAM_BYTES_MAX, Dropped, Sender},
};
use crate::{env::Datagrams, ids::Generation, transport::Throttle};

/// An error ends gossip, so a socket counts as broken only after five seconds of them.
const ERRORS_MAX: u32 = 100;
const ERROR_PAUSE: Duration = Duration::from_millis(50);

/// A delta without entries is only its end mark.
const EMPTY_DELTA_BYTES: usize = 1;

/// What the socket and the gossip task tell each other.
#[derive(Default)]
pub(super) struct Notes {
    /// While set, only these incarnations are heard.
    pub(super) admitted: Option<BTreeSet<Generation>>,
    /// Peers that have yet to show that they know all that we know.
    pub(super) uninformed: BTreeSet<SocketAddr>,
}

pub(super) struct Socket {
    shared: Arc<Shared>,
    notes: Arc<Mutex<Notes>>,
    datagrams: Box<dyn Datagrams>,
    buffer: Vec<u8>,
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
    ) -> Self {
        // Longer datagrams are cut short, and then fail their checksum.
        let buffer = vec![0; DATAGRAM_BYTES_MAX];
        let (assembler, log) = Default::default();
        Self { shared, notes, datagrams, buffer, assembler, sent: 0, errors: 0, log }
    }

    fn us(&self) -> Sender {
        let identity = self.shared.transport.identity();
        Sender::new(&identity.cluster_name, self.shared.transport.cluster(), identity.generation)
    }

    fn open(&mut self, size: usize, from: SocketAddr) -> Result<Option<ChitchatMessage>, Dropped> {
        let part = self.us().open(&self.buffer[..size])?;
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
        for datagram in self.us().wrap(self.sent, &message.serialize_to_vec()) {
            // Not passed on, because chitchat would log it in every round.
            if let Err(cause) = self.datagrams.send_to(&datagram, to).await
                && self.log.allows("send", to.ip())
            {
                tracing::warn!(%to, %cause, "cannot send gossip");
            }
        }
        Ok(())
    }

    /// Safe to cancel, as chitchat requires: all progress is kept in `self`.
    async fn recv(&mut self) -> anyhow::Result<(SocketAddr, ChitchatMessage)> {
        loop {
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
