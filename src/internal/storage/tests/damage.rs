//! The real store after a loss of power, and after its files are harmed.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use tempfile::TempDir;

use super::{everything, put, synced};
use crate::{
    env::Real,
    ids::StoreId,
    storage::{
        self, Batch, Cause, FirstFailure, Space, Store,
        engine::Engine,
        folder::{MARK, MARKER},
        inspect::inspect,
    },
};

const JOURNAL: &str = "store/0.jnl";

/// Every file below `root`, relative to it.
pub(super) fn files(root: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            files.extend(self::files(&entry.path()).iter().map(|below| name.join(below)));
        } else {
            files.push(name);
        }
    }
    files
}

fn open(folder: &Path) -> Arc<dyn Store> {
    storage::open(&Real::new(), folder).unwrap()
}

/// Batch `n` adds a key, and overwrites one that an earlier batch wrote.
fn batch(n: u8) -> Batch {
    let mut batch = put([1, n], [n + 1; 30]);
    batch.put(Space::State, vec![0, n / 2], vec![n].into());
    batch
}

/// What the first `batches` leave.
fn contents(batches: u8) -> Vec<(Bytes, Bytes)> {
    let changes = (0..batches).flat_map(|n| batch(n).into_last_changes());
    let pairs: BTreeMap<_, _> = changes.map(|change| (change.key, change.value.unwrap())).collect();
    pairs.into_iter().collect()
}

/// A folder's files, to be harmed and laid out again.
#[derive(Clone)]
struct Image {
    id: StoreId,
    files: BTreeMap<PathBuf, Vec<u8>>,
}

impl Image {
    /// A closed store of `batches`, of which the first `flushed` are also in a table.
    async fn of(batches: u8, flushed: u8) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let id = append(folder.path(), 0..flushed).await;
        if flushed > 0 {
            let database = fjall::Database::builder(folder.path().join("store")).open().unwrap();
            let keyspace = database.keyspace("greenroom", Default::default).unwrap();
            keyspace.rotate_memtable_and_wait().unwrap();
        }
        append(folder.path(), flushed..batches).await;
        let read = |file: PathBuf| (file.clone(), fs::read(folder.path().join(file)).unwrap());
        Self { id, files: files(folder.path()).into_iter().map(read).collect() }
    }

    fn file(&mut self, name: impl AsRef<Path>) -> &mut Vec<u8> {
        self.files.get_mut(name.as_ref()).unwrap()
    }

    fn lay_out(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (file, bytes) in &self.files {
            let file = folder.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, bytes).unwrap();
        }
        folder
    }

    /// What the store opens with, or `None` if it was set aside, with all its tables.
    async fn recover(&self) -> Option<Vec<(Bytes, Bytes)>> {
        let folder = self.lay_out();
        let store = open(folder.path());
        let found = everything(&*store);
        let replaced = store.replaces_lost_data();
        store.close().await;
        assert_eq!(store.id() != self.id, replaced);
        if replaced {
            assert_eq!(found, []);
            let tables =
                self.files.iter().filter(|(file, _)| file.iter().any(|part| part == "tables"));
            for (file, bytes) in tables {
                assert_eq!(&fs::read(folder.path().join("damaged-1").join(file)).unwrap(), bytes);
            }
        }
        (!replaced).then_some(found)
    }

    /// Where each commit of the journal ends. The first is the one that made the store.
    fn commit_ends(&mut self) -> Vec<usize> {
        let ends = self.file(JOURNAL).windows(4).enumerate();
        ends.filter(|(_, bytes)| bytes == b"FJL\x03").map(|(at, _)| at + 4).collect()
    }
}

async fn append(folder: &Path, batches: std::ops::Range<u8>) -> StoreId {
    // The second open trims the 64 MiB of zeros with which a journal begins.
    open(folder).close().await;
    let store = open(folder);
    for n in batches {
        store.write(batch(n)).await.unwrap();
    }
    store.close().await;
    store.id()
}

#[tokio::test]
async fn a_cut_or_torn_unsynced_tail_costs_nothing_that_was_synced() {
    let folder = tempfile::tempdir().unwrap();
    append(folder.path(), 0..0).await;
    let store = open(folder.path());
    for n in 0..6 {
        store.write(if n == 2 { synced(batch(n)) } else { batch(n) }).await.unwrap();
    }
    let read = |file: PathBuf| (file.clone(), fs::read(folder.path().join(file)).unwrap());
    let files = files(folder.path()).into_iter().map(read).collect();
    let mut image = Image { id: store.id(), files };
    let ends = image.commit_ends();

    let tears: [fn(&mut Vec<u8>, usize); 4] = [
        |journal, at| journal.truncate(at),
        |journal, at| journal[at..].fill(0),
        // A later sector reached the disk, and this one did not.
        |journal, at| journal[at..].iter_mut().take(24).for_each(|byte| *byte = 0),
        |journal, at| journal[at..].iter_mut().for_each(|byte| *byte = !*byte),
    ];
    for (n, at) in (ends[3]..ends[6]).step_by(3).enumerate() {
        let mut torn = image.clone();
        tears[n % tears.len()](torn.file(JOURNAL), at);
        let whole = ends[1..].iter().filter(|&&end| end <= at).count();
        assert_eq!(torn.recover().await, Some(contents(whole as u8)), "tear {n}, at byte {at}");
    }
}

