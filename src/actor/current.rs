//! The actor whose turn it is, for code that runs inside it and is given no context.

use std::{
    any::Any,
    cell::RefCell,
    rc::Rc,
    sync::Arc,
    task::{self, Waker},
};

use actix::{Actor, Addr};

use super::{
    Fence,
    cell::Cell,
    pump::{LocalCell, Role},
    sizes::ReportedSize,
    system::System,
};

/// A [`LocalCell`] without the type of its actor.
pub(super) trait AnyLocalCell: Any {
    fn system(&self) -> &Arc<System>;

    fn role(&self) -> &Role;

    fn waker(&self) -> &Waker;

    fn report_size(&self, buffer: Option<&'static str>, bytes: usize);
}

impl<A: Actor> AnyLocalCell for LocalCell<A> {
    fn system(&self) -> &Arc<System> {
        &self.cell.system
    }

    fn role(&self) -> &Role {
        &self.role
    }

    fn waker(&self) -> &Waker {
        &self.waker
    }

    fn report_size(&self, buffer: Option<&'static str>, bytes: usize) {
        self.has_reported.set(true);
        let size =
            ReportedSize { id: self.control.id, actor: self.cell.owned_label(), buffer, bytes };
        self.cell.system.sizes.report(size);
    }
}

thread_local! {
    /// The actor whose turn it is.
    static CURRENT: RefCell<Option<Rc<dyn AnyLocalCell>>> = const { RefCell::new(None) };
}

/// Marks an actor's turn while it lives.
pub(super) struct Current;

impl Current {
    #[inline]
    pub(super) fn enter(local: Rc<dyn AnyLocalCell>) -> Self {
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

pub(super) fn cell<A: Actor>() -> Option<Arc<Cell<A>>> {
    CURRENT.with_borrow(|local| {
        let local: &dyn Any = local.as_deref()?;
        local.downcast_ref::<LocalCell<A>>().map(|local| Arc::clone(&local.cell))
    })
}

/// For a factory: actix's own address of the actor that it is making.
pub(super) fn addr<A: Actor>() -> Option<Addr<A>> {
    CURRENT.with_borrow(|local| {
        let local: &dyn Any = local.as_deref()?;
        local
            .downcast_ref::<LocalCell<A>>()
            .map(|local| Addr::new(local.work.borrow().actix_queue.sender()))
    })
}

/// Polls on behalf of the actor whose turn it is, if there is one.
#[inline]
pub(super) fn poll_in_turn<T>(poll: impl FnOnce(&mut task::Context<'_>) -> T) -> Option<T> {
    CURRENT.with_borrow(|local| Some(poll(&mut task::Context::from_waker(local.as_ref()?.waker()))))
}

/// The fence of the activation whose turn it is.
pub(crate) fn current_fence() -> Option<Arc<dyn Fence>> {
    CURRENT.with_borrow(|local| match local.as_ref()?.role() {
        Role::Activation(fence) => Some(Arc::clone(fence)),
        _ => None,
    })
}

pub(super) fn system() -> Option<Arc<System>> {
    CURRENT.with_borrow(|local| local.as_ref().map(|local| Arc::clone(local.system())))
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
    if let Some(local) = CURRENT.with_borrow(Option::clone) {
        local.report_size(buffer, bytes);
    }
}
