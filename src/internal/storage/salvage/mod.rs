//! Reads all that is intact in a data folder into a new store, and says what was not.
//!
//! `lsm-tree` is not asked: it changes what it opens, and gives up at the first damage. Each block
//! of a table and each frame of the log has a checksum of its own, so the others can be used.

mod log;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    ops::{Range, RangeInclusive},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    Batch, Error, Space, Store,
    error::Cause,
    folder::{DAMAGE_REPORT, FormatMarker, MARK, TREE, damaged, missing_is_damage},
    format_1::{
        OLD_TREE, STORE,
        journal::{self, CommitStamp},
    },
    mark::Mark,
    stamp::Stamp,
    table_file::{self, Block, KeyVersion},
};

/// Large enough that commits cost little beside their data.
const BATCH_BYTES: usize = 1024 * 1024;

/// What a bad sector costs.
const SECTOR_BYTES: usize = 4096;

/// Below and above every key with its space's number.
const LOWEST: Bytes = Bytes::new();
const HIGHEST: Bytes = Bytes::from_static(&[u8::MAX]);

/// What a salvage could not read.
#[derive(Debug, Default)]
pub(crate) struct Damage {
    /// For people.
    pub(crate) findings: Vec<String>,
    /// Keys, with their space's number, that may be missing, outdated or back from deletion.
    in_doubt: Vec<RangeInclusive<Bytes>>,
}

impl Damage {
    /// Whether any key from `from` up to and including `to` is in doubt.
    pub(crate) fn touches(&self, space: Space, from: &[u8], to: &[u8]) -> bool {
        let [from, to] = [from, to].map(|key| [&[space as u8], key].concat());
        self.in_doubt.iter().any(|keys| keys.start()[..] <= to[..] && from[..] <= keys.end()[..])
    }

    fn note(&mut self, cause: Cause) {
        self.findings.push(match cause {
            Cause::Damaged(how) | Cause::Io(how) => how,
            other => format!("the folder {other}"),
        });
    }

    /// A file that the disk does not give is a finding. What the operator can mend, such as a lack
    /// of permission, stays an error.
    fn unless_lost(&mut self, file: Result<Vec<u8>, Cause>) -> Result<Option<Vec<u8>>, Cause> {
        match file {
            Err(cause @ (Cause::Damaged(_) | Cause::Io(_))) => {
                self.doubt_everything(cause);
                Ok(None)
            }
            file => file.map(Some),
        }
    }

    fn doubt_everything(&mut self, cause: Cause) {
        self.note(cause);
        self.in_doubt.push(LOWEST..=HIGHEST);
    }
}

/// A source of records, in the order of their keys.
type Records = Box<dyn Iterator<Item = io::Result<KeyVersion>> + Send>;

/// Writes what the data `folder` holds into the empty store `into`. The folder is only read.
pub(crate) async fn salvage(folder: &Path, into: &dyn Store) -> Result<Damage, Error> {
    let mut damage = Damage::default();
    let sources = sources(folder, &mut damage).map_err(|cause| Error::new(folder, cause))?;
    let mut batch = Batch::default();
    for record in newest(sources) {
        let KeyVersion { key, value, .. } = record.map_err(|error| Error::new(folder, error))?;
        if let Some(((space, key), value)) = Space::split(&key).zip(value) {
            batch.put(space, key, value);
        }
        if batch.bytes() > BATCH_BYTES {
            into.write(std::mem::take(&mut batch)).await?;
        }
    }
    into.write(batch).await?;
    Ok(damage)
}

fn sources(folder: &Path, damage: &mut Damage) -> Result<Vec<Records>, Cause> {
    let marker = match FormatMarker::read(folder) {
        Err(newer @ Cause::NewerFormat { .. }) => return Err(newer),
        marker => marker.map_err(|cause| damage.note(cause)).ok(),
    };
    if let Ok(finding) = fs::read_to_string(folder.join(DAMAGE_REPORT)) {
        damage.findings.push(format!("the node stopped because {finding}"));
    }
    let mark = Mark::read(&folder.join(MARK)).map_err(|cause| damage.note(cause)).ok();
    let store = folder.join(STORE);
    let is_old = !folder.join(TREE).exists() && store.exists();
    let tree = if is_old { store.join(OLD_TREE) } else { folder.join(TREE) };
    let mut tables = SalvagedTables::default();
    for (path, checksum) in list_tables(&tree, damage) {
        if let Some(bytes) = damage.unless_lost(read_around_errors(&path))? {
            tables.add(path, &bytes, checksum, damage);
        }
    }
    match (is_old, tables.stamp) {
        // Its migration was cut short when the tables had all.
        (true, Some(_)) => {}
        (true, None) => tables.sources.push(read_journals(&store, &tables, mark, damage)?),
        (false, stamp) => {
            let id = marker.map(|it| it.id).or(mark.map(|it| it.id)).or(stamp.map(|it| it.id));
            log::add_to(&mut tables, folder, id, mark, damage)?;
        }
    }
    Ok(tables.sources)
}

