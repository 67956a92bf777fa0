//! Reads fjall's journals (its disk format 3).

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use xxhash_rust::xxh3::Xxh3;

use super::{
    engine::CommitStamp,
    error::Cause,
    folder::{damaged, missing_is_damage},
    table::{KeyVersion, READ_BYTES, take},
};

/// Ends every commit, and is all that the file `version` holds.
pub(super) const MAGIC: [u8; 4] = *b"FJL\x03";

const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;

/// Tag, number of items (4) and sequence number (8).
const START_BYTES: usize = 13;

/// Tag, kind, compression, keyspace (8), and the sizes of key (2), value (4) and stored value (4).
const ITEM_HEADER_BYTES: usize = 21;

/// Between two commits, only flushes and compactions take sequence numbers, one each.
const SEQUENCE_GAP_MAX: u64 = 1 << 20;

/// The unbroken run of commits in the journals.
#[derive(Default)]
pub(super) struct Journals {
    pub(super) first: Option<CommitStamp>,
    pub(super) last: Option<CommitStamp>,
    last_sequence: u64,
    /// Each journal, and the end of its last whole commit.
    ends: Vec<(PathBuf, u64)>,
}

/// The journals with their numbers, oldest first. There is at least one.
pub(super) fn list(store: &Path) -> Result<Vec<(u64, PathBuf)>, Cause> {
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
            let file = match File::open(&path) {
                // A running store has just flushed it, and all before it.
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    journals = Self::default();
                    continue;
                }
                file => file?,
            };
            let mut file = BufReader::with_capacity(READ_BYTES, file).take(u64::MAX);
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

    /// The newest journal and the end of its last whole commit, if anything but zeros follows.
    pub(super) fn torn_tail(&self) -> Result<Option<(&Path, u64)>, Cause> {
        let mut torn: Option<(&Path, u64)> = None;
        for (path, end) in &self.ends {
            // A journal is synced before the next is begun, so only the newest can be torn.
            if let Some((earlier, end)) = torn {
                return Err(damaged(earlier, &format!("is unreadable from byte {end}")));
            }
            let mut file = BufReader::with_capacity(READ_BYTES, File::open(path)?);
            file.seek(SeekFrom::Start(*end))?;
            if !only_zeros(&mut file)? {
                torn = Some((path, *end));
            }
        }
        Ok(torn)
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
pub(super) fn intact_commits(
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
            let pair: [u8; CommitStamp::KEY.len() + CommitStamp::BYTES] = take(from)?;
            hasher.update(&pair);
            stamp = CommitStamp::from_bytes(&pair[CommitStamp::KEY.len()..]);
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
