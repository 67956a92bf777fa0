//! The workload `messages`: durable messages and workflows' calls to a few receivers, of which the
//! first is hot. Some are poison, and an operator repairs some of those while the faults go on.

mod calls;
mod checks;
mod operator;
mod party;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use fastrand::Rng;
use futures_util::future::{join, try_join_all};
use parking_lot::Mutex;
use tokio::time::sleep;

use self::party::{PartyCommand, Poison, Remedy};
use crate::{
    node::Node,
    sim::{Operation, Simulation, scenario::ScenarioSpec},
};

const RECEIVERS: [&str; 3] = ["hot", "receiver-1", "receiver-2"];

/// They send no poison, so their floods are never parked.
const FLOODERS: [&str; 3] = ["flooder-0", "flooder-1", "flooder-2"];

/// What each flooder sends at once. Together it is enough to have the receiver's senders slowed.
const FLOOD: u64 = 400;

/// What the workload has seen on all nodes. It outlives their crashes.
#[derive(Default)]
struct Observations {
    /// Every party that was asked to send.
    senders: BTreeSet<String>,
    /// The poisons that the operator has tried to discard.
    discarded: BTreeSet<u64>,
    /// The callers that anybody has tried to start.
    callers: BTreeSet<u64>,
    /// Those whose start was acknowledged.
    started: BTreeSet<u64>,
    /// Those whose cancellation was.
    cancelled: BTreeSet<u64>,
}

type SharedObservations = Arc<Mutex<Observations>>;

pub(super) fn equip(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    let observed = SharedObservations::default();
    let [at_work, while_parked, after_repair, of_calls] = [(); 4].map(|()| observed.clone());
    simulation
        .hosting(|builder| calls::describe(builder.entity(party::entity())))
        .workload("messages", move |node, operation| operate(node, operation, at_work.clone()))
        .invariant("poison_holds_up_only_its_sender", move |node| {
            checks::while_parked(node, while_parked.clone())
        })
        .invariant("messages_arrive_once_and_in_order", move |node| {
            checks::after_repair(node, after_repair.clone())
        })
        .invariant("a_call_is_applied_or_withdrawn", move |node| {
            calls::check(node, of_calls.clone())
        })
}

async fn operate(
    node: Node,
    operation: Operation,
    observed: SharedObservations,
) -> Result<(), String> {
    let mut rng = Rng::with_seed(operation.random);
    let sender = format!("sender-{}", operation.key);
    let to = RECEIVERS[if rng.bool() { 0 } else { rng.usize(..RECEIVERS.len()) }];
    let count = rng.u64(1..6);
    let remedy = [Remedy::Cure, Remedy::CureAndRetry, Remedy::Discard][rng.usize(..3)];
    let poison = Poison { id: operation.id, panics: rng.bool(), remedy };
    match rng.u8(..50) {
        0 => {
            let flood = |from| send(&node, from, RECEIVERS[0], FLOOD, None, &observed);
            try_join_all(FLOODERS.map(flood)).await?;
            send(&node, &sender, RECEIVERS[0], count, None, &observed).await
        }
        1..4 => operator::repair(&node, &observed, || rng.bool()).await,
        4..10 => {
            let cure = cure_soon(&node, to, poison, rng.fork());
            let sent = send(&node, &sender, to, count, Some(poison), &observed);
            join(sent, cure).await.0
        }
        10..18 => {
            let cure = cure_soon(&node, to, poison, rng.fork());
            let poison = (rng.u8(..4) > 0).then_some(poison);
            let called = calls::place(&node, operation.id, to, poison, rng.fork(), &observed);
            join(called, cure).await.0
        }
        _ => send(&node, &sender, to, count, None, &observed).await,
    }
}

async fn send(
    node: &Node,
    from: &str,
    to: &str,
    count: u64,
    poison: Option<Poison>,
    observed: &SharedObservations,
) -> Result<(), String> {
    observed.lock().senders.insert(from.into());
    party::ask(node, from, PartyCommand::Send { to: to.into(), count, poison }).await.map(drop)
}

/// It races the message's retries, and a caller's timeout or cancellation. If it fails, the
/// operator does it.
async fn cure_soon(node: &Node, to: &str, poison: Poison, mut rng: Rng) {
    if poison.remedy == Remedy::Cure {
        sleep(Duration::from_millis(rng.u64(..1000))).await;
        _ = party::ask(node, to, PartyCommand::Cure(poison.id)).await;
    }
}
