//! What a workflow's context and its machine share. No user's code runs while it is borrowed.

use std::{
    any::{Any, TypeId},
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    task::{Poll, Waker},
};

use futures_util::future::LocalBoxFuture;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    codec::value,
    collections::{VecMap, VecSet},
    remote::Remotes,
    shard::{Format, Releases},
    workflow::{
        BlockCause, Blockage, ErrorKind, Event, EventKind, Warning, WorkflowError,
        history::RunParameters,
        limits::*,
        names::ActivityPolicy,
        payload::{NewPayload, Payload},
    },
};

/// Waits that end at once in one turn, beyond which the code must be ignoring their errors.
const REFUSALS_MAX: usize = 100_000;

/// Compensations and markers are never refused, but must still fit into the turn's log entry.
const TURN_BYTES_CEILING: usize = TURN_BYTES_MAX + TURN_BYTES_MAX / 2;

pub(in crate::workflow) type StepOutcome = Result<Payload, WorkflowError>;

/// A query's answer, or why its argument or answer cannot be coded.
pub(in crate::workflow) type QueryAnswer = Result<Payload, String>;

type SignalHandler = Rc<dyn Fn(&Payload) -> Result<(), String>>;
type QueryHandler = Rc<dyn Fn(&Payload) -> QueryAnswer>;

/// What the code wants done.
pub(in crate::workflow) struct Command {
    pub(in crate::workflow) event: Event,
    pub(in crate::workflow) detail: CommandDetail,
}

/// The part of a command that is neither recorded nor checked.
#[derive(Clone, Copy)]
pub(in crate::workflow) enum CommandDetail {
    None,
    Activity { queue: &'static str, policy: ActivityPolicy },
    Entity { message: TypeId },
}

impl Command {
    pub(in crate::workflow) fn plain(event: Event) -> Self {
        Self { event, detail: CommandDetail::None }
    }
}

/// What may stop a step or a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::workflow) enum StepGuard {
    /// A cancellation, and the limits.
    Plain,
    /// Twice the limit of the history, which leaves room to clean up.
    Shielded,
    /// Nothing: it belongs to the undoing of a saga.
    Compensating,
}

struct StepState {
    kind: EventKind,
    guard: StepGuard,
    /// For a timer, by the workflow's clock.
    due: u64,
    outcome: Option<StepOutcome>,
    waker: Option<Waker>,
    is_stopping: bool,
    /// Its future has been dropped.
    is_abandoned: bool,
}

#[derive(Default)]
pub(in crate::workflow) struct State {
    pub(in crate::workflow) remotes: Option<Remotes>,
    pub(super) releases: Option<Releases>,
    pub(in crate::workflow) kind: String,
    pub(in crate::workflow) id: String,
    pub(in crate::workflow) opening: Option<RunParameters>,
    /// Its input is in an encoding that format 1 did not have.
    began_after_format_1: bool,
    /// The latest time of any event.
    pub(in crate::workflow) now: u64,
    draws: u64,
    pub(in crate::workflow) next_step: u64,
    steps: BTreeMap<u64, StepState>,
    /// Steps without an outcome.
    pending: usize,
    /// Futures that are polled again after every event, each with the signal that it waits for.
    waiters: BTreeMap<u64, (Option<&'static str>, StepGuard, Waker)>,
    next_waiter: u64,
    /// Counts the waits that have ended.
    pub(super) progress: u64,
    pub(super) received: VecDeque<Event>,
    pub(in crate::workflow) handlers: VecMap<&'static str, SignalHandler>,
    pub(in crate::workflow) queries: VecMap<&'static str, QueryHandler>,
    versions: VecMap<String, bool>,
    pub(in crate::workflow) is_cancelled: bool,
    pub(in crate::workflow) continuation: Option<NewPayload>,
    pub(super) spawned: Vec<LocalBoxFuture<'static, ()>>,
    sagas: u64,
    /// The sagas that are being undone, each with whether its future has been dropped. The code no
    /// longer waits for such a one, so earlier sagas must.
    pub(in crate::workflow) undoing: BTreeMap<u64, bool>,
    pub(super) warnings: Vec<Warning>,
    pub(super) fault: Option<Blockage>,
    /// The machine is being dropped.
    is_muted: bool,
    events: u64,
    bytes: usize,
    turn: Turn,
}

#[derive(Default)]
struct Turn {
    /// In replay, the commands that the code has yet to repeat.
    recorded: Option<VecDeque<Event>>,
    commands: Vec<Command>,
    bytes: usize,
    refusals: usize,
}

impl State {
    pub(super) fn new(remotes: Option<Remotes>) -> Self {
        Self { remotes, ..Self::default() }
    }

