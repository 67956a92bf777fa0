//! The store of a node with data: a log, an overlay in memory, and tables.
//!
//! A write goes to the log and the overlay, by the task in `writer.rs`. The task in `checkpoint.rs`
//! moves the overlay into the tables, and then recycles the log behind it. A start reads the tables,
//! and replays the log since their last checkpoint.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use super::{
    Batch, Cause, Disk, Error, FirstFailure, Space, Store, Tables, View,
    batch::{entry_key, parse_entry_key},
    changes::Changes,
    checkpoint,
    log::{
        Log,
        frame::Record,
        index::{EntryReader, Index},
        segments::Segments,
    },
    overlay::Overlay,
    stamp::Stamp,
    view::{ReadGate, StoreView},
    writer::{self, Queue},
};
use crate::ids::{ClusterId, Generation, ShardId, StoreId};

/// What a store says of itself.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) id: StoreId,
    pub(crate) generation: Generation,
    pub(crate) replaces_lost_data: bool,
}

pub(crate) struct DurableStore {
    pub(super) shared: Arc<Shared>,
    identity: Identity,
    /// Nothing is ever sent: the writer drops the sender last.
    ended: watch::Receiver<()>,
}

pub(super) struct Shared {
    pub(super) id: StoreId,
    pub(super) disk: Arc<dyn Disk>,
    pub(super) gate: Arc<ReadGate>,
    pub(super) queue: Queue,
    /// Locked before `segments`, and never while the disk is waited for.
    pub(super) contents: Mutex<Contents>,
    pub(super) segments: Arc<Mutex<Segments>>,
    /// Apart from `contents`, so that no merge holds up a reader.
    view: Mutex<Arc<StoreView>>,
    pub(super) wake_checkpoints: Notify,
    /// Who waits for a checkpoint that need not be due.
    #[cfg(test)]
    pub(super) checkpoint_wanted: Mutex<Option<oneshot::Sender<()>>>,
}

pub(super) struct Contents {
    pub(super) index: Index,
    pub(super) overlay: Overlay,
    pub(super) tables: Arc<dyn Tables>,
}

impl Contents {
    fn view(&self, gate: &Arc<ReadGate>) -> Arc<StoreView> {
        let runs = self.overlay.runs().cloned().collect();
        Arc::new(StoreView { gate: gate.clone(), runs, tables: self.tables.clone() })
    }

    /// The frames up to `mark` were synced.
    fn recover(disk: &Arc<dyn Disk>, id: StoreId, mark: u64) -> Result<(Self, Log), Cause> {
        let tables = disk.tables();
        let stamp = Stamp::read(&*tables, id)?;
        let (mut index, mut overlay) = <(Index, Overlay)>::default();
        for pair in tables.range(&[Space::Log as u8], &[Space::Log as u8 + 1]) {
            if let Some((shard, at)) = parse_entry_key(&pair?.0[1..]) {
                index.note_in_tables(shard, at);
            }
        }
        let log = Log::recover(disk.clone(), stamp, mark, &mut |segment, frame| {
            let mut changes = Changes::default();
            for record in frame.records() {
                match record? {
                    Record::Change(_) if frame.number <= stamp.frame => {}
                    Record::Change((key, value)) => {
                        let value = value.as_ref().map(std::slice::from_ref);
                        changes.push(key[0], &[&key[1..]], value);
                    }
                    record => index.follow(&record, segment, &mut changes),
                }
            }
            overlay.push(changes);
            overlay.merge_recent();
            Ok(())
        })?;
        Ok((Self { index, overlay, tables }, log))
    }
}

impl Shared {
    /// Lets views see `contents`. Returns the last view, which may be the last to hold much memory.
    #[must_use]
    pub(super) fn publish(&self, contents: &Contents) -> impl Sized + use<> {
        std::mem::replace(&mut *self.view.lock(), contents.view(&self.gate))
    }

    /// Fails the store, all writes that wait, and all to come.
    pub(super) fn fail(&self, cause: Cause) {
        self.queue.fail(self.gate.failure.set(cause));
    }

    fn entries(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        bytes_max: usize,
    ) -> Result<Vec<(u64, Bytes)>, Cause> {
        'located: loop {
            let contents = self.contents.lock();
            let view = contents.view(&self.gate);
            let places = contents.index.places(shard, indexes.clone(), bytes_max);
            drop(contents);
            let end = places.first().map_or(indexes.end, |(index, _)| *index);
            let [from, to] = [indexes.start, end]
                .map(|index| [&[Space::Log as u8][..], &entry_key(shard, index)].concat());
            if from < to {
                let moved = super::page(view.pairs(&from, &to), bytes_max)?.into_iter();
                let moved = moved.filter_map(|(key, it)| Some((parse_entry_key(&key)?.1, it)));
                if let moved @ [_, ..] = &Vec::from_iter(moved)[..] {
                    return Ok(moved.into());
                }
            }
            let mut reader = EntryReader::new(&*self.disk);
            let mut entries = Vec::with_capacity(places.len());
            for (index, place) in places {
                match reader.read(place) {
                    // It has been recycled meanwhile.
                    Err(_) if !self.segments.lock().is_live(place.segment) => continue 'located,
                    entry => entries.push((index, entry?)),
                }
            }
            return Ok(entries);
        }
    }
}

