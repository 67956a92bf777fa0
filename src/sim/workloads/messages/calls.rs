//! Workflows that each call a receiver once. Most calls are poison, and most are given up, by a
//! timeout or a cancellation.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{
    RECEIVERS, SharedObservations,
    operator::Listed,
    party::{self, Numbered, Party, PartyCommand, Poison, Remedy},
};
use crate::{
    entity::Durable,
    node::{Builder, Node},
    workflow::{Context, Error, EventKind, Workflow, WorkflowError},
};

const CALLER: Workflow<CallerInput, ()> = Workflow::new("sim.caller");

/// After its timeout a caller stays this long, so that its history mostly has the call's outcome.
const LINGER: Duration = Duration::from_millis(500);

/// So that no seed passes for lack of a withdrawal, the check cancels this caller of its own.
const LAST_CALLER: u64 = u64::MAX - 1;

#[derive(Serialize, Deserialize)]
struct CallerInput {
    to: String,
    poison: Option<Poison>,
    timeout: Option<Duration>,
}

/// What a caller's history says of its call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    NotMade,
    Applied,
    NotApplied,
    /// The caller has ended before it heard.
    Unheard,
}

pub(super) fn describe(builder: Builder) -> Builder {
    builder.workflow(CALLER.runs(caller))
}

/// The workflow's id, and the name under which a receiver knows it.
fn name(id: u64) -> String {
    format!("caller-{id}")
}

async fn caller(ctx: Context, input: CallerInput) -> Result<(), WorkflowError> {
    let message = Numbered { from: ctx.id(), number: 0, poison: input.poison };
    let call = ctx.call::<Durable<Party>, _>(&input.to, PartyCommand::Take(message));
    let Some(limit) = input.timeout else { return call.await.map(drop) };
    if ctx.timeout(limit, call).await?.is_none() {
        ctx.sleep(LINGER).await?;
    }
    Ok(())
}

pub(super) async fn place(
    node: &Node,
    id: u64,
    to: &str,
    poison: Option<Poison>,
    mut rng: Rng,
    observed: &SharedObservations,
) -> Result<(), String> {
    // Without poison, only a short wait races the call.
    let patience = Duration::from_millis(rng.u64(..if poison.is_some() { 1000 } else { 60 }));
    let way = rng.u8(..5);
    let timeout = (way < 2).then_some(patience);
    start(node, id, CallerInput { to: to.into(), poison, timeout }, observed).await?;
    if way > 2 {
        sleep(patience).await;
        cancel(node, id, observed).await?;
    }
    Ok(())
}

async fn start(
    node: &Node,
    id: u64,
    input: CallerInput,
    observed: &SharedObservations,
) -> Result<(), String> {
    observed.lock().callers.insert(id);
    match node.workflow(CALLER, &name(id)).start(&input).await {
        Ok(()) | Err(Error::AlreadyStarted) => _ = observed.lock().started.insert(id),
        Err(error) => return Err(error.to_string()),
    }
    Ok(())
}

async fn cancel(node: &Node, id: u64, observed: &SharedObservations) -> Result<(), String> {
    match node.workflow(CALLER, &name(id)).cancel().await {
        Ok(()) | Err(Error::Ended) => _ = observed.lock().cancelled.insert(id),
        Err(error) => return Err(error.to_string()),
    }
    Ok(())
}

/// `None` for a caller whose start was not acknowledged, and did not happen.
async fn has_ended(
    node: &Node,
    id: u64,
    observed: &SharedObservations,
) -> Result<Option<bool>, String> {
    match node.workflow(CALLER, &name(id)).describe().await {
        Ok(description) => Ok(Some(description.summary.status.has_ended())),
        Err(Error::NotFound) if !observed.lock().started.contains(&id) => Ok(None),
        Err(error) => Err(format!("{}: {error}", name(id))),
    }
}

/// With no operator's help, a caller that was cancelled ends, and one that has ended leaves nothing
/// parked.
pub(super) async fn check_withdrawals(
    node: &Node,
    parked: &[Listed],
    observed: &SharedObservations,
) -> Result<(), String> {
    let is_parked = |id| parked.iter().any(|it| it.message.from == name(id));
    if !observed.lock().cancelled.contains(&LAST_CALLER) {
        let poison = Some(Poison { id: LAST_CALLER, panics: true, remedy: Remedy::Cure });
        let input = CallerInput { to: RECEIVERS[0].into(), poison, timeout: None };
        start(node, LAST_CALLER, input, observed).await?;
        if !is_parked(LAST_CALLER) && has_ended(node, LAST_CALLER, observed).await? != Some(true) {
            return Err("a call that panics is not parked".into());
        }
        cancel(node, LAST_CALLER, observed).await?;
    }
    let review = async |id: u64| match has_ended(node, id, observed).await? {
        Some(true) if is_parked(id) => {
            Err(format!("{} has ended, and its call is parked", name(id)))
        }
        Some(false) if observed.lock().cancelled.contains(&id) => {
            Err(format!("{} was cancelled, and has not ended", name(id)))
        }
        _ => Ok(()),
    };
    let callers = observed.lock().callers.clone();
    try_join_all(callers.into_iter().map(review)).await?;
    // From now on, its call would succeed if it came after all.
    party::ask(node, RECEIVERS[0], PartyCommand::Cure(LAST_CALLER)).await.map(drop)
}

/// Every caller ends, and what its history says of its call is true.
pub(super) async fn check(node: Node, observed: SharedObservations) -> Result<(), String> {
    let hear = async |id: u64| {
        match has_ended(&node, id, &observed).await? {
            None => return Ok((id, Outcome::NotMade)),
            Some(true) => {}
            Some(false) => {
                // A timer that was set by a clock far ahead is late by as much.
                cancel(&node, id, &observed).await?;
                return Err(format!("{} has not ended", name(id)));
            }
        }
        let history = node.workflow(CALLER, &name(id)).history().await;
        let history = history.map_err(|error| error.to_string())?;
        let find = |kind| history.events().iter().find(|it| it.kind() == kind);
        let outcome = match (find(EventKind::EntityCalled), find(EventKind::EntityReplied)) {
            (None, _) => Outcome::NotMade,
            (_, Some(reply)) if reply.error().is_none() => Outcome::Applied,
            (_, Some(_)) => Outcome::NotApplied,
            _ if find(EventKind::TimerStarted).is_some() => Outcome::Unheard,
            _ => return Err(format!("{} has ended without its call's outcome", name(id))),
        };
        Ok((id, outcome))
    };
    let callers = observed.lock().callers.clone();
    let outcomes = try_join_all(callers.into_iter().map(hear)).await?;
    let receivers = try_join_all(RECEIVERS.map(|key| party::read(&node, key))).await?;
    for (id, outcome) in outcomes {
        let runs = receivers.iter().filter_map(|it| it.taken.get(&name(id))).flatten();
        let applied = runs.cloned().flatten().count();
        if !outcome.allows(applied) {
            return Err(format!("{} has {outcome:?}, and was applied {applied} times", name(id)));
        }
    }
    Ok(())
}

impl Outcome {
    fn allows(self, times_applied: usize) -> bool {
        match self {
            Self::NotMade | Self::NotApplied => times_applied == 0,
            Self::Applied => times_applied == 1,
            Self::Unheard => times_applied <= 1,
        }
    }
}
