//! Workloads that give the architect's strategies something to do. Their scenarios name the
//! decisions that it must verify.

use std::time::Duration;

use actix::{Actor, Context, Handler, Message};
use futures_util::stream;
use tokio::time::sleep;

use super::{Part, Simulation, Spec};
use crate::{
    actor::{self, PartitionedSpec},
    codec::BoxError,
    node::Node,
    pipeline::{PipelineSpec, Producer, Stage},
    pool::resource::{ResourceSpec, Source},
    sim::inject_panic,
};

pub(super) const PART: Part = Part {
    workloads: &["hot_table", "near_reads", "queries", "slow_stage", "failing_child"],
    scenarios: files!["hot-table", "near-cache", "busy-database", "slow-stage", "failing-child"],
    equip,
};

const CHILDREN: usize = 64;

/// Connections to a database that is never the limit.
struct Connections;

impl Source for Connections {
    type Item = ();

    async fn get(&self) -> Result<(), BoxError> {
        Ok(())
    }

    async fn check(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn resize(&self, _: usize) {}
}

struct Child;

#[derive(Message)]
#[rtype("()")]
struct Crash;

impl Actor for Child {
    type Context = Context<Self>;
}

impl Handler<Crash> for Child {
    type Result = ();

    fn handle(&mut self, _: Crash, _: &mut Context<Self>) {
        inject_panic();
    }
}

fn equip(simulation: Simulation, spec: &Spec) -> Simulation {
    let millis = Duration::from_millis;
    // Each kind once, however often the scenario names it.
    let named = PART.workloads.iter().filter(|kind| spec.has_workload(kind));
    named.fold(simulation, |simulation, &kind| match kind {
        "hot_table" => hot_table(simulation, millis(4)),
        "near_reads" => near_reads(simulation),
        "queries" => queries(simulation, millis(40)),
        "slow_stage" => slow_stage(simulation, millis(60), spec.duration.0),
        "failing_child" => failing_child(simulation),
        _ => simulation,
    })
}

fn hot_table(simulation: Simulation, cost: Duration) -> Simulation {
    simulation
        .on_start(async move |node| {
            node.cache().simulate_cost(cost);
            Ok::<_, String>(())
        })
        .workload("hot_table", async |node, it| {
            node.cache().set(&it.key.to_string(), "hot", None).await.map(drop)
        })
}

/// Each value has 1 KB.
fn near_reads(simulation: Simulation) -> Simulation {
    simulation.workload("near_reads", async |node, it| {
        let load = async || Ok::<_, String>(Some([0; 1000]));
        node.cache().get_or_load(&it.key.to_string(), None, load).await.map(drop)
    })
}

fn queries(simulation: Simulation, wait: Duration) -> Simulation {
    simulation
        .on_start(async |node| {
            node.resources().add(ResourceSpec::new("database", Connections).size(2, 64)).map(drop)
        })
        .workload("queries", async move |node, _| {
            let pool =
                node.resources().lookup::<Connections>("database").ok_or("the node is stopping")?;
            let _connection = pool.get().await?;
            sleep(wait).await;
            Ok::<_, BoxError>(())
        })
}

/// Each operation starts an import, unless its node has one. That has as many items as eight workers
/// of its slow stage could do in the run.
fn slow_stage(simulation: Simulation, wait: Duration, duration: Duration) -> Simulation {
    let items = 8 * duration.as_millis() as u64 / (wait.as_millis() as u64).max(1);
    let stage = move |name, share: u32| {
        let work = async move |item: u64| {
            sleep(wait / share).await;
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
fn failing_child(simulation: Simulation) -> Simulation {
    let start = async |node: Node| {
        let spec =
            PartitionedSpec::new("devices").partitions(2, 32).intensity(2, Duration::from_secs(10));
        let devices = node.actors().supervise_partitioned(spec)?;
        for name in (0..CHILDREN).map(|key| format!("device-{key}")) {
            devices.spawn(&name, actor::Spec::new(&name, || Child)).await?;
        }
        Ok::<_, actor::PartitionError>(())
    };
    simulation.on_start(start).workload("failing_child", async |node, it| {
        let child = node.actors().lookup::<Child>(&format!("device-{}", it.key % CHILDREN));
        let child = child.filter(|child| child.mailbox_depth() == Some(0));
        child.and_then(|child| child.try_tell(Crash).ok()).ok_or("it is down")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Scenario, scenario::built_in};

    fn passes(name: &str) {
        let (_, text) = built_in().find(|(known, _)| *known == name).unwrap();
        let report = Simulation::default().run(&Scenario::parse(name, text, &[]).unwrap(), 7);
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
