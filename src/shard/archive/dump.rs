//! Writes all that a stopped node knows of its shards as an archive.

use std::io::Write;

use raft::eraftpb::EntryType;

use super::{
    ArchiveError, PART_BYTES, Pairs,
    format::{Encoder, Frame, Header, ShardHead},
    is_archived,
};
use crate::{
    codec::cbor::Record,
    env::Env,
    ids::{NodeName, ShardId},
    shard::{
        Error, Roster, founding,
        layout::{self, Descriptor, Position, Progress, ShardRecord, Slot},
        state::{self, State},
    },
    storage::{Batch, Store, View},
};

/// Only reads `store`, which must belong to a cluster.
pub(crate) fn dump(
    store: &dyn Store,
    env: &dyn Env,
    (cluster_name, node): (String, NodeName),
    mut out: impl Write,
) -> Result<(), ArchiveError> {
    let (view, mut encoder) = (store.view(), Encoder::default());
    let mut write = |frame: Frame| {
        let written = out.write_all(&encoder.encode(&frame));
        written.map_err(|error| ArchiveError::Io(format!("cannot write the dump: {error}")))
    };
    let latest = match replica(&*view, ShardId::CONTROL)? {
        // The roster is that shard's only record, and the data may rest on an unapplied change.
        Some((_, slot, tail)) => match tail.into_last_changes().pop().and_then(|it| it.value) {
            Some(record) => Some(Roster::from_record(&record).map_err(Error::from)?),
            None => Roster::read(&State::new(view.clone(), slot))?,
        },
        None => None,
    };
    let roster = latest.or(founding::stored_charter(store)?);
    let roster = roster.ok_or(ArchiveError::Refused("the folder belongs to no cluster".into()))?;
    write(Frame::Header(Header::new(&roster, cluster_name, Some(node), env)))?;

    for shard in roster.shards() {
        let Some((head, slot, tail)) = replica(&*view, shard)? else { continue };
        write(Frame::Shard(head))?;
        // Sorted, and each key once.
        let changes = tail.into_last_changes();
        let is_changed =
            |key: &[u8]| changes.binary_search_by_key(&key, |it| &it.key[Slot::BYTES..]);
        let mut next = Some(bytes::Bytes::new());
        while let Some(from) = next {
            let mut pairs;
            (pairs, next) = super::part(&*view, slot, &from)?;
            pairs.retain(|(key, _)| is_changed(key).is_err());
            write(Frame::Pairs(pairs))?;
        }
        let puts =
            changes.into_iter().filter_map(|it| Some((it.key.slice(Slot::BYTES..), it.value?)));
        let mut puts = puts.filter(|(key, _)| is_archived(key)).peekable();
        while puts.peek().is_some() {
            let (mut pairs, mut bytes) = (Pairs::new(), 0);
            while let Some((key, value)) = puts.next_if(|_| bytes < PART_BYTES) {
                bytes += key.len() + value.len();
                pairs.push((key, value));
            }
            write(Frame::Pairs(pairs))?;
        }
    }
    write(Frame::End)
}

/// The end of a replica's log, its slot, and the changes of the entries that it has not applied.
/// Those may have been acknowledged: a follower learns of a commit only after the caller.
fn replica(view: &dyn View, shard: ShardId) -> Result<Option<(ShardHead, Slot, Batch)>, Error> {
    let replica = Descriptor::read(view, shard)?.zip(Progress::read(view, shard)?);
    let Some((Descriptor { slot, .. }, progress)) = replica else { return Ok(None) };
    let (mut position, mut tail) = (progress.applied, Batch::default());
    for entry in layout::read_log(view, shard, position.index + 1..u64::MAX, usize::MAX)? {
        if entry.entry_type == EntryType::EntryNormal {
            state::apply(&entry.data, slot, &mut tail)?;
        }
        position = Position { index: entry.index, term: entry.term };
    }
    Ok(Some((ShardHead { shard, position, term: progress.term }, slot, tail)))
}
