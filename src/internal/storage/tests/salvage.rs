//! What can be read of a damaged folder.

use std::{collections::BTreeMap, fs, path::Path};

use bytes::Bytes;
use tempfile::TempDir;

use super::{
    Harm, everything, put,
    running::{JOURNAL, add_table, flip, open, tables, truncate},
};
use crate::storage::{self, Batch, Damage, Space, folder::MARK};

type Pairs = BTreeMap<Bytes, Bytes>;

async fn salvage(folder: &Path) -> (Pairs, Damage) {
    let scratch = TempDir::new().unwrap();
    let store = open(scratch.path());
    let damage = storage::salvage(folder, &*store).await.unwrap();
    let pairs = everything(&*store).into_iter().collect();
    store.close().await;
    (pairs, damage)
}

/// Two tables, and ten later commits that only the journal has. The journal has no others.
async fn sample() -> (TempDir, Pairs) {
    let folder = TempDir::new().unwrap();
    add_table(folder.path(), 1, 200, 300).await;
    let store = open(folder.path());
    let mut batch = put([1, 7], "overwritten");
    batch.delete(Space::State, [1, 8]);
    store.write(batch).await.unwrap();
    store.close().await;
    add_table(folder.path(), 2, 200, 300).await;
    truncate(&folder.path().join(JOURNAL), 0);

    let store = open(folder.path());
    for n in 0..10 {
        let mut batch: Batch = put([3, n], [n; 100]);
        batch.delete(Space::State, [2, n]);
        store.write(batch).await.unwrap();
    }
    let pairs: Pairs = everything(&*store).into_iter().collect();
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
async fn all_else_is_salvaged_around_a_lost_commit_manifest_or_table() {
    let harms: [(Harm, usize); 4] = [
        (|it| flip(&it.join(JOURNAL), 600), 2),
        (|it| fs::remove_file(it.join("store/keyspaces/1/current")).unwrap(), 0),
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
async fn what_a_table_has_lost_is_taken_from_the_journal() {
    let folder = TempDir::new().unwrap();
    add_table(folder.path(), 1, 200, 300).await;
    flip(&tables(folder.path())[0], 30_000);
    let (found, damage) = salvage(folder.path()).await;
    assert_eq!(found.len(), 200);
    assert!(!damage.findings.is_empty() && !damage.touches(Space::State, &[], &[0xff]));
}

#[tokio::test]
async fn a_lost_commit_that_the_tables_hold_brings_no_deleted_record_back() {
    let folder = TempDir::new().unwrap();
    let store = open(folder.path());
    store.write(put("deleted", "1")).await.unwrap();
    let mut batch = put("other", "the deleting commit");
    batch.delete(Space::State, "deleted");
    store.write(batch).await.unwrap();
    store.write(put("last", "1")).await.unwrap();
    store.close().await;
    {
        let database = fjall::Database::builder(folder.path().join("store")).open().unwrap();
        let keyspace = database.keyspace("greenroom", Default::default).unwrap();
        keyspace.rotate_memtable_and_wait().unwrap();
        fjall::AbstractTree::major_compact(&keyspace.tree, u64::MAX, u64::MAX).unwrap();
    }
    let journal = fs::read(folder.path().join(JOURNAL)).unwrap();
    let at = journal.windows(8).position(|bytes| bytes == b"deleting").unwrap();
    flip(&folder.path().join(JOURNAL), at as u64);
    let (found, _) = salvage(folder.path()).await;
    assert_eq!(found.into_keys().collect::<Vec<_>>(), ["last", "other"]);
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
