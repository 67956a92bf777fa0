//! A [`Store`] in memory, on virtual time, with the ways in which a disk lets a node down.

use std::{collections::BTreeSet, ops::Bound, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rpds::RedBlackTreeMapSync;
use tokio::sync::{Notify, oneshot};

use crate::{
    actor,
    env::Env,
    ids::{ClusterId, Generation, StoreId},
    storage::{self, Batch, Cause, Error, FirstFailure, Space, Store, View},
};

/// About what a sync takes on a solid-state disk.
pub(crate) const SYNC_LATENCY: Duration = Duration::from_millis(1);

const FOLDER: &str = "simulated";

/// How long after an open, and then how often, the background check has read everything.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A persistent map, so a copy costs nothing.
type Pairs = RedBlackTreeMapSync<(Space, Bytes), Bytes>;

type WriteWaiter = oneshot::Sender<Result<(), Cause>>;

/// A node's disk. Clones are the same disk, which outlives the node's crashes. Faults may be
/// injected from outside the node's host.
#[derive(Clone)]
pub(crate) struct SimDisk(Arc<Mutex<Disk>>);

/// What a simulated node's data folder held at some moment.
#[derive(Clone, Default)]
pub struct FolderCopy {
    id: Option<StoreId>,
    generation: u64,
    replaces_lost_data: bool,
    cluster: Option<ClusterId>,
    durable: Pairs,
    /// The keys that cannot be read, if there is damage.
    damaged: Option<BTreeSet<(Space, Bytes)>>,
    /// The damage has been found, so the next open sets everything aside.
    is_damage_known: bool,
}

impl std::fmt::Debug for FolderCopy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FolderCopy").field("records", &self.durable.size()).finish_non_exhaustive()
    }
}

struct Disk {
    folder: FolderCopy,
    sync_latency: Duration,
    /// Ends the sync that is under way, or a hang.
    end_wait: Arc<Notify>,
    is_hung: bool,
    read_latency: Duration,
    /// The time that reads off the schedulers have cost, and that the process has yet to lose.
    read_debt: Duration,
    /// What follows the folder's durable pairs, in order, from the moment of each `write` call.
    unsynced: Vec<Batch>,
    /// Seeded at each open.
    random: fastrand::Rng,
    /// Counts opens, so that the handles of an earlier one reach nothing.
    opens: u64,
    session: Option<Session>,
}

/// The state of one open store, which a crash loses.
struct Session {
    /// What a read sees: all writes that have resolved, synced or not.
    visible: Pairs,
    waiting: Vec<(Batch, WriteWaiter)>,
    /// Why further writes fail.
    refusal: Option<Cause>,
    failure: Arc<FirstFailure>,
    closing: bool,
    wake: Arc<Notify>,
}

impl Default for SimDisk {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Disk {
            folder: FolderCopy::default(),
            sync_latency: SYNC_LATENCY,
            end_wait: Arc::default(),
            is_hung: false,
            read_latency: Duration::ZERO,
            read_debt: Duration::ZERO,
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
        if disk.folder.is_damage_known {
            disk.set_aside();
        }
        disk.opens += 1;
        let generation = storage::next_generation(Generation(disk.folder.generation), env);
        disk.folder.generation = generation.0;
        disk.random = fastrand::Rng::with_seed(env.random());
        let wake = Arc::new(Notify::new());
        let failure = FirstFailure::new(Path::new(FOLDER));
        disk.session = Some(Session {
            visible: disk.folder.durable.clone(),
            waiting: Vec::new(),
            refusal: None,
            failure: failure.clone(),
            closing: false,
            wake: wake.clone(),
        });
        let handle = SessionHandle { disk: self.clone(), open: disk.opens };
        tokio::spawn(write_in_order(handle.clone(), wake));
        tokio::spawn(check_in_background(handle.clone()));
        Arc::new(SimStore {
            handle,
            failure,
            id: *disk.folder.id.get_or_insert_with(|| StoreId(env.random())),
            generation,
            replaces_lost_data: disk.folder.replaces_lost_data,
        })
    }

