//! Reads that pass the tiers: the near cache, the key's shard, and the caller's loader.
//!
//! Of a node's callers for one key, one asks the shard. Of the nodes that find no value, the shard
//! lets one load it.

use std::{
    convert::Infallible, fmt::Display, panic::AssertUnwindSafe, sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    Cache, Entry, Error, LoadError,
    claims::{CLAIM_TTL, ClaimId, ClaimReply, LoadOutcome},
    client::{check_key, expand},
    near::{AppliesTo, ReadStamp, SharedLoad},
    operation::{CacheReply, Condition, Operation},
    single_flight::Fetcher,
    table::WireItem,
};
use crate::{
    actor::{Backoff, Exit},
    ids::Term,
};

/// Three renewals in a row may be late before the claim lapses.
const RENEWAL_INTERVAL: Duration = CLAIM_TTL.checked_div(4).unwrap();

/// As much of a loader's error as is kept, and sent to other nodes.
const TEXT_BYTES_MAX: usize = 512;

impl Cache {
    /// As [`get`](Self::get), but from this node's near cache if the key was read here lately.
    ///
    /// A write through this node shows at once. One through another node shows when its
    /// invalidation has come, and at the latest after
    /// [`near_staleness`](super::Config::near_staleness).
    pub async fn get_near(&self, key: &str) -> Result<Option<Entry>, Error> {
        check_key(key)?;
        let near = &self.0.near;
        let wanted = match near.get(key) {
            Ok(entry) => return Ok(Some(entry)),
            Err(wanted) => wanted,
        };
        let fetch = async {
            let asked = near.stamp(key);
            let found = match self.call(key, Operation::Get(self.0.me.into())).await {
                Ok(CacheReply::Found(item, term)) => self.receive(key, asked, item, term),
                Ok(_) => Err(Error::unexpected_reply()),
                Err(error) => Err(error),
            };
            let applies_to = if found.is_ok() { AppliesTo::AsOf(asked) } else { AppliesTo::All };
            (found, applies_to)
        };
        let joined = near.reads.join(key, |(_, applies_to)| near.covers(*applies_to, wanted));
        let (found, _) = match timeout(self.ask_timeout(), joined).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(fetcher)) => fetcher.publish(fetch.await),
            // The caller whose turn it is has stopped polling.
            Err(_) => fetch.await,
        };
        found
    }

    /// As [`get_near`](Self::get_near), but if the key has no value, calls `loader` and stores what
    /// it gives for `ttl`. A loader gives `None` if its source has no value, which is not stored.
    ///
    /// Of all who miss the key at one time, on any node, one runs its loader, in its own task. The
    /// others get that value or that error. If the one is dropped or its node dies, another loads.
    /// A loaded value is not stored if the key was written or deleted meanwhile.
    ///
    /// # Errors
    /// If the loader fails, panics or takes too long. If the key's shard does not answer, no loader
    /// is called.
    pub async fn get_or_load<V, E, F>(
        &self,
        key: &str,
        ttl: Option<Duration>,
        loader: impl FnOnce() -> F,
    ) -> Result<Option<Bytes>, LoadError>
    where
        F: Future<Output = Result<Option<V>, E>>,
        V: AsRef<[u8]>,
        E: Display,
    {
        check_key(key)?;
        let near = &self.0.near;
        let wanted = match near.get(key) {
            Ok(entry) => return Ok(Some(entry.value)),
            Err(wanted) => wanted,
        };
        // Time for a load that dies at its last moment, and for the one that takes over.
        let deadline = Instant::now() + self.0.load_timeout * 2 + CLAIM_TTL + self.ask_timeout();
        let joined = near.loads.join(key, |(_, applies_to)| near.covers(*applies_to, wanted));
        let Ok(joined) = timeout_at(deadline, joined).await else {
            // The caller whose turn it is may have stopped polling, and another have stored a value.
            let found = self.get(key).await.ok().flatten();
            return found.map(|entry| Some(entry.value)).ok_or(LoadError::Timeout);
        };
        let (loaded, _) = match joined {
            Ok(answer) => answer,
            Err(fetcher) => {
                let load = async {
                    match loader().await {
                        // Copied, because the cache counts a value's length, and not its buffer's.
                        Ok(value) => Ok(value.map(|it| Bytes::copy_from_slice(it.as_ref()))),
                        Err(error) => Err(LoadOutcome::Failed(shortened(error.to_string()))),
                    }
                };
                let answer = match timeout_at(deadline, self.claim(key, &fetcher)).await {
                    // Those who came later have time left, and one of them goes on.
                    Err(_) => return Err(LoadError::Timeout),
                    Ok(Err(answer)) => answer,
                    Ok(Ok(claim)) => claim.load(ttl, load).await,
                };
                fetcher.publish(answer)
            }
        };
        loaded
    }

    /// Gets the right to load the key. `Err` has the result if there is nothing left to load: the
    /// key has a value, another node's load has ended, or the shard does not answer.
    async fn claim<'a>(
        &'a self,
        key: &'a str,
        fetcher: &Fetcher<'_, SharedLoad>,
    ) -> Result<HeldClaim<'a>, SharedLoad> {
        let failed = |error: Error| (Err(error.into()), AppliesTo::All);
        let mut awaited = None;
        let mut retries = Backoff::PEER.retries(self.0.remotes.actors().env().random());
        loop {
            let asked = self.0.near.stamp(key);
            match self.call(key, Operation::Claim(self.0.me, awaited)).await.map_err(failed)? {
                CacheReply::Claimed(ClaimReply::Granted(claim_id)) => {
                    return Ok(HeldClaim { cache: self, key, claim_id, asked });
                }
                CacheReply::Claimed(ClaimReply::Wait(claim_id)) => awaited = awaited.or(claim_id),
                CacheReply::Claimed(ClaimReply::Ended(outcome)) => {
                    return Err((outcome.into_result(), AppliesTo::AsOf(asked)));
                }
                CacheReply::Found(item, term) => {
                    let entry = self.receive(key, asked, item, term).map_err(failed)?;
                    return Err((Ok(entry.map(|it| it.value)), AppliesTo::AsOf(asked)));
                }
                _ => return Err(failed(Error::unexpected_reply())),
            }
            // This node is told when the other's load ends. It also asks again, in case that message
            // is lost, or the loader or the shard's leader has died.
            let _ = timeout(retries.next_delay(), fetcher.wake.notified()).await;
        }
    }

    fn receive(
        &self,
        key: &str,
        asked: ReadStamp,
        item: Option<WireItem>,
        term: Term,
    ) -> Result<Option<Entry>, Error> {
        let Some(item) = item else { return Ok(None) };
        let ttl = item.ttl;
        let entry = expand(item)?;
        self.0.near.keep(key, asked, entry.clone(), ttl, term);
        Ok(Some(entry))
    }
}

