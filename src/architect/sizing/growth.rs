//! When servers are added, what that should bring, and whether it did.

use std::time::Duration;

use super::{
    history::{JOBS_MIN, SPAN_MIN, Window},
    model::Demand,
    sample::{QueueSample, ServerKind, Wording},
    state::{Capacity, QUEUE_BY_CHANCE, Resize, SizingRule, WINDOW_MIN},
};
use crate::architect::{
    Action, Config,
    proposal::{Benefit, Candidate, LoadSignal, Proposal, SafetyCheck, number, percent},
    rule::{Review, Trial},
};

/// The time within which added servers should have cleared a backlog.
const CLEAR_WITHIN: f64 = 0.1;

/// A backlog that falls fast enough to be gone within this needs no more servers.
const CLEARS_ITSELF_WITHIN: f64 = 1.0;

/// A backlog at most quadruples the size in one step, so that each step is checked before the next…
const STEP_MAX: usize = 4;

/// …and after a step that did not help, adds half for this long.
const CAUTIOUS_FOR: Duration = Duration::from_secs(1200);

/// Less than this gain in throughput or in wait is within the noise of its measurement.
const GAIN_MIN: f64 = 0.1;

/// The share of the predicted gain in capacity that must show.
const REACHED_MIN: f64 = 0.5;

/// A stall of the machine can look like a failure, so the first new try comes soon.
const FIRST_COOLDOWN: Duration = Duration::from_secs(2);

/// Why more servers are wanted.
struct GrowthNeed {
    signal: LoadSignal,
    window: Window,
    /// The load that is expected.
    load: f64,
    cause: String,
}

impl SizingRule {
    pub(super) fn grow(&self, sample: &QueueSample, config: &Config) -> Vec<Candidate<Resize>> {
        // A backlog that has just begun will soon say more than means that are mostly from before
        // it.
        let need = match self.backlog.is_active() {
            true => self.backlog_need(sample),
            false => self.load_need(sample, config),
        };
        let Some(need) = need else { return Vec::new() };
        let is_at_limit = sample.size == sample.max || self.is_cautious();
        let advice = (sample.kind == ServerKind::Resources && is_at_limit).then(|| {
            let text = format!(
                "add a replica behind resource pool {:?}: {}, and a size above {} is not allowed \
                 or did not help",
                sample.name, need.cause, sample.size
            );
            let proposal = Proposal::new(Action::AdviseReplica, &sample.name, need.signal, text);
            let Window { busy, queued, .. } = need.window;
            proposal.seeing(&[("in_use", busy), ("waiting", queued)]).into_advice()
        });
        self.growth_for(&need, sample, config).into_iter().chain(advice).collect()
    }

    fn backlog_need(&self, sample: &QueueSample) -> Option<GrowthNeed> {
        let held_min = match self.service {
            // Without a service time to check against, further steps come more slowly.
            None => f64::from(self.resized_at.is_some()),
            Some(_) if sample.queued > QUEUE_BY_CHANCE => 0.0,
            // A queue that chance has made lasts for about one job.
            Some(service) => (3.0 * service).min(WINDOW_MIN),
        };
        let signal = self.backlog.sustained(Duration::from_secs_f64(held_min))?;
        let window = self.history.last(|it| it.span >= SPAN_MIN)?;
        // The last sample alone shows whether the queue still grows.
        let Window { arrivals, throughput, .. } = self.history.last(|_| true)?;
        if (throughput - arrivals) * CLEARS_ITSELF_WITHIN > sample.queued as f64 {
            return None;
        }
        let rate = window.arrivals.min(window.throughput + arrivals - throughput).max(0.0);
        let window = Window { arrivals: window.throughput + arrivals - throughput, ..window };
        let cause = format!("{} {} wait", sample.queued, sample.kind.wording().waiting);
        let window = Window { queued: sample.queued as f64, is_saturated: true, ..window };
        Some(GrowthNeed { signal, window, load: rate * self.service.unwrap_or(0.0), cause })
    }

