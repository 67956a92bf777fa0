//! A workflow in a plain test, on a clock that jumps.

use std::{
    any::TypeId,
    collections::{BTreeMap, VecDeque},
    fmt,
    marker::PhantomData,
    rc::Rc,
    time::Duration,
};

use actix::Message;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Activity, ActivityError, ErrorKind, Event, EventKind, History, Query, Signal, Warning,
    Workflow, WorkflowError, WorkflowSpec,
    history::RunParameters,
    machine::{Command, CommandDetail, Machine, Sandbox, StepOutcome},
    names::{ActivityPolicy, to_millis},
    payload::Payload,
};
use crate::codec::value::{self, Decode};

/// 1 January 2030, in milliseconds.
const EPOCH: u64 = 1_893_456_000_000;

/// Events in one call, beyond which the workflow must be running for ever.
const EVENTS_MAX: usize = 2_000_000;

/// Given the target and the input. An error says whether it is final.
type StandIn = Box<dyn FnMut(&str, &Payload) -> Result<Payload, (WorkflowError, bool)>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum StandInFor {
    Activity(String),
    Child(String),
    Entity(TypeId),
}

/// Runs one workflow without a node, with closures in place of its activities, children and
/// entities. Those take no time, and timers and retries take only virtual time, so a month passes
/// in milliseconds.
///
/// Its methods panic, and so fail the test, if the workflow is blocked or uses something that has
/// no stand-in. At its end each run is replayed on its history, which shows up code that is not
/// deterministic.
#[must_use]
pub struct Rehearsal<I, O> {
    spec: WorkflowSpec,
    sandbox: Rc<Sandbox>,
    machine: Option<Machine>,
    stand_ins: BTreeMap<StandInFor, StandIn>,
    now: u64,
    runs: u64,
    history: Vec<Event>,
    /// What happens when, by time and step.
    schedule: BTreeMap<(u64, u64), Scheduled>,
    events: VecDeque<Event>,
    signals: VecDeque<Event>,
    is_cancelled: bool,
    outcome: Option<StepOutcome>,
    types: PhantomData<fn(I) -> O>,
}

enum Scheduled {
    Timer,
    /// The command, its attempt, and when it was given.
    Attempt(Box<Event>, ActivityPolicy, u32, u64),
}

