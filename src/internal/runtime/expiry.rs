//! Lets old request keys, and services' old records, go, by the shard's own [`ShardClock`].
//!
//! Requests are kept in generations. A new one begins when the present one is as old as the
//! retention, and the one before last is then deleted; so a key lasts one to two retentions.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    ServiceHost, ShardRuntime, Timeline,
    records::{KeyClass, KeyGeneration, ShardClock},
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

/// `key_retentions` are by [`KeyClass`].
pub(super) async fn run(
    shard: &ShardRuntime,
    key_retentions: [Duration; 2],
    hosts: &[Arc<dyn ServiceHost>],
) -> Result<(), Failure> {
    let classes = [KeyClass::Internal, KeyClass::Caller];
    // Everything before these has been deleted, and need not be stepped over again.
    let mut requests_from = classes.map(|class| class.key(0, &[]));
    let mut cursors = vec![Vec::new(); hosts.len()];
    // Shards take turns, so that they do not all delete at once.
    sleep(Duration::from_millis(shard.env().random() % CLOCK_INTERVAL.as_millis() as u64)).await;
    loop {
        sleep(CLOCK_INTERVAL).await;
        let mut clock = ShardClock { elapsed: shard.now(Timeline::Elapsed), ..*shard.clock.lock() };
        let mut has_any = false;
        for class in classes {
            let from = &mut requests_from[class as usize];
            let generation = &mut clock.generations[class as usize];
            let kept = class.key(generation.number.saturating_sub(1), &[]);
            if *from < kept {
                delete_in_steps(&shard.lease, Table::Requests, from, &kept, &|_| true, &|_, _| {})
                    .await?;
                *from = kept;
            }
            let state = shard.lease.state();
            let first =
                state.range(Table::Requests, from, &[class as u8 + 1], 0).map_err(unreadable)?;
            has_any |= !first.is_empty();
            let age = Duration::from_millis(
                shard.now(Timeline::Elapsed).saturating_sub(generation.began),
            );
            if !first.is_empty()
                && age >= key_retentions[class as usize].saturating_add(CLOCK_INTERVAL)
            {
                generation.number += 1;
            }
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

/// A clock that does not commit is merely behind.
async fn write_clock(shard: &ShardRuntime, mut clock: ShardClock) {
    let before = *shard.clock.lock();
    clock.elapsed = shard.now(Timeline::Elapsed);
    for (KeyGeneration { number, began }, before) in
        clock.generations.iter_mut().zip(before.generations)
    {
        *began = if *number == before.number { before.began } else { clock.elapsed };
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
            // It fails only while the shard has no room for it.
            while lease.commit(writes.clone()).await.is_err() {
                sleep(CLOCK_INTERVAL).await;
            }
            writes = Writes::default();
            sleep(STEP_INTERVAL).await;
        }
        if is_done {
            return Ok(!page.is_empty());
        }
        tokio::task::yield_now().await;
    }
}
