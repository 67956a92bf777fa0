//! Request and reply between nodes, for the library's own protocols.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, RwLock};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Semaphore, oneshot},
    time::Instant,
};

use super::{
    Identity, Lane, Link, MESSAGE_BYTES_MAX, Receiver, SendError, Service, Transport, hub::Hub,
};
use crate::{
    codec::{self, frame},
    ids::NodeName,
};

/// Requests of one name that may run at once: many for each shard, and still a bound on memory.
pub(super) const RUNNING_MAX: usize = 1024;

const REQUEST: u8 = 0;
const REPLY: u8 = 1;
const UNHANDLED: u8 = 2;
const BUSY: u8 = 3;
const FAILED: u8 = 4;

/// A message that has one reply. Both travel as bincode.
pub(crate) trait Request: Serialize + DeserializeOwned + Send + 'static {
    /// Names the handler on the wire, in at most 255 bytes.
    const NAME: &'static str;
    const LANE: Lane;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

/// Why a call has no reply.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CallError {
    /// No handler ran.
    #[error("not delivered: {0}")]
    NotDelivered(String),
    /// The handler may have run.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(String),
}

impl Transport {
    /// Waits for a link, for room on it and for the reply, all within `timeout`. Fails at once if
    /// a dial is refused or the link closes. Calls are not ordered among each other.
    pub(crate) fn call<R: Request>(
        &self,
        peer: &NodeName,
        request: &R,
        timeout: Duration,
    ) -> impl Future<Output = Result<R::Reply, CallError>> + Send + use<R> {
        const { assert!(R::NAME.len() <= u8::MAX as usize) };
        let hub = self.hub.clone();
        let peer = peer.clone();
        let id = hub.next_number();
        let name = [&[R::NAME.len() as u8], R::NAME.as_bytes()].concat();
        let message = envelope(REQUEST, id, &name, &frame::encode(request));
        async move {
            let began = Instant::now();
            let sending = hub.closed.run_until_cancelled(send(&hub, &peer, R::LANE, id, message));
            let mut waiting = tokio::time::timeout(timeout, sending)
                .await
                .unwrap_or_else(|_| Some(Err(format!("{peer} was not reached in {timeout:?}"))))
                .unwrap_or_else(|| Err(STOPPING.into()))
                .map_err(CallError::NotDelivered)?;
            let left = timeout.saturating_sub(began.elapsed());
            let unknown = |cause| Err(CallError::OutcomeUnknown(cause));
            let undelivered = |cause| Err(CallError::NotDelivered(cause));
            match tokio::time::timeout(left, &mut waiting.reply).await {
                Err(_) => unknown(format!("{peer} did not reply in {timeout:?}")),
                Ok(Err(_)) => unknown(format!("the link to {peer} closed")),
                Ok(Ok((REPLY, body))) => frame::decode(&body)
                    .or_else(|cause| unknown(format!("a malformed reply from {peer}: {cause}"))),
                Ok(Ok((UNHANDLED, _))) => {
                    undelivered(format!("{peer} does not handle {}", R::NAME))
                }
                Ok(Ok((BUSY, _))) => undelivered(format!("{peer} is busy with {}", R::NAME)),
                Ok(Ok((_, cause))) => {
                    unknown(format!("{peer} failed: {:?}", String::from_utf8_lossy(&cause)))
                }
            }
        }
    }

    /// Answers requests of type `R`, each in a task on the transport's thread. A handler runs to
    /// its end even if its caller has gone.
    pub(crate) fn handle<R, Fut>(
        &self,
        handler: impl Fn(Identity, R) -> Fut + Send + Sync + 'static,
    ) where
        R: Request,
        Fut: Future<Output = R::Reply> + Send + 'static,
    {
        #[cfg(test)]
        codec::fixtures::offer(|samples| {
            let name = format!("{:?}/{}", R::LANE, R::NAME);
            samples.bincode::<R>(&name).bincode::<R::Reply>(&format!("{name}/reply"))
        });
        let handler = Arc::new(handler);
        let start = move |peer: &Identity, body: &[u8]| {
            let handler = handler.clone();
            let peer = peer.clone();
            let request = frame::decode(body)?;
            Ok(async move { frame::encode(&handler(peer, request).await) }.boxed())
        };
        let handler =
            Handler { start: Box::new(start), running: Semaphore::new(RUNNING_MAX).into() };
        let mut handlers = self.hub.requests.handlers.write();
        if !self.hub.closed.is_cancelled() {
            let _replaced = handlers.insert(R::NAME.as_bytes(), handler);
            drop(handlers);
        }
    }
}

const STOPPING: &str = "this node is stopping";

async fn send<'a>(
    hub: &'a Hub,
    peer: &NodeName,
    lane: Lane,
    id: u64,
    message: Bytes,
) -> Result<Waiting<'a>, String> {
    let route = hub.with_route(peer, lane, Arc::clone).ok_or("no such node is known")?;
    let link = route.linked().await?;
    // Entered before the send, so that either the send fails or the link's close finds it.
    let (sender, reply) = oneshot::channel();
    hub.requests.waiting.lock().insert((link.id(), id), sender);
    let waiting = Waiting { requests: &hub.requests, key: (link.id(), id), reply };
    loop {
        match link.try_send(Service::Requests, flow(id), message.clone()) {
            Ok(()) => return Ok(waiting),
            Err(SendError::Full) => link.room().await,
            Err(cause) => return Err(cause.to_string()),
        }
    }
}

/// A flow for each call, far from the small numbers that other services may pick.
fn flow(id: u64) -> u64 {
    !id
}

fn envelope(kind: u8, id: u64, name: &[u8], body: &[u8]) -> Bytes {
    [&[kind][..], &id.to_le_bytes(), name, body].concat().into()
}

/// The receiver of [`Service::Requests`].
#[derive(Default)]
pub(super) struct Requests {
    handlers: RwLock<BTreeMap<&'static [u8], Handler>>,
    /// By link and call.
    waiting: Mutex<BTreeMap<(u64, u64), oneshot::Sender<Outcome>>>,
}

/// A reply's kind and body.
type Outcome = (u8, Bytes);

type Running = BoxFuture<'static, Bytes>;

type Start = dyn Fn(&Identity, &[u8]) -> Result<Running, codec::Error> + Send + Sync;

struct Handler {
    /// Only decodes; the handler itself runs when the future is polled.
    start: Box<Start>,
    running: Arc<Semaphore>,
}

/// A call that was sent. Dropping it forgets the call.
struct Waiting<'a> {
    requests: &'a Requests,
    key: (u64, u64),
    reply: oneshot::Receiver<Outcome>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.requests.waiting.lock().remove(&self.key);
    }
}

impl Requests {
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
            let mut reply = envelope(kind, id, &[], body);
            if reply.len() > MESSAGE_BYTES_MAX {
                reply = envelope(FAILED, id, &[], b"the reply is too large");
            }
            link.answer(Service::Requests, flow(id), reply);
        };
        let handlers = self.handlers.read();
        let Some(handler) = handlers.get(name) else {
            answer(link, UNHANDLED, &[]);
            return Ok(());
        };
        let Ok(permit) = handler.running.clone().try_acquire_owned() else {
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
            drop(permit);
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
