//! The rule that sizes servers behind one queue: a pool's workers, a stage's concurrency, or a
//! resource pool. Pure. Times are in seconds.
//!
//! It grows for a backlog at once, and for a rising load before there is one. It aims at more
//! servers than it insists on, by more than the noise of its measurements, so a steady load leaves
//! the size alone.

mod growth;
mod history;
mod model;

use std::time::Duration;

use tokio::time::Instant;

use self::{
    history::{History, SPAN_MIN, Window},
    model::Demand,
};
use super::{
    Action, Config,
    actor::FAST,
    decision::figures,
    gate::{Benefit, Proposal, number},
    governor::{Finding, Plan, Rule, Trial},
    streak::Streak,
};

/// The load is a mean over this many service times, which leaves it a few percent of noise…
const WINDOW_SERVICES: f64 = 40.0;

/// …and over no less and no more than this.
const WINDOW: (f64, f64) = (2.0, 20.0);

/// Servers are added when they would be busier than this…
const OCCUPANCY_MAX: f64 = 0.97;

/// …so that they are this much less busy.
const OCCUPANCY_BAND: f64 = 0.08;

/// At that occupancy, chance makes a longer queue in one sample of a hundred.
const QUEUE_BY_CHANCE: usize = 40;

/// Growth after a shrink, under much the same mean load, shows that the shrink went too far. For this
/// long, shrinks at that load leave more.
const RESERVE_FOR: Duration = Duration::from_secs(3600);

/// Loads within this factor are much the same.
const SAME_LOAD: f64 = 1.15;

/// How long a resize is held back, at first, after which a resource pool fell sick.
const SICK_HOLD: Duration = Duration::from_secs(60);

/// What is sized, in the words of its decisions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Pool,
    Stage,
    Resources,
}

impl Kind {
    /// To grow, and to shrink.
    fn actions(self) -> (Action, Action) {
        match self {
            Self::Pool => (Action::AddWorkers, Action::RemoveWorkers),
            Self::Stage => (Action::GrowStage, Action::ShrinkStage),
            Self::Resources => (Action::GrowResources, Action::ShrinkResources),
        }
    }

    /// The whole, its servers, and what waits for them.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::Pool => ["pool", "workers", "jobs"],
            Self::Stage => ["stage", "workers", "items"],
            Self::Resources => ["resource pool", "resources", "callers"],
        }
    }

    fn occupancy_max(self, config: &Config) -> f64 {
        if self == Self::Resources { config.resource_use } else { OCCUPANCY_MAX }
    }
}

/// Some servers at one moment.
#[derive(Debug, Clone)]
pub(super) struct Reading {
    pub(super) kind: Kind,
    pub(super) name: String,
    pub(super) min: usize,
    pub(super) max: usize,
    pub(super) size: usize,
    pub(super) queued: usize,
    /// This and the next two are sums since the start.
    pub(super) arrived: u64,
    pub(super) ended: u64,
    pub(super) busy_time: Duration,
    /// What they took of the schedulers since the last reading.
    pub(super) cpu_time: Duration,
    pub(super) schedulers: usize,
    /// It fails its health check, so its loans say nothing about its load.
    pub(super) is_sick: bool,
}

/// A new size, and how things stood before it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Resize {
    pub(super) size: usize,
    from: usize,
    before: Window,
    service: Option<f64>,
    /// The load that the size is meant for.
    load: f64,
    /// The jobs a second that the servers could do before, and should be able to after.
    capacity: (f64, f64),
}

/// For how long fewer would have done, and the loads of that time.
#[derive(Default)]
struct Spare {
    streak: Streak,
    samples: u32,
    mean: f64,
    peak: f64,
}

#[derive(Default)]
pub(super) struct Sizer {
    history: History,
    /// The last reading's time, size and busy time.
    last: Option<(Instant, usize, Duration)>,
    resized_at: Option<Instant>,
    /// The latest service time that was measured.
    service: Option<f64>,
    backlog: Streak,
    spare: Spare,
    /// The load that it last shrank for, unless it has grown since.
    shrunk_for: Option<f64>,
    /// What shrinks leave beyond the model, at what load, and since when.
    reserve: Option<(usize, f64, Instant)>,
    /// When growth last failed to help, and at what service time.
    failure: Option<(Instant, f64)>,
}

