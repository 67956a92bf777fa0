//! Brings a folder of format 1 to the present one.
//!
//! Format 1 is a database of fjall's, in `store/`: the same tree as today's, and journals of the
//! commits that its tables may lack. The journals become one more table, and the tree is moved to
//! its place. Entries of the shards' logs stay in the tables until they are released.
//!
//! Each step is atomic and durable, and the next start goes on after the last that was taken.

pub(super) mod journal;

use std::{fs, path::Path};

use self::journal::{CommitStamp, Journals};
use super::{
    Cause,
    changes::Changes,
    folder::{FORMAT, Folder, FormatMarker, LOG, TREE, free_bytes, sync_folder, unless_missing},
    folder_disk::SEGMENT_BYTES,
    inspect::{HASHED_BYTES, inspect},
    mark::Mark,
    stamp::Stamp,
    tree::Tree,
};

pub(super) const STORE: &str = "store";

/// Within the store.
pub(super) const OLD_TREE: &str = "keyspaces/1";

/// Returns the folder's marker from now on. A folder that is damaged, or whose disk lacks the room,
/// is left as the earlier release can open it.
pub(super) fn migrate(
    folder: &Folder,
    marker: FormatMarker,
    mark: Mark,
) -> Result<FormatMarker, Cause> {
    let upgraded = FormatMarker { format: FORMAT, ..marker };
    let store = folder.join(STORE);
    let has_tree = folder.join(TREE).try_exists()?;
    if has_tree && marker.format == 1 {
        return Err(Cause::TwoFormats);
    } else if !has_tree && (marker.format == 1 || store.try_exists()?) {
        let old_tree = store.join(OLD_TREE);
        inspect(&old_tree, HASHED_BYTES)?;
        let tree = Tree::open(&old_tree)?;
        let stamp = tree.view().get(&Stamp::KEY)?;
        if stamp.as_ref().and_then(|it| Stamp::from_bytes(it)).is_none() {
            let journals = Journals::read(&store)?;
            let flushed = stamp.and_then(|it| CommitStamp::from_bytes(&it));
            let commits = journals.check(flushed, tree.highest_sequence(), mark)?;
            check_room(journals.bytes(), free_bytes(folder.path()))?;
            tracing::info!(
                folder = ?folder.path(),
                journal_bytes = journals.bytes(),
                "migrating the data folder from format 1; an earlier release will not open it again"
            );
            folder.write_marker(upgraded)?;
            flush_journals(&tree, &journals, mark, commits)?;
            tracing::info!("migrating the data folder: the journals have become a table");
        }
        drop(tree);
        sync_folder(&old_tree)?;
        move_tree(folder, &old_tree)?;
        tracing::info!("the data folder is migrated to format {FORMAT}");
    }
    // A process that was killed may have renamed the tree, or its manifest, and not synced that.
    unless_missing(sync_folder(&folder.join(TREE)))?;
    sync_folder(folder.path())?;
    unless_missing(fs::remove_dir_all(store))?;
    Ok(upgraded)
}

/// A table is smaller than the journals that it is made of. The log then needs a segment and a spare.
pub(super) fn check_room(journal_bytes: u64, free_bytes: u64) -> Result<(), Cause> {
    let needed = journal_bytes + 3 * SEGMENT_BYTES as u64;
    if free_bytes >= needed {
        return Ok(());
    }
    Err(Cause::DiskFull(format!(
        "its migration from format 1 needs {needed} bytes, {free_bytes} are free, and nothing has \
         been changed"
    )))
}

fn flush_journals(tree: &Tree, journals: &Journals, mark: Mark, commits: u64) -> Result<(), Cause> {
    let flushed = tree.highest_sequence();
    let mut changes = Changes::default();
    journals.replay(flushed, &mut |(key, value)| {
        changes.push(key[0], &[&key[1..]], value.as_ref().map(std::slice::from_ref));
    })?;
    // Frames are numbered on from the commits, so the mark stays true.
    let stamp = Stamp::before_log(mark.id, commits.max(flushed.unwrap_or(0)) + 1);
    changes.push(Stamp::KEY[0], &[], Some(&[&stamp.bytes()]));
    tree.write(stamp.frame, &mut changes.sorted().iter())
}

fn move_tree(folder: &Folder, old_tree: &Path) -> Result<(), Cause> {
    fs::create_dir_all(folder.join(LOG))?;
    sync_folder(folder.path())?;
    fs::rename(old_tree, folder.join(TREE))?;
    old_tree.parent().into_iter().chain([folder.path()]).try_for_each(sync_folder)?;
    Ok(())
}
