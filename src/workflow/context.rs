//! All that a workflow's code may wait for, or learn of the world.

use std::{
    any::{TypeId, type_name},
    cell::RefCell,
    fmt,
    future::{pending, poll_fn},
    rc::Rc,
    task::Poll,
    time::{Duration, SystemTime},
};

use actix::{Handler, Message};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Activity, BlockCause, Either, ErrorKind, Event, EventKind, Query, Signal, Warning, Workflow,
    WorkflowError,
    limits::{PAYLOAD_BYTES_MAX, check_name, key_of},
    machine::{Command, CommandDetail, State, StepGuard, StepOutcome},
    names::to_millis,
    payload::{NewPayload, Payload},
    select,
};
use crate::{
    actor::Reason,
    codec::{
        self,
        value::{self, Decode},
    },
    entity::Entity,
    remote::KEY_BYTES_MAX,
};

/// A workflow's only way to the world. Clones are cheap.
///
/// A step begins when its future is first polled, and dropping the future cancels it. Once the
/// workflow has been asked to cancel, steps and waits fail with [`ErrorKind::Cancelled`].
#[derive(Clone)]
pub struct Context {
    pub(super) state: Rc<RefCell<State>>,
    pub(super) guard: StepGuard,
}

/// Tells the state when the future that holds it has ended or been dropped.
struct OnDrop<'a> {
    state: &'a RefCell<State>,
    /// Of a step or a wait.
    id: u64,
    tell: fn(&mut State, u64),
}

impl Drop for OnDrop<'_> {
    fn drop(&mut self) {
        // It is borrowed only if our own code is panicking.
        if let Ok(mut state) = self.state.try_borrow_mut() {
            (self.tell)(&mut state, self.id);
        }
    }
}

impl Context {
    pub(super) fn new(state: Rc<RefCell<State>>) -> Self {
        Self { state, guard: StepGuard::Plain }
    }

    /// The workflow's id.
    pub fn id(&self) -> String {
        self.state.borrow().id.clone()
    }

    /// The run's number: 1, and one more after each [`continue_as_new`](Self::continue_as_new).
    pub fn run(&self) -> u64 {
        self.state.borrow().opening.map_or(1, |it| it.run)
    }

