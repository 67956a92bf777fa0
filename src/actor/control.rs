//! The life of an actor, a pool or a supervisor, as others see and steer it.
//!
//! Orders do not travel through the mailbox, so they get past a full one.

use std::{
    any::Any,
    sync::{Arc, atomic::AtomicU64},
    task::Wake,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Exit, SpawnError,
    seating::Seat,
    signals::{self, Signals},
    wait::within,
};

/// A reason to stop the running instance. Of two orders, the later in this list holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Order {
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

impl Order {
    pub(super) fn is_final(self) -> bool {
        self > Self::Halt
    }
}

/// Exits are boxed, since every idle actor has a phase and few have an exit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Phase {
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
    /// `None` for pools and supervisors, which are tasks that await their orders.
    pub(super) scheduler: Option<Seat>,
    pub(super) handled: AtomicU64,
    life: Mutex<Life>,
    changed: Notify,
}

struct Life {
    phase: Phase,
    /// Stays until the instance has gone, so that a stronger one can replace it.
    order: Option<Order>,
    /// What [`Order::HandOver`] calls on the state.
    parting: Option<Box<Box<dyn Any + Send>>>,
    has_been_up: bool,
    /// The scheduler on which the next instance is to start.
    destination: Option<u16>,
    /// Somebody wants to know the types of the messages in its batch.
    is_surveyed: bool,
}

impl Control {
    pub(super) fn new(id: u64, scheduler: Option<Seat>) -> Arc<Self> {
        let life = Life {
            phase: Phase::Starting,
            order: None,
            parting: None,
            has_been_up: false,
            destination: None,
            is_surveyed: false,
        };
        Arc::new(Self {
            id,
            signals: Signals::new(),
            scheduler,
            handled: AtomicU64::new(0),
            life: Mutex::new(life),
            changed: Notify::new(),
        })
    }

    #[inline]
    pub(super) fn signal(&self, signal: u8) {
        if self.signals.raise(signal)
            && let Some(seat) = &self.scheduler
        {
            seat.enqueue();
        }
    }

    /// Whether the caller runs on this actor's scheduler.
    pub(super) fn is_nearby(&self) -> bool {
        self.scheduler.as_ref().is_some_and(|seat| seat.scheduler().is_current())
    }

    pub(super) fn order(&self, order: Order) {
        self.change(|life| match life.phase {
            Phase::Ended(_) => {}
            Phase::Down(_) if !order.is_final() => {}
            _ => life.order = life.order.max(Some(order)),
        });
        self.signal(signals::ORDER);
    }

    pub(super) fn hand_over(&self, parting: Box<dyn Any + Send>) {
        let mut unused = Some(Box::new(parting));
        self.change(|life| {
            if life.order < Some(Order::HandOver) && !matches!(life.phase, Phase::Ended(_)) {
                life.order = Some(Order::HandOver);
                life.parting = unused.take();
            }
        });
        self.signal(signals::ORDER);
    }

    pub(super) fn move_to(&self, scheduler: usize) {
        let mut life = self.life.lock();
        let is_there = self.scheduler.as_ref().is_some_and(|seat| seat.index() == scheduler);
        // A move that may have begun is redirected, never called off: its state is packed.
        if !is_there || life.destination.is_some() {
            life.destination = u16::try_from(scheduler).ok();
            drop(life);
            self.signal(signals::ORDER);
        }
    }

    pub(super) fn is_moving(&self) -> bool {
        self.life.lock().destination.is_some()
    }

    pub(super) fn take_destination(&self) -> Option<usize> {
        self.life.lock().destination.take().map(usize::from)
    }

    pub(super) fn survey(&self) {
        self.life.lock().is_surveyed = true;
        self.signal(signals::ORDER);
    }

    pub(super) fn take_survey(&self) -> bool {
        std::mem::take(&mut self.life.lock().is_surveyed)
    }

    /// The supervisor's word that a new instance is due.
    pub(super) fn start(&self) {
        self.change(|life| match life.phase {
            Phase::Down(_) if life.order.is_none() => life.phase = Phase::Starting,
            // Its scheduler was blocked for so long that the supervisor went on without it.
            _ if life.order == Some(Order::Halt) => life.order = Some(Order::Restart),
            _ => {}
        });
        self.signal(signals::ORDER);
    }

    pub(super) fn read(&self) -> (Phase, Option<Order>) {
        let life = self.life.lock();
        (life.phase.clone(), life.order)
    }

    pub(super) fn has_been_up(&self) -> bool {
        self.life.lock().has_been_up
    }

    pub(super) fn take_parting(&self) -> Option<Box<dyn Any + Send>> {
        self.life.lock().parting.take().map(|parting| *parting)
    }

    pub(super) fn set_up(&self) {
        self.change(|life| {
            life.phase = Phase::Up;
            life.has_been_up = true;
        });
    }

    /// Records that the instance has gone, and returns the order that applies. Without one, an
    /// actor that is `supervised` is down, and any other is starting again.
    pub(super) fn conclude(&self, exit: &Exit, supervised: bool) -> Option<Order> {
        self.change(|life| {
            match life.order {
                Some(order) if order.is_final() => return Some(order),
                Some(Order::Halt) | None if supervised => {
                    life.phase = Phase::Down(exit.clone().into())
                }
                _ => life.phase = Phase::Starting,
            }
            life.order.take()
        })
    }

    /// Only the first end counts.
    pub(super) fn end(&self, exit: Exit) {
        let unused = self.change(|life| {
            if !matches!(life.phase, Phase::Ended(_)) {
                life.phase = Phase::Ended(exit.into());
            }
            life.parting.take()
        });
        drop(unused);
    }

    pub(super) async fn next_order(&self) -> Order {
        self.until(|_, order| order).await
    }

    /// Waits for the first start. An actor that fails it has ended, or is about to.
    pub(super) async fn started(&self, timeout: Duration) -> Result<(), SpawnError> {
        let outcome = self.until_life(|life| match &life.phase {
            _ if life.has_been_up => Some(Ok(())),
            Phase::Ended(exit) if let Exit::Panicked(text) = &**exit => {
                Some(Err(SpawnError::Panicked(text.clone())))
            }
            Phase::Ended(_) if life.order.is_some() => Some(Err(SpawnError::Stopped)),
            Phase::Ended(_) => Some(Err(SpawnError::Timeout)),
            _ => None,
        });
        within(timeout, self.is_nearby(), outcome).await.unwrap_or_else(|| {
            self.order(Order::Kill);
            Err(SpawnError::Timeout)
        })
    }

    pub(super) async fn ended(&self) -> Exit {
        self.until(
            |phase, _| if let Phase::Ended(exit) = phase { Some(Exit::clone(exit)) } else { None },
        )
        .await
    }

    pub(super) async fn until<T>(&self, test: impl Fn(&Phase, Option<Order>) -> Option<T>) -> T {
        self.until_life(|life| test(&life.phase, life.order)).await
    }

    async fn until_life<T>(&self, test: impl Fn(&Life) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(outcome) = test(&self.life.lock()) {
                return outcome;
            }
            changed.await;
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Life) -> T) -> T {
        let outcome = change(&mut self.life.lock());
        self.changed.notify_waiters();
        outcome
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
