//! The policy for overload: which call goes first, and which is shed.
//!
//! Every call to a shard or to another node passes here, whether HTTP, the application or a peer
//! makes it. What is shed has not been delivered.
//!
//! | Rule | Applied by |
//! |---|---|
//! | Calls have a [`Priority`] | The caller's streams, and the queue of a service |
//! | A call that only waits, or that has no way to its target, leaves half of any room to the others | The caller's streams |
//! | [Large](LARGE_BYTES) writes take turns, by their bytes | The caller's streams |
//! | One party holds no more of any places than are [still free](is_within_share) | Those turns, peers' watches, and HTTP |
//! | While calls run out of time, those that are [late](Lateness) are shed | Whoever is about to send or to run one |

use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::time::Instant;

use crate::collections::VecMap;

/// A call with a larger body counts by its bytes. Thousands of smaller ones fit in a node's log.
pub(crate) const LARGE_BYTES: usize = 4 * 1024;

/// A call that has waited for this share of its time is late. The rest is for its handler and its reply.
pub(crate) const LATE_SHARE: f64 = 0.5;

/// One that has waited for this share is as good as lost.
const LOST_SHARE: f64 = 0.94;

/// How long after the last call that was lost or shed the late ones are still shed.
const SHEDDING_LASTS: Duration = Duration::from_secs(1);

/// Calls keep their order only within one priority, where `New` and `Waiting` count as one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Priority {
    /// It carries on work that was accepted earlier: a message between shards, a result, a
    /// heartbeat, a claim. Shedding it would only add to the load.
    Begun,
    New,
    /// New, and its reply may wait for something other than the cluster's work.
    Waiting,
    /// It reads many keys, and changes nothing.
    Listing,
}

impl Priority {
    /// Calls of a lower rank go first.
    pub(crate) fn rank(self) -> usize {
        match self {
            Self::Begun => 0,
            Self::New | Self::Waiting => 1,
            Self::Listing => 2,
        }
    }

    /// Whether it leaves half of any room to the others.
    pub(super) fn gives_way(self) -> bool {
        matches!(self, Self::Waiting | Self::Listing)
    }
}

/// Whether a party that holds `own` may take more of places that it shares. So one greedy party
/// gets a half, two get a third each, and a newcomer always finds some.
pub(crate) fn is_within_share(own: usize, free: usize) -> bool {
    own < free
}

/// Keeps a queue from doing all its work just too late.
///
/// Under lasting overload a queue grows until each call begins at its deadline, so that all are
/// handled and none is answered. A call that is lost in a queue is the sign of that. From then on,
/// calls of its message that are late are shed, until none is.
#[derive(Default)]
pub(super) struct Lateness {
    /// By the name of the message. Only late calls look here.
    shedding_until: Mutex<VecMap<SmolStr, Instant>>,
}

impl Lateness {
    /// For a call that has waited since `since`, and is about to go on.
    #[inline]
    pub(super) fn sheds(&self, name: &SmolStr, since: Instant, deadline: Instant) -> bool {
        let now = Instant::now();
        let waited = now.saturating_duration_since(since);
        let left = deadline.saturating_duration_since(now);
        // Nearly all calls end here, without a division.
        waited >= left && self.sheds_late(name, waited.div_duration_f64(waited + left), now)
    }

    #[cold]
    fn sheds_late(&self, name: &SmolStr, share_waited: f64, now: Instant) -> bool {
        let is_over = share_waited >= 1.0 || share_waited.is_nan();
        let mut shedding_until = self.shedding_until.lock();
        shedding_until.retain(|_, until| now < *until);
        let is_shed = is_over || (share_waited >= LATE_SHARE && shedding_until.contains_key(name));
        if is_shed || share_waited >= LOST_SHARE {
            shedding_until.insert(name.clone(), now + SHEDDING_LASTS);
        }
        is_shed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn late_calls_are_shed_only_while_others_of_their_message_run_out_of_time() {
        let lateness = Lateness::default();
        tokio::time::sleep(Duration::from_secs(10)).await;
        let sheds = |name: &str, waited_secs| {
            let since = Instant::now() - Duration::from_secs(waited_secs);
            lateness.sheds(&name.into(), since, since + Duration::from_secs(5))
        };
        assert_eq!([sheds("a", 4), sheds("a", 5)], [false, true]);
        assert_eq!([sheds("a", 3), sheds("a", 2), sheds("b", 4)], [true, false, false]);
        tokio::time::sleep(SHEDDING_LASTS).await;
        assert!(!sheds("a", 4));
    }
}
