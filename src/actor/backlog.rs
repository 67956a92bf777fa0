//! The list of mailboxes that have a backlog. Measuring a node visits only these, and needs nothing
//! from a scheduler, which may be blocked.

use std::{collections::BTreeMap, sync::Weak};

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;

use super::Label;
use crate::collections::VecMap;

/// The mailboxes that are surveyed at once.
const SURVEYS_MAX: usize = 16;

/// What waits in one mailbox.
#[derive(Debug, Clone)]
pub(crate) struct MailboxSurvey {
    pub(crate) id: u64,
    pub(crate) label: Label,
    pub(crate) depth: usize,
    pub(crate) capacity: usize,
    pub(crate) handled: u64,
    pub(crate) types: TypeCounts,
}

/// About how many messages there are of each type.
pub(super) type TypeCounts = BTreeMap<&'static str, usize>;

/// What the list needs of a mailbox.
pub(super) trait Backlogged: Send + Sync {
    /// The mailbox's depth. At zero it counts itself as off the list.
    fn listed_depth(&self) -> usize;

    /// Its depth and its capacity.
    fn fullness(&self) -> (usize, usize);

    /// Also asks its actor to report on its batch.
    fn survey(&self) -> MailboxSurvey;
}

/// The mailboxes that have had a backlog since the last measurement, each once.
#[derive(Default)]
pub(super) struct Backlog {
    added: SegQueue<Weak<dyn Backlogged>>,
    listed: Mutex<Vec<Weak<dyn Backlogged>>>,
    /// The answers to the last survey, by actor.
    batches: Mutex<VecMap<u64, TypeCounts>>,
}

impl Backlog {
    pub(super) fn add(&self, mailbox: Weak<impl Backlogged + 'static>) {
        self.added.push(mailbox);
    }

    pub(super) fn report_batch(&self, actor: u64, types: TypeCounts) {
        self.batches.lock().insert(actor, types);
    }

    /// The total and the greatest depth. It takes empty mailboxes off the list.
    pub(super) fn measure(&self) -> (usize, usize) {
        let mut listed = self.listed.lock();
        listed.extend((0..self.added.len()).map_while(|_| self.added.pop()));
        let mut total = 0;
        let mut deepest = 0;
        listed.retain(|mailbox| {
            let depth = mailbox.upgrade().map_or(0, |mailbox| mailbox.listed_depth());
            total += depth;
            deepest = deepest.max(depth);
            depth > 0
        });
        (total, deepest)
    }

    /// The deepest of the mailboxes for which `is_wanted(depth, capacity)`. The types of the
    /// messages that an actor has taken into its batch show from the second call on.
    pub(super) fn survey(&self, is_wanted: &dyn Fn(usize, usize) -> bool) -> Vec<MailboxSurvey> {
        let listed: Vec<_> = self.listed.lock().iter().filter_map(Weak::upgrade).collect();
        let mut deepest = Vec::new();
        for mailbox in &listed {
            let (depth, capacity) = mailbox.fullness();
            if is_wanted(depth, capacity) {
                let rank = deepest.partition_point(|&(other, _)| other >= depth);
                deepest.insert(rank, (depth, mailbox));
                deepest.truncate(SURVEYS_MAX);
            }
        }
        let mut batches = std::mem::take(&mut *self.batches.lock());
        let surveys = deepest.iter().map(|(_, mailbox)| {
            let mut survey = mailbox.survey();
            for (name, count) in batches.remove(&survey.id).unwrap_or_default() {
                *survey.types.entry(name).or_default() += count;
            }
            survey
        });
        surveys.collect()
    }
}