    fn load_need(&self, sample: &QueueSample, config: &Config) -> Option<GrowthNeed> {
        let service = self.service?;
        let span = self.span();
        let window = self.history.last(|it| it.span >= span)?;
        // From the middle of the window until a next step could be checked.
        let rise = self.history.rise(span * 5.0).map_or(0.0, |rise| rise * span * 2.0);
        let load = window.load() * (1.0 + (rise / window.arrivals.max(1.0)).min(0.5));
        let size = sample.size as f64;
        let wait_max = self.wait_max(config);
        let occupancy = sample.kind.occupancy_max(config);
        let is_short = match sample.kind {
            _ if window.mean_wait() > wait_max / 2.0 => true,
            _ if rise > 0.0 => {
                Demand { load, service }.servers(occupancy, wait_max, sample.size + 1) > sample.size
            }
            ServerKind::Resources => window.busy > occupancy * size,
            ServerKind::Pool | ServerKind::Stage => {
                let surely = load * (1.0 - 2.0 / window.jobs.sqrt());
                surely > occupancy * size || (window.is_saturated && window.busy > 0.99 * size)
            }
        };
        if !is_short {
            return None;
        }
        let busy = percent(window.busy / sample.size as f64);
        let trend = if rise > 0.0 { " and rising" } else { "" };
        let cause = format!(
            "they are {busy} busy, with {} arrivals a second{trend}",
            number(window.arrivals)
        );
        let held = Duration::from_secs_f64(window.span);
        let held_min = Duration::from_secs_f64(span);
        let signal = LoadSignal { held, held_min, samples: window.samples, samples_min: 2 };
        Some(GrowthNeed { signal, window, load, cause })
    }

    /// Whether growth has lately failed to help jobs like the present ones.
    fn is_cautious(&self) -> bool {
        let now = self.history.latest().map(|it| it.at);
        let service = self.service_or_more();
        self.failure.zip(now).is_some_and(|((at, then), now)| {
            now - at < CAUTIOUS_FOR && then.max(service) < 2.0 * then.min(service)
        })
    }

    fn growth_for(
        &self,
        need: &GrowthNeed,
        sample: &QueueSample,
        config: &Config,
    ) -> Option<Candidate<Resize>> {
        let &QueueSample { kind, size: from, .. } = sample;
        let &GrowthNeed { window, load, .. } = need;
        let service = self.service_or_more();
        let aim = self.aim(load.max(window.busy), sample, config);
        // A queue that comes and goes is chance, unless it misses the goal: then jobs come in
        // bursts.
        let is_lasting = window.is_saturated || window.mean_wait() > self.wait_max(config);
        let clear_within = if is_lasting { CLEAR_WITHIN } else { self.span() };
        // A long queue may get a server for each job, and a short one, which may be chance, half.
        let share_max = if sample.queued > QUEUE_BY_CHANCE { 1.0 } else { 0.5 };
        let wanted = aim + (window.queued * (service / clear_within).min(share_max)) as usize;
        let step =
            if self.is_cautious() { from + from.div_ceil(2) } else { aim.max(from * STEP_MAX) };
        // Beyond this many, they would only take turns on the schedulers.
        let useful = (self.capacity(usize::MAX, sample) * service * 1.1).ceil() as usize;
        let size = wanted.min(step).min(useful.max(from + 1)).min(sample.max.max(from + 1));
        if size <= from {
            return None;
        }

        let is_saturated = window.is_saturated && self.service.is_some();
        let measured = self.history.measured().filter(|it| is_saturated && it.is_saturated);
        let measured = measured.filter(|it| it.service().is_some());
        let before = measured.map_or(self.capacity(from, sample), |it| it.throughput);
        let capacity = Capacity { before, after: self.capacity(size, sample) };
        // A queue that stands still is of callers who wait for their replies, and then send again.
        let is_standing =
            (window.arrivals - window.throughput).abs() * SPAN_MIN < 0.2 * window.queued;
        let demand = match window.is_saturated && is_standing {
            true => (window.busy + window.queued) / service,
            false => load / service + window.queued / (2.0 * SPAN_MIN).max(service),
        };
        let throughput = demand.min(capacity.after);
        let wait = |capacity: f64| {
            let servers = (capacity * service).round() as usize;
            Demand { load, service }.wait_after(self.span(), servers) * 1e3
        };
        let is_cpu_bound = capacity.after < before * (1.0 + GAIN_MIN) && size >= useful;
        // The last step up to the maximum may be a small one.
        let gain_min = if is_cpu_bound {
            GAIN_MIN
        } else {
            GAIN_MIN.min((size - from) as f64 / from as f64 / 2.0)
        };
        let benefit = if self.service.is_none() {
            let running = (size as f64).min(from as f64 + window.queued);
            Benefit::more("jobs_running", from as f64, running)
        } else if is_cpu_bound || (is_saturated && demand >= before * (1.0 + GAIN_MIN)) {
            Benefit::more("jobs_per_second", before, capacity.after.min(demand.max(before)))
                .by_at_least(gain_min)
        } else {
            let before = wait(capacity.before).max(window.mean_wait() * 1e3);
            Benefit::less("wait_ms", before, wait(capacity.after)).by_at_least(GAIN_MIN)
        };

        let Wording { grow, whole, servers, .. } = kind.wording();
        let limit = match is_cpu_bound {
            true => format!(", but their work already fills all {} schedulers", sample.schedulers),
            false => String::new(),
        };
        let text = format!(
            "grow {whole} {:?} from {from} to {size} {servers}: {}{limit}",
            sample.name, need.cause
        );
        let mut proposal = Proposal::new(grow, &sample.name, need.signal, text)
            .seeing(&[
                (servers, from as f64),
                ("busy", window.busy),
                ("mailbox_depth", sample.queued as f64),
                ("arrivals_per_second", window.arrivals),
                ("jobs_per_second", window.throughput),
                ("service_ms", self.service.map_or(f64::NAN, |it| it * 1e3)),
                ("schedulers_used", window.cpu),
            ])
            .requiring(SafetyCheck::count_at_most("its size", size, sample.max))
            .predicting(&[
                (servers, size as f64),
                ("jobs_per_second", self.service.map_or(f64::NAN, |_| throughput)),
            ])
            .expecting(benefit);
        proposal.regime = self.service.unwrap_or(0.0);
        let service = self.service;
        Some(proposal.by(Resize { size, from, before: window, service, load, capacity }))
    }

