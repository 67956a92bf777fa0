//! Our side: a node as an application runs it, with an actor that carries out the orders.

mod calls;
mod local;

use std::{future::pending, process::ExitCode, sync::Mutex, time::Duration};

use actix::{Actor, AsyncContext, Context, fut::wrap_future};
use futures_util::future::LocalBoxFuture;
use greenroom::{
    Builder, Config, Node,
    actor::{Actors, Spec},
    cluster::{ClusterStatus, NodeState},
};
use tokio::time::{Instant, sleep};

use super::work::{WorkOrder, answer, orders};

/// Longer than the pause between two batches of moves.
const STILL: Duration = Duration::from_millis(600);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What one benchmark adds to the node.
#[derive(Clone, Copy)]
pub struct Application {
    pub describe: fn(Builder) -> Builder,
    pub obey: for<'a> fn(&'a Node, &'a WorkOrder) -> LocalBoxFuture<'a, Vec<f64>>,
}

impl Default for Application {
    fn default() -> Self {
        Self { describe: |node| node, obey: |_, order| order.refuse() }
    }
}

struct Driver(Option<LocalBoxFuture<'static, ()>>);

impl Actor for Driver {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(wrap_future(self.0.take().unwrap()));
    }
}

#[tokio::main]
pub async fn run(application: Application) -> ExitCode {
    let orders = Mutex::new(Some(orders()));
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let config = Config::load(None).unwrap();
    let (actors, node) = if std::env::args().any(|it| it == "bare") {
        (Actors::start(config.actors).unwrap(), None)
    } else {
        let builder = (application.describe)(calls::describe(Node::builder(config)));
        let node = builder.start().await.unwrap();
        calls::start(&node).await;
        (node.actors().clone(), Some(node))
    };
    let own_actors = actors.clone();
    let own_node = node.clone();
    let driver = move || {
        let mut orders = orders.lock().unwrap().take().expect("the driver is never restarted");
        let mut local = local::Local::new(own_actors.clone());
        let node = own_node.clone();
        Driver(Some(Box::pin(async move {
            while let Some(order) = orders.recv().await {
                answer(&match local.obey(&order).await {
                    Some(figures) => figures,
                    None => obey(node.as_ref().unwrap(), &order, application).await,
                });
            }
        })))
    };
    actors.spawn(Spec::new("driver", driver).scheduler(0)).await.unwrap();
    match node {
        Some(node) => panic!("the node has stopped: {:?}", node.stopped().await),
        None => pending().await,
    }
}

async fn obey(node: &Node, order: &WorkOrder, application: Application) -> Vec<f64> {
    if let ("settle", &[nodes]) = order.parts() {
        settle(node, nodes as usize).await;
        return Vec::new();
    }
    match calls::obey(node, order).await {
        Some(figures) => figures,
        None => (application.obey)(node, order).await,
    }
}

async fn settle(node: &Node, nodes: usize) {
    node.ready(Duration::MAX).await.unwrap();
    let mut shards = Vec::new();
    let mut since = Instant::now();
    while since.elapsed() < STILL {
        sleep(LOOK_EVERY).await;
        let status = node.cluster_status().await;
        if !is_whole(&status, nodes) || status.shards != shards {
            (shards, since) = (status.shards, Instant::now());
        }
    }
}

/// All are up, each shard has a leader and just its replicas, and no node leads over 1.3 times its
/// share, rounded up.
fn is_whole(status: &ClusterStatus, count: usize) -> bool {
    let ClusterStatus { nodes, shards, .. } = status;
    let leads = |name| shards.iter().filter(|it| it.leader.as_ref() == Some(name)).count();
    status.all_connected
        && nodes.iter().filter(|it| it.state == NodeState::Up).count() == count
        && shards.iter().all(|it| it.leader.is_some() && it.replicas.len() == count.min(3))
        && nodes.iter().all(|it| leads(&it.name) <= (shards.len() * 13).div_ceil(count * 10))
}
