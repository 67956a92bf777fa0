//! Splitting a shard over several actors, and merging it again.

use std::{cell::Cell, rc::Rc};

use tokio::time::{Instant, sleep};

use super::*;
use crate::cache::{SettingError, Version};

const SHARD: ShardId = ShardId(0);

/// One shard, whose operations take half a millisecond each.
fn hot(seed: u64) -> (Cluster, usize) {
    let mut cluster = Cluster::new(seed, 3, |mut config| {
        config.cluster.shards = 1;
        config.actors.schedulers = 4;
        Node::builder(config)
    });
    for node in 0..3 {
        cluster.on(node, async |node| node.cache().simulate_cost(Duration::from_micros(500)));
    }
    let leader = cluster.leader_of("k");
    (cluster, leader)
}

#[test]
fn the_parts_of_a_split_shard_work_side_by_side() {
    let (mut cluster, leader) = hot(1);
    cluster.on(leader, async |node| {
        let cache = node.cache();
        let actors = node.actors().status().actors;
        let keys: Vec<_> = (0..800).map(|key| key.to_string()).collect();
        for (parts, least, most) in [(1, 395, 410), (2, 195, 230), (4, 95, 125), (1, 395, 410)] {
            cache.set_parts(SHARD, parts).unwrap();
            let before = cache.shard_loads().remove(0);
            let began = Instant::now();
            let writes = join_all(keys.iter().map(|key| cache.set(key, "v", None)));
            let (written, during) = tokio::join!(writes, async {
                sleep(millis(20)).await;
                cache.shard_loads().remove(0)
            });
            let took = began.elapsed();
            let after = cache.shard_loads().remove(0);
            println!("{parts} parts: {took:?}");
            assert!(written.iter().all(Result::is_ok));
            assert!((millis(least)..millis(most)).contains(&took), "{parts} parts: {took:?}");
            assert!((600..800).contains(&during.mailbox_depth), "{during:?}");
            assert_eq!((after.parts, after.mailbox_depth), (parts, 0));
            assert_eq!(after.operations - before.operations, 800);
            assert_eq!(after.busy - before.busy, millis(400));
            assert_eq!(node.actors().status().actors, actors + parts);
        }
    });
}

#[test]
fn a_change_waits_for_the_one_before_it() {
    let (mut cluster, leader) = hot(2);
    cluster.on(leader, async |node| {
        let cache = node.cache();
        let writes = join_all((0..20).map(|_| cache.set("k", "v", None)));
        let changes = async { [4, 4, 2].map(|parts| cache.set_parts(SHARD, parts)) };
        let (_, changes) = tokio::join!(biased; writes, changes);
        assert_eq!(changes, [Ok(()), Ok(()), Err(SettingError::Changing(SHARD))]);
        assert_eq!(cache.set_parts(SHARD, 2), Ok(()));
    });
}

/// What became of one key's writes, in the order in which they were sent.
type Writes = Vec<(u32, Result<Version, Error>)>;

/// Writes 16 keys through `writer` without waiting for answers, while whichever node leads splits
/// and merges the shard every few milliseconds, and `fault` strikes. Checks the order, and that each
/// key ends with its last write.
fn under_load(
    cluster: &mut Cluster,
    writer: usize,
    fault: impl FnOnce(&mut Cluster),
) -> Vec<Writes> {
    let stop = Rc::new(Cell::new(false));
    let busy_changes = Rc::new(Cell::new(0));
    for node in 0..3 {
        let stop = stop.clone();
        let busy_changes = busy_changes.clone();
        cluster.spawn(node, async move |node| {
            for parts in [4, 1, 16, 3, 2, 1].into_iter().cycle().take_while(|_| !stop.get()) {
                if let Some(load) = node.cache().shard_loads().pop()
                    && node.cache().set_parts(SHARD, parts).is_ok()
                    && load.parts != parts
                    && load.mailbox_depth > 0
                {
                    busy_changes.set(busy_changes.get() + 1);
                }
                sleep(millis(7)).await;
            }
        });
    }
    let stopped = stop.clone();
    let writing = cluster.spawn(writer, async move |node| {
        let write = async |key: u64| {
            let pause = millis(5 + key % 5);
            let key = key.to_string();
            let mut sent = Vec::new();
            // A key has up to 8 writes under way, and begins the next when the oldest has ended.
            while !stopped.get() {
                let cache = node.cache().clone();
                let key = key.clone();
                let number = sent.len() as u32;
                let mut write =
                    Box::pin(
                        async move { (number, cache.set(&key, number.to_string(), None).await) },
                    );
                let early = futures_util::FutureExt::now_or_never(&mut write);
                assert!(early.is_none(), "no write ends as it is sent");
                sent.push(tokio::task::spawn_local(write));
                sleep(pause).await;
                while sent.iter().rev().nth(7).is_some_and(|it| !it.is_finished()) {
                    sleep(millis(1)).await;
                }
            }
            let writes: Writes = join_all(sent).await.into_iter().map(Result::unwrap).collect();
            let acknowledged = writes.iter().filter_map(|(_, it)| it.as_ref().ok());
            assert!(acknowledged.is_sorted_by(|a, b| a < b), "key {key} was reordered");
            let found = node.cache().get(&key).await;
            let (number, last) = writes.last().unwrap();
            let found = found.unwrap().unwrap();
            assert_eq!(
                (found.value, found.version),
                (number.to_string().into(), *last.as_ref().unwrap())
            );
            writes
        };
        join_all((0..16).map(write)).await
    });
    cluster.run_for(millis(500));
    fault(cluster);
    cluster.run_for(millis(500));
    stop.set(true);
    let writes = cluster.join(writing);
    assert!(busy_changes.get() >= 20, "only {} changes met a backlog", busy_changes.get());
    writes
}

