//! What one node measures of itself, and how two rounds of that make a sample of the cluster.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::measure::{ACTORS, CPU, LOAD, MEASURES_MAX, MEMORY, POOL, RESOURCE};
use crate::{
    actor::Actors,
    ids::NodeName,
    pool::{Pools, resource::Resources},
};

/// The default of `architect.actors`, above which the architect moves actors off a node.
const ACTORS_MAX: f64 = 500_000.0;

/// The parts of a node that are measured.
#[derive(Clone)]
pub(crate) struct Gauges {
    pub(crate) actors: Actors,
    pub(crate) pools: Pools,
    pub(crate) resources: Resources,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct LoadReading {
    /// Changes when the node restarts, and its totals begin again at zero.
    pub(super) generation: u64,
    pub(super) uptime: Duration,
    /// The oldest day in its journal.
    pub(super) first_day: Option<u32>,
    /// Measures as of this moment.
    levels: BTreeMap<String, f64>,
    /// Measures summed over time, so that no burst between two readings is missed.
    totals: BTreeMap<String, f64>,
    pub(super) limits: BTreeMap<String, f64>,
}

/// One round of readings, by node.
pub(super) type ClusterReadings = BTreeMap<NodeName, LoadReading>;

impl Gauges {
    pub(super) fn read(&self) -> LoadReading {
        let status = self.actors.status();
        let env = self.actors.env();
        let mut reading = LoadReading::default();
        let LoadReading { levels, totals, limits, .. } = &mut reading;
        totals.insert(LOAD.into(), status.handled as f64);
        levels.insert(ACTORS.into(), status.actors as f64);
        limits.insert(ACTORS.into(), ACTORS_MAX);
        let memory = env.memory_bytes();
        if memory > 0 {
            levels.insert(MEMORY.into(), memory as f64);
            if let Some(spare) = env.spare_memory_bytes() {
                limits.insert(MEMORY.into(), (memory + spare) as f64);
            }
        }
        let busy = status.schedulers.iter().map(|scheduler| scheduler.busy).sum();
        let workers = self.pools.status().into_iter();
        let workers = workers.map(|it| (format!("{POOL}{}", it.name), it.busy_time, it.max));
        let resources = self.resources.status().into_iter();
        let resources =
            resources.map(|it| (format!("{RESOURCE}{}", it.name), it.held_time, it.max));
        let cpu = (CPU.to_owned(), busy, self.actors.config().schedulers_max);
        let timed = [cpu].into_iter().chain(resources).chain(workers);
        // Load, actors and memory take three of the places.
        for (measure, time, limit) in timed.take(MEASURES_MAX - 3) {
            totals.insert(measure.clone(), time.as_secs_f64());
            limits.insert(measure, limit as f64);
        }
        reading
    }
}

/// The cluster's measures between two rounds. `None` if a node's share cannot be told, because the
/// earlier round, which was `since` ago, lacks a node that was running then.
pub(super) fn sample(
    before: &ClusterReadings,
    after: &ClusterReadings,
    since: Duration,
) -> Option<BTreeMap<String, f64>> {
    let mut sums = BTreeMap::new();
    let fresh = LoadReading::default();
    for (node, now) in after {
        let then = before.get(node).filter(|then| then.generation == now.generation);
        let then = then.or((now.uptime <= since).then_some(&fresh))?;
        let seconds = now.uptime.checked_sub(then.uptime).filter(|it| !it.is_zero())?.as_secs_f64();
        let rates = now.totals.iter().map(|(measure, &total)| {
            // A pool that was made anew counts from zero.
            let earlier = then.totals.get(measure).filter(|&&earlier| earlier <= total);
            (measure, (total - earlier.unwrap_or(&0.0)) / seconds)
        });
        for (measure, value) in rates.chain(now.levels.iter().map(|(it, &value)| (it, value))) {
            *sums.entry(measure.clone()).or_default() += value;
        }
    }
    Some(sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(nodes: &[(&str, u64, u64, f64)]) -> ClusterReadings {
        let reading = |&(name, generation, seconds, handled): &(&str, u64, u64, f64)| {
            let totals = [(LOAD.into(), handled)].into();
            let levels = [(MEMORY.into(), 5.0)].into();
            let uptime = Duration::from_secs(seconds);
            let rest = LoadReading::default();
            (name.parse().unwrap(), LoadReading { generation, uptime, totals, levels, ..rest })
        };
        nodes.iter().map(reading).collect()
    }

    #[test]
    fn a_restarted_node_counts_from_its_start_and_one_that_was_not_seen_spoils_the_sample() {
        let before = round(&[("a", 1, 100, 1000.0), ("b", 1, 100, 9000.0), ("gone", 1, 100, 1.0)]);
        let after =
            |b| sample(&before, &round(&[("a", 1, 160, 1600.0), b]), Duration::from_secs(60));
        let sums = |load| Some([(LOAD.into(), load), (MEMORY.into(), 10.0)].into());
        assert_eq!(after(("b", 1, 160, 9060.0)), sums(11.0));
        assert_eq!(after(("b", 2, 20, 40.0)), sums(12.0));
        assert_eq!(after(("new", 1, 30, 90.0)), sums(13.0));
        assert_eq!(after(("unseen", 1, 9000, 90.0)), None);
    }

    #[test]
    fn a_reading_matches_its_fixtures() {
        crate::codec::fixtures::Samples::default()
            .cbor::<LoadReading>("reading")
            .check("wire", "load");
    }
}