    /// The time of the latest event. It stands still between two waits, and never goes back.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.state.borrow().now)
    }

    /// Random bits, which are the same in every replay. They are not fit for secrets.
    pub fn random(&self) -> u64 {
        self.state.borrow_mut().draw()
    }

    /// A random UUID, which is the same in every replay.
    pub fn uuid(&self) -> String {
        let high = self.random();
        let low = self.random();
        let version = (high & 0xFFF) | 0x4000;
        let variant = (low >> 50) | 0x8000;
        let first = high >> 32;
        let second = (high >> 16) & 0xFFFF;
        let last = low & ((1 << 48) - 1);
        format!("{first:08x}-{second:04x}-{version:04x}-{variant:04x}-{last:012x}")
    }

    /// Whether the code is being run again on its history. Use it only to keep from logging twice.
    pub fn is_replaying(&self) -> bool {
        self.state.borrow().is_replaying()
    }

    /// Whether the workflow has been asked to cancel.
    pub fn is_cancelled(&self) -> bool {
        self.state.borrow().is_cancelled
    }

    /// A context for cleaning up: a cancellation does not reach its steps, and they may take the
    /// history to twice its limit.
    pub fn shielded(&self) -> Self {
        Self { guard: StepGuard::Shielded, ..self.clone() }
    }

    /// Marks a change of the code. It is false in runs that passed this point before the change
    /// was deployed, and true in all others. Remove it when no run of the first sort is left.
    ///
    /// Declare it with [`WorkflowSpec::patch`](super::WorkflowSpec::patch), and it is also false
    /// for as long as some node lacks it.
    pub fn patched(&self, change: &'static str) -> bool {
        self.state.borrow_mut().is_patched(change)
    }

    /// Whether the history has reached a fifth of its limit.
    pub fn should_continue_as_new(&self) -> bool {
        self.state.borrow().is_history_long()
    }

    /// Runs an activity, with its retries, and gives its result or its last error.
    ///
    /// When it is cancelled, no further attempt begins. One that is running is waited for.
    pub fn activity<I: Serialize, O: DeserializeOwned>(
        &self,
        activity: Activity<I, O>,
        input: &I,
    ) -> impl Future<Output = Result<O, WorkflowError>> + use<I, O> {
        self.clone().decoded(activity.command(self, input))
    }

    /// Waits for `duration`, by the wall clock of whichever node leads the shard.
    pub fn sleep(
        &self,
        duration: Duration,
    ) -> impl Future<Output = Result<(), WorkflowError>> + use<> {
        let timer =
            Event { millis: to_millis(duration), ..Event::new(EventKind::TimerStarted, 0, "") };
        let this = self.clone();
        async move { this.step(Ok(Command::plain(timer))).await.1.map(drop) }
    }

    /// Gives the output of `future`, or drops it after `limit` and gives `None`.
    ///
    /// # Errors
    /// If the timer is cancelled or refused.
    pub async fn timeout<T>(
        &self,
        limit: Duration,
        future: impl Future<Output = Result<T, WorkflowError>>,
    ) -> Result<Option<T>, WorkflowError> {
        match select(future, self.sleep(limit)).await {
            Either::First(output) => output.map(Some),
            Either::Second(slept) => slept.map(|()| None),
        }
    }

    /// Waits for the oldest signal of this name that has not been taken. Dropping the future loses
    /// none. One that cannot be decoded is skipped, with a warning.
    pub fn signal<T: DeserializeOwned>(
        &self,
        signal: Signal<T>,
    ) -> impl Future<Output = Result<T, WorkflowError>> + use<T> {
        let this = self.clone();
        async move {
            loop {
                let take = || this.state.borrow_mut().take_signal(signal.name);
                match this.wait(Some(signal.name), take).await?.decode() {
                    Ok(value) => return Ok(value),
                    Err(_) => this.state.borrow_mut().warn(Warning::BadSignal),
                }
            }
        }
    }

    /// From now on gives every signal of this name to `handler`, those that have waited first.
    pub fn on_signal<T: DeserializeOwned>(&self, signal: Signal<T>, handler: impl Fn(T) + 'static) {
        let handler = Rc::new(move |payload: &Payload| payload.decode().map(&handler));
        let replaced = self.state.borrow_mut().handlers.insert(signal.name, handler);
        drop(replaced);
        State::call_handlers(&self.state);
    }

    /// From now on answers this query with `handler`, also after the workflow has ended. The
    /// handler must change nothing.
    pub fn on_query<A: DeserializeOwned, R: Serialize>(
        &self,
        query: Query<A, R>,
        handler: impl Fn(A) -> R + 'static,
    ) {
        let handler = Rc::new(move |argument: &Payload| {
            let read = argument.decode().map_err(|why| format!("cannot read the argument: {why}"));
            let answer = handler(read?);
            Payload::unchecked("the answer", &answer).map_err(|error| error.to_string())
        });
        let replaced = self.state.borrow_mut().queries.insert(query.name, handler);
        drop(replaced);
    }

    /// Waits until `condition` holds. It is looked at after every event. For a limit, put it into
    /// [`timeout`](Self::timeout).
    ///
    /// # Errors
    /// If the workflow is cancelled, or its history is full.
    pub async fn wait_until(
        &self,
        mut condition: impl FnMut() -> bool,
    ) -> Result<(), WorkflowError> {
        self.wait(None, || condition().then_some(())).await
    }

    /// Runs a child workflow, and gives its result. It is asked to cancel when this step is
    /// cancelled or the parent ends.
    pub fn child<I: Serialize, O: DeserializeOwned>(
        &self,
        workflow: Workflow<I, O>,
        id: &str,
        input: &I,
    ) -> impl Future<Output = Result<O, WorkflowError>> + use<I, O> {
        let command = workflow.command(self, EventKind::ChildStarted, id, input);
        self.clone().decoded(command.map(Command::plain))
    }

    /// Starts a workflow that goes its own way. If the id is taken, nothing happens.
    ///
    /// # Errors
    /// If this workflow is cancelled or at a limit, or the id or the input cannot work.
    pub fn start<I: Serialize, O>(
        &self,
        workflow: Workflow<I, O>,
        id: &str,
        input: &I,
    ) -> Result<(), WorkflowError> {
        let command = workflow.command(self, EventKind::DetachedStarted, id, input)?;
        self.state.borrow_mut().send(command, self.guard)
    }

    /// Sends a signal to a workflow, exactly once and in order. If that is not running, the signal
    /// becomes a dead letter.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn send_signal<I, O, T: Serialize>(
        &self,
        workflow: Workflow<I, O>,
        id: &str,
        signal: Signal<T>,
        value: &T,
    ) -> Result<(), WorkflowError> {
        check_name("a signal", signal.name)?;
        let event = Event::new(EventKind::SignalSent, 0, signal.name);
        let event = Event { target: key_of(workflow.name, id)?, ..event };
        let event = event.with_new_payload(self.new_payload("the signal", value, signal.decode)?);
        self.state.borrow_mut().send(event, self.guard)
    }

    /// Has the durable entity of type `A` and `key` handle `message` exactly once, and gives its
    /// reply.
    ///
    /// When it is cancelled or dropped, the call is withdrawn, unless the entity has handled it. So
    /// after a cancellation it gives either the reply, or an error and has had no effect.
    pub fn call<A, M>(
        &self,
        key: &str,
        message: M,
    ) -> impl Future<Output = Result<M::Result, WorkflowError>> + use<A, M>
    where
        A: Entity + Handler<M>,
        M: Message<Result: DeserializeOwned> + Serialize + 'static,
    {
        let invalid = |cause: String| WorkflowError::of(ErrorKind::Invalid, cause);
        let remotes = self.state.borrow().remotes.clone();
        let envelope = remotes.map(|remotes| remotes.encode::<A>(&message, PAYLOAD_BYTES_MAX));
        let cannot_call = |reason| format!("it cannot call {}: {reason}", type_name::<A>());
        let nameless = || {
            let encode = || value::encode_unchecked_within(&message, PAYLOAD_BYTES_MAX);
            Payload::encoded("the command", self.with_addresses(encode))
                .map(|it| (String::new(), it))
        };
        let mut unreadable = None;
        let written: Result<_, WorkflowError> = match envelope {
            _ if key.len() > KEY_BYTES_MAX => {
                Err(invalid(format!("an entity's key has at most {KEY_BYTES_MAX} bytes")))
            }
            Some(Ok((kind, envelope))) => {
                Ok((format!("{kind}/{}", envelope.name), Payload(envelope.body)))
            }
            // Format 1 sent it, and recorded the entity's refusal.
            Some(Err(reason @ Reason::Encoding(_))) => {
                unreadable = Some(cannot_call(reason));
                nameless()
            }
            Some(Err(reason)) => {
                // It depends on the node, so the code must not see it.
                let cause = cannot_call(reason);
                self.state.borrow_mut().block(BlockCause::MissingCode, &cause);
                Err(invalid(cause))
            }
            None => nameless(),
        };
        let command = written.and_then(|(name, payload)| {
            let event =
                Event { target: key.into(), ..Event::new(EventKind::EntityCalled, 0, &name) };
            Ok(Command {
                event: event.with_new_payload(self.within_limit(
                    "the command",
                    payload,
                    &message,
                )?),
                detail: CommandDetail::Entity { message: TypeId::of::<M>() },
            })
        });
        let this = self.clone();
        async move {
            // Only now, since a step that was made in replay may begin live.
            unreadable.into_iter().for_each(|cause| this.block_unless_replaying(cause));
            this.decoded(command).await
        }
    }

    /// Ends this run, and begins the next under the same id with `input` and an empty history.
    /// Signals that have not been taken go to the next run. The code is dropped at this point, so
    /// pending steps are cancelled and an open saga is undone.
    ///
    /// # Errors
    /// It returns only if the workflow is cancelled, `workflow` is not its own type, or the input
    /// cannot work.
    pub async fn continue_as_new<I: Serialize, O>(
        &self,
        workflow: Workflow<I, O>,
        input: &I,
    ) -> Result<O, WorkflowError> {
        let input = match self.new_payload("the input", input, workflow.decode) {
            _ if self.guard == StepGuard::Plain && self.is_cancelled() => {
                Err(WorkflowError::cancelled())
            }
            _ if self.state.borrow().kind != workflow.name => {
                let cause =
                    format!("a workflow cannot continue as another type, {:?}", workflow.name);
                Err(WorkflowError::of(ErrorKind::Invalid, cause))
            }
            input => input,
        };
        match input {
            Ok(input) => _ = self.state.borrow_mut().continuation.get_or_insert(input),
            Err(error) => return Err(self.refuse(error).await),
        }
        pending().await
    }

    /// Blocks the workflow if the value cannot be read back. An error would send the code down
    /// another path, which it could not replay once the type has been corrected.
    pub(super) fn new_payload<T: Serialize>(
        &self,
        what: &str,
        value: &T,
        decode: Decode<T>,
    ) -> Result<NewPayload, WorkflowError> {
        let checked = Payload::encoded(what, value::encode_for(value, decode, PAYLOAD_BYTES_MAX));
        let payload = checked.or_else(|unreadable| {
            let unchecked = value::encode_unchecked_within(value, PAYLOAD_BYTES_MAX);
            Payload::encoded(what, unchecked).inspect(|_| self.block_unless_replaying(unreadable))
        })?;
        self.within_limit(what, payload, value)
    }

    fn block_unless_replaying(&self, unreadable: impl ToString) {
        let mut state = self.state.borrow_mut();
        if !state.is_replaying() {
            state.block(BlockCause::Unreadable, unreadable);
        }
    }

    /// `payload` is `value` encoded. What the history has was within the limit, whatever it takes now.
    fn within_limit(
        &self,
        what: &str,
        payload: Payload,
        value: &impl Serialize,
    ) -> Result<NewPayload, WorkflowError> {
        let may_be_compact = self.state.borrow().may_replay_compact(&payload);
        let describe = || self.with_addresses(|| value::describe_compact(value)).ok();
        let mut draft = NewPayload { payload, compact: may_be_compact.then(describe).flatten() };
        if draft.payload.len() > PAYLOAD_BYTES_MAX {
            let recorded = self.state.borrow().find_recorded(&draft);
            draft.payload = recorded.unwrap_or(draft.payload).within_limit(what)?;
        }
        Ok(draft)
    }

    /// Runs users' serde code, which may meet addresses.
    fn with_addresses<T>(
        &self,
        code: impl FnOnce() -> Result<T, codec::Error>,
    ) -> Result<T, codec::Error> {
        let remotes = self.state.borrow().remotes.clone();
        match remotes {
            Some(remotes) => remotes.scope(code),
            None => code(),
        }
    }

    /// Gives the step's number too.
    pub(super) async fn step(&self, command: Result<Command, WorkflowError>) -> (u64, StepOutcome) {
        let begun = command.and_then(|it| self.state.borrow_mut().begin(it, self.guard));
        let step = match begun {
            Ok(step) => step,
            Err(error) => return (0, Err(self.refuse(error).await)),
        };
        let _on_drop = OnDrop { state: &self.state, id: step, tell: State::abandon };
        (step, poll_fn(|cx| self.state.borrow_mut().poll_step(step, cx.waker())).await)
    }

    async fn decoded<O: DeserializeOwned>(
        self,
        command: Result<Command, WorkflowError>,
    ) -> Result<O, WorkflowError> {
        let (step, outcome) = self.step(command).await;
        Ok(self.read(step, "the step's result", &outcome?).await)
    }

    /// Blocks the workflow if the payload cannot be decoded, since other code may be able to.
    pub(super) async fn read<T: DeserializeOwned>(&self, step: u64, what: &str, it: &Payload) -> T {
        match self.with_addresses(|| it.decode().map_err(codec::Error::new)) {
            Ok(value) => value,
            Err(error) => {
                let cause = format!("{what} is no {}: {error}", type_name::<T>());
                self.state.borrow_mut().block_at(step, BlockCause::Unreadable, cause);
                pending().await
            }
        }
    }

    /// Waits until `look` finds something, which it is asked to after every event.
    pub(super) async fn wait<T>(
        &self,
        signal: Option<&'static str>,
        mut look: impl FnMut() -> Option<T>,
    ) -> Result<T, WorkflowError> {
        let id = self.state.borrow_mut().new_waiter();
        let on_drop = OnDrop { state: &self.state, id, tell: State::end_wait };
        let found = poll_fn(|cx| {
            if let Some(found) = look() {
                return Poll::Ready(Ok(found));
            }
            let mut state = self.state.borrow_mut();
            state.check(self.guard)?;
            state.wait(id, signal, self.guard, cx.waker());
            Poll::Pending
        });
        let found = found.await;
        drop(on_drop);
        match found {
            Ok(found) => Ok(found),
            Err(error) => Err(self.refuse(error).await),
        }
    }

    /// Never resolves for code that loops on such errors.
    pub(super) async fn refuse(&self, error: WorkflowError) -> WorkflowError {
        let may_refuse = self.state.borrow_mut().may_refuse(&error);
        if may_refuse { error } else { pending().await }
    }
}

impl<I: Serialize, O> Activity<I, O> {
    pub(super) fn command(self, ctx: &Context, input: &I) -> Result<Command, WorkflowError> {
        check_name("an activity", self.name)?;
        let event = Event::new(EventKind::ActivityScheduled, 0, self.name);
        Ok(Command {
            event: event.with_new_payload(ctx.new_payload(
                "the activity's input",
                input,
                self.decode,
            )?),
            detail: CommandDetail::Activity { queue: self.queue, policy: self.policy },
        })
    }
}

impl<I: Serialize, O> Workflow<I, O> {
    fn command(
        self,
        ctx: &Context,
        kind: EventKind,
        id: &str,
        input: &I,
    ) -> Result<Event, WorkflowError> {
        key_of(self.name, id)?;
        let event = Event { target: id.into(), ..Event::new(kind, 0, self.name) };
        Ok(event.with_new_payload(ctx.new_payload("the workflow's input", input, self.decode)?))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("id", &self.id()).finish_non_exhaustive()
    }
}
