//! The workload `sagas`: orders that succeed, fail or are cancelled, and the check that each either
//! completed or was fully compensated.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::counter::{Counter, CounterCommand};
use crate::{
    actor::Backoff,
    collections::VecMap,
    entity::Durable,
    node::{Builder, Node},
    sim::{Operation, Simulation, inject_panic, scenario::ScenarioSpec},
    workflow::{
        Activity, ActivityContext, ActivityError, Context, Error, EventKind, Filter, Signal,
        Status, Summary, TaskQueueSpec, Workflow, WorkflowError,
    },
};

const SAGA: Workflow<SagaInput, ()> = Workflow::new("sim.saga");
const PARENT: Workflow<SagaInput, ()> = Workflow::new("sim.parent");
const GO_ON: Signal<()> = Signal::new("go_on");

const ACTIONS: [&str; 3] = ["sim.reserve", "sim.charge", "sim.fulfil"];
const COMPENSATIONS: [&str; 3] = ["sim.release", "sim.refund", "sim.cancel_fulfilment"];

const fn activity(name: &'static str) -> Activity<SagaInput, ()> {
    let backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    Activity::new(name).queue("sim").backoff(backoff).start_to_close(Duration::from_millis(500))
}

#[derive(Clone, Serialize, Deserialize)]
struct SagaInput {
    fails_at: Option<usize>,
    millis: u64,
    first_attempt: FirstAttempt,
    /// Whether it waits for a signal before its second step.
    waits: bool,
    /// Whether it calls an entity before each step.
    calls: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum FirstAttempt {
    None,
    Fails,
    Panics,
    Hangs,
}

/// What the workload has seen on all nodes. It outlives their crashes.
#[derive(Default)]
struct Observations {
    /// The type and id of each start that was acknowledged.
    accepted: BTreeSet<(&'static str, String)>,
    /// The ids of those whose cancellation was acknowledged.
    cancelled: BTreeSet<String>,
    /// Where each order fails, if it does. One that anybody has tried to cancel is left out.
    undisturbed: BTreeMap<String, Option<usize>>,
    effects: BTreeMap<String, ActivityRuns>,
}

/// For each activity that has begun, its idempotency key and whether an attempt has succeeded.
type ActivityRuns = VecMap<&'static str, (String, bool)>;

type SharedObservations = Arc<Mutex<Observations>>;

pub(super) fn equip(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    let observed = SharedObservations::default();
    let [at_work, at_call, at_end] = [(); 3].map(|()| observed.clone());
    simulation
        .hosting(move |builder| describe(builder, &at_work))
        .workload("sagas", move |node, operation| place(node, operation, at_call.clone()))
        .invariant("every_saga_completed_or_was_compensated", move |node| {
            check(node, at_end.clone())
        })
}

fn describe(builder: Builder, observed: &SharedObservations) -> Builder {
    let [lease, to_stop] = [3000, 200].map(Duration::from_millis);
    let builder = builder
        .task_queue(TaskQueueSpec::new("sim").workers(8, 32).lease(lease).stop_timeout(to_stop))
        .workflow(SAGA.runs(saga))
        .workflow(PARENT.runs(async |ctx, order| ctx.child(SAGA, &ctx.id(), &order).await));
    ACTIONS.into_iter().chain(COMPENSATIONS).fold(builder, |builder, name| {
        let observed = observed.clone();
        builder.activity(activity(name), move |ctx, order| act(ctx, order, name, observed.clone()))
    })
}

async fn saga(ctx: Context, order: SagaInput) -> Result<(), WorkflowError> {
    ctx.saga(async |saga| {
        for (at, (action, undo)) in ACTIONS.into_iter().zip(COMPENSATIONS).enumerate() {
            if order.calls {
                let key = format!("saga-{}", ctx.id());
                let count = ctx.call::<Durable<Counter>, _>(&key, CounterCommand::Add(1)).await?;
                assert_eq!(
                    count,
                    at as u64 + 1,
                    "an entity has not handled each call exactly once"
                );
            }
            if order.waits && at == 1 {
                ctx.timeout(Duration::from_millis(700), ctx.signal(GO_ON)).await?;
            }
            saga.step(activity(action), activity(undo), &order).await?;
        }
        Ok(())
    })
    .await
}

async fn act(
    ctx: ActivityContext,
    order: SagaInput,
    name: &'static str,
    observed: SharedObservations,
) -> Result<(), ActivityError> {
    let note = |has_succeeded: bool| {
        let mut observed = observed.lock();
        let all = observed.effects.entry(ctx.workflow_id().into()).or_default();
        let (key, done) = all.entry(name).or_insert_with(|| (ctx.idempotency_key(), false));
        assert_eq!(*key, ctx.idempotency_key(), "{name} has two idempotency keys");
        *done |= has_succeeded;
    };
    note(false);
    sleep(Duration::from_millis(order.millis)).await;
    match order.first_attempt {
        _ if order.fails_at.is_some_and(|at| ACTIONS[at] == name) => {
            Err(ActivityError::fatal("no"))
        }
        FirstAttempt::Fails if ctx.attempt() == 1 => Err(ActivityError::retryable("not yet")),
        FirstAttempt::Panics if ctx.attempt() == 1 => inject_panic(),
        FirstAttempt::Hangs if ctx.attempt() == 1 => std::future::pending().await,
        _ => {
            note(true);
            Ok(())
        }
    }
}

async fn place(
    node: Node,
    operation: Operation,
    observed: SharedObservations,
) -> Result<(), Error> {
    let mut rng = fastrand::Rng::with_seed(operation.random);
    let failures = [FirstAttempt::Fails, FirstAttempt::Panics, FirstAttempt::Hangs];
    let order = SagaInput {
        fails_at: (rng.u8(..3) == 0).then(|| rng.usize(..3)),
        millis: rng.u64(..200),
        first_attempt: failures.get(rng.usize(..20)).copied().unwrap_or(FirstAttempt::None),
        waits: rng.u8(..5) == 0,
        calls: rng.u8(..8) == 0,
    };
    let kind = if rng.u8(..8) == 0 { PARENT } else { SAGA };
    let id = operation.id.to_string();
    let handle = node.workflow(kind, &id);
    observed.lock().undisturbed.insert(id.clone(), order.fails_at);
    let started = handle.start(&order).await;
    assert!(!matches!(started, Err(Error::AlreadyStarted)), "a start was refused for its own sake");
    started?;
    observed.lock().accepted.insert((kind.name(), id.clone()));
    sleep(Duration::from_millis(rng.u64(..500))).await;
    let sent = match rng.u8(..5) {
        0 => {
            observed.lock().undisturbed.remove(&id);
            handle.cancel().await.map(|()| _ = observed.lock().cancelled.insert(id))
        }
        1 | 2 if order.waits => handle.signal(GO_ON, &()).await,
        _ => Ok(()),
    };
    if matches!(sent, Err(Error::Ended)) { Ok(()) } else { sent }
}

async fn check(node: Node, observed: SharedObservations) -> Result<(), String> {
    let mut all = Vec::new();
    for kind in [SAGA, PARENT] {
        let filter = Filter::default().kind(kind.name());
        let page = node.workflows().list(&filter, None, usize::MAX).await;
        all.extend(page.map_err(|error| error.to_string())?.workflows);
    }
    let open: Vec<_> = all.iter().filter(|it| !it.status.has_ended()).collect();
    for it in open.iter().filter(|it| it.kind == SAGA.name()) {
        // A timer that was set by a clock far ahead is late by as much.
        let _ = node.workflow(SAGA, &it.id).signal(GO_ON, &()).await;
    }
    if let Some(first) = open.first() {
        let kind = if first.kind == SAGA.name() { SAGA } else { PARENT };
        let state = node.workflow(kind, &first.id).describe().await;
        return Err(format!("{} have not ended, among them {state:?}", open.len()));
    }
    let find = |kind: &str, id: &str| all.iter().find(|it| it.kind == kind && it.id == id);
    if let Some(lost) = observed.lock().accepted.iter().find(|(kind, id)| find(kind, id).is_none())
    {
        return Err(format!("{lost:?} was accepted, and does not exist"));
    }
    let completes = |it: Option<&Summary>| it.is_some_and(|it| it.status == Status::Completed);
    for parent in all.iter().filter(|it| it.kind == PARENT.name()) {
        if completes(Some(parent)) != completes(find(SAGA.name(), &parent.id)) {
            return Err(format!("{parent:?} did not end as its child did"));
        }
    }
    let review = async |it: &Summary| {
        let history = node.workflow(SAGA, &it.id).history().await.map_err(|it| it.to_string())?;
        let events: Vec<_> = history.events().iter().map(|it| (it.kind(), it.name())).collect();
        let observed = observed.lock();
        let was_cancelled =
            observed.cancelled.contains(&it.id) && find(PARENT.name(), &it.id).is_none();
        let verdict = match it.status {
            Status::Completed if was_cancelled => {
                Err("it completed although it was cancelled".into())
            }
            status => {
                judge(status, &events, observed.effects.get(&it.id).unwrap_or(&ActivityRuns::new()))
            }
        };
        let verdict = verdict.and_then(|()| match observed.undisturbed.get(&it.id) {
            Some(fails_at) => judge_end(it.status, &events, *fails_at),
            None => Ok(()),
        });
        verdict.map_err(|why| format!("saga {}: {why}: {events:?}", it.id))
    };
    let sagas: Vec<_> = all.iter().filter(|it| it.kind == SAGA.name()).map(review).collect();
    match try_join_all(sagas).await?.len() {
        0 => Err("no saga ran".into()),
        _ => Ok(()),
    }
}

/// The actions that a history has begun.
fn begun(events: &[(EventKind, &str)]) -> usize {
    events
        .iter()
        .filter(|(kind, name)| *kind == EventKind::ActivityScheduled && ACTIONS.contains(name))
        .count()
}

/// No fault may change where a saga ends, since its activities are retried for ever.
fn judge_end(
    status: Status,
    events: &[(EventKind, &str)],
    fails_at: Option<usize>,
) -> Result<(), String> {
    let due = fails_at.map_or((Status::Completed, ACTIONS.len()), |at| (Status::Failed, at + 1));
    match (status, begun(events)) {
        found if found == due => Ok(()),
        (_, count) => {
            Err(format!("it is {status} after {count} actions, not {} after {}", due.0, due.1))
        }
    }
}

/// Compares one saga's history with the rule, and with what its activities really did.
fn judge(status: Status, events: &[(EventKind, &str)], runs: &ActivityRuns) -> Result<(), String> {
    use EventKind::{ActivityCompleted, ActivityFailed, ActivityScheduled};
    let is_activity = |kind| [ActivityScheduled, ActivityCompleted, ActivityFailed].contains(&kind);
    let events: Vec<_> = events.iter().copied().filter(|(kind, _)| is_activity(*kind)).collect();
    let begun = begun(&events).min(ACTIONS.len());
    let is_completed = status == Status::Completed;
    let undone = COMPENSATIONS[..if is_completed { 0 } else { begun }].iter().rev();
    let actions = &ACTIONS[..if is_completed { ACTIONS.len() } else { begun }];
    let expected: Vec<_> = actions.iter().chain(undone).copied().collect();
    if events.len() != 2 * expected.len() {
        return Err(format!("it is {status}, so each of {expected:?} should begin and end once"));
    }
    for (at, (name, pair)) in expected.iter().zip(events.chunks(2)).enumerate() {
        let may_fail = !is_completed && at + 1 == begun;
        match pair {
            _ if pair[0] != (ActivityScheduled, *name) => {
                return Err(format!("{name} is out of order"));
            }
            [_, end] if *end == (ActivityFailed, *name) && may_fail => {}
            [_, end] if *end != (ActivityCompleted, *name) => {
                return Err(format!("{name} did not complete"));
            }
            _ if runs.get(name).is_some_and(|(_, has_succeeded)| *has_succeeded) => {}
            _ => return Err(format!("{name} is recorded, and never succeeded")),
        }
    }
    match runs.keys().find(|name| !expected.contains(name)) {
        Some(name) => Err(format!("{name} ran, and is not recorded")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sagas_scenario_passes() {
        let report = Simulation::default().play("sagas", 1).unwrap();
        assert!(report.passed, "{report}");
        assert!(report.checks.iter().any(|check| check.name.starts_with("every_saga")));
    }

    #[test]
    fn the_check_notices_each_way_in_which_a_saga_can_go_wrong() {
        use EventKind::{
            ActivityCompleted as Done, ActivityFailed as Failed, ActivityScheduled as Begun,
        };
        let [reserve, charge, fulfil] = ACTIONS;
        let [release, refund, _] = COMPENSATIONS;
        let ran =
            |names: &[&'static str]| names.iter().map(|it| (*it, (String::new(), true))).collect();
        let all: ActivityRuns = ran(&[reserve, charge, refund, release]);
        let right = [(Begun, reserve), (Done, reserve), (Begun, charge), (Failed, charge)];
        let undoing = [(Begun, refund), (Done, refund), (Begun, release), (Done, release)];
        let right = [right, undoing].concat();
        assert_eq!(judge(Status::Failed, &right, &all), Ok(()));

        assert_eq!(judge_end(Status::Failed, &right, Some(1)), Ok(()));
        for fails_at in [None, Some(0), Some(2)] {
            assert!(judge_end(Status::Failed, &right, fails_at).is_err(), "{fails_at:?}");
        }
        assert!(judge_end(Status::Cancelled, &right, Some(1)).is_err());

        let mut early = right.clone();
        let mut first_in = right.clone();
        early.swap(3, 4);
        first_in[4..].rotate_left(2);
        let twice = [&right[..], &[(Done, release)]].concat();
        for wrong in [&right[..6], &early, &first_in, &twice] {
            assert!(judge(Status::Failed, wrong, &all).is_err(), "{wrong:?}");
        }
        assert!(judge(Status::Completed, &right[..2], &ran(&[reserve])).is_err());
        assert!(judge(Status::Failed, &right, &ran(&[reserve, charge, refund])).is_err());
        assert!(judge(Status::Failed, &right, &ran(&[reserve, refund, release, fulfil])).is_err());
    }
}
