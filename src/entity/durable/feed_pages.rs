//! A shard's side of a feed: its pages, and the record of what it lacks.
//!
//! A reader that begins with the entities' states scans them in the order of their keys. It is
//! given more states only at the feed's end and from the same view, and events only of the entities
//! that it has passed. So each entity's events begin exactly where its state ends.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::records::{Events, Head, Published};
use crate::{
    actor::Failure,
    codec::cbor::Record,
    runtime::{
        OwnerId, ShardRuntime, Timeline, WriteStamp, delete_in_steps, kind_prefix, read_record,
        unreadable,
    },
    shard::{Lease, State, Table, Writes, after, prefix_end},
};

/// What is read for one answer, of events and of states each.
const PAGE_BYTES: usize = 128 * 1024;

/// With the page's events, of which one command's can take 8 MiB, this fits in a reply.
const ENTITY_BYTES_MAX: usize = 7 * 1024 * 1024;

/// No term has so many submissions. It goes into cursors, and any format holds it exactly.
const END_OF_TERM: u64 = 1 << 52;

#[derive(Serialize, Deserialize)]
pub(super) struct ReadFeed {
    pub(super) kind: Arc<str>,
    pub(super) after: Option<WriteStamp>,
    pub(super) scan: Option<Scan>,
}

/// How far a reader is with one shard's states. Applications store it, in a cursor.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Scan {
    /// The last key whose state it has.
    pub(super) after: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FeedPage {
    /// The feed is whole only after this.
    pub(super) trimmed: WriteStamp,
    /// The reader has had a record that this cluster never had: it was restored from before it.
    pub(super) is_undone: bool,
    pub(super) records: Vec<Published>,
    /// Where the next page begins.
    pub(super) end: WriteStamp,
    /// For a scan that has reached the feed's end. Empty once it has passed the last entity.
    pub(super) entities: Option<Vec<EntityRecords>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct EntityRecords {
    pub(super) key: String,
    /// Of its last event.
    pub(super) sequence: u64,
    /// Its snapshot and its later events, unless they are too large.
    pub(super) records: Option<(Head, Vec<Events>)>,
}

impl FeedPage {
    pub(super) fn is_empty(&self) -> bool {
        !self.is_undone
            && self.records.is_empty()
            && self.entities.as_ref().is_none_or(Vec::is_empty)
    }
}

impl ReadFeed {
    pub(super) fn answer(&self, state: &State) -> Result<FeedPage, Failure> {
        let prefix = kind_prefix(&self.kind);
        let next = |place: WriteStamp, bytes| {
            let from = after(&place.after(&prefix));
            state.range(Table::Feed, &from, &prefix_end(&prefix), bytes).map_err(unreadable)
        };
        let trimmed = whole_after(state, &self.kind)?.unwrap_or_default();
        let mut end = self.after.unwrap_or_default().max(trimmed);
        let is_record = end > trimmed && end.1 != END_OF_TERM;
        let is_undone =
            is_record && state.get(Table::Feed, &end.after(&prefix)).map_err(unreadable)?.is_none();
        if is_undone {
            // So that it is told once. A restored cluster's terms are above all of the old one's.
            end = WriteStamp(end.0, END_OF_TERM, 0);
        }
        if self.scan == Some(Scan { after: None }) {
            // The states include all events so far.
            end = end.max(last_stamp(state, &prefix)?);
        }
        let mut records = Vec::new();
        for (key, record) in next(end, PAGE_BYTES)? {
            end = WriteStamp::at_end_of(&key).ok_or_else(|| unreadable("a feed record's key"))?;
            records.push(Published::from_record(&record).map_err(unreadable)?);
        }
        let mut entities = None;
        if let Some(Scan { after }) = &self.scan {
            records.retain(|record| Some(&*record.key) <= after.as_deref());
            if next(end, 0)?.is_empty() {
                entities = Some(self.entities(state, after.as_deref())?);
            }
        }
        Ok(FeedPage { trimmed, is_undone, records, end, entities })
    }

    fn entities(&self, state: &State, last: Option<&str>) -> Result<Vec<EntityRecords>, Failure> {
        let prefix = kind_prefix(&self.kind);
        let from = last.map_or(prefix.clone(), |key| after(&[&prefix, key.as_bytes()].concat()));
        let heads = state.range(Table::Heads, &from, &prefix_end(&prefix), PAGE_BYTES);
        let mut entities = Vec::new();
        let mut page_bytes = 0;
        for (key, record) in heads.map_err(unreadable)? {
            let key = String::from_utf8_lossy(&key[prefix.len()..]).into_owned();
            let id = OwnerId { kind: self.kind.clone(), key: key.as_str().into() };
            let head = Head::from_record(&record).map_err(unreadable)?;
            let first = id.key(&(head.sequence + 1).to_be_bytes());
            let later = state.range(Table::Events, &first, &prefix_end(&id.key(&[])), usize::MAX);
            let later = later.map_err(unreadable)?;
            let bytes = record.len() + later.iter().map(|(_, it)| it.len()).sum::<usize>();
            let later = later.iter().map(|(_, events)| Events::from_record(events));
            let later = later.collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
            let sequence =
                head.sequence + later.iter().map(|it| it.events.len() as u64).sum::<u64>();
            let records = (bytes <= ENTITY_BYTES_MAX).then_some((head, later));
            entities.push(EntityRecords { key, sequence, records });
            page_bytes += bytes;
            if page_bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(entities)
    }
}

/// Of the feed's last record, or the default. The store reads only forwards, so it is found bit by bit.
fn last_stamp(state: &State, prefix: &[u8]) -> Result<WriteStamp, Failure> {
    let mut key = WriteStamp::default().after(prefix);
    for byte in prefix.len()..key.len() {
        for bit in (0..u8::BITS).rev() {
            key[byte] |= 1 << bit;
            if state
                .range(Table::Feed, &key, &prefix_end(prefix), 0)
                .map_err(unreadable)?
                .is_empty()
            {
                key[byte] ^= 1 << bit;
            }
        }
    }
    Ok(WriteStamp::at_end_of(&key).expect("it was made of one"))
}

/// The last record that was trimmed, or the end of the last time without a feed if that is later.
fn whole_after(state: &State, kind: &str) -> Result<Option<WriteStamp>, Failure> {
    let trimmed: Option<WriteStamp> = read_record(state, Table::FeedStart, kind.as_bytes())?;
    Ok(trimmed.max(read_record(state, Table::FeedStart, &kind_prefix(kind))?))
}

/// Records that a feed lacks events, because a release has added it to a type or taken it away.
/// Call it before the shard serves.
pub(super) async fn note_change(lease: &Lease, kind: &str, has_feed: bool) -> Result<(), Failure> {
    let state = lease.state();
    let prefix = kind_prefix(kind);
    let has_any = |table| {
        let first = state.range(table, &prefix, &prefix_end(&prefix), 0);
        first.map(|page| !page.is_empty()).map_err(unreadable)
    };
    let had_feed = whole_after(&state, kind)?.is_some() || has_any(Table::Feed)?;
    let term = lease.term().0;
    let whole_after = match (had_feed, has_feed) {
        (true, false) => WriteStamp(term, END_OF_TERM, 0),
        (false, true) if has_any(Table::Heads)? => {
            match has_any(Table::Events)? || has_snapshot_of_events(&state, &prefix).await? {
                true => WriteStamp(term - 1, END_OF_TERM, 0),
                // Nothing is missing, and the next leader need not search again.
                false => WriteStamp::default(),
            }
        }
        _ => return Ok(()),
    };
    let mut writes = Writes::default();
    writes.put(Table::FeedStart, &prefix, whole_after.to_record());
    lease.commit(writes).await
}

/// An entity may have reminders and no event yet.
async fn has_snapshot_of_events(state: &State, prefix: &[u8]) -> Result<bool, Failure> {
    let mut from = prefix.to_vec();
    loop {
        let page = state.range(Table::Heads, &from, &prefix_end(prefix), PAGE_BYTES);
        let page = page.map_err(unreadable)?;
        let Some((last, _)) = page.last() else { return Ok(false) };
        from = after(last);
        for (_, head) in &page {
            if Head::from_record(head).map_err(unreadable)?.sequence > 0 {
                return Ok(true);
            }
        }
        // Other shards share this thread.
        tokio::task::yield_now().await;
    }
}

/// Deletes the feed's records that are older than `retention`, and returns whether any is left.
pub(super) async fn trim(
    shard: &ShardRuntime,
    kind: &str,
    retention: Duration,
    from: &mut Vec<u8>,
) -> Result<bool, Failure> {
    let prefix = kind_prefix(kind);
    if from.is_empty() {
        from.clone_from(&prefix);
    }
    // Fixed now, or a busy feed would always have one more to trim.
    let now = shard.now(Timeline::Elapsed);
    let is_old = |record: &[u8]| {
        Published::from_record(record)
            .is_ok_and(|it| Duration::from_millis(now.saturating_sub(it.elapsed)) >= retention)
    };
    let note = |last: &[u8], writes: &mut Writes| {
        let stamp = WriteStamp::at_end_of(last).unwrap_or_default();
        writes.put(Table::FeedStart, kind.as_bytes(), stamp.to_record());
    };
    delete_in_steps(&shard.lease, Table::Feed, from, &prefix_end(&prefix), &is_old, &note).await
}

#[cfg(test)]
#[test]
fn replies_match_their_fixtures() {
    crate::codec::fixtures::Samples::default().cbor::<FeedPage>("feed").check("wire", "catalog");
}
