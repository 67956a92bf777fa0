//! Runs a workflow's code, one event at a time. It has no clock and no I/O.
//!
//! A turn delivers one event, fires its real waker, and polls until all is quiet. Live and in
//! replay that is the same, so combinators see the same order of completions.

mod sandbox;
mod state;

use std::{
    cell::RefCell,
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{self, Poll, Wake, Waker},
};

use futures_util::{FutureExt, future::LocalBoxFuture};

pub(super) use self::{
    sandbox::Sandbox,
    state::{Command, CommandDetail, QueryAnswer, State, StepGuard, StepOutcome},
};
use super::{
    BlockCause, Blockage, Context, ErrorKind, Event, EventKind, Warning, WorkflowError,
    payload::{NewPayload, Payload},
};
use crate::{actor::Exit, remote::Remotes, shard::Releases};

/// Polls in one turn, beyond which the code must be waking itself for ever.
const POLLS_MAX: usize = 100_000;

type CodeResult = Result<NewPayload, WorkflowError>;

/// A workflow's function, with its types erased.
pub(super) type Code =
    Arc<dyn Fn(Context, Payload) -> LocalBoxFuture<'static, CodeResult> + Send + Sync>;

/// One run in memory. After a turn has failed it must be dropped.
pub(super) struct Machine {
    code: Code,
    sandbox: Rc<Sandbox>,
    state: Rc<RefCell<State>>,
    root: Option<LocalBoxFuture<'static, CodeResult>>,
    /// Sagas that are being undone. The run ends only after them.
    background: Vec<LocalBoxFuture<'static, ()>>,
    /// The run's last command, until it can be given.
    ending: Option<Event>,
    woken: Arc<Woken>,
}

/// What other threads know of a machine between two turns.
#[derive(Default)]
pub(super) struct MachineView {
    /// The names of the signals that the code would take now.
    signals: Vec<&'static str>,
    /// The steps of the calls that are to be withdrawn.
    pub(super) stopping_calls: Vec<u64>,
    pub(super) warnings: Vec<Warning>,
    pub(super) next_step: u64,
    woken: Option<Arc<Woken>>,
}

impl MachineView {
    pub(super) fn listens_to(&self, name: &str) -> bool {
        self.signals.contains(&name)
    }

