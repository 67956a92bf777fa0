//! A [`Store`] in memory, on virtual time, with the ways in which a disk lets a node down.

use std::{ops::Bound, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rpds::RedBlackTreeMapSync;
use tokio::sync::{Notify, oneshot};

use crate::{
    env::Env,
    ids::{Generation, StoreId},
    storage::{self, Batch, Cause, Error, Space, Store, View},
};

/// About what a sync takes on a solid-state disk.
pub(in crate::sim) const SYNC_LATENCY: Duration = Duration::from_millis(1);

/// Persistent, so a copy shares everything with its original.
type Pairs = RedBlackTreeMapSync<(Space, Bytes), Bytes>;

type Reply = oneshot::Sender<Result<(), Cause>>;

/// A node's disk. Clones are the same disk, which outlives the node's crashes. Faults may be
/// injected from outside the node's host.
#[derive(Clone)]
pub(crate) struct SimDisk(Arc<Mutex<Disk>>);

struct Disk {
    id: Option<StoreId>,
    generation: Generation,
    replaces_lost_data: bool,
    sync_latency: Duration,
    /// Ends the sync that is under way.
    hurry: Arc<Notify>,
    durable: Pairs,
    /// What follows `durable`, in order, from the moment of each `write` call.
    unsynced: Vec<Batch>,
    /// Seeded at each open.
    random: fastrand::Rng,
    /// Counts opens, so that the handles of an earlier one reach nothing.
    opens: u64,
    session: Option<Session>,
}

/// What a crash takes along.
struct Session {
    visible: Pairs,
    waiting: Vec<(Batch, Reply)>,
    refusal: Option<Cause>,
    closing: bool,
    wake: Arc<Notify>,
}

impl Default for SimDisk {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Disk {
            id: None,
            generation: Generation(0),
            replaces_lost_data: false,
            sync_latency: SYNC_LATENCY,
            hurry: Arc::default(),
            durable: Pairs::default(),
            unsynced: Vec::new(),
            random: fastrand::Rng::with_seed(0),
            opens: 0,
            session: None,
        })))
    }
}

impl SimDisk {
    /// Spawns the store's writer on the caller's runtime. If the last store is still open, its
    /// process counts as killed: its handles fail, and what it wrote is kept.
    pub(crate) fn open(&self, env: &dyn Env) -> Arc<dyn Store> {
        let mut disk = self.0.lock();
        disk.end_session(usize::MAX);
        disk.opens += 1;
        disk.generation = storage::next_generation(disk.generation, env);
        disk.random = fastrand::Rng::with_seed(env.random());
        let wake = Arc::new(Notify::new());
        disk.session = Some(Session {
            visible: disk.durable.clone(),
            waiting: Vec::new(),
            refusal: None,
            closing: false,
            wake: wake.clone(),
        });
        let link = Link { disk: self.clone(), open: disk.opens };
        tokio::spawn(write_in_order(link.clone(), wake));
        Arc::new(SimStore {
            link,
            id: *disk.id.get_or_insert_with(|| StoreId(env.random())),
            generation: disk.generation,
            replaces_lost_data: disk.replaces_lost_data,
        })
    }

    /// It starts at 1 ms. When it falls, a sync that is under way ends.
    pub(crate) fn set_sync_latency(&self, latency: Duration) {
        let mut disk = self.0.lock();
        if latency < std::mem::replace(&mut disk.sync_latency, latency) {
            disk.hurry.notify_waiters();
        }
    }

    /// The process is being killed: it writes no more.
    pub(super) fn freeze(&self) {
        if let Some(session) = &mut self.0.lock().session {
            session.refusal = Some(Cause::Closed);
        }
    }

    /// All unsynced batches are gone, and open handles fail.
    pub(super) fn lose_unsynced(&self) {
        self.0.lock().end_session(0);
    }

    /// A seeded suffix of the unsynced batches is gone, and open handles fail.
    pub(crate) fn crash(&self) {
        let mut disk = self.0.lock();
        let unsynced = disk.unsynced.len() as u64;
        let kept = disk.random.u64(..=unsynced);
        disk.end_session(kept as usize);
    }

    /// The folder is emptied. Like a real one, the next store cannot tell that it ever held data.
    pub(crate) fn wipe(&self) {
        let mut disk = self.0.lock();
        disk.lose_everything();
        disk.generation = Generation(0);
        disk.replaces_lost_data = false;
    }

    /// The folder is damaged, so the next store is a new one that replaces lost data.
    #[cfg(test)]
    pub(crate) fn corrupt(&self) {
        let mut disk = self.0.lock();
        disk.lose_everything();
        disk.replaces_lost_data = true;
    }

    /// The disk is full: writes that have not resolved fail, as do all others until the next open.
    pub(crate) fn fail_writes(&self) {
        if let Some(session) = &mut self.0.lock().session {
            let cause = Cause::DiskFull("simulated".into());
            for (_, reply) in session.waiting.drain(..) {
                let _ = reply.send(Err(cause.clone()));
            }
            session.refusal = Some(cause);
        }
    }
}