    pub(super) fn begin_turn(&mut self, event: &Event, recorded: Option<VecDeque<Event>>) {
        if event.kind == EventKind::Started {
            self.kind = event.name.clone();
            self.id = event.target.clone();
            self.opening = event.opening;
            self.next_step = event.step;
            self.began_after_format_1 =
                event.payload.as_ref().is_some_and(|it| value::is_readable(&it.0));
        }
        self.now = self.now.max(event.time);
        self.turn = Turn { recorded, ..Turn::default() };
        self.count(event);
    }

    pub(super) fn end_turn(&mut self) -> Result<Vec<Command>, Blockage> {
        debug_assert_eq!(
            self.pending,
            self.steps.values().filter(|it| it.outcome.is_none()).count()
        );
        self.skip_markers(None);
        if let Some(left) = self.turn.recorded.take().and_then(|mut it| it.pop_front()) {
            let step = if left.step == 0 { self.next_step } else { left.step };
            self.fault.get_or_insert_with(|| Blockage::mismatch(step, Some(left.quote()), None));
        }
        self.fault.take().map_or_else(|| Ok(std::mem::take(&mut self.turn.commands)), Err)
    }

    pub(in crate::workflow) fn is_replaying(&self) -> bool {
        self.turn.recorded.is_some()
    }

    /// Whether the history may have this value in the compact encoding.
    pub(in crate::workflow) fn may_replay_compact(&self, asked: &Payload) -> bool {
        self.is_replaying() && !(self.began_after_format_1 && value::is_readable(&asked.0))
    }

    /// In replay, an equal value among the commands that this turn has yet to repeat.
    pub(in crate::workflow) fn find_recorded(&self, asked: &NewPayload) -> Option<Payload> {
        let mut recorded = self.turn.recorded.iter().flatten().filter_map(|it| it.payload.as_ref());
        let forms = || asked.compact.iter().chain([&asked.payload.0]);
        recorded.find(|recorded| forms().any(|it| value::is_same(it, &recorded.0))).cloned()
    }

    /// In replay, puts the recorded payload in place of an equal one. It may be in another order
    /// or encoding, and the limits must count what they counted at first.
    fn adopt_recorded(&self, asked: &mut Event) {
        let compact = asked.compact.take();
        let mut recorded = self.turn.recorded.iter().flatten();
        let recorded = recorded.find(|it| it.kind != EventKind::VersionMarked);
        if let Some((recorded, asked)) =
            recorded.and_then(|it| it.payload.as_ref()).zip(asked.payload.as_mut())
            && compact.iter().chain([&asked.0]).any(|it| value::is_same(it, &recorded.0))
        {
            *asked = recorded.clone();
        }
    }

    /// Live, passes the command on. In replay, checks it against the history.
    pub(in crate::workflow) fn give(&mut self, mut command: Command) {
        if self.is_muted || self.fault.is_some() {
            return;
        }
        command.event.time = self.now;
        self.adopt_recorded(&mut command.event);
        self.skip_markers(None);
        let asked = &command.event;
        self.count(asked);
        self.turn.bytes += asked.weight();
        match self.turn.recorded.as_mut().map(VecDeque::pop_front) {
            _ if self.turn.bytes > TURN_BYTES_CEILING => {
                self.block(BlockCause::Spinning, "it gave over 3 MiB of commands without waiting");
            }
            None => self.turn.commands.push(command),
            Some(Some(recorded)) if recorded.is_repeated_by(asked) => {}
            Some(recorded) => {
                let step = if asked.step == 0 { self.next_step } else { asked.step };
                let quoted = recorded.as_ref().map(Event::quote);
                let mut blockage = Blockage::mismatch(step, quoted, Some(asked.quote()));
                if recorded.is_some_and(|it| it.is_reordered_by(asked)) {
                    blockage.blame_order();
                }
                self.fault = Some(blockage);
            }
        }
    }

    /// Gives a command that has no end to wait for.
    pub(in crate::workflow) fn send(
        &mut self,
        mut event: Event,
        guard: StepGuard,
    ) -> Result<(), WorkflowError> {
        self.admit(&mut event, guard)?;
        self.give(Command::plain(event));
        Ok(())
    }

