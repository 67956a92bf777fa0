//! Recent samples of some servers, and the rates between them. Times are in seconds.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::sample::QueueSample;

/// A minute of samples, which is three times the longest window.
const KEPT: usize = 240;

/// Two samples, which may come a little early.
pub(super) const SPAN_MIN: f64 = 0.45;

/// The jobs from which a mean service time is worth more than an older one.
pub(super) const JOBS_MIN: f64 = 30.0;

/// Fewer say nothing about it.
const JOBS_FEWEST: f64 = 4.0;

/// A rise in arrivals counts from this many standard deviations of chance.
const TREND_SIGMAS: f64 = 3.5;

/// One sample. All but its time and size are sums since the first.
#[derive(Debug, Clone, Copy)]
pub(super) struct Point {
    pub(super) at: Instant,
    pub(super) size: usize,
    samples: u32,
    arrived: u64,
    ended: u64,
    pub(super) busy: f64,
    cpu: f64,
    queued: f64,
    /// The samples in which something waited.
    waits: u32,
}

/// Means between two samples.
#[derive(Debug, Clone, Copy)]
pub(super) struct Window {
    pub(super) span: f64,
    pub(super) samples: u32,
    pub(super) jobs: f64,
    pub(super) arrivals: f64,
    pub(super) throughput: f64,
    pub(super) busy: f64,
    /// The schedulers that they kept busy.
    pub(super) cpu: f64,
    pub(super) queued: f64,
    /// Whether something waited in every sample.
    pub(super) is_saturated: bool,
}

impl Window {
    fn between(from: &Point, to: &Point) -> Self {
        let span = (to.at - from.at).as_secs_f64().max(1e-3);
        let samples = to.samples.wrapping_sub(from.samples);
        let jobs = to.ended.saturating_sub(from.ended) as f64;
        Self {
            span,
            samples,
            jobs,
            arrivals: to.arrived.saturating_sub(from.arrived) as f64 / span,
            throughput: jobs / span,
            busy: (to.busy - from.busy).max(to.cpu - from.cpu) / span,
            cpu: (to.cpu - from.cpu) / span,
            queued: (to.queued - from.queued) / f64::from(samples.max(1)),
            is_saturated: samples > 0 && to.waits.wrapping_sub(from.waits) == samples,
        }
    }

    /// The servers that the arrivals would keep busy.
    pub(super) fn load(&self) -> f64 {
        self.service().map_or(self.busy, |service| self.arrivals * service)
    }

    pub(super) fn mean_wait(&self) -> f64 {
        self.queued / self.throughput.max(1.0 / self.span)
    }

    /// `None` if too few of the jobs that ran have ended.
    pub(super) fn service(&self) -> Option<f64> {
        (self.jobs >= (self.busy / 2.0).max(JOBS_FEWEST))
            .then(|| (self.busy / self.throughput).max(1e-6))
    }
}

#[derive(Default)]
pub(super) struct History {
    points: VecDeque<Point>,
    /// The first sample that the last change of size no longer disturbs.
    settled: Option<Point>,
    measured: Option<Window>,
}

impl History {
    pub(super) fn push(&mut self, sample: &QueueSample, at: Instant) {
        let last = self.points.back();
        let point = Point {
            at,
            size: sample.size,
            samples: last.map_or(0, |it| it.samples.wrapping_add(1)),
            arrived: sample.arrived,
            ended: sample.ended,
            busy: sample.busy_time.as_secs_f64(),
            cpu: last.map_or(0.0, |it| it.cpu) + sample.cpu_time.as_secs_f64(),
            queued: last.map_or(0.0, |it| it.queued) + sample.queued as f64,
            waits: last.map_or(0, |it| it.waits.wrapping_add((sample.queued > 0).into())),
        };
        if self.points.len() == KEPT {
            self.points.pop_front();
        }
        self.points.push_back(point);
        self.settled.get_or_insert(point);
        self.measure();
    }

    pub(super) fn latest(&self) -> Option<Point> {
        self.points.back().copied()
    }

    /// From now on, only trends look at what came before the sample that is `samples_back`.
    pub(super) fn settle(&mut self, samples_back: usize) {
        self.settled = self.points.iter().rev().nth(samples_back).copied();
        self.measure();
    }

    /// All since the size has settled.
    pub(super) fn whole(&self) -> Option<Window> {
        Some(Window::between(self.settled.as_ref()?, self.points.back()?))
            .filter(|it| it.samples > 0)
    }

    /// The shortest window at this size that ends now and is `enough`.
    pub(super) fn last(&self, enough: impl Fn(&Window) -> bool) -> Option<Window> {
        let now = self.points.back()?;
        let settled = self.settled?.at;
        let earlier = self.points.iter().rev().skip(1).take_while(|point| point.at >= settled);
        earlier.map(|from| Window::between(from, now)).chain(self.whole()).find(enough)
    }

    /// The window from which to take the service time.
    pub(super) fn measured(&self) -> Option<Window> {
        self.measured
    }

    fn measure(&mut self) {
        let enough = |it: &Window| it.span >= SPAN_MIN && it.jobs >= JOBS_MIN;
        self.measured = self
            .whole()
            .map(|whole| if enough(&whole) { self.last(enough).unwrap_or(whole) } else { whole });
    }

    /// By how much the arrival rate rose each second of the last `span` or so, if that is no
    /// chance. Callers that wait for their replies send more to a larger pool, which is no trend
    /// either.
    pub(super) fn rise(&self, span: f64) -> Option<f64> {
        let now = self.points.back()?;
        let first = self.points.partition_point(|it| (now.at - it.at).as_secs_f64() > span);
        let middle = &self.points[(first + self.points.len()) / 2];
        let early = Window::between(&self.points[first], middle);
        let late = Window::between(middle, now);
        let chance = (early.arrivals / early.span + late.arrivals / late.span).sqrt();
        let rise = late.arrivals - early.arrivals;
        let was_throttled = early.queued > 0.1 * early.busy || late.queued > late.busy;
        let slope = rise / ((early.span + late.span) / 2.0);
        // A step up that is over is none.
        let last = &self.points[(first + 3 * self.points.len()) / 4];
        let lately = Window::between(last, now).arrivals - Window::between(middle, last).arrivals;
        let is_trend =
            early.span >= span / 4.0 && rise > TREND_SIGMAS * chance && lately > rise / 6.0;
        (is_trend && !was_throttled).then_some(slope)
    }
}
