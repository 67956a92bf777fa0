//! The caller's side of the cache.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Config, Entry, Error, Version,
    copies::ShardCopies,
    host::{self, CacheHost},
    near::NearCache,
    node_set::{NodeHash, NodeSet},
    operation::{CacheCall, CacheReply, Condition, Operation},
    part::PartActor,
    table::WireItem,
    value::VALUE_BYTES_MAX,
    wire::Invalidate,
};
use crate::{
    actor::{Address, Backoff, CallError, Reason},
    ids::ShardId,
    membership::Membership,
    placement,
    remote::{ErasedProtocol, KEY_BYTES_MAX, Locator, Place, Protocol, Remotes},
    runtime::LedShards,
    shard::{LeaseHooks, Shards},
    transport::Transport,
};

/// How often what has expired is freed, and budgets follow the placement.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// The cluster's cache, from any node. Cheap to clone.
///
/// Calls wait through a move or a failover, up to the node's `ask_timeout`.
#[derive(Clone)]
pub struct Cache(pub(super) Arc<CacheState>);

pub(super) struct CacheState {
    pub(super) copies: Arc<ShardCopies>,
    pub(super) host: Arc<CacheHost>,
    pub(super) near: Arc<NearCache>,
    pub(super) me: NodeHash,
    pub(super) load_timeout: Duration,
    pub(super) remotes: Remotes,
    /// By shard. Made once the number of shards is known.
    actors: OnceLock<Box<[Address<PartActor>]>>,
}

/// For the node that puts it together.
impl Cache {
    pub(crate) const PROTOCOL: &str = "greenroom.cache";

    /// The protocol that `remotes` must be made with.
    pub(crate) fn kind() -> ErasedProtocol {
        let protocol = Protocol::<PartActor>::new(Self::PROTOCOL);
        ErasedProtocol::of(&Arc::new(protocol.frame::<CacheCall>(host::MESSAGE)))
    }

    pub(crate) fn new(
        config: &Config,
        shards: Shards,
        transport: Transport,
        remotes: Remotes,
    ) -> Self {
        let copies = ShardCopies::serve(config, shards, transport);
        let actors = remotes.actors().clone();
        let host = Arc::new(CacheHost { copies: copies.clone(), actors, shards: LedShards::new() });
        remotes.host(Self::PROTOCOL.into(), host.clone());
        let env = remotes.actors().env().clone();
        let directory = copies.shards.directory().clone();
        let near = Arc::new(NearCache::new(config, env, directory));
        let invalidated = near.clone();
        copies.transport.handle::<Invalidate, _>(move |_, message| {
            invalidated.invalidate(&message);
            std::future::ready(())
        });
        Self(Arc::new(CacheState {
            host,
            me: NodeHash::of(remotes.node()),
            load_timeout: config.load_timeout,
            actors: OnceLock::new(),
            copies,
            near,
            remotes,
        }))
    }

    /// They must come before the hooks of the actors that use the cache.
    pub(crate) fn lease_hooks(&self) -> Arc<dyn LeaseHooks> {
        self.0.host.clone()
    }

    /// The cache's running actors on each shard that this node leads.
    pub(crate) fn actor_counts(&self) -> Vec<(ShardId, usize)> {
        let shards = self.0.host.shards.all();
        shards.iter().map(|it| (it.lease.shard(), it.read().all_running().len())).collect()
    }

    pub(crate) async fn run(&self, membership: &Membership) -> Infallible {
        let CacheState { copies, host, near, .. } = &*self.0;
        let maintenance = async {
            loop {
                sleep(MAINTENANCE_INTERVAL).await;
                copies.maintain();
                host.sweep();
                near.drop_invalid();
            }
        };
        tokio::select! {
            biased;
            never = maintenance => never,
            never = copies.invalidations.run(near, &copies.transport, membership) => never,
        }
    }
}

