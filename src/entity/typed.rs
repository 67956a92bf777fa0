//! The few steps on a sharded actor that need its Rust type, behind traits that hide it.

use std::{
    any::Any,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use actix::{Actor, Context};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{Activation, ShardedSpec, memory::Counted};
use crate::{
    actor::{Address, Exit, Fence},
    remote::{Endpoint, Envelope, Place, RefusedCall, Remotes, Responder, TypedEndpoint},
};

/// State that waits for the actor's next instance. It is empty if packing failed.
pub(super) type PackedState = Arc<Mutex<Option<Bytes>>>;

/// An [`Address`] of any type.
pub(super) trait AnyAddress: Any + Send + Sync {
    fn is_closed(&self) -> bool;

    fn handled(&self) -> u64;

    fn watch(&self) -> BoxFuture<'static, Exit>;

    fn passivate(&self);

    fn shed(&self);

    fn kill(&self);
}

impl<A: Actor<Context = Context<A>>> AnyAddress for Address<A> {
    fn is_closed(&self) -> bool {
        self.is_closed()
    }

    fn handled(&self) -> u64 {
        self.handled()
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        Box::pin(self.watch())
    }

    fn passivate(&self) {
        self.passivate();
    }

    fn shed(&self) {
        self.shed();
    }

    fn kill(&self) {
        self.kill();
    }
}

pub(super) fn downcast<A: Actor<Context = Context<A>>>(address: &dyn AnyAddress) -> &Address<A> {
    (address as &dyn Any).downcast_ref().expect("its own spec has started it")
}

/// A [`ShardedSpec`] of any type.
pub(super) trait AnySpec: Send + Sync {
    /// Starts the actor, on `state` if its type hands that over. A state that it cannot resume is
    /// counted as lost.
    fn activate(
        self: Arc<Self>,
        activation: Activation,
        fence: Arc<dyn Fence>,
        state: Option<PackedState>,
        counted: Counted,
    ) -> Arc<dyn AnyAddress>;

    /// Has the actor stop, and leave its state in `state`.
    fn stop(
        self: Arc<Self>,
        address: &dyn AnyAddress,
        key: &Arc<str>,
        state: Option<PackedState>,
        remotes: &Remotes,
    );

    fn deliver(
        &self,
        address: &dyn AnyAddress,
        envelope: &Envelope,
        responder: Responder,
    ) -> Result<(), RefusedCall>;

    /// The actor of `key`, wherever it is.
    fn endpoint(&self, remotes: &Remotes, key: &str) -> Arc<dyn Endpoint>;
}

impl<A: Actor<Context = Context<A>>> AnySpec for ShardedSpec<A> {
    fn activate(
        self: Arc<Self>,
        activation: Activation,
        fence: Arc<dyn Fence>,
        state: Option<PackedState>,
        mut counted: Counted,
    ) -> Arc<dyn AnyAddress> {
        let remotes = activation.remotes.clone();
        let label = format!("{}/{}", self.protocol.name, activation.key).into();
        // An actor with a packer may be moved to another scheduler.
        let loses_nothing = self.settings.is_durable && self.settings.idle.is_some();
        let packer = match state.clone() {
            Some(state) => {
                Some(Box::new(self.clone().packer(&activation.key, state, &remotes)) as _)
            }
            None if loses_nothing => Some(Box::new(|_: &mut A| ()) as _),
            None => None,
        };
        let factory = move || {
            counted.start();
            let lost = &counted.counts.lost;
            let mut actor = (self.factory)(&activation);
            // Only one instance resumes: after a panic the state would be out of date.
            let state = state.as_ref().and_then(|state| state.lock().take());
            if let (Some(state), Some(codec)) = (state, &self.state_codec) {
                if state.is_empty() {
                    // It could not be packed for a move to another scheduler.
                    lost.fetch_add(1, SeqCst);
                } else if let Err(error) =
                    activation.remotes.scope(|| (codec.unpack)(&mut actor, &state))
                {
                    report_loss(&self.protocol.name, &activation.key, &error);
                    lost.fetch_add(1, SeqCst);
                }
            }
            actor
        };
        Arc::new(remotes.actors().activate_as(label, factory, packer, fence))
    }

    fn stop(
        self: Arc<Self>,
        address: &dyn AnyAddress,
        key: &Arc<str>,
        state: Option<PackedState>,
        remotes: &Remotes,
    ) {
        let packer = state.map(|state| self.packer(key, state, remotes));
        downcast::<A>(address).stop_with(move |actor| packer.iter().for_each(|pack| pack(actor)));
    }

    fn deliver(
        &self,
        address: &dyn AnyAddress,
        envelope: &Envelope,
        responder: Responder,
    ) -> Result<(), RefusedCall> {
        self.protocol.deliver(downcast(address), envelope, responder)
    }

    fn endpoint(&self, remotes: &Remotes, key: &str) -> Arc<dyn Endpoint> {
        TypedEndpoint::endpoint(&self.protocol, remotes.address(Place::Keyed(key.into())))
    }
}

impl<A: Actor<Context = Context<A>>> ShardedSpec<A> {
    /// Packs an actor's state, unless a move to another scheduler has just done so.
    fn packer(
        self: Arc<Self>,
        key: &Arc<str>,
        state: PackedState,
        remotes: &Remotes,
    ) -> impl Fn(&mut A) + Send + Sync + use<A> {
        let key = key.clone();
        let remotes = remotes.clone();
        move |actor| {
            let is_empty = state.lock().is_none();
            let Some(codec) = self.state_codec.as_ref().filter(|_| is_empty) else { return };
            let packed = remotes.scope(|| (codec.pack)(actor)).unwrap_or_else(|error| {
                report_loss(&self.protocol.name, &key, &error);
                Some(Bytes::new())
            });
            *state.lock() = packed;
        }
    }
}

pub(super) fn report_loss(kind: &str, key: &str, error: &dyn std::fmt::Display) {
    tracing::error!(kind, ?key, %error, "cannot hand over an actor's state; it is lost");
}
