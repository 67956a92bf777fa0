//! Lets old request keys, and services' old records, go, by the shard's own [`ShardClock`].
//!
//! Requests are kept in generations. A new one begins when the present one is as old as the
//! retention, and the one before last is then deleted; so a key lasts one to two retentions.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    ServiceHost, ShardRuntime, Timeline,
    records::{ShardClock, request_key},
    unreadable,
};
use crate::{
    actor::Failure,
    codec::cbor::Record,
    shard::{Lease, Table, Writes, after},
};

/// How often a shard that has something to expire writes its clock. It is also the allowance for
/// the time that a new generation takes to commit.
const CLOCK_INTERVAL: Duration = Duration::from_secs(5);

/// The same, if only timers on the elapsed time wait, as the retentions of workflows do for days. A failover loses this much of
/// the time that has elapsed, so they are kept that much longer.
const SLOW_CLOCK_INTERVAL_MS: u64 = 30_000;

/// Deletions go through the log in steps of this size, with a pause that leaves room for traffic.
const STEP_BYTES: usize = 32 * 1024;
const STEP_INTERVAL: Duration = Duration::from_millis(20);

pub(super) async fn run(
    shard: &ShardRuntime,
    key_retention: Duration,
    hosts: &[Arc<dyn ServiceHost>],
) -> Result<(), Failure> {
    // Everything before this has been deleted, and need not be stepped over again.
    let mut requests_from = Vec::new();
    let mut cursors = vec![Vec::new(); hosts.len()];
    // Shards take turns, so that they do not all delete at once.
    sleep(Duration::from_millis(shard.env().random() % CLOCK_INTERVAL.as_millis() as u64)).await;
    loop {
        sleep(CLOCK_INTERVAL).await;
        let mut clock = *shard.clock.lock();
        let generation = clock.generation();
        let kept = request_key(generation.number.saturating_sub(1), &[]);
        if requests_from < kept {
            let from = &mut requests_from;
            delete_in_steps(&shard.lease, Table::Requests, from, &kept, &|_| true, &|_, _| {})
                .await?;
            requests_from = kept;
        }
        let first = shard.lease.state().scan(Table::Requests, &requests_from, 0);
        let mut has_any = !first.map_err(unreadable)?.is_empty();
        let age =
            Duration::from_millis(shard.now(Timeline::Elapsed).saturating_sub(generation.began));
        if has_any && age >= key_retention.saturating_add(CLOCK_INTERVAL) {
            generation.number += 1;
        }
        for (host, cursor) in hosts.iter().zip(&mut cursors) {
            has_any |= host.expire(shard, cursor).await?;
        }
        let has_timers = shard.timers(Timeline::Elapsed).is_any_set();
        let unwritten = shard.now(Timeline::Elapsed).saturating_sub(shard.clock.lock().elapsed);
        if has_any || (has_timers && unwritten >= SLOW_CLOCK_INTERVAL_MS) {
            write_clock(shard, clock).await;
        } else if !has_timers {
            shard.forget_idle_time();
        }
    }
}

/// Of the records under the keys that nodes make up.
pub(super) async fn expire_calls(shard: &ShardRuntime, retention: Duration) {
    loop {
        sleep(CLOCK_INTERVAL).await;
        let visible = shard.replies.visible();
        shard.recent_replies.lock().forget(visible);
        let unused = {
            let mut records = shard.call_records.lock();
            records.forget_replies(visible);
            records.expire(retention, shard.replies.next_submission())
        };
        for cells in unused.chunks(STEP_BYTES / 16) {
            let mut writes = Writes::default();
            cells.iter().for_each(|cell| writes.delete(Table::Calls, &cell.to_be_bytes()));
            commit_step(&shard.lease, writes).await;
        }
    }
}

async fn commit_step(lease: &Lease, writes: Writes) {
    // It fails only while the shard has no room for it.
    while lease.commit(writes.clone()).await.is_err() {
        sleep(CLOCK_INTERVAL).await;
    }
    sleep(STEP_INTERVAL).await;
}

/// A clock that does not commit is merely behind.
async fn write_clock(shard: &ShardRuntime, mut clock: ShardClock) {
    clock.elapsed = shard.now(Timeline::Elapsed);
    if clock.generation().number != shard.clock.lock().generation().number {
        clock.generation().began = clock.elapsed;
    }
    let mut writes = Writes::default();
    writes.put(Table::Clock, &[], clock.to_record());
    if shard.lease.commit(writes).await.is_ok() {
        *shard.clock.lock() = clock;
    }
}

/// Deletes the records of `table` from `from` up to `to`, as long as `is_old` says so. `note` adds
/// to each step, given its last key. Returns whether a record was left.
pub(crate) async fn delete_in_steps(
    lease: &Lease,
    table: Table,
    from: &mut Vec<u8>,
    to: &[u8],
    is_old: &(dyn Fn(&[u8]) -> bool + Sync),
    note: &(dyn Fn(&[u8], &mut Writes) + Sync),
) -> Result<bool, Failure> {
    let mut writes = Writes::default();
    let mut last = None;
    loop {
        let page = lease.state().range(table, from, to, STEP_BYTES).map_err(unreadable)?;
        let old = page.iter().take_while(|(_, record)| is_old(record)).count();
        for (key, _) in &page[..old] {
            writes.delete(table, key);
            last = Some(key.clone());
            *from = after(key);
        }
        let is_done = old < page.len() || page.is_empty();
        if let Some(last) = last.take_if(|_| is_done || writes.bytes() >= STEP_BYTES) {
            note(&last, &mut writes);
            commit_step(lease, std::mem::take(&mut writes)).await;
        }
        if is_done {
            return Ok(!page.is_empty());
        }
        tokio::task::yield_now().await;
    }
}
