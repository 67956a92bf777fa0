//! The lines that the process's log has lost.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Whoever writes the log adds it to the router, as an extension.
#[derive(Clone, Default)]
pub(crate) struct DroppedLogLines(Arc<AtomicU64>);

impl DroppedLogLines {
    #[cfg(feature = "cli")]
    pub(crate) fn add_one(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
