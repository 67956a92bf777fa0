//! The workload `routed`: repeatable calls, plain calls and sticky calls to one pool of the cluster.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use actix::Message;
use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Part, Simulation, Spec};
use crate::{
    actor::{self, Async, AsyncActor, AsyncHandler, CallError, Ctx, Reason},
    ids::NodeName,
    node::Node,
    pool::PoolSpec,
    remote::Protocol,
    routing::{Health, Policy, RouteSpec, Router},
    sim::Operation,
};

pub(super) const PART: Part = Part { workloads: &["routed"], scenarios: files!["routing"], equip };

const POOL: &str = "sim.routed";
const ROUTER: &str = "sim.router";

/// Several times what it takes to notice a lost node, and to try another.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Long enough that a fault finds calls in the hands of workers.
const WORK: Duration = Duration::from_millis(40);

/// Surveys of the sticky keys, a second apart. Each key is confirmed twice in that time.
const SURVEYS_MAX: usize = 25;

/// A survey asks all its keys at once, and must fit in the pools' mailboxes.
const SURVEYED_KEYS_MAX: usize = 32;

#[derive(Default)]
struct Witness {
    /// The plain calls that ran, and those that were reported as not delivered.
    ran: BTreeSet<u64>,
    refused: BTreeSet<u64>,
    repeatable_answered: u64,
    broken_promise: Option<String>,
}

type Shared = Arc<Mutex<Witness>>;

struct Worker {
    node: NodeName,
    witness: Shared,
}

/// Repeatable.
#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Read;

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Write(u64);

/// Sticky and repeatable.
#[derive(Message, Serialize, Deserialize)]
#[rtype(NodeName)]
struct Visit(usize);

/// Keeps a node's router for as long as the node runs.
struct Holder(Router<Async<Worker>>);

#[derive(Message)]
#[rtype("Router<Async<Worker>>")]
struct Lend;

/// Where a node's router sends each key below this one.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<Vec<NodeName>>")]
struct Survey(usize);

impl AsyncActor for Holder {}

impl AsyncHandler<Survey> for Holder {
    async fn handle(&mut self, Survey(keys): Survey, _: &mut Ctx<Self>) -> Option<Vec<NodeName>> {
        let address = self.0.address();
        let visits = join_all((0..keys).map(|key| address.ask(Visit(key)))).await;
        visits.into_iter().map(Result::ok).collect()
    }
}

impl AsyncHandler<Lend> for Holder {
    async fn handle(&mut self, _: Lend, _: &mut Ctx<Self>) -> Router<Async<Worker>> {
        self.0.clone()
    }
}

impl AsyncActor for Worker {}

impl AsyncHandler<Read> for Worker {
    async fn handle(&mut self, _: Read, _: &mut Ctx<Self>) {
        sleep(WORK).await;
    }
}

impl AsyncHandler<Write> for Worker {
    async fn handle(&mut self, Write(id): Write, _: &mut Ctx<Self>) {
        let is_first = self.witness.lock().ran.insert(id);
        if !is_first {
            self.witness.lock().broken_promise = Some(format!("the plain call {id} ran twice"));
        }
        sleep(WORK).await;
    }
}

impl AsyncHandler<Visit> for Worker {
    async fn handle(&mut self, _: Visit, _: &mut Ctx<Self>) -> NodeName {
        self.node.clone()
    }
}

fn equip(simulation: Simulation, spec: &Spec) -> Simulation {
    let routed = spec.workloads.iter().filter(|workload| workload.kind == "routed");
    let keys = routed.map(|it| it.keys).max().unwrap_or_default().min(SURVEYED_KEYS_MAX);
    let witness = Shared::default();
    let [starting, calling] = [(); 2].map(|()| witness.clone());
    simulation
        .hosting(|builder| {
            let protocol = Protocol::<Async<Worker>>::new(POOL)
                .message::<Read>("read")
                .message::<Write>("write")
                .message::<Visit>("visit");
            let holder = Protocol::<Async<Holder>>::new(ROUTER).message::<Survey>("survey");
            builder.protocol(protocol).protocol(holder)
        })
        .on_start(async move |node| start(&node, starting.clone()).await)
        .workload("routed", async move |node, operation| call(&node, operation, &calling).await)
        .invariant("routed_calls", async move |_| judge(&witness.lock()))
        .invariant("sticky_keys_agree", async move |node| agree(&node, keys).await)
}

