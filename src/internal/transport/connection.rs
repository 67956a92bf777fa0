//! The task behind a link. It reads, delivers and writes in turns, so that the replies to one
//! read leave in one write, with no wake-up between.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    time::{Instant, Sleep},
};

use super::{
    Link, LinkService,
    link::PING_INTERVAL,
    receive_buffer::{Incoming, ReceiveBuffer},
    socket::{Socket, TURN_BYTES, WriteProgress},
    state::{Receivers, TransportState},
};
use crate::{
    codec,
    env::{Moment, Stream},
};

/// The longest that a blocked scheduler delays what it has held back. A shorter timer would often
/// be the machine's next, which makes each wait for the socket dearer.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
enum CloseCause {
    #[error("closed by this node")]
    Closed,
    #[error("closed by the peer")]
    Hangup,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the peer was silent for too long")]
    Silent,
    #[error("{0:?} is not served yet")]
    Unserved(LinkService),
    #[error("the peer joined another cluster")]
    OtherCluster,
    #[error("{0}")]
    Malformed(#[from] codec::Error),
}

pub(super) struct Connection {
    transport: Arc<TransportState>,
    link: Link,
    received: ReceiveBuffer,
    /// Those that were told of this link, as of the transport's `receivers_version`.
    receivers: Receivers,
    receivers_version: u64,
    timer: Pin<Box<Sleep>>,
    timer_due: Moment,
    /// Runs while schedulers hold messages of this link back.
    flush_timer: Option<Pin<Box<Sleep>>>,
    /// How much of the present silence this process slept through, and cannot blame on the peer.
    paused: Duration,
}

impl Connection {
    /// `greeting` is written before any frame.
    pub(super) fn new(
        transport: Arc<TransportState>,
        link: Link,
        stream: Box<dyn Stream>,
        greeting: Vec<u8>,
    ) -> Self {
        let now = transport.env.now();
        link.attach(Some(Socket::new(stream, greeting, now)));
        Self {
            transport,
            link,
            received: ReceiveBuffer::new(),
            flush_timer: None,
            receivers: Receivers::default(),
            receivers_version: 0,
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
            timer_due: now,
            paused: Duration::ZERO,
        }
    }

    pub(super) async fn run(mut self) {
        let link = self.link.clone();
        let protocol_error = "malformed frame";
        tracing::debug!(?link, "link opened");
        let end = loop {
            match poll_fn(|cx| self.poll_turn(cx)).await {
                // Unlike a plain wake-up, this lets the runtime look at other sockets first.
                Ok(()) => tokio::task::yield_now().await,
                Err(end) => break end,
            }
        };
        let peer = link.peer();
        match end {
            CloseCause::Malformed(cause)
                if self.transport.log.allows(protocol_error, peer.address.ip()) =>
            {
                let cause = cause.to_string();
                tracing::warn!(peer = %peer.name, cause, "closing a link: {protocol_error}");
            }
            CloseCause::Io(cause)
                if cause.kind() == io::ErrorKind::InvalidData
                    && self.transport.log.allows("forged record", peer.address.ip()) =>
            {
                tracing::warn!(peer = %peer.name, %cause, "closing a link");
            }
            _ => tracing::debug!(?link, cause = end.to_string(), "link closed"),
        }
    }

    /// Ready with `Ok` if there is more to do at once.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CloseCause>> {
        self.link.unpark();
        self.update_receivers();
        if !self.link.is_open() {
            return Poll::Ready(Err(CloseCause::Closed));
        }
        let now = self.transport.env.now();
        let more_to_read = self.read(cx, now)?;
        while self.timer.as_mut().poll(cx).is_ready() {
            self.keep_alive()?;
        }
        self.poll_flush_timer(cx);
        let wrote = self.link.write(cx, now)?;
        let can_write = wrote != WriteProgress::Blocked;
        let is_timed = self.flush_timer.is_some();
        let idle = !more_to_read
            && wrote != WriteProgress::Part
            && self.link.park(cx.waker(), can_write, is_timed);
        // Checked after parking, or a receiver served in between would not wake this task.
        if idle && self.receivers_version == self.transport.receivers_version() {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }

