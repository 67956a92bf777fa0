//! Disks that are no longer what their nodes wrote.

mod copies;
mod damage;
mod delays;

use futures_util::future::join_all;

use super::*;
use crate::{
    Error,
    entity::{Command, Durable, Effects, State},
    jobs::QueueSpec,
    workflow::{Context, Signal, Workflow},
};

const COUNTERS: usize = 32;

/// Ends with the value of its first signal.
const WAITER: Workflow<(), u64> = Workflow::new("waiter");
const GO: Signal<u64> = Signal::new("go");

#[derive(Default, Serialize, Deserialize)]
struct Counter(u64);

impl State for Counter {}

impl Command<Add> for Counter {
    fn handle(&mut self, Add(amount): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += amount;
        self.0
    }
}

fn counters(seed: u64, nodes: usize) -> Cluster {
    counters_in(12, seed, nodes)
}

/// Counters leave memory after a second, so that a later call reads the disk.
fn counters_in(shards: u16, seed: u64, nodes: usize) -> Cluster {
    Cluster::new(seed, nodes, move |mut config| {
        config.cluster.shards = shards;
        let counter = Durable::<Counter>::named("counter").command::<Add>("add");
        Node::builder(config)
            .entity(counter.passivate_after(secs(1)))
            .queue(QueueSpec::<u64>::new("chores"))
            .workflow(WAITER.runs(async |ctx: Context, ()| ctx.signal(GO).await).accepts(GO))
    })
}

async fn add_to_all(node: &Node, amount: u64) -> Vec<u64> {
    let add = async |key: usize| {
        let counter: Address<Durable<Counter>> = node.sharded(&key.to_string());
        counter.ask(Add(amount)).await.unwrap()
    };
    join_all((0..COUNTERS).map(add)).await
}

impl Cluster {
    /// Adds to every counter by way of `node`, and returns the value that they all have then.
    fn add_to_all(&mut self, node: usize, amount: u64) -> u64 {
        let values = self.on(node, async move |node| add_to_all(&node, amount).await);
        assert_eq!(values, [values[0]; COUNTERS]);
        values[0]
    }

    #[track_caller]
    fn assert_stops(&mut self, node: usize, cause: &str) {
        let error = self.failure(node);
        assert!(matches!(&error, Error::Storage(why) if why.contains(cause)), "{error}");
    }

    fn restart_and_settle(&mut self, node: usize) {
        self.restart(node);
        self.on(node, async |_| ());
        self.settle();
    }
}