impl Disk {
    fn make_durable(&mut self, batches: usize) {
        for batch in self.unsynced.drain(..batches.min(self.unsynced.len())) {
            apply(&mut self.durable, batch);
        }
    }

    fn end_session(&mut self, unsynced_kept: usize) {
        self.make_durable(unsynced_kept);
        self.unsynced.clear();
        if let Some(session) = self.session.take() {
            session.wake.notify_one();
        }
    }

    fn lose_everything(&mut self) {
        self.end_session(0);
        self.durable = Pairs::default();
        self.id = None;
    }
}

fn apply(pairs: &mut Pairs, batch: Batch) {
    for change in batch.into_last_changes() {
        match change.value {
            Some(value) => pairs.insert_mut((change.space, change.key), value),
            None => drop(pairs.remove_mut(&(change.space, change.key))),
        }
    }
}

fn error(cause: Cause) -> Error {
    Error::new(Path::new("simulated"), cause)
}

/// The way from one open's handles to the disk.
#[derive(Clone)]
struct Link {
    disk: SimDisk,
    open: u64,
}

impl Link {
    fn with<T>(&self, act: impl FnOnce(&mut Disk, &mut Session) -> T) -> Result<T, Cause> {
        let mut disk = self.disk.0.lock();
        let current = disk.opens == self.open;
        let mut session = disk.session.take_if(|_| current).ok_or(Cause::Closed)?;
        let result = act(&mut disk, &mut session);
        disk.session = Some(session);
        Ok(result)
    }
}

/// Like the real writer, it takes all that waits, and pays for one sync if any of it asks for one.
async fn write_in_order(link: Link, wake: Arc<Notify>) -> Result<(), Cause> {
    loop {
        wake.notified().await;
        let (batches, sync, closing) = link.with(|disk, session| {
            let sync = session.waiting.iter().any(|(batch, _)| batch.needs_sync());
            let sync = sync.then_some((disk.sync_latency, disk.unsynced.len()));
            (session.waiting.len(), sync, session.closing)
        })?;
        if let Some((latency, _)) = sync.filter(|(latency, _)| !latency.is_zero()) {
            let hurry = link.disk.0.lock().hurry.clone();
            let _ = tokio::time::timeout(latency, hurry.notified()).await;
        }
        link.with(|disk, session| {
            // Fewer wait if the disk has failed meanwhile, and then the sync has failed too.
            if session.waiting.len() >= batches {
                disk.make_durable(sync.map_or(0, |(_, unsynced)| unsynced));
                for (batch, reply) in session.waiting.drain(..batches) {
                    apply(&mut session.visible, batch);
                    let _ = reply.send(Ok(()));
                }
            }
        })?;
        if closing {
            link.disk.0.lock().end_session(usize::MAX);
        }
    }
}

struct SimStore {
    link: Link,
    id: StoreId,
    generation: Generation,
    replaces_lost_data: bool,
}

impl SimStore {
    fn enqueue(&self, batch: Batch) -> Result<oneshot::Receiver<Result<(), Cause>>, Cause> {
        self.link.with(|disk, session| {
            if let Some(cause) = session.refusal.clone().or(batch.check().err()) {
                return Err(session.refusal.insert(cause).clone());
            }
            let (reply, written) = oneshot::channel();
            disk.unsynced.push(batch.clone());
            session.waiting.push((batch, reply));
            session.wake.notify_one();
            Ok(written)
        })?
    }
}

impl Store for SimStore {
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>> {
        let queued = self.enqueue(batch);
        let written = async { queued?.await.unwrap_or(Err(Cause::Closed)) };
        written.map(|result| result.map_err(error)).boxed()
    }

    fn view(&self) -> Arc<dyn View> {
        let pairs = self.link.with(|_, session| session.visible.clone()).unwrap_or_default();
        Arc::new(SimView { link: self.link.clone(), pairs })
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn generation(&self) -> Generation {
        self.generation
    }

    fn replaces_lost_data(&self) -> bool {
        self.replaces_lost_data
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        let (reply, synced) = oneshot::channel();
        let _ = self.link.with(|_, session| {
            let mut last = Batch::default();
            last.require_sync();
            session.waiting.push((last, reply));
            session.refusal.get_or_insert(Cause::Closed);
            session.closing = true;
            session.wake.notify_one();
        });
        synced.map(drop).boxed()
    }
}

struct SimView {
    link: Link,
    pairs: Pairs,
}

impl View for SimView {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error> {
        self.link.with(|_, _| ()).map_err(error)?;
        Ok(self.pairs.get(&(space, Bytes::copy_from_slice(key))).cloned())
    }

    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error> {
        self.link.with(|_, _| ()).map_err(error)?;
        let onwards = (Bound::Included((space, Bytes::copy_from_slice(from))), Bound::Unbounded);
        let pairs = self
            .pairs
            .range(onwards)
            .take_while(|((found, key), _)| *found == space && &key[..] < to)
            .map(|((_, key), value)| Ok((key.clone(), value.clone())));
        storage::page(pairs, bytes_max)
    }
}
