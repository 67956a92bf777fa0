//! When servers are removed, and whether that has hurt.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    history::SPAN_MIN,
    model::Demand,
    sample::{QueueSample, SIZING_INTERVAL, Wording},
    state::{Capacity, Reserve, Resize, SizingRule, Surplus},
};
use crate::architect::{
    Config,
    proposal::{Benefit, Candidate, Proposal, number},
    rule::{Review, Trial},
};

/// Growth after a shrink, under much the same mean load, shows that the shrink went too far. For
/// this long, shrinks at that load leave more.
const RESERVE_FOR: Duration = Duration::from_secs(3600);

/// Loads within this factor are much the same.
const SAME_LOAD: f64 = 1.15;

impl SizingRule {
    /// Starts measuring afresh after the size has changed, whoever has changed it.
    pub(super) fn observe_resize(&mut self, from: usize, to: usize, at: Instant) {
        let load = self.history.whole().map_or(f64::MAX, |it| it.load());
        if to < from {
            self.shrunk_for = Some(self.surplus.mean);
        } else if self.shrunk_for.take().is_some_and(|then| load < then * SAME_LOAD) {
            let servers = self.reserve_at(load) + from.div_ceil(16);
            self.reserve = Some(Reserve { servers, load, since: at });
        }
        self.history.settle(1);
        self.resized_at = Some(at);
        self.backlog.reset();
        self.surplus = Surplus::default();
    }

    /// Tracks for how long fewer servers would have done.
    pub(super) fn observe_surplus(&mut self, sample: &QueueSample, config: &Config, now: Instant) {
        let span = self.shrink_span(config);
        let recent = self.history.last(|it| it.span >= span).or(self.history.whole());
        let Some(recent) = recent.filter(|it| it.span >= span / 2.0) else { return };
        let load = recent.load();
        let surplus = &mut self.surplus;
        surplus.samples = surplus.samples.saturating_add(1);
        surplus.mean += (load - surplus.mean) / f64::from(surplus.samples);
        surplus.peak = surplus.peak.max(load);
        match sample.size > sample.min && self.enough(sample, config) < sample.size {
            true => self.surplus.tracker.record(true, now),
            false => self.surplus = Surplus::default(),
        }
        self.reserve.take_if(|it| now - it.since > RESERVE_FOR);
    }

    /// The window over which the load is measured for a shrink.
    fn shrink_span(&self, config: &Config) -> f64 {
        self.span().min(config.shrink_after.as_secs_f64()).max(SPAN_MIN)
    }

    fn reserve_at(&self, load: f64) -> usize {
        let reserve = self.reserve.filter(|it| load.max(it.load) < load.min(it.load) * SAME_LOAD);
        reserve.map_or(0, |it| it.servers)
    }

    /// The size to aim at for the mean load while there were spare ones, and enough for its peak.
    fn enough(&self, sample: &QueueSample, config: &Config) -> usize {
        let for_peak = (self.surplus.peak / sample.kind.occupancy_max(config)).ceil() as usize;
        let reserve = self.reserve_at(self.surplus.mean);
        // Sooner or later chance makes the mean low, and the size would stay where that puts it.
        let span = f64::from(self.surplus.samples) * SIZING_INTERVAL.as_secs_f64() + self.span();
        let error = (self.surplus.mean * self.service.unwrap_or(0.0) / span).sqrt();
        (self.aim(self.surplus.mean + error, sample, config) + reserve).max(for_peak)
    }

    pub(super) fn shrink(
        &self,
        sample: &QueueSample,
        config: &Config,
    ) -> Option<Candidate<Resize>> {
        let &QueueSample { kind, size: from, .. } = sample;
        let load = self.surplus.peak;
        let signal = self.surplus.tracker.sustained(config.shrink_after)?;
        let size = Some(self.enough(sample, config)).filter(|&size| size < from)?;
        let before = self.history.last(|it| it.span >= self.span()).or(self.history.whole())?;
        let Wording { shrink, whole, servers, .. } = kind.wording();
        let text = format!(
            "shrink {whole} {:?} from {from} to {size} {servers}: for {} s the load has needed at \
             most {}",
            sample.name,
            signal.held.as_secs(),
            number(load),
        );
        let wait =
            Demand { load: self.surplus.mean, service: self.service_or_more() }.mean_wait(size);
        let proposal = Proposal::new(shrink, &sample.name, signal, text)
            .seeing(&[("peak_load", load), ("jobs_per_second", before.throughput)])
            .predicting(&[("jobs_per_second", before.throughput), ("wait_ms", wait * 1e3)])
            .expecting(Benefit::less(servers, from as f64, size as f64));
        let service = self.service;
        // Only growth is judged by the capacities.
        Some(proposal.by(Resize {
            size,
            from,
            before,
            service,
            load,
            capacity: Capacity::default(),
        }))
    }

    pub(super) fn review_shrink(
        &self,
        trial: &Trial<Resize>,
        sample: &QueueSample,
        config: &Config,
    ) -> Review<Resize> {
        let change = trial.change;
        let after = self.history.whole()?;
        let is_backed_up = self.backlog.sustained(Duration::ZERO).is_some();
        if !is_backed_up && after.span < self.shrink_span(config) {
            return None;
        }
        let wait = after.mean_wait();
        let has_suffered =
            wait > (self.wait_max(config) / 2.0).max(1.5 * change.before.mean_wait());
        let has_risen =
            after.load() > change.load * (1.05 + 2.0 / (after.arrivals * after.span).sqrt());
        let result = match has_suffered && !has_risen {
            true => {
                let reason =
                    format!("the wait rose to {} ms under no more load", number(wait * 1e3));
                let undo = Resize { size: change.from, ..change };
                trial.failed(sample.size as f64, &reason, Some(undo), config.shrink_after * 2)
            }
            false => trial.helped(sample.size as f64),
        };
        Some(result.seeing(&[("jobs_per_second", after.throughput), ("wait_ms", wait * 1e3)]))
    }
}
