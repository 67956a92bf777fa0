//! A node's last quarter of an hour, in memory, so that a dashboard opens on what led up to now.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::runtime::Parts;
use crate::{
    actor::Latencies,
    ids::{NodeName, ShardId},
    remote::Locator,
};

/// A quarter of the pace at which the actors' own thread reads the same counters.
const SAMPLE_EVERY: Duration = Duration::from_secs(2);

/// A quarter of an hour, in 25 kB.
const SAMPLES_KEPT: usize = 450;

/// One message in 64 is timed, so a percentile needs more than one sample's time.
const LATENCY_SAMPLES: usize = 5;

/// Several failovers of the default 64 shards.
const HANDOVERS_KEPT: usize = 256;

/// Times are in milliseconds since the node started, so that no wall clock has to be right.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Pulse {
    at_ms: u64,
    messages_per_second: f32,
    /// The mean of the schedulers that take actors, from 0 to 1.
    utilisation: f32,
    run_queue: usize,
    mailbox_depth: usize,
    /// `None` if no message was timed.
    latency_p95_ms: Option<f32>,
    workers: usize,
}

/// A shard that another node has come to lead.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Handover {
    at_ms: u64,
    shard: ShardId,
    from: NodeName,
    to: NodeName,
}

/// The oldest first.
#[derive(Default)]
pub(super) struct Pulses {
    samples: Mutex<VecDeque<Pulse>>,
    handovers: Mutex<VecDeque<Handover>>,
}

/// Running totals, whose differences are rates.
struct Totals {
    at: Duration,
    handled: u64,
    busy: Duration,
}

fn push<T>(queue: &mut VecDeque<T>, most: usize, item: T) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Pulses {
    pub(super) fn since(&self, at_ms: u64) -> Vec<Pulse> {
        self.samples.lock().iter().filter(|it| it.at_ms >= at_ms).cloned().collect()
    }

    #[cfg(feature = "http")]
    pub(super) fn handovers(&self) -> Vec<Handover> {
        self.handovers.lock().iter().cloned().collect()
    }

    pub(super) async fn run(&self, parts: &Parts) -> Infallible {
        let mut totals = Totals { at: Duration::ZERO, handled: 0, busy: Duration::ZERO };
        let mut latencies = VecDeque::new();
        let mut leaders = Vec::new();
        loop {
            push(&mut latencies, LATENCY_SAMPLES, parts.actors.latencies());
            sleep(SAMPLE_EVERY).await;
            let pulse = sample(parts, &mut totals, &latencies[0]);
            self.follow_leads(parts, pulse.at_ms, &mut leaders);
            push(&mut self.samples.lock(), SAMPLES_KEPT, pulse);
        }
    }

    /// `leaders` has the last node that was seen to serve each shard.
    fn follow_leads(&self, parts: &Parts, at_ms: u64, leaders: &mut Vec<Option<NodeName>>) {
        let directory = parts.shards.directory();
        leaders.resize(directory.shard_count().unwrap_or(0).into(), None);
        for (shard, last) in (0..).map(ShardId).zip(leaders) {
            if let Some(claim) = directory.claim(shard)
                && claim.serving
                && last.as_ref() != Some(&claim.leader)
                && let Some(from) = last.replace(claim.leader.clone())
            {
                let handover = Handover { at_ms, shard, from, to: claim.leader.clone() };
                push(&mut self.handovers.lock(), HANDOVERS_KEPT, handover);
            }
        }
    }
}

fn sample(parts: &Parts, totals: &mut Totals, earlier: &Latencies) -> Pulse {
    let status = parts.actors.status();
    let latencies = parts.actors.latencies();
    let at = parts.started.elapsed();
    let schedulers = &status.schedulers;
    let busy = schedulers.iter().map(|it| it.busy).sum();
    let before = std::mem::replace(totals, Totals { at, handled: status.handled, busy });
    let seconds = at.saturating_sub(before.at).max(SAMPLE_EVERY).as_secs_f32();
    let online = schedulers.iter().filter(|it| !it.is_removed).count().max(1);
    let worked = busy.saturating_sub(before.busy).as_secs_f32();
    Pulse {
        at_ms: at.as_millis() as u64,
        messages_per_second: status.handled.saturating_sub(before.handled) as f32 / seconds,
        utilisation: (worked / seconds / online as f32).min(1.0),
        run_queue: schedulers.iter().map(|it| it.run_queue).sum(),
        mailbox_depth: status.mailbox_depth,
        latency_p95_ms: (latencies.count() > earlier.count())
            .then(|| latencies.p95_since(earlier).as_secs_f32() * 1000.0),
        workers: parts.pools.status().iter().map(|pool| pool.workers).sum(),
    }
}
