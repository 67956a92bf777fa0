//! The handle of one connection: everything about it that other threads may touch.

use std::{
    fmt,
    future::poll_fn,
    io, mem,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Identity, Lane, LinkService, MESSAGE_BYTES_MAX, PeerInfo,
    frame::Frame,
    send_queue::{QUEUED_BYTES_HARD, SendQueue},
    socket::{Socket, WriteProgress},
};
use crate::{
    codec,
    env::{DeferredFlush, Flushable, Moment, SharedEnv},
    ids::ClusterId,
};

/// An idle link writes this often, so that its peer can tell idle from gone.
pub(super) const PING_INTERVAL: Duration = Duration::from_millis(250);

/// Takes the messages of one [`LinkService`]. It is called on the transport's thread with no lock of
/// the transport held, never from inside a send, and must not block.
pub(crate) trait Receiver: Send + Sync + 'static {
    /// Keeping `payload` pins at most 2 KiB beside it. An error closes this link only.
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error>;

    /// Called for every link, in both directions, before its first message; also for links that
    /// were open before this receiver was served.
    fn opened(&self, _link: &Link) {}

    /// Called once, after the link's last message and before the link that replaces it is opened.
    /// It may be called while the thread ends, so it must not spawn.
    fn closed(&self, _link: &Link) {}
}

/// Why a message was not queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SendError {
    #[error("the link's queue is full")]
    Full,
    #[error("the link is closed")]
    Closed,
    #[error("the message is over the limit of {MESSAGE_BYTES_MAX} bytes")]
    TooLarge,
}

/// One connection to a peer. Once closed it stays closed; its successor is another `Link`.
#[derive(Clone)]
pub(crate) struct Link(Arc<LinkState>);

struct LinkState {
    env: SharedEnv,
    id: u64,
    peer: Identity,
    peer_cluster: Mutex<Option<ClusterId>>,
    lane: Lane,
    outgoing: bool,
    /// Cleared only under the lock of `queue`.
    open: AtomicBool,
    /// The [`Moment`] of the last byte read.
    heard: AtomicU64,
    queue: Mutex<SendState>,
    /// Present while the connection's task runs. It is locked before `queue`, never after.
    socket: Mutex<Option<Socket>>,
    room: Notify,
    /// Cancelled once receivers have been told of the close.
    ended: CancellationToken,
}

#[derive(Default)]
struct SendState {
    messages: SendQueue,
    /// Present only while the connection's task sleeps, so that a burst wakes it once.
    task: Option<Waker>,
    /// A message was refused, and nothing has been written since.
    refused: bool,
    /// The latest scheduler that has promised to write what it has queued here.
    deferred_by: Option<DeferredFlush>,
    /// What is queued is to be written now, without waiting for a scheduler.
    is_due: bool,
    flush_timer: FlushTimer,
}

impl SendState {
    fn has_write(&self) -> bool {
        self.messages.queued_bytes() > 0 && (self.is_due || self.deferred_by.is_none())
    }
}

/// The state of the timer that writes what a blocked scheduler has held back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum FlushTimer {
    #[default]
    Off,
    /// A scheduler has sent since the timer was last set.
    Wanted,
    /// It is running, and is not set again unless a scheduler sends meanwhile.
    LastRound,
}

impl Link {
    pub(super) fn new(env: SharedEnv, id: u64, peer: PeerInfo, lane: Lane, outgoing: bool) -> Self {
        Self(Arc::new(LinkState {
            heard: AtomicU64::new(env.now().0),
            env,
            id,
            peer: peer.identity,
            peer_cluster: Mutex::new(peer.cluster),
            lane,
            outgoing,
            open: AtomicBool::new(true),
            queue: Mutex::default(),
            socket: Mutex::default(),
            room: Notify::new(),
            ended: CancellationToken::new(),
        }))
    }

