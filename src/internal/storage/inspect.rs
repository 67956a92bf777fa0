//! Checks a tree's files before `lsm-tree` opens them, and changes none.
//!
//! Its own recovery cannot be left to judge: it does not verify its manifest, and deletes what a
//! damaged one does not name. It does verify every block of a table as it reads it, so tables need
//! not be hashed here.

use std::{fs::Metadata, path::Path};

use super::{error::Cause, table_file};

/// Only a hash of the whole file tells a table from a sound one that was put in its place. Such a
/// file has changed later than the others, so a start hashes this much of the latest: two tables.
pub(super) const HASHED_BYTES: u64 = 32 * 1024 * 1024;

pub(super) fn inspect(tree: &Path, hashed_bytes: u64) -> Result<(), Cause> {
    let mut tables = Vec::new();
    for table in table_file::listed_in(tree)? {
        table.check_contents()?;
        tables.push((last_change(&table.path.metadata()?), table));
    }
    crate::collections::sort_by_key(&mut tables, |(changed, _)| *changed);
    let mut hashed = 0;
    while let Some((_, latest)) = tables.pop().filter(|_| hashed < hashed_bytes) {
        hashed += latest.check()?;
    }
    Ok(())
}

/// When a file was last written, or given its name. No program can set this time back.
#[cfg(unix)]
pub(super) fn last_change(file: &Metadata) -> i128 {
    use std::os::unix::fs::MetadataExt;
    i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec())
}

#[cfg(not(unix))]
pub(super) fn last_change(file: &Metadata) -> i128 {
    let since_epoch =
        file.modified().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
    since_epoch.unwrap_or_default().as_nanos() as i128
}
