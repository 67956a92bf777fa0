//! The thread that compacts the tables: after checkpoints, and to give back the room of deleted data.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    Cause, FirstFailure,
    tree::{Tree, Usage},
};

/// How often it is asked whether all tables should be rewritten.
const REWRITE_INTERVAL: Duration = Duration::from_secs(30);

/// Less is not worth it.
const REWRITE_BYTES_MIN: u64 = 4 * 1024 * 1024;

/// So much is rewritten in some seconds. Nothing else is compacted meanwhile, so a longer rewrite
/// would hold up checkpoints, and then writes.
const REWRITE_BYTES_MAX: u64 = 1024 * 1024 * 1024;

/// Rewrites come no oftener than this rate allows.
const REWRITE_BYTES_A_SECOND: u64 = 4 * 1024 * 1024;

/// The thread runs until this is dropped, which waits for the compaction that is under way.
pub(super) struct Compactor {
    wake: Option<mpsc::SyncSender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Compactor {
    /// `free_bytes` tells what room the disk has.
    pub(super) fn start(
        tree: Arc<Tree>,
        failure: Arc<FirstFailure>,
        free_bytes: impl Fn() -> u64 + Send + 'static,
    ) -> io::Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let run = move || {
            let ended = catch_unwind(AssertUnwindSafe(|| run(&tree, &woken, &free_bytes)));
            if let Err(cause) = ended.unwrap_or_else(|_| Err(Cause::of_panic())) {
                failure.set(cause);
            }
        };
        let thread = std::thread::Builder::new().name("greenroom-merge".into()).spawn(run)?;
        Ok(Self { wake: Some(wake), thread: Some(thread) })
    }

    pub(super) fn wake(&self) {
        let _ = self.wake.as_ref().map(|wake| wake.try_send(()));
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        self.wake = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(tree: &Tree, woken: &mpsc::Receiver<()>, free_bytes: &dyn Fn() -> u64) -> Result<(), Cause> {
    let mut rewritten = Instant::now();
    let mut wait = REWRITE_INTERVAL;
    while woken.recv_timeout(wait) != Err(RecvTimeoutError::Disconnected) {
        wait = if tree.compact()? { Duration::ZERO } else { REWRITE_INTERVAL };
        if !wait.is_zero() && is_worth_rewriting(&tree.usage(), rewritten.elapsed(), free_bytes) {
            tree.compact_all()?;
            rewritten = Instant::now();
        }
    }
    Ok(())
}

/// Without new writes, levelled compaction never brings a deletion to the value that it deletes.
fn is_worth_rewriting(usage: &Usage, since_last: Duration, free_bytes: &dyn Fn() -> u64) -> bool {
    let &Usage { bytes, deletions } = usage;
    let pause = REWRITE_INTERVAL.max(Duration::from_secs(bytes / REWRITE_BYTES_A_SECOND));
    // Even one deletion may be of a large value.
    deletions > 0
        && (REWRITE_BYTES_MIN..=REWRITE_BYTES_MAX).contains(&bytes)
        && since_last >= pause
        && free_bytes() / 2 >= bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_rewritten_only_for_deletions_seldom_and_with_room_to_spare() {
        const MIB: u64 = 1024 * 1024;
        let is_due = |mebibytes: u64, deletions, seconds, free: u64| {
            let usage = Usage { bytes: mebibytes * MIB, deletions };
            is_worth_rewriting(&usage, Duration::from_secs(seconds), &|| free * MIB)
        };
        assert!(is_due(400, 1, 100, 800));
        assert!(!is_due(400, 0, 100, 800) && !is_due(400, 1, 99, 800) && !is_due(400, 1, 100, 799));
        assert!(!is_due(4000, 1000, 1000, 8000) && !is_due(3, 1000, 1000, 8000));
    }
}