    /// Gives a command, and returns the step that will have its outcome.
    pub(in crate::workflow) fn begin(
        &mut self,
        mut command: Command,
        guard: StepGuard,
    ) -> Result<u64, WorkflowError> {
        self.admit(&mut command.event, guard)?;
        if self.pending >= PENDING_MAX && guard != StepGuard::Compensating {
            let cause = format!("{PENDING_MAX} steps are pending; bound the concurrency");
            return Err(WorkflowError::of(ErrorKind::Limit, cause));
        }
        let step = self.next_step;
        let kind = command.event.kind;
        let due = self.now.saturating_add(command.event.millis);
        let state = StepState {
            kind,
            guard,
            due,
            outcome: None,
            waker: None,
            is_stopping: false,
            is_abandoned: false,
        };
        assert!(self.steps.insert(step, state).is_none(), "step {step} has begun twice");
        self.next_step += 1;
        self.pending += 1;
        command.event.step = step;
        if self.pending > PENDING_WARNED {
            self.warn(Warning::ManyPending);
        }
        self.give(command);
        Ok(step)
    }

    pub(in crate::workflow) fn poll_step(&mut self, step: u64, waker: &Waker) -> Poll<StepOutcome> {
        let state = self.steps.get_mut(&step).expect("a step stays until its future has read it");
        let Some(outcome) = state.outcome.take() else {
            state.waker = Some(waker.clone());
            return Poll::Pending;
        };
        self.steps.remove(&step);
        Poll::Ready(outcome)
    }

    /// The step's future is gone. A step that may be running stays pending until it has ended.
    pub(in crate::workflow) fn abandon(&mut self, step: u64) {
        if self.is_pending(step) {
            self.stop(step);
        }
        match self.steps.get_mut(&step) {
            Some(state) if state.outcome.is_none() => {
                (state.is_abandoned, state.waker) = (true, None)
            }
            _ => drop(self.steps.remove(&step)),
        }
    }

    /// Whether a step from `first` on has been dropped and has not ended yet.
    pub(in crate::workflow) fn has_abandoned_steps(&self, first: u64) -> bool {
        self.steps.range(first..).any(|(_, state)| state.is_abandoned)
    }

    pub(super) fn is_pending(&self, step: u64) -> bool {
        self.steps.get(&step).is_some_and(|state| state.outcome.is_none())
    }

    pub(super) fn end_step(&mut self, event: &Event) {
        if !self.is_pending(event.step) {
            self.fault = Some(Blockage::mismatch(event.step, Some(event.quote()), None));
            return;
        }
        self.now = self.now.max(self.steps[&event.step].due);
        let result = || event.payload.clone().unwrap_or(Payload(Default::default()));
        self.settle(event.step, event.error.clone().map_or_else(|| Ok(result()), Err));
    }

    pub(super) fn cancel(&mut self) {
        self.is_cancelled = true;
        let open = self
            .steps
            .iter()
            .filter(|(_, it)| it.guard == StepGuard::Plain && it.outcome.is_none());
        for step in open.map(|(step, _)| *step).collect::<Vec<_>>() {
            self.stop(step);
        }
    }

    fn stop(&mut self, step: u64) {
        let state = self.steps.get_mut(&step).expect("it is pending");
        let kind = state.kind;
        // A call is withdrawn without a command: see `stopping_calls`.
        if std::mem::replace(&mut state.is_stopping, true) || kind == EventKind::EntityCalled {
            return;
        }
        self.give(Command::plain(Event::new(EventKind::StepCancelled, step, "")));
        if kind == EventKind::TimerStarted {
            self.settle(step, Err(WorkflowError::cancelled()));
        }
    }

    fn settle(&mut self, step: u64, outcome: StepOutcome) {
        self.pending -= 1;
        let state = self.steps.get_mut(&step).expect("it is pending");
        assert!(state.outcome.is_none(), "step {step} has ended twice");
        if state.is_abandoned {
            self.steps.remove(&step);
        } else {
            state.outcome = Some(outcome);
            if let Some(waker) = state.waker.take() {
                waker.wake();
            }
        }
    }

