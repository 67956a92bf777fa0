//! Stories of whole clusters on virtual time. This file has what they share: a small application
//! of sharded actors, and further ways to drive a [`Cluster`].

mod architect;
#[cfg(feature = "cli")]
mod attention;
mod cache;
mod capacity;
mod clients;
mod clocks;
mod discovery;
mod disk;
mod durable;
mod entities;
mod events;
mod founding;
mod fuzz;
mod guards;
mod jobs;
mod leases;
mod life_cycle;
mod losses;
#[cfg(feature = "http")]
mod metrics;
mod overload;
mod pipelines;
mod races;
mod releases;
mod remote;
mod residents;
mod routing;
mod secrets;
mod services;
mod shards;
mod surroundings;
mod topics;
mod traces;
mod values;
#[cfg(feature = "forecast")]
mod wire;
mod workflows;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use actix::Message;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    Builder, Config, Node, NodeName, ShardId,
    actor::{
        Address, Async, AsyncActor, AsyncHandler, Ctx,
        tests::{millis, secs},
    },
    entity::{HandOver, ShardedSpec},
    remote::Protocol,
    sim::{
        Cluster, SimDisk,
        names::{node_name as name, node_number},
    },
};

/// Records, by key, what the activations of all tallies do on all nodes. It outlives their crashes.
#[derive(Clone, Default)]
struct Witness(Arc<Mutex<BTreeMap<String, Record>>>);

#[derive(Clone, Default)]
struct Record {
    activations: u64,
    /// Messages taken by an activation after a later one had started.
    overlaps: u64,
    stops: u64,
    /// The numbers that were added, in order.
    added: Vec<u64>,
}

impl Witness {
    fn with<T>(&self, key: &str, change: impl FnOnce(&mut Record) -> T) -> T {
        change(self.0.lock().entry(key.to_owned()).or_default())
    }

    fn of(&self, key: &str) -> Record {
        self.with(key, |record| record.clone())
    }

    fn overlaps(&self) -> u64 {
        self.0.lock().values().map(|record| record.overlaps).sum()
    }
}

/// Counts the numbers that it is given. The key `broken` panics at every start.
struct Tally {
    key: String,
    node: NodeName,
    activation: u64,
    count: u64,
    witness: Witness,
}

type TallyAddress = Address<Async<Tally>>;

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Add(u64);

#[derive(Message, Serialize, Deserialize)]
#[rtype("(NodeName, u64)")]
struct Read;

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
enum Misbehave {
    Sleep(Duration),
    Panic,
}

/// Asks another tally to add, and replies with that one's count.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<u64>")]
struct Forward(TallyAddress, u64);

impl Tally {
    fn new(key: &str, node: &NodeName, witness: &Witness) -> Async<Self> {
        let activation = witness.with(key, |record| {
            record.activations += 1;
            record.activations
        });
        if key == "broken" {
            crate::sim::inject_panic()
        }
        Async::new(Self {
            key: key.into(),
            node: node.clone(),
            activation,
            count: 0,
            witness: witness.clone(),
        })
    }
}

impl AsyncActor for Tally {
    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        self.witness.with(&self.key, |record| record.stops += 1);
    }
}

impl AsyncHandler<Add> for Tally {
    async fn handle(&mut self, Add(number): Add, _: &mut Ctx<Self>) -> u64 {
        self.witness.with(&self.key, |record| {
            record.overlaps += u64::from(record.activations != self.activation);
            record.added.push(number);
        });
        self.count += 1;
        self.count
    }
}

impl AsyncHandler<Read> for Tally {
    async fn handle(&mut self, _: Read, _: &mut Ctx<Self>) -> (NodeName, u64) {
        (self.node.clone(), self.count)
    }
}

impl AsyncHandler<Misbehave> for Tally {
    async fn handle(&mut self, how: Misbehave, _: &mut Ctx<Self>) {
        match how {
            Misbehave::Sleep(span) => tokio::time::sleep(span).await,
            Misbehave::Panic => crate::sim::inject_panic(),
        }
    }
}

