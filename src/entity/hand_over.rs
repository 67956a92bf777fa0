//! Carries actors' state to their successors, through the shard's log.
//!
//! So the state is on a majority's disks before the lead moves, and whichever node leads next
//! finds it. That node deletes it before it starts the actors, so no state is resumed twice.
//!
//! An *id* is the protocol's name, a zero byte and the actor's key. No text has the byte 0xFF.
//!
//! | Key | Value |
//! |---|---|
//! | id | `WHOLE`, then the packed state |
//! | id, 0xFF, an index in four bytes | `PART` or `LAST_PART`, then the next bytes of a large one |
//! | 0xFF | [`Manifest`] |

use std::{collections::BTreeMap, mem, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::Term,
    runtime::{kind_prefix, unreadable},
    shard::{Lease, Table, Writes, after, prefix_end},
};

const WHOLE: u8 = 1;
const PART: u8 = 2;
const LAST_PART: u8 = 3;

const SEPARATOR: u8 = 0xFF;
const MANIFEST_KEY: &[u8] = &[SEPARATOR];

/// States are read and written in batches of about this size, and larger ones are cut into parts.
const BATCH_BYTES: usize = 1024 * 1024;

/// Packed states with their actors' keys, by type. An empty one stands for a state that was lost.
pub(super) type States = BTreeMap<Arc<str>, Vec<(Arc<str>, Bytes)>>;

/// Written before the states, so that the next leader can count those that are missing. The node
/// that lost them may be gone by then.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    /// Of the lease that was handed over.
    pub(super) term: Term,
    /// The number of states, by type.
    pub(super) expected: BTreeMap<Arc<str>, usize>,
}

impl Record for Manifest {}

pub(super) fn counts(states: &States) -> BTreeMap<Arc<str>, usize> {
    states.iter().map(|(kind, states)| (kind.clone(), states.len())).collect()
}

pub(super) async fn write_manifest(lease: &Lease, states: &States) -> Result<(), Failure> {
    let manifest = Manifest { term: lease.term(), expected: counts(states) };
    let mut writes = Writes::default();
    writes.put(Table::HandedOver, MANIFEST_KEY, manifest.to_record());
    commit(lease, &mut writes).await
}

pub(super) async fn write_states(lease: &Lease, states: &States) -> Result<(), Failure> {
    let mut all = Vec::new();
    for (kind, states) in states {
        let packed = states.iter().filter(|(_, state)| !state.is_empty());
        all.extend(packed.map(|(key, state)| (kind, key, state)));
    }
    // If time runs out on a node that is stopping, one huge state must not cost the others.
    all.sort_by_key(|(_, _, state)| state.len());
    let mut writes = Writes::default();
    for (kind, key, state) in all {
        let id = [&kind_prefix(kind), key.as_bytes()].concat();
        let parts = state.len().div_ceil(BATCH_BYTES);
        for (index, bytes) in state.chunks(BATCH_BYTES).enumerate() {
            let part_key = || [&id[..], &[SEPARATOR], &(index as u32).to_be_bytes()].concat();
            let (key, tag) = match parts {
                1 => (id.clone(), WHOLE),
                _ if index + 1 == parts => (part_key(), LAST_PART),
                _ => (part_key(), PART),
            };
            writes.put(Table::HandedOver, &key, [&[tag], bytes].concat().into());
            if writes.bytes() >= BATCH_BYTES {
                commit(lease, &mut writes).await?;
            }
        }
    }
    commit(lease, &mut writes).await
}

/// Takes the whole states of `kinds` out of the log, and reads the manifest.
pub(super) async fn take_states(
    lease: &Lease,
    kinds: Vec<Arc<str>>,
) -> Result<(States, Option<Manifest>), Failure> {
    let stored = lease.state();
    let mut states = States::new();
    let mut deletions = Writes::default();
    for kind in kinds {
        let prefix = kind_prefix(&kind);
        let mut from = prefix.clone();
        let mut assembly = Assembly::default();
        loop {
            let page = stored.range(Table::HandedOver, &from, &prefix_end(&prefix), BATCH_BYTES);
            let page = page.map_err(unreadable)?;
            let Some((last, _)) = page.last() else { break };
            from = after(last);
            for (key, value) in page {
                deletions.delete(Table::HandedOver, &key);
                assembly.add(&key[prefix.len()..], &value);
            }
            if deletions.bytes() >= BATCH_BYTES {
                commit(lease, &mut deletions).await?;
            }
            // Other shards share this thread.
            tokio::task::yield_now().await;
        }
        states.insert(kind, assembly.whole);
    }
    let manifest = stored.get(Table::HandedOver, MANIFEST_KEY).map_err(unreadable)?;
    commit(lease, &mut deletions).await?;
    let manifest = manifest.map(|bytes| Manifest::from_record(&bytes));
    Ok((states, manifest.transpose().map_err(unreadable)?))
}

/// In an entry after that of [`take_states`], so that a leader which fails between them leaves a trace.
pub(super) async fn delete_manifest(lease: &Lease) -> Result<(), Failure> {
    let mut writes = Writes::default();
    writes.delete(Table::HandedOver, MANIFEST_KEY);
    commit(lease, &mut writes).await
}

/// Puts one type's states together. One that lacks a part is left out: its writing, or an earlier
/// leader's deleting, was cut short.
#[derive(Default)]
struct Assembly {
    whole: Vec<(Arc<str>, Bytes)>,
    /// The key of the state whose parts are in `bytes`, and its next part's index.
    next: Option<(Arc<str>, u32)>,
    bytes: Vec<u8>,
}

impl Assembly {
    fn add(&mut self, key: &[u8], value: &Bytes) {
        let text = |key| Arc::<str>::from(String::from_utf8_lossy(key));
        match (value.first(), key) {
            (Some(&WHOLE), _) => self.whole.push((text(key), value.slice(1..))),
            (Some(&tag @ (PART | LAST_PART)), [key @ .., SEPARATOR, a, b, c, d]) => {
                let key = text(key);
                let index = u32::from_be_bytes([*a, *b, *c, *d]);
                if index == 0 {
                    self.bytes.clear();
                } else if self.next != Some((key.clone(), index)) {
                    return;
                }
                self.bytes.extend_from_slice(&value[1..]);
                self.next = Some((key.clone(), index + 1));
                if tag == LAST_PART {
                    self.whole.push((key, mem::take(&mut self.bytes).into()));
                }
            }
            _ => {}
        }
    }
}

/// Empties `writes`. Waits for room if the node is overloaded, since the states have no other
/// copy. The shard takes no calls meanwhile, so it has room once its earlier writes are through.
async fn commit(lease: &Lease, writes: &mut Writes) -> Result<(), Failure> {
    let writes = mem::take(writes);
    while writes.bytes() > 0 {
        match lease.commit(writes.clone()).await {
            Err(Failure::NotDelivered(Reason::MailboxFull)) => lease.settled().await?,
            outcome => return outcome,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_that_lacks_its_first_or_its_last_part_is_left_out() {
        let mut assembly = Assembly::default();
        for (key, index, tag) in [
            (b'a', 0, PART),
            (b'b', 1, LAST_PART),
            (b'c', 0, PART),
            (b'c', 1, PART),
            (b'c', 2, LAST_PART),
            (b'd', 0, PART),
        ] {
            assembly.add(&[key, SEPARATOR, 0, 0, 0, index], &vec![tag, index].into());
        }
        assert_eq!(assembly.whole, [("c".into(), Bytes::from_static(&[0, 1, 2]))]);
    }
}