    /// Why nothing under `guard` may begin or wait now.
    pub(in crate::workflow) fn check(&self, guard: StepGuard) -> Result<(), WorkflowError> {
        let times = match guard {
            StepGuard::Plain if self.is_cancelled => return Err(WorkflowError::cancelled()),
            StepGuard::Plain => 1,
            StepGuard::Shielded => 2,
            StepGuard::Compensating => return Ok(()),
        };
        if self.has_room(times) {
            return Ok(());
        }
        let events = self.history_limit() * times;
        let bytes = HISTORY_BYTES_MAX * times as usize;
        let cause = format!(
            "the history has reached its limit of {events} events or {bytes} bytes; use \
             `continue_as_new`"
        );
        Err(WorkflowError::of(ErrorKind::Limit, cause))
    }

    fn admit(&self, command: &mut Event, guard: StepGuard) -> Result<(), WorkflowError> {
        self.check(guard)?;
        self.adopt_recorded(command);
        if self.turn.bytes + command.weight() <= TURN_BYTES_MAX || guard == StepGuard::Compensating
        {
            return Ok(());
        }
        let cause = format!("the steps that begin at once have over {TURN_BYTES_MAX} bytes");
        Err(WorkflowError::of(ErrorKind::Limit, cause))
    }

    /// Counts a wait that fails at once. False if the code must be stopped instead of being told.
    pub(in crate::workflow) fn may_refuse(&mut self, error: &WorkflowError) -> bool {
        self.turn.refusals += 1;
        if self.turn.refusals > REFUSALS_MAX {
            self.block(BlockCause::Spinning, format!("it loops although {error}"));
        }
        self.fault.is_none()
    }

    pub(in crate::workflow) fn block(&mut self, cause: BlockCause, detail: impl ToString) {
        let step = self.next_step;
        self.block_at(step, cause, detail);
    }

    pub(in crate::workflow) fn block_at(
        &mut self,
        step: u64,
        cause: BlockCause,
        why: impl ToString,
    ) {
        self.fault.get_or_insert_with(|| Blockage::new(cause, step, why));
    }

    pub(in crate::workflow) fn new_saga(&mut self) -> u64 {
        self.sagas += 1;
        self.sagas
    }

    pub(in crate::workflow) fn new_waiter(&mut self) -> u64 {
        self.next_waiter += 1;
        self.next_waiter
    }

    pub(in crate::workflow) fn wait(
        &mut self,
        id: u64,
        signal: Option<&'static str>,
        guard: StepGuard,
        waker: &Waker,
    ) {
        self.waiters.insert(id, (signal, guard, waker.clone()));
    }

    pub(in crate::workflow) fn end_wait(&mut self, id: u64) {
        self.progress += u64::from(self.waiters.remove(&id).is_some());
    }

    /// Returns the progress so far.
    pub(super) fn wake_waiters(&mut self) -> u64 {
        self.waiters.values().for_each(|(.., waker)| waker.wake_by_ref());
        self.progress
    }

    /// Whether any event could ever make the code go on.
    pub(super) fn can_be_woken(&self) -> bool {
        self.pending > 0 || !self.waiters.is_empty()
    }

    /// At the history's limit a handler's signals stay where they are, for the next run. A
    /// shielded wait fails only at twice the limit, and may be waiting for what a handler does.
    pub(super) fn listens_to(&self, name: &str) -> bool {
        let is_shielded =
            || self.waiters.values().any(|(_, guard, _)| *guard == StepGuard::Shielded);
        let has_room = || self.has_room(1) || (self.has_room(2) && is_shielded());
        let is_awaited = || self.waiters.values().any(|(signal, ..)| *signal == Some(name));
        let is_unread = || self.received.iter().any(|it| it.name == name);
        (self.handlers.contains_key(name) && has_room()) || (is_awaited() && !is_unread())
    }

    /// The calls to entities that have been dropped or cancelled, and have no outcome yet.
    pub(super) fn stopping_calls(&self) -> Vec<u64> {
        let is_stopping = |it: &StepState| {
            it.kind == EventKind::EntityCalled && it.is_stopping && it.outcome.is_none()
        };
        self.steps.iter().filter(|(_, it)| is_stopping(it)).map(|(step, _)| *step).collect()
    }

    /// Those that have a handler or are awaited.
    pub(super) fn signal_names(&self) -> Vec<&'static str> {
        let mut names = VecSet::new();
        let awaited = self.waiters.values().filter_map(|(signal, ..)| *signal);
        self.handlers.keys().copied().chain(awaited).for_each(|name| _ = names.insert(name));
        names.iter().copied().collect()
    }

