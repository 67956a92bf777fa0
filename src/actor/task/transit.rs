//! Brings an actor to a scheduler: at its start, and when it moves to another.

use std::{
    collections::VecDeque,
    mem,
    rc::Rc,
    sync::{Arc, atomic::Ordering},
};

use actix::{
    Actor, Context,
    dev::channel::{AddressReceiver, channel},
};
use smallbox::smallbox;

use super::{ActorTask, TypedTask, instance::TypedInstance, location_of};
use crate::actor::{
    StopRequest,
    cell::Cell,
    control::Control,
    message::QueuedMessage,
    pump::{ActixQueue, LocalCell, PumpState, Role},
    restarts::RestartHistory,
    signals,
};

/// actix's own bound on a plain `Addr`'s queue.
const ACTIX_CAPACITY: usize = 16;

/// Hands an actor to the scheduler that its `control` names.
pub(in crate::actor) fn launch<A: Actor<Context = Context<A>>>(
    cell: Arc<Cell>,
    control: &Arc<Control>,
    role: Role,
    factory: Box<dyn FnMut() -> A + Send>,
) {
    let index = location_of(control).index();
    let control = Arc::clone(control);
    let actor = InTransit { cell, control, role, batch: VecDeque::new(), failures: None };
    actor.send_to(index, factory, None);
}

/// An actor on its way to a scheduler, without what depends on its type.
pub(super) struct InTransit {
    cell: Arc<Cell>,
    control: Arc<Control>,
    role: Role,
    batch: VecDeque<QueuedMessage>,
    failures: Option<Box<RestartHistory>>,
}

impl InTransit {
    /// Its signals must be raised, so that nobody queues it before it has a slot. A new actor has
    /// no `actix_queue`, since it is cheaper to allocate that on the scheduler.
    pub(super) fn send_to<A: Actor<Context = Context<A>>>(
        self,
        index: usize,
        factory: Box<dyn FnMut() -> A + Send>,
        actix_queue: Option<AddressReceiver<A>>,
    ) {
        let control = Arc::clone(&self.control);
        location_of(&control).scheduler_at(index).adopt(Box::new(move |slot| {
            let Self { cell, control, role, batch, failures } = self;
            location_of(&control).set(index, slot);
            let actix_queue = actix_queue.unwrap_or_else(|| channel(ACTIX_CAPACITY).1);
            let local = Rc::new(LocalCell {
                waker: Arc::clone(&control).into(),
                cell,
                control,
                role,
                work: PumpState { batch, has_actix_mail: true, ..PumpState::default() }.into(),
                actix_queue: smallbox!(ActixQueue::new(Some(actix_queue))),
            });
            let instance = TypedInstance { factory, running: None };
            let task = ActorTask {
                local,
                deadline: None,
                failures,
                request: None,
                ended: false,
                instance,
            };
            Box::new(TypedTask(task))
        }));
    }
}

impl ActorTask {
    /// Where the next instance starts, if not here. Detached futures keep it here until they reply.
    pub(super) fn next_scheduler(&self, request: Option<StopRequest>) -> Option<usize> {
        let control = &self.local.control;
        let wanted = control.lifecycle.lock().destination.take().map(usize::from);
        let next = location_of(control).next_index(wanted);
        next.filter(|_| request.is_none() && self.local.work.borrow().in_flight.replies.len() == 0)
    }

    /// Ends this task, but not the actor.
    pub(super) fn move_to(&mut self, index: usize) {
        let LocalCell { cell, control, role, work, .. } = &*self.local;
        let actor = InTransit {
            cell: Arc::clone(cell),
            control: Arc::clone(control),
            role: role.clone(),
            batch: mem::take(&mut work.borrow_mut().batch),
            failures: self.failures.take(),
        };
        self.ended = true;
        location_of(control).scheduler().actors.fetch_sub(1, Ordering::Relaxed);
        // Whoever raised one before this queues a needless turn, here or there.
        control.signals.raise(signals::CONTROL | signals::MAIL);
        self.instance.move_to(index, actor, &self.local);
    }
}
