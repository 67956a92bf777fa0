//! The policy for overload: which call goes first, and which is shed.
//!
//! Every call to a shard or to another node passes here, whether HTTP, the application or a peer
//! makes it. What is shed has not been delivered.
//!
//! | Rule | Applied by |
//! |---|---|
//! | Calls have a [`Priority`] | The caller's streams, and the queue of a service |
//! | A call that only waits, or that has no way to its target, leaves half of any room to the others | The caller's streams |
//! | [Large](LARGE_BYTES) writes wait for permits, by their bytes | The caller's streams |
//! | One party holds no more of any places than are [still free](is_within_share) | Those permits, peers' watches, and HTTP |
//! | While calls run out of time, those that are [late](Lateness) are shed | Whoever is about to send or to run one |

use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Envelope;
use crate::collections::VecMap;

/// A call with a larger body counts by its bytes. Thousands of smaller ones fit in a node's log.
pub(crate) const LARGE_BYTES: usize = 4 * 1024;

/// A call that has waited for this share of its time is late. The rest is for its handler and its reply.
pub(crate) const LATE_SHARE: f64 = 0.5;

/// One that has waited for this share is as good as lost.
const LOST_SHARE: f64 = 0.94;

/// How long after the last call that was lost or shed the late ones are still shed.
const SHEDDING_LASTS: Duration = Duration::from_secs(1);

/// Once this many streams lose calls of one message, their targets share the cause, such as the cores.
const STREAMS_WITH_ONE_CAUSE: usize = 8;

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
/// the late calls of its stream and its message are shed, until none is late.
#[derive(Default)]
pub(super) struct Lateness {
    /// By message, the latest streams to lose a call. Only late calls look here.
    shedding_until: Mutex<VecMap<u64, VecMap<u64, Instant>>>,
}

/// Where a call waits, and since when.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    pub(super) since: Instant,
    /// Hashes of the target's type, and of the sender and the target.
    pub(super) kind: u64,
    pub(super) stream: u64,
}

impl Lateness {
    /// For a call that is about to go on.
    #[inline]
    pub(super) fn sheds(&self, call: &Envelope, queued: Queued, deadline: Instant) -> bool {
        let now = Instant::now();
        // Nearly all calls end here, without a division.
        now.saturating_duration_since(queued.since) >= deadline.saturating_duration_since(now)
            && self.sheds_late(call, queued, deadline, now)
    }

    #[cold]
    fn sheds_late(&self, call: &Envelope, queued: Queued, deadline: Instant, now: Instant) -> bool {
        let is_over = now >= deadline;
        // Shedding a repeat would leave its outcome unknown.
        if call.priority() == Priority::Begun || call.is_repeat() {
            return is_over;
        }
        let share_waited = (now - queued.since).div_duration_f64(deadline - queued.since);
        let seed = queued.kind.wrapping_add(call.priority().rank() as u64);
        let mut shedding_until = self.shedding_until.lock();
        shedding_until.retain(|_, streams| {
            streams.retain(|_, until| now < *until);
            !streams.is_empty()
        });
        let streams =
            shedding_until.entry(xxh3_64_with_seed(call.name.as_bytes(), seed)).or_default();
        let is_shedding =
            streams.contains_key(&queued.stream) || streams.len() >= STREAMS_WITH_ONE_CAUSE;
        let is_shed = is_over || (is_shedding && share_waited >= LATE_SHARE);
        if is_shed || share_waited >= LOST_SHARE {
            streams.insert(queued.stream, now + SHEDDING_LASTS);
        }
        if streams.len() > STREAMS_WITH_ONE_CAUSE
            && let Some((&oldest, _)) = streams.iter().min_by_key(|(_, until)| **until)
        {
            streams.remove(&oldest);
        }
        is_shed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::RequestKey;

    fn call(name: &str) -> Envelope {
        Envelope::new(name.into(), Default::default())
    }

    /// Its deadline is after five seconds.
    fn sheds(
        lateness: &Lateness,
        call: &Envelope,
        (kind, stream): (u64, u64),
        waited: u64,
    ) -> bool {
        let since = Instant::now() - Duration::from_secs(waited);
        lateness.sheds(call, Queued { since, kind, stream }, since + Duration::from_secs(5))
    }

    async fn lateness() -> Lateness {
        tokio::time::sleep(Duration::from_secs(10)).await;
        Lateness::default()
    }

    #[tokio::test(start_paused = true)]
    async fn late_calls_are_shed_only_while_others_of_their_message_run_out_of_time() {
        let lateness = lateness().await;
        let sheds = |name, waited| sheds(&lateness, &call(name), (0, 0), waited);
        assert_eq!([sheds("a", 4), sheds("a", 5)], [false, true]);
        assert_eq!([sheds("a", 3), sheds("a", 2), sheds("b", 4)], [true, false, false]);
        tokio::time::sleep(SHEDDING_LASTS).await;
        assert!(!sheds("a", 4));
    }

    #[tokio::test(start_paused = true)]
    async fn other_targets_are_spared_until_many_of_their_type_lose_calls() {
        let lateness = lateness().await;
        let sheds = |place, waited| sheds(&lateness, &call("a"), place, waited);
        for stream in 0..STREAMS_WITH_ONE_CAUSE as u64 {
            assert_eq!([sheds((0, 99), 4), sheds((0, stream), 5)], [false, true]);
        }
        assert_eq!([sheds((0, 99), 4), sheds((1, 100), 4)], [true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_repeat_and_work_that_has_begun_have_all_their_time() {
        let lateness = lateness().await;
        for (priority, is_repeat) in [(Priority::New, true), (Priority::Begun, false)] {
            let request = Some(RequestKey {
                caller: 0,
                number: 0,
                finished_below: 0,
                is_repeat,
                key: None,
                priority,
            });
            let spared = Envelope { request, ..call("a") };
            assert!(sheds(&lateness, &call("a"), (0, 0), 5));
            assert_eq!(
                [4, 5].map(|waited| sheds(&lateness, &spared, (0, 0), waited)),
                [false, true]
            );
        }
    }
}
