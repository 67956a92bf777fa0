//! Stable sorts that share one copy of the algorithm, at the price of an allocation.

use std::cmp::Ordering;

pub(crate) fn sort_by_key<T, K: Ord>(items: &mut [T], mut key: impl FnMut(&T) -> K) {
    sort_by(items, |a, b| key(a).cmp(&key(b)));
}

pub(crate) fn sort_by<T>(items: &mut [T], mut compare: impl FnMut(&T, &T) -> Ordering) {
    let swaps = sorting_swaps(items.len(), &mut |a, b| compare(&items[a], &items[b]));
    for (index, other) in swaps.into_iter().enumerate() {
        items.swap(index, other);
    }
}

/// For each index in turn, the index to swap its item with.
fn sorting_swaps(length: usize, compare: &mut dyn FnMut(usize, usize) -> Ordering) -> Vec<usize> {
    let mut sources: Vec<usize> = (0..length).collect();
    sources.sort_by(|a, b| compare(*a, *b));
    for index in 0..length {
        // An item that stood at a lower index has been swapped away since.
        while sources[index] < index {
            sources[index] = sources[sources[index]];
        }
    }
    sources
}
