//! Messages between entities, exactly once and in order.
//!
//! A message commits into its sender's outbox with the command that sent it. The source shard
//! sends its outbox for a target shard from the front, until that is acknowledged. The target takes
//! in what lies beyond its mark for that source, in one entry with the new mark. An entity deletes
//! a message from the inbox in the entry that handles it.

use std::{
    collections::BTreeMap, convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    clerk::{Clerk, Post},
    ledger::{Ledger, Waiter, read, unreadable},
    records::{EntityId, Mail, Stamp, shard_key},
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    remote::Place,
    shard::{State, Table, Writes, after, prefix_end},
};

/// Messages that may wait in a shard's outbox before commands that send are refused, and in its
/// inbox before other shards must keep theirs.
pub(super) const BACKLOG_MAX: i64 = 100_000;

const BATCH_BYTES: usize = 128 * 1024;

/// Target shards that one shard posts to at once.
const POSTS_MAX: usize = 16;

const HOLD_POLL: Duration = Duration::from_millis(20);

/// Puts what earlier terms left on the agendas. `state` is the shard as the lease found it.
pub(super) async fn resume(ledger: &Ledger, state: State) -> Result<(), Failure> {
    for (table, count) in [(Table::Outbox, &ledger.in_outbox), (Table::Inbox, &ledger.in_inbox)] {
        let mut from = Vec::new();
        while let page = state.scan(table, &from, BATCH_BYTES).map_err(unreadable)?
            && let Some((last, _)) = page.last()
        {
            from = after(last);
            count.fetch_add(page.len() as i64, Relaxed);
            for (key, _) in &page {
                match (table, key.first_chunk()) {
                    (Table::Outbox, Some(&shard)) => {
                        ledger.to_post.mark(ShardId(u16::from_be_bytes(shard)))
                    }
                    _ => ledger
                        .to_wake
                        .mark(EntityId::parse(key).ok_or_else(|| unreadable("a message's key"))?),
                }
            }
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

pub(super) async fn send(ledger: &Ledger) -> Infallible {
    // For each target, the key up to which the outbox has been trimmed.
    let trimmed = &Mutex::new(BTreeMap::new());
    let post = |to| async move {
        let prefix = shard_key(to);
        loop {
            ledger.lease.settled().await.ok()?;
            let from = trimmed.lock().get(&to).cloned().unwrap_or_else(|| prefix.to_vec());
            let page = ledger
                .lease
                .state()
                .range(Table::Outbox, &from, &prefix_end(&prefix), BATCH_BYTES)
                .map_err(unreadable)
                .ok()?;
            let Some((last, _)) = page.last() else { return Some(()) };
            let mut mail = Vec::new();
            let mut trim = Writes::default();
            for (key, record) in &page {
                mail.push((
                    Stamp::at_end_of(key)?,
                    Mail::from_record(record).map_err(unreadable).ok()?,
                ));
                trim.delete(Table::Outbox, key);
            }
            wait_out_hold(ledger).await;
            let clerk = ledger.remotes.address::<Clerk>(Place::Shard(to));
            clerk.ask(Post { from: ledger.lease.shard(), mail }).await.ok()?.ok()?;
            wait_out_hold(ledger).await;
            ledger.lease.commit(trim).await.ok()?;
            ledger.in_outbox.fetch_sub(page.len() as i64, Relaxed);
            trimmed.lock().insert(to, after(last));
        }
    };
    ledger.to_post.run(ledger.env(), POSTS_MAX, post).await
}

async fn wait_out_hold(ledger: &Ledger) {
    while ledger.lease.is_on_hold() {
        tokio::time::sleep(HOLD_POLL).await;
    }
}

/// The receiver is told once the messages are durable. Repeated ones wait for that too.
pub(super) fn take_in(
    ledger: &Ledger,
    Post { from, mut mail }: Post,
) -> Result<oneshot::Receiver<()>, Failure> {
    if ledger.in_inbox.load(Relaxed) >= BACKLOG_MAX {
        return Err(Failure::NotDelivered(Reason::MailboxFull));
    }
    let mut marks = ledger.marks.lock();
    let mark = match marks.get(&from) {
        Some(mark) => *mark,
        None => read(&ledger.lease.state(), Table::Marks, &shard_key(from))?.unwrap_or_default(),
    };
    mail.retain(|(stamp, _)| *stamp > mark);
    let mark = mail.last().map_or(mark, |(stamp, _)| *stamp);
    let id = |mail: &Mail| EntityId { kind: mail.kind.clone(), key: mail.key.clone() };
    let writes = |stamp: Stamp| {
        let mut writes = Writes::default();
        for (n, (_, mail)) in mail.iter().enumerate() {
            writes.put(Table::Inbox, &stamp.nth(n).after(&id(mail).key(&[])), mail.to_record());
        }
        writes.put(Table::Marks, &shard_key(from), mark.to_record());
        writes
    };
    let (waiter, committed) = oneshot::channel();
    ledger.submit(writes, Waiter::Task(waiter)).map_err(Failure::NotDelivered)?;
    marks.insert(from, mark);
    ledger.in_inbox.fetch_add(mail.len() as i64, Relaxed);
    mail.iter().for_each(|(_, mail)| ledger.to_wake.mark(id(mail)));
    Ok(committed)
}
