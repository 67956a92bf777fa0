//! When servers are added, what that should bring, and whether it did.

use std::time::Duration;

use super::{
    Kind, QUEUE_BY_CHANCE, Reading, Resize, Sizer, WINDOW,
    history::{JOBS_MIN, SPAN_MIN, Window},
    model::Demand,
};
use crate::architect::{
    Action, Config,
    decision::figures,
    gate::{Benefit, Guard, Proposal, Signal, number, percent},
    governor::{Finding, Plan, Trial},
};

/// The time within which added servers should have cleared a backlog.
const DRAIN: f64 = 0.1;

/// One that is falling fast enough to be gone within this needs none.
const DRAINS_ITSELF: f64 = 1.0;

/// A backlog at most quadruples the size in one step, so that each step is checked before the next…
const STEP_MAX: usize = 4;

/// …and after a step that did not help, adds half for this long.
const WARY_FOR: Duration = Duration::from_secs(1200);

/// Less than this gain in throughput or in wait is within the noise of its measurement.
const GAIN_MIN: f64 = 0.1;

/// The share of the predicted gain in capacity that must show.
const REACHED_MIN: f64 = 0.5;

/// A stall of the machine can look like a failure, so the first new try comes soon.
const FIRST_HOLD: Duration = Duration::from_secs(2);

/// Why more servers are wanted.
struct Need {
    signal: Signal,
    window: Window,
    /// The load that is expected.
    load: f64,
    cause: String,
}

impl Sizer {
    pub(super) fn grow(&self, reading: &Reading, config: &Config) -> Vec<Plan<Resize>> {
        // A backlog that has just begun will soon say more than means that are mostly from before it.
        let need = match self.backlog.is_broken() {
            true => self.load_need(reading, config),
            false => self.backlog_need(reading),
        };
        let Some(need) = need else { return Vec::new() };
        let is_at_limit = reading.size == reading.max || self.is_wary();
        let advice = (reading.kind == Kind::Resources && is_at_limit).then(|| {
            let text = format!(
                "add a replica behind resource pool {:?}: {}, and a size above {} is not allowed or did not help",
                reading.name, need.cause, reading.size
            );
            let proposal = Proposal::new(Action::AdviseReplica, &reading.name, need.signal, text);
            (proposal.seeing([("in_use", need.window.busy), ("waiting", need.window.queued)]), None)
        });
        self.plan(&need, reading, config).into_iter().chain(advice).collect()
    }

    fn backlog_need(&self, reading: &Reading) -> Option<Need> {
        let held_min = match self.service {
            // Without a service time to check against, further steps come more slowly.
            None => f64::from(self.resized_at.is_some()),
            Some(_) if reading.queued > QUEUE_BY_CHANCE => 0.0,
            // A queue that chance has made lasts for about one job.
            Some(service) => (3.0 * service).min(WINDOW.0),
        };
        let signal = self.backlog.sustained(Duration::from_secs_f64(held_min))?;
        let window = self.history.last(|it| it.span >= SPAN_MIN)?;
        // The last sample alone shows whether the queue still grows.
        let Window { arrivals, throughput, .. } = self.history.last(|_| true)?;
        if (throughput - arrivals) * DRAINS_ITSELF > reading.queued as f64 {
            return None;
        }
        let rate = window.arrivals.min(window.throughput + arrivals - throughput).max(0.0);
        let window = Window { arrivals: window.throughput + arrivals - throughput, ..window };
        let cause = format!("{} {} wait", reading.queued, reading.kind.words()[2]);
        let window = Window { queued: reading.queued as f64, is_saturated: true, ..window };
        Some(Need { signal, window, load: rate * self.service.unwrap_or(0.0), cause })
    }

