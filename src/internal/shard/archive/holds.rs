//! What a leader keeps for each backup that is under way: its holds, and then a view of its store.
//!
//! Both expire, so a backup that is abandoned costs only a moment and some disk space.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{collections::VecMap, env::Moment, shard::Lease, storage::View};

/// Backups that one node serves at once, abandoned attempts included.
const CUTS_MAX: usize = 8;

/// By the number that the backup's node has drawn for its attempt.
#[derive(Default)]
pub(in crate::shard) struct LocalCuts(pub(super) Mutex<VecMap<u64, LocalCut>>);

/// This node's part of one cut.
pub(super) struct LocalCut {
    /// Empty once they are released.
    pub(super) held: Vec<Lease>,
    /// The end of the hold, and after that of the view.
    pub(super) until: Moment,
    pub(super) view: Option<Arc<dyn View>>,
}

impl LocalCuts {
    /// Stops the messages between these leases' shards and others.
    pub(super) fn hold(&self, id: u64, held: Vec<Lease>, until: Moment) -> Result<(), String> {
        let mut cuts = self.0.lock();
        if cuts.len() >= CUTS_MAX {
            return Err(format!("it serves {CUTS_MAX} backups already"));
        }
        held.iter().for_each(|lease| lease.hold(until));
        cuts.insert(id, LocalCut { held, until, view: None });
        Ok(())
    }

    /// Ends the hold on `leases`, as far as no other backup needs it.
    pub(super) fn lift(&self, leases: &[Lease]) {
        let cuts = self.0.lock();
        for lease in leases {
            let holds = |cut: &&LocalCut| cut.held.iter().any(|it| it.shard() == lease.shard());
            let until = cuts.values().filter(holds).map(|cut| cut.until).max();
            lease.hold(until.unwrap_or_default());
        }
    }
}
