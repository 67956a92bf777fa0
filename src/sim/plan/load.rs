//! Turns a scenario's workloads into single operations, each with its time.

use std::{f64::consts::TAU, sync::Arc, time::Duration};

use fastrand::Rng;

use crate::{
    collections::sort_by_key,
    sim::scenario::{ScenarioSpec, Shape, Workload},
};

/// One in this many writes is sent again after its answer, as if that had been lost.
const REPEAT_ONE_IN: u8 = 8;

/// Operations begin on time, whether or not earlier ones have ended.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PlannedOperation {
    /// Unique in a run. A write's idempotency key is made of it.
    pub(crate) id: u64,
    pub(crate) at: Duration,
    /// Modulo the nodes that run, it picks the one to ask.
    pub(crate) via: usize,
    /// Whether `via` is instead the number of the one node to ask, until that answers.
    pub(crate) is_pinned: bool,
    /// From 0 to one less than the workload's `keys`.
    pub(crate) key: usize,
    pub(crate) kind: OperationKind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum OperationKind {
    /// To a durable counter; `n` is never 0. It is retried under its key until it is answered, and
    /// if `repeat`, once more through another node.
    Add { n: u64, repeat: bool },
    /// To a durable counter; retried until it is answered.
    Get,
    /// To a sharded actor in memory; never retried.
    Play { spin_ms: u64 },
    /// To the pool of the node that is asked; never retried.
    Run { sleep_ms: u64, spin_ms: u64 },
    /// An application's own, with a seed for its choices.
    Custom { workload: Arc<str>, seed: u64 },
}

impl OperationKind {
    pub(crate) fn is_for_counter(&self) -> bool {
        matches!(self, Self::Add { .. } | Self::Get)
    }
}

pub(super) fn draw(spec: &ScenarioSpec, rng: &mut Rng) -> Vec<PlannedOperation> {
    let mut operations = Vec::new();
    let end = spec.duration.0.as_secs_f64();
    for workload in &spec.workloads {
        let mut rng = rng.fork();
        let peak = workload.peak.unwrap_or(workload.rate);
        let weights = (1..=workload.keys).map(|rank| (rank as f64).powf(-workload.skew));
        let sums = weights.scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum)
        });
        let sums = sums.collect::<Vec<f64>>();
        let mut time = 0.0;
        // Poisson arrivals at the peak rate, thinned to the rate of the moment.
        while peak > 0.0 && time < end {
            time -= (1.0 - rng.f64()).ln() / peak;
            if time < end && rng.f64() * peak < rate(workload, time, end) {
                let drawn = rng.f64() * sums[sums.len() - 1];
                operations.push(PlannedOperation {
                    id: operations.len() as u64,
                    at: Duration::from_millis((time * 1000.0) as u64),
                    via: rng.u32(..) as usize >> 1,
                    is_pinned: false,
                    key: sums.partition_point(|&sum| sum < drawn),
                    kind: kind(workload, &mut rng),
                });
            }
        }
    }
    sort_by_key(&mut operations, |operation| operation.at);
    operations
}

fn rate(workload: &Workload, time: f64, end: f64) -> f64 {
    let from = workload.from.map_or(0.0, |from| from.0.as_secs_f64());
    let until = workload.until.map_or(end, |until| until.0.as_secs_f64());
    let period = workload.period.map_or(end, |period| period.0.as_secs_f64());
    let height = match workload.shape {
        Shape::Steady => 0.0,
        Shape::Surge => f64::from((from..until).contains(&time)),
        Shape::Ramp => ((time - from) / (until - from)).clamp(0.0, 1.0),
        Shape::Wave => (1.0 - (TAU * time / period).cos()) / 2.0,
    };
    workload.rate + height * workload.peak.map_or(0.0, |peak| peak - workload.rate)
}

fn kind(workload: &Workload, rng: &mut Rng) -> OperationKind {
    let &Workload { sleep_ms, spin_ms, .. } = workload;
    match &*workload.kind {
        "counter" if rng.bool() => OperationKind::Get,
        "counter" => OperationKind::Add { n: rng.u64(1..10), repeat: rng.u8(..REPEAT_ONE_IN) == 0 },
        "room" => OperationKind::Play { spin_ms },
        "jobs" => OperationKind::Run { sleep_ms, spin_ms },
        own => OperationKind::Custom { workload: own.into(), seed: rng.u64(..) },
    }
}
