//! The rules that keep two leases of one shard from overlapping, as a pure state machine.
//!
//! 1. A lease ends one lease period, less an allowance for drift, after the *send* time of the
//!    last probe that a quorum confirmed. A leader without a lease steps down.
//! 2. For one lease period after start-up, after acknowledging a leader and after renewing its own
//!    lease, a replica neither votes nor campaigns. So while a lease runs, some replica of every
//!    quorum refuses to elect another leader. Only a transfer is exempt.
//! 3. A leader gives up its lease for good before it transfers. If the transfer does not happen it
//!    campaigns once, exempt from rule 2, so the shard need not wait out a period.
//! 4. Replicas campaign in the order of their placement, and hold back after a vote.

#[cfg(test)]
mod model;

use std::time::Duration;

use crate::env::Moment;

/// The lease period, of which every other interval here is a fraction.
#[derive(Debug, Clone, Copy)]
pub(super) struct Timing(pub(super) Duration);

impl Timing {
    /// Ten probes a period: a lease survives the loss of most of them.
    pub(super) fn probe(self) -> Duration {
        self.0 / 10
    }

    /// Two clocks may drift 5 % apart.
    fn lease(self) -> Duration {
        self.0 - self.0 / 20
    }

    /// Long enough for one replica to win before the next in rank campaigns.
    fn rank(self, rank: u32) -> Duration {
        self.0 / 20 * rank
    }

    /// A replica that is further behind would add noticeably to a failover. At least thrice the
    /// longest sync seen on a healthy disk, 0.6 s.
    pub(super) fn lag_max(self) -> Duration {
        self.0.max(Duration::from_secs(1)) * 2
    }

    /// Three probes: how long a transfer may take, and how lately its target must have answered.
    pub(super) fn transfer(self) -> Duration {
        self.probe() * 3
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Follower,
    Elected { at: Moment },
    Leased { until: Moment },
    Released { at: Moment },
}

/// What a replica must do now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TimerAction {
    /// Ask for pre-votes.
    Campaign,
    /// Stop leading.
    StepDown,
    /// Step down and campaign, exempt from rule 2.
    Reclaim,
}

#[derive(Debug)]
pub(super) struct LeaseTimers {
    timing: Timing,
    role: Role,
    /// Until then it neither votes nor campaigns, by rule 2.
    quiet_until: Moment,
    /// Like `quiet_until`, but holds only our own campaigns.
    held_until: Moment,
    next_hold: Duration,
    voted_at: Moment,
    /// The earliest time for its next pre-vote.
    retry_at: Moment,
}

impl LeaseTimers {
    /// A shard's only voter has made no promise to anyone.
    pub(super) fn alone(timing: Timing, now: Moment) -> Self {
        Self { quiet_until: now, ..Self::new(timing, now) }
    }

    pub(super) fn new(timing: Timing, now: Moment) -> Self {
        Self {
            timing,
            role: Role::Follower,
            // Promises made before a restart are forgotten, but none outlasts a period.
            quiet_until: now + timing.0,
            held_until: now,
            next_hold: timing.probe(),
            voted_at: now,
            retry_at: now,
        }
    }

