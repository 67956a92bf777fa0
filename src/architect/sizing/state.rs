//! What the sizing rule remembers of one queue, and the estimates that growth and shrinking share.

use tokio::time::Instant;

use super::{
    history::{History, SPAN_MIN, Window},
    model::Demand,
    sample::QueueSample,
};
use crate::architect::{Config, condition::ConditionTracker};

/// The load is a mean over this many service times, which leaves it a few percent of noise…
const WINDOW_SERVICES: f64 = 40.0;

/// …and over no less and no more than this.
pub(super) const WINDOW_MIN: f64 = 2.0;
pub(super) const WINDOW_MAX: f64 = 20.0;

/// Servers are added until their occupancy is this far below its limit.
const OCCUPANCY_BAND: f64 = 0.08;

/// At the highest occupancy, chance makes a longer queue in one sample of a hundred.
pub(super) const QUEUE_BY_CHANCE: usize = 40;

/// A new size, and how things stood before it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Resize {
    pub(crate) size: usize,
    pub(super) from: usize,
    pub(super) before: Window,
    pub(super) service: Option<f64>,
    /// The load that the size is meant for.
    pub(super) load: f64,
    pub(super) capacity: Capacity,
}

/// The jobs a second that the servers could do before a resize, and should be able to after.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Capacity {
    pub(super) before: f64,
    pub(super) after: f64,
}

/// For how long fewer servers would have done, and the loads of that time.
#[derive(Default)]
pub(super) struct Surplus {
    pub(super) tracker: ConditionTracker,
    pub(super) samples: u32,
    pub(super) mean: f64,
    pub(super) peak: f64,
}

/// The servers that shrinks at about this load leave beyond what the model asks for.
#[derive(Clone, Copy)]
pub(super) struct Reserve {
    pub(super) servers: usize,
    pub(super) load: f64,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(crate) struct SizingRule {
    pub(super) history: History,
    pub(super) resized_at: Option<Instant>,
    /// The latest service time that was measured.
    pub(super) service: Option<f64>,
    pub(super) backlog: ConditionTracker,
    pub(super) surplus: Surplus,
    /// The load that it last shrank for, unless it has grown since.
    pub(super) shrunk_for: Option<f64>,
    pub(super) reserve: Option<Reserve>,
    /// When growth last failed to help, and at what service time.
    pub(super) failure: Option<(Instant, f64)>,
}

impl SizingRule {
    /// Jobs that have not ended take at least as long as they have run.
    pub(super) fn service_or_more(&self) -> f64 {
        let run_time = |it: Window| it.busy * it.span / (it.jobs + it.busy).max(1.0);
        let so_far = self.history.measured().map_or(0.0, run_time);
        self.service.unwrap_or(SPAN_MIN).max(so_far)
    }

    /// The longest wait that leaves the latency goal met, or else only doubles a job's time.
    pub(super) fn wait_max(&self, config: &Config) -> f64 {
        let service = self.service_or_more();
        (config.latency.as_secs_f64() - service).max(service)
    }

    /// The window over which the load is measured.
    pub(super) fn span(&self) -> f64 {
        (self.service.unwrap_or(0.0) * WINDOW_SERVICES).clamp(WINDOW_MIN, WINDOW_MAX)
    }

    /// The size to aim at for `load`.
    pub(super) fn aim(&self, load: f64, sample: &QueueSample, config: &Config) -> usize {
        let demand = Demand { load, service: self.service_or_more() };
        let occupancy = sample.kind.occupancy_max(config) - OCCUPANCY_BAND;
        demand.servers(occupancy, self.wait_max(config) / 2.0, sample.max + 1).max(sample.min)
    }

    /// The jobs a second that `size` servers could do, on the schedulers that there are.
    pub(super) fn capacity(&self, size: usize, sample: &QueueSample) -> f64 {
        let measured = self.history.measured().filter(|it| it.service().is_some());
        let by_cpu =
            measured.map(|it| it.throughput * (sample.schedulers as f64 / it.cpu).max(1.0));
        (size as f64 / self.service_or_more()).min(by_cpu.unwrap_or(f64::INFINITY))
    }
}
