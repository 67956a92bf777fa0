//! The replies to calls that their nodes may still send again, under the keys that those made up.
//!
//! Each call says below which number its node has finished all calls to the shard. A call below that
//! is refused, so its record is of no more use, and its *cell* in the table `Calls` is written again.
//! So a shard has about as many records as calls are under way, and the store's overlay absorbs
//! their changes. Being data of the shard, they are in every checkpoint and snapshot.
//!
//! A record has the highest such number that its caller had named by then. So whichever record has
//! replaced another also shows a later leader that the other's call is finished.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::time::Instant;

use super::unreadable;
use crate::{
    actor::{Failure, Reason},
    shard::{Lease, State, Table, Writes, after},
};

/// Of one shard, each of about 64 bytes. So many gather only behind a call that stays open for long
/// under a flood; further writes then find no room, until it ends or those are older than any repeat.
const RECORDS_MAX: usize = 1 << 20;

const PAGE_BYTES: usize = 64 * 1024;

/// The key that a call's node has made up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct CallKey {
    pub(super) caller: u64,
    pub(super) number: u64,
    pub(super) finished_below: u64,
    /// A hash of the owner that is called.
    pub(super) owner: u64,
}

impl CallKey {
    const VERSION: u8 = 1;

    /// A record is this, and then the reply.
    fn to_bytes(self) -> [u8; 33] {
        let mut bytes = [Self::VERSION; 33];
        let numbers = [self.caller, self.number, self.finished_below, self.owner];
        for (place, number) in bytes[1..].chunks_exact_mut(8).zip(numbers) {
            place.copy_from_slice(&number.to_be_bytes());
        }
        bytes
    }

    /// Leaves the reply in `record`.
    fn take_from(record: &mut Bytes) -> Result<Self, Failure> {
        if record.len() < 33 || record.get_u8() != Self::VERSION {
            return Err(unreadable("the record of a call has an unknown form"));
        }
        let [caller, number, finished_below, owner] = [(); 4].map(|()| record.get_u64());
        Ok(Self { caller, number, finished_below, owner })
    }
}

/// A leader's index of the table.
#[derive(Default)]
pub(super) struct CallRecords {
    callers: BTreeMap<u64, Caller>,
    open_records: usize,
    /// No cell from this one on has been used.
    next_cell: u64,
    /// Replies that may not show in the store yet, by the number of their submission.
    recent: VecDeque<(u64, Bytes)>,
}

#[derive(Default)]
struct Caller {
    finished_below: u64,
    /// By the calls' numbers, none of which is below that.
    open: BTreeMap<u64, OpenRecord>,
    /// The last is used first.
    free_cells: Vec<u64>,
    /// So many of the first have been free since the last pass of [`CallRecords::expire`].
    unused_cells: usize,
    /// For the last passes of [`CallRecords::expire`], when each was and the next submission then.
    /// This stands in for a time in each record.
    submitted_at: VecDeque<(Instant, u64)>,
}

#[derive(Clone, Copy)]
struct OpenRecord {
    owner: u64,
    cell: u64,
    /// It is 0 for those of earlier leaders.
    submission: u64,
}

impl Caller {
    /// Says how many records that has freed.
    fn finish_below(&mut self, number: u64) -> usize {
        self.finished_below = self.finished_below.max(number);
        let before = self.open.len();
        while let Some(first) = self.open.first_entry().filter(|it| *it.key() < number) {
            self.free_cells.push(first.remove().cell);
        }
        before - self.open.len()
    }
}

/// Nobody hears it.
const FINISHED: Failure = Failure::OutcomeUnknown(Reason::Timeout);

impl CallRecords {
    pub(super) fn load(stored: &State) -> Result<Self, Failure> {
        let mut this = Self::default();
        let mut from = Vec::new();
        loop {
            let page = stored.scan(Table::Calls, &from, PAGE_BYTES).map_err(unreadable)?;
            let Some((last, _)) = page.last() else { return Ok(this) };
            from = after(last);
            for (mut cell, mut record) in page {
                let cell = cell.try_get_u64().map_err(unreadable)?;
                this.index(CallKey::take_from(&mut record)?, cell, 0);
            }
        }
    }

