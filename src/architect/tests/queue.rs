//! Workers behind one queue, simulated job by job. Times are in microseconds unless named.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use fastrand::Rng;

use super::*;
use crate::architect::sizing::{QueueSample, SIZING_INTERVAL, ServerKind, SizingRule};

pub(super) const SECOND: u64 = 1_000_000;

/// Jobs a second, at a time in seconds.
pub(super) type Rate = fn(f64) -> f64;

#[derive(Clone, Copy)]
pub(super) enum Load {
    /// Random arrivals, at a rate that is at most the second figure.
    Open(Rate, f64),
    /// Callers that each wait for their reply.
    Closed(usize),
}

pub(super) struct Queue {
    pub(super) kind: ServerKind,
    pub(super) size: usize,
    pub(super) max: usize,
    pub(super) load: Load,
    /// Jobs take from half to one and a half times this.
    pub(super) service: u64,
    /// Jobs compute, on so many schedulers.
    pub(super) schedulers: Option<usize>,
    /// When each place of something downstream comes free; empty for no limit.
    downstream: BinaryHeap<Reverse<u64>>,
    pub(super) now: u64,
    /// Apart, so that every policy meets the same arrivals and the same jobs.
    random: [Rng; 2],
    next_arrival: u64,
    waiting: VecDeque<u64>,
    /// Each job's end and arrival.
    running: BinaryHeap<Reverse<(u64, u64)>>,
    arrived: u64,
    pub(super) ended: u64,
    pub(super) busy: u64,
    /// The time of all workers, idle or not.
    pub(super) paid: u64,
    /// Of the jobs that ended in each second.
    pub(super) latencies: Vec<Vec<u32>>,
}

impl Queue {
    pub(super) fn new(seed: u64, load: Load, service: Duration) -> Self {
        let (downstream, waiting, running, latencies) = Default::default();
        let [now, next_arrival, arrived, ended, busy, paid] = [0; 6];
        let service = service.as_micros() as u64;
        let random = [seed, !seed].map(Rng::with_seed);
        let kind = ServerKind::Pool;
        let size = 2;
        let max = 256;
        let schedulers = None;
        Self {
            kind,
            size,
            max,
            load,
            service,
            schedulers,
            downstream,
            now,
            random,
            next_arrival,
            waiting,
            running,
            arrived,
            ended,
            busy,
            paid,
            latencies,
        }
    }

    pub(super) fn limit_downstream(&mut self, places: usize) {
        self.downstream = vec![Reverse(self.now); places].into();
    }

    fn arrive(&mut self) {
        self.waiting.push_back(self.now);
        self.arrived += 1;
    }

    fn begin_jobs(&mut self) {
        if let Load::Closed(callers) = self.load {
            (self.waiting.len() + self.running.len()..callers).for_each(|_| self.arrive());
        }
        while self.running.len() < self.size.min(self.schedulers.unwrap_or(usize::MAX))
            && let Some(arrival) = self.waiting.pop_front()
        {
            let place = self.downstream.pop();
            let end = place.map_or(0, |it| it.0).max(self.now)
                + self.service / 2
                + self.random[1].u64(..self.service);
            self.downstream.extend(place.map(|_| Reverse(end)));
            self.running.push(Reverse((end, arrival)));
        }
    }

    /// Runs until the next sample.
    pub(super) fn tick(&mut self) -> QueueSample {
        let until = self.now + SIZING_INTERVAL.as_micros() as u64;
        let busy_before = self.busy;
        while self.now < until {
            self.begin_jobs();
            let arrival = if matches!(self.load, Load::Open(..)) {
                self.next_arrival.max(self.now)
            } else {
                u64::MAX
            };
            let end = self.running.peek().map_or(u64::MAX, |it| it.0.0);
            let span = arrival.min(end).min(until) - self.now;
            self.busy += span * self.running.len() as u64;
            self.paid += span * self.size.max(self.running.len()) as u64;
            self.now += span;
            if self.now == end {
                let second = (end / SECOND) as usize;
                let Reverse((_, arrival)) = self.running.pop().unwrap();
                self.latencies.resize(second + 1, Vec::new());
                self.latencies[second].push((end - arrival).min(u32::MAX.into()) as u32);
                self.ended += 1;
            } else if let (true, Load::Open(rate, peak)) = (self.now == arrival, self.load) {
                if self.random[0].f64() * peak < rate(self.now as f64 / 1e6) {
                    self.arrive();
                }
                self.next_arrival =
                    self.now + (-(1.0 - self.random[0].f64()).ln() / peak * 1e6) as u64;
            }
        }
        self.begin_jobs();
        QueueSample {
            kind: self.kind,
            name: "jobs".into(),
            is_sick: false,
            min: 2,
            max: self.max,
            size: self.size,
            queued: self.waiting.len(),
            arrived: self.arrived,
            ended: self.ended,
            busy_time: Duration::from_micros(self.busy),
            cpu_time: Duration::from_micros(self.schedulers.map_or(0, |_| self.busy - busy_before)),
            schedulers: self.schedulers.unwrap_or(2),
        }
    }

    /// Runs under the architect. Returns the size after each sample.
    pub(super) fn run(&mut self, bench: &mut Bench<SizingRule>, seconds: u64) -> Vec<usize> {
        let sizes = (0..seconds * 4).map(|_| {
            let sample = self.tick();
            self.size =
                bench.step(SIZING_INTERVAL, &sample).pop().map_or(self.size, |change| change.size);
            self.size
        });
        sizes.collect()
    }

    /// Of the jobs that ended within these seconds, in milliseconds.
    pub(super) fn p95(&self, seconds: std::ops::Range<usize>) -> f64 {
        let mut all = self.latencies[seconds.start..seconds.end.min(self.latencies.len())].concat();
        let at = all.len() * 95 / 100;
        if all.is_empty() { 0.0 } else { f64::from(*all.select_nth_unstable(at).1) / 1e3 }
    }
}