impl AsyncHandler<Forward> for Tally {
    async fn handle(&mut self, Forward(to, number): Forward, _: &mut Ctx<Self>) -> Option<u64> {
        to.ask(Add(number)).await.ok()
    }
}

impl HandOver for Tally {
    type State = u64;

    fn hand_over(&mut self) -> Option<u64> {
        Some(self.count)
    }

    fn take_over(&mut self, count: u64) {
        self.count = count;
    }
}

fn tallies(witness: &Witness) -> ShardedSpec<Async<Tally>> {
    let protocol = Protocol::new("tally")
        .message::<Add>("add")
        .message::<Read>("read")
        .message::<Misbehave>("misbehave")
        .message::<Forward>("forward");
    let witness = witness.clone();
    ShardedSpec::new(protocol, move |it| Tally::new(it.key(), it.node(), &witness)).hand_over()
}

/// With 12 shards, which keeps tests quick, and whatever `adjust` changes.
fn application(witness: &Witness, adjust: fn(&mut Config)) -> impl Fn(Config) -> Builder + use<> {
    let witness = witness.clone();
    move |mut config| {
        config.cluster.shards = 12;
        adjust(&mut config);
        Node::builder(config).sharded(tallies(&witness))
    }
}

fn cluster_with(seed: u64, nodes: usize, adjust: fn(&mut Config)) -> (Cluster, Witness) {
    let witness = Witness::default();
    (Cluster::new(seed, nodes, application(&witness, adjust)), witness)
}

fn cluster(seed: u64, nodes: usize) -> (Cluster, Witness) {
    cluster_with(seed, nodes, |_| {})
}

fn tally(node: &Node, key: &str) -> TallyAddress {
    node.sharded(key)
}

fn number(name: &NodeName) -> usize {
    node_number(name.as_str())
}

impl Cluster {
    fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.world.rng
    }

    fn disk(&self, node: usize) -> SimDisk {
        self.world.hosts[node].disk.clone()
    }

    fn shard_of(&mut self, key: &'static str) -> ShardId {
        let known = self
            .running()
            .into_iter()
            .find_map(|node| self.on(node, async move |node| node.shard_of(key)));
        known.expect("some node has a cluster")
    }

    fn leader_of(&mut self, key: &'static str) -> usize {
        let shard = self.shard_of(key);
        let mut leader = None;
        // It has none for a moment of every move.
        self.wait("the shard has a leader", |cluster| {
            leader = cluster.status(cluster.running()[0]).shards[shard.index()].leader.take();
            leader.is_some()
        });
        number(&leader.unwrap())
    }

    fn leads(&mut self, node: usize) -> usize {
        let status = self.status(self.running()[0]);
        status.shards.iter().filter(|shard| shard.leader == Some(name(node))).count()
    }

    /// Orders a planned move of the key's shard.
    fn pin(&mut self, key: &'static str, to: usize) {
        let shard = self.shard_of(key);
        self.wait("the control shard takes the pin", |cluster| {
            cluster.running().into_iter().any(|node| {
                let pin = async move |node: Node| {
                    node.shards().amend(|roster| roster.pin(shard, Some(name(to)))).await
                };
                cluster.on(node, pin).unwrap()
            })
        });
    }

    /// Sets `key-0`, `key-1` and so on in the cache, each to its own name.
    fn fill_cache(&mut self, node: usize, keys: usize) {
        self.on(node, async move |node| {
            let set = async |n| {
                node.cache().set(&format!("key-{n}"), format!("key-{n}"), None).await.unwrap()
            };
            futures_util::future::join_all((0..keys).map(set)).await;
        });
    }

    /// How many of those keys read back.
    fn cached(&mut self, node: usize, keys: usize) -> usize {
        self.on(node, async move |node| {
            let is_there = async |n| {
                let key = format!("key-{n}");
                node.cache().get(&key).await.unwrap().is_some_and(|entry| entry.value == key)
            };
            futures_util::future::join_all((0..keys).map(is_there))
                .await
                .into_iter()
                .filter(|it| *it)
                .count()
        })
    }
}
