//! Reads the files of `lsm-tree`'s tables, and the manifests that list them (its disk format 3).
//!
//! A table is a row of blocks, those with records first, and then a table of contents and a
//! trailer. The manifest has a checksum of each whole table.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{
    error::Cause,
    folder::{damaged, missing_is_damage, read_expected},
};

/// Few system calls, and still within the processor's cache.
pub(super) const READ_BYTES: usize = 256 * 1024;

/// What reads that pass the system's cache must be aligned to.
const PAGE_BYTES: usize = 4096;

/// Magic (4), version, kind of checksum, and the contents' checksum (16), place (8) and size (8).
const TRAILER_BYTES: usize = 38;

/// A table of contents has a few entries of about 30 bytes.
const CONTENTS_BYTES_MAX: u64 = 4096;

/// A table's file, and what it must hash to.
pub(super) struct TableFile {
    pub(super) path: PathBuf,
    pub(super) checksum: u128,
}

/// The tables of a tree. Its file `current` holds the manifest's number and checksum.
pub(super) fn listed_in(tree: &Path) -> Result<Vec<TableFile>, Cause> {
    let current = tree.join("current");
    let mut pointer = Bytes::from(read_expected(&current)?);
    let (Ok(number), Ok(checksum)) = (pointer.try_get_u64_le(), pointer.try_get_u128_le()) else {
        return Err(damaged(&current, "is cut short"));
    };
    let manifest = tree.join(format!("v{number}"));
    if xxh3_128(&read_expected(&manifest)?) != checksum {
        return Err(damaged(&manifest, "fails its checksum"));
    }
    read_manifest(&manifest, tree).map_err(|error| missing_is_damage(&manifest, error))
}

fn read_manifest(manifest: &Path, tree: &Path) -> io::Result<Vec<TableFile>> {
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
                let path = tree.join(format!("tables/{}", u64::from_le_bytes(take(from)?)));
                let [_checksum_kind] = take(from)?;
                tables.push(TableFile { path, checksum: u128::from_le_bytes(take(from)?) });
                let _sequence: [u8; 8] = take(from)?;
            }
        }
    }
    Ok(tables)
}

impl TableFile {
    /// Hashes all of it, and returns its size. Where it can, it reads past the system's cache,
    /// which would hide what the disk holds, and lose hotter data for it.
    pub(super) fn check(&self) -> Result<u64, Cause> {
        let hashed = match open_uncached(&self.path).and_then(hash) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                File::open(&self.path).and_then(hash)
            }
            hashed => hashed,
        };
        match hashed.map_err(|error| missing_is_damage(&self.path, error))? {
            (checksum, bytes) if checksum == self.checksum => Ok(bytes),
            _ => Err(damaged(&self.path, "fails its checksum")),
        }
    }

    /// Checks the table of contents. `lsm-tree` allocates by a count in it before it verifies that, so
    /// one flipped bit there would abort the process.
    pub(super) fn check_contents(&self) -> Result<(), Cause> {
        let mut end = Vec::new();
        let mut read_end = || {
            let mut file = File::open(&self.path)?;
            let start = file.metadata()?.len().saturating_sub(CONTENTS_BYTES_MAX);
            file.seek(SeekFrom::Start(start))?;
            file.read_to_end(&mut end).map(|_| start)
        };
        let start = read_end().map_err(|error| missing_is_damage(&self.path, error))?;
        let is_intact = || {
            let (before, trailer) = end.split_last_chunk::<TRAILER_BYTES>()?;
            let mut trailer = trailer.strip_prefix(b"SFA!\x01\x00")?;
            let checksum = trailer.get_u128_le();
            let place = usize::try_from(trailer.get_u64_le().checked_sub(start)?).ok()?;
            (xxh3_128(before.get(place..)?) == checksum).then_some(())
        };
        is_intact().ok_or_else(|| damaged(&self.path, "has a damaged end"))
    }
}

fn open_uncached(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(
        &mut options,
        rustix::fs::OFlags::DIRECT.bits() as i32,
    );
    options.read(true).open(path)
}

