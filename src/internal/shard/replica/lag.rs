//! How far a replica is behind its leader, in time. Pure.

use std::time::Duration;

use crate::env::Moment;

/// Follows one commit index at a time, from when it is learnt until the replica has reached it.
#[derive(Default)]
pub(super) struct Lag {
    /// When the index that is being followed was learnt, and that index.
    awaited: Option<(Moment, u64)>,
    /// When the last index that was reached had been learnt, and how long it took.
    last: Option<(Moment, Duration)>,
}

impl Lag {
    /// The leader has committed up to `index`, and the replica has reached `reached`.
    pub(super) fn heard(&mut self, index: u64, reached: u64, now: Moment) {
        self.reached(reached, now);
        self.awaited.get_or_insert((now, index));
        self.reached(reached, now);
    }

    pub(super) fn reached(&mut self, index: u64, now: Moment) {
        if let Some((learnt, _)) = self.awaited.take_if(|(_, awaited)| *awaited <= index) {
            self.last = Some((learnt, now.since(learnt)));
        }
    }

    /// The replica has all that was committed at this moment, give or take one message's delay.
    pub(super) fn as_of(&self) -> Option<Moment> {
        self.last.map(|(learnt, _)| learnt)
    }

    /// The last wait counts too: after a long one, the replica has reached only an old index.
    pub(super) fn at(&self, now: Moment) -> Duration {
        let waiting = self.awaited.map(|(learnt, _)| now.since(learnt));
        waiting.max(self.last.map(|(_, took)| took)).unwrap_or_default()
    }
}

/// Notices pauses of this process. A message that is read just after one may have been sent long
/// before, so no promise about stale reads can rest on the time at which it was read.
#[derive(Default)]
pub(in crate::shard) struct Pauses {
    last_tick: Moment,
    doubt_until: Moment,
}

impl Pauses {
    /// A gap of over `pause` between ticks counts as a pause.
    pub(in crate::shard) fn tick(&mut self, now: Moment, pause: Duration) {
        if now.since(std::mem::replace(&mut self.last_tick, now)) > pause {
            self.doubt_until = now + pause;
        }
    }

    /// Whether what was read at this moment was read well after the last pause.
    pub(in crate::shard) fn trusts(&self, read: Moment) -> bool {
        read >= self.doubt_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_as_fresh_as_the_last_commit_index_that_it_has_reached() {
        let mut lag = Lag::default();
        lag.heard(5, 4, Moment(10));
        lag.heard(9, 4, Moment(20));
        assert_eq!(lag.as_of(), None);
        lag.reached(6, Moment(30));
        assert_eq!(lag.as_of(), Some(Moment(10)));
    }

    #[test]
    fn a_long_wait_counts_until_a_short_one_has_followed() {
        let mut lag = Lag::default();
        lag.heard(5, 0, Moment(0));
        assert_eq!(lag.at(Moment(70)).as_nanos(), 70);
        lag.heard(50, 5, Moment(100));
        assert_eq!(lag.at(Moment(101)).as_nanos(), 100);
        lag.reached(50, Moment(103));
        assert_eq!(lag.at(Moment(900)).as_nanos(), 3);
    }

    #[test]
    fn what_is_read_just_after_a_pause_proves_nothing() {
        let mut pauses = Pauses::default();
        let mut lag = Lag::default();
        pauses.tick(Moment(1000), Duration::from_nanos(100));
        lag.heard(5, 5, Moment(1050));
        assert_eq!(lag.as_of().filter(|&at| pauses.trusts(at)), None);
    }
}
