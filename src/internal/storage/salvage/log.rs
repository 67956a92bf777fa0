//! Salvages the log: the changes that the tables lack, and the shards' entries.

use std::{collections::BTreeMap, path::Path};

use bytes::Bytes;

use super::{Damage, Records, SalvagedTables, read_around_errors};
use crate::{
    collections::VecMap,
    ids::{ShardId, StoreId},
    storage::{
        Cause, Space,
        batch::{entry_key, parse_entry_key},
        folder_disk::list_segments,
        log::{
            frame::{Frame, Record},
            scan::{AtDamage, scan},
        },
        mark::Mark,
        table_file::KeyVersion,
    },
};

/// What the intact frames hold, which is bounded like the log.
#[derive(Default)]
struct Replay {
    records: BTreeMap<Bytes, KeyVersion>,
    /// The index from which each shard's entries in the tables have been replaced.
    cuts: VecMap<ShardId, u64>,
}

fn key_of(shard: ShardId, index: u64) -> Bytes {
    [&[Space::Log as u8][..], &entry_key(shard, index)].concat().into()
}

impl Replay {
    fn add(&mut self, frame: Frame<'_>) -> Result<(), Cause> {
        for record in frame.records() {
            let (key, value) = match record? {
                Record::Change((key, value)) => (Bytes::copy_from_slice(key), value),
                Record::Entry { shard, index, bytes, .. } => {
                    self.cut(shard, index);
                    (key_of(shard, index), Some(bytes))
                }
                Record::Clear(shard) => {
                    self.cut(shard, 0);
                    continue;
                }
            };
            let value = value.map(Bytes::copy_from_slice);
            self.records.insert(key.clone(), KeyVersion { key, sequence: frame.number, value });
        }
        Ok(())
    }

    fn cut(&mut self, shard: ShardId, index: u64) {
        let cut = self.cuts.entry(shard).or_insert(index);
        *cut = index.min(*cut);
        let replaced = key_of(shard, index)..key_of(shard, u64::MAX);
        self.records.extract_if(replaced, |_, _| true).for_each(drop);
    }
}

pub(super) fn add_to(
    tables: &mut SalvagedTables,
    folder: &Path,
    id: Option<StoreId>,
    mark: Option<Mark>,
    damage: &mut Damage,
) -> Result<(), Cause> {
    let files = list_segments(folder).map_err(|cause| damage.note(cause)).unwrap_or_default();
    let Some(id) = id else {
        damage.doubt_everything(Cause::Damaged("nothing says whose log it is".into()));
        return Ok(());
    };
    let files = VecMap::from_iter(files);
    // The frames of a file that the disk does not give are missed below.
    let read = &mut |number| match read_around_errors(&files[&number]) {
        Err(Cause::Damaged(_) | Cause::Io(_)) => Ok(Vec::new()),
        bytes => bytes,
    };
    let flushed = tables.flushed.unwrap_or(0);
    let synced = mark.map(|mark| mark.synced.max(flushed));
    let first_kept = tables.stamp.map_or(1, |stamp| stamp.first_kept_frame);
    let mut last = first_kept - 1;
    let mut replay = Replay::default();
    let segments = Vec::from_iter(files.keys().copied());
    scan(&segments, read, id, AtDamage::SearchOn, &mut |_, frame| {
        let has_gap = frame.number > last + 1;
        // A loss of power leaves holes in what was not synced, and so never acknowledged. A later
        // segment shows that all before it was.
        let is_unsynced = !frame.begins_segment() && synced.is_some_and(|it| last >= it);
        if frame.number <= last || has_gap && is_unsynced {
            return Ok(());
        }
        if has_gap {
            note_lost(last + 1, frame.number - 1, flushed, damage);
        }
        last = frame.number;
        replay.add(frame)
    })?;
    if last < flushed {
        note_lost(last + 1, flushed, flushed, damage);
    }
    if let Some(lost) = synced.map(|it| it.saturating_sub(last.max(flushed))).filter(|it| *it > 0) {
        // What is left is the store as it once was.
        damage.findings.push(format!("the last {lost} synced frames of the log are lost"));
    }
    // The tables know better: a later change that was not logged may have deleted the record.
    let Replay { mut records, cuts } = replay;
    records.retain(|key, record| record.sequence > flushed || key[0] == Space::Log as u8);
    let is_replaced = move |key: &[u8]| match Space::split(key) {
        Some((Space::Log, key)) => parse_entry_key(key)
            .is_some_and(|(shard, index)| cuts.get(&shard).is_some_and(|cut| index >= *cut)),
        _ => false,
    };
    let kept = |source: Records| -> Records {
        let is_replaced = is_replaced.clone();
        Box::new(source.filter(move |it| !it.as_ref().is_ok_and(|it| is_replaced(&it.key))))
    };
    tables.sources = std::mem::take(&mut tables.sources).into_iter().map(kept).collect();
    tables.sources.push(Box::new(records.into_values().map(Ok)));
    Ok(())
}

/// The tables have the changes of the frames up to `flushed`, and lack only their entries.
fn note_lost(first: u64, last: u64, flushed: u64, damage: &mut Damage) {
    let lost = Cause::Damaged(format!("frames {first} to {last} of the log cannot be read"));
    if last > flushed {
        return damage.doubt_everything(lost);
    }
    damage.note(lost);
    damage.in_doubt.push(key_of(ShardId(0), 0)..=key_of(ShardId(u16::MAX), u64::MAX));
}
