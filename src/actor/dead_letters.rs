//! Tells that could not be delivered: counted, and shown to subscribers.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::RecvError};

use super::{Failure, Reason};

/// One full mailbox of the default size. A subscriber that falls further behind misses the oldest.
const SUBSCRIPTION_CAPACITY: usize = 1024;

/// A tell that was not delivered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The actor's name, or its type if it has none.
    pub target: String,
    /// The message's type.
    pub message_type: String,
    /// Why it was not delivered.
    pub reason: Reason,
    /// It was sent to another node, which never said whether its actor took it. Sending it again
    /// may have it handled twice.
    pub may_have_run: bool,
}

/// A subscription to a node's dead letters. It never slows a sender down.
#[derive(Debug)]
#[must_use]
pub struct DeadLetters {
    receiver: broadcast::Receiver<DeadLetter>,
    missed: u64,
}

impl DeadLetters {
    /// The next dead letter, or `None` once the node is shut down and all its handles are gone.
    pub async fn recv(&mut self) -> Option<DeadLetter> {
        loop {
            match self.receiver.recv().await {
                Ok(letter) => return Some(letter),
                Err(RecvError::Lagged(count)) => self.missed += count,
                Err(RecvError::Closed) => return None,
            }
        }
    }

    /// How many [`recv`](Self::recv) has skipped because the subscriber was over 1,024 behind.
    pub fn missed(&self) -> u64 {
        self.missed
    }
}

pub(super) struct Office {
    counts: Mutex<BTreeMap<&'static str, u64>>,
    sender: broadcast::Sender<DeadLetter>,
}

impl Office {
    pub(super) fn new() -> Self {
        Self { counts: Mutex::default(), sender: broadcast::Sender::new(SUBSCRIPTION_CAPACITY) }
    }

    pub(super) fn record(&self, target: &str, message_type: &str, failure: Failure) {
        let may_have_run = matches!(failure, Failure::OutcomeUnknown(_));
        let reason = failure.into_reason();
        *self.counts.lock().entry(reason.code()).or_default() += 1;
        tracing::debug!(actor = target, message_type, ?reason, "dead letter");
        if self.sender.receiver_count() > 0 {
            let target = target.to_owned();
            let message_type = message_type.to_owned();
            let _ = self.sender.send(DeadLetter { target, message_type, reason, may_have_run });
        }
    }

    pub(super) fn subscribe(&self) -> DeadLetters {
        DeadLetters { receiver: self.sender.subscribe(), missed: 0 }
    }

    pub(super) fn counts(&self) -> BTreeMap<String, u64> {
        self.counts.lock().iter().map(|(&code, &count)| (code.to_owned(), count)).collect()
    }
}