    pub(in crate::workflow) fn take_signal(&mut self, name: &str) -> Option<Payload> {
        let at = self.received.iter().position(|it| it.name == name)?;
        self.received.remove(at)?.payload
    }

    /// Gives the signals that have been delivered to their handlers.
    pub(in crate::workflow) fn call_handlers(this: &RefCell<Self>) {
        loop {
            let mut state = this.borrow_mut();
            let handled = |it: &Event| state.handlers.iter().find(|(name, _)| **name == it.name);
            let Some((&name, handler)) = state.received.iter().find_map(handled) else { return };
            let handler = handler.clone();
            let signal = state.take_signal(name);
            drop(state);
            if signal.is_none_or(|payload| handler(&payload).is_err()) {
                this.borrow_mut().warn(Warning::BadSignal);
            }
        }
    }

    /// Whether this run takes the new side of `change`: it does unless it passed here without it.
    pub(in crate::workflow) fn is_patched(&mut self, change: &str) -> bool {
        if let Some(known) = self.versions.get(change) {
            return *known;
        }
        let is_allowed = |it: &Releases| it.allows_patch(Format::patch(&self.kind, change));
        let is_patched = match &self.turn.recorded {
            Some(_) => self.skip_markers(Some(change)),
            None if !self.releases.as_ref().is_none_or(is_allowed) => false,
            None => {
                self.give(Command::plain(Event::new(EventKind::VersionMarked, 0, change)));
                true
            }
        };
        self.versions.insert(change.into(), is_patched);
        is_patched
    }

    /// Passes the recorded markers that come next, so that code may drop one which it no longer
    /// needs. Returns whether `wanted` was among them.
    fn skip_markers(&mut self, wanted: Option<&str>) -> bool {
        let is_marker = |it: &mut Event| it.kind == EventKind::VersionMarked;
        while let Some(marker) =
            self.turn.recorded.as_mut().and_then(|it| it.pop_front_if(is_marker))
        {
            self.count(&marker);
            self.turn.bytes += marker.weight();
            let is_wanted = wanted == Some(&marker.name);
            self.versions.insert(marker.name, true);
            if is_wanted {
                return true;
            }
        }
        false
    }

    pub(in crate::workflow) fn spawn(&mut self, task: LocalBoxFuture<'static, ()>) {
        self.spawned.push(task);
    }

    pub(in crate::workflow) fn is_muted(&self) -> bool {
        self.is_muted
    }

    /// A hash, whose values are the same in every release.
    pub(in crate::workflow) fn draw(&mut self) -> u64 {
        let seed = self.opening.map(|it| it.seed).unwrap_or_default();
        self.draws += 1;
        xxh3_64_with_seed(seed.map(u32::to_be_bytes).as_flattened(), self.draws)
    }

    pub(in crate::workflow) fn is_history_long(&self) -> bool {
        self.events * HISTORY_WARNED_AT >= self.history_limit()
            || self.bytes * HISTORY_WARNED_AT as usize >= HISTORY_BYTES_MAX
    }

    pub(in crate::workflow) fn warn(&mut self, warning: Warning) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Differs once the code has done anything that replay must repeat.
    pub(super) fn changes(&self) -> (u64, u64, usize) {
        (self.events, self.draws, self.versions.len())
    }

    /// Returns the users' code that it holds, to be dropped once it is no longer borrowed.
    pub(super) fn mute(&mut self) -> Box<dyn Any> {
        self.is_muted = true;
        let handlers = (std::mem::take(&mut self.handlers), std::mem::take(&mut self.queries));
        Box::new((handlers, std::mem::take(&mut self.spawned)))
    }

    /// Whether the history is within `times` its limits.
    fn has_room(&self, times: u64) -> bool {
        self.events < self.history_limit() * times
            && self.bytes < HISTORY_BYTES_MAX * times as usize
    }

    fn history_limit(&self) -> u64 {
        self.opening.map_or(HISTORY_EVENTS_MAX, |it| it.history_limit.min(HISTORY_EVENTS_MAX))
    }

    fn count(&mut self, event: &Event) {
        self.events += 1;
        self.bytes += event.weight();
        if self.is_history_long() {
            self.warn(Warning::LongHistory);
        }
        if event.payload.as_ref().is_some_and(|it| it.len() > PAYLOAD_BYTES_WARNED) {
            self.warn(Warning::LargePayload);
        }
    }
}