    pub(super) fn may_vote(&self, now: Moment) -> bool {
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::VoteRule) {
            return true;
        }
        now >= self.quiet_until
    }

    pub(super) fn acknowledged_leader(&mut self, now: Moment) {
        self.quiet_until = now + self.timing.0;
        self.next_hold = self.timing.probe();
    }

    /// A real vote was cast, for another replica or for this one. Campaigning before that election
    /// is decided would undo it, for ever if the round trip is long.
    pub(super) fn voted(&mut self, now: Moment) {
        self.voted_at = now;
        self.held_until = now + self.next_hold;
        self.next_hold = (self.next_hold * 2).min(self.timing.0);
    }

    /// The vote is on disk, and only now leaves. The others' disks are probably as slow, and may
    /// have a sync before this one to finish.
    pub(super) fn vote_synced(&mut self, now: Moment) {
        let sync = now.since(self.voted_at);
        self.held_until = self.held_until + sync * 3;
    }

    /// Gives a leader one period to get its lease. It is called again for as long as a quorum
    /// answers a leader whose first entry is still being synced.
    pub(super) fn elected(&mut self, now: Moment) {
        self.role = Role::Elected { at: now };
    }

    pub(super) fn deposed(&mut self) {
        self.role = Role::Follower;
    }

    /// A quorum confirmed the probe sent at `sent`. Returns the lease's end, if there is a lease.
    pub(super) fn confirmed(&mut self, sent: Moment, now: Moment) -> Option<Moment> {
        let end = sent + self.timing.lease();
        let until = match self.role {
            Role::Elected { .. } if now < end => end,
            Role::Leased { until } if now < until => until.max(end),
            _ => return None,
        };
        self.role = Role::Leased { until };
        self.acknowledged_leader(now);
        Some(until)
    }

    pub(super) fn released(&mut self, now: Moment) {
        self.role = Role::Released { at: now };
    }

    /// `rank` is this replica's place in the shard's order of preference, from 0.
    pub(super) fn poll(&mut self, now: Moment, rank: u32) -> Option<TimerAction> {
        match self.role {
            Role::Elected { at } => (now >= at + self.timing.0).then_some(TimerAction::StepDown),
            Role::Leased { until } => (now >= until).then_some(TimerAction::StepDown),
            Role::Released { at } => {
                (now >= at + self.timing.transfer()).then_some(TimerAction::Reclaim)
            }
            Role::Follower => {
                let turn = self.quiet_until.max(self.held_until) + self.timing.rank(rank);
                (now >= turn.max(self.retry_at)).then(|| {
                    self.retry_at = now + self.timing.probe();
                    TimerAction::Campaign
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    fn timers() -> LeaseTimers {
        LeaseTimers::new(Timing(Duration::from_secs(1)), at(0))
    }

    fn leader_since(millis: u64) -> LeaseTimers {
        let mut timers = timers();
        timers.elected(at(millis));
        timers
    }

    #[test]
    fn a_lease_runs_from_the_send_time_of_its_probe() {
        let mut timers = leader_since(2000);
        assert_eq!(timers.confirmed(at(2000), at(2400)), Some(at(2950)));
        assert_eq!(timers.poll(at(2949), 0), None);
        assert_eq!(timers.poll(at(2950), 0), Some(TimerAction::StepDown));
    }

    #[test]
    fn a_lapsed_lease_is_never_renewed() {
        let mut timers = leader_since(2000);
        timers.confirmed(at(2000), at(2001));
        assert_eq!(timers.confirmed(at(2900), at(2950)), None);
    }

    #[test]
    fn a_leader_that_gets_no_lease_steps_down() {
        let mut timers = leader_since(2000);
        assert_eq!(timers.confirmed(at(2000), at(2990)), None);
        assert_eq!(timers.poll(at(3000), 0), Some(TimerAction::StepDown));
    }

    #[test]
    fn no_vote_follows_start_up_an_acknowledgement_or_a_renewal() {
        let mut timers = timers();
        assert!(!timers.may_vote(at(999)) && timers.may_vote(at(1000)));
        timers.acknowledged_leader(at(1500));
        assert!(!timers.may_vote(at(2499)) && timers.may_vote(at(2500)));
        timers.elected(at(3000));
        timers.confirmed(at(3000), at(3010));
        timers.deposed();
        assert!(!timers.may_vote(at(4009)) && timers.may_vote(at(4010)));
    }

    #[test]
    fn a_released_lease_ignores_confirmations_and_is_reclaimed() {
        let mut timers = leader_since(2000);
        timers.confirmed(at(2000), at(2001));
        timers.released(at(2100));
        assert_eq!(timers.confirmed(at(2100), at(2101)), None);
        assert_eq!(timers.poll(at(2399), 0), None);
        assert_eq!(timers.poll(at(2400), 0), Some(TimerAction::Reclaim));
    }

    #[test]
    fn replicas_campaign_by_rank_and_retry() {
        let mut timers = timers();
        let campaigns: Vec<_> = (0..1350).filter(|&t| timers.poll(at(t), 2).is_some()).collect();
        assert_eq!(campaigns, [1100, 1200, 1300]);
    }

    #[test]
    fn each_vote_doubles_the_hold_until_a_leader_is_heard() {
        let mut timers = timers();
        let mut hold_after_vote_at = |start: u64, heard: bool| {
            if heard {
                timers.acknowledged_leader(at(start - 1000));
            }
            timers.voted(at(start));
            (start..).find(|&t| timers.poll(at(t), 0).is_some()).unwrap() - start
        };
        let holds = [1, 2, 3, 4, 5, 6].map(|n| hold_after_vote_at(n * 5000, n == 6));
        assert_eq!(holds, [100, 200, 400, 800, 1000, 100]);
    }
}
