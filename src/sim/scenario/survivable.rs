//! Which faults a seed may add to a scenario: only those that a correct cluster survives.

use std::time::Duration;

use super::format::{FaultKind, FaultSpec, ScenarioSpec, Span};
use crate::config::Config;

/// Random joins stop here, so that a long run stays quick.
const RANDOM_JOINS_MAX: usize = 2;

/// Each rebuild makes a run longer.
const RANDOM_LOSSES_MAX: usize = 3;

/// Longer than any timeout of a leader or of a stream.
pub(crate) const SLOW_SNAPSHOT: Duration = Duration::from_secs(22);

/// Every node holds a slow snapshot's data in memory, several times.
const SLOW_SNAPSHOT_BYTES_MAX: usize = 4 * 1024 * 1024;

impl ScenarioSpec {
    /// Whether the seed may add a fault of `kind` to `so_far` others like it. A folder may be lost
    /// only where a majority of copies is left, and a clock may be wrong only where it is outvoted.
    /// No drain goes below the replica count.
    pub(crate) fn may_draw(&self, kind: FaultKind, so_far: usize) -> bool {
        let cluster = &self.cluster;
        let replicas = self.settings.cluster.replicas;
        match kind {
            // A scripted loss need not wait until the cluster has got over a drawn one.
            _ if kind.loses_folder() => {
                replicas.min(cluster.nodes) >= 3
                    && so_far < RANDOM_LOSSES_MAX
                    && !self.faults.iter().any(|it| it.kind.loses_folder())
            }
            FaultKind::ClockJump => {
                let is_in_the_way = |it: &FaultSpec| [kind, FaultKind::Drain].contains(&it.kind);
                replicas.min(cluster.nodes) >= 3 && !self.faults.iter().any(is_in_the_way)
            }
            FaultKind::SlowSnapshots => so_far == 0 && self.can_slow_snapshots(None),
            FaultKind::Join => so_far < RANDOM_JOINS_MAX,
            FaultKind::Drain => cluster.nodes > replicas.max(3) + so_far,
            FaultKind::ZoneLoss => cluster.zones > 0,
            FaultKind::RegionLoss => cluster.regions > 0,
            _ => cluster.nodes > 1 || !kind.keys().contains(&"to"),
        }
    }

    pub(crate) fn can_slow_snapshots(&self, by: Option<Span>) -> bool {
        snapshot_bytes(&self.settings, by.map_or(SLOW_SNAPSHOT, |by| by.0))
            <= SLOW_SNAPSHOT_BYTES_MAX
    }
}

/// Of a snapshot that `takes` this long. Each of a node's two streams gets half the rate.
pub(crate) fn snapshot_bytes(config: &Config, takes: Duration) -> usize {
    (config.cluster.snapshot_rate as f64 / 2.0 * takes.as_secs_f64()) as usize
}
