//! Folders that cannot be used, and the real store under load.

use std::{
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use super::{get, put, synced};
use crate::{
    env::Real,
    ids::Generation,
    storage::{
        self, Cause, Space, Store,
        folder::{FORMAT, Folder, FormatMarker, LOG, MARK, MARKER, TREE},
        mark::{Mark, MarkFile},
    },
};

fn open(folder: &Path) -> Arc<dyn Store> {
    storage::open(&Real::new(), folder).unwrap()
}

fn refusal(folder: &Path) -> String {
    let message = storage::open(&Real::new(), folder).err().expect("a refusal").to_string();
    assert!(message.contains(&format!("{folder:?}")), "{message}");
    message
}

#[tokio::test]
async fn a_folder_in_use_is_refused_until_its_store_is_closed() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("made/on/demand");
    let first = open(&folder);
    let _view = first.view();
    assert!(refusal(&folder).contains("in use by another process, or by another node"));
    first.write(synced(put("a", "1"))).await.unwrap();
    first.close().await;
    assert_eq!(get(&*open(&folder), "a").unwrap(), "1");
}

#[test]
fn a_file_in_the_way_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for folder in [file.path(), &file.path().join("below")] {
        assert!(refusal(folder).contains(&format!("{:?} is a file", file.path())));
    }
}

#[test]
fn a_folder_that_holds_something_else_is_left_untouched() {
    for name in ["thesis.tex", TREE, LOG] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), "precious").unwrap();
        assert!(refusal(folder.path()).contains(&format!("such as {name:?}")));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn a_fresh_volume_counts_as_empty() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("lost+found")).unwrap();
    fs::write(folder.path().join(".gitkeep"), "").unwrap();
    assert!(!open(folder.path()).replaces_lost_data());
}

#[tokio::test]
async fn a_newer_format_is_refused_and_not_set_aside() {
    let folder = tempfile::tempdir().unwrap();
    open(folder.path()).close().await;
    fs::write(folder.path().join(MARKER), "format = 3\nanything = else\n").unwrap();
    fs::write(folder.path().join(MARK), "another layout").unwrap();
    assert!(refusal(folder.path()).contains("format version 3"));
    assert!(!folder.path().join("damaged-1").exists());
}

/// A link to itself fails to open for any user, where a lack of permission would not stop root.
#[cfg(unix)]
#[tokio::test]
async fn a_file_that_cannot_be_opened_is_not_taken_for_damage() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path());
    store.write(put("a", "1")).await.unwrap();
    store.close().await;

    let spare = folder.path().join("spare");
    for file in ["tree/current", "tree/tables/0", "log/0000000001", MARKER, MARK] {
        let file = folder.path().join(file);
        fs::rename(&file, &spare).unwrap();
        std::os::unix::fs::symlink(&file, &file).unwrap();
        let error = storage::open(&Real::new(), folder.path()).err().expect("a refusal");
        assert!(matches!(error.cause, Cause::Io(_)), "{file:?}: {error}");
        fs::rename(&spare, &file).unwrap();
    }
    let reopened = open(folder.path());
    assert_eq!((reopened.id(), get(&*reopened, "a").unwrap()), (store.id(), "1".into()));
}

#[tokio::test]
async fn a_crash_while_a_store_is_made_loses_nothing_and_forgets_no_loss() {
    for replaces_lost_data in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let marker = FormatMarker {
            format: FORMAT,
            id: crate::ids::StoreId(7),
            replaces_lost_data,
            ready: false,
        };
        Folder::claim(folder.path()).unwrap().write_marker(marker).unwrap();
        fs::create_dir(folder.path().join(TREE)).unwrap();
        fs::write(folder.path().join(TREE).join("current"), "").unwrap();

        assert_eq!(open(folder.path()).replaces_lost_data(), replaces_lost_data);
        assert!(!folder.path().join("damaged-1").exists());
    }
}

#[tokio::test]
async fn the_generation_follows_the_clock_and_rises_when_that_goes_back() {
    let folder = tempfile::tempdir().unwrap();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let store = open(folder.path());
    assert!(store.generation().0 >= now);
    store.close().await;

    let path = folder.path().join(MARK);
    let future = Mark { generation: Generation(2 * now), ..Mark::read(&path).unwrap() };
    MarkFile::open(&path, future).unwrap();
    assert_eq!(open(folder.path()).generation(), Generation(2 * now + 1));
}

#[tokio::test]
async fn the_mark_rises_with_syncs_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mark = || Mark::read(&folder.path().join(MARK)).unwrap().synced;
    let store = open(folder.path());
    let start = mark();
    store.write(put("a", "1")).await.unwrap();
    store.write(put("b", "1")).await.unwrap();
    assert_eq!(mark(), start);
    store.write(synced(Default::default())).await.unwrap();
    assert_eq!(mark(), start + 2);
}

#[tokio::test]
async fn endless_updates_keep_the_folder_bounded_and_no_view_sees_half_a_batch() {
    const MIB: u64 = 1024 * 1024;
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path());
    let done = Arc::new(AtomicBool::new(false));
    let reader = std::thread::spawn({
        let store = store.clone();
        let done = done.clone();
        move || {
            while !done.load(Ordering::Relaxed) {
                let view = store.view();
                let [first, last] = [0, 255].map(|key| view.get(Space::State, &[key]).unwrap());
                assert_eq!(first, last);
                std::thread::yield_now();
            }
        }
    });
    for round in 0..400u32 {
        let mut batch = put("", "");
        let value = bytes::Bytes::from(round.to_be_bytes().repeat(1024));
        (0..=255).for_each(|key| batch.put(Space::State, vec![key], value.clone()));
        store.write(batch).await.unwrap();
    }
    done.store(true, Ordering::Relaxed);
    reader.join().unwrap();
    store.close().await;

    let files = super::image::files(folder.path());
    let size: u64 =
        files.iter().map(|file| folder.path().join(file).metadata().unwrap().len()).sum();
    assert!(size < 120 * MIB, "400 MiB of updates to 1 MiB take {} MiB", size / MIB);
    assert!(get(&*open(folder.path()), [9]).unwrap().ends_with(&399u32.to_be_bytes()));
}
