//! The supervision tree and the latest failures, for an operator to look at.
//!
//! A look costs the same with a million actors as with a thousand: each supervisor notes which of
//! its children are worth showing as it goes, and the others are only counted.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use actix::Actor;
use serde::{Deserialize, Serialize};

use super::{
    Actors, Exit, Restart, Strategy,
    control::Phase,
    family::{Child, Family},
    pump::{Desk, Role},
};
use crate::env::Moment;

/// A few screens' worth, and a report of at most some hundred kilobytes.
const ROWS_MAX: usize = 500;

/// Of each supervisor, these many of the oldest children are shown…
const OLDEST_MAX: usize = 24;

/// …and of those that are supervisors themselves…
const BRANCHES_MAX: usize = 64;

/// …and of those that were restarted last.
const RESTARTED_MAX: usize = 16;

/// The actors whose last failure is remembered.
const FAILURES_MAX: usize = 32;

/// A panic's message, and an unnamed actor's type, may have any length.
const TEXT_CHARS_MAX: usize = 300;

/// What a node's supervisors look after.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tree {
    /// The root first, and each supervisor before its children.
    rows: Vec<Row>,
    /// The latest first. Sharded actors are among them, though they are in no tree.
    failures: Vec<Failed>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Row {
    id: u64,
    parent: Option<u64>,
    name: Option<Arc<str>>,
    kind: Kind,
    state: State,
    restart: Option<Restart>,
    is_critical: bool,
    /// After its own exits, or a pool's workers'; not those along with a sibling.
    restarts: u64,
    /// What the last of them followed.
    last_exit: Option<String>,
    handled: u64,
    supervisor: Option<Branch>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Supervisor,
    Pool,
    Actor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Starting,
    Up,
    Down,
    Ended,
}

