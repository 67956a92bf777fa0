//! The actors of the built-in workloads. They do what the sample application's do, but model
//! their cost, and tell a witness of every message.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Actor, Context, Handler, Message};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    actor::{Async, AsyncActor, AsyncHandler, CallError, Ctx},
    entity::{Command, Durable, Effects, ShardedSpec, State},
    node::{Builder, Node},
    pool::PoolSpec,
    remote::Protocol,
    sim::{
        history::{Answer, Delivery, FIRST_ASKER},
        inject_panic,
        plan::Request,
        spend,
    },
};

const JOBS: &str = "sim.jobs";

/// Sees every room on every node.
#[derive(Clone)]
pub(super) struct Witness {
    millis: Arc<AtomicU64>,
    activations: Arc<AtomicU64>,
    deliveries: Arc<Mutex<Vec<Delivery>>>,
}

impl Witness {
    pub(super) fn new(millis: Arc<AtomicU64>) -> Self {
        Self { millis, activations: Arc::default(), deliveries: Arc::default() }
    }

    pub(super) fn deliveries_since(&self, origin: Duration) -> Vec<Delivery> {
        let all = std::mem::take(&mut *self.deliveries.lock());
        all.into_iter().map(|it| Delivery { at: it.at - origin, ..it }).collect()
    }
}

pub(super) fn describe(node: Builder, witness: &Witness) -> Builder {
    let protocol = Protocol::new("sim.room").message::<Play>("play");
    let witness = witness.clone();
    let rooms = ShardedSpec::new(protocol, move |it| Room {
        key: it.key().parse().expect("rooms are numbered"),
        activation: witness.activations.fetch_add(1, Relaxed),
        witness: witness.clone(),
    });
    node.sharded(rooms)
        .entity(super::ballast::entity())
        .entity(Durable::<Counter>::named("sim.counter").command::<Add>("add"))
}

pub(super) async fn start(node: &Node) -> Result<(), String> {
    let jobs = PoolSpec::new(JOBS, || Async::new(Worker)).workers(2, 256);
    node.pools().spawn(jobs).await.map(drop).map_err(|error| error.to_string())
}

pub(super) async fn call(
    node: &Node,
    id: u64,
    key: usize,
    request: Request,
    (sender, number): (u64, u64),
) -> Answer {
    let key = key.to_string();
    let counter = || node.sharded::<Durable<Counter>>(&key);
    match request {
        Request::Add { n, .. } => {
            answer(counter().keyed(&id.to_string()).ask(Add(n)).await, Answer::Value)
        }
        Request::Get => answer(counter().ask(Add(0)).await, Answer::Value),
        Request::Play { spin_ms } => {
            let room = node.sharded::<Room>(&key);
            // Order is promised to one sender, and only a call that never waits makes all of a
            // node's clients one.
            let _ = room.try_tell(Play { sender, number, spin_ms: 0 });
            let played = room.ask(Play { sender: FIRST_ASKER + id, number, spin_ms }).await;
            answer(played, |()| Answer::Done)
        }
        Request::Run { sleep_ms, spin_ms } => work(node, Job::Run { sleep_ms, spin_ms }).await,
        Request::Custom { .. } => unreachable!("the application makes its own calls"),
    }
}

pub(super) async fn panic(node: &Node) {
    work(node, Job::Panic).await;
}

async fn work(node: &Node, job: Job) -> Answer {
    // A node that is stopping has no pool.
    let Some(jobs) = node.pools().lookup::<Async<Worker>>(JOBS) else { return Answer::Refused };
    answer(jobs.ask(job).await, |()| Answer::Done)
}

fn answer<T, M>(outcome: Result<T, CallError<M>>, success: fn(T) -> Answer) -> Answer {
    match outcome {
        Ok(reply) => success(reply),
        Err(CallError::NotDelivered(..)) => Answer::Refused,
        Err(CallError::OutcomeUnknown(_)) => Answer::Unknown,
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Counter(u64);

impl State for Counter {}

/// Adding 0 changes nothing, so it is a read.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Add(u64);

impl Command<Add> for Counter {
    fn handle(&mut self, Add(n): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += n;
        self.0
    }
}

struct Room {
    key: usize,
    activation: u64,
    witness: Witness,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Play {
    sender: u64,
    number: u64,
    spin_ms: u64,
}

impl Actor for Room {
    type Context = Context<Self>;
}

impl Handler<Play> for Room {
    type Result = ();

    fn handle(&mut self, Play { sender, number, spin_ms }: Play, _: &mut Context<Self>) {
        let Self { key, activation, ref witness } = *self;
        let at = Duration::from_millis(witness.millis.load(Relaxed));
        witness.deliveries.lock().push(Delivery { at, key, activation, sender, number });
        spend(Duration::from_millis(spin_ms));
    }
}

struct Worker;

#[derive(Message)]
#[rtype("()")]
enum Job {
    Run { sleep_ms: u64, spin_ms: u64 },
    Panic,
}

impl AsyncActor for Worker {}

impl AsyncHandler<Job> for Worker {
    async fn handle(&mut self, job: Job, _: &mut Ctx<Self>) {
        let Job::Run { sleep_ms, spin_ms } = job else { inject_panic() };
        if sleep_ms > 0 {
            tokio::time::sleep(Duration::from_millis(sleep_ms)).await;
        }
        spend(Duration::from_millis(spin_ms));
    }
}
