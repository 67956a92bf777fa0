//! Tells that could not be delivered: counted, and shown to subscribers.

use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::RecvError};

use super::Reason;

/// One full mailbox of the default size. A subscriber that falls further behind misses the oldest.
pub(super) const SUBSCRIPTION_CAPACITY: usize = 1024;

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
    pub(super) receiver: broadcast::Receiver<DeadLetter>,
    pub(super) missed: u64,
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
