//! The queue of writes, and the one task that folds them into frames of the log.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{
    Batch, Cause,
    changes::Changes,
    checkpoint::{self, Freeze},
    durable::Shared,
    log::Log,
};

/// Beyond this, a larger frame saves no time on syncs, and only delays its first batch.
const FOLD_BYTES_MAX: usize = 4 * 1024 * 1024;

/// Writers pace themselves by their futures. If they do not, failing beats exhausting memory.
const QUEUED_BYTES_MAX: usize = 1024 * 1024 * 1024;

/// About what a queued batch takes besides its keys and values, if it leaves its first room unused.
const BATCH_OVERHEAD_BYTES: usize = 10 * 1024;

type WriteReply = oneshot::Sender<Result<(), Cause>>;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<QueueState>,
    pub(super) changed: Notify,
}

#[derive(Default)]
struct QueueState {
    waiting: VecDeque<(Batch, WriteReply)>,
    bytes: usize,
    freeze: Option<Freeze>,
    /// Why no more batches are taken. Those before it are still written.
    refusal: Option<Cause>,
    is_closing: bool,
    /// The writer has ended, so no freeze would be answered.
    has_ended: bool,
}

enum Work {
    Write(Batch, Vec<WriteReply>, Option<Freeze>),
    End,
}

impl Queue {
    pub(super) fn push(&self, batch: Batch) -> Result<oneshot::Receiver<Result<(), Cause>>, Cause> {
        let mut refusal = batch.check().err();
        let mut queue = self.state.lock();
        if queue.bytes > QUEUED_BYTES_MAX {
            refusal = Some(Cause::Behind(queue.bytes));
        }
        if let Some(cause) = queue.refusal.clone().or(refusal) {
            return Err(queue.refusal.insert(cause).clone());
        }
        let (reply, written) = oneshot::channel();
        queue.bytes += batch.bytes() + BATCH_OVERHEAD_BYTES;
        queue.waiting.push_back((batch, reply));
        drop(queue);
        self.changed.notify_one();
        Ok(written)
    }

    /// It does not wait for the batches, which may be waiting for its checkpoint.
    pub(super) fn push_freeze(&self, freeze: Freeze) {
        let mut queue = self.state.lock();
        queue.freeze = (!queue.has_ended).then_some(freeze);
        self.changed.notify_one();
    }

    pub(super) fn close(&self) {
        let mut queue = self.state.lock();
        queue.is_closing = true;
        queue.refusal.get_or_insert(Cause::Closed);
        self.changed.notify_one();
    }

    /// Fails all that wait, and all to come.
    pub(super) fn fail(&self, cause: Cause) {
        let mut queue = self.state.lock();
        queue.refusal = Some(cause.clone());
        let waiting = std::mem::take(&mut queue.waiting);
        drop(queue);
        for (_, reply) in waiting {
            let _ = reply.send(Err(cause.clone()));
        }
        self.changed.notify_one();
    }

    fn next_work(&self, has_room: bool) -> Option<Work> {
        let mut queue = self.state.lock();
        if queue.waiting.is_empty() && queue.is_closing {
            return Some(Work::End);
        }
        let mut folded = Batch::default();
        let mut replies = Vec::new();
        while has_room
            && folded.bytes() < FOLD_BYTES_MAX
            && let Some((batch, reply)) = queue.waiting.pop_front()
        {
            queue.bytes -= batch.bytes() + BATCH_OVERHEAD_BYTES;
            folded.append(batch);
            replies.push(reply);
        }
        let freeze = queue.freeze.take();
        (!replies.is_empty() || freeze.is_some()).then_some(Work::Write(folded, replies, freeze))
    }
}

struct Writer {
    shared: Arc<Shared>,
    log: Log,
    /// The frame of the last checkpoint.
    frozen_frame: u64,
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut queue = self.shared.queue.state.lock();
        queue.has_ended = true;
        queue.freeze = None;
    }
}

/// Runs until the store is closed, also if that has failed: its folder stays locked so long.
pub(super) async fn run(shared: Arc<Shared>, log: Log) -> Result<(), Cause> {
    let mut writer = Writer { shared: shared.clone(), log, frozen_frame: 0 };
    let failure = &shared.gate.failure;
    let mut pressure = checkpoint::pressure(&shared);
    loop {
        match shared.queue.next_work(pressure != checkpoint::Pressure::Full) {
            None => shared.queue.changed.notified().await,
            Some(Work::Write(batch, replies, freeze)) => {
                if let Err(cause) = writer.write(batch, freeze).await {
                    shared.fail(cause);
                }
                // A reader or the background check may have failed meanwhile.
                let result = failure.check();
                replies.into_iter().for_each(|reply| drop(reply.send(result.clone())));
                if shared.contents.lock().overlay.merge_recent() {
                    shared.wake_checkpoints.notify_one();
                }
            }
            // After a failed sync a later one can succeed without the data, and the mark would lie.
            Some(Work::End) if failure.is_set() => return Ok(()),
            Some(Work::End) => {
                writer.delay(true).await?;
                let synced = writer.log.sync();
                return synced.inspect_err(|it| tracing::error!("{}", failure.error(it.clone())));
            }
        }
        pressure = checkpoint::pressure(&shared);
        if pressure != checkpoint::Pressure::None || shared.segments.lock().lacks_spare() {
            shared.wake_checkpoints.notify_one();
        }
    }
}

impl Writer {
    async fn delay(&self, syncs: bool) -> Result<(), Cause> {
        if let Some(delay) = self.shared.disk.delay(syncs) {
            delay.await?;
        }
        self.shared.gate.failure.check()
    }

    async fn write(&mut self, mut batch: Batch, freeze: Option<Freeze>) -> Result<(), Cause> {
        self.shared.gate.failure.check()?;
        // Of entries in the tables that this batch replaces or releases.
        let mut deletions = Changes::default();
        if let Some((segment, frame)) = self.log.append(&batch)? {
            let index = &mut self.shared.contents.lock().index;
            for record in frame.records() {
                index.follow(&record?, segment, &mut deletions);
            }
        }
        if freeze.is_some() {
            // Each checkpoint has the number of another frame.
            if self.log.last_frame() == self.frozen_frame {
                self.log.append_empty()?;
            }
            self.frozen_frame = self.log.last_frame();
            // The tables are never ahead of the log.
            if !self.log.is_synced() {
                batch.require_sync();
            }
        }
        self.delay(batch.needs_sync()).await?;
        if batch.needs_sync() {
            self.log.sync()?;
        }
        let mut contents = self.shared.contents.lock();
        for (shard, last) in batch.releases {
            contents.index.release(shard, last, &mut deletions);
        }
        batch.changes.append(deletions);
        let has_changes = !batch.changes.is_empty() || freeze.is_some();
        contents.overlay.push(batch.changes);
        if let Some(freeze) = freeze {
            freeze.carry_out(&self.shared, &mut contents, self.frozen_frame);
        }
        let last_view = has_changes.then(|| self.shared.publish(&contents));
        drop((contents, last_view));
        Ok(())
    }
}
