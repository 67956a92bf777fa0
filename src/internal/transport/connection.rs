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
    io::ReadBuf,
    time::{Instant, Sleep},
};

use super::{
    Link, Service,
    hub::{Hub, Receivers},
    inbox::{Arrival, Inbox},
    socket::{Socket, TURN_BYTES, Wrote},
};
use crate::{
    codec,
    env::{Moment, Stream},
};

/// An idle link writes this often, so that its peer can tell idle from gone.
pub(super) const PING_INTERVAL: Duration = Duration::from_millis(250);

/// The longest that a blocked scheduler delays what it has held back. A shorter timer would often
/// be the machine's next, which makes each wait for the socket dearer.
const UNCORK_INTERVAL: Duration = Duration::from_millis(10);

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
enum End {
    #[error("closed by this node")]
    Closed,
    #[error("closed by the peer")]
    Hangup,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the peer was silent for too long")]
    Silent,
    #[error("{0:?} is not served yet")]
    Unserved(Service),
    #[error("the peer joined another cluster")]
    OtherCluster,
    #[error("{0}")]
    Malformed(#[from] codec::Error),
}

pub(super) struct Connection {
    hub: Arc<Hub>,
    link: Link,
    inbox: Inbox,
    /// Those that were told of this link, as of the hub's `receivers_version`.
    receivers: Receivers,
    receivers_version: u64,
    timer: Pin<Box<Sleep>>,
    timer_due: Moment,
    /// Runs while schedulers hold messages of this link back.
    uncork_timer: Option<Pin<Box<Sleep>>>,
    /// How much of the present silence this process slept through, and cannot blame on the peer.
    paused: Duration,
}

impl Connection {
    /// `greeting` is written before any frame.
    pub(super) fn new(
        hub: Arc<Hub>,
        link: Link,
        stream: Box<dyn Stream>,
        greeting: Vec<u8>,
    ) -> Self {
        let now = hub.env.now();
        link.attach(Some(Socket::new(stream, greeting, now)));
        Self {
            hub,
            link,
            inbox: Inbox::new(),
            uncork_timer: None,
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
            End::Malformed(cause) if self.hub.log.allows(protocol_error, peer.address.ip()) => {
                let cause = cause.to_string();
                tracing::warn!(peer = %peer.name, cause, "closing a link: {protocol_error}");
            }
            End::Io(cause)
                if cause.kind() == io::ErrorKind::InvalidData
                    && self.hub.log.allows("forged record", peer.address.ip()) =>
            {
                tracing::warn!(peer = %peer.name, %cause, "closing a link");
            }
            _ => tracing::debug!(?link, cause = end.to_string(), "link closed"),
        }
    }

    /// Ready with `Ok` if there is more to do at once.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        self.link.unpark();
        self.meet_receivers();
        if !self.link.is_open() {
            return Poll::Ready(Err(End::Closed));
        }
        let now = self.hub.env.now();
        let more_to_read = self.read(cx, now)?;
        while self.timer.as_mut().poll(cx).is_ready() {
            self.keep_alive()?;
        }
        self.time_corks(cx);
        let wrote = self.link.write(cx, now)?;
        let can_write = wrote != Wrote::Blocked;
        let is_timed = self.uncork_timer.is_some();
        let idle = !more_to_read
            && wrote != Wrote::Part
            && self.link.park(cx.waker(), can_write, is_timed);
        // Checked after parking, or a receiver served in between would not wake this task.
        if idle && self.receivers_version == self.hub.receivers_version() {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }

    fn meet_receivers(&mut self) {
        let version = self.hub.receivers_version();
        if version == self.receivers_version {
            return;
        }
        self.receivers_version = version;
        for (known, served) in self.receivers.iter_mut().zip(self.hub.receivers()) {
            if let (None, Some(served)) = (&known, served) {
                known.insert(served).opened(&self.link);
            }
        }
    }

    /// Returns whether the socket may hold more.
    fn read(&mut self, cx: &mut Context<'_>, now: Moment) -> Result<bool, End> {
        let mut total = 0;
        while total < TURN_BYTES {
            let mut space = ReadBuf::new(self.inbox.space());
            if self.link.socket().poll_read(cx, &mut space)?.is_pending() {
                return Ok(false);
            }
            let read = space.filled().len();
            if read == 0 {
                return Err(End::Hangup);
            }
            total += read;
            self.inbox.filled(read);
            self.link.set_heard(now);
            self.paused = Duration::ZERO;
            while let Some(arrival) = self.inbox.next()? {
                self.deliver(arrival)?;
            }
        }
        Ok(true)
    }

    fn deliver(&mut self, arrival: Arrival) -> Result<(), End> {
        if !self.link.is_open() {
            return Err(End::Closed);
        }
        match arrival {
            Arrival::Message(service, payload) => match &self.receivers[service as usize] {
                Some(receiver) => Ok(receiver.message(&self.link, payload)?),
                None => Err(End::Unserved(service)),
            },
            Arrival::Cluster(theirs) => {
                self.link.set_peer_cluster(theirs);
                if self.hub.trusts(theirs) { Ok(()) } else { Err(End::OtherCluster) }
            }
        }
    }

    /// Makes this task take a turn every [`UNCORK_INTERVAL`], for as long as the link is corked.
    fn time_corks(&mut self, cx: &mut Context<'_>) {
        loop {
            let has_rung = self.uncork_timer.as_mut().map(|it| it.as_mut().poll(cx).is_ready());
            if has_rung == Some(false) {
                return;
            }
            let is_wanted = self.link.wants_timer();
            self.uncork_timer = is_wanted.then(|| Box::pin(tokio::time::sleep(UNCORK_INTERVAL)));
            if !is_wanted {
                return;
            }
        }
    }

    /// Judges the peer's silence, breaks ours, and sets the timer again.
    fn keep_alive(&mut self) -> Result<(), End> {
        let now = self.hub.env.now();
        let silent = self.link.silent_for();
        self.paused = silent.min(self.paused + now.since(self.timer_due));
        let patience = self.hub.silence.saturating_sub(silent - self.paused);
        if patience.is_zero() {
            return Err(End::Silent);
        }
        let interval = PING_INTERVAL.min(self.hub.silence / 4);
        let mut until_ping = interval.saturating_sub(now.since(self.link.socket().wrote_at));
        if until_ping.is_zero() {
            until_ping = interval;
            if self.link.socket().ping() {
                self.link.shrink();
            }
        }
        // Timers count in milliseconds; a shorter wait could fire at once, again and again.
        let wait = until_ping.min(patience).max(Duration::from_millis(1));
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
        self.hub.forget(&self.link);
        for receiver in self.receivers.iter().flatten() {
            receiver.closed(&self.link);
        }
        self.link.ended().cancel();
    }
}
