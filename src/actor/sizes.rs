//! What actors say of their memory.

use std::{cmp::Reverse, collections::BTreeMap};

use parking_lot::Mutex;

use super::{Actors, Label, current};

/// Only the largest are of interest. At twice this many, the smaller half is forgotten.
const KEPT: usize = 1024;

/// Says how many bytes the state of the running actor holds, so that the architect can name the
/// largest. Call it from a hook or a handler, whenever the size has changed by much; it takes a
/// lock. Outside an actor it does nothing.
pub fn report_state(bytes: usize) {
    current::report_size(None, bytes);
}

/// Like [`report_state`], for one buffer of the running actor, so that the architect can say if it
/// keeps growing.
pub fn report_buffer(name: &'static str, bytes: usize) {
    current::report_size(Some(name), bytes);
}

#[derive(Debug, Clone)]
pub(crate) struct Size {
    pub(crate) id: u64,
    pub(crate) actor: Label,
    /// `None` for its state.
    pub(crate) buffer: Option<&'static str>,
    pub(crate) bytes: usize,
}

#[derive(Default)]
pub(super) struct Sizes(Mutex<BTreeMap<(u64, Option<&'static str>), Size>>);

impl Sizes {
    pub(super) fn report(&self, size: Size) {
        let mut sizes = self.0.lock();
        sizes.insert((size.id, size.buffer), size);
        if sizes.len() >= 2 * KEPT {
            let mut all: Vec<_> = std::mem::take(&mut *sizes).into_iter().collect();
            all.select_nth_unstable_by_key(KEPT, |(_, size)| Reverse(size.bytes));
            sizes.extend(all.into_iter().take(KEPT));
        }
    }

    pub(super) fn forget(&self, id: u64) {
        self.0.lock().extract_if((id, None)..(id + 1, None), |_, _| true).for_each(drop);
    }
}

impl Actors {
    /// The largest first.
    pub(crate) fn reported_sizes(&self) -> Vec<Size> {
        let mut sizes: Vec<_> = self.core.sizes.0.lock().values().cloned().collect();
        sizes.sort_by_key(|size| Reverse(size.bytes));
        sizes
    }

    /// The number of registered names.
    pub(crate) fn name_count(&self) -> usize {
        self.core.registry.len()
    }

    /// The registered name of a recent child of the root.
    pub(crate) fn newest_name(&self) -> Option<String> {
        let children = self.core.root.children_from(self.last_id().saturating_sub(KEPT as u64));
        children.iter().rev().find_map(|child| child.name.as_deref().map(str::to_owned))
    }
}
