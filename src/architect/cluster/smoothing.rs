//! Longer means of each node's work. A gossiped load covers a few seconds, in which chance alone
//! can make one node look busier than another.

use super::{roster_change::SETTLE_TIME, sample::ClusterSample};
use crate::{
    architect::node_load::NodeLoad,
    collections::VecMap,
    ids::{NodeName, ShardId},
};

/// About so many gossiped loads are averaged.
const SAMPLES_MAX: u32 = 16;

/// Work that is this far from its mean, as a share, is a new load.
const JUMP: f64 = 0.25;

#[derive(Default)]
pub(super) struct WorkSmoother(VecMap<NodeName, MeanWork>);

#[derive(Default)]
struct MeanWork {
    leads: usize,
    /// The samples still to come that may be from before its leads changed.
    stale: u64,
    samples: u32,
    work: f64,
    shards: VecMap<ShardId, f64>,
}

impl MeanWork {
    fn add(&mut self, load: &NodeLoad, leads: usize) {
        let has_changed = std::mem::replace(&mut self.leads, leads) != leads;
        self.stale = if has_changed { SETTLE_TIME.as_secs() } else { self.stale.saturating_sub(1) };
        let has_jumped = (f64::from(load.work) - self.work).abs() > JUMP * self.work;
        self.samples =
            if self.stale > 0 || has_jumped { 1 } else { (self.samples + 1).min(SAMPLES_MAX) };
        let blend =
            |mean: f64, latest: u32| mean + (f64::from(latest) - mean) / f64::from(self.samples);
        self.work = blend(self.work, load.work);
        let before = std::mem::take(&mut self.shards);
        for &(shard, work) in &load.hot {
            let mean = before.get(&shard).map_or(work.into(), |&mean| blend(mean, work));
            self.shards.insert(shard, mean);
        }
    }
}

impl WorkSmoother {
    /// The sample, with those means in place of the latest work.
    pub(super) fn smooth(&mut self, cluster: &ClusterSample) -> ClusterSample {
        let mut smoothed = cluster.clone();
        self.0.retain(|node, _| cluster.nodes.contains_key(node));
        for (node, load) in &mut smoothed.nodes {
            let mean = self.0.entry(node.clone()).or_default();
            mean.add(load, cluster.leads_of(node));
            load.work = mean.work.round() as u32;
            for (shard, work) in &mut load.hot {
                *work = mean.shards[&*shard].round() as u32;
            }
        }
        smoothed
    }
}
