//! Detects a request that comes again, and finds its first reply.
//!
//! Every durable call has an *internal* key, which its node made up for its own retries, and may
//! have the application's idempotency key too. The reply is recorded under the key in the entry
//! that applies the request.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::Ordering::SeqCst,
};

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    OwnerId, ShardRuntime, read_record,
    records::{KeyClass, RecordedReply},
    unreadable,
};
use crate::{
    actor::{Failure, Reason},
    codec::{cbor::Record, value},
    remote::{Envelope, RequestKey, Responder},
    shard::{Table, Writes, after},
};

/// Tells the attempts of one call from all other calls.
pub(crate) struct RequestId {
    class: KeyClass,
    key: Bytes,
    fingerprint: u64,
    attempt: EarlierAttempts,
}

/// What is known of other attempts under a request's key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EarlierAttempts {
    /// It came straight to the term that it was sent to. So only a repeat can have been handled
    /// before it, and only in that term.
    First,
    Repeat,
    Unknown,
}

/// An internal key is the calling node, a hash of the owner, and from here on the number.
const NUMBER_AT: usize = 16;

impl RequestId {
    /// Under the caller's idempotency key if there is one, and otherwise under the internal key.
    pub(crate) fn of(envelope: &Envelope, owner: &OwnerId) -> Option<Self> {
        let internal = || Some(Self::internal(envelope.request.as_ref()?, owner));
        Self::keyed(envelope, owner).or_else(internal)
    }

    /// Under the key that the calling node made up.
    pub(crate) fn internal(
        RequestKey { caller, number, is_repeat, .. }: &RequestKey,
        owner: &OwnerId,
    ) -> Self {
        let owner_hash = xxh3_64_with_seed(owner.key.as_bytes(), xxh3_64(owner.kind.as_bytes()));
        let key = [*caller, owner_hash, *number].map(u64::to_be_bytes).concat().into();
        let attempt = if *is_repeat { EarlierAttempts::Repeat } else { EarlierAttempts::Unknown };
        Self { class: KeyClass::Internal, key, fingerprint: 0, attempt }
    }

    /// For an internal key, whose call has come by `responder`.
    pub(crate) fn brought_by(self, responder: &Responder) -> Self {
        let is_first = self.attempt == EarlierAttempts::Unknown && !responder.is_relayed();
        if is_first { Self { attempt: EarlierAttempts::First, ..self } } else { self }
    }

    /// Under the caller's idempotency key, which holds for one owner.
    pub(crate) fn keyed(envelope: &Envelope, owner: &OwnerId) -> Option<Self> {
        let key = owner.key(envelope.request.as_ref()?.key.as_ref()?.as_bytes()).into();
        let fingerprint = fingerprint(&envelope.name, &envelope.body);
        Some(Self { class: KeyClass::Caller, key, fingerprint, attempt: EarlierAttempts::Unknown })
    }

    /// The generations that may have it, the present one first.
    fn generations(&self, shard: &ShardRuntime) -> impl Iterator<Item = u64> + use<> {
        let present = shard.clock.lock().generations[self.class as usize].number;
        (present.saturating_sub(1)..=present).rev()
    }

    pub(super) fn write(&self, reply: &Bytes, shard: &ShardRuntime, writes: &mut Writes) {
        let generation = shard.clock.lock().generations[self.class as usize].number;
        if self.attempt == EarlierAttempts::Repeat {
            shard.repeats_before.fetch_max(generation + 1, SeqCst);
        }
        let recorded = RecordedReply { fingerprint: self.fingerprint, reply: reply.clone() };
        writes.put(Table::Requests, &self.class.key(generation, &self.key), recorded.to_record());
    }
}

/// The same for equal requests.
pub(crate) fn fingerprint(name: &str, body: &[u8]) -> u64 {
    let content = value::fingerprint(body).map(u64::to_be_bytes);
    xxh3_64_with_seed(content.as_ref().map_or(body, |it| it), xxh3_64(name.as_bytes()))
}

/// One writer's recorded replies that have been submitted, and may not show in the store yet.
#[derive(Default)]
pub(super) struct RecentReplies {
    replies: BTreeMap<Bytes, RecordedReply>,
    /// With the number of each one's submission.
    order: VecDeque<(u64, Bytes)>,
}

impl RecentReplies {
    /// See [`Transaction::find_duplicate`](super::Transaction::find_duplicate).
    pub(super) fn find_duplicate(
        &mut self,
        request: &RequestId,
        older_fingerprint: &dyn Fn(&ShardRuntime) -> Option<u64>,
        shard: &ShardRuntime,
    ) -> Result<Option<Bytes>, Failure> {
        let Some(first) = self.find(request, shard)? else { return Ok(None) };
        let is_same = first.fingerprint == request.fingerprint
            || Some(first.fingerprint) == older_fingerprint(shard);
        if is_same { Ok(Some(first.reply)) } else { Err(Failure::NotDelivered(Reason::KeyReused)) }
    }

    fn find(
        &mut self,
        request: &RequestId,
        shard: &ShardRuntime,
    ) -> Result<Option<RecordedReply>, Failure> {
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Deduplication) {
            return Ok(None);
        }
        let visible = shard.replies.visible();
        while let Some((_, key)) = self.order.pop_front_if(|(number, _)| *number <= visible) {
            self.replies.remove(&key);
        }
        if let Some(recorded) = self.replies.get(&request.key) {
            return Ok(Some(recorded.clone()));
        }
        let repeats_before = shard.repeats_before.load(SeqCst);
        request
            .generations(shard)
            .filter(|it| request.attempt != EarlierAttempts::First || *it < repeats_before)
            .find_map(|it| {
                let stored = shard.lease.state();
                read_record(&stored, Table::Requests, &request.class.key(it, &request.key))
                    .transpose()
            })
            .transpose()
    }

    /// Whether the same node has had a later request to this owner recorded.
    pub(super) fn is_overtaken(
        &self,
        internal: &RequestId,
        shard: &ShardRuntime,
    ) -> Result<bool, Failure> {
        let from = Bytes::from(after(&internal.key));
        let to = Bytes::from([&internal.key[..NUMBER_AT], &[u8::MAX; 9]].concat());
        let generations = internal.generations(shard);
        let stored = shard.lease.state();
        for generation in generations {
            let [from, to] = [&from, &to].map(|key| KeyClass::Internal.key(generation, key));
            if !stored.range(Table::Requests, &from, &to, 0).map_err(unreadable)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(self.replies.range(from..to).next().is_some())
    }

    pub(super) fn remember(&mut self, submission: u64, request: RequestId, reply: Bytes) {
        self.order.push_back((submission, request.key.clone()));
        self.replies.insert(request.key, RecordedReply { fingerprint: request.fingerprint, reply });
    }
}
