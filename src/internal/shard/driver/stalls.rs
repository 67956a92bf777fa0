//! What a node does when a shard that it leads has stopped committing, while probes are answered.
//!
//! If the voters' disks answer, its entries are not getting through. Its probes and votes do, so it
//! would be elected again, or be handed the lead back. So it declines leads for a while.

use std::time::Duration;

use super::Driver;
use crate::{env::Moment, ids::NodeName};

/// Each further stall doubles it, since a shard pays for each with the time that it takes to notice.
const DECLINE_MIN: Duration = Duration::from_secs(30);
const DECLINE_MAX: Duration = Duration::from_secs(16 * 60);

/// A time in which this node is handed no lead, and campaigns after all others. Pure.
#[derive(Default)]
pub(super) struct Decline {
    until: Moment,
    length: Duration,
}

impl Decline {
    pub(super) fn lasts(&self, now: Moment) -> bool {
        now < self.until
    }

    fn begin(&mut self, now: Moment) {
        if !self.lasts(now) {
            let is_relapse = now.since(self.until) < DECLINE_MAX;
            let length = if is_relapse { self.length * 2 } else { Duration::ZERO };
            self.length = length.clamp(DECLINE_MIN, DECLINE_MAX);
        }
        self.until = now + self.length;
    }
}

impl Driver {
    pub(super) fn give_up_stalled_leads(&mut self, now: Moment) {
        let lag_max = self.timing.lag_max();
        let disk_answers = |node: &NodeName| {
            let is_there = node == self.shards.name() || self.peers.is_heard(node, lag_max, now);
            is_there && self.peers.report(node).delays.disk() <= lag_max
        };
        for (shard, replica) in self.replicas.iter_mut().filter(|(_, it)| it.is_stalled(now)) {
            if replica.has_quorum_on(disk_answers) {
                tracing::warn!(
                    %shard,
                    "probes reach the other replicas, but entries do not; giving up the lead"
                );
                self.decline.begin(now);
            }
            replica.step_down(now, &mut self.effects);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decline_doubles_with_each_relapse_and_starts_afresh_after_a_good_while() {
        let mut decline = Decline::default();
        let lengths = [0, 10, 60, 150, 5000].map(|second| {
            let now = Moment(0) + Duration::from_secs(second);
            decline.begin(now);
            decline.until.since(now).as_secs()
        });
        assert_eq!(lengths, [30, 30, 60, 120, 30]);
    }
}