    /// Only a foreign future can wake the code between turns.
    pub(super) fn check_quiet(&self) -> Result<(), Blockage> {
        self.woken.as_ref().map_or(Ok(()), |it| it.check_quiet(self.next_step))
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Woken {
    fn check_quiet(&self, step: u64) -> Result<(), Blockage> {
        let what = "it was woken by something that is not from its context";
        match self.0.load(SeqCst) {
            true => Err(Blockage::new(BlockCause::ForeignFuture, step, what)),
            false => Ok(()),
        }
    }
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Machine {
    /// Its first event must be `Started`.
    pub(super) fn new(code: Code, sandbox: Rc<Sandbox>, remotes: Option<Remotes>) -> Self {
        let state = Rc::new(RefCell::new(State::new(remotes)));
        Self {
            code,
            sandbox,
            state,
            root: None,
            background: Vec::new(),
            ending: None,
            woken: Arc::default(),
        }
    }

    /// Has it take a declared patch only if the cluster's releases allow that.
    pub(super) fn set_releases(&mut self, releases: Releases) {
        self.state.borrow_mut().releases = Some(releases);
    }

    /// Runs the code through whole turns of a history, and checks its commands against them.
    pub(super) fn replay(&mut self, events: Vec<Event>) -> Result<(), Blockage> {
        let is_seen = |it: &Event| !it.is_retry && it.kind != EventKind::Terminated;
        let mut events = events.into_iter().filter(is_seen).peekable();
        while let Some(event) = events.next() {
            let recorded = std::iter::from_fn(|| events.next_if(|it| it.kind.is_command()));
            self.turn(&event, Some(recorded.collect()))?;
        }
        Ok(())
    }

    /// Delivers a new event, and gives the commands that follow it.
    pub(super) fn deliver(&mut self, event: &Event) -> Result<Vec<Command>, Blockage> {
        assert!(
            !event.kind.is_command() && self.expects(event),
            "the code does not wait for {:?}",
            event.kind
        );
        self.turn(event, None)
    }

    /// Whether the code has use for this event. It has none for the end of a timer that it has
    /// dropped, or of an earlier run's step.
    pub(super) fn expects(&self, event: &Event) -> bool {
        let state = self.state.borrow();
        match event.kind {
            EventKind::Started | EventKind::SignalReceived => true,
            EventKind::CancelRequested => !state.is_cancelled,
            _ => state.is_pending(event.step),
        }
    }

    /// Whether the code would take a signal of this name now.
    pub(super) fn listens_to(&self, name: &str) -> bool {
        self.root.is_some() && self.state.borrow().listens_to(name)
    }

    /// The signals that were delivered to a future which was then dropped, oldest first.
    pub(super) fn take_unread(&mut self) -> VecDeque<Event> {
        std::mem::take(&mut self.state.borrow_mut().received)
    }

    pub(super) fn warnings(&self) -> Vec<Warning> {
        self.state.borrow().warnings.clone()
    }

    pub(super) fn next_step(&self) -> u64 {
        self.state.borrow().next_step
    }

    pub(super) fn view(&self) -> MachineView {
        let mut signals = self.state.borrow().signal_names();
        signals.retain(|name| self.listens_to(name));
        MachineView {
            signals,
            stopping_calls: self.state.borrow().stopping_calls(),
            warnings: self.warnings(),
            next_step: self.next_step(),
            woken: Some(self.woken.clone()),
        }
    }

    /// `None` if the code has no handler of that name. After an error the machine must be dropped.
    pub(super) fn query(
        &self,
        name: &str,
        argument: &Payload,
    ) -> Option<Result<QueryAnswer, String>> {
        let handler = self.state.borrow().queries.get(name)?.clone();
        let before = self.state.borrow().changes();
        let answer = catch_unwind(AssertUnwindSafe(|| handler(argument)));
        Some(match answer {
            Err(panic) => Err(format!("its handler {}", Exit::from_panic(&*panic))),
            Ok(_) if self.state.borrow().changes() != before => {
                Err("its handler may only read, and it used the context to act".into())
            }
            Ok(answer) => Ok(answer),
        })
    }

    pub(super) fn queries(&self) -> Vec<&'static str> {
        self.state.borrow().queries.keys().copied().collect()
    }

    fn turn(
        &mut self,
        event: &Event,
        recorded: Option<VecDeque<Event>>,
    ) -> Result<Vec<Command>, Blockage> {
        self.woken.check_quiet(self.next_step())?;
        self.state.borrow_mut().begin_turn(event, recorded);
        let sandbox = self.sandbox.clone();
        let (ran, has_spawned) = sandbox.run(|| catch_unwind(AssertUnwindSafe(|| self.run(event))));
        if let Err(panic) = ran {
            let exit = Exit::from_panic(&*panic);
            return Err(match Sandbox::explain(&exit.to_string()) {
                Some(what) => self.foreign(what),
                None => {
                    Blockage::new(BlockCause::Panic, self.next_step(), format!("the code {exit}"))
                }
            });
        }
        if has_spawned {
            return Err(self.foreign("it spawned a tokio task"));
        }
        let is_waiting = self.root.is_some() || !self.background.is_empty();
        let mut state = self.state.borrow_mut();
        if is_waiting && state.fault.is_none() && !state.can_be_woken() {
            drop(state);
            return Err(self.foreign("it waits for something that is not from its context"));
        }
        if let Some(last) = self.ending.take_if(|_| !is_waiting) {
            state.give(Command::plain(last));
        }
        state.end_turn()
    }

    fn run(&mut self, event: &Event) {
        match event.kind {
            EventKind::Started => {
                let input = event.payload.clone().unwrap_or(Payload(Default::default()));
                let root = (self.code)(Context::new(self.state.clone()), input);
                // tokio's budget would make its channels and locks yield at chance moments.
                self.root = Some(tokio::task::coop::unconstrained(root).boxed_local());
                self.woken.0.store(true, SeqCst);
            }
            EventKind::SignalReceived => {
                self.state.borrow_mut().received.push_back(event.clone());
                State::call_handlers(&self.state);
            }
            EventKind::CancelRequested => self.state.borrow_mut().cancel(),
            _ => self.state.borrow_mut().end_step(event),
        }
        let mut polls = 0;
        self.poll_until_quiet(&mut polls);
        // A wait that ends may change what another waits for.
        loop {
            let progress = self.state.borrow_mut().wake_waiters();
            self.poll_until_quiet(&mut polls);
            if self.state.borrow().progress == progress {
                return;
            }
        }
    }

    fn poll_until_quiet(&mut self, polls: &mut usize) {
        let waker = Waker::from(self.woken.clone());
        let mut cx = task::Context::from_waker(&waker);
        while self.woken.0.swap(false, SeqCst) && self.state.borrow().fault.is_none() {
            *polls += 1;
            if *polls > POLLS_MAX {
                return self
                    .state
                    .borrow_mut()
                    .block(BlockCause::Spinning, "it keeps waking itself");
            }
            if let Some(Poll::Ready(outcome)) = self.root.as_mut().map(|it| it.poll_unpin(&mut cx))
            {
                self.end(self.last_command(outcome));
            }
            let next_input = self.state.borrow_mut().continuation.take();
            if let Some(input) = next_input.filter(|_| self.root.is_some()) {
                self.end(Event::new(EventKind::ContinuedAsNew, 0, "").with_new_payload(input));
            }
            self.background.append(&mut self.state.borrow_mut().spawned);
            let before = self.background.len();
            self.background.retain_mut(|task| task.poll_unpin(&mut cx).is_pending());
            self.state.borrow_mut().progress += (before - self.background.len()) as u64;
        }
    }

    /// Dropping the code cancels its steps, and undoes its open sagas.
    fn end(&mut self, last: Event) {
        self.root = None;
        self.ending = Some(last);
    }

    fn last_command(&self, outcome: CodeResult) -> Event {
        let gave_way = |it: &WorkflowError| {
            it.kind() == ErrorKind::Cancelled && self.state.borrow().is_cancelled
        };
        let (kind, error) = match outcome {
            Ok(result) => return Event::new(EventKind::Completed, 0, "").with_new_payload(result),
            Err(error) if gave_way(&error) => (EventKind::Cancelled, error),
            Err(error) => (EventKind::Failed, error),
        };
        Event { error: Some(error), ..Event::new(kind, 0, "") }
    }

    fn foreign(&self, what: &str) -> Blockage {
        Blockage::new(BlockCause::ForeignFuture, self.next_step(), what)
    }
}

/// Eviction gives no command.
impl Drop for Machine {
    fn drop(&mut self) {
        // They hold the context, and so the state itself.
        let handlers = self.state.borrow_mut().mute();
        let code = (self.root.take(), std::mem::take(&mut self.background), handlers);
        let _ = catch_unwind(AssertUnwindSafe(|| drop(code)));
    }
}
