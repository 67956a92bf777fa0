//! The store of a data folder: a queue, and the one thread that folds it into commits.

use std::{
    collections::VecDeque,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::{
    Batch, Error, Store, View,
    engine::Engine,
    error::Cause,
    folder::{Folder, Marker},
    mark::MarkFile,
};
use crate::ids::{Generation, StoreId};

/// Beyond this, a larger commit saves no time on syncs, and only delays its first batch.
const FOLD_BYTES_MAX: usize = 4 * 1024 * 1024;

/// Writers pace themselves by their futures. If they do not, failing beats exhausting memory.
const QUEUED_BYTES_MAX: usize = 1024 * 1024 * 1024;

/// About what a queued batch takes besides its keys and values, if it leaves its first room unused.
const BATCH_OVERHEAD_BYTES: usize = 10 * 1024;

type Reply = oneshot::Sender<Result<(), Cause>>;

/// The fields drop in this order, so the folder is released last.
pub(super) struct Files {
    pub(super) engine: Engine,
    pub(super) mark: MarkFile,
    pub(super) _folder: Folder,
}

struct Handle {
    shared: Arc<Shared>,
    marker: Marker,
    generation: Generation,
    /// Nothing is ever sent: the thread drops the sender last.
    ended: watch::Receiver<()>,
}

struct Shared {
    folder: Arc<Path>,
    queue: Mutex<Queue>,
    queue_changed: Condvar,
    view: Mutex<Arc<dyn View>>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(Batch, Reply)>,
    bytes: usize,
    /// Why no more batches are taken. Those before it are still written.
    refusal: Option<Cause>,
    closing: bool,
}

pub(super) fn start(
    folder: Arc<Path>,
    marker: Marker,
    generation: Generation,
    files: Files,
) -> io::Result<Arc<dyn Store>> {
    let view = Mutex::new(files.engine.view());
    let shared =
        Arc::new(Shared { folder, queue: Mutex::default(), queue_changed: Condvar::new(), view });
    let (end, ended) = watch::channel(());
    let mut writer = Writer { shared: shared.clone(), files };
    std::thread::Builder::new().name("greenroom-store".into()).spawn(move || {
        let _end = end;
        // Caught before fjall is dropped, whose destructor panics too on a poisoned lock. During
        // the unwinding, that would abort the host's process.
        if catch_unwind(AssertUnwindSafe(|| writer.run())).is_err() {
            writer.shared.fail(&panicked());
        }
        drop(writer);
    })?;
    Ok(Arc::new(Handle { shared, marker, generation, ended }))
}

impl Store for Handle {
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>> {
        let queued = self.shared.enqueue(batch);
        let folder = self.shared.folder.clone();
        let written = async { queued?.await.unwrap_or_else(|_| Err(panicked())) };
        written.map(move |result| result.map_err(|cause| Error::new(&folder, cause))).boxed()
    }

    fn view(&self) -> Arc<dyn View> {
        self.shared.view.lock().clone()
    }

    fn id(&self) -> StoreId {
        self.marker.id
    }

    fn generation(&self) -> Generation {
        self.generation
    }

    fn replaces_lost_data(&self) -> bool {
        self.marker.replaces_lost_data
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        self.shared.begin_closing();
        let mut ended = self.ended.clone();
        async move { drop(ended.changed().await) }.boxed()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.begin_closing();
    }
}

impl Shared {
    fn enqueue(&self, batch: Batch) -> Result<oneshot::Receiver<Result<(), Cause>>, Cause> {
        let mut refusal = batch.check().err();
        let mut queue = self.queue.lock();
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
        self.queue_changed.notify_one();
        Ok(written)
    }

    /// Waits for batches and folds them into one. `None` once the store is closing and none is left.
    fn next_commit(&self) -> Option<(Batch, Vec<Reply>)> {
        let mut queue = self.queue.lock();
        self.queue_changed
            .wait_while(&mut queue, |queue| queue.waiting.is_empty() && !queue.closing);
        let (mut folded, mut replies) = (Batch::default(), Vec::new());
        while folded.bytes() < FOLD_BYTES_MAX
            && let Some((batch, reply)) = queue.waiting.pop_front()
        {
            queue.bytes -= batch.bytes() + BATCH_OVERHEAD_BYTES;
            folded.append(batch);
            replies.push(reply);
        }
        (!replies.is_empty()).then_some((folded, replies))
    }

    fn begin_closing(&self) {
        let mut queue = self.queue.lock();
        queue.closing = true;
        queue.refusal.get_or_insert(Cause::Closed);
        self.queue_changed.notify_one();
    }

    /// Fails all that wait, and all to come.
    fn fail(&self, cause: &Cause) {
        let mut queue = self.queue.lock();
        queue.refusal = Some(cause.clone());
        let waiting = std::mem::take(&mut queue.waiting);
        drop(queue);
        for (_, reply) in waiting {
            let _ = reply.send(Err(cause.clone()));
        }
    }
}

fn panicked() -> Cause {
    Cause::Io("the thread that writes it has panicked".into())
}

struct Writer {
    shared: Arc<Shared>,
    files: Files,
}

impl Writer {
    fn run(&mut self) {
        let mut healthy = true;
        while let Some((batch, replies)) = self.shared.next_commit() {
            let result = self.write(batch);
            if let Err(cause) = &result {
                healthy = false;
                self.shared.fail(cause);
            }
            for reply in replies {
                let _ = reply.send(result.clone());
            }
        }
        // After a failed sync a later one can succeed without the data, and the mark would lie.
        if healthy && let Err(cause) = self.finish() {
            tracing::error!("{}", Error::new(&self.shared.folder, cause));
        }
    }

    fn write(&mut self, batch: Batch) -> Result<(), Cause> {
        let Files { engine, mark, .. } = &mut self.files;
        let sync = batch.needs_sync();
        if !batch.is_empty() {
            engine.commit(batch)?;
            let view = engine.view();
            let _old = std::mem::replace(&mut *self.shared.view.lock(), view);
        } else if sync && mark.commits() < engine.stamp().commits {
            engine.sync()?;
        }
        if sync {
            mark.raise(engine.stamp().commits)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Cause> {
        let mut last = Batch::default();
        last.require_sync();
        self.write(last)?;
        Ok(self.files.mark.sync()?)
    }
}