impl Sizer {
    /// Jobs that have not ended take at least as long as they have run.
    fn service_or_more(&self) -> f64 {
        let so_far = self
            .history
            .measured()
            .map_or(0.0, |it| it.busy * it.span / (it.jobs + it.busy).max(1.0));
        self.service.unwrap_or(SPAN_MIN).max(so_far)
    }

    /// The longest wait that leaves the latency goal met, or else only doubles a job's time.
    fn wait_max(&self, config: &Config) -> f64 {
        let service = self.service_or_more();
        (config.latency.as_secs_f64() - service).max(service)
    }

    /// The window over which the load is measured.
    fn span(&self) -> f64 {
        (self.service.unwrap_or(0.0) * WINDOW_SERVICES).clamp(WINDOW.0, WINDOW.1)
    }

    /// The size to aim at for `load`.
    fn aim(&self, load: f64, reading: &Reading, config: &Config) -> usize {
        let demand = Demand { load, service: self.service_or_more() };
        let occupancy = reading.kind.occupancy_max(config) - OCCUPANCY_BAND;
        demand.servers(occupancy, self.wait_max(config) / 2.0, reading.max + 1).max(reading.min)
    }

    /// The jobs a second that `size` servers could do, on the schedulers that there are.
    fn capacity(&self, size: usize, reading: &Reading) -> f64 {
        let measured = self.history.measured().filter(|it| it.service().is_some());
        let by_cpu =
            measured.map(|it| it.throughput * (reading.schedulers as f64 / it.cpu).max(1.0));
        (size as f64 / self.service_or_more()).min(by_cpu.unwrap_or(f64::INFINITY))
    }

    fn reserve_at(&self, load: f64) -> usize {
        let reserve =
            self.reserve.filter(|&(_, then, _)| load.max(then) < load.min(then) * SAME_LOAD);
        reserve.map_or(0, |(reserve, ..)| reserve)
    }

    fn note_resize(&mut self, (from, to): (usize, usize), at: Instant) {
        let load = self.history.whole().map_or(f64::MAX, |it| it.load());
        if to < from {
            self.shrunk_for = Some(self.spare.mean);
        } else if self.shrunk_for.take().is_some_and(|then| load < then * SAME_LOAD) {
            self.reserve = Some((self.reserve_at(load) + from.div_ceil(16), load, at));
        }
        self.history.settle(1);
        self.resized_at = Some(at);
        self.backlog.reset();
        self.spare = Spare::default();
    }

    /// The size to aim at for the mean load while there were spare ones, and enough for its peak.
    fn enough(&self, reading: &Reading, config: &Config) -> usize {
        let for_peak = (self.spare.peak / reading.kind.occupancy_max(config)).ceil() as usize;
        let reserve = self.reserve_at(self.spare.mean);
        // Sooner or later chance makes the mean low, and the size would stay where that puts it.
        let span = f64::from(self.spare.samples) * FAST.as_secs_f64() + self.span();
        let error = (self.spare.mean * self.service.unwrap_or(0.0) / span).sqrt();
        (self.aim(self.spare.mean + error, reading, config) + reserve).max(for_peak)
    }

    fn shrink(&self, reading: &Reading, config: &Config) -> Option<Plan<Resize>> {
        let &Reading { kind, size: from, .. } = reading;
        let load = self.spare.peak;
        let signal = self.spare.streak.sustained(config.shrink_after)?;
        let size = Some(self.enough(reading, config)).filter(|&size| size < from)?;
        let before = self.history.last(|it| it.span >= self.span()).or(self.history.whole())?;
        let [whole, servers, _] = kind.words();
        let text = format!(
            "shrink {whole} {:?} from {from} to {size} {servers}: for {} s the load has needed at most {}",
            reading.name,
            signal.held.as_secs(),
            number(load),
        );
        let wait =
            Demand { load: self.spare.mean, service: self.service_or_more() }.mean_wait(size);
        let proposal = Proposal::new(kind.actions().1, &reading.name, signal, text)
            .seeing([("peak_load", load), ("jobs_per_second", before.throughput)])
            .predicting([("jobs_per_second", before.throughput), ("wait_ms", wait * 1e3)])
            .expecting(Benefit::less(servers, from as f64, size as f64));
        let service = self.service;
        let capacity = (0.0, 0.0);
        Some((proposal, Some(Resize { size, from, before, service, load, capacity })))
    }