impl<I, O> Rehearsal<I, O>
where
    I: Serialize + DeserializeOwned + 'static,
    O: Serialize + DeserializeOwned + 'static,
{
    /// The workflow's id is `rehearsal`. It begins with [`start`](Self::start).
    pub fn new(
        workflow: Workflow<I, O>,
        code: impl AsyncFn(super::Context, I) -> Result<O, WorkflowError> + Send + Sync + 'static,
    ) -> Self {
        Self {
            spec: workflow.runs(code),
            sandbox: Rc::default(),
            machine: None,
            stand_ins: BTreeMap::new(),
            now: EPOCH,
            runs: 0,
            history: Vec::new(),
            schedule: BTreeMap::new(),
            events: VecDeque::new(),
            signals: VecDeque::new(),
            is_cancelled: false,
            outcome: None,
            types: PhantomData,
        }
    }

    /// Has `code` stand in for each attempt of an activity.
    pub fn activity<A: DeserializeOwned, R: Serialize>(
        self,
        activity: Activity<A, R>,
        mut code: impl FnMut(A) -> Result<R, ActivityError> + 'static,
    ) -> Self {
        self.add_stand_in(StandInFor::Activity(activity.name.into()), move |_, input| {
            let failed = |(text, is_final): (String, bool)| (WorkflowError::new(text), is_final);
            code(input).map_err(|error| failed(error.into_parts()))
        })
    }

    /// Has `code` stand in for the children of one type.
    pub fn child<A: DeserializeOwned, R: Serialize>(
        self,
        workflow: Workflow<A, R>,
        mut code: impl FnMut(A) -> Result<R, WorkflowError> + 'static,
    ) -> Self {
        self.add_stand_in(StandInFor::Child(workflow.name.into()), move |_, it| {
            code(it).map_err(|it| (it, true))
        })
    }

    /// Has `code`, which is given the key, stand in for the entities that take the command `M`.
    pub fn entity<M: Message<Result: Serialize> + DeserializeOwned + 'static>(
        self,
        mut code: impl FnMut(&str, M) -> M::Result + 'static,
    ) -> Self {
        self.add_stand_in(StandInFor::Entity(TypeId::of::<M>()), move |key, command| {
            Ok(code(key, command))
        })
    }

    /// Runs the workflow until it waits for time to pass, or for a signal.
    pub fn start(mut self, input: &I) -> Self {
        self.open_run(payload(input, value::decode), 1);
        self.advance(Duration::ZERO);
        self
    }

    /// Lets `time` pass.
    pub fn advance(&mut self, time: Duration) {
        let until = self.now + to_millis(time);
        self.run_until(until);
        self.now = until;
    }

    /// Sends a signal.
    pub fn signal<T: Serialize>(&mut self, signal: Signal<T>, value: &T) {
        let event = Event::new(EventKind::SignalReceived, 0, signal.name);
        self.signals.push_back(event.with(payload(value, signal.decode)));
        self.advance(Duration::ZERO);
    }

    /// Asks the workflow to cancel.
    pub fn cancel(&mut self) {
        self.is_cancelled = true;
        self.events.push_back(Event::new(EventKind::CancelRequested, 0, ""));
        self.advance(Duration::ZERO);
    }

    /// Asks the workflow's code.
    pub fn query<A: Serialize, R: DeserializeOwned>(&self, query: Query<A, R>, argument: &A) -> R {
        let machine = self.machine.as_ref().expect("the workflow has not been started");
        let argument = Payload::unchecked("the argument", argument);
        let answer = machine.query(query.name, &argument.unwrap_or_else(|error| panic!("{error}")));
        let answer = answer.unwrap_or_else(|| Err("it has no handler".into())).flatten();
        let answer = answer.and_then(|answer| answer.decode());
        answer.unwrap_or_else(|why| panic!("query {:?} failed: {why}", query.name))
    }

    /// Lets time pass until the workflow has ended.
    ///
    /// # Errors
    /// The workflow's own.
    pub fn finish(&mut self) -> Result<O, WorkflowError> {
        self.run_until(u64::MAX);
        self.outcome().expect("the workflow waits for a signal, and would never end")
    }

    /// `None` while the workflow runs.
    pub fn outcome(&self) -> Option<Result<O, WorkflowError>> {
        Some(self.outcome.clone()?.map(|result| result.decode().expect("the result reads back")))
    }

    /// The virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        Duration::from_millis(self.now - EPOCH)
    }

    /// The history of the present run.
    pub fn history(&self) -> History {
        History(self.history.clone())
    }

    /// What the present run has been warned of.
    pub fn warnings(&self) -> Vec<Warning> {
        self.machine.as_ref().map(Machine::warnings).unwrap_or_default()
    }

    fn add_stand_in<A: DeserializeOwned, R: Serialize>(
        mut self,
        role: StandInFor,
        mut code: impl FnMut(&str, A) -> Result<R, (WorkflowError, bool)> + 'static,
    ) -> Self {
        let stand_in = move |target: &str, input: &Payload| {
            let result = code(target, input.decode().expect("a stand-in takes its step's input"))?;
            Payload::unchecked("the result", &result).map_err(|error| (error, true))
        };
        self.stand_ins.insert(role, Box::new(stand_in));
        self
    }

    fn open_run(&mut self, input: Payload, first_step: u64) {
        self.runs += 1;
        let run = self.runs;
        let history_limit = self.spec.history_limit;
        let opening = Some(RunParameters { run, seed: [run as u32; 4], history_limit });
        let start = Event::new(EventKind::Started, first_step, self.spec.name).with(input);
        self.events = [Event { target: "rehearsal".into(), opening, ..start }].into();
        self.events
            .extend(self.is_cancelled.then(|| Event::new(EventKind::CancelRequested, 0, "")));
        self.machine = Some(Machine::new(self.spec.code.clone(), self.sandbox.clone(), None));
        self.history.clear();
    }

    fn run_until(&mut self, until: u64) {
        for _ in 0..EVENTS_MAX {
            if self.outcome.is_some() {
                return;
            }
            let machine = self.machine.as_ref().expect("the workflow has not been started");
            let heard = || self.signals.iter().position(|it| machine.listens_to(&it.name));
            if let Some(event) = self.events.pop_front() {
                self.turn(event);
            } else if let Some(event) = heard().and_then(|at| self.signals.remove(at)) {
                self.turn(event);
            } else if let Some(first) = self.schedule.first_entry().filter(|it| it.key().0 <= until)
            {
                let ((time, step), scheduled) = first.remove_entry();
                self.now = self.now.max(time);
                self.fire(step, scheduled);
            } else {
                return;
            }
        }
        panic!("the workflow has had {EVENTS_MAX} events, and does not end");
    }

    fn turn(&mut self, event: Event) {
        let machine = self.machine.as_mut().expect("the workflow has been started");
        let event = Event { time: self.now, ..event };
        if machine.expects(&event) {
            let commands = machine.deliver(&event);
            let commands = commands.unwrap_or_else(|why| panic!("the workflow is blocked: {why}"));
            self.history.push(event);
            self.history.extend(commands.iter().map(|it| it.event.clone()));
            commands.into_iter().for_each(|command| self.carry_out(command));
        }
    }

    fn carry_out(&mut self, Command { event, detail }: Command) {
        use EventKind::*;
        let now = self.now;
        let step = event.step;
        match (event.kind, detail) {
            (_, CommandDetail::Activity { policy, .. }) => {
                self.schedule.insert((now, step), Scheduled::Attempt(event.into(), policy, 1, now));
            }
            (_, CommandDetail::Entity { message }) => {
                self.answer(StandInFor::Entity(message), [EntityReplied; 2], &event)
            }
            (ChildStarted, _) => {
                self.answer(
                    StandInFor::Child(event.name.clone()),
                    [ChildCompleted, ChildFailed],
                    &event,
                );
            }
            (TimerStarted, _) => {
                drop(self.schedule.insert((now + event.millis, step), Scheduled::Timer))
            }
            (StepCancelled, _) => {
                let place = self.schedule.keys().find(|(_, it)| *it == step).copied();
                if let Some(Scheduled::Attempt(asked, _, attempt, _)) =
                    place.and_then(|place| self.schedule.remove(&place))
                {
                    self.end_activity(&asked, attempt, Err(WorkflowError::cancelled()));
                }
            }
            (ContinuedAsNew | Completed | Failed | Cancelled, _) => self.end_run(event),
            _ => {}
        }
    }

    fn end_run(&mut self, last: Event) {
        if let Err(why) = self.spec.replay(&self.history()) {
            panic!("the workflow is not deterministic: {why}");
        }
        self.schedule.clear();
        let outcome =
            last.payload.ok_or_else(|| last.error.unwrap_or_else(WorkflowError::cancelled));
        match (last.kind, outcome, self.machine.as_mut()) {
            (EventKind::ContinuedAsNew, Ok(input), Some(machine)) => {
                machine.take_unread().into_iter().rev().for_each(|it| self.signals.push_front(it));
                let first_step = machine.next_step();
                self.open_run(input, first_step);
            }
            (_, outcome, _) => self.outcome = Some(outcome),
        }
    }

    fn fire(&mut self, step: u64, scheduled: Scheduled) {
        let Scheduled::Attempt(asked, policy, attempt, since) = scheduled else {
            return self.events.push_back(Event::new(EventKind::TimerFired, step, ""));
        };
        let close_by = policy.schedule_to_close.map_or(u64::MAX, |limit| since + limit);
        if self.now >= close_by {
            let cause = format!("activity {:?} did not end in time", asked.name);
            let error = WorkflowError::of(ErrorKind::ScheduleToClose, cause);
            return self.end_activity(&asked, attempt, Err(error));
        }
        let outcome = self.call_stand_in(StandInFor::Activity(asked.name.clone()), &asked);
        match (outcome, policy.retry_after(attempt, 0)) {
            (Err((_, false)), Some(delay)) => {
                let next = Scheduled::Attempt(asked, policy, attempt + 1, since);
                self.schedule.insert(((self.now + delay).min(close_by), step), next);
            }
            (outcome, _) => self.end_activity(&asked, attempt, outcome.map_err(|(error, _)| error)),
        }
    }

    fn end_activity(&mut self, asked: &Event, attempts: u32, outcome: StepOutcome) {
        let kinds = [EventKind::ActivityCompleted, EventKind::ActivityFailed];
        let event = Event::ended(kinds, asked.step, &asked.name, outcome);
        self.events.push_back(Event { attempts, is_compensation: asked.is_compensation, ..event });
    }

    fn answer(&mut self, role: StandInFor, kinds: [EventKind; 2], asked: &Event) {
        let outcome = self.call_stand_in(role, asked).map_err(|(error, _)| error);
        self.events.push_back(Event::ended(kinds, asked.step, &asked.name, outcome));
    }

    fn call_stand_in(
        &mut self,
        role: StandInFor,
        asked: &Event,
    ) -> Result<Payload, (WorkflowError, bool)> {
        let Some(stand_in) = self.stand_ins.get_mut(&role) else {
            panic!("the rehearsal has no stand-in for {}", asked.quote());
        };
        stand_in(&asked.target, asked.payload.as_ref().expect("such a command has an input"))
    }
}

fn payload<T: Serialize>(value: &T, decode: Decode<T>) -> Payload {
    Payload::of("the value", value, decode).unwrap_or_else(|error| panic!("{error}"))
}

impl<I, O> fmt::Debug for Rehearsal<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rehearsal").field("workflow", &self.spec.name).finish_non_exhaustive()
    }
}
