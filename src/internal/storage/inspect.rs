//! Checks fjall's files before fjall opens them, and changes none.
//!
//! fjall's own recovery cannot be left to judge. It verifies neither its manifests nor the sequence
//! numbers in its journal; it deletes what a damaged manifest does not name; it cuts a journal at
//! some damage, and refuses to open at a hole in the unsynced tail, which a loss of power leaves.
//!
//! It does verify every block of a table as it reads it, so tables need not be hashed here.

use std::{fs::Metadata, path::Path};

use super::{
    error::Cause,
    folder::{damaged, read_expected},
    journal::{self, Journals},
    table::{self, CATALOGUE, KEYSPACE, TableFile},
};

/// Only a hash of the whole file tells a table from a sound one that was put in its place. Such a
/// file has changed later than the others, so a start hashes this much of the latest: two tables.
pub(super) const HASHED_BYTES: u64 = 32 * 1024 * 1024;

pub(super) fn inspect(store: &Path, hashed_bytes: u64) -> Result<Journals, Cause> {
    check_catalogue(store)?;
    let mut tables = Vec::new();
    for table in table::listed_in(&store.join(KEYSPACE))? {
        table.check_contents()?;
        tables.push((last_change(&table.path.metadata()?), table));
    }
    crate::collections::sort_by_key(&mut tables, |(changed, _)| *changed);
    let mut hashed = 0;
    while let Some((_, latest)) = tables.pop().filter(|_| hashed < hashed_bytes) {
        hashed += latest.check()?;
    }
    Journals::read(store)
}

/// Checks the few small files in which fjall describes itself.
pub(super) fn check_catalogue(store: &Path) -> Result<(), Cause> {
    let version = store.join("version");
    if read_expected(&version)? != journal::MAGIC {
        return Err(damaged(&version, "is not as it was written"));
    }
    table::listed_in(&store.join(CATALOGUE))?
        .iter()
        .map(TableFile::check)
        .try_for_each(|it| it.map(drop))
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
