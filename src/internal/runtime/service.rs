//! What it takes to write a service: logic that has one instance on each shard's leader.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{DeferredReply, DurableMessage, OwnerId, RequestId, Transaction};
use crate::{actor::Failure, codec::cbor, remote::Envelope};

/// Each method but [`load`](Self::load) is one step. What a step adds to the transaction commits as
/// one log entry if it returns `Ok`, and is dropped otherwise. Steps do not wait for the commit:
/// each reads what the earlier ones wrote, and if an entry fails, the lease is over.
pub(crate) trait Service: Sized + 'static {
    /// What its request keys, timers and messages are stored under. It must never change.
    const KIND: &'static str;

    /// Where it is called. Callers have a window for each, so a flood at one holds up no call to
    /// another. They begin with `$`, which no application's name does.
    const ADDRESSES: &'static [&'static str];

    /// Whether it still serves the shard's own actors while a hand-over waits for those to stop.
    const SERVES_HAND_OVER: bool = false;

    type Request: Serialize + DeserializeOwned + 'static;

    /// Drops what the service has in memory of the shard's data, and may read it anew. It comes
    /// before the first step, and after a step whose writes were dropped.
    fn load(&mut self, _: &mut Transaction) -> Result<(), Failure> {
        Ok(())
    }

    /// What tells a repeat of this call, which gets the first reply and is not handled again. With
    /// `None`, every repeat is handled.
    fn request_id(call: &ServiceCall<'_, Self::Request>) -> Option<RequestId> {
        RequestId::of(call.envelope, &Self::owner(call.key.clone()))
    }

    async fn handle(
        &mut self,
        call: ServiceCall<'_, Self::Request>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure>;

    /// The message leaves the inbox in the entry that acts on it. After an error it is parked, and
    /// comes again.
    async fn on_message(&mut self, _: DurableMessage, _: &mut Transaction) -> Result<(), Failure> {
        Ok(())
    }

    /// A timer of `key` may be due. It stays set until the service moves it. This also follows the
    /// key's messages, and comes again after an error.
    async fn on_timer(&mut self, _key: &Arc<str>, _: &mut Transaction) -> Result<(), Failure> {
        Ok(())
    }

    /// Does work that needs no durable timer, and says when there will be more. It also comes
    /// at the start, and after every other step.
    async fn tick(&mut self, _: &mut Transaction) -> Result<Option<Instant>, Failure> {
        Ok(None)
    }

    /// Adds what is written once for a whole entry, such as counters. It ends every step.
    fn save(&mut self, _: &mut Transaction) {}

    fn owner(key: Arc<str>) -> OwnerId {
        OwnerId { kind: Self::KIND.into(), key }
    }
}

pub(crate) struct ServiceCall<'a, R> {
    /// The key that it was sent to; empty if it was sent to the shard.
    pub(crate) key: &'a Arc<str>,
    pub(crate) request: R,
    pub(crate) envelope: &'a Envelope,
}

/// Takes over a call whose step has been submitted.
type KeepCall<S> = Box<dyn FnOnce(&mut S, DeferredReply)>;

/// How a service answers a call. No reply leaves before all that it rests on has committed.
pub(crate) enum Answer<S> {
    Now {
        reply: Bytes,
        /// Whether a repeat gets this reply too, in place of being handled.
        is_final: bool,
    },
    /// The service replies later, by [`Transaction::reply_after_commit`] or [`DeferredReply::reply`].
    Later(KeepCall<S>),
}

impl<S> Answer<S> {
    pub(crate) fn now(reply: &impl Serialize) -> Self {
        Self::final_if(true, reply)
    }

    pub(crate) fn final_if(is_final: bool, reply: &impl Serialize) -> Self {
        Self::Now { reply: encode_reply(reply), is_final }
    }
}

pub(super) fn encode_reply(reply: &impl Serialize) -> Bytes {
    cbor::encode(reply).expect("a reply holds only plain data")
}
