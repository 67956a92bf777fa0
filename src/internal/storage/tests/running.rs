//! The real store, when its folder is harmed while it is open.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use tempfile::TempDir;

use super::{Harm, image::files, put, synced};
use crate::{
    env::Real,
    storage::{
        DurableStore, Space, Store,
        folder::{DAMAGE_REPORT, MARK, MARKER},
        folder_disk::{SEGMENT_BYTES, list_segments},
        inspect::HASHED_BYTES,
        open::open_with_segments_of,
    },
};

const TABLES: &str = "tree/tables";

/// Enough for a debug build on a busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn open(folder: &Path) -> DurableStore {
    open_with_segments_of(SEGMENT_BYTES, &Real::new(), folder).unwrap()
}

/// Writes `records` values of `bytes` each under the prefix `table`, as one table.
pub(super) async fn add_table(store: &DurableStore, table: u8, records: u8, bytes: usize) {
    for n in 0..records {
        store.write(put([table, n], vec![n; bytes]).unlogged()).await.unwrap();
    }
    store.checkpoint().await;
}

/// Oldest first, and without the one that has only the first stamp.
pub(super) fn tables(folder: &Path) -> Vec<PathBuf> {
    let mut numbers: Vec<u64> = files(&folder.join(TABLES))
        .iter()
        .map(|it| it.to_str().unwrap().parse().unwrap())
        .filter(|number| *number > 0)
        .collect();
    numbers.sort();
    numbers.iter().map(|number| folder.join(TABLES).join(number.to_string())).collect()
}

/// The segment that holds `text`, and where.
pub(super) fn find_in_log(folder: &Path, text: &[u8]) -> (PathBuf, u64) {
    let mut found = list_segments(folder).unwrap().into_iter().filter_map(|(_, path)| {
        let at = fs::read(&path).unwrap().windows(text.len()).position(|bytes| bytes == text)?;
        Some((path, at as u64))
    });
    found.next().unwrap()
}

fn last_segment(folder: &Path) -> PathBuf {
    find_in_log(folder, b"last").0
}

pub(super) fn flip(path: &Path, at: u64) {
    let mut file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.seek(SeekFrom::Start(at)).and_then(|_| file.read_exact(&mut byte)).unwrap();
    file.seek(SeekFrom::Start(at)).and_then(|_| file.write_all(&[byte[0] ^ 4])).unwrap();
}

pub(super) fn truncate(path: &Path, bytes: u64) {
    File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
}

fn copy(from: &Path, to: &Path) {
    for file in files(from) {
        fs::create_dir_all(to.join(&file).parent().unwrap()).unwrap();
        fs::copy(from.join(&file), to.join(&file)).unwrap();
    }
}

/// An open store with one table, and the folder `data` that it is in.
async fn running() -> (TempDir, PathBuf, DurableStore) {
    let root = TempDir::new().unwrap();
    let folder = root.path().join("data");
    let store = open(&folder);
    add_table(&store, 1, 100, 1000).await;
    store.write(synced(put("last", "1"))).await.unwrap();
    (root, folder, store)
}

/// Why the store gives up, although nothing is read from it.
async fn failure(store: &dyn Store) -> Option<String> {
    let failed = store.failure().interrupt(std::future::pending::<()>());
    Some(tokio::time::timeout(PATIENCE, failed).await.ok()?.unwrap_err().to_string())
}

async fn assert_is_set_aside(folder: &Path, store: DurableStore) {
    store.close().await;
    let next = open(folder);
    assert!(next.replaces_lost_data() && next.id() != store.id());
    next.close().await;
    let later = open(folder);
    assert_eq!(later.id(), next.id());
    later.close().await;
}

