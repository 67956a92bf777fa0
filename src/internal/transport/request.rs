//! Requests between nodes and their replies, for the library's own protocols.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, RwLock};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Identity, Lane, Link, LinkService, MESSAGE_BYTES_MAX, Receiver, SendError};
use crate::{codec, collections::VecMap, ids::NodeName};

/// Requests of one name that may run at once: many for each shard, and still a bound on memory.
pub(super) const RUNNING_MAX: usize = 1024;

/// Past that, a peer that has fewer than this is still served: another's flood must not stop it.
const RESERVED_FOR_PEER: usize = 64;

const REQUEST: u8 = 0;
const REPLY: u8 = 1;
const UNHANDLED: u8 = 2;
const BUSY: u8 = 3;
const FAILED: u8 = 4;

/// A message that has one reply. Both travel as bincode.
pub(crate) trait PeerRequest: Serialize + DeserializeOwned + Send + 'static {
    /// Names the handler on the wire, in at most 255 bytes.
    const NAME: &'static str;
    const LANE: Lane;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

/// Why a call has no reply.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum RequestError {
    /// No handler ran.
    #[error("not delivered: {0}")]
    NotDelivered(String),
    /// The handler may have run.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(String),
}

pub(super) fn read_reply(
    peer: &NodeName,
    name: &str,
    reply: RawReply,
) -> Result<Bytes, RequestError> {
    match reply {
        (REPLY, body) => Ok(body),
        (UNHANDLED, _) => Err(RequestError::NotDelivered(format!("{peer} does not handle {name}"))),
        (BUSY, _) => Err(RequestError::NotDelivered(format!("{peer} is busy with {name}"))),
        (_, cause) => {
            let cause = String::from_utf8_lossy(&cause);
            Err(RequestError::OutcomeUnknown(format!("{peer} failed: {cause:?}")))
        }
    }
}

/// A flow for each call, far from the small numbers that other services may pick.
fn flow(id: u64) -> u64 {
    !id
}

fn encode(kind: u8, id: u64, name: &[u8], body: &[u8]) -> Bytes {
    [&[kind][..], &id.to_le_bytes(), name, body].concat().into()
}

/// The receiver of [`LinkService::Requests`].
#[derive(Default)]
pub(super) struct Requests {
    handlers: RwLock<VecMap<&'static [u8], Handler>>,
    /// By link and call.
    waiting: Mutex<BTreeMap<(u64, u64), oneshot::Sender<RawReply>>>,
}

/// A reply's kind and body.
type RawReply = (u8, Bytes);

type Running = BoxFuture<'static, Bytes>;

type Start = dyn Fn(&Identity, &[u8]) -> Result<Running, codec::Error> + Send + Sync;

struct Handler {
    /// Only decodes; the handler itself runs when the future is polled.
    start: Box<Start>,
    running: RunningCounts,
}

/// Of the peers that have any.
type RunningCounts = Arc<Mutex<VecMap<NodeName, usize>>>;

/// Counts one running request.
struct Place {
    counts: RunningCounts,
    peer: NodeName,
}

impl Place {
    fn take(counts: &RunningCounts, peer: &NodeName) -> Option<Self> {
        let mut running = counts.lock();
        let is_full = running.values().sum::<usize>() >= RUNNING_MAX;
        let own = running.entry(peer.clone()).or_default();
        if is_full && *own >= RESERVED_FOR_PEER {
            return None;
        }
        *own += 1;
        Some(Self { counts: counts.clone(), peer: peer.clone() })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.counts.lock().retain(|peer, count| {
            *count -= usize::from(*peer == self.peer);
            *count > 0
        });
    }
}

/// A call that was sent. Dropping it forgets the call.
pub(super) struct SentRequest<'a> {
    requests: &'a Requests,
    key: (u64, u64),
    pub(super) reply: oneshot::Receiver<RawReply>,
}

impl Drop for SentRequest<'_> {
    fn drop(&mut self) {
        self.requests.waiting.lock().remove(&self.key);
    }
}

impl Requests {
    /// `closed` is checked under the lock, so that [`Self::close`] leaves no handler behind.
    pub(super) fn add_handler(
        &self,
        name: &'static str,
        start: Box<Start>,
        closed: &CancellationToken,
    ) {
        let handler = Handler { start, running: Arc::default() };
        let mut handlers = self.handlers.write();
        if !closed.is_cancelled() {
            let _replaced = handlers.insert(name.as_bytes(), handler);
            drop(handlers);
        }
    }

    /// Waits for room on `link`, and queues the request there.
    pub(super) async fn send(
        &self,
        link: &Link,
        id: u64,
        name: &str,
        body: Bytes,
    ) -> Result<SentRequest<'_>, String> {
        let message = encode(REQUEST, id, &[&[name.len() as u8], name.as_bytes()].concat(), &body);
        drop(body);
        // Entered before the send, so that either the send fails or the link's close finds it.
        let (sender, reply) = oneshot::channel();
        let key = (link.id(), id);
        self.waiting.lock().insert(key, sender);
        let sent = SentRequest { requests: self, key, reply };
        loop {
            match link.try_send(LinkService::Requests, flow(id), message.clone()) {
                Ok(()) => return Ok(sent),
                Err(SendError::Full) => link.room().await,
                Err(cause) => return Err(cause.to_string()),
            }
        }
    }

    pub(super) fn close(&self) {
        let _handlers = std::mem::take(&mut *self.handlers.write());
        self.waiting.lock().clear();
    }

    fn start(&self, link: &Link, id: u64, message: &[u8]) -> Result<(), codec::Error> {
        let (name, body) = message
            .split_first()
            .and_then(|(&length, rest)| rest.split_at_checked(length.into()))
            .ok_or_else(|| codec::Error::new("a request's name is cut short"))?;
        let answer = move |link: &Link, kind, body: &[u8]| {
            let mut reply = encode(kind, id, &[], body);
            if reply.len() > MESSAGE_BYTES_MAX {
                reply = encode(FAILED, id, &[], b"the reply is too large");
            }
            link.answer(LinkService::Requests, flow(id), reply);
        };
        let handlers = self.handlers.read();
        let Some(handler) = handlers.get(name) else {
            answer(link, UNHANDLED, &[]);
            return Ok(());
        };
        let Some(place) = Place::take(&handler.running, &link.peer().name) else {
            answer(link, BUSY, &[]);
            return Ok(());
        };
        let running = (handler.start)(link.peer(), body)?;
        let link = link.clone();
        tokio::task::spawn_local(async move {
            match AssertUnwindSafe(running).catch_unwind().await {
                Ok(reply) => answer(&link, REPLY, &reply),
                Err(_) => answer(&link, FAILED, b"the handler panicked"),
            }
            drop(place);
        });
        Ok(())
    }
}

impl Receiver for Requests {
    fn message(&self, link: &Link, mut payload: Bytes) -> Result<(), codec::Error> {
        let kind = payload.try_get_u8().map_err(codec::Error::new)?;
        let id = payload.try_get_u64_le().map_err(codec::Error::new)?;
        match kind {
            REQUEST => self.start(link, id, &payload),
            REPLY..=FAILED => {
                if let Some(caller) = self.waiting.lock().remove(&(link.id(), id)) {
                    // The caller may have just given up.
                    let _ = caller.send((kind, payload));
                }
                Ok(())
            }
            _ => Err(codec::Error::new(format!("a request of unknown kind {kind}"))),
        }
    }

    fn closed(&self, link: &Link) {
        self.waiting.lock().retain(|&(on, _), _| on != link.id());
    }
}
