//! Sends a shard's messages to the shards of their targets.
//!
//! A message commits into the outbox with the transaction that sent it. It is deleted there once
//! the target shard has acknowledged that it is in its [inbox](super::inbox).

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use parking_lot::Mutex;

use super::{
    DurableMessage, OwnerId, ServiceClient, ShardRuntime, WriteStamp, inbox::MessageBatch,
    records::shard_key, unreadable,
};
use crate::{
    actor::Failure,
    codec::cbor::Record,
    collections::VecMap,
    ids::ShardId,
    remote::Place,
    shard::{Lease, State, Table, Writes, after, prefix_end},
};

const BATCH_BYTES: usize = 128 * 1024;

/// Target shards that one shard sends to at once.
const TARGETS_AT_ONCE: usize = 16;

const HOLD_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Counts and queues the messages that earlier terms left in the outbox and the inbox.
pub(super) async fn resume(shard: &ShardRuntime, at_open: State) -> Result<(), Failure> {
    for (table, count) in [(Table::Outbox, &shard.in_outbox), (Table::Inbox, &shard.in_inbox)] {
        let mut from = Vec::new();
        while let page = at_open.scan(table, &from, BATCH_BYTES).map_err(unreadable)?
            && let Some((last, _)) = page.last()
        {
            from = after(last);
            count.fetch_add(page.len() as i64, Relaxed);
            for (key, _) in &page {
                match (table, key.first_chunk()) {
                    (Table::Outbox, Some(&to)) => {
                        shard.to_send.push(ShardId(u16::from_be_bytes(to)));
                    }
                    _ => shard
                        .wake(OwnerId::parse(key).ok_or_else(|| unreadable("a message's key"))?),
                }
            }
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

pub(super) async fn send(shard: &ShardRuntime, inbox_client: &ServiceClient) -> Infallible {
    // For each target, the key up to which the outbox has been deleted.
    let sent_until = &Mutex::new(VecMap::new());
    let lease = &shard.lease;
    let send_all = |to| async move {
        let prefix = shard_key(to);
        loop {
            lease.settled().await.ok()?;
            let from = sent_until.lock().get(&to).cloned().unwrap_or_else(|| prefix.to_vec());
            let page = lease.state().range(Table::Outbox, &from, &prefix_end(&prefix), BATCH_BYTES);
            let page = page.map_err(unreadable).ok()?;
            // Otherwise the page may have a successor's messages, which a backup's hold keeps back.
            if !lease.is_held() {
                return None;
            }
            let Some((last, _)) = page.last() else { return Some(()) };
            let mut batch = MessageBatch { from: lease.shard(), messages: Vec::new() };
            let mut deletions = Writes::default();
            for (key, record) in &page {
                let message = DurableMessage::from_record(record).map_err(unreadable).ok()?;
                batch.messages.push((WriteStamp::at_end_of(key)?, message));
                deletions.delete(Table::Outbox, key);
            }
            wait_for_backup(lease).await;
            inbox_client.ask::<()>(Place::Shard(to), &batch).await.ok()?;
            wait_for_backup(lease).await;
            lease.commit(deletions).await.ok()?;
            shard.in_outbox.fetch_sub(page.len() as i64, Relaxed);
            sent_until.lock().insert(to, after(last));
        }
    };
    shard.to_send.run(shard.env(), TARGETS_AT_ONCE, send_all).await
}

/// See [`Lease::is_on_hold`].
async fn wait_for_backup(lease: &Lease) {
    while lease.is_on_hold() {
        tokio::time::sleep(HOLD_POLL_INTERVAL).await;
    }
}
