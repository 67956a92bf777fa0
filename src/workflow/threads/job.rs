//! What a shard asks of one workflow's code, and what comes back.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::{Instant, timeout_at},
};

use super::{SLOW_JOB, thread::CodeThread};
use crate::{
    actor::Exit,
    remote::Remotes,
    shard::Releases,
    workflow::{
        BlockCause, Blockage, Event, EventKind,
        machine::{Code, Command, Machine, MachineView, Sandbox},
        payload::Payload,
        wire::Refusal,
    },
};

/// What a job counts for beside its payloads, which bounds the number of small ones.
const JOB_BYTES: usize = 4096;

/// One workflow, and no later one under the same key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::workflow) struct CodeOwner {
    pub(in crate::workflow) kind: &'static str,
    pub(in crate::workflow) birth: [u64; 2],
}

/// All that it takes to make a machine.
pub(in crate::workflow) struct Replay {
    pub(in crate::workflow) code: Code,
    pub(in crate::workflow) remotes: Remotes,
    pub(in crate::workflow) releases: Releases,
    /// The history, as it is stored.
    pub(in crate::workflow) pages: Vec<Bytes>,
    pub(in crate::workflow) events: u64,
}

pub(in crate::workflow) enum Work {
    /// Nothing but the replay.
    Load,
    Deliver(Event),
    Query(String, Payload),
}

pub(in crate::workflow) enum Effect {
    /// The code has been given nothing. An event was a signal that it does not listen for.
    None,
    /// The code has no use for the event, and never will.
    Skipped(Event),
    /// `unread` are the signals that go to the next run, if this one has continued.
    Turn {
        event: Event,
        commands: Vec<Command>,
        unread: Vec<Event>,
    },
    Answer(Result<Payload, Refusal>),
}

#[expect(clippy::large_enum_variant, reason = "nearly every outcome is the large one")]
pub(in crate::workflow) enum JobOutcome {
    Done(MachineHandle, Effect),
    Blocked(Blockage),
    /// It has not run, and its machine is out of reach.
    Lost,
}

/// A machine on its thread. Dropping this drops it.
pub(in crate::workflow) struct MachineHandle {
    pub(super) thread: Arc<CodeThread>,
    pub(super) owner: CodeOwner,
    number: u64,
    /// As its last job left it.
    pub(in crate::workflow) view: MachineView,
    /// Some job of it was slow, as its replay would be.
    pub(in crate::workflow) is_slow: bool,
    /// How long its last job took.
    pub(in crate::workflow) last_job: Duration,
}

/// A job that has been given to a thread. Dropping this takes it back, unless it has begun.
pub(in crate::workflow) struct PendingJob {
    machine: MachineHandle,
    /// How long it is worth waiting for.
    patience: Duration,
    receiver: oneshot::Receiver<Report>,
    /// Once it is ready. `None` within that if it is lost.
    report: Option<Option<Report>>,
}

type JobResult = Result<(MachineView, Effect), Blockage>;

/// With the time that the job took.
type Report = (JobResult, Duration);

pub(super) struct Job {
    machine: u64,
    replay: Option<Replay>,
    work: Work,
    sender: oneshot::Sender<Report>,
}

pub(super) struct UnsentReport(JobResult, oneshot::Sender<Report>);

impl MachineHandle {
    pub(super) fn new(thread: Arc<CodeThread>, owner: CodeOwner) -> Self {
        let number = thread.new_machine_number();
        Self {
            thread,
            owner,
            number,
            view: MachineView::default(),
            is_slow: false,
            last_job: Duration::ZERO,
        }
    }

    pub(super) fn submit(
        self,
        replay: Option<Replay>,
        work: Work,
        patience: Duration,
    ) -> PendingJob {
        let (sender, receiver) = oneshot::channel();
        let job = Box::new(Job { machine: self.number, replay, work, sender });
        let patience = patience.saturating_sub(self.thread.push(self.owner, job));
        PendingJob { machine: self, patience, receiver, report: None }
    }
}

impl Drop for MachineHandle {
    fn drop(&mut self) {
        self.thread.drop_machine(self.owner, self.number);
    }
}

impl PendingJob {
    pub(super) fn owner(&self) -> CodeOwner {
        self.machine.owner
    }

    pub(super) fn thread(&self) -> &Arc<CodeThread> {
        &self.machine.thread
    }

    /// Call it after a whole batch has been submitted, so that the thread is woken once.
    pub(in crate::workflow) fn wake(&self) {
        self.thread().wake();
    }

    /// Waits until it is ready, or its patience has run out, which counts from `since`.
    pub(in crate::workflow) async fn wait(&mut self, since: Instant) {
        if !self.is_ready() && !self.patience.is_zero() {
            let received = timeout_at(since + self.patience, &mut self.receiver).await;
            self.report = received.ok().map(Result::ok);
        }
    }