    fn index(&mut self, key: CallKey, cell: u64, submission: u64) {
        self.next_cell = self.next_cell.max(cell + 1);
        let caller = self.callers.entry(key.caller).or_default();
        match caller.open.insert(key.number, OpenRecord { owner: key.owner, cell, submission }) {
            // A call under the application's key is recorded again if its first record is not found.
            Some(earlier) => caller.free_cells.push(earlier.cell),
            None => self.open_records += 1,
        }
        self.open_records -= caller.finish_below(key.finished_below.max(caller.finished_below));
    }

    /// The reply to an earlier attempt. It fails if the caller has finished with the call.
    pub(super) fn find(&self, key: CallKey) -> Result<Option<FirstReply>, Failure> {
        let Some(caller) = self.callers.get(&key.caller) else { return Ok(None) };
        if key.number < caller.finished_below {
            return Err(FINISHED);
        }
        Ok(caller.open.get(&key.number).map(|record| {
            match self.recent.binary_search_by_key(&record.submission, |it| it.0) {
                Ok(at) => FirstReply::Recent(self.recent[at].1.clone()),
                Err(_) => FirstReply::Stored(record.cell),
            }
        }))
    }

    /// Whether the same node has had a later call to this owner recorded, or may have had.
    pub(super) fn is_overtaken(&self, key: CallKey) -> bool {
        self.callers.get(&key.caller).is_some_and(|caller| {
            key.number < caller.finished_below
                || caller.open.range(key.number + 1..).any(|(_, it)| it.owner == key.owner)
        })
    }

    /// A call that frees records always has room.
    pub(super) fn has_room_for(&self, key: CallKey) -> bool {
        let first = || self.callers.get(&key.caller)?.open.keys().next();
        self.open_records < RECORDS_MAX || first().is_some_and(|it| *it < key.finished_below)
    }

    /// Adds the call's record to `writes`, and gives its cell. It needs none if the caller has
    /// finished with it meanwhile. Nothing else may change this before [`Self::submitted`].
    pub(super) fn write(&self, key: CallKey, reply: &[u8], writes: &mut Writes) -> Option<u64> {
        let caller = self.callers.get(&key.caller);
        let finished_below = caller.map_or(0, |it| it.finished_below).max(key.finished_below);
        if key.number < finished_below {
            return None;
        }
        let cell = caller.and_then(|it| it.free_cells.last().copied()).unwrap_or(self.next_cell);
        let head = CallKey { finished_below, ..key }.to_bytes();
        writes.change(Table::Calls, &[&cell.to_be_bytes()], Some(&[&head, reply]));
        Some(cell)
    }

    /// The submissions up to `visible` show in the store.
    pub(super) fn submitted(
        &mut self,
        (key, reply): (CallKey, Bytes),
        cell: u64,
        submission: u64,
        visible: u64,
    ) {
        if let Some(caller) = self.callers.get_mut(&key.caller) {
            caller.free_cells.pop();
            caller.unused_cells = caller.unused_cells.min(caller.free_cells.len());
        }
        self.index(key, cell, submission);
        self.forget_replies(visible);
        self.recent.push_back((submission, reply));
    }

    pub(super) fn forget_replies(&mut self, visible: u64) {
        while self.recent.pop_front_if(|(submission, _)| *submission <= visible).is_some() {}
    }

    /// Forgets the records that are older than `retention`, and the callers that have no others.
    /// Returns the cells that are to be deleted, which are never used again.
    pub(super) fn expire(&mut self, retention: Duration, next_submission: u64) -> Vec<u64> {
        let now = Instant::now();
        let mut unused = Vec::new();
        self.recent.shrink_to(self.recent.len() * 4);
        self.callers.retain(|_, caller| {
            let Caller { open, free_cells, unused_cells, submitted_at, .. } = caller;
            submitted_at.push_back((now, next_submission));
            while let Some((_, next)) = submitted_at.pop_front_if(|it| now - it.0 >= retention) {
                let old = open.extract_if(.., |_, record| record.submission < next);
                let before = free_cells.len();
                free_cells.extend(old.map(|(_, record)| record.cell));
                self.open_records -= free_cells.len() - before;
            }
            // The latest record is among the open ones until it is old, and all before it then are.
            let deleted = if open.is_empty() { free_cells.len() } else { *unused_cells };
            unused.extend(free_cells.drain(..deleted));
            *unused_cells = free_cells.len();
            !open.is_empty()
        });
        unused
    }
}

