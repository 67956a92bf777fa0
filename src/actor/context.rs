//! Makes the actix context of an instance.
//!
//! actix wants a queue of its own in every context, and polls it in every turn. Ours is fed by the
//! pump, so that queue stays empty. All contexts of one type on one thread therefore share a
//! closed one, which saves each actor five allocations and 176 bytes, and each turn two atomic
//! exchanges.

use std::{
    any::{Any, TypeId},
    cell::RefCell,
    rc::Rc,
};

use actix::{
    Actor, Context,
    dev::{
        AsyncContextParts, ContextParts,
        channel::{AddressReceiver, channel},
    },
};

use crate::collections::VecMap;

thread_local! {
    /// An `AddressReceiver` for each type of actor.
    static UNUSED: RefCell<VecMap<TypeId, Rc<dyn Any>>> = const { RefCell::new(VecMap::new()) };
}

/// A context whose `address` leads to `actix_queue`, which it does not poll.
pub(super) fn with_address<A: Actor<Context = Context<A>>>(
    actix_queue: &AddressReceiver<A>,
) -> Context<A> {
    let mut ctx = Context::with_receiver(unused());
    *ctx.parts() = ContextParts::new(actix_queue.sender_producer());
    ctx
}

fn unused<A: Actor>() -> AddressReceiver<A> {
    let first = first_unused(TypeId::of::<A>(), || {
        let (_, first) = channel::<A>(0);
        // Dropping any receiver closes the queue, and a closed queue keeps no waker.
        drop(another(&first));
        Rc::new(first)
    });
    another(first.downcast_ref().expect("it is kept under its type"))
}

fn first_unused(actor: TypeId, make: fn() -> Rc<dyn Any>) -> Rc<dyn Any> {
    UNUSED.with_borrow_mut(|all| Rc::clone(all.entry(actor).or_insert_with(make)))
}

/// A second receiver of a queue that has no sender.
fn another<A: Actor>(first: &AddressReceiver<A>) -> AddressReceiver<A> {
    let producer = first.sender_producer();
    // SAFETY: In actix 0.13.6, to which `Cargo.toml` holds us, both types are one field, an `Arc`
    // of the same type. `transmute` checks that both have its size, so the field is all there is.
    // actix's queue allows one consumer at a time: every receiver of this one stays on this thread,
    // inside `UNUSED` or a context, which is not `Send`. Nothing is ever pushed, so a pop only
    // reads.
    unsafe { std::mem::transmute(producer) }
}

#[cfg(test)]
mod tests {
    use std::task::{self, Poll, Waker};

    use futures_util::StreamExt;

    use super::*;

    struct Idle;

    impl Actor for Idle {
        type Context = Context<Self>;
    }

    #[test]
    fn the_unused_queue_is_shared_closed_and_outlives_its_receivers() {
        let mut one = unused::<Idle>();
        let other = unused::<Idle>();
        one.set_capacity(7);
        assert_eq!(other.capacity(), 7);
        drop(other);
        let polled = one.poll_next_unpin(&mut task::Context::from_waker(Waker::noop()));
        assert!(matches!(polled, Poll::Ready(None)) && !one.connected());
        drop(one);
        assert_eq!(unused::<Idle>().capacity(), 7);
    }
}
