//! What a hosted queue's attempt and its feeder share while it runs.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};

use super::{JobId, feeder::Event, wire::Token};

pub(crate) struct Pulse {
    token: Token,
    feeder: mpsc::UnboundedSender<Event>,
    /// The last heartbeat, and its details until they are sent.
    last: Mutex<(Instant, Option<Bytes>)>,
    is_stopping: AtomicBool,
}

impl Pulse {
    pub(super) fn new(token: Token, feeder: mpsc::UnboundedSender<Event>) -> Self {
        Self { token, feeder, last: Mutex::new((Instant::now(), None)), is_stopping: false.into() }
    }

    pub(crate) fn job(&self) -> JobId {
        self.token.0
    }

    /// Gives the attempt a timeout of its own, and perhaps one for its silence. The feeder keeps
    /// them, so they hold even if the attempt blocks its scheduler.
    pub(crate) fn limit(&self, timeout: Duration, silence: Option<Duration>) {
        self.last.lock().0 = Instant::now();
        let _ = self.feeder.send(Event::Limited(self.token, timeout, silence));
    }

    /// The feeder hears of it only if it has sent the last, so no flood of these can fill anything.
    pub(crate) fn beat(&self, details: Bytes) {
        let before = std::mem::replace(&mut *self.last.lock(), (Instant::now(), Some(details)));
        if before.1.is_none() {
            let _ = self.feeder.send(Event::Beat(self.token));
        }
    }

    /// Whether the host has answered a heartbeat by asking it to stop.
    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    pub(super) fn last_beat(&self) -> Instant {
        self.last.lock().0
    }

    pub(super) fn take_details(&self) -> Option<Bytes> {
        self.last.lock().1.take()
    }
}
