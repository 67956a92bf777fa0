//! All entities of one type: listing and deleting.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use actix::{Handler, Message};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Durables, Entity,
    clerk::{Clerk, List},
    instance::DELETE,
};
use crate::{
    actor::{CallError, Failure, Reason},
    codec::cbor,
    ids::ShardId,
    placement,
    remote::{Envelope, Place, Remotes, Target},
};

/// The pause before a shard is asked again.
const RETRY: Duration = Duration::from_millis(20);

/// The entities of type `A`, in the whole cluster.
pub struct Catalog<A> {
    pub(super) durables: Durables,
    entity: PhantomData<fn() -> A>,
}

fn not_delivered(reason: Reason) -> CallError<()> {
    CallError::NotDelivered((), reason)
}

impl<A: Entity> Catalog<A> {
    pub(crate) fn new(durables: Durables) -> Self {
        Self { durables, entity: PhantomData }
    }

    /// Up to `limit` keys of entities that have something stored, in an order that means nothing
    /// but never changes. Pass a page's last key as `after` for the next; an empty page is the end.
    ///
    /// # Errors
    /// If a shard gives no answer in time.
    pub async fn list(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>, CallError<()>> {
        let (kind, shards) = self.kind_and_shards().await?;
        let mut shard = after.map_or(0, |key| placement::shard_of(key.as_bytes(), shards).0);
        let mut keys = Vec::new();
        let mut after = after.map(str::to_owned);
        while keys.len() < limit && shard < shards {
            let page = self.ask(ShardId(shard), List { kind: kind.clone(), after }).await?;
            after = page.last().cloned();
            shard += u16::from(page.is_empty());
            keys.extend(page);
        }
        keys.truncate(limit);
        Ok(keys)
    }

    /// Deletes an entity's state and reminders, and says whether it had any. Its next command finds
    /// the default state. This also works on one that cannot be read.
    ///
    /// # Errors
    /// As for any command.
    pub async fn delete(&self, key: &str) -> Result<bool, CallError<()>> {
        let kind = self.remotes().name_of::<A>().map_err(not_delivered)?;
        let target = Target { kind, place: Place::Keyed(key.into()) };
        let body = cbor::encode(&()).map_err(|error| not_delivered(error.into()))?;
        let reply =
            self.remotes().ask_host(target, Envelope::new(DELETE.into(), body), None, None).await;
        let reply = reply.map_err(|failure| failure.with_message(()))?;
        cbor::decode(&reply).map_err(|error| CallError::OutcomeUnknown(error.into()))
    }

    pub(super) fn remotes(&self) -> &Remotes {
        &self.durables.0.remotes
    }

    pub(super) async fn kind_and_shards(&self) -> Result<(Arc<str>, u16), CallError<()>> {
        let kind = self.remotes().name_of::<A>().map_err(not_delivered)?;
        let counted = timeout(
            self.remotes().actors().config().ask_timeout,
            self.durables.0.shards.directory().counted(),
        );
        Ok((kind, counted.await.map_err(|_| not_delivered(Reason::NoLeader))?))
    }

    /// These only read, so they are asked again until the deadline.
    pub(super) async fn ask<M, T>(&self, shard: ShardId, question: M) -> Result<T, CallError<()>>
    where
        Clerk: Handler<M>,
        M: Message<Result = Result<T, Failure>> + Clone + Send + 'static,
        T: Send + 'static,
    {
        let clerk = self.remotes().address::<Clerk>(Place::Shard(shard));
        let deadline = Instant::now() + self.remotes().actors().config().ask_timeout;
        loop {
            let asked = clerk
                .ask_within(question.clone(), deadline.saturating_duration_since(Instant::now()));
            match asked.await.map_err(Failure::from).flatten().map_err(Failure::into_reason) {
                Err(Reason::Moved | Reason::NoLeader | Reason::Unreachable)
                    if Instant::now() + RETRY < deadline =>
                {
                    sleep(RETRY).await;
                }
                outcome => return outcome.map_err(not_delivered),
            }
        }
    }
}

impl<A> fmt::Debug for Catalog<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalog").finish_non_exhaustive()
    }
}
