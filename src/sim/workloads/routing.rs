//! The workload `routed`: repeatable calls, plain calls and sticky calls to one pool of the cluster.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use actix::Message;
use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::{
    actor::{self, Async, AsyncActor, AsyncHandler, CallError, Ctx, Reason},
    ids::NodeName,
    node::Node,
    pool::PoolSpec,
    remote::Protocol,
    routing::{Health, Policy, RouteSpec, Router},
    sim::{Operation, Simulation, check::Findings, scenario::ScenarioSpec},
};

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
struct Observations {
    /// The plain calls that ran, and those that were reported as not delivered.
    ran: BTreeSet<u64>,
    refused: BTreeSet<u64>,
    /// A plain call runs at most once, and a repeatable one is answered.
    promises: Findings,
}

type SharedObservations = Arc<Mutex<Observations>>;

struct Worker {
    node: NodeName,
    observed: SharedObservations,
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
struct RouterOwner {
    router: Router<Async<Worker>>,
}

#[derive(Message)]
#[rtype("Router<Async<Worker>>")]
struct GetRouter;

/// Asks a node to which nodes its router sends the keys below this number.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<Vec<NodeName>>")]
struct LocateKeys(usize);

impl AsyncActor for RouterOwner {}

impl AsyncHandler<LocateKeys> for RouterOwner {
    async fn handle(
        &mut self,
        LocateKeys(keys): LocateKeys,
        _: &mut Ctx<Self>,
    ) -> Option<Vec<NodeName>> {
        let address = self.router.address();
        let visits = join_all((0..keys).map(|key| address.ask(Visit(key)))).await;
        visits.into_iter().map(Result::ok).collect()
    }
}

impl AsyncHandler<GetRouter> for RouterOwner {
    async fn handle(&mut self, _: GetRouter, _: &mut Ctx<Self>) -> Router<Async<Worker>> {
        self.router.clone()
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
        let is_first = self.observed.lock().ran.insert(id);
        if !is_first {
            self.observed.lock().promises.note(Err(format!("the plain call {id} ran twice")));
        }
        sleep(WORK).await;
    }
}

impl AsyncHandler<Visit> for Worker {
    async fn handle(&mut self, _: Visit, _: &mut Ctx<Self>) -> NodeName {
        self.node.clone()
    }
}

pub(super) fn equip(simulation: Simulation, spec: &ScenarioSpec) -> Simulation {
    let keys = spec.most_keys("routed").min(SURVEYED_KEYS_MAX);
    let observed = SharedObservations::default();
    let [starting, calling] = [(); 2].map(|()| observed.clone());
    simulation
        .hosting(|builder| {
            let protocol = Protocol::<Async<Worker>>::new(POOL)
                .message::<Read>("read")
                .message::<Write>("write")
                .message::<Visit>("visit");
            let owner = Protocol::<Async<RouterOwner>>::new(ROUTER).message::<LocateKeys>("survey");
            builder.protocol(protocol).protocol(owner)
        })
        .on_start(async move |node| start(&node, starting).await)
        .workload("routed", async move |node, operation| call(&node, operation, &calling).await)
        .invariant("routed_calls", async move |_| judge(&observed.lock()))
        .invariant("sticky_keys_agree", async move |node| agree(&node, keys).await)
}

async fn start(node: &Node, observed: SharedObservations) -> Result<(), anyhow::Error> {
    let name = node.name().clone();
    let worker = move || Async::new(Worker { node: name.clone(), observed: observed.clone() });
    node.pools().spawn(PoolSpec::new(POOL, worker).workers(4, 64)).await?;
    let spec = RouteSpec::new(POOL)
        .repeatable::<Read>()
        .repeatable::<Visit>()
        .sticky(|Visit(key): &Visit| key.to_string());
    let router = node.routing().router(spec).await?;
    node.actors()
        .spawn(actor::Spec::new(ROUTER, move || Async::new(RouterOwner { router: router.clone() })))
        .await?;
    Ok(())
}

async fn router_of(node: &Node) -> Option<Router<Async<Worker>>> {
    node.actors().lookup::<Async<RouterOwner>>(ROUTER)?.ask(GetRouter).await.ok()
}

async fn call(
    node: &Node,
    operation: Operation,
    observed: &SharedObservations,
) -> Result<(), Reason> {
    let router = router_of(node).await.ok_or(Reason::Stopped)?;
    router.set_policy([Policy::RoundRobin, Policy::LeastLoad][(operation.id / 64 % 2) as usize]);
    let address = router.address();
    let asked = match operation.random % 3 {
        0 => {
            let written = address.ask_within(Write(operation.id), TIMEOUT).await;
            if let Err(CallError::NotDelivered(..)) = written {
                observed.lock().refused.insert(operation.id);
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
        Ok(()) => observed.lock().promises.note(Ok(())),
        // The caller's own node has shut down.
        Err(_) if address.watch().now_or_never().is_some() => {}
        Err(cause) => {
            let lost = format!("a repeatable call from {} was lost: {cause}", node.name());
            observed.lock().promises.note(Err(lost));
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
            let owner = node.remote::<Async<RouterOwner>>(&target.node, ROUTER);
            places.push(owner.ask(LocateKeys(keys)).await.ok().flatten());
        }
        let is_agreed = |first: &Option<_>| first.is_some() && places.iter().all(|it| it == first);
        if places == before && places.first().is_some_and(is_agreed) {
            return Ok(());
        }
        sleep(Duration::from_secs(1)).await;
    }
    Err(format!("the nodes placed the keys at {before:?}, and then at {places:?}"))
}

fn judge(observed: &Observations) -> Result<(), String> {
    if let Some(id) = observed.refused.intersection(&observed.ran).next() {
        return Err(format!("the plain call {id} was reported as not delivered, and ran"));
    }
    if observed.ran.is_empty() {
        return Err("no plain call ran".into());
    }
    observed.promises.verdict("repeatable calls were answered").map(drop)
}