pub(super) enum FirstReply {
    Recent(Bytes),
    /// In this cell.
    Stored(u64),
}

impl FirstReply {
    pub(super) fn read(self, key: CallKey, lease: &Lease) -> Result<Bytes, Failure> {
        let cell = match self {
            Self::Recent(reply) => return Ok(reply),
            Self::Stored(cell) => cell.to_be_bytes(),
        };
        // The cell may have been taken since it was found.
        let mut record =
            lease.state().get(Table::Calls, &cell).map_err(unreadable)?.ok_or(FINISHED)?;
        let found = CallKey::take_from(&mut record)?;
        if (found.caller, found.number) == (key.caller, key.number) {
            Ok(record)
        } else {
            Err(FINISHED)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u64, finished_below: u64) -> CallKey {
        CallKey { caller: 7, number, finished_below, owner: number % 2 }
    }

    /// Returns the cell.
    fn record(records: &mut CallRecords, key: CallKey) -> Option<u64> {
        let cell = records.write(key, b"reply", &mut Writes::default())?;
        records.submitted((key, "reply".into()), cell, key.number + 1, 0);
        Some(cell)
    }

    #[test]
    fn a_record_keeps_its_stored_form() {
        let stored =
            b"\x01\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x01ok";
        let mut record = Bytes::from_static(stored);
        assert_eq!((CallKey::take_from(&mut record), &record[..]), (Ok(key(5, 3)), &b"ok"[..]));
        assert_eq!(key(5, 3).to_bytes(), stored[..33]);
    }

    #[test]
    fn cells_are_as_few_as_the_open_calls_and_a_finished_call_is_refused() {
        let mut records = CallRecords::default();
        let cells = (0..1000).map(|n| record(&mut records, key(n, n.saturating_sub(9))).unwrap());
        assert_eq!(cells.max(), Some(10));
        assert!(matches!(records.find(key(990, 0)), Ok(Some(FirstReply::Recent(_)))));
        assert!(matches!(records.find(key(1000, 0)), Ok(None)));
        assert!(records.find(key(989, 0)).is_err() && record(&mut records, key(989, 0)).is_none());
        let overtaken = [989, 997, 998, 999].map(|n| records.is_overtaken(key(n, 0)));
        assert_eq!(overtaken, [true, true, false, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_cells_of_a_burst_are_deleted_while_their_caller_goes_on() {
        let mut records = CallRecords::default();
        (0..100).for_each(|n| _ = record(&mut records, key(n, 0)));
        let mut deleted = Vec::new();
        for n in 100..104 {
            record(&mut records, key(n, n));
            deleted.push(records.expire(Duration::from_secs(30), n + 2).len());
        }
        assert_eq!(deleted, [0, 99, 0, 0]);
    }

    #[test]
    fn a_full_table_takes_the_call_that_frees_it() {
        let mut records = CallRecords::default();
        record(&mut records, key(5, 0));
        records.open_records = RECORDS_MAX;
        assert!(!records.has_room_for(key(9, 5)) && records.has_room_for(key(9, 6)));
    }

    #[tokio::test(start_paused = true)]
    async fn records_behind_a_call_that_stays_open_go_by_their_age_and_a_silent_caller_leaves_none()
    {
        let retention = Duration::from_secs(30);
        let mut records = CallRecords::default();
        let mut deleted = Vec::new();
        for pass in 0..12 {
            if pass < 6 {
                record(&mut records, key(pass + 1, 0));
            }
            deleted.push(records.expire(retention, pass.min(5) + 3).len());
            assert_eq!(records.find(key(1, 0)).unwrap().is_some(), pass < 3, "{pass}");
            tokio::time::advance(retention / 3).await;
        }
        assert_eq!(deleted, [0, 0, 0, 0, 0, 0, 1, 1, 2, 0, 0, 0]);
        assert!(records.callers.is_empty() && records.open_records == 0);
    }
}