/// The right to load a key. If it is dropped before its end, the shard is told to let another load.
struct HeldClaim<'a> {
    cache: &'a Cache,
    key: &'a str,
    claim_id: ClaimId,
    /// From before the loader began.
    asked: ReadStamp,
}

impl HeldClaim<'_> {
    async fn load(
        self,
        ttl: Option<Duration>,
        loader: impl Future<Output = Result<Option<Bytes>, LoadOutcome>>,
    ) -> SharedLoad {
        let shared = &*self.cache.0;
        shared.near.loads_begun.fetch_add(1, Relaxed);
        let loader = timeout(shared.load_timeout, AssertUnwindSafe(loader).catch_unwind());
        let loaded = tokio::select! {
            biased;
            loaded = loader => match loaded {
                Ok(Ok(loaded)) => loaded,
                Ok(Err(panic)) => Err(LoadOutcome::of_panic(&*panic)),
                Err(_) => Err(LoadOutcome::Timeout),
            },
            never = self.keep_alive() => match never {},
        };
        shared.near.loads_failed.fetch_add(loaded.is_err().into(), Relaxed);
        let answer = match loaded {
            Ok(Some(value)) => self.store(value, ttl).await,
            Ok(None) => self.end(LoadOutcome::Absent).await,
            Err(outcome) => self.end(outcome).await,
        };
        // The claim has ended, so there is nothing to release.
        std::mem::forget(self);
        answer
    }

    /// If the claim is lost the load goes on, for the sake of its own caller.
    async fn keep_alive(&self) -> Infallible {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            let renewed = self.cache.call(self.key, Operation::Renew(self.claim_id)).await;
            if matches!(renewed, Ok(CacheReply::Held(false))) {
                return std::future::pending().await;
            }
        }
    }

    async fn store(&self, value: Bytes, ttl: Option<Duration>) -> SharedLoad {
        let Self { cache, key, claim_id, .. } = *self;
        let asked = cache.0.near.stamp(key);
        match cache.write(key, value.clone(), ttl, Condition::Claimed(cache.0.me, claim_id)).await {
            Ok(version) => {
                let entry = Entry { value: value.clone(), version };
                cache.0.near.keep(key, asked, entry, ttl, version.term);
                (Ok(Some(value)), AppliesTo::AsOf(asked))
            }
            Err(Error::Conflict { current: Some(newer) }) => {
                (Ok(Some(newer.value)), AppliesTo::AsOf(asked))
            }
            Err(Error::ValueTooLarge { bytes, limit }) => {
                self.end(LoadOutcome::TooLarge { bytes, limit }).await
            }
            // Not stored, so it is good only for those who came before it was loaded.
            Err(_) => (Ok(Some(value)), AppliesTo::AsOf(self.asked)),
        }
    }

    async fn end(&self, outcome: LoadOutcome) -> SharedLoad {
        let asked = self.cache.0.near.stamp(self.key);
        let release = Operation::Release(self.claim_id, Some(outcome.clone()));
        let applies_to = match self.cache.call(self.key, release).await {
            Ok(CacheReply::Held(true)) => AppliesTo::AsOf(asked),
            _ if outcome == LoadOutcome::Absent => AppliesTo::AsOf(self.asked),
            _ => AppliesTo::Nobody,
        };
        (outcome.into_result(), applies_to)
    }
}

impl Drop for HeldClaim<'_> {
    fn drop(&mut self) {
        self.cache.tell(self.key, Operation::Release(self.claim_id, None));
    }
}

impl LoadOutcome {
    fn of_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        Self::Panicked(shortened(match Exit::from_panic(payload) {
            Exit::Panicked(message) => message,
            other => other.to_string(),
        }))
    }

    fn into_result(self) -> Result<Option<Bytes>, LoadError> {
        match self {
            Self::Absent => Ok(None),
            Self::Failed(text) => Err(LoadError::Failed(text)),
            Self::Panicked(text) => Err(LoadError::Panicked(text)),
            Self::Timeout => Err(LoadError::Timeout),
            Self::TooLarge { bytes, limit } => Err(Error::ValueTooLarge { bytes, limit }.into()),
        }
    }
}

fn shortened(text: String) -> String {
    text[..text.floor_char_boundary(TEXT_BYTES_MAX)].to_owned()
}
