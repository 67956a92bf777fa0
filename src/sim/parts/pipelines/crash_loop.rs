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
    actor::{Backoff, PartitionedSpec, Spec},
    node::Node,
    sim::{Simulation, inject_panic, scenario::Workload},
};

const SUPERVISOR: &str = "sim.children";

/// The number of partitions is always a multiple of this, so each lies within one of the first.
const FIRST_PARTITIONS: usize = 4;

/// Short, so that the loop is a tight one.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));

#[derive(Default)]
struct Witness {
    bystanders: AtomicU64,
    stranger: Mutex<Option<String>>,
}

struct Child(usize);

#[derive(Message)]
#[rtype("()")]
struct Poke;

impl Actor for Child {
    type Context = Context<Self>;
}

impl Handler<Poke> for Child {
    type Result = ();

    fn handle(&mut self, _: Poke, _: &mut Context<Self>) {
        if self.0 == 0 {
            inject_panic();
        }
    }
}

fn name(key: usize) -> String {
    format!("sim.child.{key}")
}

pub(super) fn equip(simulation: Simulation, workload: &Workload) -> Simulation {
    let keys = workload.keys;
    let witness = Arc::<Witness>::default();
    let starting = witness.clone();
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
            if witness.bystanders.load(Relaxed) == 0 {
                return Err("no partition was taken down, so nothing was shown".into());
            }
            witness.stranger.lock().clone().map_or(Ok(()), Err)
        })
}

async fn start(node: &Node, keys: usize, witness: &Arc<Witness>) -> Result<(), anyhow::Error> {
    let spec = PartitionedSpec::new(SUPERVISOR)
        .partitions(FIRST_PARTITIONS, 64)
        .intensity(3, Duration::from_secs(5))
        .backoff(BACKOFF);
    let supervisor = node.actors().supervise_partitioned(spec)?;
    let partitions: Vec<_> = (0..keys).map(|key| supervisor.partition_of(name(key))).collect();
    for key in 0..keys {
        let is_neighbour = partitions[key] == partitions[0];
        let witness = witness.clone();
        let starts = AtomicU64::new(0);
        let factory = move || {
            match (key, starts.fetch_add(1, Relaxed)) {
                (0, _) | (_, 0) => {}
                _ if is_neighbour => _ = witness.bystanders.fetch_add(1, Relaxed),
                _ => *witness.stranger.lock() = Some(format!("child {key} was restarted")),
            }
            Child(key)
        };
        supervisor.spawn(name(key), Spec::new(name(key), factory).backoff(BACKOFF)).await?;
    }
    Ok(())
}