#[derive(Debug, Serialize, Deserialize)]
struct Branch {
    strategy: Strategy,
    partitions: Option<usize>,
    /// With those that have no row.
    children: usize,
    /// Of all children that it has ever had.
    child_restarts: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct Failed {
    actor: String,
    /// Since it came on the list.
    count: u64,
    exit: String,
    age_ms: u64,
}

/// One child's restarts.
#[derive(Default)]
pub(super) struct Restarts {
    count: u64,
    last_exit: Option<String>,
}

/// What a supervisor notes for the tree. Its lock comes before that of the members.
#[derive(Default)]
pub(super) struct Notes {
    strategy: Strategy,
    branches: Vec<u64>,
    /// The latest last.
    restarted: VecDeque<u64>,
    restarts: u64,
    /// Only the root has these two, for the whole node. The latest is last.
    failures: VecDeque<(Moment, Failed)>,
    failure_count: u64,
}

fn cut(text: &str) -> String {
    match text.char_indices().nth(TEXT_CHARS_MAX) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

fn describe(exit: &Exit) -> String {
    match exit {
        Exit::Panicked(message) => format!("panicked: {}", cut(message)),
        other => other.to_string(),
    }
}

impl Family {
    pub(super) fn note_branch(&self, branch: &Self, strategy: Strategy) {
        branch.notes.lock().strategy = strategy;
        let branches = &mut self.notes.lock().branches;
        branches.retain(|&id| self.child(id).is_some());
        if branches.len() < BRANCHES_MAX {
            branches.push(branch.control.id);
        }
    }

    pub(super) fn note_restart(&self, child: &Child, exit: &Exit) {
        {
            let mut failures = child.failures.lock();
            let restarts = &mut failures.get_or_insert_default().restarts;
            restarts.count += 1;
            restarts.last_exit = Some(describe(exit));
        }
        let mut notes = self.notes.lock();
        notes.restarts += 1;
        notes.restarted.retain(|&id| id != child.control.id);
        if notes.restarted.len() == RESTARTED_MAX {
            notes.restarted.pop_front();
        }
        notes.restarted.push_back(child.control.id);
    }

    /// Its own part of a row, and up to `room` children in the order in which they were added.
    fn survey(&self, room: usize) -> (Branch, Vec<Arc<Child>>) {
        let (children, oldest) = self.oldest(OLDEST_MAX);
        let partitions = self.partitions(|it| it.status().partitions.len());
        let notes = self.notes.lock();
        let wanted = notes.restarted.iter().rev().chain(&notes.branches).chain(&oldest);
        let mut seen = BTreeSet::new();
        let shown =
            wanted.filter(|&&id| seen.insert(id)).filter_map(|&id| Some((id, self.child(id)?)));
        let shown: BTreeMap<_, _> = shown.take(room).collect();
        let strategy = notes.strategy;
        let child_restarts = notes.restarts;
        (Branch { strategy, partitions, children, child_restarts }, shown.into_values().collect())
    }
}

impl<A: Actor> Desk<A> {
    /// An instance has panicked or was killed.
    #[cold]
    pub(super) fn note_failure(&self, exit: &Exit) {
        let core = &self.cell.actors.core;
        if matches!(self.role, Role::Worker { .. })
            && let Some(pool) = core.root.child(self.cell.control.id)
        {
            core.root.note_restart(&pool, exit);
        }
        let actor = cut(self.cell.label());
        let exit = describe(exit);
        let mut notes = core.root.notes.lock();
        notes.failure_count += 1;
        let known = notes.failures.iter().position(|(_, it)| it.actor == actor);
        let count = known.and_then(|at| notes.failures.remove(at)).map_or(0, |(_, it)| it.count);
        if notes.failures.len() == FAILURES_MAX {
            notes.failures.pop_front();
        }
        let failed = Failed { actor, count: count + 1, exit, age_ms: 0 };
        notes.failures.push_back((core.env.now(), failed));
    }
}

impl Row {
    fn of(family: &Family, child: Option<&Child>, kind: Kind) -> Self {
        let control = child.map_or(&family.control, |child| &child.control);
        let restarts = child.and_then(|child| {
            let failures = child.failures.lock();
            failures.as_ref().map(|it| (it.restarts.count, it.restarts.last_exit.clone()))
        });
        let (restarts, last_exit) = restarts.unwrap_or_default();
        Self {
            id: control.id,
            parent: child.map(|_| family.control.id),
            name: child.and_then(|child| child.name.clone()),
            kind,
            state: match control.read().0 {
                // A pool has no instance of its own to start.
                Phase::Starting if kind != Kind::Pool => State::Starting,
                Phase::Starting | Phase::Up => State::Up,
                Phase::Down(_) => State::Down,
                Phase::Ended(_) => State::Ended,
            },
            restart: child.map(|child| child.restart),
            is_critical: child.is_some_and(|child| child.critical),
            restarts,
            last_exit,
            handled: control.handled.load(Relaxed),
            supervisor: None,
        }
    }
}

impl Actors {
    /// Level by level, so that one large branch does not crowd out its siblings.
    pub(crate) fn tree(&self) -> Tree {
        let root = &self.core.root;
        let mut rows = vec![Row::of(root, None, Kind::Supervisor)];
        let mut waiting = VecDeque::from([(0, Arc::clone(root))]);
        while let Some((at, family)) = waiting.pop_front() {
            let (branch, children) = family.survey(ROWS_MAX - rows.len());
            rows[at].supervisor = Some(branch);
            for child in children {
                let kind = match self.family_of(&child) {
                    Some(below) => {
                        waiting.push_back((rows.len(), below));
                        Kind::Supervisor
                    }
                    None if child.control.scheduler.is_none() => Kind::Pool,
                    None => Kind::Actor,
                };
                rows.push(Row::of(&family, Some(&child), kind));
            }
        }
        let notes = root.notes.lock();
        let now = self.core.env.now();
        let failures = notes.failures.iter().rev().map(|(at, it)| Failed {
            actor: it.actor.clone(),
            count: it.count,
            exit: it.exit.clone(),
            age_ms: now.since(*at).as_millis() as u64,
        });
        Tree { rows, failures: failures.collect() }
    }

    /// The instances that have panicked or were killed since the start.
    pub(crate) fn failure_count(&self) -> u64 {
        self.core.root.notes.lock().failure_count
    }

    /// Every supervisor has a name, and is registered under it.
    fn family_of(&self, child: &Child) -> Option<Arc<Family>> {
        let target = Arc::clone(&*self.core.registry.get(child.name.as_ref()?)?);
        target.downcast::<Family>().ok().filter(|it| it.control.id == child.control.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::actor::{
        Spec, SupervisorSpec,
        tests::{Add, Log, crash, run, simulate},
    };

    fn row<'a>(tree: &'a Tree, name: &str) -> &'a Row {
        tree.rows.iter().find(|row| row.name.as_deref() == Some(name)).expect(name)
    }

    #[tokio::test(start_paused = true)]
    async fn a_restart_and_a_supervisor_show_among_any_number_of_siblings() {
        simulate(async |actors| {
            let log = Log::default();
            for _ in 0..1000 {
                actors.spawn(Spec::unnamed(log.probe("filler"))).await.unwrap();
            }
            let spec = SupervisorSpec::new("branch").strategy(Strategy::OneForAll);
            actors.supervise(spec).unwrap().spawn(log.spec("leaf")).await.unwrap();
            let flaky = actors.spawn(log.spec("flaky")).await.unwrap();
            assert_eq!(actors.tree().rows.len(), 1 + OLDEST_MAX + 2);

            flaky.tell(crash()).await.unwrap();
            flaky.tell(run(|_, _| panic!("{}", "é".repeat(5000)))).await.unwrap();
            flaky.ask(Add(1)).await.unwrap();
            let tree = actors.tree();
            let root = tree.rows[0].supervisor.as_ref().unwrap();
            assert_eq!((root.children, root.child_restarts), (1002, 2));
            let flaky = row(&tree, "flaky");
            let branch = row(&tree, "branch");
            let exit = format!("panicked: {}…", "é".repeat(TEXT_CHARS_MAX));
            assert_eq!((flaky.restarts, flaky.state), (2, State::Up));
            assert_eq!(flaky.last_exit.as_ref(), Some(&exit));
            assert_eq!(branch.supervisor.as_ref().unwrap().strategy, Strategy::OneForAll);
            assert_eq!(row(&tree, "leaf").parent, Some(branch.id));
            let [failed] = &tree.failures[..] else { panic!("{:?}", tree.failures) };
            assert_eq!((&*failed.actor, failed.count, &failed.exit), ("flaky", 2, &exit));
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_wide_tree_is_cut_at_its_deepest_level_and_still_counted() {
        simulate(async |actors| {
            for outer in 0..40 {
                let branch = actors.supervise(SupervisorSpec::new(format!("{outer}"))).unwrap();
                for inner in 0..40 {
                    branch.supervise(SupervisorSpec::new(format!("{outer}.{inner}"))).unwrap();
                }
            }
            let tree = actors.tree();
            assert_eq!(tree.rows.len(), ROWS_MAX);
            assert_eq!(row(&tree, "39").supervisor.as_ref().unwrap().children, 40);
        })
        .await;
    }
}
