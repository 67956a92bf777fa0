//! A disk in memory, on virtual time, with the ways in which a disk lets a node down. The store
//! that runs on it is the real one, with a map in place of its tables.

mod files;
mod session;
mod store;

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use rpds::RedBlackTreeMapSync;
use tokio::sync::Notify;

use self::{files::Files, session::Session, store::SimStore};
use crate::{
    env::Env,
    ids::{ClusterId, Generation, StoreId},
    storage::{self, Cause, DurableStore, FirstFailure, Identity, Store},
};

/// About what a sync takes on a solid-state disk.
pub(crate) const SYNC_LATENCY: Duration = Duration::from_millis(1);

const FOLDER: &str = "simulated";

/// A node's disk. Clones are the same disk, which outlives the node's crashes. Faults may be
/// injected from outside the node's host.
#[derive(Clone)]
pub(crate) struct SimDisk(Arc<Mutex<DiskState>>);

/// What a simulated node's data folder held at some moment.
#[derive(Clone, Default)]
pub struct FolderCopy {
    id: Option<StoreId>,
    generation: u64,
    replaces_lost_data: bool,
    cluster: Option<ClusterId>,
    /// A persistent map, so a copy costs nothing.
    tables: RedBlackTreeMapSync<Bytes, Bytes>,
    segments: Files,
    mark: u64,
    /// If there is damage: the share of the shards' records that cannot be read, and their seed.
    damaged: Option<(f64, u64)>,
    /// The damage has been found, so the next open sets everything aside.
    is_damage_known: bool,
}

impl std::fmt::Debug for FolderCopy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FolderCopy").field("generation", &self.generation).finish_non_exhaustive()
    }
}

struct DiskState {
    folder: FolderCopy,
    sync_latency: Duration,
    /// Ends the syncs that are under way, or a hang.
    end_wait: Arc<Notify>,
    is_hung: bool,
    read_latency: Duration,
    /// The time that reads off the schedulers have cost, and that the process has yet to lose.
    read_debt: Duration,
    /// Seeded at each open.
    random: fastrand::Rng,
    /// Rises at every open and crash, so that the handles of an earlier store reach nothing.
    session: u64,
    /// Why the open store's writes fail.
    refusal: Option<Cause>,
    #[cfg(test)]
    script: Script,
}

/// Faults at exact points, for the tests of the store itself.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct Script {
    /// Counts down with each write and sync. The process is killed in place of the last.
    pub(crate) steps_left: Option<u64>,
    /// The code at this place syncs in vain.
    pub(crate) vain_sync: Option<&'static std::panic::Location<'static>>,
    /// The places whose code has asked for a sync.
    pub(crate) syncs: std::collections::BTreeSet<&'static std::panic::Location<'static>>,
}

impl Default for SimDisk {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(DiskState {
            folder: FolderCopy::default(),
            sync_latency: SYNC_LATENCY,
            end_wait: Arc::default(),
            is_hung: false,
            read_latency: Duration::ZERO,
            read_debt: Duration::ZERO,
            random: fastrand::Rng::with_seed(0),
            session: 0,
            refusal: None,
            #[cfg(test)]
            script: Script::default(),
        })))
    }
}

impl SimDisk {
    /// Spawns the store's tasks on the caller's runtime. If the last store is still open, its
    /// process counts as killed: its handles fail, and what it wrote is kept.
    pub(crate) fn open(&self, env: &dyn Env) -> Arc<dyn Store> {
        self.try_open(env).expect("no crash damages a store")
    }

    pub(crate) fn try_open(&self, env: &dyn Env) -> Result<Arc<dyn Store>, Cause> {
        let mut disk = self.0.lock();
        disk.end_session();
        if disk.folder.is_damage_known {
            disk.set_aside();
        }
        let generation = storage::next_generation(Generation(disk.folder.generation), env);
        disk.folder.generation = generation.0;
        disk.random = fastrand::Rng::with_seed(env.random());
        let FolderCopy { id, replaces_lost_data, mark, .. } = disk.folder;
        let session = Session { disk: self.clone(), number: disk.session };
        drop(disk);
        let id = id.map_or_else(|| self.format(&session, env), Ok)?;
        let identity = Identity { id, generation, replaces_lost_data };
        let failure = FirstFailure::new(Path::new(FOLDER));
        let store =
            DurableStore::start(Arc::new(session.clone()), identity, mark, failure.clone())?;
        Ok(Arc::new(SimStore::new(store, session, failure)))
    }

    fn format(&self, session: &Session, env: &dyn Env) -> Result<StoreId, Cause> {
        let id = StoreId(env.random());
        storage::format(session, id)?;
        self.0.lock().folder.id = Some(id);
        Ok(id)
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
        self.0.lock().refusal = Some(Cause::Closed);
    }

    /// All that was not synced is gone, and open handles fail.
    pub(super) fn lose_unsynced(&self) {
        let mut disk = self.0.lock();
        disk.end_session();
        disk.folder.segments.lose_power(&mut || false);
    }

    /// A seeded share of the unsynced sectors and names is gone, and open handles fail.
    pub(crate) fn crash(&self) {
        let disk = &mut *self.0.lock();
        disk.end_session();
        let share = [0.0, 0.5, 0.9, 1.0][disk.random.u8(..4) as usize];
        disk.folder.segments.lose_power(&mut || disk.random.f64() < share);
    }

    /// The folder is emptied. Like a real one, the next store cannot tell that it ever held data.
    pub(crate) fn wipe(&self) {
        self.roll_back(&FolderCopy::default());
    }

    /// What the folder would hold after a loss of power now.
    pub(crate) fn copy(&self) -> FolderCopy {
        let mut copy = self.0.lock().folder.clone();
        copy.segments.lose_power(&mut || false);
        copy
    }

    /// The folder is replaced by `copy`, and open handles fail.
    pub(crate) fn roll_back(&self, copy: &FolderCopy) {
        let mut disk = self.0.lock();
        disk.end_session();
        disk.folder = copy.clone();
    }

    /// A seeded `share` of the shards' records can no longer be read. That is noticed only by a
    /// read of one, or by the background check, which finds even a share of zero.
    pub(crate) fn damage(&self, share: f64) {
        let DiskState { folder, random, .. } = &mut *self.0.lock();
        let (earlier, seed) = folder.damaged.unwrap_or_else(|| (0.0, random.u64(..)));
        folder.damaged = Some((earlier + share, seed));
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
        let mut disk = self.0.lock();
        disk.refusal.get_or_insert(Cause::DiskFull("simulated".into()));
        disk.end_wait.notify_waiters();
    }

    #[cfg(test)]
    pub(crate) fn script<T>(&self, edit: impl FnOnce(&mut Script) -> T) -> T {
        edit(&mut self.0.lock().script)
    }

    /// The bytes of the log's segments, and the records of the tables.
    #[cfg(test)]
    pub(crate) fn usage(&self) -> (usize, usize) {
        let FolderCopy { segments, tables, .. } = &self.0.lock().folder;
        let files = segments.names().into_iter().filter_map(|name| segments.find(name));
        (files.map(|id| segments.bytes(id).len()).sum(), tables.size())
    }
}

impl DiskState {
    fn end_session(&mut self) {
        self.session += 1;
        self.refusal = None;
        self.read_debt = Duration::ZERO;
        self.end_wait.notify_waiters();
    }

    fn set_aside(&mut self) {
        self.end_session();
        let FolderCopy { generation, cluster, .. } = self.folder;
        self.folder =
            FolderCopy { generation, cluster, replaces_lost_data: true, ..FolderCopy::default() };
    }
}
