//! The rule that sizes servers behind one queue: a pool's workers, a stage's concurrency, or a
//! resource pool. Pure. Times are in seconds.
//!
//! It grows for a backlog at once, and for a rising load before there is one. It aims at more
//! servers than it insists on, by more than the noise of its measurements, so a steady load leaves
//! the size alone.

mod growth;
mod history;
mod model;
mod sample;
mod shrink;
mod state;

use std::time::Duration;

use tokio::time::Instant;

use self::state::{QUEUE_BY_CHANCE, Resize, WINDOW_MAX};
pub(super) use self::{
    sample::{QueueSample, SIZING_INTERVAL, ServerKind},
    state::SizingRule,
};
use super::{
    Config,
    proposal::Candidate,
    rule::{Review, Rule, Trial},
};

/// The first cooldown of a resize after which a resource pool failed its health check.
const SICK_COOLDOWN: Duration = Duration::from_secs(60);

impl Rule for SizingRule {
    type Sample = QueueSample;
    type Change = Resize;

    fn observe(&mut self, sample: &QueueSample, config: &Config, now: Instant) {
        if sample.is_sick {
            *self = Self::default();
            return;
        }
        // Time that runs backwards means that new servers have taken the name.
        if self.history.latest().is_some_and(|it| sample.busy_time.as_secs_f64() < it.busy) {
            *self = Self::default();
        }
        let last = self.history.latest();
        self.history.push(sample, now);
        if let Some(last) = last.filter(|last| last.size != sample.size) {
            self.observe_resize(last.size, sample.size, last.at);
        }
        // Until the jobs that began before a change have ended, the counts say little.
        let settling = self.service.unwrap_or(0.0).min(WINDOW_MAX);
        if self.resized_at.is_some_and(|at| (now - at).as_secs_f64() < settling + 0.125) {
            self.history.settle(0);
        }
        self.service = self.history.measured().and_then(|it| it.service()).or(self.service);

        let wait = sample.queued as f64 / self.capacity(sample.size, sample);
        let is_backed_up = wait > self.wait_max(config) || sample.queued > QUEUE_BY_CHANCE;
        self.backlog.record_strictly(is_backed_up, now);
        self.observe_surplus(sample, config, now);
    }

    fn propose(&self, sample: &QueueSample, config: &Config) -> Vec<Candidate<Resize>> {
        if sample.is_sick {
            return Vec::new();
        }
        let mut candidates = self.grow(sample, config);
        candidates.extend(self.shrink(sample, config));
        candidates
    }

    fn review(
        &mut self,
        trial: &mut Trial<Resize>,
        sample: &QueueSample,
        config: &Config,
    ) -> Review<Resize> {
        let Resize { size, from, .. } = trial.change;
        if sample.size != size {
            let reason = format!("something else has set the size to {}", sample.size);
            return Some(trial.failed(f64::NAN, &reason, None, Duration::from_secs(1)));
        }
        if sample.is_sick {
            let undo = (size > from).then_some(Resize { size: from, ..trial.change });
            return Some(trial.failed(
                f64::NAN,
                "it has failed its health check",
                undo,
                SICK_COOLDOWN,
            ));
        }
        match size > from {
            true => self.review_growth(trial, sample),
            false => self.review_shrink(trial, sample, config),
        }
    }
}