    /// It starts at 1 ms. When it falls, a sync that is under way ends.
    pub(crate) fn set_sync_latency(&self, latency: Duration) {
        let mut disk = self.0.lock();
        if latency < std::mem::replace(&mut disk.sync_latency, latency) {
            disk.end_wait.notify_waiters();
        }
    }

    /// While it hangs, no write and no sync ends. Reads go on.
    pub(crate) fn set_hung(&self, is_hung: bool) {
        let mut disk = self.0.lock();
        if std::mem::replace(&mut disk.is_hung, is_hung) && !is_hung {
            disk.end_wait.notify_waiters();
        }
    }

    pub(crate) fn is_hung(&self) -> bool {
        self.0.lock().is_hung
    }

    /// What each read costs the thread that makes it. It starts at zero.
    pub(crate) fn set_read_latency(&self, latency: Duration) {
        self.0.lock().read_latency = latency;
    }

    /// Whether the process spends the next `step` waiting for reads. Its threads are tasks of one
    /// runtime, and only a scheduler can be held up alone, so a read by any other thread holds up all.
    pub(super) fn spends_on_reads(&self, step: Duration) -> bool {
        let mut disk = self.0.lock();
        let rest = disk.read_debt.checked_sub(step);
        disk.read_debt = rest.unwrap_or(disk.read_debt);
        rest.is_some()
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
        disk.end_session(0);
        disk.folder = FolderCopy::default();
    }

    /// What the folder would hold after a loss of power now.
    pub(crate) fn copy(&self) -> FolderCopy {
        self.0.lock().folder.clone()
    }

    /// The folder is replaced by `copy`, and open handles fail.
    pub(crate) fn roll_back(&self, copy: &FolderCopy) {
        let mut disk = self.0.lock();
        disk.end_session(0);
        disk.folder = copy.clone();
    }

    /// A seeded `share` of the shards' stored records can no longer be read. That is noticed only
    /// by a read of one, or by the background check, which finds even a share of zero.
    pub(crate) fn damage(&self, share: f64) {
        let Disk { folder, random, session, .. } = &mut *self.0.lock();
        let pairs = session.as_ref().map_or(&folder.durable, |session| &session.visible);
        let keys = pairs.keys().filter(|(space, _)| *space == Space::State && random.f64() < share);
        let keys: Vec<_> = keys.cloned().collect();
        folder.damaged.get_or_insert_default().extend(keys);
    }

    /// Whether the folder has damage that no open has set aside yet.
    pub(crate) fn is_damaged(&self) -> bool {
        self.0.lock().folder.damaged.is_some()
    }

    /// The folder is damaged, so the next store is a new one that replaces lost data.
    #[cfg(test)]
    pub(crate) fn corrupt(&self) {
        self.0.lock().set_aside();
    }

    /// The disk is full: writes that have not resolved fail, as do all others until the next open.
    pub(crate) fn fail_writes(&self) {
        if let Some(session) = &mut self.0.lock().session {
            let cause = Cause::DiskFull("simulated".into());
            match session.waiting.is_empty() {
                true => session.refusal = Some(cause),
                false => session.fail(cause),
            }
        }
    }
}

impl Session {
    fn fail(&mut self, cause: Cause) {
        let cause = self.failure.set(cause);
        for (_, reply) in self.waiting.drain(..) {
            let _ = reply.send(Err(cause.clone()));
        }
        self.refusal = Some(cause);
    }
}

impl Disk {
    fn make_durable(&mut self, batches: usize) {
        for batch in self.unsynced.drain(..batches.min(self.unsynced.len())) {
            apply(&mut self.folder.durable, batch);
        }
    }

    fn end_session(&mut self, unsynced_kept: usize) {
        self.make_durable(unsynced_kept);
        self.unsynced.clear();
        self.read_debt = Duration::ZERO;
        if let Some(session) = self.session.take() {
            session.wake.notify_one();
        }
    }

    fn set_aside(&mut self) {
        self.end_session(0);
        let FolderCopy { generation, cluster, .. } = self.folder;
        self.folder =
            FolderCopy { generation, cluster, replaces_lost_data: true, ..FolderCopy::default() };
    }

