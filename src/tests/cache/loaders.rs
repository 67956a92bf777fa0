//! One load for the whole cluster, and what becomes of it under faults.

use std::{cell::Cell, rc::Rc};

use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::*;
use crate::{
    cache::LoadError,
    sim::{Task, inject_panic},
};

type Loaded = Result<Option<Bytes>, LoadError>;

/// Counts the calls of its loaders.
#[derive(Clone, Default)]
struct Source(Rc<Cell<usize>>);

type Gives = fn() -> Result<Option<Vec<u8>>, String>;

impl Source {
    async fn read(&self, node: &Node, takes: Duration, gives: Gives) -> Loaded {
        let loader = async || {
            self.0.set(self.0.get() + 1);
            sleep(takes).await;
            gives()
        };
        node.cache().get_or_load("k", None, loader).await
    }

    /// `callers` ask for `k` through `node` at once.
    fn spawn(
        &self,
        cluster: &mut Cluster,
        (node, callers): (usize, usize),
        takes: Duration,
        gives: Gives,
    ) -> Task<Vec<Loaded>> {
        let source = self.clone();
        cluster.spawn(node, async move |node| {
            join_all((0..callers).map(|_| source.read(&node, takes, gives))).await
        })
    }

    /// 1,000 callers on three nodes.
    fn stampede(&self, cluster: &mut Cluster, takes: Duration, gives: Gives) -> Vec<Loaded> {
        let tasks = [(0, 334), (1, 333), (2, 333)].map(|it| self.spawn(cluster, it, takes, gives));
        tasks.into_iter().flat_map(|task| cluster.join(task)).collect()
    }

    fn calls(&self) -> usize {
        self.0.take()
    }
}

const OLD: Gives = || Ok(Some("old".into()));
const NEW: Gives = || Ok(Some("new".into()));

fn all_are(answers: &[Loaded], value: &str) -> bool {
    answers.iter().all(|answer| matches!(answer, Ok(Some(it)) if it == value))
}

fn stored(cluster: &mut Cluster, node: usize) -> Option<Bytes> {
    cluster.on(node, async |node| node.cache().get("k").await.unwrap().map(|entry| entry.value))
}

#[test]
fn a_thousand_concurrent_misses_on_three_nodes_call_the_loader_once() {
    let mut cluster = small(1, |_| {});
    let source = Source::default();
    // The longest is three times as long as a claim lasts without renewal.
    for takes in [0, 30, 6000].map(millis) {
        let began = cluster.now();
        let answers = source.stampede(&mut cluster, takes, OLD);
        assert_eq!((answers.len(), source.calls()), (1000, 1));
        assert!(all_are(&answers, "old"));
        assert!(cluster.now() - began < takes + millis(20), "the waiters were not told at once");
        assert_eq!(stored(&mut cluster, 0).unwrap(), "old");
        cluster.on(0, async |node| node.cache().delete("k").await.unwrap());
        cluster.run_for(millis(10));
    }
}

#[test]
fn a_load_that_stores_nothing_is_shared_by_all_who_waited_and_then_forgotten() {
    let mut cluster =
        small(2, |cache| (cache.load_timeout, cache.memory_limit) = (secs(1), 1 << 20));
    let source = Source::default();
    type Case = (u64, Gives, fn(&Loaded) -> bool);
    let cases: [Case; 6] = [
        (50, || Ok(None), |it| matches!(it, Ok(None))),
        (
            50,
            || Err("down".into()),
            |it| matches!(it, Err(LoadError::Failed(why)) if why == "down"),
        ),
        (
            50,
            || Err("€".repeat(9999)),
            |it| matches!(it, Err(LoadError::Failed(why)) if why.len() == 510),
        ),
        (
            50,
            || inject_panic(),
            |it| matches!(it, Err(LoadError::Panicked(why)) if why.contains("injected")),
        ),
        (60_000, OLD, |it| matches!(it, Err(LoadError::Timeout))),
        (
            50,
            || Ok(Some(vec![0; 400_000])),
            |it| matches!(it, Err(LoadError::Cache(Error::ValueTooLarge { bytes: 400_000, .. }))),
        ),
    ];
    for (takes, gives, is_expected) in cases {
        let answers = source.stampede(&mut cluster, millis(takes), gives);
        assert!(
            answers.iter().all(is_expected),
            "{:?}",
            answers.iter().find(|it| !is_expected(it))
        );
        assert_eq!((source.calls(), stored(&mut cluster, 0)), (1, None));
    }
    assert!(all_are(&source.stampede(&mut cluster, millis(50), NEW), "new"));
    let figures = [0, 1, 2].map(|it| cluster.on(it, async |node| node.cache().near_status()));
    assert_eq!(
        figures.iter().fold((0, 0), |sum, it| (sum.0 + it.loads, sum.1 + it.failed_loads)),
        (7, 4)
    );
}

#[test]
fn another_node_loads_when_the_loading_node_dies() {
    for leads_the_key in [false, true] {
        let mut cluster = small(3, |_| {});
        let source = Source::default();
        let doomed = (cluster.leader_of("k") + usize::from(!leads_the_key)) % 3;
        source.spawn(&mut cluster, (doomed, 10), secs(5), OLD);
        cluster.run_for(millis(100));
        let waiting =
            [1, 2].map(|it| source.spawn(&mut cluster, ((doomed + it) % 3, 100), millis(50), NEW));
        cluster.run_for(millis(100));
        assert_eq!(source.calls(), 1);
        cluster.crash(doomed);
        let died = cluster.now();
        assert!(waiting.into_iter().all(|task| all_are(&cluster.join(task), "new")));
        assert_eq!(source.calls(), 1);
        assert!(cluster.now() - died < millis(2600));
    }
}

