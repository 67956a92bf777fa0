//! The life cycle of an actor, a pool or a supervisor, as others watch and control it.
//!
//! Requests to stop do not travel through the mailbox, so they get past a full one.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    task::Wake,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Exit, SpawnError,
    any_actor::AnyActor,
    profile::Movable,
    schedulers::Location,
    signals::{self, Signals},
    wait::within,
};

/// Is called on an actor just before it stops for a successor on another node.
pub(super) type HandOverHook = Box<dyn FnOnce(AnyActor<'_>) + Send>;

/// A request to stop the running instance, and what is to follow. Of two, the later in this list
/// holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StopRequest {
    /// Start a new instance at once.
    Restart,
    /// Keep the mailbox, and wait for the supervisor.
    Halt,
    /// End, however long the job in hand takes.
    Retire,
    /// End.
    Stop,
    /// End, and let the successor have the state.
    HandOver,
    /// End now, without hooks.
    Kill,
}

impl StopRequest {
    pub(super) fn is_final(self) -> bool {
        self > Self::Halt
    }
}

/// Exits are boxed, since every idle actor has a phase and few have an exit.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Starting,
    Up,
    /// No instance runs until the supervisor says so.
    Down(Box<Exit>),
    Ended(Box<Exit>),
}

pub(super) struct Control {
    /// Unique on the node. Later ones are larger.
    pub(super) id: u64,
    pub(super) signals: Signals,
    /// `None` for pools and supervisors, which are tasks on the supervisors' thread.
    pub(super) location: Option<Location>,
    pub(super) handled: AtomicU64,
    /// Whether the running instance has called `report_state` or `report_buffer`. It is kept here,
    /// where it takes no extra word.
    pub(super) has_reported_size: AtomicBool,
    /// Only the methods below may change its phase and its request, since they wake the watchers.
    pub(super) lifecycle: Mutex<Lifecycle>,
    changed: Notify,
}

#[derive(Default)]
pub(super) struct Lifecycle {
    pub(super) phase: Phase,
    /// Stays until the instance has gone, so that a stronger one can replace it.
    pub(super) request: Option<StopRequest>,
    /// For [`StopRequest::HandOver`]. Boxed again, to take one word in the many that have none.
    pub(super) hand_over_hook: Option<Box<HandOverHook>>,
    pub(super) has_been_up: bool,
    /// The scheduler on which the next instance is to start.
    pub(super) destination: Option<u16>,
    /// Somebody wants to know the types of the messages in its batch.
    pub(super) is_surveyed: bool,
}

impl Control {
    pub(super) fn new(id: u64, location: Option<Location>) -> Arc<Self> {
        Arc::new(Self {
            id,
            signals: Signals::new(),
            location,
            handled: AtomicU64::new(0),
            has_reported_size: AtomicBool::new(false),
            lifecycle: Mutex::default(),
            changed: Notify::new(),
        })
    }

    #[inline]
    pub(super) fn signal(&self, signal: u8) {
        if self.signals.raise(signal)
            && let Some(location) = &self.location
        {
            location.enqueue();
        }
    }

    /// Whether the caller runs on this actor's scheduler.
    pub(super) fn is_nearby(&self) -> bool {
        self.location.as_ref().is_some_and(|location| location.scheduler().is_current())
    }

    pub(super) fn request(&self, request: StopRequest) {
        self.change(|lifecycle| match lifecycle.phase {
            Phase::Ended(_) => {}
            Phase::Down(_) if !request.is_final() => {}
            _ => lifecycle.request = lifecycle.request.max(Some(request)),
        });
        self.signal(signals::CONTROL);
    }

    pub(super) fn hand_over(&self, hand_over_hook: HandOverHook) {
        let mut unused = Some(Box::new(hand_over_hook));
        self.change(|lifecycle| {
            if lifecycle.request < Some(StopRequest::HandOver)
                && !matches!(lifecycle.phase, Phase::Ended(_))
            {
                lifecycle.request = Some(StopRequest::HandOver);
                lifecycle.hand_over_hook = unused.take();
            }
        });
        self.signal(signals::CONTROL);
    }

    pub(super) fn is_moving(&self) -> bool {
        self.lifecycle.lock().destination.is_some()
    }