    /// Unique on this node; later links have higher ids.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn peer(&self) -> &Identity {
        &self.0.peer
    }

    pub(crate) fn lane(&self) -> Lane {
        self.0.lane
    }

    /// Whether this node dialed.
    pub(crate) fn is_outgoing(&self) -> bool {
        self.0.outgoing
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.open.load(Ordering::Acquire)
    }

    /// The time since the peer's last byte. A healthy peer pings about every 250 ms.
    pub(crate) fn silent_for(&self) -> Duration {
        self.0.env.now().since(Moment(self.0.heard.load(Ordering::Relaxed)))
    }

    /// Whether three pings in a row are missing. What is sent now is likely to be lost.
    pub(crate) fn is_suspect(&self) -> bool {
        self.silent_for() > PING_INTERVAL * 3
    }

    /// Drops what is queued, and delivers nothing more.
    pub(crate) fn close(&self) {
        let mut queue = self.0.queue.lock();
        self.0.open.store(false, Ordering::Release);
        let _unsent = mem::take(&mut queue.messages);
        wake(queue);
        self.0.room.notify_waiters();
    }

    /// Queues a message behind the earlier ones of its `flow`.
    pub(crate) fn try_send(
        &self,
        service: LinkService,
        flow: u64,
        payload: Bytes,
    ) -> Result<(), SendError> {
        if payload.len() > MESSAGE_BYTES_MAX {
            return Err(SendError::TooLarge);
        }
        let mut queue = self.0.queue.lock();
        if !self.is_open() {
            return Err(SendError::Closed);
        }
        if !queue.messages.has_room(flow, payload.len()) {
            queue.refused = true;
            return Err(SendError::Full);
        }
        queue.messages.push(service, flow, &payload);
        self.schedule_write(queue);
        Ok(())
    }

    /// Waits until [`Self::try_send`] is worth another try, or the link is closed.
    pub(crate) async fn room(&self) {
        let written = self.0.room.notified();
        let must_wait = {
            let mut queue = self.0.queue.lock();
            queue.refused |= !queue.messages.has_room_for_small();
            queue.refused && self.is_open()
        };
        if must_wait {
            written.await;
        }
    }

    /// Queues a reply, even on a full link. If it cannot, because the reply is too large or the
    /// peer reads too little, it closes the link, so that the peer does not wait in vain.
    pub(crate) fn answer(&self, service: LinkService, flow: u64, payload: Bytes) {
        let mut queue = self.0.queue.lock();
        if !self.is_open() {
            return;
        }
        let bytes = payload.len();
        let queued = queue.messages.queued_bytes();
        if bytes <= MESSAGE_BYTES_MAX && queued + bytes <= QUEUED_BYTES_HARD {
            queue.messages.push(service, flow, &payload);
            return self.schedule_write(queue);
        }
        drop(queue);
        tracing::warn!(peer = %self.peer().name, bytes, queued, "closing a link: a reply does not fit");
        self.close();
    }

    /// Queues a reply of at most [`super::JOINED_BYTES_MAX`] as part of a message. `write` is told
    /// whether it begins that message; if not, it goes on with one of the same `flow` and `mark`.
    /// Returns false, and does nothing, if the reply must go by [`Self::answer`] instead.
    #[inline]
    pub(crate) fn answer_jointly(
        &self,
        service: LinkService,
        flow: u64,
        mark: u32,
        write: impl FnOnce(&mut Vec<u8>, bool),
    ) -> bool {
        let mut queue = self.0.queue.lock();
        let is_queued = self.is_open() && queue.messages.join(service, flow, mark, write);
        if is_queued {
            self.schedule_write(queue);
        }
        is_queued
    }

    /// Sees to it that what is queued gets written: by this thread if it is a scheduler, and
    /// otherwise by the connection's task.
    #[inline]
    fn schedule_write(&self, mut queue: MutexGuard<'_, SendState>) {
        let Some(deferred) = DeferredFlush::current() else { return wake(queue) };
        if mem::replace(&mut queue.flush_timer, FlushTimer::Wanted) == FlushTimer::Off {
            wake(queue);
        } else if queue.deferred_by.replace(deferred) != Some(deferred) {
            deferred.hold(self.0.clone(), 0);
        }
    }

    /// Tells the peer our cluster, or closes the link if it is in another.
    pub(super) fn announce(&self, ours: ClusterId) {
        if self.0.peer_cluster.lock().is_some_and(|theirs| theirs != ours) {
            return self.close();
        }
        let mut queue = self.0.queue.lock();
        queue.messages.push_frame(Frame::Cluster(ours));
        wake(queue);
    }

    pub(super) fn set_peer_cluster(&self, theirs: ClusterId) {
        *self.0.peer_cluster.lock() = Some(theirs);
    }

    pub(super) fn set_heard(&self, at: Moment) {
        self.0.heard.store(at.0, Ordering::Relaxed);
    }

    pub(super) fn attach(&self, socket: Option<Socket>) {
        *self.0.socket.lock() = socket;
    }

    /// For the connection's task.
    pub(super) fn socket(&self) -> MappedMutexGuard<'_, Socket> {
        MutexGuard::map(self.0.socket.lock(), |it| it.as_mut().expect("the task has attached it"))
    }

    /// For the connection's task.
    pub(super) fn write(&self, cx: &mut Context<'_>, now: Moment) -> io::Result<WriteProgress> {
        self.socket().write(cx, now, |batch| self.take(batch))
    }

    /// Called when the flush timer is not running. Releases all that schedulers have held back,
    /// and says whether to set the timer.
    pub(super) fn wants_timer(&self) -> bool {
        let SendState { flush_timer, is_due, .. } = &mut *self.0.queue.lock();
        *is_due = true;
        let is_wanted = *flush_timer == FlushTimer::Wanted;
        *flush_timer = if is_wanted { FlushTimer::LastRound } else { FlushTimer::Off };
        is_wanted
    }

    /// Fills the empty `batch` with the next write, if there is any.
    fn take(&self, batch: &mut Vec<u8>) {
        let mut queue = self.0.queue.lock();
        if queue.has_write() {
            queue.messages.take(batch);
        }
        queue.is_due &= queue.messages.queued_bytes() > 0;
        if mem::take(&mut queue.refused) {
            drop(queue);
            self.0.room.notify_waiters();
        }
    }

    /// Has `task` woken by the next send or close. False if it should rather go on at once.
    pub(super) fn park(&self, task: &Waker, can_write: bool, has_timer: bool) -> bool {
        let mut queue = self.0.queue.lock();
        let idle = self.is_open()
            && !(can_write && queue.has_write())
            && (has_timer || queue.flush_timer == FlushTimer::Off);
        if idle {
            queue.task = Some(task.clone());
        }
        idle
    }

    pub(super) fn unpark(&self) {
        self.0.queue.lock().task = None;
    }

    pub(super) fn wake(&self) {
        wake(self.0.queue.lock());
    }

    pub(super) fn shrink(&self) {
        self.0.queue.lock().messages.shrink();
    }

    pub(super) fn ended(&self) -> &CancellationToken {
        &self.0.ended
    }
}

