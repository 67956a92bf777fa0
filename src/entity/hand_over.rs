//! Carries actors' state to their successors, through the shard's log.
//!
//! So the state is on a majority's disks before the lead moves, and whichever node leads next
//! finds it. That node deletes it before it starts the actors, so no state is resumed twice.
//!
//! Key: the protocol's name, a zero byte, the actor's key. Value: a version byte, then the packed state.

use std::sync::Arc;

use bytes::Bytes;

use super::{kind_prefix, unreadable};
use crate::{
    actor::{Failure, Reason},
    shard::{Lease, Table, Writes, after, prefix_end},
};

const VERSION: u8 = 1;

/// The largest state that one actor can hand over.
pub(super) const STATE_BYTES_MAX: usize = 4 * 1024 * 1024;

/// States are read and written in batches of about this size.
const BATCH_BYTES: usize = 1024 * 1024;

pub(super) async fn leave(
    lease: &Lease,
    kind: &str,
    states: Vec<(Arc<str>, Bytes)>,
) -> Result<(), Failure> {
    let (prefix, mut writes) = (kind_prefix(kind), Writes::default());
    let mut states = states.into_iter().peekable();
    while let Some((key, state)) = states.next() {
        let (key, value) = ([&prefix, key.as_bytes()].concat(), [&[VERSION], &*state].concat());
        writes.put(Table::HandedOver, &key, value.into());
        if writes.bytes() >= BATCH_BYTES || states.peek().is_none() {
            commit(lease, std::mem::take(&mut writes)).await?;
        }
    }
    Ok(())
}

pub(super) async fn take(lease: &Lease, kind: &str) -> Result<Vec<(Arc<str>, Bytes)>, Failure> {
    let (prefix, stored) = (kind_prefix(kind), lease.state());
    let (mut from, mut states) = (prefix.clone(), Vec::new());
    loop {
        let pairs = stored
            .range(Table::HandedOver, &from, &prefix_end(&prefix), BATCH_BYTES)
            .map_err(unreadable)?;
        let Some((last, _)) = pairs.last() else { return Ok(states) };
        from = after(last);
        let mut writes = Writes::default();
        for (key, value) in pairs.iter().filter(|(_, value)| value.first() == Some(&VERSION)) {
            writes.delete(Table::HandedOver, key);
            states.push((String::from_utf8_lossy(&key[prefix.len()..]).into(), value.slice(1..)));
        }
        commit(lease, writes).await?;
    }
}

/// Waits for room if the node is overloaded, since the states have no other copy. The shard takes
/// no calls meanwhile, so it has room once its earlier writes are through.
async fn commit(lease: &Lease, writes: Writes) -> Result<(), Failure> {
    loop {
        match lease.commit(writes.clone()).await {
            Err(Failure::NotDelivered(Reason::MailboxFull)) => lease.settled().await?,
            outcome => return outcome,
        }
    }
}
