//! The near cache.

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::*;
use crate::cache::{NearStatus, SettingError};

fn set(cluster: &mut Cluster, node: usize, value: &'static str) {
    cluster.on(node, async move |node| node.cache().set("k", value, None).await.unwrap());
}

fn near(cluster: &mut Cluster, node: usize) -> Option<Bytes> {
    cluster.on(node, async |node| node.cache().get_near("k").await.unwrap().map(|it| it.value))
}

fn figures(cluster: &mut Cluster, node: usize) -> NearStatus {
    cluster.on(node, async |node| node.cache().near_status())
}

/// Reads `key-0` to `key-4999` by Zipf's law with exponent 1. Gives the share of hits, and that of
/// misses of evicted values.
fn zipf_reads(cluster: &mut Cluster, reads: usize) -> (f64, f64) {
    let sums = (1..=5000).scan(0.0, |sum, rank| {
        *sum += 1.0 / f64::from(rank);
        Some(*sum)
    });
    let sums: Vec<f64> = sums.collect();
    let mut draw = || {
        let drawn = cluster.rng().f64() * sums[sums.len() - 1];
        format!("key-{}", sums.partition_point(|&sum| sum < drawn))
    };
    let keys: Vec<_> = (0..reads).map(|_| draw()).collect();
    cluster.on(0, async move |node| {
        let cache = node.cache();
        let before = node.cache().near_status();
        for keys in keys.chunks(20) {
            let read = async |key: &String| {
                assert_eq!(cache.get_near(key).await.unwrap().unwrap().value, *key);
            };
            join_all(keys.iter().map(read)).await;
        }
        let after = cache.near_status();
        assert!(after.bytes as u64 <= after.capacity);
        assert_eq!(after.hits + after.misses - before.hits - before.misses, reads as u64);
        let share = |count: u64| count as f64 / reads as f64;
        (share(after.hits - before.hits), share(after.misses_of_evicted - before.misses_of_evicted))
    })
}

#[test]
fn under_zipf_reads_the_near_cache_takes_most_and_predicts_the_gain_of_growth() {
    // A fifth of the 5,000 entries.
    let mut cluster = small(1, |cache| cache.near_capacity = 176_000);
    cluster.fill_cache(0, 5000);
    let operations = |cluster: &mut Cluster| {
        let loads = [0, 1, 2].map(|it| cluster.on(it, async |node| node.cache().shard_loads()));
        loads.concat().iter().map(|load| load.operations).sum::<u64>()
    };
    zipf_reads(&mut cluster, 10_000);
    let before = operations(&mut cluster);
    let (hits, predicted_gain) = zipf_reads(&mut cluster, 10_000);
    let at_shards = operations(&mut cluster) - before;
    assert!(hits > 0.7 && at_shards < 3000, "{hits} {at_shards}");

    cluster.on(0, async |node| node.cache().set_near_capacity(352_000).unwrap());
    zipf_reads(&mut cluster, 10_000);
    let (more_hits, _) = zipf_reads(&mut cluster, 10_000);
    println!("hits {hits}, at shards {at_shards}, predicted +{predicted_gain}, then {more_hits}");
    assert!((more_hits - hits - predicted_gain).abs() < 0.03 && predicted_gain > 0.05);

    cluster.on(0, async |node| node.cache().set_near_capacity(65_536).unwrap());
    assert!((60_000..=65_536).contains(&figures(&mut cluster, 0).bytes));
}

#[test]
fn a_write_shows_at_once_on_its_node_and_after_one_hop_on_the_others() {
    let mut cluster = small(2, |cache| cache.near_staleness = secs(3600));
    set(&mut cluster, 0, "first");
    for (writer, value) in [(0, "a"), (1, "b"), (2, "c")] {
        (0..6).for_each(|node| drop(near(&mut cluster, node % 3)));
        cluster.on(writer, async move |node| {
            node.cache().set("k", value, None).await.unwrap();
            assert_eq!(node.cache().get_near("k").await.unwrap().unwrap().value, value);
        });
        cluster.run_for(millis(10));
        assert!((0..3).all(|node| near(&mut cluster, node).unwrap() == value));
    }
    cluster.on(0, async |node| node.cache().delete("k").await.unwrap());
    cluster.run_for(millis(10));
    for node in 0..3 {
        assert_eq!(near(&mut cluster, node), None);
        let figures = figures(&mut cluster, node);
        assert!(figures.hits >= 3 && figures.invalidations >= 4, "{figures:?}");
    }
}

#[test]
fn a_lost_invalidation_is_stale_no_longer_than_the_bound() {
    let mut cluster = small(3, |cache| cache.near_staleness = secs(3));
    let leader = cluster.leader_of("k");
    let reader = (leader + 1) % 3;
    set(&mut cluster, leader, "old");
    let watching = cluster.spawn(reader, async |node| {
        let began = Instant::now();
        let mut last_stale = Duration::ZERO;
        loop {
            let asked = began.elapsed();
            match node.cache().get_near("k").await.unwrap().unwrap().value == "old" {
                true => last_stale = asked,
                false => return last_stale,
            }
            sleep(millis(1)).await;
        }
    });
    cluster.run_for(millis(20));
    cluster.cut(leader, reader);
    set(&mut cluster, leader, "new");
    let last_stale = cluster.join(watching);
    assert!((millis(2990)..secs(3)).contains(&last_stale), "{last_stale:?}");
}

