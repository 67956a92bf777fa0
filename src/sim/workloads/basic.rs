//! The workloads `counter`, `room` and `jobs` on simulated nodes. Their actors do what the sample
//! application's do, but model their cost, and each room logs the messages that it takes.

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

use super::counter::{self, Counter, CounterCommand::Add};
use crate::{
    actor::{Async, AsyncActor, AsyncHandler, CallError, Ctx},
    entity::{Durable, ShardedSpec},
    node::{Builder, Node},
    pool::PoolSpec,
    remote::Protocol,
    sim::{
        history::{CallOutcome, CallRecord, Delivery, FIRST_ASKER},
        inject_panic,
        plan::OperationKind,
        spend,
    },
};

const JOBS: &str = "sim.jobs";

/// Of every room on every node.
#[derive(Default)]
pub(in crate::sim) struct DeliveryLog {
    /// The world's time.
    millis: Arc<AtomicU64>,
    activations: AtomicU64,
    deliveries: Mutex<Vec<Delivery>>,
}

impl DeliveryLog {
    pub(in crate::sim) fn new(millis: Arc<AtomicU64>) -> Self {
        Self { millis, ..Self::default() }
    }

    pub(in crate::sim) fn take_since(&self, origin: Duration) -> Vec<Delivery> {
        let all = std::mem::take(&mut *self.deliveries.lock());
        all.into_iter().map(|it| Delivery { at: it.at - origin, ..it }).collect()
    }
}

pub(in crate::sim) fn describe(node: Builder, log: Arc<DeliveryLog>) -> Builder {
    let protocol = Protocol::new("sim.room").message::<Play>("play");
    let rooms = ShardedSpec::new(protocol, move |it| Room {
        key: it.key().parse().expect("rooms are numbered"),
        activation: log.activations.fetch_add(1, Relaxed),
        log: log.clone(),
    });
    let jobs = PoolSpec::new(JOBS, || Async::new(Worker)).workers(2, 256);
    node.sharded(rooms)
        .entity(counter::entity())
        .on_start(async |node| node.pools().spawn(jobs).await)
}

/// Makes one attempt. `sender` and `number` are what a room logs of its tell.
pub(in crate::sim) async fn call(
    node: &Node,
    attempt: &CallRecord,
    sender: u64,
    number: u64,
) -> CallOutcome {
    let id = attempt.operation;
    let key = attempt.key.to_string();
    let counter = || node.sharded::<Durable<Counter>>(&key);
    match attempt.kind {
        OperationKind::Add { n, .. } => {
            answer(counter().keyed(&id.to_string()).ask(Add(n)).await, CallOutcome::Value)
        }
        OperationKind::Get => answer(counter().ask(Add(0)).await, CallOutcome::Value),
        OperationKind::Play { spin_ms } => {
            let room = node.sharded::<Room>(&key);
            // Order is promised only within one sender. A tell that never waits keeps the order in
            // which a node's clients began, so all of them count as one sender.
            let _ = room.try_tell(Play { sender, number, spin_ms: 0 });
            let played = room.ask(Play { sender: FIRST_ASKER + id, number, spin_ms }).await;
            answer(played, |()| CallOutcome::Done)
        }
        OperationKind::Run { sleep_ms, spin_ms } => {
            work(node, Job::Run { sleep_ms, spin_ms }).await
        }
        OperationKind::Custom { .. } => unreachable!("the application makes its own calls"),
    }
}

pub(in crate::sim) async fn panic_a_worker(node: &Node) {
    work(node, Job::Panic).await;
}

async fn work(node: &Node, job: Job) -> CallOutcome {
    // A node that is stopping has no pool.
    let Some(jobs) = node.pools().lookup::<Async<Worker>>(JOBS) else {
        return CallOutcome::Refused;
    };
    answer(jobs.ask(job).await, |()| CallOutcome::Done)
}

fn answer<T, M>(outcome: Result<T, CallError<M>>, success: fn(T) -> CallOutcome) -> CallOutcome {
    match outcome {
        Ok(reply) => success(reply),
        Err(CallError::NotDelivered(..)) => CallOutcome::Refused,
        Err(CallError::OutcomeUnknown(_)) => CallOutcome::Unknown,
    }
}

struct Room {
    key: usize,
    activation: u64,
    log: Arc<DeliveryLog>,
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
        let Self { key, activation, ref log } = *self;
        let at = Duration::from_millis(log.millis.load(Relaxed));
        log.deliveries.lock().push(Delivery { at, key, activation, sender, number });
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
