//! The actor whose turn it is, for code that runs inside it and is given no context.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    task,
};

use actix::{Actor, Addr};

use super::{
    Fence,
    cell::Cell,
    pump::{ActixQueue, LocalCell, Role},
    sizes::ReportedSize,
};

thread_local! {
    /// The actor whose turn it is.
    static CURRENT: RefCell<Option<Rc<LocalCell>>> = const { RefCell::new(None) };
}

/// Marks an actor's turn while it lives.
pub(super) struct Current;

impl Current {
    #[inline]
    pub(super) fn enter(local: Rc<LocalCell>) -> Self {
        CURRENT.with_borrow_mut(|current| *current = Some(local));
        Self
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        drop(CURRENT.take());
    }
}

pub(super) fn get() -> Option<Rc<LocalCell>> {
    CURRENT.with_borrow(Option::clone)
}

/// `None` also if the actor is not an `A`.
pub(super) fn cell<A: Actor>() -> Option<Arc<Cell>> {
    let local = get()?;
    local.actix_queue.is::<ActixQueue<A>>().then(|| Arc::clone(&local.cell))
}

/// For a factory: actix's own address of the actor that it is making.
pub(super) fn addr<A: Actor>() -> Option<Addr<A>> {
    Some(get()?.with_actix_queue(|queue| Addr::new(queue.sender())))
}

/// Polls on behalf of the actor whose turn it is, if there is one.
#[inline]
pub(super) fn poll_in_turn<T>(poll: impl FnOnce(&mut task::Context<'_>) -> T) -> Option<T> {
    CURRENT.with_borrow(|local| Some(poll(&mut task::Context::from_waker(&local.as_ref()?.waker))))
}

/// The fence of the activation whose turn it is.
pub(crate) fn current_fence() -> Option<Arc<dyn Fence>> {
    CURRENT.with_borrow(|local| match &local.as_ref()?.role {
        Role::Activation(fence) => Some(Arc::clone(fence)),
        _ => None,
    })
}

/// Says how many bytes the state of the running actor holds, so that the architect can name the
/// largest. Call it from a hook or a handler, whenever the size has changed by much; it takes a
/// lock. Outside an actor it does nothing.
pub fn report_state(bytes: usize) {
    report_size(None, bytes);
}

/// Like [`report_state`], for one buffer of the running actor, so that the architect can say if it
/// keeps growing.
pub fn report_buffer(name: &'static str, bytes: usize) {
    report_size(Some(name), bytes);
}

fn report_size(buffer: Option<&'static str>, bytes: usize) {
    let Some(local) = get() else { return };
    local.control.has_reported_size.store(true, Relaxed);
    let actor = local.cell.label.clone();
    local.cell.system.sizes.report(ReportedSize { id: local.control.id, actor, buffer, bytes });
}