#[test]
fn an_invalidation_that_was_lost_is_sent_again() {
    let mut cluster = small(4, |cache| cache.near_staleness = secs(3600));
    let leader = cluster.leader_of("k");
    let reader = (leader + 1) % 3;
    set(&mut cluster, leader, "old");
    near(&mut cluster, reader);
    cluster.cut(leader, reader);
    set(&mut cluster, leader, "new");
    cluster.run_for(secs(5));
    assert_eq!(near(&mut cluster, reader).unwrap(), "old");
    cluster.heal();
    cluster.wait("it arrives", |cluster| figures(cluster, reader).invalidations == 1);
    assert_eq!(near(&mut cluster, reader).unwrap(), "new");
}

#[test]
fn a_reply_that_its_invalidation_has_overtaken_is_not_kept() {
    let mut cluster = small(5, |cache| cache.near_staleness = secs(3600));
    let leader = cluster.leader_of("k");
    let reader = (leader + 1) % 3;
    for has_company in [false, true] {
        set(&mut cluster, reader, "old");
        cluster.run_for(millis(10));
        cluster.on(reader, async move |node| {
            let read = async || node.cache().get_near("k").await.unwrap().unwrap().value;
            let mut slow = Box::pin(read());
            assert!(futures_util::FutureExt::now_or_never(&mut slow).is_none());
            node.cache().set("k", "new", None).await.unwrap();
            sleep(millis(10)).await;
            // A second caller finds the first one's read under way, and must not share its answer.
            let answers = match has_company {
                true => tokio::join!(biased; read(), slow),
                false => (slow.await, read().await),
            };
            let expected = if has_company { ("new", "old") } else { ("old", "new") };
            assert_eq!(answers, (expected.0.into(), expected.1.into()));
        });
    }
}

#[test]
fn a_caller_who_stops_polling_holds_up_others_only_for_a_while() {
    let mut cluster = small(8, |_| {});
    set(&mut cluster, 0, "v");
    cluster.on(0, async |node| {
        let cache = node.cache();
        let load = || cache.get_or_load("other", None, async || Ok::<_, String>(Some("v")));
        let mut stuck = Box::pin(async { tokio::join!(cache.get_near("k"), load()) });
        assert!(futures_util::FutureExt::now_or_never(&mut stuck).is_none());
        assert_eq!(cache.get_near("k").await.unwrap().unwrap().value, "v");
        assert!(matches!(load().await, Err(crate::cache::LoadError::Timeout)));
    });
}

#[test]
fn a_copy_goes_with_its_expiry_its_eviction_and_its_shards_leader() {
    let mut cluster = small(6, |cache| cache.near_staleness = secs(3600));
    let leader = cluster.leader_of("k");
    let reader = (leader + 1) % 3;
    let successor = (leader + 2) % 3;
    cluster.on(leader, async |node| node.cache().set("k", "brief", Some(secs(1))).await.unwrap());
    assert!(near(&mut cluster, reader).is_some());
    cluster.run_for(secs(1));
    assert_eq!(near(&mut cluster, reader), None);

    set(&mut cluster, leader, "evicted");
    near(&mut cluster, reader);
    cluster.on(leader, async |node| node.cache().evict(u64::MAX));
    set(&mut cluster, leader, "before the move");
    cluster.run_for(millis(10));
    assert_eq!(near(&mut cluster, reader).unwrap(), "before the move");

    cluster.pin("k", successor);
    cluster.settle();
    set(&mut cluster, leader, "after");
    assert_eq!(near(&mut cluster, reader).unwrap(), "after");

    cluster.on(reader, async |node| node.cache().set_near_staleness(secs(0)).unwrap());
    cluster.run_for(millis(1100));
    near(&mut cluster, reader);
    assert_eq!(figures(&mut cluster, reader).bytes, 0);
}

#[test]
fn a_setting_that_cannot_work_is_refused_by_name() {
    let mut cluster = small(7, |_| {});
    let leader = cluster.leader_of("k");
    cluster.on(leader, async |node| {
        let cache = node.cache();
        let before = node.cache().near_status();
        let led = cache.shard_loads()[0].shard;
        for (refusal, text) in [
            (cache.set_near_capacity(0), "cache.near_capacity must be from 64KiB"),
            (cache.set_near_staleness(Duration::MAX), "cache.near_staleness must be at most 1h"),
            (cache.set_memory_limit(0), "cache.memory_limit must be from 1MiB"),
            (cache.set_parts(led, 0), "the number of parts must be from 1 to 16"),
            (cache.set_parts(led, 17), "the number of parts must be from 1 to 16"),
        ] {
            assert!(refusal.unwrap_err().to_string().starts_with(text), "{text}");
        }
        let elsewhere = ShardId(3);
        assert_eq!(cache.set_parts(elsewhere, 2), Err(SettingError::NotLed(elsewhere)));
        assert!(matches!(cache.get_near(&"k".repeat(1025)).await, Err(Error::KeyTooLong { .. })));
        assert_eq!(cache.near_status(), before);
    });
    let config = crate::cache::Config { load_timeout: secs(0), ..Default::default() };
    assert_eq!(config.check().unwrap_err().0, "cache.load_timeout");
}

#[test]
fn the_scenario_of_tiers_passes() {
    passes("cache-tiers");
}