/// A file's checksum and size.
fn hash(mut file: File) -> io::Result<(u128, u64)> {
    let mut buffer = vec![0; READ_BYTES + PAGE_BYTES];
    let aligned = buffer.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
    let buffer = &mut buffer[aligned..][..READ_BYTES];
    let size = file.metadata()?.len();
    let mut hasher = Xxh3::new();
    let mut hashed = 0;
    while hashed < size {
        match file.read(buffer) {
            Ok(0) => break,
            Ok(read) => {
                hasher.update(&buffer[..read]);
                hashed += read as u64;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok((hasher.digest128(), hashed))
}

pub(super) fn take<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// One version of a key. Of two, the one with the higher sequence number counts.
pub(super) struct KeyVersion {
    /// With its space's number in front.
    pub(super) key: Bytes,
    pub(super) sequence: u64,
    /// `None` if the key was deleted.
    pub(super) value: Option<Bytes>,
}

impl KeyVersion {
    /// The kind of a record that has a value.
    pub(super) const PUT: u8 = 0;
}

pub(super) struct Block {
    /// With its header.
    pub(super) bytes: usize,
    /// `None` for an index, a filter or the table's description.
    pub(super) records: Option<Vec<KeyVersion>>,
}

impl Block {
    const MAGIC: &[u8] = b"LSM\x03";

    /// Magic, kind, the body's checksum (16) and two sizes (4 each), and the header's checksum (4).
    pub(super) const HEADER_BYTES: usize = 33;

    /// The size of the block that `bytes` begin with, if its header is intact.
    pub(super) fn size(bytes: &[u8]) -> Option<usize> {
        let header = bytes.get(..Self::HEADER_BYTES).filter(|it| it.starts_with(Self::MAGIC))?;
        let (fields, mut checksum) = header.split_at(Self::HEADER_BYTES - 4);
        let body_bytes = (&fields[21..]).get_u32_le() as usize;
        (xxh3_128(fields) as u32 == checksum.get_u32_le()).then_some(header.len() + body_bytes)
    }

    /// The block that `bytes` begin with, if it is intact.
    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        const HOLDS_RECORDS: u8 = 0;
        let block = bytes.get(..Self::size(bytes)?)?;
        let (mut header, body) = block.split_at(Self::HEADER_BYTES);
        header.advance(Self::MAGIC.len());
        let kind = header.get_u8();
        if xxh3_128(body) != header.get_u128_le() {
            return None;
        }
        let records = match kind {
            HOLDS_RECORDS => Some(read_records(Bytes::copy_from_slice(body))?),
            _ => None,
        };
        Some(Self { bytes: block.len(), records })
    }
}

/// Every few records have a whole key. Those between share a prefix with the last such one.
fn read_records(mut body: Bytes) -> Option<Vec<KeyVersion>> {
    /// It begins with the interval of whole keys, and ends with the number of records.
    const BLOCK_TRAILER_BYTES: usize = 31;
    let trailer = body.last_chunk::<BLOCK_TRAILER_BYTES>()?;
    let interval = u32::from(trailer[0]);
    let count = u32::from_le_bytes(*trailer.last_chunk()?);
    let mut whole_key = Bytes::new();
    let mut records = Vec::new();
    for index in 0..count {
        let kind = body.try_get_u8().ok()?;
        let sequence = varint(&mut body)?;
        let key = if index.is_multiple_of(interval) {
            whole_key = sized(&mut body)?;
            whole_key.clone()
        } else {
            let shared = whole_key.get(..varint(&mut body)? as usize)?;
            [shared, &sized(&mut body)?].concat().into()
        };
        let value = if kind == KeyVersion::PUT { Some(sized(&mut body)?) } else { None };
        records.push(KeyVersion { key, sequence, value });
    }
    Some(records)
}

/// Bytes that follow their number.
fn sized(from: &mut Bytes) -> Option<Bytes> {
    let size = varint(from)? as usize;
    (size <= from.len()).then(|| from.split_to(size))
}

/// Seven bits a byte, the lowest first.
fn varint(from: &mut Bytes) -> Option<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = from.try_get_u8().ok()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
