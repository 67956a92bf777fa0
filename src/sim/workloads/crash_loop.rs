//! The workload `crash_loop`: each node has a child for every key, and that of key 0 panics at every
//! message.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Actor, Context, Handler, Message};
use parking_lot::Mutex;

use crate::{
    actor::{self, Backoff, PartitionedSpec},
    node::Node,
    sim::{Simulation, check::Findings, inject_panic, scenario::ScenarioSpec},
};

const SUPERVISOR: &str = "sim.children";

/// The number of partitions is always a multiple of this, so each lies within one of the first.
const FIRST_PARTITIONS: usize = 4;

/// Short, so that the loop is a tight one.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));

/// The restarts of healthy children. Only those in the partition of child 0 are right.
type Restarts = Arc<Mutex<Findings>>;

pub(super) struct Child {
    /// At every message.
    pub(super) panics: bool,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct Poke;

impl Actor for Child {
    type Context = Context<Self>;
}

impl Handler<Poke> for Child {
    type Result = ();

    fn handle(&mut self, _: Poke, _: &mut Context<Self>) {
        if self.panics {
            inject_panic();
        }
    }
}

fn name(key: usize) -> String {
    format!("sim.child.{key}")
}

pub(super) fn equip(simulation: Simulation, spec: &ScenarioSpec) -> Simulation {
    let keys = spec.most_keys("crash_loop");
    let restarts = Restarts::default();
    let starting = restarts.clone();
    simulation
        .on_start(async move |node| start(&node, keys, &starting).await)
        .workload("crash_loop", async |node, operation| -> Result<(), anyhow::Error> {
            if operation.random % 64 == 0 {
                let partitions = FIRST_PARTITIONS * (1 + (operation.random >> 8) as usize % 4);
                node.actors().resize_partitioned(SUPERVISOR, partitions)?;
            }
            let child = node.actors().lookup::<Child>(&name(operation.key));
            Ok(child.ok_or(anyhow::anyhow!("the child has ended"))?.ask(Poke).await?)
        })
        .invariant("only_its_partition", async move |node| {
            if let Some(key) =
                (0..keys).find(|&key| node.actors().lookup::<Child>(&name(key)).is_none())
            {
                return Err(format!("child {key} has ended"));
            }
            restarts
                .lock()
                .verdict("children were restarted with the partition of child 0")
                .map(drop)
        })
}

async fn start(node: &Node, keys: usize, restarts: &Restarts) -> Result<(), anyhow::Error> {
    let spec = PartitionedSpec::new(SUPERVISOR)
        .partitions(FIRST_PARTITIONS, 64)
        .intensity(3, Duration::from_secs(5))
        .backoff(BACKOFF);
    let supervisor = node.actors().supervise_partitioned(spec)?;
    let partitions: Vec<_> = (0..keys).map(|key| supervisor.partition_of(name(key))).collect();
    for key in 0..keys {
        let is_neighbour = partitions[key] == partitions[0];
        let restarts = restarts.clone();
        let starts = AtomicU64::new(0);
        let factory = move || {
            match (key, starts.fetch_add(1, Relaxed)) {
                (0, _) | (_, 0) => {}
                _ if is_neighbour => restarts.lock().note(Ok(())),
                _ => restarts.lock().note(Err(format!("child {key} was restarted"))),
            }
            Child { panics: key == 0 }
        };
        supervisor.spawn(name(key), actor::Spec::new(name(key), factory).backoff(BACKOFF)).await?;
    }
    Ok(())
}
