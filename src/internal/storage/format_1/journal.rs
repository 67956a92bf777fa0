//! Reads the journals of format 1, which are fjall's (its disk format 3).

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    ids::StoreId,
    storage::{
        Change,
        error::Cause,
        folder::{damaged, missing_is_damage},
        mark::Mark,
        stamp::Stamp,
        table_file::{KeyVersion, READ_BYTES, take},
    },
};

/// Ends every commit.
const MAGIC: [u8; 4] = *b"FJL\x03";

const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;

/// Tag, number of items (4) and sequence number (8).
const START_BYTES: usize = 13;

/// Tag, kind, compression, keyspace (8), and the sizes of key (2), value (4) and stored value (4).
const ITEM_HEADER_BYTES: usize = 21;

/// Between two commits, only flushes and compactions take sequence numbers, one each.
const SEQUENCE_GAP_MAX: u64 = 1 << 20;

/// The first pair of every commit, under the key of today's [`Stamp`]. It tells whether a commit is
/// missing.
#[derive(Debug, Clone, Copy)]
pub(in crate::storage) struct CommitStamp {
    id: StoreId,
    /// How many commits the store holds with this one.
    pub(in crate::storage) commits: u64,
    /// At most this commit's sequence number, and above that of the one before.
    sequence_min: u64,
    /// The same for the commit before.
    previous_sequence_min: u64,
}

impl CommitStamp {
    const BYTES: usize = 32;

    pub(in crate::storage) fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        (bytes.len() == Self::BYTES).then(|| Self {
            id: StoreId(bytes.get_u64()),
            commits: bytes.get_u64(),
            sequence_min: bytes.get_u64(),
            previous_sequence_min: bytes.get_u64(),
        })
    }

    /// Whether tables with sequence numbers up to `flushed` hold every commit before this one.
    pub(in crate::storage) fn follows(self, flushed: Option<u64>) -> bool {
        self.commits == 1 || flushed.is_some_and(|flushed| flushed >= self.previous_sequence_min)
    }
}

/// The unbroken run of commits in the journals.
#[derive(Default)]
pub(super) struct Journals {
    first: Option<CommitStamp>,
    last: Option<CommitStamp>,
    last_sequence: u64,
    /// Each journal, and the end of its last whole commit.
    ends: Vec<(PathBuf, u64)>,
}

/// The journals with their numbers, oldest first. There is at least one.
pub(in crate::storage) fn list(store: &Path) -> Result<Vec<(u64, PathBuf)>, Cause> {
    let mut files = Vec::new();
    for entry in fs::read_dir(store).map_err(|error| missing_is_damage(store, error))? {
        let path = entry?.path();
        let number = || path.file_name()?.to_str()?.strip_suffix(".jnl")?.parse::<u64>().ok();
        files.extend(number().map(|number| (number, path.clone())));
    }
    crate::collections::sort_by_key(&mut files, |(number, _)| *number);
    if files.is_empty() { Err(damaged(store, "has no journal")) } else { Ok(files) }
}

impl Journals {
    pub(super) fn read(store: &Path) -> Result<Self, Cause> {
        let mut journals = Self::default();
        for (_, path) in list(store)? {
            let mut file = BufReader::with_capacity(READ_BYTES, File::open(&path)?).take(u64::MAX);
            let mut end = 0;
            loop {
                match read_commit(&mut file) {
                    Ok(Some((sequence, stamp))) if journals.extend(sequence, stamp) => {}
                    Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                        return Err(error.into());
                    }
                    _ => break,
                }
                end = u64::MAX - file.limit();
            }
            journals.ends.push((path, end));
        }
        Ok(journals)
    }

    /// The size of the commits.
    pub(super) fn bytes(&self) -> u64 {
        self.ends.iter().map(|(_, end)| end).sum()
    }

    /// Fails unless these and the tables have all that `mark` says was synced, and returns how many
    /// commits they have. The tables have the stamp `flushed`, and sequence numbers up to `sequence`.
    pub(super) fn check(
        &self,
        flushed: Option<CommitStamp>,
        sequence: Option<u64>,
        mark: Mark,
    ) -> Result<u64, Cause> {
        // A journal is synced before the next is begun, so only the newest can be torn.
        for (path, end) in self.ends.iter().rev().skip(1) {
            let mut file = BufReader::with_capacity(READ_BYTES, File::open(path)?);
            file.seek(SeekFrom::Start(*end))?;
            if !only_zeros(&mut file)? {
                return Err(damaged(path, &format!("is unreadable from byte {end}")));
            }
        }
        let stamps = [flushed, self.last].into_iter().flatten();
        let commits = stamps.clone().map(|it| it.commits).max().unwrap_or(0);
        if stamps.clone().any(|it| it.id != mark.id) {
            Err(Cause::of_mixed_stores())
        } else if commits < mark.synced {
            Err(Cause::Damaged(format!("{commits} of {} synced commits are readable", mark.synced)))
        } else if self.first.is_some_and(|first| !first.follows(sequence)) {
            Err(Cause::Damaged("commits are missing between tables and journal".into()))
        } else {
            Ok(commits)
        }
    }

    /// Shows `change` what the commits have done since tables with sequence numbers up to `flushed`.
    pub(super) fn replay(
        &self,
        flushed: Option<u64>,
        change: &mut dyn FnMut(Change<'_>),
    ) -> Result<(), Cause> {
        for (path, end) in &self.ends {
            let mut bytes = Vec::with_capacity(*end as usize);
            File::open(path)?.take(*end).read_to_end(&mut bytes)?;
            // A commit that the tables have does the same again, as long as all later ones follow.
            let is_flushed = |last: CommitStamp| Some(last.sequence_min) <= flushed;
            if !self.last.is_some_and(is_flushed) {
                let records = intact_commits(bytes.into()).flat_map(|(_, records)| records);
                records.for_each(|record| change((&record.key, record.value.as_deref())));
            }
        }
        Ok(())
    }

    /// Takes in the commit, if it is the next.
    fn extend(&mut self, sequence: u64, stamp: CommitStamp) -> bool {
        let follows = self
            .last
            .is_none_or(|last| stamp.commits == last.commits + 1 && sequence > self.last_sequence);
        let plausible =
            (stamp.sequence_min..stamp.sequence_min + SEQUENCE_GAP_MAX).contains(&sequence);
        if follows && plausible {
            self.first.get_or_insert(stamp);
            self.last = Some(stamp);
            self.last_sequence = sequence;
        }
        follows && plausible
    }
}