    fn find_damage(&mut self, session: &mut Session) -> Cause {
        let cause = Cause::Damaged("a simulated table fails its checksum".into());
        self.folder.is_damage_known = true;
        session.fail(cause.clone());
        cause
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
    Error::new(Path::new(FOLDER), cause)
}

/// Reaches the disk only as long as the session in which it was made lasts.
#[derive(Clone)]
struct SessionHandle {
    disk: SimDisk,
    open: u64,
}

impl SessionHandle {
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
async fn write_in_order(handle: SessionHandle, wake: Arc<Notify>) -> Result<(), Cause> {
    loop {
        wake.notified().await;
        let (batches, sync, closing) = handle.with(|disk, session| {
            let sync = session.waiting.iter().any(|(batch, _)| batch.needs_sync());
            let sync = sync.then_some((disk.sync_latency, disk.unsynced.len()));
            (session.waiting.len(), sync, session.closing)
        })?;
        if let Some((latency, _)) = sync.filter(|(latency, _)| !latency.is_zero()) {
            let end_wait = handle.disk.0.lock().end_wait.clone();
            let _ = tokio::time::timeout(latency, end_wait.notified()).await;
        }
        while let Some(end_wait) =
            handle.with(|disk, _| disk.is_hung.then(|| disk.end_wait.clone()))?
        {
            end_wait.notified().await;
        }
        handle.with(|disk, session| {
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
            handle.disk.0.lock().end_session(usize::MAX);
        }
    }
}

async fn check_in_background(handle: SessionHandle) -> Result<(), Cause> {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        handle.with(|disk, session| match disk.folder.damaged {
            Some(_) => Err(disk.find_damage(session)),
            None => Ok(()),
        })??;
    }
}

struct SimStore {
    handle: SessionHandle,
    failure: Arc<FirstFailure>,
    id: StoreId,
    generation: Generation,
    replaces_lost_data: bool,
}

impl SimStore {
    fn enqueue(&self, batch: Batch) -> Result<oneshot::Receiver<Result<(), Cause>>, Cause> {
        self.handle.with(|disk, session| {
            if let Some(cause @ Cause::DiskFull(_)) = session.refusal.clone() {
                session.fail(cause);
            }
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
        let pairs = self.handle.with(|_, session| session.visible.clone()).unwrap_or_default();
        Arc::new(SimView { handle: self.handle.clone(), pairs })
    }

    fn failure(&self) -> &FirstFailure {
        &self.failure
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

    fn remember_cluster(&self, cluster: ClusterId) {
        let _ = self.handle.with(|disk, _| disk.folder.cluster = Some(cluster));
    }

    fn remembered_cluster(&self) -> Option<ClusterId> {
        self.handle.with(|disk, _| disk.folder.cluster).ok()?
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        let (reply, synced) = oneshot::channel();
        let _ = self.handle.with(|_, session| {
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
    handle: SessionHandle,
    pairs: Pairs,
}

impl SimView {
    /// Pays for one read, of these keys.
    fn read<'a>(
        &self,
        space: Space,
        mut keys: impl Iterator<Item = &'a Bytes>,
    ) -> Result<(), Error> {
        let read = self.handle.with(|disk, session| {
            session.failure.check()?;
            if actor::is_in_simulated_round() {
                actor::spend(disk.read_latency);
            } else {
                disk.read_debt += disk.read_latency;
            }
            let damaged = disk.folder.damaged.as_ref();
            match damaged.is_some_and(|all| keys.any(|key| all.contains(&(space, key.clone())))) {
                true => Err(disk.find_damage(session)),
                false => Ok(()),
            }
        });
        read.flatten().map_err(error)
    }
}

impl View for SimView {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let key = Bytes::copy_from_slice(key);
        self.read(space, [&key].into_iter())?;
        Ok(self.pairs.get(&(space, key)).cloned())
    }

    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error> {
        let onwards = (Bound::Included((space, Bytes::copy_from_slice(from))), Bound::Unbounded);
        let pairs = self
            .pairs
            .range(onwards)
            .take_while(|((found, key), _)| *found == space && &key[..] < to)
            .map(|((_, key), value)| Ok((key.clone(), value.clone())));
        let page = storage::page::<Error>(pairs, bytes_max)?;
        self.read(space, page.iter().map(|(key, _)| key))?;
        Ok(page)
    }
}
