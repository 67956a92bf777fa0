//! Shows pools, stages and resource pools to the sizing rule in one shape: servers behind a queue.

use std::time::Duration;

use crate::{
    actor::SchedulerUsage,
    architect::{Action, Config},
    pipeline,
    pool::{self, resource},
    status::ObservedLayers,
};

/// Workers are cheap to add and remove, so they are sampled often.
pub(crate) const SIZING_INTERVAL: Duration = Duration::from_millis(250);

/// Workers are added when they would be busier than this.
const OCCUPANCY_MAX: f64 = 0.97;

/// What is sized.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ServerKind {
    #[default]
    Pool,
    Stage,
    Resources,
}

/// Some servers at one moment.
#[derive(Clone, Default)]
pub(crate) struct QueueSample {
    pub(crate) kind: ServerKind,
    pub(crate) name: String,
    pub(crate) min: usize,
    pub(crate) max: usize,
    pub(crate) size: usize,
    pub(crate) queued: usize,
    /// This and the next two are sums since the start.
    pub(crate) arrived: u64,
    pub(crate) ended: u64,
    pub(crate) busy_time: Duration,
    /// What they took of the schedulers since the last sample.
    pub(crate) cpu_time: Duration,
    pub(crate) schedulers: usize,
    /// It fails its health check, so its loans say nothing about its load.
    pub(crate) is_sick: bool,
}

/// How decisions speak of one kind of server.
pub(super) struct Wording {
    pub(super) grow: Action,
    pub(super) shrink: Action,
    pub(super) whole: &'static str,
    pub(super) servers: &'static str,
    pub(super) waiting: &'static str,
}

impl ServerKind {
    pub(crate) const ALL: [Self; 3] = [Self::Pool, Self::Stage, Self::Resources];

    pub(super) fn wording(self) -> Wording {
        use Action::*;
        let (grow, shrink, whole, servers, waiting) = match self {
            Self::Pool => (AddWorkers, RemoveWorkers, "pool", "workers", "jobs"),
            Self::Stage => (GrowStage, ShrinkStage, "stage", "workers", "items"),
            Self::Resources => {
                (GrowResources, ShrinkResources, "resource pool", "resources", "callers")
            }
        };
        Wording { grow, shrink, whole, servers, waiting }
    }

    pub(super) fn occupancy_max(self, config: &Config) -> f64 {
        if self == Self::Resources { config.resource_use } else { OCCUPANCY_MAX }
    }

    /// All of this kind on the node. `usages` are its actors' since the last sample.
    pub(crate) fn samples(
        self,
        node: &ObservedLayers,
        usages: &[SchedulerUsage],
    ) -> Vec<QueueSample> {
        let mut samples: Vec<_> = match self {
            Self::Pool => node.pools.status().into_iter().map(of_pool).collect(),
            Self::Stage => node.pipelines.status().into_iter().flat_map(of_stages).collect(),
            Self::Resources => node.resources.status().into_iter().map(of_resources).collect(),
        };
        for sample in &mut samples {
            let is_own =
                |it: &&SchedulerUsage| self != Self::Resources && it.label.as_str() == sample.name;
            sample.cpu_time = usages.iter().filter(is_own).map(|usage| usage.time).sum();
            sample.schedulers = node.actors.schedulers();
            sample.kind = self;
        }
        samples
    }

    pub(crate) fn resize(
        self,
        node: &ObservedLayers,
        name: &str,
        size: usize,
    ) -> Result<(), String> {
        match self {
            Self::Pool => node.pools.resize(name, size).map_err(|error| error.to_string()),
            Self::Resources => node.resources.resize(name, size).map_err(|error| error.to_string()),
            Self::Stage => {
                // The pipeline's name and the stage's may each have a slash of their own.
                let is_set = name.match_indices('/').any(|(at, _)| {
                    node.pipelines.set_concurrency(&name[..at], &name[at + 1..], size).is_ok()
                });
                is_set.then_some(()).ok_or_else(|| "the pipeline has ended".into())
            }
        }
    }
}

fn of_pool(pool: pool::Status) -> QueueSample {
    let pool::Status { name, min, max, workers: size, queued, arrived, busy_time, .. } = pool;
    let ended = pool.completed + pool.panicked;
    QueueSample { name, min, max, size, queued, arrived, ended, busy_time, ..Default::default() }
}

/// A stage that is held up by the next has results in hand and few items waiting, so only the
/// slowest stage shows a backlog.
fn of_stages(pipeline: pipeline::Status) -> impl Iterator<Item = QueueSample> {
    pipeline.stages.into_iter().map(move |stage| {
        let pipeline::StageStatus { min, max, concurrency: size, arrived, busy_time, .. } = stage;
        let name = format!("{}/{}", pipeline.name, stage.name);
        let ended = stage.done + stage.rejected;
        let queued = (arrived.saturating_sub(ended) as usize).saturating_sub(size);
        QueueSample {
            name,
            min,
            max,
            size,
            queued,
            arrived,
            ended,
            busy_time,
            ..Default::default()
        }
    })
}

fn of_resources(pool: resource::Status) -> QueueSample {
    QueueSample {
        name: pool.name,
        min: pool.min,
        max: pool.max,
        size: pool.size,
        queued: pool.waiting,
        arrived: pool.checkouts + pool.refusals + pool.waiting as u64,
        ended: pool.checkouts.saturating_sub(pool.in_use as u64),
        busy_time: pool.held_time,
        is_sick: pool.health != resource::Health::Healthy,
        ..Default::default()
    }
}
