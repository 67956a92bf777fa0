//! Lets old request keys and old feed records go, by the shard's own [`Clock`].
//!
//! Requests are kept in generations. A new one begins when the present one is as old as the
//! retention, and the one before last is then deleted; so a key lasts one to two retentions.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    ledger::{Ledger, unreadable},
    records::{Class, Clock, Generation, Published, Stamp, kind_prefix},
};
use crate::{
    actor::Failure,
    codec::cbor::Record,
    shard::{Table, Writes, after, prefix_end},
};

/// How often a shard that has something to expire writes its clock. It is also the allowance for
/// the time that a new generation takes to commit.
const TICK: Duration = Duration::from_secs(5);

/// The same, if only ended workflows wait, which they do for days. A failover loses this much of
/// the time that has elapsed, so they are kept that much longer.
const SLOW_TICK_MS: u64 = 30_000;

/// Deletions go through the log in steps of this size, with a pause that leaves room for traffic.
const STEP_BYTES: usize = 32 * 1024;
const STEP_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Retentions {
    /// By [`Class`].
    pub(super) requests: [Duration; 2],
    pub(super) feeds: Vec<(Arc<str>, Duration)>,
}

pub(super) async fn run(ledger: &Ledger, retentions: &Retentions) -> Result<(), Failure> {
    let classes = [Class::Internal, Class::Caller];
    // Everything before these has been deleted, and need not be stepped over again.
    let mut requests_from = classes.map(|class| class.key(0, &[]));
    let mut feeds_from: Vec<_> =
        retentions.feeds.iter().map(|(kind, _)| kind_prefix(kind)).collect();
    // Shards take turns, so that they do not all delete at once.
    sleep(Duration::from_millis(ledger.env().random() % TICK.as_millis() as u64)).await;
    loop {
        sleep(TICK).await;
        let mut clock = Clock { elapsed: ledger.elapsed(), ..*ledger.clock.lock() };
        let mut has_any = false;
        for class in classes {
            let from = &mut requests_from[class as usize];
            let generation = &mut clock.generations[class as usize];
            let kept = class.key(generation.number.saturating_sub(1), &[]);
            if *from < kept {
                delete(ledger, (Table::Requests, from, &kept), |_| true, |_, _| {}).await?;
                *from = kept;
            }
            let state = ledger.lease.state();
            let first =
                state.range(Table::Requests, from, &[class as u8 + 1], 0).map_err(unreadable)?;
            has_any |= !first.is_empty();
            let age = Duration::from_millis(ledger.elapsed().saturating_sub(generation.began));
            if !first.is_empty() && age >= retentions.requests[class as usize].saturating_add(TICK)
            {
                generation.number += 1;
            }
        }
        for ((kind, retention), from) in retentions.feeds.iter().zip(&mut feeds_from) {
            has_any |= trim_feed(ledger, kind, *retention, from).await?;
        }
        let has_workflows = ledger.expiries.is_any_set();
        let unwritten = ledger.elapsed().saturating_sub(ledger.clock.lock().elapsed);
        if has_any || (has_workflows && unwritten >= SLOW_TICK_MS) {
            write_clock(ledger, clock).await;
        } else if !has_workflows {
            ledger.forget_idle_time();
        }
    }
}

/// A clock that does not commit is merely behind.
async fn write_clock(ledger: &Ledger, mut clock: Clock) {
    let before = *ledger.clock.lock();
    clock.elapsed = ledger.elapsed();
    for (Generation { number, began }, before) in
        clock.generations.iter_mut().zip(before.generations)
    {
        *began = if *number == before.number { before.began } else { clock.elapsed };
    }
    let mut writes = Writes::default();
    writes.put(Table::Clock, &[], clock.to_record());
    if ledger.lease.commit(writes).await.is_ok() {
        *ledger.clock.lock() = clock;
    }
}

/// Deletes the records of `table` from `from` up to `to`, as long as `is_old` says so. `note` adds
/// to each step, given its last key. Returns whether a record was left.
async fn delete(
    ledger: &Ledger,
    (table, from, to): (Table, &mut Vec<u8>, &[u8]),
    is_old: impl Fn(&[u8]) -> bool,
    note: impl Fn(&[u8], &mut Writes),
) -> Result<bool, Failure> {
    let mut writes = Writes::default();
    let mut last = None;
    loop {
        let page = ledger.lease.state().range(table, from, to, STEP_BYTES).map_err(unreadable)?;
        let old = page.iter().take_while(|(_, record)| is_old(record)).count();
        for (key, _) in &page[..old] {
            writes.delete(table, key);
            (last, *from) = (Some(key.clone()), after(key));
        }
        let is_done = old < page.len() || page.is_empty();
        if let Some(last) = last.take_if(|_| is_done || writes.bytes() >= STEP_BYTES) {
            note(&last, &mut writes);
            // It fails only while the shard has no room for it.
            while ledger.lease.commit(writes.clone()).await.is_err() {
                sleep(TICK).await;
            }
            writes = Writes::default();
            sleep(STEP_PAUSE).await;
        }
        if is_done {
            return Ok(!page.is_empty());
        }
        tokio::task::yield_now().await;
    }
}

/// Returns whether any record is left.
async fn trim_feed(
    ledger: &Ledger,
    kind: &str,
    retention: Duration,
    from: &mut Vec<u8>,
) -> Result<bool, Failure> {
    // Fixed now, or a busy feed would always have one more to trim.
    let now = ledger.elapsed();
    let is_old = |record: &[u8]| {
        Published::from_record(record)
            .is_ok_and(|it| Duration::from_millis(now.saturating_sub(it.elapsed)) >= retention)
    };
    let note = |last: &[u8], writes: &mut Writes| {
        writes.put(
            Table::FeedStart,
            kind.as_bytes(),
            Stamp::at_end_of(last).unwrap_or_default().to_record(),
        );
    };
    delete(ledger, (Table::Feed, from, &prefix_end(&kind_prefix(kind))), is_old, note).await
}
