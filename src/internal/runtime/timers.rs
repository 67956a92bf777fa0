//! Fires timers: entities' reminders, and workflows' timers, deadlines and retentions.
//!
//! Timers wait on disk, in the order of their times, and not in memory. One fires by having its
//! owner woken, and stays in its table until that owner moves or clears it.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{OwnerId, unreadable, work_queue::WorkQueue};
use crate::{
    actor::Failure,
    shard::{Lease, Table, after},
};

const PAGE_BYTES: usize = 4 * 1024;

/// The time is read at least this often, in case it has jumped.
const SCAN_INTERVAL_MAX: Duration = Duration::from_secs(1);

/// The table is read at most this often, so this is the precision of timers.
const SCAN_INTERVAL_MIN: Duration = Duration::from_millis(10);

/// With this many owners waiting to be woken, further timers stay on disk.
const WAITING_MAX: usize = 100_000;

/// Which time a timer goes by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timeline {
    /// The cluster's, since 1970.
    Date,
    /// What the shard's leaders have seen pass, which no wall clock changes.
    Elapsed,
}

impl Timeline {
    pub(super) fn table(self) -> Table {
        match self {
            Self::Date => Table::Due,
            Self::Elapsed => Table::Expiring,
        }
    }
}

/// The timers of one shard on one timeline.
#[derive(Default)]
pub(super) struct Timers {
    /// Whether the last scan found one that had not fired.
    is_any_set: AtomicBool,
    /// The earliest time that has been submitted since the last scan.
    earliest_new: Mutex<Option<u64>>,
    any_added: Notify,
    /// Not for those that are so far off that the next regular scan is soon enough.
    near_one_added: Notify,
}

impl Timers {
    pub(super) fn is_any_set(&self) -> bool {
        self.is_any_set.load(Relaxed)
    }

    /// A timer for `due` has been submitted, or has fired and must fire again.
    pub(super) fn announce(&self, due: u64, now: u64) {
        let mut earliest = self.earliest_new.lock();
        *earliest = Some(earliest.map_or(due, |earlier| earlier.min(due)));
        self.any_added.notify_one();
        if Duration::from_millis(due.saturating_sub(now)) <= SCAN_INTERVAL_MAX * 2 {
            self.near_one_added.notify_one();
        }
    }

    /// Puts the owner of each timer in `table` into `to_wake`, when the timer is due.
    pub(super) async fn fire(
        &self,
        lease: &Lease,
        table: Table,
        now: impl Fn() -> u64,
        to_wake: &WorkQueue<OwnerId>,
    ) -> Result<(), Failure> {
        let malformed = || unreadable("a timer's key");
        // The timers before it have fired.
        let mut cursor = Vec::new();
        loop {
            let earliest_new = self.earliest_new.lock().take();
            if let Some(due) = earliest_new {
                lease.settled().await?;
                cursor = cursor.min(due.to_be_bytes().to_vec());
            }
            let page = lease.state().scan(table, &cursor, PAGE_BYTES).map_err(unreadable)?;
            self.is_any_set.store(!page.is_empty(), Relaxed);
            let now = now();
            let mut until_next = None;
            for (key, _) in &page {
                let (due, owner) = key.split_first_chunk().ok_or_else(malformed)?;
                let due = u64::from_be_bytes(*due);
                until_next = Some(Duration::from_millis(due.saturating_sub(now)));
                if due > now || to_wake.len() >= WAITING_MAX {
                    break;
                }
                to_wake.push(OwnerId::parse(owner).ok_or_else(malformed)?);
                cursor = after(key);
            }
            sleep(SCAN_INTERVAL_MIN).await;
            match until_next {
                Some(wait) => {
                    let wait = wait.saturating_sub(SCAN_INTERVAL_MIN).min(SCAN_INTERVAL_MAX);
                    let _ = timeout(wait, self.near_one_added.notified()).await;
                }
                None => self.any_added.notified().await,
            }
        }
    }
}
