//! Adapters that show pools, stages and resource pools to the one rule that sizes them all.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    governor::{Fleet, Governor},
    sizing::{Kind, Reading, Sizer},
};
use crate::{
    actor::Usage,
    pipeline::Pipelines,
    pool::{
        Pools,
        resource::{Health, Resources},
    },
};

/// Named servers behind queues, whose number can be set.
pub(super) trait Lever {
    /// Without the share of the schedulers, which the caller knows.
    fn read(&self) -> Vec<Reading>;

    fn set(&self, name: &str, size: usize) -> Result<(), String>;
}

/// One kind of lever, and the rule for each of its kind.
pub(super) struct Sizing {
    lever: Box<dyn Lever>,
    rules: Fleet<Sizer>,
}

impl Sizing {
    pub(super) fn new(lever: impl Lever + 'static) -> Self {
        Self { lever: Box::new(lever), rules: Fleet::default() }
    }

    /// `usages` are those since the last step.
    pub(super) async fn step(
        &mut self,
        usages: &[Usage],
        schedulers: usize,
        turn: (&mut Governor, Instant),
    ) {
        let readings = self
            .lever
            .read()
            .into_iter()
            .filter(|it| it.min < it.max || it.kind == Kind::Resources);
        let readings = readings.map(|reading| {
            let is_own =
                |it: &&Usage| reading.kind != Kind::Resources && it.label.as_str() == reading.name;
            let cpu_time = usages.iter().filter(is_own).map(|usage| usage.time).sum();
            (reading.name.clone(), Reading { cpu_time, schedulers, ..reading })
        });
        self.rules
            .step(readings, turn, |reading, change| self.lever.set(&reading.name, change.size))
            .await;
    }

    /// Setting the size that they have spreads workers over the schedulers that there are now.
    pub(super) fn respread(&self) {
        self.lever.read().iter().for_each(|it| _ = self.lever.set(&it.name, it.size));
    }
}

fn blank(kind: Kind, name: String, [min, max, size]: [usize; 3]) -> Reading {
    let queued = 0;
    let arrived = 0;
    let ended = 0;
    let schedulers = 0;
    let busy_time = Duration::ZERO;
    let cpu_time = Duration::ZERO;
    Reading {
        kind,
        name,
        min,
        max,
        size,
        queued,
        arrived,
        ended,
        busy_time,
        cpu_time,
        schedulers,
        is_sick: false,
    }
}

impl Lever for Pools {
    fn read(&self) -> Vec<Reading> {
        let readings = self.status().into_iter().map(|pool| Reading {
            queued: pool.queued,
            arrived: pool.arrived,
            ended: pool.completed + pool.panicked,
            busy_time: pool.busy_time,
            ..blank(Kind::Pool, pool.name, [pool.min, pool.max, pool.workers])
        });
        readings.collect()
    }

    fn set(&self, name: &str, size: usize) -> Result<(), String> {
        self.resize(name, size).map_err(|error| error.to_string())
    }
}

/// A stage that is held up by the next has results in hand and few items waiting, so only the
/// slowest stage shows a backlog.
impl Lever for Pipelines {
    fn read(&self) -> Vec<Reading> {
        let stages = self.status().into_iter().flat_map(|pipeline| {
            pipeline.stages.into_iter().map(move |stage| {
                let name = format!("{}/{}", pipeline.name, stage.name);
                let ended = stage.done + stage.rejected;
                Reading {
                    queued: (stage.arrived.saturating_sub(ended) as usize)
                        .saturating_sub(stage.concurrency),
                    arrived: stage.arrived,
                    ended,
                    busy_time: stage.busy_time,
                    ..blank(Kind::Stage, name, [stage.min, stage.max, stage.concurrency])
                }
            })
        });
        stages.collect()
    }

    /// Either name may have a slash of its own.
    fn set(&self, name: &str, size: usize) -> Result<(), String> {
        let mut cuts = name.match_indices('/').map(|(at, _)| (&name[..at], &name[at + 1..]));
        let is_set =
            cuts.any(|(pipeline, stage)| self.set_concurrency(pipeline, stage, size).is_ok());
        is_set.then_some(()).ok_or_else(|| "the pipeline has ended".into())
    }
}

impl Lever for Resources {
    fn read(&self) -> Vec<Reading> {
        let readings = self.status().into_iter().map(|pool| Reading {
            is_sick: pool.health != Health::Healthy,
            queued: pool.waiting,
            arrived: pool.checkouts + pool.refusals + pool.waiting as u64,
            ended: pool.checkouts.saturating_sub(pool.in_use as u64),
            busy_time: pool.held_time,
            ..blank(Kind::Resources, pool.name, [pool.min, pool.max, pool.size])
        });
        readings.collect()
    }

    fn set(&self, name: &str, size: usize) -> Result<(), String> {
        self.resize(name, size).map_err(|error| error.to_string())
    }
}
