//! The workflows of one shard whose code is kept in memory. Any other is replayed at each event.

use std::{collections::BTreeMap, sync::Arc};

use super::state::Run;
use crate::{collections::VecMap, remote::admission::is_within_share, workflow::limits::split_key};

/// One type gets half of these at most.
const RUNS_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct KeptRuns {
    by_type: VecMap<Box<str>, BTreeMap<Arc<str>, Box<Run>>>,
}

impl KeptRuns {
    pub(super) fn take(&mut self, key: &str) -> Option<Box<Run>> {
        self.by_type.get_mut(split_key(key).0)?.remove(key)
    }

    /// Drops it if its type has its share.
    pub(super) fn offer(&mut self, run: Box<Run>) {
        let free = RUNS_MAX - self.by_type.values().map(BTreeMap::len).sum::<usize>();
        let kind = split_key(&run.key).0;
        let runs = match self.by_type.get_mut(kind) {
            Some(runs) => runs,
            None => self.by_type.entry(kind.into()).or_default(),
        };
        if is_within_share(runs.len(), free) {
            runs.insert(run.key.clone(), run);
        }
    }

    pub(super) fn retain(&mut self, mut keeps: impl FnMut(&Run) -> bool) {
        self.by_type.values_mut().for_each(|runs| runs.retain(|_, run| keeps(run)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_type.values().all(BTreeMap::is_empty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_with_any_number_of_workflows_leaves_room_for_another() {
        let mut kept = KeptRuns::default();
        let counts = ["flood", "other"].map(|kind| {
            let keys = (0..2 * RUNS_MAX).map(|id| Arc::<str>::from(format!("{kind}/{id}")));
            keys.clone().for_each(|key| kept.offer(Run::new(key, Default::default())));
            keys.filter(|key| kept.take(key).map(|run| kept.offer(run)).is_some()).count()
        });
        assert_eq!(counts, [RUNS_MAX / 2, RUNS_MAX / 4]);
    }
}
