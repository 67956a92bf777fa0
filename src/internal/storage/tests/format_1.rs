//! Folders of format 1, written by fjall as that release did: sound, torn and damaged.

use std::{fs, path::Path};

use fjall::{Database, KeyspaceCreateOptions, PersistMode};

use super::{
    everything,
    image::{Image, batch, contents},
    open,
    running::flip,
    salvage::salvage,
};
use crate::{
    ids::{Generation, StoreId},
    storage::{
        Space, Store,
        folder::{Folder, FormatMarker, MARK, MARKER},
        format_1::check_room,
        mark::{Mark, MarkFile},
    },
};

const JOURNAL: &str = "store/0.jnl";
const ID: StoreId = StoreId(7);

impl Image {
    /// Six batches, of which the first `flushed` are also in a table and the first `synced` are marked.
    fn of_format_1(flushed: u8, synced: u64) -> Self {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::claim(root.path()).unwrap();
        let marker = FormatMarker { format: 1, id: ID, replaces_lost_data: false, ready: true };
        folder.write_marker(marker).unwrap();
        let mark = Mark { id: ID, generation: Generation(1), synced: synced + 1 };
        MarkFile::open(&folder.join(MARK), mark).unwrap();
        let open = || Database::builder(folder.join("store")).worker_threads(1).open().unwrap();
        let database = open();
        let keyspace = database.keyspace("greenroom", KeyspaceCreateOptions::default).unwrap();
        let mut previous = 0;
        // The first commit made the store.
        for commit in 0..=6 {
            let mut writes = database.batch().durability(Some(PersistMode::Buffer));
            let stamp = [ID.0, u64::from(commit) + 1, database.seqno(), previous];
            previous = stamp[2];
            writes.insert(&keyspace, [0], stamp.map(u64::to_be_bytes).concat());
            let changes = u8::checked_sub(commit, 1).map(|n| batch(n).into_last_changes());
            for change in changes.into_iter().flatten() {
                let key = [&[Space::State as u8], &change.key[..]].concat();
                writes.insert(&keyspace, key, &change.value.unwrap()[..]);
            }
            writes.commit().unwrap();
            if commit == flushed && flushed > 0 {
                keyspace.rotate_memtable_and_wait().unwrap();
            }
        }
        drop((keyspace, database));
        // The second open trims the 64 MiB of zeros with which a journal begins.
        drop(open());
        Self::read(root.path(), ID)
    }

    /// Where each commit of the journal ends.
    fn commit_ends(&mut self) -> Vec<usize> {
        let ends = self.file(JOURNAL).windows(4).enumerate();
        ends.filter(|(_, bytes)| bytes == b"FJL\x03").map(|(at, _)| at + 4).collect()
    }
}

#[tokio::test]
async fn a_migration_goes_on_from_wherever_a_crash_has_left_it() {
    for flushed in [0, 3, 6] {
        let old = Image::of_format_1(flushed, 6);
        let folder = old.lay_out();
        open(folder.path()).close().await;
        let new = Image::read(folder.path(), ID);
        assert!(new.files[Path::new(MARKER)].starts_with(b"format = 2\n"));
        assert!(!folder.path().join("store").exists());

        // Each file that it writes, first in part, in the order of their writing.
        let rank = |file: &Path| {
            ["tables", "v", "current"].iter().position(|start| {
                file.strip_prefix("tree").is_ok_and(|it| it.to_str().unwrap().starts_with(start))
            })
        };
        let mut written = Vec::from_iter(new.files.iter().filter(|(file, _)| rank(file).is_some()));
        written.sort_by_key(|(file, _)| rank(file));
        let mut state = old.clone();
        state.files.insert("greenroom.format.new".into(), b"format = 2\nsto".into());
        let mut states = vec![state.clone()];
        *state.file(MARKER) = new.files[Path::new(MARKER)].clone();
        for (file, bytes) in written {
            let file = Path::new("store/keyspaces/1").join(file.strip_prefix("tree").unwrap());
            if !state.files.contains_key(&file) {
                state.files.insert(file.clone(), bytes[..bytes.len() / 2].into());
                states.push(state.clone());
            }
            state.files.insert(file, bytes.clone());
            states.push(state.clone());
        }
        let moved = |file: &Path| {
            Some(Path::new("tree").join(file.strip_prefix("store/keyspaces/1").ok()?))
        };
        state.files =
            state.files.into_iter().map(|(it, bytes)| (moved(&it).unwrap_or(it), bytes)).collect();
        state.files.insert("log/.keep".into(), Vec::new());
        while let Some(file) = state.files.keys().find(|it| it.starts_with("store")).cloned() {
            states.push(state.clone());
            state.files.remove(&file);
        }
        states.push(state);
        for (step, state) in states.iter().enumerate() {
            assert_eq!(state.recover().await, Some(contents(6)), "{flushed} flushed, step {step}");
            let (found, damage) = salvage(state.lay_out().path()).await;
            assert_eq!((Vec::from_iter(found), damage.findings), (contents(6), vec![]), "{step}");
        }
    }
}

