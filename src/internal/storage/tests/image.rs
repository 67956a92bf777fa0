//! A folder's files, to be harmed and laid out again.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use tempfile::TempDir;

use super::{everything, open, put};
use crate::{
    ids::StoreId,
    storage::{Batch, Space, Store},
};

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

/// Batch `n` adds a key, and overwrites one that an earlier batch wrote.
pub(super) fn batch(n: u8) -> Batch {
    let mut batch = put([1, n], [n + 1; 30]);
    batch.put(Space::State, vec![0, n / 2], vec![n].into());
    batch
}

/// What the first `batches` leave.
pub(super) fn contents(batches: u8) -> Vec<(Bytes, Bytes)> {
    let changes = (0..batches).flat_map(|n| batch(n).into_last_changes());
    let pairs: BTreeMap<_, _> = changes.map(|change| (change.key, change.value.unwrap())).collect();
    pairs.into_iter().collect()
}

#[derive(Clone)]
pub(super) struct Image {
    pub(super) id: StoreId,
    pub(super) files: BTreeMap<PathBuf, Vec<u8>>,
}

impl Image {
    pub(super) fn read(folder: &Path, id: StoreId) -> Self {
        let read = |file: PathBuf| (file.clone(), fs::read(folder.join(file)).unwrap());
        Self { id, files: files(folder).into_iter().map(read).collect() }
    }

    pub(super) fn file(&mut self, name: impl AsRef<Path>) -> &mut Vec<u8> {
        self.files.get_mut(name.as_ref()).unwrap()
    }

    pub(super) fn lay_out(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (file, bytes) in &self.files {
            let file = folder.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, bytes).unwrap();
        }
        folder
    }

    /// What the store opens with, or `None` if it was set aside, with all its tables.
    pub(super) async fn recover(&self) -> Option<Vec<(Bytes, Bytes)>> {
        let folder = self.lay_out();
        let store = open(folder.path());
        let found = everything(&store);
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

    /// Tears `file`, whose writes end at `ends`, at every third byte after the first `synced` batches.
    pub(super) async fn assert_survives_tears(&self, file: &str, ends: &[usize], synced: usize) {
        let tears: [fn(&mut Vec<u8>, usize); 4] = [
            |bytes, at| bytes.truncate(at),
            |bytes, at| bytes[at..].fill(0xee),
            // A later sector reached the disk, and this one did not.
            |bytes, at| bytes[at..].iter_mut().take(24).for_each(|byte| *byte = 0xee),
            |bytes, at| bytes[at..].iter_mut().for_each(|byte| *byte = !*byte),
        ];
        for (n, at) in (ends[synced]..ends[ends.len() - 1]).step_by(3).enumerate() {
            let mut torn = self.clone();
            tears[n % tears.len()](torn.file(file), at);
            let whole = ends[1..].iter().filter(|&&end| end <= at).count();
            assert_eq!(torn.recover().await, Some(contents(whole as u8)), "tear {n}, at byte {at}");
        }
    }

    /// It holds six batches. The writes to the file `log` end at `log_bytes`.
    pub(super) async fn assert_never_opens_with_less(&self, log: &str, log_bytes: usize) {
        assert_eq!(self.recover().await, Some(contents(6)));
        let mut random = fastrand::Rng::with_seed(1);
        for (file, bytes) in &self.files {
            let (flips, used) =
                if file == Path::new(log) { (60, log_bytes) } else { (4, bytes.len()) };
            let mut cases = vec![None, Some(Vec::new()), Some(bytes[..used / 2].to_vec())];
            for _ in 0..flips.min(used) {
                let mut flipped = bytes.clone();
                flipped[random.usize(..used)] ^= 1 << random.u8(..8);
                cases.push(Some(flipped));
            }
            for (case, bytes) in cases.into_iter().enumerate() {
                let mut harmed = self.clone();
                harmed.files.remove(file);
                harmed.files.extend(bytes.map(|bytes| (file.clone(), bytes)));
                let found = harmed.recover().await;
                assert!(found.is_none_or(|found| found == contents(6)), "{file:?}, case {case}");
            }
        }
    }
}