#[tokio::test]
async fn whatever_happens_to_the_folder_of_an_idle_store_is_noticed_and_remembered() {
    let harms: [(&str, Harm); 14] = [
        ("fails its checksum", |it| flip(&tables(it)[0], 50_000)),
        ("fails its checksum", |it| truncate(&tables(it)[0], 50_000)),
        ("is missing", |it| fs::remove_file(&tables(it)[0]).unwrap()),
        ("is unreadable", |it| flip(&last_segment(it), find_in_log(it, b"last").1)),
        ("is cut short", |it| truncate(&last_segment(it), 10)),
        ("is missing", |it| fs::remove_file(last_segment(it)).unwrap()),
        ("was replaced", |it| {
            fs::copy(last_segment(it), it.join("copy")).unwrap();
            fs::rename(it.join("copy"), last_segment(it)).unwrap();
        }),
        (MARKER, |it| flip(&it.join(MARKER), 22)),
        (MARKER, |it| fs::remove_file(it.join(MARKER)).unwrap()),
        (MARK, |it| fs::remove_file(it.join(MARK)).unwrap()),
        ("tree", |it| flip(&it.join("tree/current"), 12)),
        ("deleted", |it| fs::remove_dir_all(it).unwrap()),
        ("moved", |it| fs::rename(it, it.with_extension("old")).unwrap()),
        ("replaced", |it| {
            copy(it, &it.with_extension("new"));
            fs::rename(it, it.with_extension("old")).unwrap();
            fs::rename(it.with_extension("new"), it).unwrap();
        }),
    ];
    let mut harmed = Vec::new();
    for (cause, harm) in harms {
        let (root, folder, store) = running().await;
        harm(&folder);
        harmed.push(async move {
            let found = failure(&store).await;
            if !found.as_ref().is_some_and(|it| it.contains("is damaged") && it.contains(cause)) {
                return Some(format!("{cause}: {found:?}"));
            }
            assert_is_set_aside(&folder, store).await;
            drop(root);
            None
        });
    }
    let missed: Vec<_> =
        futures_util::future::join_all(harmed).await.into_iter().flatten().collect();
    assert!(missed.is_empty(), "{missed:#?}");
}

#[tokio::test]
async fn no_sync_is_acknowledged_in_a_folder_that_is_gone() {
    let (_root, folder, store) = running().await;
    fs::remove_dir_all(&folder).unwrap();
    assert!(store.write(synced(put("lost", "1"))).await.is_err());
    store.close().await;
}

#[tokio::test]
async fn after_one_failed_read_nothing_is_read_or_written() {
    let (_root, folder, store) = running().await;
    flip(&tables(&folder)[0], 50_000);
    let view = store.view();
    let error = view.scan(Space::State, &[], &[0xff], usize::MAX).unwrap_err();
    assert_eq!(store.write(put("later", "1")).await, Err(error.clone()));
    assert_eq!(view.get(Space::State, b"last"), Err(error));
    assert!(folder.join(DAMAGE_REPORT).exists(), "a kill now would forget it");
    assert_is_set_aside(&folder, store).await;
}

#[tokio::test]
async fn an_entry_that_is_damaged_in_its_segment_is_never_served() {
    let (_root, folder, store) = running().await;
    let mut batch = crate::storage::Batch::default();
    batch.put_entry(crate::ids::ShardId(3), 1, &[b"an entry"]);
    store.write(batch).await.unwrap();
    let (segment, at) = find_in_log(&folder, b"an entry");
    flip(&segment, at);
    let error = store.entries(crate::ids::ShardId(3), 1..2, 0).unwrap_err().to_string();
    assert!(error.contains("is damaged"), "{error}");
    assert_is_set_aside(&folder, store).await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_failure_in_the_background_is_named_by_its_cause() {
    let (_root, folder, store) = running().await;
    // The names of the next tables are taken.
    for number in 1..100 {
        let _ = fs::create_dir(folder.join(TABLES).join(number.to_string()));
    }
    for n in 0..12 {
        let _ = store.write(put([2, n], vec![n; 1 << 20])).await;
    }
    let cause = failure(&store).await.unwrap();
    assert!(cause.contains("os error") && !cause.contains("full"), "{cause}");
    store.close().await;
}

#[tokio::test]
async fn a_start_leaves_older_tables_to_the_background_check() {
    let folder = TempDir::new().unwrap();
    let store = open(folder.path());
    for table in 0..10 {
        add_table(&store, table, 7, 1 << 20).await;
    }
    store.close().await;
    let mut older = tables(folder.path());
    let mut latest = Vec::new();
    let size = |table: &PathBuf| table.metadata().unwrap().len();
    while latest.iter().map(size).sum::<u64>() < HASHED_BYTES {
        latest.push(older.pop().unwrap());
    }
    assert!(!older.is_empty());
    older.iter().for_each(|table| flip(table, size(table) / 2));
    // A start hashes the files that were changed last, by a clock that moves in ticks.
    tokio::time::sleep(Duration::from_millis(20)).await;
    for table in &latest {
        fs::set_permissions(table, table.metadata().unwrap().permissions()).unwrap();
    }
    let store = open(folder.path());
    assert!(!store.replaces_lost_data(), "the start has read an older table");
    assert!(failure(&store).await.unwrap().contains("fails its checksum"));
    assert_is_set_aside(folder.path(), store).await;
}
