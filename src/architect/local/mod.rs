//! The rules about one node. All are pure.

pub(super) mod advice;
pub(super) mod alarms;
pub(super) mod memory;
pub(super) mod near_cache;
pub(super) mod schedulers;
pub(super) mod supervisors;
pub(super) mod tables;

/// A size, for a sentence.
fn bytes(count: u64) -> bytesize::ByteSize {
    bytesize::ByteSize(count)
}

fn mib(count: u64) -> f64 {
    count as f64 / (1024.0 * 1024.0)
}
