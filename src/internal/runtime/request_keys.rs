//! Detects a request that comes again, and finds its first reply.
//!
//! Every durable call has an *internal* key, which its node made up for its own retries, and may
//! have the application's idempotency key too. The reply is recorded under the key in the entry
//! that applies the request. `call_records.rs` has the records under internal keys.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    OwnerId, ShardRuntime,
    call_records::CallKey,
    read_record,
    records::{RecordedReply, request_key},
};
use crate::{
    actor::{Failure, Reason},
    codec::{cbor::Record, value},
    remote::{Envelope, RequestKey},
    shard::{Table, Writes},
};

/// Tells the attempts of one call from all other calls.
pub(crate) struct RequestId(pub(super) Key);

pub(super) enum Key {
    Internal(CallKey),
    Idempotency(IdempotencyKey),
}

pub(super) struct IdempotencyKey {
    /// With its owner in front.
    key: Vec<u8>,
    fingerprint: u64,
}

impl RequestId {
    /// Under the caller's idempotency key if there is one, and otherwise under the internal key.
    pub(crate) fn of(envelope: &Envelope, owner: &OwnerId) -> Option<Self> {
        let internal = || Some(Self::internal(envelope.request.as_ref()?, owner));
        Self::keyed(envelope, owner).or_else(internal)
    }

    /// Under the key that the calling node made up.
    pub(crate) fn internal(request: &RequestKey, owner: &OwnerId) -> Self {
        let &RequestKey { caller, number, finished_below, .. } = request;
        Self(Key::Internal(CallKey { caller, number, finished_below, owner: owner.hash() }))
    }

    /// Under the caller's idempotency key, which holds for one owner.
    pub(crate) fn keyed(envelope: &Envelope, owner: &OwnerId) -> Option<Self> {
        let key = owner.key(envelope.request.as_ref()?.key.as_ref()?.as_bytes());
        let fingerprint = fingerprint(&envelope.name, &envelope.body);
        Some(Self(Key::Idempotency(IdempotencyKey { key, fingerprint })))
    }
}

impl IdempotencyKey {
    pub(super) fn write(&self, reply: &Bytes, shard: &ShardRuntime, writes: &mut Writes) {
        let generation = shard.clock.lock().generation().number;
        let recorded = RecordedReply { fingerprint: self.fingerprint, reply: reply.clone() };
        writes.put(Table::Requests, &request_key(generation, &self.key), recorded.to_record());
    }

    /// See [`Transaction::find_duplicate`](super::Transaction::find_duplicate).
    pub(super) fn find_duplicate(
        &self,
        older_fingerprint: &dyn Fn(&ShardRuntime) -> Option<u64>,
        shard: &ShardRuntime,
    ) -> Result<Option<Bytes>, Failure> {
        let Some(first) = self.find(shard)? else { return Ok(None) };
        let is_same = first.fingerprint == self.fingerprint
            || Some(first.fingerprint) == older_fingerprint(shard);
        if is_same { Ok(Some(first.reply)) } else { Err(Failure::NotDelivered(Reason::KeyReused)) }
    }

    fn find(&self, shard: &ShardRuntime) -> Result<Option<RecordedReply>, Failure> {
        if let Some(recent) = shard.recent_replies.lock().find(&self.key) {
            return Ok(Some(recent));
        }
        let present = shard.clock.lock().generation().number;
        let stored = shard.lease.state();
        let read = |it| read_record(&stored, Table::Requests, &request_key(it, &self.key));
        (present.saturating_sub(1)..=present).rev().find_map(|it| read(it).transpose()).transpose()
    }
}

/// The same for equal requests.
pub(crate) fn fingerprint(name: &str, body: &[u8]) -> u64 {
    let content = value::fingerprint(body).map(u64::to_be_bytes);
    xxh3_64_with_seed(content.as_ref().map_or(body, |it| it), xxh3_64(name.as_bytes()))
}

/// A shard's replies under idempotency keys that have been submitted, and may not show in the store.
#[derive(Default)]
pub(super) struct RecentReplies {
    /// By a hash of the key, which is seldom that of another. Each has its submission's number.
    replies: BTreeMap<(u64, u64), (Vec<u8>, RecordedReply)>,
    order: VecDeque<(u64, u64)>,
}

impl RecentReplies {
    fn find(&self, key: &[u8]) -> Option<RecordedReply> {
        let hash = xxh3_64(key);
        let mut alike = self.replies.range((hash, 0)..=(hash, u64::MAX));
        alike.find(|(_, it)| it.0 == key).map(|(_, (_, recorded))| recorded.clone())
    }

    pub(super) fn remember(&mut self, submission: u64, request: IdempotencyKey, reply: Bytes) {
        let IdempotencyKey { key, fingerprint } = request;
        let place = (xxh3_64(&key), submission);
        self.order.push_back(place);
        self.replies.insert(place, (key, RecordedReply { fingerprint, reply }));
    }

    /// The submissions up to `visible` show in the store.
    pub(super) fn forget(&mut self, visible: u64) {
        while let Some(place) = self.order.pop_front_if(|(_, submission)| *submission <= visible) {
            self.replies.remove(&place);
        }
    }
}
