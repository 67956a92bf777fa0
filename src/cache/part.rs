//! The actors that run a shard's operations on its leader. A shard has one, or one for each *part*
//! if it has been split.
//!
//! A key's operations all go to one actor, in order. A split or a merge replaces the whole set of
//! actors. The new ones queue their operations, and begin when the old ones have none left.

use std::{
    sync::{Arc, OnceLock, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use actix::{Actor, AsyncContext, Context, Handler, Message, MessageResult, WrapFuture};
use tokio::sync::watch;

use super::{
    ShardLoad,
    leader::ShardLeader,
    meter::Stopwatch,
    operation::{CacheCall, CacheReply},
};
use crate::{
    actor::{Actors, Address, Failure, RemoteDelivery},
    codec::frame,
    remote::Responder,
};

/// Values that were stored before compression was on are compressed in steps of this size, each
/// about a millisecond of work…
const STEP_BYTES: usize = 256 * 1024;

/// …and this far apart, so that callers and replicas keep up.
const STEP_INTERVAL: Duration = Duration::from_millis(20);

/// A shard's actors between two changes of their number. Every queued call holds on to the set that
/// it was given to, so a set that has been replaced is dropped with its last call.
pub(super) struct PartSet {
    /// Each starts with its first operation.
    actors: Box<[OnceLock<Address<PartActor>>]>,
    pub(super) leader: Arc<ShardLeader>,
    /// The set from before the last split or merge, for as long as it has operations.
    pub(super) previous: Weak<Self>,
    /// Never sends. Dropping it lets the next set begin.
    dropped: watch::Sender<()>,
}

impl PartSet {
    pub(super) fn new(count: usize, leader: Arc<ShardLeader>, previous: Weak<Self>) -> Arc<Self> {
        let actors = (0..count).map(|_| OnceLock::new()).collect();
        Arc::new(Self { actors, leader, previous, dropped: watch::Sender::new(()) })
    }

    pub(super) fn len(&self) -> usize {
        self.actors.len()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Address<PartActor>> {
        self.actors.iter().filter_map(OnceLock::get)
    }

    /// With those of the previous set.
    pub(super) fn all_running(&self) -> Vec<Address<PartActor>> {
        let previous = self.previous.upgrade();
        self.running().chain(previous.iter().flat_map(|set| set.running())).cloned().collect()
    }

    pub(super) fn load(&self) -> ShardLoad {
        let operations_by_stripe = self.leader.meter.operations();
        ShardLoad {
            shard: self.leader.lease.shard(),
            parts: self.len(),
            operations: operations_by_stripe.iter().sum(),
            operations_by_stripe,
            mailbox_depth: self.all_running().iter().filter_map(Address::mailbox_depth).sum(),
            busy: self.leader.meter.busy(),
        }
    }

    /// Queues the call for the actor that has its key.
    pub(super) fn deliver(self: &Arc<Self>, responder: Responder, actors: &Actors) {
        let stripe = CacheCall::stripe_in(responder.body());
        let call =
            PartCall { responder: Some(responder), parts: self.clone(), stripe, stopwatch: None };
        if let Err((call, reason)) = self.actor_for(stripe, actors).deliver::<CacheCall, _>(call) {
            call.finish(Err(Failure::NotDelivered(reason)));
        }
    }

    /// Starts the actor if need be. Those of a split shard are on consecutive schedulers.
    pub(super) fn actor_for(&self, stripe: usize, actors: &Actors) -> &Address<PartActor> {
        let index = stripe % self.len();
        self.actors[index].get_or_init(|| {
            let leader = self.leader.clone();
            let lease = Arc::new(leader.lease.clone());
            let previous = self.previous.clone();
            let scheduler = (self.len() > 1).then(|| lease.shard().index() + index);
            let factory = move || PartActor {
                leader: leader.clone(),
                previous: previous.clone(),
                is_compressing: false,
            };
            actors.activate_on(scheduler, factory, lease)
        })
    }
}

impl Drop for PartSet {
    fn drop(&mut self) {
        self.running().for_each(|actor| _ = actor.stop());
    }
}

pub(super) struct PartActor {
    leader: Arc<ShardLeader>,
    /// Dropped when the actors that this one replaces have handled all that they were given.
    previous: Weak<PartSet>,
    is_compressing: bool,
}

/// There are values to compress.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Compress;

impl PartActor {
    fn compress(&mut self, ctx: &mut Context<Self>) {
        self.is_compressing = self.leader.compress_some(STEP_BYTES);
        if self.is_compressing {
            ctx.run_later(STEP_INTERVAL, Self::compress);
        }
    }
}

impl Actor for PartActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if let Some(mut previous) = self.previous.upgrade().map(|set| set.dropped.subscribe()) {
            let dropped = async move { while previous.changed().await.is_ok() {} };
            ctx.wait(dropped.into_actor(self));
        }
    }
}

impl Handler<CacheCall> for PartActor {
    type Result = MessageResult<CacheCall>;

    fn handle(&mut self, call: CacheCall, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.leader.apply(call.key, call.operation).unwrap_or(CacheReply::Moved))
    }
}

impl Handler<Compress> for PartActor {
    type Result = ();

    fn handle(&mut self, _: Compress, ctx: &mut Context<Self>) {
        if !self.is_compressing {
            self.compress(ctx);
        }
    }
}

/// A call in an actor's mailbox. It is decoded and answered there, which is most of its work.
struct PartCall {
    /// `None` once the call has been refused.
    responder: Option<Responder>,
    parts: Arc<PartSet>,
    stripe: usize,
    /// `None` until the actor has taken the call.
    stopwatch: Option<Stopwatch>,
}

impl RemoteDelivery<CacheCall> for PartCall {
    /// Even a tell is seen to its end, which is what the next set of actors waits for.
    fn wants_reply(&self) -> bool {
        true
    }

    fn take(&mut self) -> Option<CacheCall> {
        self.stopwatch = Some(self.parts.leader.meter.start(self.stripe));
        match frame::decode(self.responder.as_ref()?.body()) {
            Ok(call) => self.responder.as_mut()?.begin().then_some(call),
            Err(error) => {
                self.responder.take()?.refuse(error.into());
                None
            }
        }
    }

    fn finish(self, outcome: Result<CacheReply, Failure>) {
        let Some(responder) = self.responder else { return };
        match outcome {
            Ok(CacheReply::Moved) => responder.redirect(),
            Ok(reply) => responder.reply(frame::encode(&reply)),
            Err(Failure::NotDelivered(reason)) => responder.refuse(reason),
            Err(unknown) => responder.fail(unknown),
        }
        if let Some(stopwatch) = self.stopwatch {
            let ShardLeader { meter, copies, .. } = &*self.parts.leader;
            meter.stop(self.stripe, stopwatch, copies.simulated_nanos.load(Relaxed));
        }
    }
}