/// Each table with its checksum. Without a manifest, they are the files that there are.
fn list_tables(tree: &Path, damage: &mut Damage) -> Vec<(PathBuf, Option<u128>)> {
    match table_file::listed_in(tree) {
        Ok(tables) => tables.into_iter().map(|table| (table.path, Some(table.checksum))).collect(),
        Err(cause) => {
            damage.doubt_everything(cause);
            let files = fs::read_dir(tree.join("tables")).into_iter().flatten().flatten();
            files.map(|file| (file.path(), None)).filter(|(path, _)| path.is_file()).collect()
        }
    }
}

#[derive(Default)]
struct SalvagedTables {
    sources: Vec<Records>,
    /// The highest sequence number in any.
    flushed: Option<u64>,
    /// The latest among them.
    stamp: Option<Stamp>,
    /// In format 1, the commits that they hold.
    commits: u64,
}

impl SalvagedTables {
    /// Notes where the intact blocks are. They are read again later, since all tables together
    /// may not fit in memory.
    fn add(&mut self, path: PathBuf, bytes: &[u8], checksum: Option<u128>, damage: &mut Damage) {
        let mut intact: Vec<Range<usize>> = Vec::new();
        let mut holes = Vec::new();
        let mut last_key = LOWEST;
        let mut is_in_hole = false;
        let mut at = 0;
        let has_all_records = loop {
            let Some(rest) = bytes.get(at..).filter(|rest| !rest.is_empty()) else { break false };
            let Some(block) = Block::read(rest) else {
                is_in_hole = true;
                at += Block::size(rest).unwrap_or(1);
                continue;
            };
            let Some(records) = block.records else { break !is_in_hole };
            for record in &records {
                if std::mem::take(&mut is_in_hole) {
                    holes.push(last_key..=record.key.clone());
                }
                last_key = record.key.clone();
                self.count(record);
            }
            match intact.last_mut().filter(|run| run.end == at) {
                Some(run) => run.end += block.bytes,
                None => intact.push(at..at + block.bytes),
            }
            at += block.bytes;
        };
        if !has_all_records {
            holes.push(last_key..=HIGHEST);
        }
        if !holes.is_empty() {
            let places = holes.len();
            damage.findings.push(format!("{path:?} has lost records in {places} of its places"));
            damage.in_doubt.append(&mut holes);
        } else if checksum.is_some_and(|checksum| checksum != xxh3_128(bytes)) {
            // Either only its index is damaged, or it is another table.
            damage.doubt_everything(damaged(&path, "fails its checksum"));
        }
        self.sources.push(records_of(path, intact));
    }

    fn count(&mut self, record: &KeyVersion) {
        self.flushed = self.flushed.max(Some(record.sequence));
        let stamp = record.value.as_ref().filter(|_| record.key[..] == Stamp::KEY);
        if let Some(stamp) = stamp.and_then(|bytes| CommitStamp::from_bytes(bytes)) {
            self.commits = self.commits.max(stamp.commits);
        }
        let stamps = [self.stamp, stamp.and_then(|bytes| Stamp::from_bytes(bytes))];
        self.stamp = stamps.into_iter().flatten().max_by_key(|stamp| stamp.frame);
    }
}