    pub(super) fn survey(&self) {
        self.lifecycle.lock().is_surveyed = true;
        self.signal(signals::CONTROL);
    }

    /// The supervisor calls it when a new instance is due.
    pub(super) fn start(&self) {
        self.change(|lifecycle| match lifecycle.phase {
            Phase::Down(_) if lifecycle.request.is_none() => lifecycle.phase = Phase::Starting,
            // Its scheduler was blocked for so long that the supervisor went on without it.
            _ if lifecycle.request == Some(StopRequest::Halt) => {
                lifecycle.request = Some(StopRequest::Restart)
            }
            _ => {}
        });
        self.signal(signals::CONTROL);
    }

    pub(super) fn read(&self) -> (Phase, Option<StopRequest>) {
        let lifecycle = self.lifecycle.lock();
        (lifecycle.phase.clone(), lifecycle.request)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.lifecycle.lock().phase, Phase::Ended(_))
    }

    pub(super) fn set_up(&self) {
        self.change(|lifecycle| {
            lifecycle.phase = Phase::Up;
            lifecycle.has_been_up = true;
        });
    }

    /// Records that the instance has gone, and returns the request that applies. Without one, an
    /// actor that is `supervised` is down, and any other is starting again.
    pub(super) fn conclude(&self, exit: &Exit, supervised: bool) -> Option<StopRequest> {
        self.change(|lifecycle| {
            match lifecycle.request {
                Some(request) if request.is_final() => return Some(request),
                Some(StopRequest::Halt) | None if supervised => {
                    lifecycle.phase = Phase::Down(exit.clone().into())
                }
                _ => lifecycle.phase = Phase::Starting,
            }
            lifecycle.request.take()
        })
    }

    /// Only the first end counts.
    pub(super) fn end(&self, exit: Exit) {
        let unused = self.change(|lifecycle| {
            if !matches!(lifecycle.phase, Phase::Ended(_)) {
                lifecycle.phase = Phase::Ended(exit.into());
            }
            lifecycle.hand_over_hook.take()
        });
        drop(unused);
    }

    pub(super) async fn next_request(&self) -> StopRequest {
        self.until(|lifecycle| lifecycle.request).await
    }

    /// Waits for the first start. An actor that fails it has ended, or is about to.
    pub(super) async fn started(&self, timeout: Duration) -> Result<(), SpawnError> {
        let outcome = self.until(|lifecycle| match &lifecycle.phase {
            _ if lifecycle.has_been_up => Some(Ok(())),
            Phase::Ended(exit) if let Exit::Panicked(text) = &**exit => {
                Some(Err(SpawnError::Panicked(text.clone())))
            }
            Phase::Ended(_) if lifecycle.request.is_some() => Some(Err(SpawnError::Stopped)),
            Phase::Ended(_) => Some(Err(SpawnError::Timeout)),
            _ => None,
        });
        within(timeout, self.is_nearby(), outcome).await.unwrap_or_else(|| {
            self.request(StopRequest::Kill);
            Err(SpawnError::Timeout)
        })
    }

    pub(super) async fn ended(&self) -> Exit {
        self.until(|lifecycle| match &lifecycle.phase {
            Phase::Ended(exit) => Some(Exit::clone(exit)),
            _ => None,
        })
        .await
    }

    pub(super) async fn until<T>(&self, test: impl Fn(&Lifecycle) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(outcome) = test(&self.lifecycle.lock()) {
                return outcome;
            }
            changed.await;
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Lifecycle) -> T) -> T {
        let outcome = change(&mut self.lifecycle.lock());
        self.changed.notify_waiters();
        outcome
    }
}

impl Movable for Control {
    fn move_to(&self, scheduler: usize) {
        let mut lifecycle = self.lifecycle.lock();
        let is_there = self.location.as_ref().is_some_and(|location| location.index() == scheduler);
        // A move that may have begun is redirected, never called off: its state is already saved.
        if !is_there || lifecycle.destination.is_some() {
            lifecycle.destination = u16::try_from(scheduler).ok();
            drop(lifecycle);
            self.signal(signals::CONTROL);
        }
    }
}

impl Wake for Control {
    fn wake(self: Arc<Self>) {
        self.signal(signals::WOKEN);
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.signal(signals::WOKEN);
    }
}
