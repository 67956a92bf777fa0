//! What the layers above implement to reach, serve and fence actors across nodes.

use std::{any::Any, future::Ready, time::Duration};

use actix::Message;
use futures_util::future::{BoxFuture, Either};

use super::{Exit, Failure, Reason};
use crate::ids::{ShardId, Term};

/// A tell that is queued or refused at once needs no allocation.
pub(crate) type TellFuture<'a> =
    Either<Ready<Result<(), Reason>>, BoxFuture<'a, Result<(), Reason>>>;

/// A target that is not in a local mailbox. It encodes the message by reference, so the caller
/// keeps it for `NotDelivered`. It counts its own dead letters.
pub(crate) trait Route: Any + Send + Sync {
    fn try_tell(&self, message: &dyn Any) -> Result<(), Reason>;

    fn tell(&self, message: &dyn Any) -> TellFuture<'_>;

    /// The route enforces the timeout; `None` means the default.
    fn ask(
        &self,
        message: &dyn Any,
        timeout: Option<Duration>,
    ) -> BoxFuture<'_, Result<Box<dyn Any + Send>, Failure>>;

    fn watch(&self) -> BoxFuture<'static, Exit>;

    fn describe(&self) -> String;
}

/// Brings a message from a sender on another node.
pub(crate) trait RemoteDelivery<M: Message>: Send + 'static {
    fn wants_reply(&self) -> bool;

    /// Called just before the handler. With `None` the delivery has answered for itself.
    fn take(&mut self) -> Option<M>;

    /// The reply; `OutcomeUnknown` once taken; or `NotDelivered`, in mailbox order, if the mailbox
    /// closed first. Not called for a taken tell. It may be called while a panic unwinds.
    fn finish(self, outcome: Result<M::Result, Failure>);
}

/// Says whether an activation may still run. It is asked before every poll and every message.
pub(crate) trait Fence: Send + Sync {
    fn is_open(&self) -> bool;

    fn lease_info(&self) -> Option<LeaseInfo> {
        None
    }

    /// Asked once, before the factory first runs. After an error the activation ends, and its
    /// messages are refused with that reason.
    fn admit(&self) -> Result<(), Reason> {
        Ok(())
    }

    /// An instance is stopping because it was [shed](super::Address::shed).
    fn count_shed(&self) {}
}

/// The lease under which an activation runs.
#[derive(Clone, Copy)]
pub(crate) struct LeaseInfo {
    pub(crate) shard: ShardId,
    pub(crate) term: Term,
    /// The shard is being handed over, which waits for the activation to finish.
    pub(crate) is_moving: bool,
}