async fn start(node: &Node, witness: Shared) -> Result<(), anyhow::Error> {
    let name = node.name().clone();
    let worker = move || Async::new(Worker { node: name.clone(), witness: witness.clone() });
    node.pools().spawn(PoolSpec::new(POOL, worker).workers(4, 64)).await?;
    let spec = RouteSpec::new(POOL)
        .repeatable::<Read>()
        .repeatable::<Visit>()
        .sticky(|Visit(key): &Visit| key.to_string());
    let router = node.routing().router(spec).await?;
    node.actors()
        .spawn(actor::Spec::new(ROUTER, move || Async::new(Holder(router.clone()))))
        .await?;
    Ok(())
}

async fn router_of(node: &Node) -> Option<Router<Async<Worker>>> {
    node.actors().lookup::<Async<Holder>>(ROUTER)?.ask(Lend).await.ok()
}

async fn call(node: &Node, operation: Operation, witness: &Shared) -> Result<(), Reason> {
    let router = router_of(node).await.ok_or(Reason::Stopped)?;
    router.set_policy([Policy::RoundRobin, Policy::LeastLoad][(operation.id / 64 % 2) as usize]);
    let address = router.address();
    let asked = match operation.random % 3 {
        0 => {
            let written = address.ask_within(Write(operation.id), TIMEOUT).await;
            if let Err(CallError::NotDelivered(..)) = written {
                witness.lock().refused.insert(operation.id);
            }
            return written.map_err(|error| error.reason().clone());
        }
        1 => address.ask_within(Read, TIMEOUT).await.map_err(|error| error.reason().clone()),
        _ => {
            let visit = address.ask_within(Visit(operation.key), TIMEOUT).await;
            visit.map(drop).map_err(|error| error.reason().clone())
        }
    };
    match &asked {
        Ok(()) => witness.lock().repeatable_answered += 1,
        // The caller's own node has shut down.
        Err(_) if address.watch().now_or_never().is_some() => {}
        Err(cause) => {
            let lost = format!("a repeatable call from {} was lost: {cause}", node.name());
            witness.lock().broken_promise = Some(lost);
        }
    }
    asked
}

/// After the faults, all nodes come to send each key to one node, twice in a row.
async fn agree(node: &Node, keys: usize) -> Result<(), String> {
    let router = router_of(node).await.ok_or("the node has no router")?;
    let mut before = Vec::new();
    let mut places = Vec::new();
    for _ in 0..SURVEYS_MAX {
        before = std::mem::take(&mut places);
        for target in router.status().targets.iter().filter(|it| it.health == Health::Healthy) {
            let holder = node.remote::<Async<Holder>>(&target.node, ROUTER);
            places.push(holder.ask(Survey(keys)).await.ok().flatten());
        }
        let is_agreed = |first: &Option<_>| first.is_some() && places.iter().all(|it| it == first);
        if places == before && places.first().is_some_and(is_agreed) {
            return Ok(());
        }
        sleep(Duration::from_secs(1)).await;
    }
    Err(format!("the nodes placed the keys at {before:?}, and then at {places:?}"))
}

fn judge(witness: &Witness) -> Result<(), String> {
    if let Some(id) = witness.refused.intersection(&witness.ran).next() {
        return Err(format!("the plain call {id} was reported as not delivered, and ran"));
    }
    if witness.ran.is_empty() || witness.repeatable_answered == 0 {
        return Err("no call of each kind was answered".into());
    }
    witness.broken_promise.clone().map_or(Ok(()), Err)
}
