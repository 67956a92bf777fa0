//! Longer means of each node's work. A summary covers a few seconds, in which chance alone can make
//! one node look busier than another.

use std::collections::BTreeMap;

use super::{SETTLE, Snapshot, summary::Summary};
use crate::ids::{NodeName, ShardId};

/// About so many summaries are averaged.
const SAMPLES_MAX: u32 = 16;

/// Work that is this far from its mean, as a share, is a new load.
const JUMP: f64 = 0.25;

#[derive(Default)]
pub(super) struct Steady(BTreeMap<NodeName, Mean>);

#[derive(Default)]
struct Mean {
    leads: usize,
    /// Summaries still to come that may be from before its leads changed.
    stale: u64,
    samples: u32,
    work: f64,
    shards: BTreeMap<ShardId, f64>,
}

impl Mean {
    fn add(&mut self, summary: &Summary, leads: usize) {
        let has_changed = std::mem::replace(&mut self.leads, leads) != leads;
        self.stale = if has_changed { SETTLE.as_secs() } else { self.stale.saturating_sub(1) };
        let has_jumped = (f64::from(summary.work) - self.work).abs() > JUMP * self.work;
        self.samples =
            if self.stale > 0 || has_jumped { 1 } else { (self.samples + 1).min(SAMPLES_MAX) };
        let blend = |mean: f64, now: u32| mean + (f64::from(now) - mean) / f64::from(self.samples);
        self.work = blend(self.work, summary.work);
        let shards = summary.hot.iter().map(|&(shard, work)| {
            (shard, self.shards.get(&shard).map_or(work.into(), |&mean| blend(mean, work)))
        });
        self.shards = shards.collect();
    }
}

impl Steady {
    /// The snapshot, with those means in place of the latest work.
    pub(super) fn smooth(&mut self, snapshot: &Snapshot) -> Snapshot {
        let mut smoothed = snapshot.clone();
        self.0.retain(|node, _| snapshot.nodes.contains_key(node));
        for (node, summary) in &mut smoothed.nodes {
            let mean = self.0.entry(node.clone()).or_default();
            mean.add(summary, snapshot.leads_of(node));
            summary.work = mean.work.round() as u32;
            summary
                .hot
                .iter_mut()
                .for_each(|(shard, work)| *work = mean.shards[&*shard].round() as u32);
        }
        smoothed
    }
}
