//! A running actor without its type, so that mailboxes and tasks need not be generic.

use std::{any::TypeId, marker::PhantomData};

use actix::Actor;

/// An actor and its context without their types. Two `&mut dyn Any` would cost each message two
/// more virtual calls.
pub(super) struct AnyActor<'a> {
    type_id: TypeId,
    actor: *mut (),
    ctx: *mut (),
    borrow: PhantomData<&'a mut ()>,
}

impl<'a> AnyActor<'a> {
    #[inline]
    pub(super) fn new<A: Actor>(actor: &'a mut A, ctx: &'a mut A::Context) -> Self {
        let actor = std::ptr::from_mut(actor).cast();
        let ctx = std::ptr::from_mut(ctx).cast();
        Self { type_id: TypeId::of::<A>(), actor, ctx, borrow: PhantomData }
    }

    #[inline]
    pub(super) fn downcast<A: Actor>(self) -> (&'a mut A, &'a mut A::Context) {
        assert!(self.type_id == TypeId::of::<A>(), "an address has the type of its actor");
        // SAFETY: `new` made both pointers from exclusive borrows for `'a`, of these very types.
        unsafe { (&mut *self.actor.cast(), &mut *self.ctx.cast()) }
    }
}