impl Flushable for LinkState {
    /// Writes in the place of the sleeping task, and wakes that for whatever is left.
    fn flush_deferred(self: Arc<Self>, _: u64) {
        let link = Link(self);
        let task = {
            let mut queue = link.0.queue.lock();
            queue.deferred_by = None;
            queue.is_due = true;
            queue.task.clone().filter(|_| queue.messages.queued_bytes() > 0)
        };
        // A task that is awake writes before it sleeps.
        let Some(task) = task else { return };
        let write = |cx: &mut Context<'_>| {
            let mut socket = link.0.socket.try_lock()?;
            Some(socket.as_mut()?.write(cx, link.0.env.now(), |batch| link.take(batch)))
        };
        // The scheduler's budget with tokio may be spent.
        let write = pin!(tokio::task::unconstrained(poll_fn(|cx| Poll::Ready(write(cx)))));
        match write.poll(&mut Context::from_waker(&task)) {
            Poll::Ready(Some(Ok(WriteProgress::All))) => {
                let queue = link.0.queue.lock();
                if queue.messages.queued_bytes() > 0 {
                    wake(queue);
                }
            }
            // Also if it is awake, since it may have seen the socket before this write. After an
            // error it reads what has arrived, and then meets that error itself.
            _ => task.wake(),
        }
    }
}

/// Wakes outside the lock, because a wake-up of another thread is a system call.
#[inline]
fn wake(mut queue: MutexGuard<'_, SendState>) {
    queue.is_due = true;
    let task = queue.task.take();
    drop(queue);
    if let Some(task) = task {
        task.wake();
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.is_outgoing() { "to" } else { "from" };
        write!(f, "{:?} link {} {direction} {}", self.lane(), self.id(), self.peer().name)
    }
}
