//! Counts the messages that wait on a shard, for each target.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    DurableMessage, OwnerId, ShardRuntime, WriteStamp, parked::ParkedPairs, pressure::Reports,
    records::Stall, unreadable,
};
use crate::{
    codec::cbor::Record,
    ids::ShardId,
    shard::{State, Table, after},
};

/// What a message counts for in every limit beside its bytes, so that small ones are bounded too.
const MESSAGE_WEIGHT: u64 = 1024;

const PAGE_BYTES: usize = 128 * 1024;

/// Some messages that wait.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Depth {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    /// The cluster's time, in milliseconds, when the first was sent, or the one before it.
    pub(crate) oldest: Option<u64>,
}

impl Depth {
    pub(super) fn weight(self) -> u64 {
        self.bytes + self.messages * MESSAGE_WEIGHT
    }

    pub(super) fn add(&mut self, more: Self) {
        self.messages += more.messages;
        self.bytes += more.bytes;
        self.oldest = self.oldest.into_iter().chain(more.oldest).min();
    }

    pub(super) fn remove_first(&mut self, first: Self) {
        self.messages = self.messages.saturating_sub(first.messages);
        self.bytes = self.bytes.saturating_sub(first.bytes);
        self.oldest = first.oldest.or(self.oldest);
    }
}

/// The messages that wait on some shards.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MessageBacklog {
    pub(crate) outbox: Depth,
    pub(crate) inbox: Depth,
    pub(crate) parked: Depth,
}

/// For each key, a queue of messages that leave in the order of their stamps.
pub(super) struct Queues<K> {
    /// With a stamp before which the queue has no message, so that reads skip what was deleted.
    by_key: BTreeMap<K, (WriteStamp, Depth)>,
    total_weight: u64,
}

impl<K> Default for Queues<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), total_weight: 0 }
    }
}

impl<K: Ord + Clone> Queues<K> {
    pub(super) fn add(&mut self, key: &K, stamp: WriteStamp, message: Depth) {
        let (first, depth) = self.by_key.entry(key.clone()).or_insert((stamp, Depth::default()));
        *first = stamp.min(*first);
        depth.add(message);
        self.total_weight += message.weight();
    }

    pub(super) fn remove(&mut self, key: &K, stamp: WriteStamp, message: Depth) {
        let (first, depth) = self.by_key.get_mut(key).expect("a message that leaves was counted");
        assert!(*first <= stamp, "messages leave once, and in order");
        *first = stamp.next();
        depth.remove_first(message);
        self.total_weight = self.total_weight.saturating_sub(message.weight());
        if depth.messages == 0 {
            self.by_key.remove(key);
        }
    }

    /// Where to read the queue from, unless it is empty.
    pub(super) fn first(&self, key: &K) -> Option<WriteStamp> {
        self.by_key.get(key).map(|(first, _)| *first)
    }

    pub(super) fn weight(&self, key: &K) -> u64 {
        self.by_key.get(key).map_or(0, |(_, depth)| depth.weight())
    }

    pub(super) fn total_weight(&self) -> u64 {
        self.total_weight
    }

    /// The queues that are not empty.
    pub(super) fn count(&self) -> usize {
        self.by_key.len()
    }

    fn add_to(&self, sum: &mut Depth) {
        self.by_key.values().for_each(|(_, depth)| sum.add(*depth));
    }
}

/// What has been submitted, whether or not the store shows it yet.
#[derive(Default)]
pub(super) struct Backlog {
    pub(super) outbox: Queues<ShardId>,
    pub(super) outbox_by_target: Queues<OwnerId>,
    pub(super) inbox: Queues<OwnerId>,
    pub(super) parked: ParkedPairs,
    /// What other shards have said of their own.
    pub(super) reports: Reports,
}

impl Backlog {
    pub(super) fn add_to_outbox(
        &mut self,
        shard: ShardId,
        to: &OwnerId,
        stamp: WriteStamp,
        message: Depth,
    ) {
        self.outbox.add(&shard, stamp, message);
        self.outbox_by_target.add(to, stamp, message);
    }

    pub(super) fn add_to(&self, sum: &mut MessageBacklog) {
        self.outbox.add_to(&mut sum.outbox);
        self.inbox.add_to(&mut sum.inbox);
        self.parked.add_to(&mut sum.parked);
    }
}

/// Counts what earlier terms have left in `table`, and queues the work on it.
pub(super) async fn count_stored(shard: &ShardRuntime, at_open: &State, table: Table) {
    let mut from = Vec::new();
    // A read that fails ends the lease.
    while let Ok(page) = at_open.scan(table, &from, PAGE_BYTES).map_err(unreadable)
        && let Some((last, _)) = page.last()
    {
        from = after(last);
        page.iter().for_each(|(key, record)| _ = count(shard, table, key, record));
        tokio::task::yield_now().await;
    }
    if table == Table::Inbox {
        shard.inbox_counted.cancel();
        shard.backlog.lock().inbox.by_key.keys().for_each(|owner| shard.wake(owner.clone()));
    }
}

/// Resolves once the messages that earlier terms have left for `owner` are counted. Most have none.
pub(super) async fn until_counted(shard: &ShardRuntime, owner: &OwnerId) {
    if !shard.inbox_counted.is_cancelled() {
        let prefix = owner.key(&[]);
        let own_term = WriteStamp(shard.lease.term().0, 0, 0).after(&prefix);
        let earlier = shard.lease.state().range(Table::Inbox, &prefix, &own_term, 0);
        if !earlier.is_ok_and(|it| it.is_empty()) {
            shard.inbox_counted.cancelled().await;
        }
    }
}

fn count(shard: &ShardRuntime, table: Table, key: &[u8], record: &[u8]) -> Option<()> {
    if table == Table::Stalls {
        let stall = Stall::from_record(record).map_err(unreadable).ok()?;
        shard.backlog.lock().parked.restore(&stall);
        return Some(());
    }
    let stamp = WriteStamp::at_end_of(key)?;
    // One that cannot be read counts too, so that none passes it.
    let message = DurableMessage::from_record(record).map_err(unreadable).ok();
    let depth =
        message.as_ref().map_or(Depth { messages: 1, ..Depth::default() }, DurableMessage::depth);
    if table == Table::Outbox {
        let to = ShardId(u16::from_be_bytes(*key.first_chunk()?));
        let target = message.map(|it| it.target()).unwrap_or_default();
        shard.backlog.lock().add_to_outbox(to, &target, stamp, depth);
        shard.to_send.push(to);
    } else {
        shard.backlog.lock().inbox.add(&OwnerId::parse(key)?, stamp, depth);
    }
    Some(())
}
