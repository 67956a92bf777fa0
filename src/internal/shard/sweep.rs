//! Deletes the data of slots that no replica uses, a little at a time.

use super::{Shards, layout::Slot, state::after};
use crate::{
    collections::VecSet,
    storage::{self, Batch, Space, Store},
};

/// Small enough that a sweep's writes do not hold up the log's.
const STEP_BYTES: usize = 128 * 1024;

/// Nothing may write to `slot` after this call. A sweep that is cut short is taken up at the next
/// start, and a failed write stops the node through the driver.
pub(super) fn spawn(shards: &Shards, slot: Slot) {
    let store = shards.store().clone();
    shards.0.reader.spawn(Box::pin(async move {
        if let Err(error) = sweep(&*store, slot).await {
            tracing::debug!(%error, "a sweep ended early");
        }
    }));
}

async fn sweep(store: &dyn Store, slot: Slot) -> Result<(), storage::Error> {
    let mut from = slot.key(&[]);
    let mut batch = Batch::default();
    loop {
        // The first batch is empty, and only waits for earlier writes to show.
        store.write(std::mem::take(&mut batch).unlogged()).await?;
        let pairs = store.view().scan(Space::State, &from, &slot.end(), STEP_BYTES)?;
        let Some((last, _)) = pairs.last() else { return Ok(()) };
        from = after(last);
        for (key, _) in pairs {
            batch.delete(Space::State, key);
        }
    }
}

/// Sweeps what a crash left behind. Runs at start, before any snapshot is received.
pub(super) fn all_but(shards: &Shards, used: &VecSet<Slot>) -> Result<(), storage::Error> {
    let view = shards.store().view();
    let mut from = Vec::new();
    while let Some((key, _)) = view.scan(Space::State, &from, &[u8::MAX], 0)?.first()
        && let Some(&prefix) = key.first_chunk()
    {
        let slot = Slot(u64::from_be_bytes(prefix));
        if !used.contains(&slot) {
            spawn(shards, slot);
        }
        from = slot.end();
    }
    Ok(())
}
