//! The sharded cache.

mod compression;
mod loaders;
mod near;
mod parts;

use futures_util::future::join_all;

use super::*;
use crate::{
    cache::Error,
    sim::{Scenario, Simulation, scenario::built_in},
};

/// Three nodes with few shards.
fn small(seed: u64, adjust: fn(&mut crate::cache::Config)) -> Cluster {
    Cluster::new(seed, 3, move |mut config| {
        config.cluster.shards = 3;
        adjust(&mut config.cache);
        Node::builder(config)
    })
}

fn passes(name: &str) {
    let (_, text) = built_in().find(|(known, _)| *known == name).unwrap();
    let report = Simulation::default().run(&Scenario::parse(name, text, &[]).unwrap(), 1);
    assert!(report.passed, "{report}");
}

#[test]
fn values_are_set_compared_and_deleted_from_any_node() {
    let (mut cluster, _) = cluster(1, 3);
    let first = cluster
        .on(0, async |node| node.cache().compare_and_set("k", None, "one", None).await.unwrap());
    let second = cluster.on(1, async move |node| {
        node.cache().compare_and_set("k", Some(first), "two", None).await.unwrap()
    });
    cluster.on(2, async move |node| {
        let cache = node.cache();
        for stale in [None, Some(first)] {
            let Err(Error::Conflict { current: Some(current) }) =
                cache.compare_and_set("k", stale, "no", None).await
            else {
                panic!("a stale version was accepted");
            };
            assert_eq!((current.value, current.version), ("two".into(), second));
        }
        assert_eq!(
            [cache.delete("k").await.unwrap(), cache.delete("k").await.unwrap()],
            [true, false]
        );
        assert_eq!(cache.get("k").await.unwrap(), None);
    });
}

#[test]
fn a_value_expires_on_time_even_on_the_replica_that_takes_over() {
    let (mut cluster, _) = cluster(2, 3);
    let leader = cluster.leader_of("k");
    let other = (leader + 1) % 3;
    cluster.on(other, async |node| node.cache().set("k", "v", Some(secs(5))).await.unwrap());
    cluster.run_for(millis(100));
    cluster.crash(leader);
    cluster.run_for(millis(4700));
    assert!(cluster.on(other, async |node| node.cache().get("k").await.unwrap()).is_some());
    cluster.run_for(millis(300));
    assert!(cluster.on(other, async |node| node.cache().get("k").await.unwrap()).is_none());
    cluster.wait("its memory is freed", |cluster| {
        cluster.status(other).nodes.iter().all(|it| it.cache.bytes == 0)
    });
}

#[test]
fn no_node_passes_its_memory_limit_and_what_is_read_stays() {
    let (mut cluster, _) = cluster_with(3, 3, |config| config.cache.memory_limit = 1 << 20);
    cluster.on(0, async |node| {
        let cache = node.cache();
        cache.set("favourite", "v", None).await.unwrap();
        for round in 0..40 {
            join_all((0..100).map(async |n| {
                cache.set(&format!("{round}-{n}"), vec![0; 1000], None).await.unwrap()
            }))
            .await;
            assert!(cache.get("favourite").await.unwrap().is_some());
        }
        assert_eq!(cache.get("0-0").await.unwrap(), None);
        assert!(matches!(
            cache.set("big", vec![0; 100_000], None).await,
            Err(Error::ValueTooLarge { .. })
        ));
        assert!(matches!(cache.get(&"k".repeat(1025)).await, Err(Error::KeyTooLong { .. })));
    });
    cluster.run_for(secs(1));
    for node in cluster.status(0).nodes {
        assert!(
            (900_000..=1 << 20).contains(&node.cache.bytes) && node.cache.evictions > 0,
            "{node:?}"
        );
    }
}

#[test]
fn a_returning_replica_is_refilled() {
    let (mut cluster, _) = cluster(4, 3);
    cluster.fill_cache(0, 200);
    for node in 0..3 {
        cluster.run_for(millis(100));
        cluster.crash(node);
        cluster.restart(node);
        cluster.wait("all run", |cluster| cluster.running().len() == 3);
        cluster.settle();
        cluster
            .wait("it is refilled", |cluster| cluster.status(0).nodes[node].cache.entries == 200);
    }
    assert_eq!(cluster.cached(0, 200), 200);
}

#[test]
fn a_leader_that_restarts_empty_adopts_a_replicas_copy() {
    let (mut cluster, _) = cluster(5, 3);
    cluster.fill_cache(0, 200);
    cluster.run_for(millis(100));
    // Only the third keeps its memory, and the others win most elections.
    [0, 1].into_iter().for_each(|node| cluster.crash(node));
    [0, 1].into_iter().for_each(|node| cluster.restart(node));
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
    assert_eq!(cluster.cached(0, 200), 200);
}

#[test]
fn a_rolling_restart_under_load_loses_no_write() {
    let (mut cluster, _) = cluster(6, 4);
    let stop = std::rc::Rc::new(std::cell::Cell::new(false));
    let stopped = stop.clone();
    let writer = cluster.spawn(3, async move |node| {
        let count_up = async |key: u32| {
            let mut version = None;
            while !stopped.get() {
                version = Some(
                    node.cache()
                        .compare_and_set(&key.to_string(), version, "v", None)
                        .await
                        .unwrap(),
                );
                tokio::time::sleep(millis(2)).await;
            }
        };
        join_all((0..24).map(count_up)).await.len()
    });
    for node in 0..3 {
        cluster.shutdown(node);
        cluster.restart(node);
        cluster.wait("all run", |cluster| cluster.running().len() == 4);
        cluster.settle();
    }
    stop.set(true);
    assert_eq!(cluster.join(writer), 24);
}

#[test]
fn a_version_is_not_repeated_after_a_crash_has_undone_its_write() {
    let (mut cluster, _) = cluster(7, 3);
    let leader = cluster.leader_of("k");
    cluster.isolate(leader);
    let undone =
        cluster.on(leader, async |node| node.cache().set("k", "undone", None).await.unwrap());
    cluster.run_for(secs(2));
    let later = cluster.on((leader + 1) % 3, async |node| {
        node.cache().compare_and_set("k", None, "v", None).await.unwrap()
    });
    assert!(later > undone);
    cluster.heal();
    cluster.settle();
    assert_eq!(
        cluster.on(leader, async |node| node.cache().get("k").await.unwrap().unwrap().version),
        later
    );
}
