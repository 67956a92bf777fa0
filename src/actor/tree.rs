//! The supervision tree and the latest failures, for an operator to look at.
//!
//! A look costs the same with a million actors as with a thousand: each supervisor notes which of
//! its children are worth showing as it goes, and the others are only counted.

use std::{
    any::TypeId,
    collections::{BTreeSet, VecDeque},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};

use super::{
    Actors, Restart, Strategy,
    control::Phase,
    restarts::FailedActor,
    supervisor_state::{Child, SupervisorState},
};

/// A few screens' worth, and a report of at most some hundred kilobytes.
const ROWS_MAX: usize = 500;

/// Of each supervisor, this many of the oldest children are shown, beside those that it has noted.
const OLDEST_MAX: usize = 24;

/// What a node's supervisors look after.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SupervisionTree {
    /// The root first, and each supervisor before its children.
    rows: Vec<Row>,
    /// The latest first. Sharded actors are among them, though they are in no tree.
    failures: Vec<FailedActor>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Row {
    id: u64,
    parent: Option<u64>,
    name: Option<Arc<str>>,
    kind: RowKind,
    state: RowState,
    restart: Option<Restart>,
    is_critical: bool,
    /// After its own exits, or a pool's workers'; not those along with a sibling.
    restarts: u64,
    /// What the last of them followed.
    last_exit: Option<String>,
    handled: u64,
    supervisor: Option<SupervisorRow>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum RowKind {
    Supervisor,
    Pool,
    Actor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum RowState {
    Starting,
    Up,
    Down,
    Ended,
}

#[derive(Debug, Serialize, Deserialize)]
struct SupervisorRow {
    strategy: Strategy,
    partitions: Option<usize>,
    /// With those that have no row.
    children: usize,
    /// Of all children that it has ever had.
    child_restarts: u64,
}

/// A supervisor's own part of its row, and up to `room` children in the order of their adding.
fn survey(state: &SupervisorState, room: usize) -> (SupervisorRow, Vec<Arc<Child>>) {
    let partitions = state.partitions(|it| it.status().partitions.len());
    let children = state.children.lock();
    let oldest = children.by_id.keys().take(OLDEST_MAX);
    let mut shown = BTreeSet::new();
    for id in children.restarted.iter().rev().chain(&children.supervisors).chain(oldest) {
        if shown.len() < room && children.by_id.contains_key(id) {
            shown.insert(*id);
        }
    }
    let branch = SupervisorRow {
        strategy: state.strategy,
        partitions,
        children: children.by_id.len(),
        child_restarts: children.restarts,
    };
    (branch, shown.iter().map(|id| Arc::clone(&children.by_id[id])).collect())
}

impl Row {
    fn of(state: &SupervisorState, child: Option<&Child>, kind: RowKind) -> Self {
        let control = child.map_or(&state.control, |child| &child.control);
        let (phase, _) = control.read();
        let failures = child.map(|child| child.failures.lock());
        let failures = failures.as_ref().and_then(|it| it.as_deref());
        Self {
            id: control.id,
            parent: child.map(|_| state.control.id),
            name: child.and_then(|child| child.name.clone()),
            kind,
            state: match phase {
                // A pool has no instance of its own to start.
                Phase::Starting if kind != RowKind::Pool => RowState::Starting,
                Phase::Starting | Phase::Up => RowState::Up,
                Phase::Down(_) => RowState::Down,
                Phase::Ended(_) => RowState::Ended,
            },
            restart: child.map(|child| child.restart),
            is_critical: child.is_some_and(|child| child.critical),
            restarts: failures.map_or(0, |it| it.count),
            last_exit: failures.and_then(|it| it.last_exit.clone()),
            handled: control.handled.load(Relaxed),
            supervisor: None,
        }
    }
}

impl Actors {
    /// Level by level, so that one large branch does not crowd out its siblings.
    pub(crate) fn tree(&self) -> SupervisionTree {
        let root = &self.system.root;
        let mut rows = vec![Row::of(root, None, RowKind::Supervisor)];
        let mut waiting = VecDeque::from([(0, Arc::clone(root))]);
        while let Some((at, state)) = waiting.pop_front() {
            let (branch, children) = survey(&state, ROWS_MAX - rows.len());
            rows[at].supervisor = Some(branch);
            for child in children {
                // Every supervisor has a name, and is registered under it.
                let below = child.name.as_ref().and_then(|name| {
                    root.lookup::<SupervisorState>(name, TypeId::of::<SupervisorState>())
                });
                let kind = match below.filter(|it| it.control.id == child.control.id) {
                    Some(below) => {
                        waiting.push_back((rows.len(), below));
                        RowKind::Supervisor
                    }
                    None if child.control.location.is_none() => RowKind::Pool,
                    None => RowKind::Actor,
                };
                rows.push(Row::of(&state, Some(&child), kind));
            }
        }
        SupervisionTree {
            rows,
            failures: self.system.failure_log.lock().latest_first(self.system.env.now()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::actor::{
        Spec, SupervisorSpec,
        restarts::TEXT_CHARS_MAX,
        tests::{Add, Log, crash, run, simulate},
    };

    fn row<'a>(tree: &'a SupervisionTree, name: &str) -> &'a Row {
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
            assert_eq!((flaky.restarts, flaky.state), (2, RowState::Up));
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
