//! Wakes entities whose reminders are due, and workflows whose timers or retentions are over.
//! Alarms wait on disk, not in memory.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    ledger::{Ledger, unreadable},
    records::{EntityId, millis},
};
use crate::{
    actor::Failure,
    shard::{Table, after},
};

const PAGE_BYTES: usize = 4 * 1024;

/// The time is read at least this often, in case it has jumped.
const NAP_MAX: Duration = Duration::from_secs(1);

/// The pause between two looks at the table, and so the precision of reminders.
const NAP_MIN: Duration = Duration::from_millis(10);

/// With this many entities waiting to be woken, further reminders stay on disk.
const WAITING_MAX: usize = 100_000;

/// Which time an alarm goes by.
#[derive(Clone, Copy)]
pub(super) enum Timeline {
    /// The cluster's, since 1970.
    Date,
    /// What the shard's leaders have seen pass, which no wall clock changes.
    Elapsed,
}

#[derive(Default)]
pub(super) struct Alarms {
    /// Whether the last look at the table found one that had not rung.
    is_any_set: AtomicBool,
    /// The earliest time that has been submitted since the table was last read.
    announced: Mutex<Option<u64>>,
    changed: Notify,
    /// Not for those that are so far off that the next look at the table is soon enough.
    is_urgent: Notify,
}

impl Alarms {
    pub(super) fn is_any_set(&self) -> bool {
        self.is_any_set.load(Relaxed)
    }

    /// A reminder for `due` has been submitted, or was found not to be due after all.
    pub(super) fn announce(&self, due: u64) {
        self.note(due);
        self.is_urgent.notify_one();
    }

    /// The same, given the time. Many reminders that are far off then cost one look a second.
    pub(super) fn announce_at(&self, due: u64, now: u64) {
        let is_far = Duration::from_millis(due.saturating_sub(now)) > NAP_MAX * 2;
        if is_far { self.note(due) } else { self.announce(due) }
    }

    fn note(&self, due: u64) {
        let mut announced = self.announced.lock();
        *announced = Some(announced.map_or(due, |earlier| earlier.min(due)));
        self.changed.notify_one();
    }
}

pub(super) async fn ring(ledger: &Ledger, timeline: Timeline) -> Result<(), Failure> {
    let (alarms, table) = match timeline {
        Timeline::Date => (&ledger.alarms, Table::Due),
        Timeline::Elapsed => (&ledger.expiries, Table::Expiring),
    };
    // Entities before the cursor have been marked, and the agenda will see to them.
    let mut cursor = Vec::new();
    loop {
        let announced = alarms.announced.lock().take();
        if let Some(due) = announced {
            ledger.lease.settled().await?;
            cursor = cursor.min(due.to_be_bytes().to_vec());
        }
        let page = ledger.lease.state().scan(table, &cursor, PAGE_BYTES).map_err(unreadable)?;
        alarms.is_any_set.store(!page.is_empty(), Relaxed);
        let now = match timeline {
            Timeline::Date => millis(ledger.env().cluster_time()),
            Timeline::Elapsed => ledger.elapsed(),
        };
        let mut next = None;
        for (key, _) in &page {
            let (due, id) =
                key.split_first_chunk().ok_or_else(|| unreadable("a reminder's key"))?;
            let due = u64::from_be_bytes(*due);
            next = Some(due);
            if due > now || ledger.to_wake.len() >= WAITING_MAX {
                break;
            }
            ledger.to_wake.mark(EntityId::parse(id).ok_or_else(|| unreadable("a reminder's key"))?);
            cursor = after(key);
        }
        sleep(NAP_MIN).await;
        match next.map(|due| Duration::from_millis(due.saturating_sub(now)).saturating_sub(NAP_MIN))
        {
            Some(nap) => _ = timeout(nap.min(NAP_MAX), alarms.is_urgent.notified()).await,
            None => alarms.changed.notified().await,
        }
    }
}
