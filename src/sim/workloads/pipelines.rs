//! The workload `pipeline`: each node's items pass through stages that panic, stall and call other
//! nodes, and all must be consumed with a bounded number in flight.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use actix::Message;
use futures_util::stream;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::{
    actor::{Async, AsyncActor, AsyncHandler, Ctx},
    collections::VecMap,
    ids::NodeName,
    node::Node,
    pipeline::{PipelineSpec, Producer, Stage},
    pool::PoolSpec,
    remote::Protocol,
    routing::RouteSpec,
    sim::{Simulation, inject_panic, scenario::ScenarioSpec},
};

const PIPELINE: &str = "sim.pipeline";
const POOL: &str = "sim.doublers";

/// Of each of the three stages.
const DEMAND: usize = 16;

/// Long enough that a fault finds items on other nodes.
const WORK: Duration = Duration::from_millis(20);

/// How often a producer looks at its log when it has read all of it.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The consumer stalls at one item, for long enough that more than the demand waits in the log.
const STALL: Duration = Duration::from_secs(2);
const STALLS_AT: u64 = 100;

/// One node's input and output, which outlive its crashes as an outside store would.
#[derive(Default)]
struct Log {
    /// The item at each position is that position.
    length: u64,
    committed: u64,
    consumed: BTreeSet<u64>,
    /// Items that have had their panic.
    tripped: BTreeSet<u64>,
    /// Items that the node's present pipeline has read and not consumed, and the most there were.
    in_flight: usize,
    most_in_flight: usize,
}

impl Log {
    fn note_read(&mut self) {
        self.in_flight += 1;
        self.most_in_flight = self.most_in_flight.max(self.in_flight);
    }
}

#[derive(Clone, Default)]
struct Logs(Arc<Mutex<VecMap<NodeName, Arc<Mutex<Log>>>>>);

impl Logs {
    fn of(&self, node: &Node) -> Arc<Mutex<Log>> {
        self.0.lock().entry(node.name().clone()).or_default().clone()
    }
}

struct Doubler;

#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Double(u64);

impl AsyncActor for Doubler {}

impl AsyncHandler<Double> for Doubler {
    async fn handle(&mut self, Double(number): Double, _: &mut Ctx<Self>) -> u64 {
        sleep(WORK).await;
        number * 2
    }
}

pub(super) fn equip(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    let logs = Logs::default();
    let [starting, appending] = [(); 2].map(|()| logs.clone());
    simulation
        .hosting(|builder| {
            builder.protocol(Protocol::<Async<Doubler>>::new(POOL).message::<Double>("double"))
        })
        .on_start(async move |node| start(&node, starting.of(&node)).await)
        .workload("pipeline", async move |node, operation| {
            appending.of(&node).lock().length += 1;
            for status in node.pipelines().status().iter().filter(|it| it.name == PIPELINE) {
                let held: usize = status.stages.iter().map(|stage| stage.held).sum();
                assert!(held <= 3 * DEMAND, "the pipeline holds {held} items");
            }
            let concurrency = 2 + (operation.random % 7) as usize;
            node.pipelines().set_concurrency(PIPELINE, "double", concurrency)
        })
        .invariant("every_item_is_consumed", async move |_| {
            let logs = logs.0.lock();
            if logs.values().all(|log| log.lock().length == 0) {
                return Err("no item was produced".to_owned());
            }
            logs.iter().try_for_each(|(node, log)| {
                let log = log.lock();
                if log.most_in_flight > 3 * DEMAND {
                    return Err(format!("{node} had {} items in flight", log.most_in_flight));
                }
                match (0..log.length).find(|item| !log.consumed.contains(item)) {
                    Some(item) => Err(format!("item {item} of {node} was not consumed")),
                    None if log.committed < log.length => Err(format!("{node} has not settled")),
                    None => Ok(()),
                }
            })
        })
}

/// The node's log, through a stage that panics and the cluster's pool, to a consumer.
async fn start(node: &Node, log: Arc<Mutex<Log>>) -> Result<(), anyhow::Error> {
    node.pools().spawn(PoolSpec::new(POOL, || Async::new(Doubler)).workers(4, 64)).await?;
    let doublers = node.routing().router(RouteSpec::<Async<Doubler>>::new(POOL).anywhere()).await?;

    let [reading, tripping, writing] = [(); 3].map(|()| log.clone());
    let producer = Producer::new(move |from| {
        stream::unfold((from, reading.clone()), async |(position, log): (u64, Arc<Mutex<Log>>)| {
            while log.lock().length <= position {
                sleep(POLL_INTERVAL).await;
            }
            log.lock().note_read();
            Some((position, (position + 1, log)))
        })
    });
    let trip = async move |item: u64| {
        if item % 29 == 7 && tripping.lock().tripped.insert(item) {
            inject_panic();
        }
        Double(item)
    };
    let consume = async move |doubled: u64| {
        if doubled / 2 == STALLS_AT {
            sleep(STALL).await;
        }
        let mut log = writing.lock();
        log.consumed.insert(doubled / 2);
        log.in_flight -= 1;
    };
    log.lock().in_flight = 0;
    let mut committed = log.lock().committed;
    let double = Stage::at("double", doublers.address()).concurrency(2, 8).attempts(20);
    let spec = PipelineSpec::new(PIPELINE, producer.starting_at(committed))
        .then(Stage::new("trip", trip).concurrency(2, 2).demand(DEMAND))
        .then(double.demand(DEMAND))
        .then(Stage::new("consume", consume).demand(DEMAND));
    let pipeline = node.pipelines().spawn(spec).await?;
    tokio::task::spawn_local(async move {
        while let Some(settled) = pipeline.settled_past(committed).await {
            committed = settled;
            log.lock().committed = settled;
        }
    });
    Ok(())
}
