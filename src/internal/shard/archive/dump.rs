//! Writes all that a stopped node knows of its shards as an archive.

use std::io::Write;

use raft::eraftpb::EntryType;

use super::{
    ArchiveError,
    format::{Encoder, Frame, Header, ShardHead, is_archived},
};
use crate::{
    codec::{self, cbor::Record},
    env::Env,
    ids::{NodeName, ShardId},
    shard::{
        Error, Roster, founding,
        layout::{self, Descriptor, Position, Progress, ShardRecord, Slot},
        state::{self, PART_BYTES, Pairs, State},
    },
    storage::{Batch, Damage, Space, Store, View, entry_key},
};

/// Whether `store` has a replica of any data shard.
pub(crate) fn has_replicas(store: &dyn Store) -> Result<bool, ArchiveError> {
    let [from, to] = [ShardId(0), ShardId::CONTROL].map(Descriptor::key);
    let [spare_from, spare_to] = [ShardId(0), ShardId::CONTROL].map(Descriptor::spare_key);
    let view = store.view();
    Ok(!view.scan(Space::Meta, &from, &to, 0)?.is_empty()
        || !view.scan(Space::State, &spare_from, &spare_to, 0)?.is_empty())
}

/// Only reads `store`. `damage` is what could not be read of the folder that it was filled from.
pub(crate) fn dump(
    store: &dyn Store,
    damage: &Damage,
    env: &dyn Env,
    (cluster_name, node): (String, NodeName),
    mut out: impl Write,
) -> Result<(), ArchiveError> {
    let view = store.view();
    let mut encoder = Encoder::default();
    let mut write = |frame: Frame| {
        let written = out.write_all(&encoder.encode(&frame));
        written.map_err(|error| ArchiveError::Io(format!("cannot write the dump: {error}")))
    };
    let latest = match replica(store, ShardId::CONTROL, damage)? {
        // The roster is that shard's only record, and the data may rest on an unapplied change.
        Some((_, slot, tail)) => match tail.into_last_changes().pop().and_then(|it| it.value) {
            Some(record) => Some(Roster::from_record(&record).map_err(Error::from)?),
            None => Roster::read(&State::new(view.clone(), slot))?,
        },
        None => None,
    };
    let roster = latest.or(founding::stored_first_roster(store)?);
    let roster = roster.ok_or(ArchiveError::Refused("the folder belongs to no cluster".into()))?;
    let mut header = Header::new(&roster, cluster_name, Some(node), env);
    header.damage = damage.findings.clone();
    for shard in roster.shards() {
        let key = Descriptor::key(shard);
        if damage.touches(Space::Meta, &key, &key) && descriptor(&*view, shard)?.is_none() {
            header.damage.push(format!("if the node had a replica of shard {shard}, it is lost"));
        }
    }
    write(Frame::Header(header))?;

    for shard in roster.shards() {
        let Some((head, slot, tail)) = replica(store, shard, damage)? else { continue };
        write(Frame::Shard(head))?;
        // Sorted, and each key once.
        let changes = tail.into_last_changes();
        let is_changed =
            |key: &[u8]| changes.binary_search_by_key(&key, |it| &it.key[Slot::BYTES..]);
        let mut next = Some(bytes::Bytes::new());
        while let Some(from) = next {
            let mut pairs;
            (pairs, next) = state::read_part(&*view, slot, &from)?;
            pairs.retain(|(key, _)| is_archived(key) && is_changed(key).is_err());
            write(Frame::Pairs(pairs))?;
        }
        let puts =
            changes.into_iter().filter_map(|it| Some((it.key.slice(Slot::BYTES..), it.value?)));
        let mut puts = puts.filter(|(key, _)| is_archived(key)).peekable();
        while puts.peek().is_some() {
            let mut pairs = Pairs::new();
            let mut bytes = 0;
            while let Some((key, value)) = puts.next_if(|_| bytes < PART_BYTES) {
                bytes += key.len() + value.len();
                pairs.push((key, value));
            }
            write(Frame::Pairs(pairs))?;
        }
    }
    write(Frame::End)
}

fn descriptor(view: &dyn View, shard: ShardId) -> Result<Option<Descriptor>, Error> {
    Ok(Descriptor::read(view, shard)?.or(Descriptor::read_spare(view, shard)?))
}

/// The end of a replica's log, its slot, and the changes of the entries that it has not applied.
/// Those may have been acknowledged: a follower learns of a commit only after the caller.
fn replica(
    store: &dyn Store,
    shard: ShardId,
    damage: &Damage,
) -> Result<Option<(ShardHead, Slot, Batch)>, Error> {
    let view = &*store.view();
    let Some(Descriptor { slot, .. }) = descriptor(view, shard)? else { return Ok(None) };
    let progress = Progress::read(view, shard)?;
    let Progress { applied, term, .. } = progress.unwrap_or_default();
    let unapplied = [applied.index + 1, u64::MAX].map(|index| entry_key(shard, index));
    let is_record_in_doubt = |key: Vec<u8>| damage.touches(Space::Meta, &key, &key);
    let is_damaged = progress.is_none()
        || is_record_in_doubt(Descriptor::key(shard))
        || is_record_in_doubt(Progress::key(shard))
        || damage.touches(Space::Log, &unapplied[0], &unapplied[1])
        || damage.touches(Space::State, &slot.key(&[]), &slot.end());
    let mut position = applied;
    let mut tail = Batch::default();
    loop {
        let entries = layout::read_log(store, shard, position.index + 1..u64::MAX, PART_BYTES)?;
        if entries.is_empty() {
            break;
        }
        for entry in entries {
            // What follows a hole in a damaged log is still worth having.
            if entry.index > position.index + 1 && !is_damaged {
                let lost = position.index + 1;
                return Err(codec::Error::new(format!("entry {lost} of shard {shard}")).into());
            }
            if entry.entry_type == EntryType::EntryNormal {
                state::apply(&entry.data, slot, &mut tail)?;
            }
            position = Position::of(&entry);
        }
    }
    Ok(Some((ShardHead { shard, position, term, is_damaged }, slot, tail)))
}