    pub(in crate::workflow) fn is_ready(&mut self) -> bool {
        if self.report.is_none() {
            self.report = match self.receiver.try_recv() {
                Err(TryRecvError::Empty) => None,
                received => Some(received.ok()),
            };
        }
        self.report.is_some()
    }

    /// `None` while it waits for its thread.
    pub(in crate::workflow) fn running_for(&self) -> Option<Duration> {
        self.thread().running_for(self.owner())
    }

    pub(super) fn finish(self) -> (JobOutcome, Duration) {
        let Self { mut machine, report, .. } = self;
        match report.expect("it is ready") {
            None => (JobOutcome::Lost, Duration::ZERO),
            Some((Err(blockage), took)) => (JobOutcome::Blocked(blockage), took),
            Some((Ok((view, effect)), took)) => {
                machine.view = view;
                machine.last_job = took;
                machine.is_slow |= took >= SLOW_JOB;
                (JobOutcome::Done(machine, effect), took)
            }
        }
    }
}

impl Job {
    pub(super) fn weight(&self) -> usize {
        let work = match &self.work {
            Work::Load => 0,
            Work::Deliver(event) => event.weight(),
            Work::Query(_, argument) => argument.len(),
        };
        JOB_BYTES + work + self.replay.as_ref().map_or(0, Replay::bytes)
    }

    /// `None` if nobody waits for it any more, or its machine has gone.
    pub(super) fn run(
        self,
        machines: &mut BTreeMap<u64, Machine>,
        sandbox: &Rc<Sandbox>,
    ) -> Option<UnsentReport> {
        let Self { machine: number, replay, work, sender } = self;
        if sender.is_closed() || (replay.is_none() && !machines.contains_key(&number)) {
            return None;
        }
        let run = || {
            let mut machine = match replay {
                Some(replay) => replay.run(sandbox)?,
                None => machines.remove(&number).expect("it is there"),
            };
            let effect = work.run(&mut machine)?;
            let view = machine.view();
            if !matches!(effect, Effect::Answer(Err(Refusal::Query(_)))) {
                machines.insert(number, machine);
            }
            Ok((view, effect))
        };
        // A machine catches its code's panics. One of ours must not end the thread either.
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let detail = format!("its machine {}", Exit::from_panic(&*panic));
            Err(Blockage::new(BlockCause::Panic, 0, detail))
        });
        Some(UnsentReport(result, sender))
    }
}

impl UnsentReport {
    pub(super) fn send(self, took: Duration) {
        let Self(result, sender) = self;
        let _ = sender.send((result, took));
    }
}

impl Replay {
    pub(in crate::workflow) fn bytes(&self) -> usize {
        self.pages.iter().map(Bytes::len).sum()
    }

    fn run(self, sandbox: &Rc<Sandbox>) -> Result<Machine, Blockage> {
        let mut events = Vec::new();
        for page in &self.pages {
            Event::read_page(page, &mut events).map_err(Blockage::unreadable_history)?;
        }
        if events.len() as u64 != self.events {
            let why = format!("it has {} of its {} events", events.len(), self.events);
            return Err(Blockage::unreadable_history(why));
        }
        let mut machine = Machine::new(self.code, sandbox.clone(), Some(self.remotes));
        machine.set_releases(self.releases);
        machine.replay(events)?;
        Ok(machine)
    }
}

impl Work {
    fn run(self, machine: &mut Machine) -> Result<Effect, Blockage> {
        Ok(match self {
            Self::Load => Effect::None,
            Self::Deliver(event)
                if event.kind == EventKind::SignalReceived && !machine.listens_to(&event.name) =>
            {
                Effect::None
            }
            Self::Deliver(event) if !machine.expects(&event) => Effect::Skipped(event),
            Self::Deliver(event) => {
                let commands = machine.deliver(&event)?;
                let continues =
                    commands.last().is_some_and(|it| it.event.kind == EventKind::ContinuedAsNew);
                let unread = if continues { machine.take_unread().into() } else { Vec::new() };
                Effect::Turn { event, commands, unread }
            }
            Self::Query(name, argument) => Effect::Answer(match machine.query(&name, &argument) {
                Some(Ok(answer)) => answer.map_err(Refusal::Invalid),
                Some(Err(cause)) => Err(Refusal::Query(cause)),
                None => {
                    let known = machine.queries().join(", ");
                    let cause = format!("the workflow has no query {name:?}; it has: {known}");
                    Err(Refusal::Unknown(cause))
                }
            }),
        })
    }
}