impl DurableStore {
    /// Recovers what `disk` holds, of which the frames up to `mark` were synced, and starts the tasks.
    pub(crate) fn start(
        disk: Arc<dyn Disk>,
        identity: Identity,
        mark: u64,
        failure: Arc<FirstFailure>,
    ) -> Result<Self, Cause> {
        let (contents, log) = Contents::recover(&disk, identity.id, mark)?;
        let gate = Arc::new(ReadGate { failure, is_closed: false.into() });
        let shared = Arc::new(Shared {
            id: identity.id,
            disk,
            queue: Queue::default(),
            view: Mutex::new(contents.view(&gate)),
            gate,
            contents: Mutex::new(contents),
            segments: log.segments.clone(),
            wake_checkpoints: Notify::new(),
            #[cfg(test)]
            checkpoint_wanted: Mutex::default(),
        });
        let (stop, stopping) = oneshot::channel::<()>();
        let (stopped, has_stopped) = oneshot::channel::<()>();
        let (end, ended) = watch::channel(());
        let checkpoints = shared.guarded(checkpoint::run(shared.clone(), stopping));
        shared.disk.spawn("greenroom-store", checkpoints.map(|()| drop(stopped)).boxed())?;
        let writer = shared.guarded(writer::run(shared.clone(), log));
        let closing = shared.clone();
        let write_and_close = async move {
            writer.await;
            drop(stop);
            let _ = has_stopped.await;
            closing.close();
            drop(end);
        };
        shared.disk.spawn("greenroom-log", write_and_close.boxed())?;
        Ok(Self { shared, identity, ended })
    }

    #[cfg(test)]
    pub(super) async fn checkpoint(&self) {
        let (wanted, ended) = oneshot::channel();
        *self.shared.checkpoint_wanted.lock() = Some(wanted);
        self.shared.wake_checkpoints.notify_one();
        let _ = ended.await;
    }
}

impl Shared {
    /// A task that fails or panics fails the store.
    fn guarded<F: Future<Output = Result<(), Cause>>>(
        self: &Arc<Self>,
        task: F,
    ) -> impl Future<Output = ()> + use<F> {
        let shared = self.clone();
        std::panic::AssertUnwindSafe(task).catch_unwind().map(move |ended| {
            if let Err(cause) = ended.unwrap_or_else(|_| Err(Cause::of_panic())) {
                shared.fail(cause);
            }
        })
    }

    fn close(&self) {
        self.gate.is_closed.store(true, std::sync::atomic::Ordering::Relaxed);
        let mut contents = self.contents.lock();
        (contents.index, contents.overlay) = Default::default();
        drop((self.publish(&contents), contents));
        self.disk.close();
    }
}

impl Store for DurableStore {
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>> {
        let queued = self.shared.queue.push(batch);
        let failure = self.shared.gate.failure.clone();
        let written = async { queued?.await.unwrap_or_else(|_| Err(Cause::of_panic())) };
        written.map(move |result| result.map_err(|cause| failure.error(cause))).boxed()
    }

    fn view(&self) -> Arc<dyn View> {
        self.shared.view.lock().clone()
    }

    fn entries(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        bytes_max: usize,
    ) -> Result<Vec<(u64, Bytes)>, Error> {
        self.shared.gate.read(|| self.shared.entries(shard, indexes, bytes_max))
    }

    fn failure(&self) -> &FirstFailure {
        &self.shared.gate.failure
    }

    fn id(&self) -> StoreId {
        self.identity.id
    }

    fn generation(&self) -> Generation {
        self.identity.generation
    }

    fn replaces_lost_data(&self) -> bool {
        self.identity.replaces_lost_data
    }

    fn remember_cluster(&self, cluster: ClusterId) {
        self.shared.disk.remember_cluster(cluster);
    }

    fn remembered_cluster(&self) -> Option<ClusterId> {
        self.shared.disk.remembered_cluster()
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        self.shared.queue.close();
        let mut ended = self.ended.clone();
        async move { drop(ended.changed().await) }.boxed()
    }
}

impl Drop for DurableStore {
    fn drop(&mut self) {
        self.shared.queue.close();
    }
}