#[test]
fn another_caller_loads_at_once_when_the_loading_one_gives_up() {
    for node in [0, 1] {
        let mut cluster = small(4, |_| {});
        let source = Source::default();
        let impatient = source.clone();
        let began = cluster.now();
        cluster.spawn(0, async move |node| {
            timeout(millis(200), impatient.read(&node, secs(5), OLD)).await.unwrap_err()
        });
        cluster.run_for(millis(100));
        let waiting = source.spawn(&mut cluster, (node, 10), millis(0), NEW);
        assert!(all_are(&cluster.join(waiting), "new"));
        assert_eq!(source.calls(), 2);
        assert!(cluster.now() - began < millis(220));
    }
}

#[test]
fn a_load_does_not_overwrite_a_newer_write() {
    let mut cluster = small(5, |_| {});
    let source = Source::default();
    let loading = source.spawn(&mut cluster, (0, 3), secs(1), OLD);
    cluster.run_for(millis(100));
    let waiting = source.spawn(&mut cluster, (1, 3), secs(1), OLD);
    cluster.run_for(millis(100));
    cluster.on(2, async |node| node.cache().set("k", "new", None).await.unwrap());
    assert!([waiting, loading].into_iter().all(|task| all_are(&cluster.join(task), "new")));
    assert_eq!((source.calls(), stored(&mut cluster, 0)), (1, Some("new".into())));
}

#[test]
fn a_load_that_fails_after_a_write_fails_only_its_own_caller() {
    for writer in [0, 1] {
        let mut cluster = small(9, |_| {});
        let source = Source::default();
        let failing = source.spawn(&mut cluster, (0, 1), secs(1), || Err("down".into()));
        cluster.run_for(millis(100));
        let early = source.spawn(&mut cluster, (0, 3), secs(1), OLD);
        cluster.run_for(millis(100));
        cluster.on(writer, async |node| node.cache().set("k", "new", None).await.unwrap());
        let late = source.spawn(&mut cluster, (0, 3), secs(1), OLD);
        assert!([early, late].into_iter().all(|task| all_are(&cluster.join(task), "new")));
        assert!(matches!(cluster.join(failing)[..], [Err(LoadError::Failed(_))]));
        assert_eq!(source.calls(), 1);
    }
}

#[test]
fn a_loading_caller_that_is_no_longer_polled_does_not_hide_a_value() {
    let mut cluster = small(10, |cache| cache.load_timeout = secs(1));
    let source = Source::default();
    let answer = cluster.on(0, async move |node| {
        let mut neglected = Box::pin(source.read(&node, secs(5), OLD));
        timeout(millis(100), &mut neglected).await.unwrap_err();
        node.cache().set("k", "new", None).await.unwrap();
        source.read(&node, millis(0), OLD).await
    });
    assert!(all_are(&[answer], "new"));
}

#[test]
fn a_load_does_not_undo_a_delete_not_even_across_a_move_or_a_failover() {
    let faults: [fn(&mut Cluster, usize); 3] = [
        |_, _| {},
        |cluster, leader| cluster.pin("k", (leader + 2) % 3),
        |cluster, leader| cluster.crash(leader),
    ];
    for fault in faults {
        let mut cluster = small(6, |_| {});
        let source = Source::default();
        let leader = cluster.leader_of("k");
        let loader = (leader + 1) % 3;
        let other = (leader + 2) % 3;
        let loading = source.spawn(&mut cluster, (loader, 1), secs(4), OLD);
        cluster.run_for(millis(100));
        cluster.on(other, async |node| node.cache().delete("k").await.unwrap());
        fault(&mut cluster, leader);
        // Its own caller asked before the delete.
        assert!(all_are(&cluster.join(loading), "old"));
        assert_eq!(stored(&mut cluster, other), None);
        assert_eq!(
            cluster.on(loader, async |node| node.cache().get_near("k").await.unwrap()),
            None
        );
    }
}

#[test]
fn a_caller_who_comes_after_a_delete_does_not_get_what_was_loaded_before_it() {
    for deleter in [0, 1] {
        let mut cluster = small(7, |_| {});
        let source = Source::default();
        let early = source.spawn(&mut cluster, (0, 5), secs(1), OLD);
        cluster.run_for(millis(100));
        cluster.on(deleter, async |node| node.cache().delete("k").await.unwrap());
        cluster.run_for(millis(10));
        let late = source.spawn(&mut cluster, (0, 5), secs(1), NEW);
        assert!(all_are(&cluster.join(late), "new"));
        assert!(cluster.join(early).iter().all(Result::is_ok));
        assert_eq!((source.calls(), stored(&mut cluster, 2)), (2, Some("new".into())));
    }
}

#[test]
fn a_node_that_reaches_no_shard_calls_no_loader() {
    let mut cluster = small(8, |_| {});
    let source = Source::default();
    cluster.isolate(0);
    cluster.run_for(secs(2));
    let task = source.spawn(&mut cluster, (0, 10), millis(0), OLD);
    assert!(
        cluster.join(task).iter().all(|it| matches!(it, Err(LoadError::Cache(Error::Call(_)))))
    );
    assert_eq!(source.calls(), 0);
}