    fn load_need(&self, reading: &Reading, config: &Config) -> Option<Need> {
        let service = self.service?;
        let span = self.span();
        let window = self.history.last(|it| it.span >= span)?;
        // From the middle of the window until a next step could be checked.
        let rise = self.history.rise(span * 5.0).map_or(0.0, |rise| rise * span * 2.0);
        let load = window.load() * (1.0 + (rise / window.arrivals.max(1.0)).min(0.5));
        let size = reading.size as f64;
        let wait_max = self.wait_max(config);
        let occupancy = reading.kind.occupancy_max(config);
        let is_short = match reading.kind {
            _ if window.mean_wait() > wait_max / 2.0 => true,
            _ if rise > 0.0 => {
                Demand { load, service }.servers(occupancy, wait_max, reading.size + 1)
                    > reading.size
            }
            Kind::Resources => window.busy > occupancy * size,
            Kind::Pool | Kind::Stage => {
                let surely = load * (1.0 - 2.0 / window.jobs.sqrt());
                surely > occupancy * size || (window.is_saturated && window.busy > 0.99 * size)
            }
        };
        if !is_short {
            return None;
        }
        let busy = percent(window.busy / reading.size as f64);
        let trend = if rise > 0.0 { " and rising" } else { "" };
        let cause = format!(
            "they are {busy} busy, with {} arrivals a second{trend}",
            number(window.arrivals)
        );
        let held = Duration::from_secs_f64(window.span);
        let held_min = Duration::from_secs_f64(span);
        Some(Need {
            signal: Signal { held, held_min, samples: window.samples, samples_min: 2 },
            window,
            load,
            cause,
        })
    }

    fn is_wary(&self) -> bool {
        let now = self.last.map(|(at, ..)| at);
        let service = self.service_or_more();
        self.failure.zip(now).is_some_and(|((at, then), now)| {
            now - at < WARY_FOR && then.max(service) < 2.0 * then.min(service)
        })
    }

    fn plan(&self, need: &Need, reading: &Reading, config: &Config) -> Option<Plan<Resize>> {
        let &Reading { kind, size: from, .. } = reading;
        let &Need { window, load, .. } = need;
        let service = self.service_or_more();
        let aim = self.aim(load.max(window.busy), reading, config);
        // A queue that comes and goes is chance, unless it misses the goal: then jobs come in bursts.
        let is_lasting = window.is_saturated || window.mean_wait() > self.wait_max(config);
        let drain = if is_lasting { DRAIN } else { self.span() };
        // A long queue may get a server for each job, and a short one, which may be chance, half.
        let share_max = if reading.queued > QUEUE_BY_CHANCE { 1.0 } else { 0.5 };
        let wanted = aim + (window.queued * (service / drain).min(share_max)) as usize;
        let step = if self.is_wary() { from + from.div_ceil(2) } else { aim.max(from * STEP_MAX) };
        // Beyond this many, they would only take turns on the schedulers.
        let useful = (self.capacity(usize::MAX, reading) * service * 1.1).ceil() as usize;
        let size = wanted.min(step).min(useful.max(from + 1)).min(reading.max.max(from + 1));
        if size <= from {
            return None;
        }

        let is_saturated = window.is_saturated && self.service.is_some();
        let measured = self.history.measured().filter(|it| is_saturated && it.is_saturated);
        let measured = measured.filter(|it| it.service().is_some());
        let before = measured.map_or(self.capacity(from, reading), |it| it.throughput);
        let capacity = (before, self.capacity(size, reading));
        // A queue that stands still is of callers who wait for their replies, and then send again.
        let is_standing =
            (window.arrivals - window.throughput).abs() * SPAN_MIN < 0.2 * window.queued;
        let demand = match window.is_saturated && is_standing {
            true => (window.busy + window.queued) / service,
            false => load / service + window.queued / (2.0 * SPAN_MIN).max(service),
        };
        let throughput = demand.min(capacity.1);
        let wait = |capacity: f64| {
            let servers = (capacity * service).round() as usize;
            Demand { load, service }.wait_after(self.span(), servers) * 1e3
        };
        let is_cpu_bound = capacity.1 < before * (1.0 + GAIN_MIN) && size >= useful;
        // The last step up to the maximum may be a small one.
        let gain_min = if is_cpu_bound {
            GAIN_MIN
        } else {
            GAIN_MIN.min((size - from) as f64 / from as f64 / 2.0)
        };
        let benefit = if self.service.is_none() {
            Benefit::more(
                "jobs_running",
                from as f64,
                (size as f64).min(from as f64 + window.queued),
            )
        } else if is_cpu_bound || (is_saturated && demand >= before * (1.0 + GAIN_MIN)) {
            Benefit::more("jobs_per_second", before, capacity.1.min(demand.max(before)))
                .by_at_least(gain_min)
        } else {
            let before = wait(capacity.0).max(window.mean_wait() * 1e3);
            Benefit::less("wait_ms", before, wait(capacity.1)).by_at_least(GAIN_MIN)
        };

        let [whole, servers, _] = kind.words();
        let limit = match is_cpu_bound {
            true => format!(", but their work already fills all {} schedulers", reading.schedulers),
            false => String::new(),
        };
        let text = format!(
            "grow {whole} {:?} from {from} to {size} {servers}: {}{limit}",
            reading.name, need.cause
        );
        let mut proposal = Proposal::new(kind.actions().0, &reading.name, need.signal, text)
            .seeing([
                (servers, from as f64),
                ("busy", window.busy),
                ("mailbox_depth", reading.queued as f64),
                ("arrivals_per_second", window.arrivals),
                ("jobs_per_second", window.throughput),
                ("service_ms", self.service.map_or(f64::NAN, |it| it * 1e3)),
                ("schedulers_used", window.cpu),
            ])
            .guarded([Guard::at_most("its size", size, reading.max)])
            .predicting([
                (servers, size as f64),
                ("jobs_per_second", self.service.map_or(f64::NAN, |_| throughput)),
            ])
            .expecting(benefit);
        proposal.regime = self.service.unwrap_or(0.0);
        Some((
            proposal,
            Some(Resize { size, from, before: window, service: self.service, load, capacity }),
        ))
    }

