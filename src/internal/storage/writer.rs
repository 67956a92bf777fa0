//! The store of a data folder: a queue, and the one thread that folds it into commits.

use std::{
    collections::VecDeque,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::{
    Batch, Error, FirstFailure, Store, View,
    checker::{self, CheckedStore, CheckerThread},
    cluster_file,
    engine::Engine,
    error::Cause,
    folder::{Folder, FormatMarker, record_damage},
    mark::MarkFile,
};
use crate::ids::{ClusterId, Generation, StoreId};

/// Beyond this, a larger commit saves no time on syncs, and only delays its first batch.
const FOLD_BYTES_MAX: usize = 4 * 1024 * 1024;

/// Writers pace themselves by their futures. If they do not, failing beats exhausting memory.
const QUEUED_BYTES_MAX: usize = 1024 * 1024 * 1024;

/// About what a queued batch takes besides its keys and values, if it leaves its first room unused.
const BATCH_OVERHEAD_BYTES: usize = 10 * 1024;

type WriteReply = oneshot::Sender<Result<(), Cause>>;

struct FolderStore {
    shared: Arc<Shared>,
    marker: FormatMarker,
    generation: Generation,
    cluster_file: PathBuf,
    /// Nothing is ever sent: the thread drops the sender last.
    ended: watch::Receiver<()>,
}

struct Shared {
    failure: Arc<FirstFailure>,
    queue: Mutex<Queue>,
    queue_changed: Condvar,
    view: Mutex<Arc<dyn View>>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(Batch, WriteReply)>,
    bytes: usize,
    /// Why no more batches are taken. Those before it are still written.
    refusal: Option<Cause>,
    closing: bool,
}

pub(super) fn start(
    folder: Folder,
    marker: FormatMarker,
    generation: Generation,
    engine: Engine,
    mark: MarkFile,
    failure: Arc<FirstFailure>,
) -> io::Result<Arc<dyn Store>> {
    let path = folder.path().to_owned();
    // A start reads too little to be sure of finding the same damage.
    failure.record_with(move |cause| {
        if let Cause::Damaged(finding) = cause
            && let Err(error) = record_damage(&path, marker.id, finding)
        {
            tracing::error!(%error, "cannot record that the data folder is damaged");
        }
    });
    let mark = Arc::new(Mutex::new(mark));
    let tree = engine.tree().clone();
    let checked = CheckedStore { folder: folder.path().into(), marker, mark: mark.clone(), tree };
    let checker = Some(checker::start(checked, generation.0, failure.clone())?);
    let view = Mutex::new(engine.view());
    let shared =
        Arc::new(Shared { failure, queue: Mutex::default(), queue_changed: Condvar::new(), view });
    let cluster_file = folder.join(cluster_file::NAME);
    let (end, ended) = watch::channel(());
    let mut writer = Writer { shared: shared.clone(), checker, engine, mark, _folder: folder };
    std::thread::Builder::new().name("greenroom-store".into()).spawn(move || {
        let _end = end;
        // Caught before fjall is dropped, whose destructor panics too on a poisoned lock. During
        // the unwinding, that would abort the host's process.
        if catch_unwind(AssertUnwindSafe(|| writer.run())).is_err() {
            writer.shared.fail(panicked());
        }
        // Whoever was deleting the folder may have deleted the first record too.
        writer.shared.failure.record();
        drop(writer);
    })?;
    Ok(Arc::new(FolderStore { shared, marker, generation, cluster_file, ended }))
}

impl Store for FolderStore {
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>> {
        let queued = self.shared.enqueue(batch);
        let failure = self.shared.failure.clone();
        let written = async { queued?.await.unwrap_or_else(|_| Err(panicked())) };
        written.map(move |result| result.map_err(|cause| failure.error(cause))).boxed()
    }

    fn view(&self) -> Arc<dyn View> {
        self.shared.view.lock().clone()
    }

    fn failure(&self) -> &FirstFailure {
        &self.shared.failure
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

    fn remember_cluster(&self, cluster: ClusterId) {
        cluster_file::write(&self.cluster_file, cluster);
    }

    fn remembered_cluster(&self) -> Option<ClusterId> {
        cluster_file::read(&self.cluster_file)
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        self.shared.begin_closing();
        let mut ended = self.ended.clone();
        async move { drop(ended.changed().await) }.boxed()
    }
}

impl Drop for FolderStore {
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
    fn next_commit(&self) -> Option<(Batch, Vec<WriteReply>)> {
        let mut queue = self.queue.lock();
        self.queue_changed
            .wait_while(&mut queue, |queue| queue.waiting.is_empty() && !queue.closing);
        let mut folded = Batch::default();
        let mut replies = Vec::new();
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
    fn fail(&self, cause: Cause) {
        let cause = self.failure.set(cause);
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

/// The fields drop in this order, so the folder is released last.
struct Writer {
    shared: Arc<Shared>,
    checker: Option<CheckerThread>,
    engine: Engine,
    mark: Arc<Mutex<MarkFile>>,
    _folder: Folder,
}

impl Writer {
    fn run(&mut self) {
        let failure = self.shared.failure.clone();
        while let Some((batch, replies)) = self.shared.next_commit() {
            if let Err(cause) = failure.check().and_then(|()| self.write(batch)) {
                self.shared.fail(cause);
            }
            // A reader or the background check may have failed meanwhile.
            let result = failure.check();
            for reply in replies {
                let _ = reply.send(result.clone());
            }
        }
        self.checker = None;
        // After a failed sync a later one can succeed without the data, and the mark would lie.
        if !failure.is_set()
            && let Err(cause) = self.finish()
        {
            tracing::error!("{}", failure.error(cause));
        }
    }

    fn write(&mut self, batch: Batch) -> Result<(), Cause> {
        let sync = batch.needs_sync();
        if !batch.is_empty() {
            self.engine.commit(batch)?;
            let view = self.engine.view();
            let _old = std::mem::replace(&mut *self.shared.view.lock(), view);
        } else if sync && self.mark.lock().commits() < self.engine.stamp().commits {
            self.engine.sync()?;
        }
        if sync {
            self.mark.lock().raise(self.engine.stamp().commits)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Cause> {
        let mut last = Batch::default();
        last.require_sync();
        self.write(last)?;
        Ok(self.mark.lock().sync()?)
    }
}
