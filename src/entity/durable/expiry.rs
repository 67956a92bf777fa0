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
            let (from, generation) =
                (&mut requests_from[class as usize], &mut clock.generations[class as usize]);
            delete_requests(ledger, from, class.key(generation.number.saturating_sub(1), &[]))
                .await?;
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
        if has_any {
            write_clock(ledger, clock).await;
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

/// Commits `writes`, waiting while the shard has no room for them.
async fn step(ledger: &Ledger, writes: Writes) {
    while ledger.lease.commit(writes.clone()).await.is_err() {
        sleep(TICK).await;
    }
    sleep(STEP_PAUSE).await;
}

async fn delete_requests(ledger: &Ledger, from: &mut Vec<u8>, to: Vec<u8>) -> Result<(), Failure> {
    while *from < to {
        let page = ledger
            .lease
            .state()
            .range(Table::Requests, from, &to, STEP_BYTES)
            .map_err(unreadable)?;
        *from = page.last().map_or_else(|| to.clone(), |(key, _)| after(key));
        if !page.is_empty() {
            let mut writes = Writes::default();
            page.iter().for_each(|(key, _)| writes.delete(Table::Requests, key));
            step(ledger, writes).await;
        }
    }
    Ok(())
}

/// Returns whether any record is left.
async fn trim_feed(
    ledger: &Ledger,
    kind: &str,
    retention: Duration,
    from: &mut Vec<u8>,
) -> Result<bool, Failure> {
    let end = prefix_end(&kind_prefix(kind));
    loop {
        let page =
            ledger.lease.state().range(Table::Feed, from, &end, STEP_BYTES).map_err(unreadable)?;
        let (mut writes, mut last) = (Writes::default(), None);
        for (key, record) in &page {
            let written = Published::from_record(record).map_err(unreadable)?.elapsed;
            if Duration::from_millis(ledger.elapsed().saturating_sub(written)) < retention {
                break;
            }
            writes.delete(Table::Feed, key);
            (last, *from) = (Stamp::at_end_of(key), after(key));
        }
        let Some(last) = last else { return Ok(!page.is_empty()) };
        writes.put(Table::FeedStart, kind.as_bytes(), last.to_record());
        step(ledger, writes).await;
    }
}
