//! Keeps a call that its sender has given up from arriving after a later one.
//!
//! Such a call may still be in a relay or in the network, while later ones take another path. So
//! a node begins a new epoch whenever it gives one up, and a receiver that has seen a stream's
//! newer epoch refuses the older.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Far longer than a relay holds a call, or a silent link stays open.
const RETENTION: Duration = Duration::from_secs(120);

/// About 2 MiB. Beyond it some streams are forgotten.
const STREAMS_MAX: usize = 65_536;

/// Travels with each batch of calls.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct EpochStamp {
    /// A hash of the sender's run and of the target.
    pub(super) stream: u64,
    epoch: u64,
    /// A call of an earlier epoch may still be under way. Otherwise nothing need be remembered.
    #[serde(rename = "is_young")]
    is_recent: bool,
}

#[derive(Default)]
pub(super) struct Epochs {
    /// This node's epoch, doubled, plus one while it is recent. Changed under the lock of `began`.
    own: AtomicU64,
    began: Mutex<Option<Instant>>,
    /// Whether `seen` has a value.
    has_seen: AtomicBool,
    /// Other nodes' newest epochs by stream, and when the last of them was noted.
    seen: Mutex<Option<(BTreeMap<u64, u64>, Instant)>>,
}

impl Epochs {
    pub(super) fn advance(&self) {
        let mut began = self.began.lock();
        *began = Some(Instant::now());
        self.own.store((self.own.load(SeqCst) + 2) | 1, SeqCst);
    }

    /// Forgets what is too old to matter, after which calls take no lock here.
    pub(super) fn expire(&self, now: Instant) {
        let mut began = self.began.lock();
        if began.take_if(|began| now >= *began + RETENTION).is_some() {
            self.own.fetch_and(!1, SeqCst);
        }
        let mut seen = self.seen.lock();
        seen.take_if(|(_, noted)| now >= *noted + RETENTION);
        self.has_seen.store(seen.is_some(), SeqCst);
    }

    pub(super) fn stamp(&self, stream: u64) -> EpochStamp {
        let own = self.own.load(SeqCst);
        EpochStamp { stream, epoch: own / 2, is_recent: own % 2 == 1 }
    }

    pub(super) fn admits(&self, EpochStamp { stream, epoch, is_recent }: EpochStamp) -> bool {
        if !is_recent && !self.has_seen.load(SeqCst) {
            return true;
        }
        let mut seen = self.seen.lock();
        if seen.as_ref().and_then(|(all, _)| all.get(&stream)).is_some_and(|newest| *newest > epoch)
        {
            return false;
        }
        if is_recent {
            let mut all = seen.take().map(|(all, _)| all).unwrap_or_default();
            if all.len() >= STREAMS_MAX {
                all.pop_first();
            }
            all.insert(stream, epoch);
            *seen = Some((all, Instant::now()));
            self.has_seen.store(true, SeqCst);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_that_was_given_up_is_refused_once_a_later_one_of_its_stream_has_come() {
        let sender = Epochs::default();
        let receiver = Epochs::default();
        let straggler = sender.stamp(1);
        let of_another_stream = sender.stamp(2);
        sender.advance();
        assert!(receiver.admits(straggler), "it is still in order");
        assert!(receiver.admits(sender.stamp(1)) && receiver.admits(sender.stamp(1)));
        assert!(!receiver.admits(straggler) && receiver.admits(of_another_stream));

        tokio::time::sleep(RETENTION).await;
        [&sender, &receiver].iter().for_each(|epochs| epochs.expire(Instant::now()));
        assert!(receiver.admits(sender.stamp(1)) && receiver.seen.lock().is_none());
    }
}