#[test]
fn no_write_is_lost_or_reordered_across_splits_and_merges() {
    for distance in [0, 1] {
        let (mut cluster, leader) = hot(3);
        let writes = under_load(&mut cluster, (leader + distance) % 3, |_| {});
        // Each write took one number of the shard's sequence, so none was applied twice either.
        let versions: Vec<_> = writes.into_iter().flatten().map(|it| it.1.unwrap()).collect();
        let last = versions.iter().max().unwrap().to_string();
        assert!(versions.len() > 1500 && last.ends_with(&format!(".{}", versions.len())), "{last}");
    }
}

#[test]
fn no_write_is_lost_or_reordered_when_a_shard_moves_between_splits() {
    let (mut cluster, leader) = hot(4);
    let stop = Rc::new(Cell::new(false));
    let stopped = stop.clone();
    // Each write rests on the one before, so the loss of any would show as a conflict.
    let chains = cluster.spawn(leader, async move |node| {
        let chain = async |key: u32| {
            let key = format!("chain-{key}");
            let mut version = None;
            while !stopped.get() {
                version =
                    Some(node.cache().compare_and_set(&key, version, "v", None).await.unwrap());
            }
        };
        join_all((0..16).map(chain)).await
    });
    let writes = under_load(&mut cluster, (leader + 1) % 3, |cluster| {
        for to in [1, 2, 0].map(|distance| (leader + distance) % 3) {
            cluster.pin("k", to);
            cluster.wait("it has moved", |cluster| {
                !cluster.on(to, async |node| node.cache().shard_loads()).is_empty()
            });
        }
    });
    stop.set(true);
    cluster.join(chains);
    assert!(writes.iter().flatten().all(|(_, written)| written.is_ok()));
}

#[test]
fn a_failover_between_splits_reorders_nothing_and_undoes_only_the_newest_writes() {
    let (mut cluster, leader) = hot(5);
    let survivor = (leader + 1) % 3;
    let writes = under_load(&mut cluster, survivor, |cluster| {
        cluster.fill_cache(survivor, 100);
        cluster.run_for(millis(20));
        cluster.crash(leader);
        cluster.run_for(secs(2));
    });
    // Only those that were under way.
    assert!(writes.iter().all(|key| key.iter().filter(|(_, it)| it.is_err()).count() <= 8));
    assert_eq!(cluster.cached(survivor, 100), 100);
}

#[test]
fn a_split_shard_keeps_to_its_memory_and_evicts_across_its_parts() {
    let (mut cluster, leader) = hot(6);
    cluster.on(leader, async |node| {
        let cache = node.cache();
        cache.set_memory_limit(1 << 20).unwrap();
        cache.set_parts(SHARD, 4).unwrap();
        for key in 0..200 {
            cache.set(&key.to_string(), vec![0; 10_000], None).await.unwrap();
            assert!(cache.status().bytes <= 1 << 20);
        }
        let oldest = 200 - cache.status().entries;
        assert_eq!(oldest, 97);
        for key in 0..200 {
            assert_eq!(cache.get(&key.to_string()).await.unwrap().is_some(), key >= oldest);
        }
        // The largest value is that of the whole shard, and not of a part.
        cache.set("big", vec![0; 1_000_000], None).await.unwrap();
    });
}

#[test]
fn the_scenario_of_splits_passes() {
    passes("cache-split");
}
