//! What can be read of a damaged folder.

use std::{collections::BTreeMap, fs, path::Path};

use bytes::Bytes;
use tempfile::TempDir;

use super::{
    Harm, everything, put,
    running::{add_table, find_in_log, flip, open, tables, truncate},
};
use crate::{
    ids::ShardId,
    storage::{self, Batch, Damage, Space, Store, folder::MARK},
};

type Pairs = BTreeMap<Bytes, Bytes>;

pub(super) async fn salvage(folder: &Path) -> (Pairs, Damage) {
    let scratch = TempDir::new().unwrap();
    let store = open(scratch.path());
    let damage = storage::salvage(folder, &store).await.unwrap();
    let pairs = everything(&store).into_iter().collect();
    store.close().await;
    (pairs, damage)
}

fn flip_in_log(folder: &Path, text: &[u8]) {
    let (segment, at) = find_in_log(folder, text);
    flip(&segment, at);
}

/// Two tables, and ten later frames that only the log has.
async fn sample() -> (TempDir, Pairs) {
    let folder = TempDir::new().unwrap();
    let store = open(folder.path());
    add_table(&store, 1, 200, 300).await;
    let mut batch = put([1, 7], "overwritten");
    batch.delete(Space::State, [1, 8]);
    store.write(batch).await.unwrap();
    add_table(&store, 2, 200, 300).await;
    for n in 0..10 {
        let mut batch: Batch = put([3, n], [n; 100]);
        batch.delete(Space::State, [2, n]);
        store.write(batch).await.unwrap();
    }
    let pairs: Pairs = everything(&store).into_iter().collect();
    assert_eq!(pairs.len(), 399);
    store.close().await;
    (folder, pairs)
}

/// The keys that did not come back as they were. Each must be said to be in doubt.
fn wrong_keys(whole: &Pairs, found: &Pairs, damage: &Damage) -> usize {
    let keys = whole.keys().chain(found.keys().filter(|key| !whole.contains_key(*key)));
    let wrong: Vec<_> = keys.filter(|key| whole.get(*key) != found.get(*key)).collect();
    for key in &wrong {
        assert!(damage.touches(Space::State, key, key), "{key:?} is not in doubt: {damage:?}");
    }
    wrong.len()
}

#[tokio::test]
async fn a_sound_store_is_salvaged_whole_also_without_its_mark() {
    let (folder, whole) = sample().await;
    let (found, damage) = salvage(folder.path()).await;
    assert_eq!((&found, damage.findings.len()), (&whole, 0));

    flip(&folder.path().join(MARK), 20);
    let (found, damage) = salvage(folder.path()).await;
    assert_eq!((found, damage.findings.len()), (whole, 1));
    assert!(!damage.touches(Space::State, &[], &[0xff]));
}

#[tokio::test]
async fn a_flipped_bit_in_a_table_costs_one_block_and_is_reported() {
    let (folder, whole) = sample().await;
    let mut most_lost = 0;
    for table in tables(folder.path()) {
        for at in (0..table.metadata().unwrap().len()).step_by(4201) {
            flip(&table, at);
            let (found, damage) = salvage(folder.path()).await;
            assert_eq!(damage.findings.len(), 1, "{damage:?}");
            most_lost = most_lost.max(wrong_keys(&whole, &found, &damage));
            flip(&table, at);
        }
    }
    // A block has 4 KiB.
    assert!((10..20).contains(&most_lost), "{most_lost}");

    flip(&tables(folder.path())[0], 30_000);
    assert!(!salvage(folder.path()).await.1.touches(Space::State, &[1, 150], &[0xff]));
}

#[tokio::test]
async fn all_else_is_salvaged_around_a_lost_frame_manifest_or_table() {
    let harms: [(Harm, usize); 4] = [
        (|it| flip_in_log(it, &[4; 100]), 2),
        (|it| fs::remove_file(it.join("tree/current")).unwrap(), 0),
        (|it| fs::remove_file(&tables(it)[0]).unwrap(), 198),
        (|it| truncate(&tables(it)[0], 10), 198),
    ];
    for (harm, lost) in harms {
        let (folder, whole) = sample().await;
        harm(folder.path());
        let (found, damage) = salvage(folder.path()).await;
        assert_eq!((wrong_keys(&whole, &found, &damage), damage.findings.len()), (lost, 1));
    }
}

#[tokio::test]
async fn a_logged_record_that_the_tables_know_to_be_deleted_does_not_come_back() {
    let folder = TempDir::new().unwrap();
    let store = open(folder.path());
    store.write(put("deleted", "1")).await.unwrap();
    let mut batch = put("other", "1");
    batch.delete(Space::State, "deleted");
    store.write(batch.unlogged()).await.unwrap();
    store.checkpoint().await;
    store.write(put("last", "1")).await.unwrap();
    store.close().await;
    let (found, _) = salvage(folder.path()).await;
    assert_eq!(found.into_keys().collect::<Vec<_>>(), ["last", "other"]);
}

#[tokio::test]
async fn a_lost_frame_from_before_the_last_checkpoint_puts_only_entries_in_doubt() {
    let folder = TempDir::new().unwrap();
    let store = open(folder.path());
    for (index, entry) in [(1, "first"), (2, "lost"), (3, "replaced"), (4, "cut"), (3, "third")] {
        let mut batch = put("key", "1");
        batch.put_entry(ShardId(5), index, &[entry.as_bytes()]);
        store.write(batch).await.unwrap();
    }
    store.checkpoint().await;
    store.close().await;
    flip_in_log(folder.path(), b"lost");

    let scratch = TempDir::new().unwrap();
    let copy = open(scratch.path());
    let damage = storage::salvage(folder.path(), &copy).await.unwrap();
    assert_eq!(super::entries(&copy, ShardId(5)), [(1, "first".into()), (3, "third".into())]);
    assert!(damage.touches(Space::Log, &[0, 5], &[0, 6]));
    assert!(!damage.touches(Space::State, &[], &[0xff]));
    copy.close().await;
}

/// A link to itself fails to open for any user.
#[cfg(unix)]
#[tokio::test]
async fn a_table_that_cannot_be_opened_does_not_end_the_salvage() {
    let (folder, whole) = sample().await;
    let table = &tables(folder.path())[0];
    fs::remove_file(table).unwrap();
    std::os::unix::fs::symlink(table, table).unwrap();
    let (found, damage) = salvage(folder.path()).await;
    assert_eq!(wrong_keys(&whole, &found, &damage), 198);
    assert!(damage.findings[0].contains("tables"), "{damage:?}");
}

#[tokio::test]
async fn a_hole_in_what_was_never_synced_is_no_finding_even_at_the_start_of_a_segment() {
    let folder = TempDir::new().unwrap();
    let store = super::open(folder.path());
    let filler = vec![1; super::SEGMENT_BYTES - 100];
    store.write(super::synced(put("synced", &filler))).await.unwrap();
    store.write(put("torn", [2; 100])).await.unwrap();
    store.write(put("intact", "3")).await.unwrap();
    let copy = super::image::Image::read(folder.path(), store.id()).lay_out();
    assert_ne!(find_in_log(copy.path(), b"synced").0, find_in_log(copy.path(), b"torn").0);
    flip_in_log(copy.path(), b"torn");
    let (found, damage) = salvage(copy.path()).await;
    assert_eq!(
        (Vec::from_iter(found.into_keys()), damage.findings),
        (vec!["synced".into()], vec![])
    );
}