/// Every commit in a journal's bytes that passes its checksum, whatever lies between them.
pub(in crate::storage) fn intact_commits(
    mut rest: Bytes,
) -> impl Iterator<Item = (CommitStamp, Vec<KeyVersion>)> {
    // A journal begins as 64 MiB of zeros, and a commit ends with none.
    let zeros = [0; 4096];
    let unused = rest.rchunks_exact(zeros.len()).take_while(|page| **page == zeros).count();
    rest.truncate(rest.len() - unused * zeros.len());
    std::iter::from_fn(move || {
        loop {
            rest.advance(rest.iter().position(|&byte| byte == START)?);
            let mut after = &rest[..];
            if let Ok(Some((_, stamp))) = read_commit(&mut after) {
                let commit = rest.split_to(rest.len() - after.len());
                return Some((stamp, records(commit, stamp)));
            }
            rest.advance(1);
        }
    })
}

/// fjall's checksum leaves out the sequence number, so the stamp's is used, which orders the same.
fn records(mut commit: Bytes, stamp: CommitStamp) -> Vec<KeyVersion> {
    commit.advance(START_BYTES);
    let mut records = Vec::new();
    while commit[0] == ITEM {
        let header = commit.split_to(ITEM_HEADER_BYTES);
        let (key_bytes, value_bytes) = sizes(&header);
        let key = commit.split_to(key_bytes as usize);
        let value =
            Some(commit.split_to(value_bytes as usize)).filter(|_| header[1] == KeyVersion::PUT);
        records.push(KeyVersion { key, sequence: stamp.sequence_min, value });
    }
    records
}

/// The sizes of an item's key and value.
fn sizes(header: &[u8]) -> (u64, u64) {
    ((&header[11..]).get_u16_le().into(), (&header[17..]).get_u32_le().into())
}

/// The sequence number and stamp of the commit at the reader's position, if it is intact.
fn read_commit(from: &mut impl BufRead) -> io::Result<Option<(u64, CommitStamp)>> {
    if take(from)? != [START] {
        return Ok(None);
    }
    let items = u32::from_le_bytes(take(from)?);
    let sequence = u64::from_le_bytes(take(from)?);
    let mut hasher = Xxh3::new();
    let mut stamp = None;
    for item in 0..items {
        let header: [u8; ITEM_HEADER_BYTES] = take(from)?;
        if header[0] != ITEM {
            return Ok(None);
        }
        hasher.update(&header);
        if item == 0 {
            let pair: [u8; Stamp::KEY.len() + CommitStamp::BYTES] = take(from)?;
            hasher.update(&pair);
            stamp = CommitStamp::from_bytes(&pair[Stamp::KEY.len()..]);
        } else {
            let (key_bytes, value_bytes) = sizes(&header);
            hash(from, key_bytes + value_bytes, &mut hasher)?;
        }
    }
    let intact = take(from)? == [END]
        && take(from)? == hasher.digest().to_le_bytes()
        && take(from)? == MAGIC;
    Ok(stamp.filter(|_| intact).map(|stamp| (sequence, stamp)))
}

/// Hashes the next `bytes`, or all that is left. It allocates nothing, whatever a size claims.
fn hash(from: &mut impl BufRead, bytes: u64, hasher: &mut Xxh3) -> io::Result<()> {
    let mut from = from.take(bytes);
    while let chunk @ [_, ..] = from.fill_buf()? {
        hasher.update(chunk);
        let read = chunk.len();
        from.consume(read);
    }
    Ok(())
}

fn only_zeros(from: &mut impl BufRead) -> io::Result<bool> {
    let zeros = vec![0; READ_BYTES];
    while let chunk @ [_, ..] = from.fill_buf()? {
        if !zeros.starts_with(chunk) {
            return Ok(false);
        }
        let read = chunk.len();
        from.consume(read);
    }
    Ok(true)
}
