//! All entities of one type: listing and deleting.

use std::{fmt, marker::PhantomData, sync::Arc};

use serde::de::DeserializeOwned;

use super::{DurableEntities, Entity, catalog_service::CatalogRequest, loaded::DELETE};
use crate::{
    actor::{CallError, Reason},
    codec::cbor,
    ids::ShardId,
    placement,
    remote::{Envelope, Place, Remotes, Target},
};

/// The entities of type `A`, in the whole cluster.
pub struct Catalog<A> {
    pub(super) durable_entities: DurableEntities,
    entity: PhantomData<fn() -> A>,
}

fn not_delivered(reason: Reason) -> CallError<()> {
    CallError::NotDelivered((), reason)
}

impl<A: Entity> Catalog<A> {
    pub(crate) fn new(durable_entities: DurableEntities) -> Self {
        Self { durable_entities, entity: PhantomData }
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
            let page: Vec<String> = self
                .ask(ShardId(shard), CatalogRequest::List { kind: kind.clone(), after })
                .await?;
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
        &self.durable_entities.catalog.remotes
    }

    pub(super) async fn kind_and_shards(&self) -> Result<(Arc<str>, u16), CallError<()>> {
        let kind = self.remotes().name_of::<A>().map_err(not_delivered)?;
        let shards = self.durable_entities.catalog.shard_count().await;
        Ok((kind, shards.map_err(|failure| failure.with_message(()))?))
    }

    /// These only read, so no outcome is unknown.
    pub(super) async fn ask<R: DeserializeOwned>(
        &self,
        shard: ShardId,
        request: CatalogRequest,
    ) -> Result<R, CallError<()>> {
        let reply = self.durable_entities.catalog.ask(Place::Shard(shard), &request).await;
        reply.map_err(|failure| not_delivered(failure.into_reason()))
    }
}

impl<A> fmt::Debug for Catalog<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalog").finish_non_exhaustive()
    }
}
