//! The caller's side of the cache.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Entry, Error, VALUE_BYTES_MAX, Version,
    actor::{CacheActor, Condition, Operation, Outcome},
};
use crate::{
    actor::{Address, CallError, Reason},
    ids::ShardId,
    placement,
    remote::{KEY_BYTES_MAX, Place, Remotes},
    shard::Directory,
};

/// The pause before a call is made again.
const RETRY: Duration = Duration::from_millis(10);

/// The cluster's cache, from any node. Cheap to clone.
///
/// Calls wait through a move or a failover, up to the node's `ask_timeout`.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    remotes: Remotes,
    directory: Arc<Directory>,
    actors: OnceLock<Box<[Address<CacheActor>]>>,
}

impl Cache {
    pub(crate) fn new(remotes: Remotes, directory: Arc<Directory>) -> Self {
        Self(Arc::new(Shared { remotes, directory, actors: OnceLock::new() }))
    }

    /// The key's value, unless it is missing, expired or evicted.
    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        match self.call(key, Operation::Get).await? {
            Outcome::Found(entry) => Ok(entry),
            _ => Err(Error::out_of_protocol()),
        }
    }

    /// Stores `value`, for `ttl` or until it is evicted.
    pub async fn set(
        &self,
        key: &str,
        value: impl Into<Bytes>,
        ttl: Option<Duration>,
    ) -> Result<Version, Error> {
        self.write(key, value.into(), ttl, Condition::Always).await
    }

    /// Stores `value` only if the key has the version `expected`, or with `None`, if it has no
    /// value. Otherwise fails with [`Error::Conflict`].
    pub async fn compare_and_set(
        &self,
        key: &str,
        expected: Option<Version>,
        value: impl Into<Bytes>,
        ttl: Option<Duration>,
    ) -> Result<Version, Error> {
        self.write(key, value.into(), ttl, Condition::Version(expected)).await
    }

    /// Removes the key's value, and says whether there was one.
    pub async fn delete(&self, key: &str) -> Result<bool, Error> {
        match self.call(key, Operation::Delete).await? {
            Outcome::Deleted(existed) => Ok(existed),
            _ => Err(Error::out_of_protocol()),
        }
    }

    async fn write(
        &self,
        key: &str,
        value: Bytes,
        ttl: Option<Duration>,
        condition: Condition,
    ) -> Result<Version, Error> {
        let too_large = |limit| Error::ValueTooLarge { bytes: value.len(), limit };
        if value.len() > VALUE_BYTES_MAX {
            return Err(too_large(VALUE_BYTES_MAX));
        }
        match self.call(key, |key| Operation::Set(key, value.clone(), ttl, condition)).await? {
            Outcome::Written(version) => Ok(version),
            Outcome::Conflict(current) => Err(Error::Conflict { current }),
            Outcome::TooLarge { limit } => Err(too_large(limit)),
            _ => Err(Error::out_of_protocol()),
        }
    }

    /// A read is tried again whatever became of it. A write that may have been applied is not,
    /// since it could overwrite a later one.
    async fn call(
        &self,
        key: &str,
        operation: impl Fn(Arc<str>) -> Operation,
    ) -> Result<Outcome, Error> {
        if key.len() > KEY_BYTES_MAX {
            return Err(Error::KeyTooLong { bytes: key.len(), limit: KEY_BYTES_MAX });
        }
        let not_delivered = |reason| Error::Call(CallError::NotDelivered((), reason));
        let deadline = Instant::now() + self.0.remotes.actors().config().ask_timeout;
        let actor = timeout_at(deadline, self.actor(key))
            .await
            .map_err(|_| not_delivered(Reason::NoLeader))?;
        loop {
            let operation = operation(key.into());
            let is_read = matches!(operation, Operation::Get(_));
            let reason = match actor
                .ask_within(operation, deadline.saturating_duration_since(Instant::now()))
                .await
            {
                Ok(Outcome::Moved) => Reason::Moved,
                Ok(outcome) => return Ok(outcome),
                Err(CallError::NotDelivered(_, reason)) => return Err(not_delivered(reason)),
                Err(CallError::OutcomeUnknown(reason)) if is_read => reason,
                Err(CallError::OutcomeUnknown(reason)) => {
                    return Err(Error::Call(CallError::OutcomeUnknown(reason)));
                }
            };
            if Instant::now() + RETRY >= deadline {
                return Err(not_delivered(reason));
            }
            sleep(RETRY).await;
        }
    }

    async fn actor(&self, key: &str) -> &Address<CacheActor> {
        let count = self.0.directory.counted().await;
        let address = |shard| self.0.remotes.address(Place::Shard(ShardId(shard)));
        let actors = self.0.actors.get_or_init(|| (0..count).map(address).collect());
        &actors[placement::shard_of(key.as_bytes(), count).index()]
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").finish_non_exhaustive()
    }
}
