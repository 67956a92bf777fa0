//! Compression, and giving memory back.

use serde_json::json;

use super::*;

/// An order with `lines` lines, whose ids, prices and times are random.
fn order(rng: &mut fastrand::Rng, lines: usize) -> Vec<u8> {
    const WORDS: [&str; 8] =
        ["lamp", "desk", "chair", "cable", "blue", "oak", "folding", "adjustable"];
    let mut line = || {
        json!({
            "id": format!("{:032x}", rng.u128(..)),
            "sku": format!("SKU-{:06}", rng.u32(..1_000_000)),
            "title": ([(); 3].map(|()| WORDS[rng.usize(..8)]).join(" ")),
            "quantity": rng.u8(1..10),
            "price": { "cents": rng.u32(100..100_000), "currency": "EUR" },
            "in_stock": rng.bool(),
            "updated_at": format!("2030-01-{:02}T{:02}:{:02}:00Z", rng.u8(1..29), rng.u8(..24), rng.u8(..60)),
        })
    };
    let lines: Vec<_> = (0..lines).map(|_| line()).collect();
    serde_json::to_vec(&json!({ "status": "paid", "lines": lines })).unwrap()
}

fn held(cluster: &mut Cluster) -> [usize; 3] {
    cluster.run_for(millis(100));
    [0, 1, 2].map(|node| cluster.on(node, async |node| node.cache().status().bytes))
}

fn set_compression(cluster: &mut Cluster, enabled: bool) {
    (0..3).for_each(|node| cluster.on(node, async move |it| it.cache().set_compression(enabled)));
}

fn store(cluster: &mut Cluster, values: &[Vec<u8>]) -> Vec<crate::cache::Version> {
    let values = values.to_vec();
    cluster.on(0, async move |node| {
        let set = async |(key, value): (usize, Vec<u8>)| {
            node.cache().set(&key.to_string(), value, None).await.unwrap()
        };
        join_all(values.into_iter().enumerate().map(set)).await
    })
}

#[test]
fn compression_saves_the_memory_on_json_that_its_sample_predicts() {
    for (lines, least_ratio) in [(6, 1.8), (20, 2.8), (320, 4.0)] {
        let mut cluster = small(1, |_| {});
        let values: Vec<_> = (0..60).map(|_| order(cluster.rng(), lines)).collect();
        let versions = store(&mut cluster, &values);
        let before = held(&mut cluster);
        let leader = cluster.leader_of("0");
        let sampled = cluster.on(leader, async |node| node.cache().compression_status());

        set_compression(&mut cluster, true);
        cluster.run_for(secs(2));
        let after = held(&mut cluster);
        let done = cluster.on(leader, async |node| node.cache().compression_status());
        let ratio = before[0] as f64 / after[0] as f64;
        let of_values = sampled.uncompressed_bytes as f64
            / (sampled.uncompressed_bytes - done.saved_bytes) as f64;
        println!(
            "{} bytes each: {before:?} to {after:?}, {ratio:.2}; values {of_values:.2}, sample {:?}",
            values.iter().map(Vec::len).sum::<usize>() / values.len(),
            sampled.sampled_ratio,
        );
        assert!(ratio > least_ratio && after == [after[0]; 3]);
        assert!((sampled.sampled_ratio.unwrap() / of_values - 1.0).abs() < 0.1);
        assert_eq!((done.uncompressed_bytes, done.sampled_ratio), (0, None));

        // Values and versions are the same, also on the replica that takes over.
        set_compression(&mut cluster, false);
        cluster.crash(leader);
        cluster.on((leader + 1) % 3, async move |node| {
            for (key, expected) in values.into_iter().zip(versions).enumerate() {
                let cache = node.cache();
                let key = key.to_string();
                let read = [cache.get(&key).await.unwrap(), cache.get_near(&key).await.unwrap()];
                let current = match cache.compare_and_set(&key, None, "", None).await {
                    Err(Error::Conflict { current }) => current,
                    other => panic!("{key}: {other:?}"),
                };
                for found in read.into_iter().chain([current]) {
                    assert!(
                        found.is_some_and(|it| it.value == expected.0 && it.version == expected.1)
                    );
                }
            }
        });
    }
}

#[test]
fn writes_are_compressed_while_it_is_on_and_noise_is_tried_once() {
    let mut cluster = small(2, |cache| cache.compression = true);
    let noise: Vec<_> = (0..10_000).map(|_| cluster.rng().u8(..)).collect();
    let values = [noise, vec![b' '; 1_000_000]];
    let untried = |cluster: &mut Cluster| {
        let of = |it| cluster.on(it, async |node| node.cache().compression_status());
        [0, 1, 2].map(of).iter().map(|it| it.uncompressed_bytes).sum::<usize>()
    };
    store(&mut cluster, &values);
    assert_eq!(untried(&mut cluster), 0);
    assert!(held(&mut cluster).iter().all(|bytes| (10_000..11_000).contains(bytes)));
    set_compression(&mut cluster, false);
    store(&mut cluster, &values);
    cluster.run_for(secs(2));
    assert_eq!(untried(&mut cluster), 1_010_000);
}

#[test]
fn memory_is_given_back_on_demand_least_recently_used_first() {
    let mut cluster = small(3, |_| {});
    store(&mut cluster, &vec![vec![0; 10_000]; 400]);
    let before = held(&mut cluster);
    let leader = cluster.leader_of("0");
    cluster.on(leader, async move |node| {
        let cache = node.cache();
        cache.get("0").await.unwrap().unwrap();
        let freed = cache.evict(1_000_000);
        assert!((1_000_000..1_040_000).contains(&freed), "{freed}");
        assert_eq!(cache.status().bytes, before[leader] - freed as usize);
        cache.set_memory_limit(1 << 20).unwrap();
        assert!((1_000_000..=1 << 20).contains(&cache.status().bytes));
        assert_eq!(cache.memory_limit(), 1 << 20);
        assert!(cache.get("0").await.unwrap().is_some());
        cache.set_memory_limit(1 << 30).unwrap();
    });
    store(&mut cluster, &vec![vec![0; 10_000]; 400]);
    assert_eq!(held(&mut cluster), before);
}
