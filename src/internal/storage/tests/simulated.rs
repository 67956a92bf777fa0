//! The faults of a simulated disk.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{everything, get, put, synced};
use crate::sim::{SimDisk, SimEnv};

#[tokio::test(start_paused = true)]
async fn a_crash_loses_a_seeded_suffix_of_what_is_unsynced() {
    async fn kept(seed: u64) -> usize {
        let disk = SimDisk::default();
        let env = SimEnv::new(seed);
        let store = disk.open(&env);
        for n in 0..6 {
            let batch = put([n], [1; 600]);
            store.write(if n == 2 { synced(batch) } else { batch }).await.unwrap();
        }
        let in_flight = store.write(synced(put([6], [1; 600])));
        tokio::task::yield_now().await;
        disk.crash();
        assert!(in_flight.await.is_err());
        assert!(store.write(put("late", "")).await.is_err());

        let keys: Vec<_> = everything(&*disk.open(&env)).iter().map(|(key, _)| key[0]).collect();
        assert!(keys.iter().copied().eq(0..keys.len() as u8), "{keys:?}");
        keys.len()
    }
    let mut seen = BTreeSet::new();
    for seed in 0..200 {
        assert_eq!(kept(seed).await, kept(seed).await);
        seen.insert(kept(seed).await);
    }
    assert_eq!(seen, (3..=7).collect());
}

#[tokio::test(start_paused = true)]
async fn waiting_batches_share_one_sync() {
    let disk = SimDisk::default();
    disk.set_sync_latency(Duration::from_millis(30));
    let store = disk.open(&SimEnv::new(1));
    let start = Instant::now();
    store.write(put("a", "")).await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
    drop(store.write(synced(put("b", ""))));
    store.write(synced(put("c", ""))).await.unwrap();
    assert_eq!(start.elapsed(), Duration::from_millis(30));
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_fails_the_sync_in_flight_and_keeps_what_was_synced() {
    let disk = SimDisk::default();
    let env = SimEnv::new(1);
    let store = disk.open(&env);
    store.write(synced(put("a", "1"))).await.unwrap();
    let in_flight = store.write(synced(put("b", "2")));
    tokio::task::yield_now().await;
    disk.fail_writes();
    assert!(in_flight.await.unwrap_err().to_string().contains("full disk"));
    assert!(store.write(put("c", "3")).await.is_err());
    store.close().await;
    assert_eq!(get(&*disk.open(&env), "a").unwrap(), "1");
}

#[tokio::test(start_paused = true)]
async fn only_a_corrupted_disk_knows_that_it_lost_data() {
    for (fault, knows) in [(SimDisk::wipe as fn(&SimDisk), false), (SimDisk::corrupt, true)] {
        let disk = SimDisk::default();
        let env = SimEnv::new(1);
        let old = disk.open(&env);
        old.write(synced(put("a", "1"))).await.unwrap();
        fault(&disk);
        let new = disk.open(&env);
        assert_ne!(new.id(), old.id());
        assert_eq!(everything(&*new), []);
        assert_eq!(disk.open(&env).replaces_lost_data(), knows);
    }
}
