//! The sizes that actors have reported of their state and their buffers.

use std::{cmp::Reverse, collections::BTreeMap};

use parking_lot::Mutex;

use super::Label;
use crate::collections::sort_by_key;

/// Only the largest are of interest. At twice this many, the smaller half is forgotten.
const KEPT: usize = 1024;

#[derive(Debug, Clone)]
pub(crate) struct ReportedSize {
    pub(crate) id: u64,
    pub(crate) actor: Label,
    /// `None` for its state.
    pub(crate) buffer: Option<&'static str>,
    pub(crate) bytes: usize,
}

/// By actor and buffer.
#[derive(Default)]
pub(super) struct ReportedSizes(Mutex<SizeMap>);

type SizeMap = BTreeMap<(u64, Option<&'static str>), ReportedSize>;

impl ReportedSizes {
    pub(super) fn report(&self, size: ReportedSize) {
        let mut sizes = self.0.lock();
        sizes.insert((size.id, size.buffer), size);
        if sizes.len() >= 2 * KEPT {
            for small in &largest_first(&sizes)[KEPT..] {
                sizes.remove(&(small.id, small.buffer));
            }
        }
    }

    pub(super) fn forget(&self, id: u64) {
        self.0.lock().extract_if((id, None)..(id + 1, None), |_, _| true).for_each(drop);
    }

    pub(super) fn largest_first(&self) -> Vec<ReportedSize> {
        largest_first(&self.0.lock())
    }
}

fn largest_first(sizes: &SizeMap) -> Vec<ReportedSize> {
    let mut sizes: Vec<_> = sizes.values().cloned().collect();
    sort_by_key(&mut sizes, |size| Reverse(size.bytes));
    sizes
}
