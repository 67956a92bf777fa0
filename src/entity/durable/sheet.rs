//! One table under one lease, as it will be once all that was submitted has committed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use super::ledger::unreadable;
use crate::{
    actor::Failure,
    codec::cbor::Record,
    shard::{Lease, Table, Writes, after},
};

/// What one step of a scan reads from the store.
const PAGE_BYTES: usize = 8 * 1024;

/// `None` deletes.
pub(super) type Draft = BTreeMap<Vec<u8>, Option<Bytes>>;

/// Changes gather in a draft, which reads see at once.
pub(crate) struct Sheet {
    lease: Lease,
    pub(super) table: Table,
    draft: Draft,
    /// At least the draft's bytes.
    pub(super) bytes: usize,
    /// Keys that only the draft has.
    fresh: BTreeSet<Vec<u8>>,
    /// Writes that may not show in the store yet, each with the number of its last submission.
    /// The lease's bound on uncommitted writes bounds them.
    pending: BTreeMap<Vec<u8>, (u64, Option<Bytes>)>,
    order: VecDeque<(u64, Vec<u8>)>,
}

impl Sheet {
    pub(super) fn new(lease: Lease, table: Table) -> Self {
        let (draft, bytes, fresh, pending, order) = Default::default();
        Self { lease, table, draft, bytes, fresh, pending, order }
    }

    pub(crate) fn get<R: Record>(&self, key: &[u8]) -> Result<Option<R>, Failure> {
        let known = self.draft.get(key).or_else(|| self.pending.get(key).map(|(_, value)| value));
        let bytes = match known {
            Some(value) => value.clone(),
            None => self.lease.state().get(self.table, key).map_err(unreadable)?,
        };
        bytes.map(|bytes| R::from_record(&bytes)).transpose().map_err(unreadable)
    }

    /// The first `limit` records with keys in `from..to`.
    pub(crate) fn range<R: Record>(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, R)>, Failure> {
        let stored = self.lease.state();
        let mut from = from.to_vec();
        let mut found = Vec::new();
        while found.len() < limit && *from < *to {
            let page = stored.range(self.table, &from, to, PAGE_BYTES).map_err(unreadable)?;
            let end = page.last().map_or_else(|| to.to_vec(), |(last, _)| after(last));
            let mut merged: BTreeMap<&[u8], _> =
                page.iter().map(|(key, value)| (&key[..], Some(value))).collect();
            let span = from..end.clone();
            let pending = self.pending.range(span.clone()).map(|(key, (_, value))| (key, value));
            let newer = pending.chain(self.draft.range(span));
            merged.extend(newer.map(|(key, value)| (&key[..], value.as_ref())));
            let live = merged.into_iter().filter_map(|(key, value)| Some((key, value?)));
            for (key, value) in live.take(limit - found.len()) {
                found.push((key.to_vec(), R::from_record(value).map_err(unreadable)?));
            }
            from = end;
        }
        Ok(found)
    }

    pub(crate) fn put(&mut self, key: Vec<u8>, record: &impl Record) {
        self.set(key, Some(record.to_record()));
    }

    /// For a key that has no record. If the same draft deletes it again, nothing is written.
    pub(crate) fn insert(&mut self, key: Vec<u8>, record: &impl Record) {
        if !self.draft.contains_key(&key) {
            self.fresh.insert(key.clone());
        }
        self.put(key, record);
    }

    pub(crate) fn delete(&mut self, key: Vec<u8>) {
        match self.fresh.remove(&key) {
            true => drop(self.draft.remove(&key)),
            false => self.set(key, None),
        }
    }

    pub(super) fn set(&mut self, key: Vec<u8>, value: Option<Bytes>) {
        self.bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
        self.draft.insert(key, value);
    }

    pub(super) fn take_draft(&mut self) -> Draft {
        self.fresh.clear();
        self.bytes = 0;
        std::mem::take(&mut self.draft)
    }

    pub(super) fn write(&self, draft: &Draft, writes: &mut Writes) {
        for (key, value) in draft {
            match value {
                Some(value) => writes.put(self.table, key, value.clone()),
                None => writes.delete(self.table, key),
            }
        }
    }

    pub(super) fn submitted(&mut self, draft: Draft, number: u64) {
        for (key, value) in draft {
            self.order.push_back((number, key.clone()));
            self.pending.insert(key, (number, value));
        }
    }

    /// Drops the copies of the submissions up to `visible`.
    pub(super) fn tidy(&mut self, visible: u64) {
        while let Some((number, key)) = self.order.pop_front_if(|(number, _)| *number <= visible) {
            if self.pending.get(&key).is_some_and(|(last, _)| *last == number) {
                self.pending.remove(&key);
            }
        }
    }

    pub(super) fn is_tidy(&self) -> bool {
        self.order.is_empty()
    }
}
