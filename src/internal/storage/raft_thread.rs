//! Checks, in debug builds, that the Raft thread does not read the disk.
//!
//! One slow read there would delay the probes of all shards, and could cost every lease.

use std::cell::Cell;

thread_local! {
    static IS_RAFT_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Marks the present thread until it is dropped, which must happen on that thread.
pub(crate) struct RaftThreadMark(());

impl RaftThreadMark {
    pub(crate) fn set() -> Self {
        IS_RAFT_THREAD.set(true);
        Self(())
    }
}

impl Drop for RaftThreadMark {
    fn drop(&mut self) {
        IS_RAFT_THREAD.set(false);
    }
}

pub(super) fn assert_elsewhere() {
    debug_assert!(!IS_RAFT_THREAD.get(), "the store was read on the Raft thread");
}
