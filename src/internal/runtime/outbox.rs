//! Sends a shard's messages to the shards of their targets.
//!
//! A message commits into the outbox with the transaction that sent it. It is deleted there once
//! the target shard has acknowledged that it is in its [inbox](super::inbox).

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use super::{
    DurableMessage, ServiceClient, ShardRuntime, WriteStamp, inbox::MessageBatch, pressure,
    records::shard_key, transaction::ROOM_POLL_INTERVAL, unreadable,
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    shard::{Lease, Table, Writes, prefix_end},
};

const BATCH_BYTES: usize = 256 * 1024;

const HOLD_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) async fn send(shard: &ShardRuntime, inbox_client: &ServiceClient) -> Infallible {
    let lease = &shard.lease;
    let send_all = |to| async move {
        let prefix = shard_key(to);
        loop {
            let Some(first) = shard.backlog.lock().outbox.first(&to) else { return Some(()) };
            lease.settled().await.ok()?;
            let from = first.after(&prefix);
            let page = lease.state().range(Table::Outbox, &from, &prefix_end(&prefix), BATCH_BYTES);
            let page = page.map_err(unreadable).ok()?;
            if page.is_empty() {
                return None;
            }
            let mut batch =
                MessageBatch { from: lease.shard(), messages: Vec::new(), asks: Vec::new() };
            let mut deletions = Writes::default();
            for (key, record) in &page {
                let message = DurableMessage::from_record(record).map_err(unreadable).ok()?;
                batch.messages.push((WriteStamp::at_end_of(key)?, message));
                deletions.delete(Table::Outbox, key);
            }
            wait_for_backup(lease).await;
            pressure::exchange(shard, inbox_client, to, &batch).await?;
            loop {
                wait_for_backup(lease).await;
                match lease.commit(deletions.clone()).await {
                    Err(Failure::NotDelivered(Reason::MailboxFull)) => {
                        sleep(ROOM_POLL_INTERVAL).await
                    }
                    committed => break committed.ok()?,
                }
            }
            let mut backlog = shard.backlog.lock();
            for (stamp, message) in &batch.messages {
                backlog.outbox.remove(&to, *stamp, message.depth());
                backlog.outbox_by_target.remove(&message.target(), *stamp, message.depth());
            }
            shard.pressure_eased.notify_waiters();
        }
    };
    // All at once, so that shards that do not answer hold up no other.
    shard.to_send.run(shard.env(), shard.shard_count().into(), send_all).await
}

/// See [`Lease::is_on_hold`].
async fn wait_for_backup(lease: &Lease) {
    while lease.is_on_hold() {
        sleep(HOLD_POLL_INTERVAL).await;
    }
}
