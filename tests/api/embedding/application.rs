//! An application that uses every part of a node, so that each has something to leave behind.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::{path::Path, sync::Arc, time::Duration};

use actix::prelude::*;
use greenroom::{
    BoxError, Builder, Config, Node,
    actor::Spec,
    entity::{Command, Durable, Effects, ShardedSpec, State},
    jobs::{Attempt, QueueSpec},
    pool::{
        PoolSpec,
        resource::{ResourceSpec, Source},
    },
    remote::Protocol,
    workflow::{self, Activity, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

/// Longer than any loaded machine stalls.
pub const PATIENCE: Duration = Duration::from_secs(60);

const ERRAND: Workflow<u64, u64> = Workflow::new("errand");
const DOUBLE: Activity<u64, u64> = Activity::new("double");

/// A value of the host's. Its count tells whether a node still holds what it was given.
pub type Lent = Arc<()>;

#[derive(Default, Serialize, Deserialize)]
pub struct Counter(u64);

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
pub struct Add(pub u64);

impl State for Counter {}

impl Command<Add> for Counter {
    fn handle(&mut self, Add(n): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += n;
        self.0
    }
}

/// It holds a value, and runs what it is sent.
pub struct Holder<T> {
    _held: T,
}

impl<T: Unpin + 'static> Actor for Holder<T> {
    type Context = Context<Self>;
}

impl<T: Unpin + 'static> Handler<Add> for Holder<T> {
    type Result = u64;

    fn handle(&mut self, Add(n): Add, _: &mut Context<Self>) -> u64 {
        n
    }
}

#[derive(Message)]
#[rtype("()")]
pub struct Run(pub fn());

impl<T: Unpin + 'static> Handler<Run> for Holder<T> {
    type Result = ();

    fn handle(&mut self, Run(script): Run, _: &mut Context<Self>) {
        script();
    }
}

impl Source for Holder<Lent> {
    type Item = ();

    async fn get(&self) -> Result<(), BoxError> {
        Ok(())
    }

    async fn check(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn resize(&self, _: usize) {}
}

pub fn holders<T: Clone>(value: &T) -> impl Fn() -> Holder<T> + use<T> {
    let value = value.clone();
    move || Holder { _held: value.clone() }
}

pub fn config(folder: &Path) -> Config {
    let mut config = Config::default();
    config.node.data_dir = folder.into();
    config.node.listen.set_port(0);
    config.cluster.shards = 4;
    config.actors.schedulers = 2;
    config.actors.ask_timeout = PATIENCE;
    config
}

async fn errand(ctx: workflow::Context, n: u64) -> Result<u64, WorkflowError> {
    ctx.activity(DOUBLE, &n).await
}

pub fn describe(config: Config, lent: &Lent) -> Builder {
    let (holder, for_activity) = (holders(lent), lent.clone());
    let protocol = Protocol::new("holder").message::<Add>("add");
    Node::builder(config)
        .entity(Durable::<Counter>::named("counter").command::<Add>("add"))
        .sharded(ShardedSpec::new(protocol, move |_| holder()))
        .queue(QueueSpec::<u64>::new("chores"))
        .workflow(ERRAND.runs(errand))
        .activity(DOUBLE, async move |_, n| {
            let _held = &for_activity;
            Ok(2 * n)
        })
}

/// Returns how often this has been done to the node's cluster.
pub async fn exercise(node: &Node, lent: &Lent) -> u64 {
    node.ready(PATIENCE).await.unwrap();
    let times = node.sharded::<Durable<Counter>>("times").ask(Add(1)).await.unwrap();
    let sharded = node.sharded::<Holder<Lent>>("key");
    let local = node.actors().spawn(Spec::new("local", holders(lent))).await.unwrap();
    let pool = node.pools().spawn(PoolSpec::new("pool", holders(lent))).await.unwrap();
    for address in [sharded, local, pool] {
        assert_eq!(address.ask(Add(3)).await.unwrap(), 3);
    }
    let database = ResourceSpec::new("database", holders(lent)()).size(1, 1);
    drop(node.resources().add(database).unwrap().get().await.unwrap());
    node.cache().set("key", "value", None).await.unwrap();

    let mut news = node.topic::<u64>("news").subscribe().await.unwrap();
    let (chores, topic) = (node.queue::<u64>("chores").unwrap(), node.topic::<u64>("news"));
    let announce = async move |n: u64, _: Attempt| {
        topic.publish_now(&n).unwrap();
        Ok(())
    };
    chores.work(announce).await.unwrap();
    chores.enqueue(&times).await.unwrap();
    // An earlier run's job may be run again.
    while news.recv().await.unwrap().unwrap() != times {}

    let errand = node.workflow(ERRAND, &times.to_string());
    errand.start(&times).await.unwrap();
    assert_eq!(errand.result().await.unwrap(), 2 * times);
    times
}
