//! Keeps a call that its sender has given up from arriving after a later one.
//!
//! Such a call may still be in a relay or in the network, while later ones take another path. So
//! a node begins a new epoch whenever it gives one up, and a receiver that has seen a stream's
//! newer epoch refuses the older.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Far longer than a relay holds a call, or a silent link stays open.
const MEMORY: Duration = Duration::from_secs(120);

/// About 2 MiB. Beyond it some streams are forgotten.
const STREAMS_MAX: usize = 65_536;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Stamp {
    /// A hash of the sender's run and of the target.
    stream: u64,
    epoch: u64,
    /// A call of an earlier epoch may still be under way. Otherwise nothing need be remembered.
    is_young: bool,
}

#[derive(Default)]
pub(super) struct Epochs {
    /// This node's, and when it began.
    own: Mutex<Option<(u64, Instant)>>,
    /// By stream, and when the last was noted.
    seen: Mutex<Option<(BTreeMap<u64, u64>, Instant)>>,
}

impl Epochs {
    pub(super) fn advance(&self) {
        let mut own = self.own.lock();
        *own = Some((own.map_or(1, |(epoch, _)| epoch + 1), Instant::now()));
    }

    pub(super) fn stamp(&self, stream: u64) -> Stamp {
        let own = *self.own.lock();
        let is_young = own.is_some_and(|(_, began)| began.elapsed() < MEMORY);
        Stamp { stream, epoch: own.map_or(0, |(epoch, _)| epoch), is_young }
    }

    pub(super) fn admits(&self, Stamp { stream, epoch, is_young }: Stamp) -> bool {
        let mut seen = self.seen.lock();
        seen.take_if(|(_, noted)| noted.elapsed() >= MEMORY);
        if seen.as_ref().and_then(|(all, _)| all.get(&stream)).is_some_and(|newest| *newest > epoch)
        {
            return false;
        }
        if is_young {
            let mut all = seen.take().map(|(all, _)| all).unwrap_or_default();
            if all.len() >= STREAMS_MAX {
                all.pop_first();
            }
            all.insert(stream, epoch);
            *seen = Some((all, Instant::now()));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_that_was_given_up_is_refused_once_a_later_one_of_its_stream_has_come() {
        let (sender, receiver) = (Epochs::default(), Epochs::default());
        let (straggler, of_another_stream) = (sender.stamp(1), sender.stamp(2));
        sender.advance();
        assert!(receiver.admits(straggler), "it is still in order");
        assert!(receiver.admits(sender.stamp(1)) && receiver.admits(sender.stamp(1)));
        assert!(!receiver.admits(straggler) && receiver.admits(of_another_stream));

        tokio::time::sleep(MEMORY).await;
        assert!(receiver.admits(sender.stamp(1)) && receiver.seen.lock().is_none());
    }
}