/// The records in these runs of intact blocks. The file is opened for each block, since there may
/// be more tables than descriptors.
fn records_of(path: PathBuf, runs: Vec<Range<usize>>) -> Records {
    let mut runs = runs.into_iter().peekable();
    let mut next_block = move || {
        let Some(run) = runs.peek_mut() else { return Ok(None) };
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::Start(run.start as u64))?;
        let mut bytes = vec![0; Block::HEADER_BYTES];
        file.read_exact(&mut bytes)?;
        bytes.resize(Block::size(&bytes).unwrap_or(bytes.len()), 0);
        file.read_exact(&mut bytes[Block::HEADER_BYTES..])?;
        let changed = || io::Error::other(format!("{path:?} changed while it was read"));
        let records = Block::read(&bytes).and_then(|block| block.records).ok_or_else(changed)?;
        run.start += bytes.len();
        runs.next_if(|run| run.is_empty());
        Ok(Some(records))
    };
    let mut block = Vec::new().into_iter();
    Box::new(std::iter::from_fn(move || {
        if block.len() == 0 {
            block = match next_block() {
                Ok(records) => records?.into_iter(),
                Err(error) => return Some(Err(error)),
            };
        }
        block.next().map(Ok)
    }))
}

/// The records in the journals of format 1, which are bounded like those.
fn read_journals(
    store: &Path,
    tables: &SalvagedTables,
    mark: Option<Mark>,
    damage: &mut Damage,
) -> Result<Records, Cause> {
    let files = journal::list(store).map_err(|cause| damage.note(cause)).unwrap_or_default();
    let files: Result<Vec<_>, _> =
        files.iter().map(|(_, path)| damage.unless_lost(read_around_errors(path))).collect();
    let commits = files?.into_iter().flatten().flat_map(|it| journal::intact_commits(it.into()));
    let synced = mark.map(|mark| mark.synced);
    let mut records = BTreeMap::<Bytes, KeyVersion>::new();
    let mut last = 0;
    let mut is_unbroken = true;
    for (stamp, changes) in commits {
        let held = last.max(tables.commits);
        if stamp.commits > held + 1 && !stamp.follows(tables.flushed) {
            // A loss of power leaves holes in what was not synced, and so never acknowledged.
            if synced.is_some_and(|synced| held >= synced) {
                break;
            }
            let lost = format!("commits {} to {} cannot be read", held + 1, stamp.commits - 1);
            damage.doubt_everything(Cause::Damaged(lost));
        }
        is_unbroken &= stamp.commits == last + 1;
        last = stamp.commits;
        records.extend(changes.into_iter().map(|record| (record.key.clone(), record)));
    }
    // Where the tables are whole they know better: a later commit that is lost here may have
    // deleted the record, and a compaction may have dropped that deletion.
    records.retain(|key, record| {
        Some(record.sequence) > tables.flushed || damage.in_doubt.iter().any(|it| it.contains(key))
    });
    let held = last.max(tables.commits);
    match synced {
        // What is left is the store as it once was.
        Some(synced) if held < synced => {
            damage.findings.push(format!("the last {} synced commits are lost", synced - held));
        }
        Some(synced) if is_unbroken && last >= synced && !damage.in_doubt.is_empty() => {
            damage.in_doubt.clear();
            damage.findings.push("the journal still has every record, so none is lost".into());
        }
        _ => {}
    }
    Ok(Box::new(records.into_values().map(Ok)))
}

/// Merges the sources, and keeps the newest version of each key.
fn newest(mut sources: Vec<Records>) -> impl Iterator<Item = io::Result<KeyVersion>> {
    let mut heads = BinaryHeap::new();
    let mut to_advance: Vec<_> = (0..sources.len()).collect();
    let mut last_key = None;
    let mut next = move || loop {
        for source in to_advance.drain(..) {
            if let Some(KeyVersion { key, sequence, value }) = sources[source].next().transpose()? {
                heads.push((Reverse(key), sequence, source, value));
            }
        }
        let Some((Reverse(key), sequence, source, value)) = heads.pop() else { return Ok(None) };
        to_advance.push(source);
        if last_key.replace(key.clone()).is_none_or(|last| last != key) {
            return Ok(Some(KeyVersion { key, sequence, value }));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// A whole file, with zeros for the sectors that the disk cannot read.
fn read_around_errors(path: &Path) -> Result<Vec<u8>, Cause> {
    let mut file = File::open(path).map_err(|error| missing_is_damage(path, error))?;
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    if file.read_exact(&mut bytes).is_err() {
        for (index, sector) in bytes.chunks_mut(SECTOR_BYTES).enumerate() {
            file.seek(SeekFrom::Start((index * SECTOR_BYTES) as u64))?;
            if file.read_exact(sector).is_err() {
                sector.fill(0);
            }
        }
    }
    Ok(bytes)
}
