//! Makes a plan's calls on the simulated nodes, and records every attempt.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    actor::Backoff,
    collections::VecMap,
    sim::{
        Simulation,
        client::Client,
        history::{CallOutcome, CallRecord},
        plan::{OperationKind, PlannedOperation},
        simulation::{Hook, Operation},
        workloads::basic,
        world::{Task, World},
    },
};

#[derive(Default)]
pub(super) struct Clients<'a> {
    workloads: VecMap<String, Hook<Operation>>,
    /// Those that have not begun, by time.
    planned: &'a [PlannedOperation],
    /// By the time at which each is due, and its operation's id.
    waiting: BTreeMap<(Duration, u64), Client>,
    in_flight: Vec<OpenAttempt>,
    calls: Vec<CallRecord>,
}

struct OpenAttempt {
    client: Client,
    /// Has the outcome that counts if the task gives none.
    call: CallRecord,
    task: Task<CallOutcome>,
}

impl<'a> Clients<'a> {
    pub(super) fn new(planned: &'a [PlannedOperation], simulation: &Simulation) -> Self {
        Self { workloads: simulation.workloads.clone(), planned, ..Self::default() }
    }

    /// Those whose operation has begun and is not over.
    pub(super) fn open(&self) -> impl Iterator<Item = &Client> {
        self.waiting.values().chain(self.in_flight.iter().map(|attempt| &attempt.client))
    }

    pub(super) fn begin(&mut self, operation: PlannedOperation, due: Duration) {
        self.waiting.insert((due, operation.id), Client::new(operation, Backoff::BRIEF));
    }

    /// Begins the attempts that are due.
    pub(super) fn send(&mut self, world: &World, now: Duration) {
        while let Some((first, rest)) = self.planned.split_first().filter(|it| it.0.at <= now) {
            self.planned = rest;
            self.begin(first.clone(), first.at);
        }
        while let Some(due) = self.waiting.first_entry().filter(|it| it.key().0 <= now) {
            let client = due.remove();
            let mut call = client.begin_attempt(&world.running(), now);
            if !world.hosts[call.via].is_running() {
                call.answer = CallOutcome::Refused;
            }
            let task = self.spawn(world, call.clone());
            self.in_flight.push(OpenAttempt { client, call, task });
        }
    }

    /// Records the attempts that have ended, or have died with their node.
    pub(super) fn collect(&mut self, world: &World, now: Duration) {
        for attempt in self.in_flight.extract_if(.., |attempt| attempt.task.has_ended()) {
            let OpenAttempt { mut client, call, task } = attempt;
            let id = call.operation;
            let answer = task.into_result().unwrap_or(call.answer);
            world.network.lock().trace.update(format!("{id} {now:?} {answer:?}").as_bytes());
            self.calls.push(CallRecord { ended: now, answer, ..call });
            if let Some(delay) = client.end_attempt(answer) {
                self.waiting.insert((now + delay, id), client);
            }
        }
    }

    /// An attempt that is still open may have had its effect.
    pub(super) fn finish(mut self) -> Vec<CallRecord> {
        self.calls.extend(self.in_flight.into_iter().map(|attempt| attempt.call));
        self.calls
    }

    fn spawn(&self, world: &World, call: CallRecord) -> Task<CallOutcome> {
        let host = &world.hosts[call.via];
        if let OperationKind::Custom { workload, seed } = &call.kind {
            let operate = self.workloads.get(&**workload).cloned();
            let operate = operate.unwrap_or_else(|| panic!("there is no workload `{workload}`"));
            let operation = Operation { id: call.operation, key: call.key, random: *seed };
            return host.spawn(async move |node| {
                operate(node, operation).await.map_or(CallOutcome::Unknown, |()| CallOutcome::Done)
            });
        }
        let sender = call.via as u64 * 1_000_000 + host.starts;
        // Counts the attempts so far, which start in the order in which they are spawned.
        let number = (self.calls.len() + self.in_flight.len()) as u64;
        host.spawn(async move |node| basic::call(&node, &call, sender, number).await)
    }
}
