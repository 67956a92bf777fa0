//! Tells from a pool's counters whether it is wedged or failing. It does no I/O and reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use super::health::Health;
use crate::pool;

/// With workers to spare, so many jobs must have come since one ended. One slow job does not
/// make a pool wedged.
const UNFINISHED_JOBS_MIN: u64 = 3;

/// So many jobs must have ended in one way before that counts. One bad message does not make
/// a pool failing.
const SAMPLE_JOBS: u64 = 5;

/// A pool that gets no traffic cannot show that it has recovered, so after this it gets some.
const QUARANTINE: Duration = Duration::from_secs(30);

/// A pool is given so many of its mean jobs' time to end one, if that is longer than its limit.
const MEAN_JOBS: u32 = 3;

#[derive(Default)]
pub(super) struct FaultDetector {
    /// The pool's counts at the last look.
    completed: u64,
    panicked: u64,
    /// As of the last job's end, so that jobs which hang do not raise it.
    mean_job: Duration,
    /// The jobs that had arrived when one was last seen to end.
    arrived_before: u64,
    /// Since when jobs have piled up and none has ended.
    stuck_since: Option<Instant>,
    /// Since the pool was last judged to be failing or not.
    sampled_completed: u64,
    sampled_panicked: u64,
    failing_until: Option<Instant>,
}

impl FaultDetector {
    pub(super) fn new(pool: &pool::Status) -> Self {
        Self {
            completed: pool.completed,
            panicked: pool.panicked,
            arrived_before: pool.completed + pool.panicked + pool.withdrawn,
            ..Self::default()
        }
    }

    pub(super) fn examine(&mut self, pool: &pool::Status, limit: Duration, now: Instant) -> Health {
        if pool.completed < self.completed
            || pool.panicked < self.panicked
            || pool.arrived < self.arrived_before
        {
            // Another pool has taken the name.
            *self = Self::new(pool);
            return Health::Healthy;
        }
        let completed = pool.completed - self.completed;
        let panicked = pool.panicked - self.panicked;
        self.completed = pool.completed;
        self.panicked = pool.panicked;
        if completed > 0 {
            self.mean_job = pool.busy_time.div_f64((pool.completed + pool.panicked) as f64);
        }
        let limit = limit.max(self.mean_job * MEAN_JOBS);
        let is_failing = self.is_failing(completed, panicked, now);
        match self.is_wedged(pool, completed + panicked > 0, limit, now) {
            true => Health::Wedged,
            false if is_failing => Health::Failing,
            false => Health::Healthy,
        }
    }

    fn is_wedged(
        &mut self,
        pool: &pool::Status,
        has_progressed: bool,
        limit: Duration,
        now: Instant,
    ) -> bool {
        let stuck_for =
            |since: Option<Instant>, span| since.is_some_and(|since| now - since >= span);
        let has_room = pool.queued == 0 && pool.busy < pool.workers;
        let deserves_retry =
            has_room && stuck_for(self.stuck_since, limit.saturating_add(QUARANTINE));
        if has_progressed || pool.busy + pool.queued == 0 || deserves_retry {
            self.stuck_since = None;
            self.arrived_before = pool.arrived;
        }
        if pool.queued > 0 || pool.arrived - self.arrived_before >= UNFINISHED_JOBS_MIN {
            self.stuck_since.get_or_insert(now);
        } else {
            self.stuck_since = None;
        }
        stuck_for(self.stuck_since, limit)
    }

    fn is_failing(&mut self, completed: u64, panicked: u64, now: Instant) -> bool {
        self.sampled_completed += completed;
        self.sampled_panicked += panicked;
        if self.sampled_completed.max(self.sampled_panicked) >= SAMPLE_JOBS {
            let is_failing = self.sampled_panicked > self.sampled_completed;
            self.failing_until = is_failing.then(|| now + QUARANTINE);
            self.sampled_completed = 0;
            self.sampled_panicked = 0;
        }
        self.failing_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    /// Each step is a second, and the jobs that arrived, completed and panicked in all.
    fn healths(workers: usize, steps: &[(u64, [u64; 3])]) -> Vec<Health> {
        let start = Instant::now();
        let mut detector = FaultDetector::new(&pool::Status::default());
        let examine = |&(second, [arrived, completed, panicked]): &(u64, [u64; 3])| {
            let in_hand = (arrived - completed - panicked) as usize;
            let busy = in_hand.min(workers);
            let queued = in_hand.saturating_sub(workers);
            let pool = pool::Status {
                workers,
                busy,
                queued,
                arrived,
                completed,
                panicked,
                ..Default::default()
            };
            detector.examine(&pool, Duration::from_secs(1), start + Duration::from_secs(second))
        };
        steps.iter().map(examine).collect()
    }

    #[test]
    fn a_slow_job_a_long_queue_and_a_few_panics_are_healthy() {
        for steps in [
            [(0, [1, 0, 0]), (5, [1, 0, 0]), (9, [2, 0, 0])],
            [(0, [99, 0, 0]), (1, [199, 1, 0]), (2, [299, 2, 0])],
            [(0, [4, 0, 4]), (1, [9, 5, 4]), (2, [29, 15, 14])],
        ] {
            assert_eq!(healths(2, &steps), [Healthy, Healthy, Healthy], "{steps:?}");
        }
    }

    #[test]
    fn a_pool_without_a_free_worker_is_wedged_until_a_job_ends() {
        let steps = [(0, [2, 0, 0]), (1, [2, 0, 0]), (99, [2, 0, 0]), (100, [2, 1, 0])];
        assert_eq!(healths(1, &steps), [Healthy, Wedged, Wedged, Healthy]);
    }

    #[test]
    fn a_pool_that_swallows_jobs_is_wedged_and_later_tried_again() {
        let steps = [(0, 3), (1, 3), (30, 3), (31, 3), (40, 6), (41, 6)];
        let steps = steps.map(|(second, arrived)| (second, [arrived, 0, 0]));
        assert_eq!(healths(64, &steps), [Healthy, Wedged, Wedged, Healthy, Healthy, Wedged]);
    }

    #[test]
    fn a_failing_pool_recovers_by_successes_by_time_or_by_being_replaced() {
        for last in [(2, [12, 7, 5]), (30, [7, 2, 5]), (2, [0, 0, 0])] {
            assert_eq!(
                healths(2, &[(0, [7, 2, 5]), (1, [7, 2, 5]), last]),
                [Failing, Failing, Healthy]
            );
        }
    }
}
