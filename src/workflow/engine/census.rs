//! Counts a shard's workflows that wait for a person. It scans their keys in small steps, anew after
//! every change, so it keeps none in memory and is right after any failover.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::records::{
    BlockedFlag, FAILED_PREFIX_BYTES, Head, blocked_key, failed_prefix, head_key, key_in,
};
use crate::{
    actor::Failure,
    runtime::Transaction,
    shard::{Table, after, prefix_end},
    workflow::{Registry, activity::Task, counts::Attention},
};

/// Workflows that one step reads.
const STEP_MAX: usize = 64;

const STEP_INTERVAL: Duration = Duration::from_millis(20);

/// The least time between the end of one scan and the next.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Census {
    registry: Arc<Registry>,
    /// Of the service, under which the registry has its counts.
    instance: u64,
    /// Whoever changes what is counted sets this.
    pub(super) is_stale: bool,
    /// The key from which it goes on, and what it has found. Blocked workflows' keys come first.
    scan: Option<(Vec<u8>, Attention)>,
    next_step: Instant,
}

impl Census {
    pub(super) fn new(registry: Arc<Registry>, instance: u64) -> Self {
        Self { registry, instance, is_stale: true, scan: None, next_step: Instant::now() }
    }

    /// Says when it has more to do.
    pub(super) fn tick(&mut self, transaction: &Transaction, now: Instant) -> Option<Instant> {
        if now >= self.next_step && (self.scan.is_some() || std::mem::take(&mut self.is_stale)) {
            let (from, mut found) =
                self.scan.take().unwrap_or_else(|| (blocked_key(""), Attention::default()));
            match step(transaction, from, &mut found) {
                Ok(Some(next)) => self.scan = Some((next, found)),
                Ok(None) => drop(self.registry.attention.lock().insert(self.instance, found)),
                Err(_) => self.is_stale = true,
            }
            self.next_step = now + if self.scan.is_some() { STEP_INTERVAL } else { SCAN_INTERVAL };
        }
        (self.is_stale || self.scan.is_some()).then_some(self.next_step)
    }
}

impl Drop for Census {
    fn drop(&mut self) {
        self.registry.attention.lock().remove(&self.instance);
    }
}

/// Returns where to go on, if more may be left.
fn step(
    transaction: &Transaction,
    mut from: Vec<u8>,
    found: &mut Attention,
) -> Result<Option<Vec<u8>>, Failure> {
    if from < failed_prefix() {
        let to = prefix_end(&blocked_key(""));
        let flags = transaction.range::<BlockedFlag>(Table::Events, &from, &to, STEP_MAX)?;
        for (flag, _) in &flags {
            let key = key_in(flag, blocked_key);
            let head = transaction.get::<Head>(Table::Heads, &head_key(&key)).ok().flatten();
            found.blocked.add(&key, head.map(|it| it.blocked_since.unwrap_or(it.started)));
        }
        if let Some((last, _)) = flags.get(STEP_MAX - 1) {
            return Ok(Some(after(last)));
        }
        from = failed_prefix();
    }
    let to = prefix_end(&failed_prefix());
    for _ in 0..STEP_MAX {
        // A record that cannot be read must not hide what has been found before it.
        let next =
            transaction.range::<Task>(Table::Events, &from, &to, 1).unwrap_or_default().pop();
        let Some((key, task)) = next else { return Ok(None) };
        found.failed_compensations.add(&task.workflow, None);
        from = prefix_end(&key[..FAILED_PREFIX_BYTES]);
    }
    Ok(Some(from))
}
