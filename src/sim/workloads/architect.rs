//! Workloads that give the architect's strategies something to do. Their scenarios name the
//! decisions that it must verify.

use std::time::Duration;

use futures_util::stream;
use tokio::time::sleep;

use super::{
    crash_loop::{Child, Poke},
    resources::{Connections, PRIMARY},
};
use crate::{
    actor::{self, PartitionedSpec},
    codec::BoxError,
    node::Node,
    pipeline::{PipelineSpec, Producer, Stage},
    pool::resource::ResourceSpec,
    sim::{Simulation, scenario::ScenarioSpec},
};

const CHILDREN: usize = 64;
const CACHE_WRITE_COST: Duration = Duration::from_millis(4);
const QUERY_TIME: Duration = Duration::from_millis(40);
const SLOW_STAGE_MILLIS: u64 = 60;

pub(super) fn hot_table(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    simulation
        .on_start(async move |node| {
            node.cache().simulate_cost(CACHE_WRITE_COST);
            Ok::<_, String>(())
        })
        .workload("hot_table", async |node, it| {
            node.cache().set(&it.key.to_string(), "hot", None).await.map(drop)
        })
}

/// Each value has 1 KB.
pub(super) fn near_reads(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    simulation.workload("near_reads", async |node, it| {
        let load = async || Ok::<_, String>(Some([0; 1000]));
        node.cache().get_or_load(&it.key.to_string(), None, load).await.map(drop)
    })
}

pub(super) fn queries(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    simulation
        .on_start(async |node| {
            let connections = Connections::new(&node, PRIMARY, Default::default());
            node.resources().add(ResourceSpec::new("database", connections).size(2, 64))
        })
        .workload("queries", async move |node, _| {
            let pool =
                node.resources().lookup::<Connections>("database").ok_or("the node is stopping")?;
            let _connection = pool.get().await?;
            sleep(QUERY_TIME).await;
            Ok::<_, BoxError>(())
        })
}

/// Each operation starts an import, unless its node has one. That has as many items as eight workers
/// of its slow stage could do in the run.
pub(super) fn slow_stage(simulation: Simulation, spec: &ScenarioSpec) -> Simulation {
    let items = 8 * spec.duration.0.as_millis() as u64 / SLOW_STAGE_MILLIS;
    let stage = move |name, share: u32| {
        let work = async move |item: u64| {
            sleep(Duration::from_millis(SLOW_STAGE_MILLIS) / share).await;
            item
        };
        Stage::new(name, work).concurrency(1, 8)
    };
    let import = async move |node: Node, _| {
        if node.pipelines().lookup("import").is_some() {
            return Ok(());
        }
        let spec =
            PipelineSpec::new("import", Producer::new(move |from| stream::iter(from..items)));
        let spec = spec
            .then(stage("parse", 20))
            .then(stage("enrich", 1))
            .then(Stage::new("store", async |_: u64| ()));
        node.pipelines().spawn(spec).await.map(drop)
    };
    simulation.workload("slow_stage", import).invariant(
        "only_the_slow_stage_has_grown",
        async |node| {
            let decisions = node.decisions().await;
            let other = decisions
                .iter()
                .find(|it| it.target.starts_with("import/") && it.target != "import/enrich");
            other.map_or(Ok(()), |decision| Err(decision.to_string()))
        },
    )
}

/// Each operation crashes the child of its key, unless that has a crash to come.
pub(super) fn failing_child(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    let start = async |node: Node| {
        let spec =
            PartitionedSpec::new("devices").partitions(2, 32).intensity(2, Duration::from_secs(10));
        let devices = node.actors().supervise_partitioned(spec)?;
        for name in (0..CHILDREN).map(|key| format!("device-{key}")) {
            devices.spawn(&name, actor::Spec::new(&name, || Child { panics: true })).await?;
        }
        Ok::<_, actor::PartitionError>(())
    };
    simulation.on_start(start).workload("failing_child", async |node, it| {
        let child = node.actors().lookup::<Child>(&format!("device-{}", it.key % CHILDREN));
        let child = child.filter(|child| child.mailbox_depth() == Some(0));
        child.and_then(|child| child.try_tell(Poke).ok()).ok_or("it is down")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(name: &str) {
        let report = Simulation::default().play(name, 7).unwrap();
        assert!(report.passed, "{report}");
    }

    #[test]
    fn a_hot_table_is_split_and_merged() {
        passes("hot-table");
    }

    #[test]
    fn a_near_cache_grows_and_shrinks() {
        passes("near-cache");
    }

    #[test]
    fn a_resource_pool_grows_and_shrinks() {
        passes("busy-database");
    }

    #[test]
    fn the_slow_stage_of_a_pipeline_grows() {
        passes("slow-stage");
    }

    #[test]
    fn a_supervisor_is_split_around_a_failing_child_and_merged() {
        passes("failing-child");
    }
}