#[tokio::test]
async fn what_is_written_after_a_migration_wins_over_what_was_there() {
    let folder = Image::of_format_1(3, 6).lay_out();
    for n in 6..12 {
        let store = open(folder.path());
        store.write(batch(n)).await.unwrap();
        store.checkpoint().await;
        store.close().await;
    }
    assert_eq!(everything(&open(folder.path())), contents(12));
}

#[test]
fn a_migration_without_room_is_refused_with_what_it_needs() {
    assert_eq!(check_room(50_000_000, 63_000_000), Ok(()));
    let refusal = check_room(50_000_000, 62_000_000).unwrap_err().to_string();
    assert!(refusal.contains("full disk") && refusal.contains("needs 62582912 bytes"), "{refusal}");
}

#[tokio::test]
async fn a_cut_or_torn_unsynced_tail_costs_nothing_that_was_synced() {
    let mut image = Image::of_format_1(0, 3);
    let ends = image.commit_ends();
    image.assert_survives_tears(JOURNAL, &ends, 3).await;
}

#[tokio::test]
async fn no_flipped_bit_and_no_lost_or_shrunken_file_makes_the_store_open_with_less() {
    let mut image = Image::of_format_1(3, 6);
    let journal_bytes = image.file(JOURNAL).len();
    image.assert_never_opens_with_less(JOURNAL, journal_bytes).await;
}

/// fjall's checksum leaves out the sequence number.
#[tokio::test]
async fn a_commit_whose_sequence_number_changed_is_noticed() {
    let mut image = Image::of_format_1(0, 6);
    let sequence = image.commit_ends()[4] + 5;
    for change in [-3, -2, 2, 3] {
        let mut harmed = image.clone();
        let byte = &mut harmed.file(JOURNAL)[sequence];
        *byte = byte.wrapping_add_signed(change);
        assert_eq!(harmed.recover().await, None, "{change}");
    }
}

#[tokio::test]
async fn an_older_journal_may_go_only_once_it_is_flushed() {
    for (flushed, survives) in [(4, true), (3, false), (0, false)] {
        let mut image = Image::of_format_1(flushed, 6);
        let end = image.commit_ends()[4];
        let newer = image.file(JOURNAL).split_off(end);
        image.files.insert("store/1.jnl".into(), newer);
        assert_eq!(image.recover().await, Some(contents(6)));

        let mut shrunken = image.clone();
        let end = shrunken.commit_ends()[3];
        shrunken.file(JOURNAL).truncate(end);
        assert_eq!(shrunken.recover().await, None);

        image.files.remove(Path::new(JOURNAL));
        assert_eq!(image.recover().await, survives.then(|| contents(6)), "{flushed} flushed");
    }
}

#[tokio::test]
async fn all_else_is_salvaged_around_a_lost_commit() {
    let mut image = Image::of_format_1(2, 6);
    let at = image.commit_ends()[4] - 20;
    let folder = image.lay_out();
    flip(&folder.path().join(JOURNAL), at as u64);
    let (found, damage) = salvage(folder.path()).await;
    assert_eq!(found.len(), contents(6).len() - 1);
    assert!(damage.findings.len() == 1 && damage.touches(Space::State, &[1, 3], &[1, 3]));
}

#[tokio::test]
async fn what_a_table_has_lost_is_salvaged_from_the_journal() {
    let folder = Image::of_format_1(6, 6).lay_out();
    let table = fs::read_dir(folder.path().join("store/keyspaces/1/tables")).unwrap().next();
    flip(&table.unwrap().unwrap().path(), 100);
    let (found, damage) = salvage(folder.path()).await;
    assert_eq!(Vec::from_iter(found), contents(6));
    assert!(!damage.findings.is_empty() && !damage.touches(Space::State, &[], &[0xff]));
}

#[tokio::test]
async fn an_old_folder_that_was_copied_over_its_migrated_self_is_refused_and_kept() {
    let old = Image::of_format_1(3, 6);
    let folder = old.lay_out();
    open(folder.path()).close().await;
    let mut both = Image::read(folder.path(), ID);
    both.files.extend(old.files);
    let folder = both.lay_out();
    let refusal = crate::storage::open(&crate::env::Real::new(), folder.path()).err().unwrap();
    assert!(refusal.to_string().contains("move `tree` and `log` out of it"), "{refusal}");
    assert!(Image::read(folder.path(), ID).files == both.files);
}
