//! What a supervisor's task, its handles and its children share: above all, the list of children.
//!
//! Children join and leave under its lock, with no message to the supervisor's task. So a child may
//! start others while that task waits for it.

use std::{
    any::{Any, TypeId},
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use dashmap::{DashMap, Entry};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{
    Backoff, Exit, Restart, SpawnError, Strategy, control::Control, partitions::Partitions,
    restarts::RestartHistory, spec::ChildSpec,
};

/// Names go into logs, metrics and frames.
const NAME_BYTES_MAX: usize = 255;

/// Fixed, so that a simulation replays on any machine.
const REGISTRY_SHARDS: usize = 16;

const ROOT_ID: u64 = 0;

/// The supervision tree shows this many of the children that are supervisors themselves…
const SUPERVISORS_SHOWN: usize = 64;

/// …and this many of those that were restarted last.
const RESTARTED_SHOWN: usize = 16;

/// What a name stands for.
pub(super) struct Registered {
    /// The type of an actor or of a pool's workers, or else [`SupervisorState`].
    type_id: TypeId,
    /// A `Cell` or a [`SupervisorState`].
    target: Arc<dyn Any + Send + Sync>,
}

impl Registered {
    pub(super) fn of_type<T: Any>(target: Arc<dyn Any + Send + Sync>) -> Self {
        Self { type_id: TypeId::of::<T>(), target }
    }
}

pub(super) struct SupervisorState {
    /// The supervisor's own.
    pub(super) control: Arc<Control>,
    pub(super) strategy: Strategy,
    /// The names of the whole node, which all its supervisors share.
    pub(super) registry: Arc<DashMap<Arc<str>, Registered>>,
    pub(super) children: Mutex<Children>,
    child_down: Notify,
}

#[derive(Default)]
pub(super) struct Children {
    /// By id, which is the order they were added in.
    pub(super) by_id: BTreeMap<u64, Arc<Child>>,
    /// Those whose exit the supervisor has yet to handle.
    down: BTreeSet<u64>,
    closed: bool,
    /// Only a partitioned supervisor has them.
    partitions: Option<Partitions>,
    /// Those worth showing in the supervision tree. The latest restart is last.
    pub(super) supervisors: Vec<u64>,
    pub(super) restarted: VecDeque<u64>,
    /// Of all children that it has ever had.
    pub(super) restarts: u64,
}

pub(super) struct Child {
    pub(super) control: Arc<Control>,
    pub(super) name: Option<Arc<str>>,
    pub(super) restart: Restart,
    /// `None` for the defaults, which keeps most children small.
    timeouts: Option<Box<Timeouts>>,
    pub(super) critical: bool,
    pub(super) key: u64,
    pub(super) failures: Mutex<Option<Box<RestartHistory>>>,
    parent: Arc<SupervisorState>,
}

#[derive(Default, PartialEq)]
struct Timeouts {
    backoff: Backoff,
    stop_timeout: Option<Duration>,
}

impl SupervisorState {
    pub(super) fn root() -> Self {
        let registry = Arc::new(DashMap::with_shard_amount(REGISTRY_SHARDS));
        Self::new(Control::new(ROOT_ID, None), Strategy::OneForOne, registry, None)
    }

    pub(super) fn new(
        control: Arc<Control>,
        strategy: Strategy,
        registry: Arc<DashMap<Arc<str>, Registered>>,
        partitions: Option<Partitions>,
    ) -> Self {
        let children = Mutex::new(Children { partitions, ..Children::default() });
        Self { control, strategy, registry, children, child_down: Notify::new() }
    }

    /// Adds a child, and registers `target` under its name.
    pub(super) fn add(
        self: &Arc<Self>,
        child_spec: ChildSpec,
        control: Arc<Control>,
        target: Registered,
    ) -> Result<Arc<Child>, SpawnError> {
        let ChildSpec { name, restart, backoff, stop_timeout, critical, key } = child_spec;
        if critical && self.control.id != ROOT_ID {
            let cause = "only a child of the root can be critical; mark its supervisor instead";
            return Err(SpawnError::Invalid(cause.to_owned()));
        }
        let children = &mut *self.children.lock();
        if children.closed {
            return Err(SpawnError::Stopped);
        }
        let is_supervisor = target.type_id == TypeId::of::<Self>();
        if let Some(name) = &name {
            check_name(name)?;
            match self.registry.entry(Arc::clone(name)) {
                Entry::Occupied(_) => return Err(SpawnError::NameTaken(name.to_string())),
                Entry::Vacant(entry) => drop(entry.insert(target)),
            }
        }
        if is_supervisor {
            children.supervisors.retain(|id| children.by_id.contains_key(id));
            children.supervisors.push(control.id);
            children.supervisors.truncate(SUPERVISORS_SHOWN);
        }
        if let Some(partitions) = &mut children.partitions {
            partitions.add(key, control.id);
        }
        let timeouts = Timeouts { backoff, stop_timeout };
        let timeouts = (timeouts != Timeouts::default()).then(|| Box::new(timeouts));
        let failures = Mutex::default();
        let parent = Arc::clone(self);
        let child = Child { control, name, restart, timeouts, critical, key, failures, parent };
        let child = Arc::new(child);
        children.by_id.insert(child.control.id, Arc::clone(&child));
        Ok(child)
    }

    /// What has this name anywhere on the node, if it was registered with this type.
    pub(super) fn lookup<T: Any + Send + Sync>(&self, name: &str, of: TypeId) -> Option<Arc<T>> {
        let found = self.registry.get(name).filter(|found| found.type_id == of)?;
        Arc::clone(&found.target).downcast().ok()
    }

    /// `None` unless the supervisor is partitioned.
    pub(super) fn partitions<T>(&self, with: impl FnOnce(&mut Partitions) -> T) -> Option<T> {
        self.children.lock().partitions.as_mut().map(with)
    }

    /// While it is closed, it takes no new children.
    pub(super) fn set_closed(&self, closed: bool) {
        self.children.lock().closed = closed;
    }

    pub(super) fn child(&self, id: u64) -> Option<Arc<Child>> {
        self.children.lock().by_id.get(&id).cloned()
    }

    /// The children from `id` on, in the order they were added.
    pub(super) fn children_from(&self, id: u64) -> Vec<Arc<Child>> {
        self.children.lock().by_id.range(id..).map(|(_, child)| Arc::clone(child)).collect()
    }

    /// Forgets the exits of the children from `id` on, which are about to be restarted anyway.
    pub(super) fn forget_exits_from(&self, id: u64) {
        self.children.lock().down.split_off(&id);
    }

    /// Waits for a child whose exit has to be handled.
    pub(super) async fn next_down(&self) -> u64 {
        loop {
            if let Some(id) = self.children.lock().down.pop_first() {
                return id;
            }
            self.child_down.notified().await;
        }
    }
}

impl Child {
    pub(super) fn label(&self) -> String {
        self.name.as_deref().map_or_else(|| format!("#{}", self.control.id), str::to_owned)
    }

    pub(super) fn backoff(&self) -> Backoff {
        self.timeouts.as_ref().map_or_else(Backoff::default, |it| it.backoff)
    }

    pub(super) fn stop_timeout(&self) -> Option<Duration> {
        self.timeouts.as_ref()?.stop_timeout
    }

    pub(super) fn report_down(&self) {
        self.parent.children.lock().down.insert(self.control.id);
        self.parent.child_down.notify_one();
    }

    /// It is allocated at the first use, since most children never fail.
    pub(super) fn history(&self) -> MappedMutexGuard<'_, RestartHistory> {
        MutexGuard::map(self.failures.lock(), |it| &mut **it.get_or_insert_default())
    }

    /// Notes a restart for the supervision tree.
    pub(super) fn record_restart(&self, exit: &Exit) {
        self.history().record(exit);
        let mut children = self.parent.children.lock();
        children.restarts += 1;
        children.restarted.retain(|&id| id != self.control.id);
        if children.restarted.len() == RESTARTED_SHOWN {
            children.restarted.pop_front();
        }
        children.restarted.push_back(self.control.id);
    }

    /// Takes the child from its supervisor and frees its name.
    pub(super) fn leave(&self) {
        let was_member = self.parent.children.lock().by_id.remove(&self.control.id).is_some();
        self.parent.partitions(|partitions| partitions.remove(self.key, self.control.id));
        if was_member && let Some(name) = &self.name {
            self.parent.registry.remove(name);
        }
    }
}

/// Ends a child that is a task, which a pool or a supervisor is, however the task ends.
pub(super) struct ChildGuard(pub(super) Arc<Child>);

impl ChildGuard {
    pub(super) fn end(&self, exit: Exit) {
        self.0.leave();
        self.0.control.end(exit);
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.end(Exit::Killed);
    }
}

fn check_name(name: &str) -> Result<(), SpawnError> {
    let fault = match name.len() {
        0 => "a name must not be empty".to_owned(),
        bytes if bytes > NAME_BYTES_MAX => {
            format!("a name has at most {NAME_BYTES_MAX} bytes, and this one has {bytes}")
        }
        _ if name.contains(char::is_control) => {
            format!("the name {name:?} has a control character")
        }
        _ => return Ok(()),
    };
    Err(SpawnError::Invalid(fault))
}
