//! Reads the overlay and the tables as one, at one moment.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;

use super::{
    Cause, Error, FirstFailure, KEY_BYTES_MAX, Space, Tables, View,
    changes::hash_key,
    overlay::{Run, merged},
    page,
};

/// Whether a store may be read.
pub(super) struct ReadGate {
    pub(super) failure: Arc<FirstFailure>,
    pub(super) is_closed: AtomicBool,
}

impl ReadGate {
    /// A read that fails, fails the store.
    pub(super) fn read<T>(&self, read: impl FnOnce() -> Result<T, Cause>) -> Result<T, Error> {
        super::raft_thread::assert_elsewhere();
        let is_closed = || self.is_closed.load(Relaxed);
        let outcome = self.failure.check().and_then(|()| match is_closed() {
            true => Err(Cause::Closed),
            false => {
                read().map_err(|it| if is_closed() { Cause::Closed } else { self.failure.set(it) })
            }
        });
        outcome.map_err(|cause| self.failure.error(cause))
    }
}

pub(super) struct StoreView {
    pub(super) gate: Arc<ReadGate>,
    /// Oldest first.
    pub(super) runs: Vec<Arc<Run>>,
    pub(super) tables: Arc<dyn Tables>,
}

/// A key that is too long to be stored is cut to one that still is, and so compares the same.
fn prefixed(space: Space, key: &[u8]) -> Vec<u8> {
    [&[space as u8], &key[..key.len().min(KEY_BYTES_MAX + 1)]].concat()
}

impl StoreView {
    /// The pairs with keys in `from..to`, without their space's number.
    pub(super) fn pairs<'a>(
        &'a self,
        from: &[u8],
        to: &'a [u8],
    ) -> impl Iterator<Item = Result<(Bytes, Bytes), Cause>> + use<'a> {
        let mut changes = merged(&self.runs, from).take_while(move |it| it.0 < to).peekable();
        let mut stored = self.tables.range(from, to).peekable();
        std::iter::from_fn(move || {
            loop {
                let is_first = |key: &[u8]| match stored.peek() {
                    Some(Ok((stored, _))) => key <= &stored[..],
                    next => next.is_none(),
                };
                let Some((key, value)) = changes.next_if(|(key, _)| { is_first }(key)) else {
                    return Some(stored.next()?.map(|(key, value)| (key.slice(1..), value)));
                };
                stored.next_if(|it| it.as_ref().is_ok_and(|(stored, _)| stored == key));
                if let Some(value) = value {
                    let pair = Bytes::from([&key[1..], value].concat());
                    let key_bytes = key.len() - 1;
                    return Some(Ok((pair.slice(..key_bytes), pair.slice(key_bytes..))));
                }
            }
        })
    }
}

// What is returned is copied, or it would keep a whole run in memory.
impl View for StoreView {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let key = prefixed(space, key);
        let hash = hash_key(&key);
        self.gate.read(|| match self.runs.iter().rev().find_map(|run| run.get(&key, hash)) {
            Some(changed) => Ok(changed.map(Bytes::copy_from_slice)),
            None => self.tables.get(&key),
        })
    }

    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error> {
        let [from, to] = [from, to].map(|key| prefixed(space, key));
        self.gate
            .read(|| if from < to { page(self.pairs(&from, &to), bytes_max) } else { Ok(vec![]) })
    }
}