impl Cache {
    /// The key's value, unless it is missing, expired or evicted. It always asks the key's shard.
    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        match self.call(key, Operation::Get(NodeSet::NONE)).await? {
            CacheReply::Found(item, _) => item.map(expand).transpose(),
            _ => Err(Error::unexpected_reply()),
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
        match self.change(key, Operation::Delete).await? {
            CacheReply::Deleted(existed) => Ok(existed),
            _ => Err(Error::unexpected_reply()),
        }
    }

    pub(super) async fn write(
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
        match self.change(key, Operation::Set(value.clone(), ttl, condition)).await? {
            CacheReply::Written(version) => Ok(version),
            CacheReply::Conflict(item) => {
                Err(Error::Conflict { current: item.map(expand).transpose()? })
            }
            CacheReply::TooLarge { limit } => Err(too_large(limit)),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Whatever comes of the change, the near cache drops the key, so this node reads its own writes.
    async fn change(&self, key: &str, operation: Operation) -> Result<CacheReply, Error> {
        let is_load = matches!(operation, Operation::Set(_, _, Condition::Claimed(..)));
        let outcome = self.call(key, operation).await;
        if !is_load {
            self.0.near.forget(key);
        }
        outcome
    }

    /// A read is tried again whatever became of it. A write that may have been applied is not,
    /// since it could overwrite a later one.
    pub(super) async fn call(&self, key: &str, operation: Operation) -> Result<CacheReply, Error> {
        check_key(key)?;
        let not_delivered = |reason| Error::Call(CallError::NotDelivered((), reason));
        let mut left = self.ask_timeout();
        let directory = self.0.copies.shards.directory();
        let deadline = Instant::now() + left;
        let shards = match directory.shard_count() {
            Some(shards) => shards,
            // Boxed, as is the pause below, so that no timer weighs on the calls that need none.
            None => {
                let counted = Box::pin(timeout_at(deadline, directory.counted())).await;
                left = deadline.saturating_duration_since(Instant::now());
                counted.map_err(|_| not_delivered(Reason::NoLeader))?
            }
        };
        let actor = self.actor(key, shards);
        let mut retries = None;
        loop {
            let reason = match actor.ask_within(CacheCall::new(key, operation.clone()), left).await
            {
                Ok(outcome) => return Ok(outcome),
                Err(CallError::NotDelivered(_, reason)) => return Err(not_delivered(reason)),
                Err(CallError::OutcomeUnknown(reason)) if operation.is_repeatable() => reason,
                Err(CallError::OutcomeUnknown(reason)) => {
                    return Err(Error::Call(CallError::OutcomeUnknown(reason)));
                }
            };
            let first = || Box::new(Backoff::BRIEF.retries(self.0.remotes.actors().env().random()));
            if !Box::pin(retries.get_or_insert_with(first).wait_within(deadline)).await {
                return Err(not_delivered(reason));
            }
            left = deadline.saturating_duration_since(Instant::now());
        }
    }

    /// For a key whose shard has answered before. It is sent if there is room.
    pub(super) fn tell(&self, key: &str, operation: Operation) {
        if let Some(shards) = self.0.copies.shards.directory().shard_count() {
            let _ = self.actor(key, shards).try_tell(CacheCall::new(key, operation));
        }
    }

    pub(super) fn ask_timeout(&self) -> Duration {
        self.0.remotes.actors().config().ask_timeout
    }

    fn actor(&self, key: &str, shards: u16) -> &Address<PartActor> {
        let address = |shard| self.0.remotes.address(Place::Shard(ShardId(shard)));
        let actors = self.0.actors.get_or_init(|| (0..shards).map(address).collect());
        &actors[placement::shard_of(key.as_bytes(), shards).index()]
    }
}

pub(super) fn check_key(key: &str) -> Result<(), Error> {
    match key.len() {
        0..=KEY_BYTES_MAX => Ok(()),
        bytes => Err(Error::KeyTooLong { bytes, limit: KEY_BYTES_MAX }),
    }
}

pub(super) fn expand(WireItem { value, version, .. }: WireItem) -> Result<Entry, Error> {
    let value = value.expand().map_err(|why| Error::Call(CallError::NotDelivered((), why)))?;
    Ok(Entry { value, version })
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").finish_non_exhaustive()
    }
}
