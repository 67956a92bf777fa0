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
    Actors, Fence,
    cell::Cell,
    pump::{Desk, Role},
    sizes::Size,
};

pub(super) trait AnyDesk: Any {
    fn actors(&self) -> &Actors;

    fn role(&self) -> &Role;

    fn waker(&self) -> &Waker;

    fn report_size(&self, buffer: Option<&'static str>, bytes: usize);
}

impl<A: Actor> AnyDesk for Desk<A> {
    fn actors(&self) -> &Actors {
        &self.cell.actors
    }

    fn role(&self) -> &Role {
        &self.role
    }

    fn waker(&self) -> &Waker {
        &self.waker
    }

    fn report_size(&self, buffer: Option<&'static str>, bytes: usize) {
        self.has_reported.set(true);
        let size = Size { id: self.control.id, actor: self.cell.owned_label(), buffer, bytes };
        self.cell.actors.core.sizes.report(size);
    }
}

thread_local! {
    /// The actor whose turn it is.
    static CURRENT: RefCell<Option<Rc<dyn AnyDesk>>> = const { RefCell::new(None) };
}

/// Marks an actor's turn while it lives.
pub(super) struct Current;

impl Current {
    #[inline]
    pub(super) fn enter(desk: Rc<dyn AnyDesk>) -> Self {
        CURRENT.with_borrow_mut(|current| *current = Some(desk));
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
    CURRENT.with_borrow(|desk| {
        let desk: &dyn Any = desk.as_deref()?;
        desk.downcast_ref::<Desk<A>>().map(|desk| Arc::clone(&desk.cell))
    })
}

/// For a factory: the plain address of the actor that it is making.
pub(super) fn addr<A: Actor>() -> Option<Addr<A>> {
    CURRENT.with_borrow(|desk| {
        let desk: &dyn Any = desk.as_deref()?;
        desk.downcast_ref::<Desk<A>>().map(|desk| Addr::new(desk.work.borrow().plain.sender()))
    })
}

/// Polls on behalf of the actor whose turn it is, if there is one.
#[inline]
pub(super) fn poll_in_turn<T>(poll: impl FnOnce(&mut task::Context<'_>) -> T) -> Option<T> {
    CURRENT.with_borrow(|desk| Some(poll(&mut task::Context::from_waker(desk.as_ref()?.waker()))))
}

/// The fence of the activation whose turn it is.
pub(crate) fn current_fence() -> Option<Arc<dyn Fence>> {
    CURRENT.with_borrow(|desk| match desk.as_ref()?.role() {
        Role::Activation(fence) => Some(Arc::clone(fence)),
        _ => None,
    })
}

pub(super) fn report_size(buffer: Option<&'static str>, bytes: usize) {
    CURRENT.with_borrow(|desk| desk.iter().for_each(|desk| desk.report_size(buffer, bytes)));
}

pub(super) fn actors() -> Option<Actors> {
    CURRENT.with_borrow(|desk| desk.as_ref().map(|desk| desk.actors().clone()))
}
