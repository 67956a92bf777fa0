//! The promises of [`Store`] and [`View`](crate::storage::View), on a real disk and in simulation alike.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;

use super::{everything, get, put, synced};
use crate::{
    ids::ShardId,
    sim::{SimDisk, SimEnv},
    storage::{Batch, KEY_BYTES_MAX, Space, Store},
};

/// Opens the same store each time.
type Open<'a> = &'a dyn Fn() -> Arc<dyn Store>;

macro_rules! on_both {
    ($($story:ident),* $(,)?) => {$(
        mod $story {
            use super::*;

            #[tokio::test]
            async fn real() {
                let folder = tempfile::tempdir().unwrap();
                $story(&|| Arc::new(super::super::open(folder.path()))).await;
            }

            #[tokio::test(start_paused = true)]
            async fn simulated() {
                let disk = SimDisk::default();
                let env = SimEnv::new(1);
                $story(&|| disk.open(&env)).await;
            }
        }
    )*};
}

on_both! {
    the_last_operation_on_a_key_wins,
    unpolled_writes_happen_in_order,
    a_view_is_a_point_in_time,
    a_scan_ends_with_the_pair_that_passes_its_limit,
    a_reopened_store_has_its_data_its_id_and_a_higher_generation,
    a_closed_store_refuses_everything,
    after_one_failure_every_write_fails,
    keys_may_be_empty_or_as_long_as_the_limit,
    random_batches_read_back_as_from_a_map,
    entries_that_are_needed_outlast_their_segments_until_they_are_replaced_or_released,
}

async fn the_last_operation_on_a_key_wins(open: Open<'_>) {
    let store = open();
    let mut batch = put("replaced", "old");
    batch.put(Space::State, "deleted", "old".into());
    batch.delete(Space::State, "revived");
    batch.put(Space::State, "replaced", "new".into());
    batch.delete(Space::State, "deleted");
    batch.put(Space::State, "revived", "new".into());
    batch.put(Space::Meta, "replaced", "elsewhere".into());
    store.write(batch).await.unwrap();

    let expected = [("replaced".into(), "new".into()), ("revived".into(), "new".into())];
    assert_eq!(everything(&*store), expected);
    store.close().await;
    assert_eq!(everything(&*open()), expected);
}

async fn unpolled_writes_happen_in_order(open: Open<'_>) {
    let store = open();
    for n in 0..500 {
        let batch = put("n", n.to_string());
        drop(store.write(if n % 7 == 0 { synced(batch) } else { batch }));
    }
    store.write(Batch::default()).await.unwrap();
    assert_eq!(get(&*store, "n").unwrap(), "499");
}

async fn a_view_is_a_point_in_time(open: Open<'_>) {
    let store = open();
    store.write(put("a", "1")).await.unwrap();
    let view = store.view();
    let mut batch = put("b", "2");
    batch.delete(Space::State, "a");
    store.write(batch).await.unwrap();

    assert_eq!(view.scan(Space::State, b"", b"z", 99).unwrap(), [("a".into(), "1".into())]);
    assert_eq!(view.get(Space::State, b"b").unwrap(), None);
    assert_eq!(everything(&*store), [("b".into(), "2".into())]);
}

async fn a_scan_ends_with_the_pair_that_passes_its_limit(open: Open<'_>) {
    let store = open();
    for key in ["a", "b", "c", "d"] {
        store.write(put(key, "123456789")).await.unwrap();
    }
    let keys = |from: &str, to: &str, bytes_max| {
        let pairs = store.view().scan(Space::State, from.as_bytes(), to.as_bytes(), bytes_max);
        pairs.unwrap().iter().map(|(key, _)| char::from(key[0])).collect::<String>()
    };
    assert_eq!([0, 9, 10, 25].map(|max| keys("a", "z", max)), ["a", "a", "ab", "abc"]);
    assert_eq!([keys("b", "d", 99), keys("b", "b", 99), keys("d", "a", 99)], ["bc", "", ""]);
}

async fn a_reopened_store_has_its_data_its_id_and_a_higher_generation(open: Open<'_>) {
    let first = open();
    let unsynced = first.write(put("a", "1"));
    first.close().await;
    unsynced.await.unwrap();

    let second = open();
    assert_eq!(get(&*second, "a").unwrap(), "1");
    assert_eq!(second.id(), first.id());
    assert!(second.generation() > first.generation());
    assert!(!second.replaces_lost_data());
}

async fn a_closed_store_refuses_everything(open: Open<'_>) {
    let store = open();
    let view = store.view();
    store.close().await;
    store.close().await;
    assert!(view.get(Space::Meta, b"a").is_err());

    let successor = open();
    assert!(store.write(put("a", "1")).await.unwrap_err().to_string().ends_with("is closed"));
    assert!(view.scan(Space::Meta, b"a", b"b", 1).is_err());
    assert!(store.view().get(Space::Meta, b"a").is_err());
    assert_eq!(get(&*successor, "a"), None);
}

