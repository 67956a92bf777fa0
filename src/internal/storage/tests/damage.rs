//! The real store after a loss of power, and after its files are harmed.

use std::{fs, path::Path};

use super::{
    everything,
    image::{Image, batch, contents},
    open, synced,
};
use crate::{
    ids::StoreId,
    storage::{
        Cause, Space, Store,
        folder::{MARK, MARKER, TREE},
        inspect::inspect,
        tree::Tree,
    },
};

/// Of a store that has been opened once.
const SEGMENT: &str = "log/0000000001";

impl Image {
    /// A closed store of `batches`, of which the first `flushed` are also in a table.
    async fn of(batches: u8, flushed: u8) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = open(folder.path());
        for n in 0..batches {
            store.write(batch(n)).await.unwrap();
            if n + 1 == flushed {
                store.checkpoint().await;
            }
        }
        store.close().await;
        Self::read(folder.path(), store.id())
    }

    /// Where each frame ends. The first is the one that began the segment.
    fn frame_ends(&mut self) -> Vec<usize> {
        let id = self.id.0.to_le_bytes();
        let bytes = self.file(SEGMENT);
        let ids = bytes.windows(8).enumerate().filter(|(_, bytes)| *bytes == id);
        ids.map(|(at, _)| at + 20 + usize::from(bytes[at + 16])).collect()
    }
}

async fn append(folder: &Path, batches: std::ops::Range<u8>) -> StoreId {
    let store = open(folder);
    for n in batches {
        store.write(batch(n)).await.unwrap();
    }
    store.close().await;
    store.id()
}

/// Of an open store, whose third batch of six was the last to be synced.
async fn with_unsynced_tail() -> Image {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path());
    for n in 0..6 {
        store.write(if n == 2 { synced(batch(n)) } else { batch(n) }).await.unwrap();
    }
    Image::read(folder.path(), store.id())
}

#[tokio::test]
async fn a_cut_or_torn_unsynced_tail_costs_nothing_that_was_synced() {
    let mut image = with_unsynced_tail().await;
    let ends = image.frame_ends();
    image.assert_survives_tears(SEGMENT, &ends, 3).await;
}

#[tokio::test]
async fn what_was_cut_as_a_torn_tail_stays_cut_even_if_it_can_be_read_again() {
    let mut image = with_unsynced_tail().await;
    let whole = image.file(SEGMENT).clone();
    let torn = image.frame_ends()[4] - 1;
    image.file(SEGMENT)[torn] ^= 1;
    let folder = image.lay_out();
    assert_eq!(append(folder.path(), 3..4).await, image.id);
    fs::write(folder.path().join(SEGMENT), whole).unwrap();
    assert_eq!(everything(&open(folder.path())), contents(4));
}

#[tokio::test]
async fn no_flipped_bit_and_no_lost_or_shrunken_file_makes_the_store_open_with_less() {
    let mut image = Image::of(6, 3).await;
    let log_bytes = *image.frame_ends().last().unwrap();
    image.assert_never_opens_with_less(SEGMENT, log_bytes).await;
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
    let table = "tree/tables/1";
    let whole = image.file(table).clone();
    let folder = image.lay_out();
    let read_all = || -> Result<Vec<_>, Cause> {
        inspect(&folder.path().join(TREE), 0)?;
        let tree = Tree::open(&folder.path().join(TREE))?;
        let tables = tree.view();
        let space = Space::State as u8;
        for (key, value) in contents(6) {
            assert_eq!(tables.get(&[&[space], &key[..]].concat())?, Some(value));
        }
        let pairs = tables.range(&[space], &[0xff]);
        pairs.map(|pair| pair.map(|(key, value)| (key.slice(1..), value))).collect()
    };
    assert_eq!(read_all(), Ok(contents(6)));
    let flipped = (0..whole.len()).map(|at| {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x80 >> (at % 3 * 3);
        bytes
    });
    let cut = (0..whole.len()).step_by(50).map(|end| whole[..end].to_vec());
    for (case, bytes) in flipped.chain(cut).enumerate() {
        fs::write(folder.path().join(table), bytes).unwrap();
        match read_all() {
            Ok(found) => assert_eq!(found, contents(6), "case {case}"),
            Err(cause) => assert!(matches!(cause, Cause::Damaged(_)), "case {case}: {cause}"),
        }
    }
}

#[tokio::test]
async fn the_files_of_another_store_are_noticed() {
    let ours = Image::of(2, 1).await;
    let theirs = Image::of(6, 1).await;
    for part in [MARK, TREE, "log"] {
        let mut mixed = ours.clone();
        mixed.files.retain(|file, _| !file.starts_with(part));
        mixed.files.extend(theirs.files.clone().into_iter().filter(|it| it.0.starts_with(part)));
        assert_eq!(mixed.recover().await, None, "{part}");
    }
}

#[tokio::test]
async fn damaged_data_is_kept_as_found_and_its_loss_is_remembered() {
    let mut image = Image::of(6, 0).await;
    let middle = image.frame_ends()[3] - 20;
    image.file(SEGMENT)[middle] ^= 1;
    let folder = image.lay_out();

    let id = append(folder.path(), 0..1).await;
    // The mark has the generation of the start that found the damage.
    for (file, bytes) in image.files.iter().filter(|it| !it.1.is_empty() && it.0 != Path::new(MARK))
    {
        assert_eq!(&fs::read(folder.path().join("damaged-1").join(file)).unwrap(), bytes);
    }
    let store = open(folder.path());
    assert!(store.replaces_lost_data());
    assert_eq!((store.id(), everything(&store)), (id, contents(1)));
    store.close().await;

    fs::remove_dir_all(folder.path().join(TREE)).unwrap();
    assert_ne!(open(folder.path()).id(), id);
    assert!(folder.path().join("damaged-1").join(SEGMENT).exists());
    assert!(folder.path().join("damaged-2").join(MARK).exists());
}

#[tokio::test]
async fn damage_before_a_later_segment_is_no_torn_tail_even_where_the_mark_lags() {
    let folder = tempfile::tempdir().unwrap();
    let id = append(folder.path(), 0..0).await;
    let old_mark = fs::read(folder.path().join(MARK)).unwrap();
    append(folder.path(), 0..3).await;
    let (segment, at) = super::running::find_in_log(folder.path(), &[3; 30]);
    append(folder.path(), 3..6).await;
    super::running::flip(&segment, at);
    fs::write(folder.path().join(MARK), old_mark).unwrap();

    let (found, damage) = super::salvage::salvage(folder.path()).await;
    assert_eq!((found.len(), damage.findings.len()), (contents(6).len() - 1, 1));
    assert_eq!(Image::read(folder.path(), id).recover().await, None);
}
