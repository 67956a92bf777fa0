//! The rule that sizes one pool. Pure: time and samples come in as arguments.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Action, Config,
    decision::{Proposal, figures},
};

/// A queue that the present workers clear faster than this is no reason to grow.
const WAIT_GOAL: Duration = Duration::from_millis(10);

/// A pool at most quadruples in one step, so that each step is measured before the next.
const GROWTH_MAX: usize = 4;

/// On saturated schedulers, more workers each than this only take turns.
const WORKERS_A_SCHEDULER: usize = 4;

/// What is kept above the highest demand seen, when a pool shrinks.
const HEADROOM: f64 = 1.25;

/// One pool and its node, at one moment. The last three of the pool's figures only grow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sample {
    pub(super) at: Instant,
    pub(super) min: usize,
    pub(super) max: usize,
    pub(super) workers: usize,
    pub(super) busy: usize,
    pub(super) queued: usize,
    pub(super) arrived: u64,
    pub(super) completed: u64,
    pub(super) busy_time: Duration,
    pub(super) schedulers: usize,
    pub(super) utilisation: f64,
    pub(super) run_queue: usize,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Resize(usize, Proposal),
    Reject(Proposal),
}

pub(super) struct Sizer {
    name: String,
    last: Sample,
    /// Whether the last sample, taken at the present size, had a backlog.
    had_backlog: bool,
    /// Growth has been rejected for this backlog, which is recorded only once.
    rejected: bool,
    /// The highest demand since `spare_since`.
    peak: f64,
    spare_since: Instant,
}

impl Sizer {
    pub(super) fn new(name: String, first: Sample) -> Self {
        Self {
            name,
            last: first,
            had_backlog: false,
            rejected: false,
            peak: 0.0,
            spare_since: first.at,
        }
    }

    pub(super) fn decide(&mut self, now: Sample, config: &Config) -> Option<Verdict> {
        let last = std::mem::replace(&mut self.last, now);
        let span = (now.at - last.at).as_secs_f64().max(1e-3);
        let worked = now.busy_time.saturating_sub(last.busy_time).as_secs_f64();
        // Jobs that outlast the span take at least that long.
        let service = match now.completed.saturating_sub(last.completed) {
            0 => span,
            jobs => worked / jobs as f64,
        };
        let wait = now.queued as f64 * service / now.workers.max(1) as f64;
        let has_backlog = wait > WAIT_GOAL.as_secs_f64();
        let is_sustained = std::mem::replace(&mut self.had_backlog, has_backlog) && has_backlog;
        self.rejected &= has_backlog;
        self.peak = self.peak.max(now.busy as f64).max((worked / span).min(now.workers as f64));
        let needed = ((self.peak * HEADROOM).ceil() as usize).max(now.min);

        let propose = |action, summary: String, workers: usize| Proposal {
            action,
            target: self.name.clone(),
            summary,
            evidence: figures([
                ("workers", now.workers as f64),
                ("busy", now.busy as f64),
                ("mailbox_depth", now.queued as f64),
                ("arrivals_per_second", now.arrived.saturating_sub(last.arrived) as f64 / span),
                ("utilisation", now.utilisation),
                ("run_queue", now.run_queue as f64),
            ]),
            predicted: figures([("workers", workers as f64)]),
        };
        let (name, workers, queued) = (&self.name, now.workers, now.queued);
        let verdict = if is_sustained && workers < now.max {
            let is_saturated = now.utilisation >= config.saturation;
            let useful =
                if is_saturated { now.schedulers * WORKERS_A_SCHEDULER } else { usize::MAX };
            let size = (workers + queued).min(workers * GROWTH_MAX).min(now.max).min(useful);
            if size > workers {
                self.had_backlog = false;
                let summary = format!(
                    "grow pool {name:?} from {workers} to {size} workers: {queued} jobs wait"
                );
                Some(Verdict::Resize(size, propose(Action::AddWorkers, summary, size)))
            } else {
                let summary = format!(
                    "keep pool {name:?} at {workers} workers: {queued} jobs wait, but the schedulers are saturated"
                );
                let proposal = propose(Action::AddWorkers, summary, workers);
                (!std::mem::replace(&mut self.rejected, true)).then_some(Verdict::Reject(proposal))
            }
        } else if has_backlog || needed >= workers {
            None
        } else if now.at - self.spare_since >= config.shrink_after {
            let summary = format!(
                "shrink pool {name:?} from {workers} to {needed} workers: at most {:.0} were busy",
                self.peak.ceil()
            );
            Some(Verdict::Resize(needed, propose(Action::RemoveWorkers, summary, needed)))
        } else {
            return None;
        };
        (self.peak, self.spare_since) = (0.0, now.at);
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(250);

    /// A pool of 20 ms jobs, and callers that each wait for their last one.
    struct Model {
        sample: Sample,
        sizer: Sizer,
        verdicts: Vec<Verdict>,
    }

    impl Model {
        fn new(utilisation: f64) -> Self {
            let sample = Sample {
                at: Instant::now(),
                min: 2,
                max: 256,
                workers: 2,
                busy: 0,
                queued: 0,
                arrived: 0,
                completed: 0,
                busy_time: Duration::ZERO,
                schedulers: 2,
                utilisation,
                run_queue: 0,
            };
            Self { sample, sizer: Sizer::new("jobs".into(), sample), verdicts: Vec::new() }
        }

        /// Returns the pool's size after `steps`.
        fn run(&mut self, callers: usize, steps: usize) -> usize {
            for _ in 0..steps {
                let sample = &mut self.sample;
                sample.busy = callers.min(sample.workers);
                sample.queued = callers - sample.busy;
                sample.at += STEP;
                sample.busy_time += STEP * sample.busy as u32;
                sample.completed = (sample.busy_time.as_millis() / 20) as u64;
                let verdict = self.sizer.decide(*sample, &Config::default());
                if let Some(Verdict::Resize(size, _)) = verdict {
                    sample.workers = size;
                }
                self.verdicts.extend(verdict);
            }
            self.sample.workers
        }
    }

    #[test]
    fn a_surge_is_met_within_two_seconds_and_the_size_then_holds() {
        let mut pool = Model::new(0.1);
        assert_eq!(pool.run(128, 8), 128);
        pool.verdicts.clear();
        pool.run(128, 1000);
        assert_eq!(pool.verdicts, []);
    }

    #[test]
    fn one_sample_is_no_evidence() {
        let mut pool = Model::new(0.1);
        pool.run(100, 1);
        assert_eq!(pool.run(1, 10), 2);
    }

    #[test]
    fn spare_workers_go_only_after_a_while_and_some_stay_as_headroom() {
        let mut pool = Model::new(0.1);
        pool.run(128, 8);
        assert_eq!(pool.run(40, 78), 128);
        assert_eq!(pool.run(40, 400), 50);
        assert_eq!(pool.run(0, 170), 2);
    }

    #[test]
    fn saturated_schedulers_get_no_more_workers_and_the_log_says_so_once() {
        let mut pool = Model::new(1.0);
        assert_eq!(pool.run(96, 100), 8);
        assert!(matches!(pool.verdicts[..], [Verdict::Resize(..), Verdict::Reject(_)]));
    }

    #[test]
    fn a_pool_stays_within_its_maximum() {
        assert_eq!(Model::new(0.1).run(10_000, 100), 256);
    }
}