    fn update_receivers(&mut self) {
        let version = self.transport.receivers_version();
        if version == self.receivers_version {
            return;
        }
        self.receivers_version = version;
        for (known, served) in self.receivers.iter_mut().zip(self.transport.receivers()) {
            if let (None, Some(served)) = (&known, served) {
                known.insert(served).opened(&self.link);
            }
        }
    }

    /// Returns whether the socket may hold more.
    fn read(&mut self, cx: &mut Context<'_>, now: Moment) -> Result<bool, CloseCause> {
        let mut total = 0;
        while total < TURN_BYTES {
            let mut space = ReadBuf::new(self.received.space());
            if Pin::new(&mut self.link.socket().stream).poll_read(cx, &mut space)?.is_pending() {
                return Ok(false);
            }
            let read = space.filled().len();
            if read == 0 {
                return Err(CloseCause::Hangup);
            }
            total += read;
            self.received.filled(read);
            self.link.set_heard(now);
            self.paused = Duration::ZERO;
            while let Some(incoming) = self.received.next()? {
                self.deliver(incoming)?;
            }
        }
        Ok(true)
    }

    fn deliver(&mut self, incoming: Incoming) -> Result<(), CloseCause> {
        if !self.link.is_open() {
            return Err(CloseCause::Closed);
        }
        match incoming {
            Incoming::Message(service, payload) => match &self.receivers[service as usize] {
                Some(receiver) => Ok(receiver.message(&self.link, payload)?),
                None => Err(CloseCause::Unserved(service)),
            },
            Incoming::Cluster(theirs) => {
                self.link.set_peer_cluster(theirs);
                if self.transport.trusts(theirs) { Ok(()) } else { Err(CloseCause::OtherCluster) }
            }
        }
    }

    /// Makes this task take a turn every [`FLUSH_INTERVAL`], for as long as a flush is deferred.
    fn poll_flush_timer(&mut self, cx: &mut Context<'_>) {
        loop {
            let has_fired = self.flush_timer.as_mut().map(|it| it.as_mut().poll(cx).is_ready());
            if has_fired == Some(false) {
                return;
            }
            let is_wanted = self.link.wants_timer();
            self.flush_timer = is_wanted.then(|| Box::pin(tokio::time::sleep(FLUSH_INTERVAL)));
            if !is_wanted {
                return;
            }
        }
    }

    /// Judges the peer's silence, breaks ours, and sets the timer again.
    fn keep_alive(&mut self) -> Result<(), CloseCause> {
        let now = self.transport.env.now();
        let silent = self.link.silent_for();
        self.paused = silent.min(self.paused + now.since(self.timer_due));
        let time_left = self.transport.silence.saturating_sub(silent - self.paused);
        if time_left.is_zero() {
            return Err(CloseCause::Silent);
        }
        let interval = PING_INTERVAL.min(self.transport.silence / 4);
        let mut until_ping = interval.saturating_sub(now.since(self.link.socket().wrote_at));
        if until_ping.is_zero() {
            until_ping = interval;
            if self.link.socket().ping() {
                self.link.shrink();
            }
        }
        // Timers count in milliseconds; a shorter wait could fire at once, again and again.
        let wait = until_ping.min(time_left).max(Duration::from_millis(1));
        self.timer_due = now + wait;
        self.timer.as_mut().reset(Instant::now() + wait);
        Ok(())
    }
}

/// In `drop`, so that it also happens when a receiver panics or the thread ends.
impl Drop for Connection {
    fn drop(&mut self) {
        self.link.close();
        self.link.attach(None);
        self.transport.forget(&self.link);
        for receiver in self.receivers.iter().flatten() {
            receiver.closed(&self.link);
        }
        self.link.ended().cancel();
    }
}