    /// Capacity is compared, not throughput, which also follows the load. While jobs wait the two
    /// are the same. Otherwise it is what the servers could do at their present service time, which
    /// rises if they only wait for something else.
    pub(super) fn review_growth(
        &mut self,
        trial: &Trial<Resize>,
        reading: &Reading,
    ) -> Option<Finding<Resize>> {
        let Resize { size, from, service, capacity, .. } = trial.change;
        let after =
            self.history.whole().filter(|it| it.span >= SPAN_MIN.max(service.unwrap_or(0.0)))?;
        let observed = figures([
            (reading.kind.words()[1], size as f64),
            ("jobs_per_second", after.throughput),
            ("service_ms", after.service().map_or(f64::NAN, |it| it * 1e3)),
        ]);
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
                let reached = Benefit::more("", capacity.0, capacity.1).share_reached(possible);
                // A small step drowns in the noise of a few jobs.
                let noise = 2.0 * (1.0 / after.jobs + 1.0 / JOBS_MIN).sqrt();
                let is_near =
                    !after.is_saturated && possible >= capacity.1 * (1.0 - noise.min(0.3));
                let has_load_gone = after.jobs == 0.0 && after.busy + after.queued < 0.5;
                reached >= REACHED_MIN || is_near || has_load_gone
            }
        };
        if has_helped {
            self.failure = None;
            let finding = trial.helped(figure).seeing(observed);
            let is_as_expected =
                trial.benefit.share_reached(figure) >= 0.75 || !possible.is_finite();
            return Some(match is_as_expected || service.is_none() {
                true => finding,
                false => finding.because(format!(
                    "arrivals went to {} a second, and what they can do from {} to {}",
                    number(after.arrivals),
                    number(capacity.0),
                    number(possible)
                )),
            });
        }
        let service = service.unwrap_or(SPAN_MIN);
        let is_sure =
            after.span >= 1.0 && after.jobs >= 100.0 || after.span >= (6.0 * service).max(2.0);
        if !is_sure {
            return None;
        }
        self.failure = self.last.map(|(now, ..)| (now, service));
        // Those that the throughput has needed can stay.
        let has_gained = after.throughput > capacity.0 * (1.0 + 2.0 * GAIN_MIN);
        let kept = if has_gained { (after.throughput * service).round() as usize } else { from };
        let undo = Resize { size: kept.clamp(from, size), ..trial.change };
        let reason = format!(
            "jobs per second went to {}, so something else limits them; back to {}",
            number(after.throughput),
            undo.size
        );
        Some(trial.failed(figure, reason, Some(undo), FIRST_HOLD).seeing(observed))
    }
}