#[tokio::test]
async fn writes_that_follow_a_torn_tail_survive_the_next_start() {
    let mut image = Image::of(3, 0).await;
    image.file(JOURNAL).extend([1, 2, 0, 0, 0, 9, 9]);
    let folder = image.lay_out();
    assert_eq!(append(folder.path(), 3..6).await, image.id);
    assert_eq!(everything(&*open(folder.path())), contents(6));
}

#[tokio::test]
async fn a_flipped_bit_never_makes_the_store_open_with_less() {
    let image = Image::of(6, 3).await;
    let mut random = fastrand::Rng::with_seed(1);
    for (file, bytes) in image.files.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        for _ in 0..if file == Path::new(JOURNAL) { 60 } else { 4 } {
            let at = random.usize(..bytes.len());
            let mut harmed = image.clone();
            harmed.file(file)[at] ^= 1 << random.u8(..8);
            let found = harmed.recover().await;
            assert!(found.is_none_or(|found| found == contents(6)), "{file:?}, byte {at}");
        }
    }
}

#[tokio::test]
async fn a_flipped_bit_in_the_format_is_not_taken_for_a_newer_release() {
    let mut image = Image::of(2, 0).await;
    image.file(MARKER)["format = ".len()] ^= 1;
    assert_eq!(image.recover().await, None);
}

/// As for all but the latest tables of a large store.
#[tokio::test]
async fn damage_in_a_table_that_no_start_has_hashed_is_never_served() {
    let mut image = Image::of(6, 6).await;
    let is_table = |file: &&PathBuf| file.starts_with("store/keyspaces/1/tables");
    let table = image.files.keys().find(is_table).unwrap().clone();
    let whole = image.file(&table).clone();
    let folder = image.lay_out();
    let store = folder.path().join("store");
    let read_all = || -> Result<_, Cause> {
        inspect(&store, 0)?;
        let engine = Engine::open(&store, image.id, FirstFailure::new(&store))?;
        let view = engine.view();
        for (key, value) in contents(6) {
            assert_eq!(view.get(Space::State, &key).map_err(|it| it.cause)?, Some(value));
        }
        view.scan(Space::State, &[], &[0xff], usize::MAX).map_err(|it| it.cause)
    };
    assert_eq!(read_all(), Ok(contents(6)));
    let flipped = (0..whole.len()).map(|at| {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x80 >> (at % 3 * 3);
        bytes
    });
    let cut = (0..whole.len()).step_by(50).map(|end| whole[..end].to_vec());
    for (case, bytes) in flipped.chain(cut).enumerate() {
        fs::write(folder.path().join(&table), bytes).unwrap();
        match read_all() {
            Ok(found) => assert_eq!(found, contents(6), "case {case}"),
            Err(cause) => assert!(matches!(cause, Cause::Damaged(_)), "case {case}: {cause}"),
        }
    }
}

/// fjall's checksum leaves out the sequence number, which decides the newest value of a key.
#[tokio::test]
async fn a_commit_whose_sequence_number_changed_is_noticed() {
    let mut image = Image::of(6, 0).await;
    let sequence = image.commit_ends()[4] + 5;
    for change in [-3, -2, 2, 3] {
        let mut harmed = image.clone();
        let byte = &mut harmed.file(JOURNAL)[sequence];
        *byte = byte.wrapping_add_signed(change);
        assert_eq!(harmed.recover().await, None, "{change}");
    }
}

#[tokio::test]
async fn a_lost_or_shrunken_file_never_makes_the_store_open_with_less() {
    let image = Image::of(6, 3).await;
    assert_eq!(image.recover().await, Some(contents(6)));
    for (file, bytes) in &image.files {
        for kept in [None, Some(0), Some(bytes.len() / 2)] {
            let mut harmed = image.clone();
            match kept {
                Some(kept) => harmed.file(file).truncate(kept),
                None => drop(harmed.files.remove(file)),
            }
            let found = harmed.recover().await;
            assert!(found.is_none_or(|found| found == contents(6)), "{file:?} cut to {kept:?}");
        }
    }
}

#[tokio::test]
async fn an_older_journal_may_go_only_once_it_is_flushed() {
    for (flushed, survives) in [(4, true), (3, false), (0, false)] {
        let mut image = Image::of(6, flushed).await;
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
async fn the_files_of_another_store_are_noticed() {
    let mut ours = Image::of(2, 0).await;
    let mut theirs = Image::of(6, 0).await;
    for file in [MARKER, MARK] {
        *theirs.file(file) = ours.file(file).clone();
    }
    theirs.id = ours.id;
    assert_eq!(theirs.recover().await, None);
}

#[tokio::test]
async fn damaged_data_is_kept_as_found_and_its_loss_is_remembered() {
    let mut image = Image::of(6, 0).await;
    let middle = image.commit_ends()[3] - 20;
    image.file(JOURNAL)[middle] ^= 1;
    let folder = image.lay_out();

    let id = append(folder.path(), 0..1).await;
    for (file, bytes) in image.files.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        assert_eq!(&fs::read(folder.path().join("damaged-1").join(file)).unwrap(), bytes);
    }
    let store = open(folder.path());
    assert!(store.replaces_lost_data());
    assert_eq!((store.id(), everything(&*store)), (id, contents(1)));
    store.close().await;

    fs::remove_dir_all(folder.path().join("store")).unwrap();
    assert_ne!(open(folder.path()).id(), id);
    assert!(folder.path().join("damaged-1").join(JOURNAL).exists());
    assert!(folder.path().join("damaged-2").join(MARK).exists());
}