    fn review_shrink(
        &self,
        trial: &Trial<Resize>,
        reading: &Reading,
        config: &Config,
    ) -> Option<Finding<Resize>> {
        let change = trial.change;
        let after = self.history.whole()?;
        let is_backed_up = self.backlog.sustained(Duration::ZERO).is_some();
        let span = self.span().min(config.shrink_after.as_secs_f64()).max(SPAN_MIN);
        if !is_backed_up && after.span < span {
            return None;
        }
        let wait = Window::mean_wait;
        let has_suffered =
            wait(&after) > (self.wait_max(config) / 2.0).max(1.5 * wait(&change.before));
        let has_risen =
            after.load() > change.load * (1.05 + 2.0 / (after.arrivals * after.span).sqrt());
        let finding = match has_suffered && !has_risen {
            true => {
                let reason = format!(
                    "the wait rose to {} ms under no more load",
                    number(wait(&after) * 1e3)
                );
                let undo = Resize { size: change.from, ..change };
                trial.failed(reading.size as f64, reason, Some(undo), config.shrink_after * 2)
            }
            false => trial.helped(reading.size as f64),
        };
        Some(finding.seeing(figures([
            ("jobs_per_second", after.throughput),
            ("wait_ms", wait(&after) * 1e3),
        ])))
    }
}

impl Rule for Sizer {
    type Snapshot = Reading;
    type Change = Resize;

    fn observe(&mut self, reading: &Reading, config: &Config, now: Instant) {
        if reading.is_sick {
            *self = Self::default();
            return;
        }
        // Others have taken the name.
        if self.last.is_some_and(|(_, _, busy_time)| reading.busy_time < busy_time) {
            *self = Self::default();
        }
        self.history.push(reading, now);
        let last = self.last.replace((now, reading.size, reading.busy_time));
        if let Some((at, size, _)) = last.filter(|(_, size, _)| *size != reading.size) {
            self.note_resize((size, reading.size), at);
        }
        // Until the jobs that began before a change have ended, the counts say little.
        let settling = self.service.unwrap_or(0.0).min(WINDOW.1);
        if self.resized_at.is_some_and(|at| (now - at).as_secs_f64() < settling + 0.125) {
            self.history.settle(0);
        }
        self.service = self.history.measured().and_then(|it| it.service()).or(self.service);

        let wait = reading.queued as f64 / self.capacity(reading.size, reading);
        self.backlog
            .note_strictly(wait > self.wait_max(config) || reading.queued > QUEUE_BY_CHANCE, now);

        let span = self.span().min(config.shrink_after.as_secs_f64()).max(SPAN_MIN);
        let recent = self.history.last(|it| it.span >= span).or(self.history.whole());
        let Some(recent) = recent.filter(|it| it.span >= span / 2.0) else { return };
        let load = recent.load();
        let spare = &mut self.spare;
        spare.samples = spare.samples.saturating_add(1);
        spare.mean += (load - spare.mean) / f64::from(spare.samples);
        spare.peak = spare.peak.max(load);
        match reading.size > reading.min && self.enough(reading, config) < reading.size {
            true => self.spare.streak.note(true, now),
            false => self.spare = Spare::default(),
        }
        self.reserve.take_if(|(.., since)| now - *since > RESERVE_FOR);
    }

    fn propose(&self, reading: &Reading, config: &Config) -> Vec<Plan<Resize>> {
        if reading.is_sick {
            return Vec::new();
        }
        let mut plans = self.grow(reading, config);
        plans.extend(self.shrink(reading, config));
        plans
    }

    fn review(
        &mut self,
        trial: &mut Trial<Resize>,
        reading: &Reading,
        config: &Config,
    ) -> Option<Finding<Resize>> {
        let Resize { size, from, .. } = trial.change;
        if reading.size != size {
            let reason = format!("something else has set the size to {}", reading.size);
            return Some(trial.failed(f64::NAN, reason, None, Duration::from_secs(1)));
        }
        if reading.is_sick {
            let undo = (size > from).then_some(Resize { size: from, ..trial.change });
            return Some(trial.failed(f64::NAN, "it has failed its health check", undo, SICK_HOLD));
        }
        match size > from {
            true => self.review_growth(trial, reading),
            false => self.review_shrink(trial, reading, config),
        }
    }
}
