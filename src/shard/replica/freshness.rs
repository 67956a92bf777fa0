//! How far a replica's data is behind its leader, in time. Pure.

use std::time::Duration;

use crate::env::Moment;

#[derive(Default)]
pub(super) struct Freshness {
    /// At this moment, give or take one message's delay, the leader had committed up to this index.
    awaited: Option<(Moment, u64)>,
    /// The latest such moment whose index is visible here.
    as_of: Option<Moment>,
    last_tick: Moment,
    /// What is read just after this process was paused may have been sent long before.
    doubt_until: Moment,
}

impl Freshness {
    /// A gap of over `pause` between ticks counts as a pause.
    pub(super) fn tick(&mut self, now: Moment, pause: Duration) {
        if now.since(std::mem::replace(&mut self.last_tick, now)) > pause {
            self.doubt_until = now + pause;
        }
    }

    /// A leader that holds its lease says that it has committed up to `index`.
    pub(super) fn heard(&mut self, index: u64, visible: u64, now: Moment) {
        if now >= self.doubt_until {
            self.awaited.get_or_insert((now, index));
            self.visible(visible);
        }
    }

    pub(super) fn visible(&mut self, index: u64) {
        if let Some((at, _)) = self.awaited.take_if(|(_, awaited)| *awaited <= index) {
            self.as_of = Some(at);
        }
    }

    pub(super) fn as_of(&self) -> Option<Moment> {
        self.as_of
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_as_fresh_as_the_last_commit_index_that_it_has_reached() {
        let mut freshness = Freshness::default();
        freshness.heard(5, 4, Moment(10));
        freshness.heard(9, 4, Moment(20));
        assert_eq!(freshness.as_of(), None);
        freshness.visible(6);
        assert_eq!(freshness.as_of(), Some(Moment(10)));
    }

    #[test]
    fn what_is_read_just_after_a_pause_proves_nothing() {
        let mut freshness = Freshness::default();
        freshness.tick(Moment(1000), Duration::from_nanos(100));
        freshness.heard(5, 5, Moment(1050));
        assert_eq!(freshness.as_of(), None);
    }
}
