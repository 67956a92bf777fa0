//! A call in a part's mailbox. It is decoded and answered there, which is most of its work.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crossbeam::utils::CachePadded;
use tokio::time::Instant;

use super::{
    operation::{Call, Outcome},
    parts::Cast,
    table::STRIPES,
};
use crate::{
    actor::{Failure, RemoteDelivery},
    codec::frame,
    remote::Responder,
};

/// Timing every operation would add a tenth to a read. Odd, so as not to fall in step with a caller
/// that reads and writes in turn.
const TIMED_ONE_IN: u64 = 7;

pub(super) struct Errand {
    /// `None` once the call has been refused.
    responder: Option<Responder>,
    cast: Arc<Cast>,
    stripe: usize,
    /// Once it has been taken: when, if it is one of those that are timed.
    began: Option<Option<Instant>>,
}

impl Errand {
    pub(super) fn new(responder: Responder, cast: Arc<Cast>, stripe: usize) -> Self {
        Self { responder: Some(responder), cast, stripe, began: None }
    }
}

impl RemoteDelivery<Call> for Errand {
    /// Even a tell is seen to its end, which is what the next cast waits for.
    fn wants_reply(&self) -> bool {
        true
    }

    fn take(&mut self) -> Option<Call> {
        self.began = Some(self.cast.meter.stopwatch(self.stripe));
        match frame::decode(self.responder.as_ref()?.body()) {
            Ok(call) => self.responder.as_mut()?.begin().then_some(call),
            Err(error) => {
                self.responder.take()?.refuse(error.into());
                None
            }
        }
    }

    fn finish(self, outcome: Result<Outcome, Failure>) {
        let Some(responder) = self.responder else { return };
        match outcome {
            Ok(Outcome::Moved) => responder.redirect(),
            Ok(outcome) => responder.reply(frame::encode(&outcome)),
            Err(Failure::NotDelivered(reason)) => responder.refuse(reason),
            Err(unknown) => responder.fail(unknown),
        }
        if let Some(began) = self.began {
            self.cast.meter.count(self.stripe, began);
        }
    }
}

/// The work of one shard's parts.
pub(super) struct Meter {
    /// Operations and their nanoseconds, by stripe, so that no two parts share a counter.
    stripes: [CachePadded<(AtomicU64, AtomicU64)>; STRIPES],
    simulated_nanos: Arc<AtomicU64>,
}

impl Meter {
    pub(super) fn new(simulated_nanos: Arc<AtomicU64>) -> Self {
        Self { stripes: Default::default(), simulated_nanos }
    }

    /// By stripe.
    pub(super) fn operations(&self) -> Vec<u64> {
        self.stripes.iter().map(|stripe| stripe.0.load(Relaxed)).collect()
    }

    pub(super) fn busy(&self) -> Duration {
        Duration::from_nanos(self.stripes.iter().map(|stripe| stripe.1.load(Relaxed)).sum())
    }

    fn stopwatch(&self, stripe: usize) -> Option<Instant> {
        self.stripes[stripe].0.load(Relaxed).is_multiple_of(TIMED_ONE_IN).then(Instant::now)
    }

    fn count(&self, stripe: usize, began: Option<Instant>) {
        let took = began.map_or(0, |began| began.elapsed().as_nanos() as u64 * TIMED_ONE_IN);
        let simulated = self.simulated_nanos.load(Relaxed);
        #[cfg(any(test, feature = "sim"))]
        crate::actor::spend(Duration::from_nanos(simulated));
        let (operations, nanos) = &*self.stripes[stripe];
        operations.fetch_add(1, Relaxed);
        nanos.fetch_add(took + simulated, Relaxed);
    }
}
