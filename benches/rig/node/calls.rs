//! The work between processes: remote actors, the cache, durable entities and sagas.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use actix::{Context, Handler, Message};
use bytes::Bytes;
use greenroom::{
    Builder, Node,
    actor::{Address, Spec},
    cluster::ShardStatus,
    entity::{Command, Durable, Effects, State},
    remote::Protocol,
};
use serde::{Deserialize, Serialize};

use super::local::{Add, Counter};
use crate::rig::{
    load::{after, closed, open, visit},
    work::{VALUE_BYTES, WorkOrder, key_of, value},
};
use crate::shared::saga::{self, SAGA};

/// The tells between two looks at the clock.
const BATCH: u64 = 1000;

const RETRY_AFTER: Duration = Duration::from_millis(10);

/// The reply is the next number.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Echo(u64);

impl Handler<Echo> for Counter {
    type Result = u64;

    fn handle(&mut self, Echo(number): Echo, _: &mut Context<Self>) -> u64 {
        number + 1
    }
}

/// The reply is the length.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Weigh(Bytes);

impl Handler<Weigh> for Counter {
    type Result = u64;

    fn handle(&mut self, Weigh(bytes): Weigh, _: &mut Context<Self>) -> u64 {
        bytes.len() as u64
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Item {
    writes: u64,
    value: Bytes,
}

impl State for Item {}

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Put(Bytes);

impl Command<Put> for Item {
    fn handle(&mut self, Put(value): Put, _: &mut Effects<Durable<Self>>) {
        *self = Self { writes: self.writes + 1, value };
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("(u64, Bytes)")]
struct Get;

impl Command<Get> for Item {
    fn handle(&mut self, _: Get, _: &mut Effects<Durable<Self>>) -> (u64, Bytes) {
        (self.writes, self.value.clone())
    }
}

pub(super) fn describe(node: Builder) -> Builder {
    let counters = Protocol::<Counter>::new("counter").message::<Add>("add");
    let node = node
        .protocol(counters.message::<Echo>("echo").message::<Weigh>("weigh"))
        .entity(Durable::<Item>::named("item").command::<Put>("put").command::<Get>("get"));
    saga::describe(node, drop)
}

pub(super) async fn start(node: &Node) {
    node.actors().spawn(Spec::new("counter", Counter::default)).await.unwrap();
}

pub(super) async fn obey(node: &Node, order: &WorkOrder) -> Option<Vec<f64>> {
    let counter = node.remote::<Counter>(&"b".parse().unwrap(), "counter");
    let echo = async |call| assert_eq!(counter.ask(Echo(call)).await.unwrap(), call + 1);
    let item = |key: u64| node.sharded::<Durable<Item>>(&format!("item-{key}"));
    let put = async |key, call| item(key).ask(Put(value(call).into())).await;
    let write = async |keys, call| put(key_of(call, keys), call).await.unwrap();
    Some(match order.parts() {
        ("remote_tell", &[millis]) => remote_tell(&counter, millis).await,
        ("closed echo", &[_, callers, millis]) => closed(callers, millis, echo).await,
        ("open echo", &[_, rate, millis]) => open(rate, after(millis), echo).await,
        ("closed bytes", &[size, callers, millis]) => {
            let bytes: Bytes =
                std::iter::repeat_with(|| fastrand::u8(..)).take(size as usize).collect();
            let weigh =
                async |_| assert_eq!(counter.ask(Weigh(bytes.clone())).await.unwrap(), size);
            closed(callers, millis, weigh).await
        }
        ("fill cache", &[keys]) => vec![fill_cache(node, &far_entries(node, keys).await.1).await],
        ("closed cache", &[keys, callers, millis]) => cache_get(node, keys, callers, millis).await,
        ("fill items", &[keys]) => {
            vec![visit(keys, async |key| put(key, key).await.map(|()| 1).unwrap()).await]
        }
        ("closed items", &[keys, callers, millis]) => {
            closed(callers, millis, async |call| write(keys, call).await).await
        }
        ("closed keyed items", &[keys, callers, millis]) => {
            let write = async |call| {
                let item = item(key_of(call, keys)).keyed(&format!("{}-{call}", node.name()));
                item.ask(Put(value(call).into())).await.unwrap();
            };
            closed(callers, millis, write).await
        }
        ("open items", &[keys, rate, millis]) => {
            open(rate, after(millis), async |call| write(keys, call).await).await
        }
        ("count items", &[keys]) => {
            let counts = RefCell::new(vec![0.0; keys as usize]);
            let count = async |key| {
                let (writes, value) = item(key).ask(Get).await.unwrap();
                assert_eq!(value.len(), VALUE_BYTES);
                counts.borrow_mut()[key as usize] = writes as f64;
                1
            };
            visit(keys, count).await;
            counts.into_inner()
        }
        ("recover items", &[keys]) => {
            let insist = async |key| {
                while put(key, key).await.is_err() {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
                1
            };
            vec![visit(keys, insist).await]
        }
        ("closed sagas", &[_, callers, millis]) => {
            let run = async |call: u64| {
                let saga = node.workflow(SAGA, &format!("{}-{call}", node.name()));
                assert_eq!(saga.run(&call).await.unwrap(), call + 3);
            };
            closed(callers, millis, run).await
        }
        _ => return None,
    })
}

async fn remote_tell(counter: &Address<Counter>, millis: u64) -> Vec<f64> {
    let before = counter.ask(Add(0)).await.unwrap();
    let began = Instant::now();
    let mut sent = 0;
    while began.elapsed() < Duration::from_millis(millis) {
        for number in sent..sent + BATCH {
            counter.tell(Add(number)).await.unwrap();
        }
        sent += BATCH;
    }
    assert_eq!(counter.ask(Add(0)).await.unwrap() - before, (0..sent).sum::<u64>());
    vec![sent as f64, began.elapsed().as_secs_f64()]
}

/// The shards, and `count` keys that other nodes lead, with their values.
async fn far_entries(node: &Node, count: u64) -> (Vec<ShardStatus>, Vec<(String, Bytes)>) {
    let shards = node.cluster_status().await.shards;
    let far = shards.iter().filter(|it| it.leader.as_ref() != Some(node.name())).map(|it| it.id);
    let far: Vec<_> = far.collect();
    assert!(!far.is_empty(), "this node leads every shard");
    let entries = (0..).map(|number| (format!("key-{number}"), value(number).into()));
    let entries = entries.filter(|(key, _)| far.contains(&node.shard_of(key).unwrap()));
    (shards, entries.take(count as usize).collect())
}

async fn fill_cache(node: &Node, entries: &[(String, Bytes)]) -> f64 {
    let set = async |at| {
        let (key, value) = &entries[at as usize];
        node.cache().set(key, value.clone(), None).await.map(|_| 1).unwrap()
    };
    visit(entries.len() as u64, set).await
}

/// A run in which a shard has moved does not count, since some of its reads may have been local.
async fn cache_get(node: &Node, keys: u64, callers: u64, millis: u64) -> Vec<f64> {
    const RUNS_MAX: usize = 20;
    for _ in 0..RUNS_MAX {
        let (shards, entries) = far_entries(node, keys).await;
        // A move since the cache was filled makes other keys the far ones.
        fill_cache(node, &entries).await;
        let get = async |call| {
            let (key, value) = &entries[key_of(call, keys) as usize];
            assert_eq!(node.cache().get(key).await.unwrap().unwrap().value, value);
        };
        let figures = closed(callers, millis, get).await;
        if node.cluster_status().await.shards == shards {
            return figures;
        }
    }
    panic!("shards moved during each of {RUNS_MAX} runs");
}
