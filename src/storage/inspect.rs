//! Checks fjall's files (its disk format 3) before fjall opens them, and changes none.
//!
//! fjall's own recovery cannot be left to judge. It verifies neither its manifests nor the sequence
//! numbers in its journal; it deletes what a damaged manifest does not name; it cuts a journal at
//! some damage, and refuses to open at a hole in the unsynced tail, which a loss of power leaves.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{
    engine::Stamp,
    error::Cause,
    folder::{missing_is_damage, read_expected},
};

const MAGIC: [u8; 4] = *b"FJL\x03";

/// fjall's catalogue, and our one keyspace.
const TREES: [&str; 2] = ["keyspaces/0", "keyspaces/1"];

/// Few system calls, and still within the processor's cache.
const READ_BYTES: usize = 256 * 1024;

/// Between two commits, only flushes and compactions take sequence numbers, one each.
const SEQUENCE_GAP_MAX: u64 = 1 << 20;

/// The unbroken run of commits in the journals.
#[derive(Default)]
pub(super) struct Journals {
    pub(super) first: Option<Stamp>,
    pub(super) last: Option<Stamp>,
    last_sequence: u64,
    /// The newest journal and the end of its last whole commit, if anything but zeros follows.
    pub(super) torn_tail: Option<(PathBuf, u64)>,
}

pub(super) fn inspect(store: &Path) -> Result<Journals, Cause> {
    let version = store.join("version");
    if read_expected(&version)? != MAGIC {
        return Err(damaged(&version, "is not as it was written"));
    }
    for tree in TREES {
        check_tree(&store.join(tree))?;
    }
    read_journals(store)
}

fn damaged(path: &Path, how: &str) -> Cause {
    Cause::Damaged(format!("{path:?} {how}"))
}

/// `current` holds the manifest's number and checksum; the manifest, those of each table.
fn check_tree(tree: &Path) -> Result<(), Cause> {
    let current = tree.join("current");
    let pointer = read_expected(&current)?;
    let (number, checksum) =
        read_pointer(&mut &pointer[..]).map_err(|_| damaged(&current, "is cut short"))?;
    let manifest = tree.join(format!("v{number}"));
    if xxh3_128(&read_expected(&manifest)?) != checksum {
        return Err(damaged(&manifest, "fails its checksum"));
    }
    for (number, checksum) in tables_of(&manifest)? {
        let table = tree.join(format!("tables/{number}"));
        let file = File::open(&table).map_err(|error| missing_is_damage(&table, error))?;
        let mut hasher = Xxh3::new();
        hash(&mut BufReader::with_capacity(READ_BYTES, file), u64::MAX, &mut hasher)?;
        if hasher.digest128() != checksum {
            return Err(damaged(&table, "fails its checksum"));
        }
    }
    Ok(())
}

fn read_pointer(from: &mut impl Read) -> io::Result<(u64, u128)> {
    Ok((u64::from_le_bytes(take(from)?), u128::from_le_bytes(take(from)?)))
}

fn tables_of(manifest: &Path) -> io::Result<Vec<(u64, u128)>> {
    let archive = sfa::Reader::new(manifest).map_err(|error| match error {
        sfa::Error::Io(error) => error,
        other => io::Error::other(other),
    })?;
    let section = archive.toc().section(b"tables");
    let section = section.ok_or_else(|| io::Error::other("a manifest has an unknown layout"))?;
    let from = &mut section.buf_reader(manifest)?;
    let mut tables = Vec::new();
    let [levels] = take(from)?;
    for _ in 0..levels {
        let [runs] = take(from)?;
        for _ in 0..runs {
            for _ in 0..u32::from_le_bytes(take(from)?) {
                let number = u64::from_le_bytes(take(from)?);
                let [_checksum_kind] = take(from)?;
                tables.push((number, u128::from_le_bytes(take(from)?)));
                let _sequence: [u8; 8] = take(from)?;
            }
        }
    }
    Ok(tables)
}

fn read_journals(store: &Path) -> Result<Journals, Cause> {
    let mut files = Vec::new();
    for entry in fs::read_dir(store)? {
        let path = entry?.path();
        let number = || path.file_name()?.to_str()?.strip_suffix(".jnl")?.parse::<u64>().ok();
        files.extend(number().map(|number| (number, path.clone())));
    }
    if files.is_empty() {
        return Err(damaged(store, "has no journal"));
    }
    files.sort();

    let mut journals = Journals::default();
    for (_, path) in files {
        // A journal is synced before the next is begun, so only the newest can be torn.
        if let Some((earlier, end)) = &journals.torn_tail {
            return Err(damaged(earlier, &format!("is unreadable from byte {end}")));
        }
        let mut file = BufReader::with_capacity(READ_BYTES, File::open(&path)?);
        let mut end = 0;
        loop {
            match read_commit(&mut file) {
                Ok(Some((sequence, stamp))) if journals.extend(sequence, stamp) => {}
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error.into()),
                _ => break,
            }
            end = file.stream_position()?;
        }
        file.seek(SeekFrom::Start(end))?;
        if !only_zeros(&mut file)? {
            journals.torn_tail = Some((path, end));
        }
    }
    Ok(journals)
}

impl Journals {
    /// Takes in the commit, if it is the next.
    fn extend(&mut self, sequence: u64, stamp: Stamp) -> bool {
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

/// The sequence number and stamp of the commit at the reader's position, if it is intact.
fn read_commit(from: &mut impl BufRead) -> io::Result<Option<(u64, Stamp)>> {
    const START: u8 = 1;
    const ITEM: u8 = 2;
    const END: u8 = 3;

    if take(from)? != [START] {
        return Ok(None);
    }
    let items = u32::from_le_bytes(take(from)?);
    let sequence = u64::from_le_bytes(take(from)?);
    let mut hasher = Xxh3::new();
    let mut stamp = None;
    for item in 0..items {
        // Tag, kind, compression, keyspace (8), and the sizes of key (2), value (4), stored value (4).
        let header: [u8; 21] = take(from)?;
        let [ITEM, .., k0, k1, _, _, _, _, v0, v1, v2, v3] = header else { return Ok(None) };
        hasher.update(&header);
        if item == 0 {
            let pair: [u8; Stamp::KEY.len() + Stamp::BYTES] = take(from)?;
            hasher.update(&pair);
            stamp = Stamp::from_bytes(&pair[Stamp::KEY.len()..]);
        } else {
            let key = u64::from(u16::from_le_bytes([k0, k1]));
            hash(from, key + u64::from(u32::from_le_bytes([v0, v1, v2, v3])), &mut hasher)?;
        }
    }
    let intact = take(from)? == [END]
        && take(from)? == hasher.digest().to_le_bytes()
        && take(from)? == MAGIC;
    Ok(stamp.filter(|_| intact).map(|stamp| (sequence, stamp)))
}

fn take<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes)?;
    Ok(bytes)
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
