//! A supervisor's list of children.
//!
//! Children join and leave under its lock, without a word to the supervisor's task. So a child may
//! start others while that task waits for it.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use dashmap::Entry;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Actors, Backoff, Exit, Restart, SpawnError,
    backoff::Failures,
    control::{Control, Phase},
    partitions::Partitions,
    spec::Terms,
    tree::Notes,
};

/// Names go into logs, metrics and frames.
const NAME_BYTES_MAX: usize = 255;

pub(super) struct Family {
    /// The supervisor's own.
    pub(super) control: Arc<Control>,
    members: Mutex<Members>,
    reported: Notify,
    pub(super) notes: Mutex<Notes>,
}

#[derive(Default)]
struct Members {
    /// By id, which is the order they were added in.
    children: BTreeMap<u64, Arc<Child>>,
    /// Those whose exit the supervisor has yet to judge.
    down: BTreeSet<u64>,
    closed: bool,
    /// Only a partitioned supervisor has them.
    partitions: Option<Box<Partitions>>,
    /// Only the root has them: the partitioned supervisors of the whole tree, by name.
    partitioned: BTreeMap<Arc<str>, Weak<Family>>,
}

pub(super) struct Child {
    pub(super) control: Arc<Control>,
    pub(super) name: Option<Arc<str>>,
    pub(super) restart: Restart,
    /// `None` for the defaults, which keeps most children small.
    timing: Option<Box<(Backoff, Option<Duration>)>>,
    pub(super) critical: bool,
    pub(super) key: u64,
    pub(super) failures: Mutex<Option<Box<Failures>>>,
    family: Arc<Family>,
}

impl Family {
    pub(super) fn new(control: Arc<Control>) -> Arc<Self> {
        let (members, notes) = Default::default();
        Arc::new(Self { control, members, reported: Notify::new(), notes })
    }

    /// Adds a child, and registers `target` under its name.
    pub(super) fn add(
        self: &Arc<Self>,
        actors: &Actors,
        terms: Terms,
        control: Arc<Control>,
        target: Arc<dyn Any + Send + Sync>,
    ) -> Result<Arc<Child>, SpawnError> {
        let Terms { name, restart, backoff, stop_timeout, critical, key } = terms;
        if critical && !Arc::ptr_eq(self, &actors.core.root) {
            let cause = "only a child of the root can be critical; mark its supervisor instead";
            return Err(SpawnError::Invalid(cause.to_owned()));
        }
        let mut members = self.members.lock();
        if members.closed {
            return Err(SpawnError::Stopped);
        }
        if let Some(name) = &name {
            check_name(name)?;
            match actors.core.registry.entry(Arc::clone(name)) {
                Entry::Occupied(_) => return Err(SpawnError::NameTaken(name.to_string())),
                Entry::Vacant(entry) => drop(entry.insert(target)),
            }
        }
        let failures = Mutex::default();
        let family = Arc::clone(self);
        let timing = Some((backoff, stop_timeout)).filter(|it| *it != Default::default());
        let timing = timing.map(Box::new);
        let child = Child { control, name, restart, timing, critical, key, failures, family };
        let child = Arc::new(child);
        members.children.insert(child.control.id, Arc::clone(&child));
        if let Some(partitions) = &mut members.partitions {
            partitions.add(key, child.control.id);
        }
        Ok(child)
    }

    /// Before it has a child.
    pub(super) fn set_partitions(&self, partitions: Option<Partitions>) {
        self.members.lock().partitions = partitions.map(Box::new);
    }

    /// `None` unless the supervisor is partitioned.
    pub(super) fn partitions<T>(&self, with: impl FnOnce(&mut Partitions) -> T) -> Option<T> {
        self.members.lock().partitions.as_deref_mut().map(with)
    }

    pub(super) fn list_partitioned(&self, name: &Arc<str>, family: &Arc<Self>) {
        let listed = &mut self.members.lock().partitioned;
        listed.retain(|_, family| family.strong_count() > 0);
        listed.insert(Arc::clone(name), Arc::downgrade(family));
    }

    /// Those listed that have not ended.
    pub(super) fn partitioned(&self) -> Vec<(Arc<str>, Arc<Self>)> {
        let listed = self.members.lock().partitioned.clone().into_iter();
        let held = listed.filter_map(|(name, family)| Some((name, family.upgrade()?)));
        held.filter(|(_, family)| !family.has_ended()).collect()
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.control.read().0, Phase::Ended(_))
    }

    /// A closed family takes no new children.
    pub(super) fn set_closed(&self, closed: bool) {
        self.members.lock().closed = closed;
    }

    pub(super) fn child(&self, id: u64) -> Option<Arc<Child>> {
        self.members.lock().children.get(&id).cloned()
    }

    /// The children from `id` on, in the order they were added.
    pub(super) fn children_from(&self, id: u64) -> Vec<Arc<Child>> {
        self.members.lock().children.range(id..).map(|(_, child)| Arc::clone(child)).collect()
    }

    /// The number of children, and the ids of the first `most`.
    pub(super) fn oldest(&self, most: usize) -> (usize, Vec<u64>) {
        let children = &self.members.lock().children;
        (children.len(), children.keys().take(most).copied().collect())
    }

    /// Drops the reports of children that are about to be restarted anyway.
    pub(super) fn excuse_from(&self, id: u64) {
        self.members.lock().down.split_off(&id);
    }

    pub(super) async fn next_down(&self) -> u64 {
        loop {
            if let Some(id) = self.members.lock().down.pop_first() {
                return id;
            }
            self.reported.notified().await;
        }
    }
}

impl Child {
    pub(super) fn label(&self) -> String {
        self.name.as_deref().map_or_else(|| format!("#{}", self.control.id), str::to_owned)
    }

    pub(super) fn backoff(&self) -> Backoff {
        self.timing.as_ref().map_or_else(Backoff::default, |timing| timing.0)
    }

    pub(super) fn stop_timeout(&self) -> Option<Duration> {
        self.timing.as_ref().and_then(|timing| timing.1)
    }

    pub(super) fn report_down(&self) {
        self.family.members.lock().down.insert(self.control.id);
        self.family.reported.notify_one();
    }

    /// Takes the child out of its family and frees its name.
    pub(super) fn leave(&self, actors: &Actors) {
        let was_member = self.family.members.lock().children.remove(&self.control.id).is_some();
        self.family.partitions(|partitions| partitions.remove(self.key, self.control.id));
        if was_member && let Some(name) = &self.name {
            actors.core.registry.remove(name);
        }
    }
}

/// Ends a child that is a task, however the task ends.
pub(super) struct Membership {
    pub(super) child: Arc<Child>,
    pub(super) actors: Actors,
}

impl Membership {
    pub(super) fn end(&self, exit: Exit) {
        self.child.leave(&self.actors);
        self.child.control.end(exit);
    }
}

impl Drop for Membership {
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