async fn after_one_failure_every_write_fails(open: Open<'_>) {
    let store = open();
    let before = store.write(put("before", ""));
    let failure = store.write(put(vec![0; KEY_BYTES_MAX + 1], "")).await.unwrap_err();
    assert!(failure.to_string().contains("no key of 32769 bytes"), "{failure}");
    assert_eq!(store.write(put("after", "")).await, Err(failure));
    before.await.unwrap();
    store.close().await;
    assert_eq!(everything(&*open()), [("before".into(), "".into())]);
}

async fn keys_may_be_empty_or_as_long_as_the_limit(open: Open<'_>) {
    let store = open();
    let longest = vec![7; KEY_BYTES_MAX];
    let beyond = vec![7; 100_000];
    store.write(put("", "empty")).await.unwrap();
    store.write(put(&longest, "longest")).await.unwrap();

    assert_eq!(get(&*store, "").unwrap(), "empty");
    assert_eq!(get(&*store, &longest).unwrap(), "longest");
    assert_eq!(get(&*store, &beyond), None);
    assert_eq!(store.view().scan(Space::State, b"", &beyond, usize::MAX).unwrap().len(), 2);
    assert_eq!(store.view().scan(Space::State, &beyond, &[8], usize::MAX).unwrap(), []);
}

async fn random_batches_read_back_as_from_a_map(open: Open<'_>) {
    const SPACES: [Space; 2] = [Space::Meta, Space::State];
    let mut random = fastrand::Rng::with_seed(5);
    let mut model = BTreeMap::new();
    let mut store = open();
    for round in 0..300 {
        let mut batch = Batch::default();
        for _ in 0..random.u8(..12) {
            let space = SPACES[random.usize(..2)];
            let key = Bytes::from(vec![random.u8(..16); random.usize(..3)]);
            if random.u8(..3) == 0 {
                model.remove(&(space, key.clone()));
                batch.delete(space, key);
            } else {
                let value = Bytes::from(vec![random.u8(..); random.usize(..4000)]);
                model.insert((space, key.clone()), value.clone());
                batch.put(space, key, value);
            }
        }
        store.write(batch).await.unwrap();
        if round % 100 == 50 {
            store.close().await;
            store = open();
        }
        for space in SPACES {
            let expected = model.iter().filter(|((found, _), _)| *found == space);
            let expected = expected.map(|((_, key), value)| (key.clone(), value.clone()));
            let found = store.view().scan(space, b"", &[16], usize::MAX).unwrap();
            assert!(found == expected.collect::<Vec<_>>(), "round {round}");
            let key = Bytes::from(vec![random.u8(..16); random.usize(..3)]);
            assert_eq!(store.view().get(space, &key).unwrap().as_ref(), model.get(&(space, key)));
        }
    }
}

async fn entries_that_are_needed_outlast_their_segments_until_they_are_replaced_or_released(
    open: Open<'_>,
) {
    const KEPT: ShardId = ShardId(1);
    const BUSY: ShardId = ShardId(2);
    let mut store = open();
    let mut busy = 0;
    let mut recycle_all = async |store: &dyn Store| {
        let first = busy + 1;
        while busy < first || indexes(store, BUSY)[0] <= first {
            busy += 1;
            let mut batch = Batch::default();
            batch.put_entry(BUSY, busy, &[&[7; 9000]]);
            batch.release_entries(BUSY, busy);
            store.write(synced(batch)).await.unwrap();
        }
    };
    let in_tables = |store: &dyn Store| store.view().scan(Space::Log, &[0, 1], &[0, 2], usize::MAX);
    let change = async |store: &dyn Store, edit: &dyn Fn(&mut Batch)| {
        let mut batch = Batch::default();
        edit(&mut batch);
        store.write(batch).await.unwrap();
    };
    change(&*store, &|it| (1..=9).for_each(|index| it.put_entry(KEPT, index, &[b"old"]))).await;
    recycle_all(&*store).await;
    assert_eq!(in_tables(&*store).unwrap().len(), 9);

    change(&*store, &|it| it.put_entry(KEPT, 6, &[b"n", b"ew"])).await;
    for _ in 0..2 {
        assert_eq!(indexes(&*store, KEPT), [1, 2, 3, 4, 5, 6]);
        assert_eq!(store.entries(KEPT, 6..7, 0).unwrap(), [(6, "new".into())]);
        assert_eq!(store.entries(KEPT, 2..9, 0).unwrap(), [(2, "old".into())]);
        store.close().await;
        store = open();
    }
    change(&*store, &|it| it.release_entries(KEPT, 3)).await;
    assert_eq!(indexes(&*store, KEPT), [4, 5, 6]);

    change(&*store, &|it| it.clear_entries(KEPT)).await;
    change(&*store, &|it| it.put_entry(KEPT, 2, &[b"anew"])).await;
    recycle_all(&*store).await;
    store.close().await;
    let store = open();
    assert_eq!((indexes(&*store, KEPT), in_tables(&*store).unwrap().len()), (vec![2], 1));
}

fn indexes(store: &dyn Store, shard: ShardId) -> Vec<u64> {
    super::entries(store, shard).into_iter().map(|(index, _)| index).collect()
}