    /// Capacity is compared, not throughput, which also follows the load. While jobs wait the two
    /// are the same. Otherwise it is what the servers could do at their present service time, which
    /// rises if they only wait for something else.
    pub(super) fn review_growth(
        &mut self,
        trial: &Trial<Resize>,
        sample: &QueueSample,
    ) -> Review<Resize> {
        let Resize { size, from, service, capacity, .. } = trial.change;
        let after =
            self.history.whole().filter(|it| it.span >= SPAN_MIN.max(service.unwrap_or(0.0)))?;
        let observed = &[
            (sample.kind.wording().servers, size as f64),
            ("jobs_per_second", after.throughput),
            ("service_ms", after.service().map_or(f64::NAN, |it| it * 1e3)),
        ];
        let figure = match trial.benefit.figure {
            "jobs_running" => after.busy,
            "wait_ms" => after.mean_wait() * 1e3,
            _ => after.throughput,
        };
        let is_full = after.is_saturated || after.busy >= size as f64 * 0.95;
        let possible = after.throughput * if is_full { 1.0 } else { size as f64 / after.busy };
        let has_helped = match service {
            None => !after.is_saturated || trial.benefit.share_reached(after.busy) >= REACHED_MIN,
            Some(_) => {
                let reached =
                    Benefit::more("", capacity.before, capacity.after).share_reached(possible);
                // A small step drowns in the noise of a few jobs.
                let noise = 2.0 * (1.0 / after.jobs + 1.0 / JOBS_MIN).sqrt();
                let is_near =
                    !after.is_saturated && possible >= capacity.after * (1.0 - noise.min(0.3));
                let has_load_gone = after.jobs == 0.0 && after.busy + after.queued < 0.5;
                reached >= REACHED_MIN || is_near || has_load_gone
            }
        };
        if has_helped {
            self.failure = None;
            let mut result = trial.helped(figure).seeing(observed);
            let is_as_expected =
                trial.benefit.share_reached(figure) >= 0.75 || !possible.is_finite();
            if !is_as_expected && service.is_some() {
                result.reason = format!(
                    "arrivals went to {} a second, and what they can do from {} to {}",
                    number(after.arrivals),
                    number(capacity.before),
                    number(possible)
                );
            }
            return Some(result);
        }
        let service = service.unwrap_or(SPAN_MIN);
        let is_sure =
            after.span >= 1.0 && after.jobs >= 100.0 || after.span >= (6.0 * service).max(2.0);
        if !is_sure {
            return None;
        }
        self.failure = self.history.latest().map(|it| (it.at, service));
        // Those that the throughput has needed can stay.
        let has_gained = after.throughput > capacity.before * (1.0 + 2.0 * GAIN_MIN);
        let kept = if has_gained { (after.throughput * service).round() as usize } else { from };
        let undo = Resize { size: kept.clamp(from, size), ..trial.change };
        let reason = format!(
            "jobs per second went to {}, so something else limits them; back to {}",
            number(after.throughput),
            undo.size
        );
        Some(trial.failed(figure, &reason, Some(undo), FIRST_COOLDOWN).seeing(observed))
    }
}
