//! One writer's changes to one table that the store may not show yet, so that it reads its own writes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use crate::{
    shard::{State, Table, Writes, after},
    storage,
};

/// What one step of a scan reads from the store.
const PAGE_BYTES: usize = 8 * 1024;

/// In all of its maps, `None` stands for a deletion.
pub(super) struct Overlay {
    pub(super) table: Table,
    /// Not submitted yet.
    changes: BTreeMap<Vec<u8>, Option<Bytes>>,
    /// Keys among the changes that had no record before.
    new_keys: BTreeSet<Vec<u8>>,
    /// Each with the number of its last submission. The lease's bound on uncommitted writes bounds them.
    submitted: BTreeMap<Vec<u8>, (u64, Option<Bytes>)>,
    submitted_in_order: VecDeque<(u64, Vec<u8>)>,
}

impl Overlay {
    pub(super) fn new(table: Table) -> Self {
        Self {
            table,
            changes: BTreeMap::new(),
            new_keys: BTreeSet::new(),
            submitted: BTreeMap::new(),
            submitted_in_order: VecDeque::new(),
        }
    }

    /// `None` if the store must be asked.
    pub(super) fn get(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        self.changes.get(key).or_else(|| self.submitted.get(key).map(|(_, value)| value))
    }

    /// The first `limit` pairs with keys in `from..to`, of `stored` with this laid over it.
    pub(super) fn range(
        &self,
        stored: &State,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>, storage::Error> {
        let mut from = from.to_vec();
        let mut found = Vec::new();
        while found.len() < limit && *from < *to {
            let page = stored.range(self.table, &from, to, PAGE_BYTES)?;
            let end = page.last().map_or_else(|| to.to_vec(), |(last, _)| after(last));
            let span = from..end.clone();
            let mut merged = BTreeMap::<&[u8], _>::new();
            merged.extend(page.iter().map(|(key, value)| (&key[..], Some(value))));
            let submitted = self.submitted.range(span.clone()).map(|(key, (_, it))| (key, it));
            let newer = submitted.chain(self.changes.range(span));
            merged.extend(newer.map(|(key, value)| (&key[..], value.as_ref())));
            let live = merged.into_iter().filter_map(|(key, it)| Some((key.to_vec(), it?.clone())));
            found.extend(live.take(limit - found.len()));
            from = end;
        }
        Ok(found)
    }

    pub(super) fn put(&mut self, key: Vec<u8>, value: Bytes) {
        self.changes.insert(key, Some(value));
    }

    /// The writer knows that `key` has no record now.
    pub(super) fn note_absent(&mut self, key: &[u8]) {
        if !self.changes.contains_key(key) {
            self.new_keys.insert(key.into());
        }
    }

    pub(super) fn delete(&mut self, key: Vec<u8>) {
        match self.new_keys.remove(&key) {
            true => self.changes.remove(&key),
            false => self.changes.insert(key, None),
        };
    }

    pub(super) fn write_changes(&self, writes: &mut Writes) {
        for (key, value) in &self.changes {
            match value {
                Some(value) => writes.put(self.table, key, value.clone()),
                None => writes.delete(self.table, key),
            }
        }
    }

    pub(super) fn roll_back(&mut self) {
        self.new_keys.clear();
        self.changes.clear();
    }

    /// The changes have been submitted under this number.
    pub(super) fn submitted(&mut self, number: u64) {
        self.new_keys.clear();
        for (key, value) in std::mem::take(&mut self.changes) {
            self.submitted_in_order.push_back((number, key.clone()));
            self.submitted.insert(key, (number, value));
        }
    }

    /// Drops the copies of the submissions up to `visible`, and returns whether any is left.
    pub(super) fn trim(&mut self, visible: u64) -> bool {
        while let Some((number, key)) =
            self.submitted_in_order.pop_front_if(|(number, _)| *number <= visible)
        {
            if self.submitted.get(&key).is_some_and(|(last, _)| *last == number) {
                self.submitted.remove(&key);
            }
        }
        !self.submitted_in_order.is_empty()
    }
}
