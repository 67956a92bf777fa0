//! The archive's bytes. Numbers are big-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 12, 4 | `greenroom-ar`, and the version. No later version may move these. |
//! | 4, 4 | For each frame: the length of its body, and that number's complement |
//! | | The body: a [`Frame`] in CBOR |
//! | 8 | XXH3 of the body, seeded with the checksum before it, so frames cannot be rearranged |
//!
//! The frames are a header; for each shard, in rising order, its head and its pairs; and an end.

use std::{
    collections::BTreeMap,
    io::{ErrorKind, Read},
    time::SystemTime,
};

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::ArchiveError;
use crate::{
    codec::cbor,
    env::Env,
    ids::{ClusterId, NodeName, ShardId},
    shard::{Roster, Table, layout::Position, releases::Versions, state::Pairs},
};

const MAGIC: [u8; 12] = *b"greenroom-ar";

/// Raised when an older release would misread an archive.
const VERSION: u32 = 2;

/// A part, the largest value that a proposal can hold, and room to spare.
const FRAME_BYTES_MAX: u32 = 16 * 1024 * 1024;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) cluster_name: String,
    pub(crate) cluster: ClusterId,
    pub(crate) shards: u16,
    pub(crate) members: Vec<NodeName>,
    pub(crate) time_ms: u64,
    /// For a dump, the node whose replicas it holds. A backup holds every shard, as one cut.
    pub(crate) dump_of: Option<NodeName>,
    /// What a release must read to run on this data.
    #[serde(default)]
    pub(super) in_use: Versions,
    /// For a dump, what could not be read.
    #[serde(default)]
    pub(crate) damage: Vec<String>,
}

impl Header {
    pub(super) fn new(
        roster: &Roster,
        cluster_name: String,
        dump_of: Option<NodeName>,
        env: &dyn Env,
    ) -> Self {
        Self {
            cluster_name,
            cluster: roster.cluster,
            shards: roster.shard_count(),
            members: roster.members.keys().cloned().collect(),
            time_ms: time_ms(env),
            dump_of,
            in_use: roster.releases.in_use.clone(),
            damage: Vec::new(),
        }
    }
}

/// State that an actor handed over is for its very next activation, and stale for any other. No
/// node sends a call of this cluster to a restored one.
pub(super) fn is_archived(key: &[u8]) -> bool {
    ![Table::HandedOver, Table::Calls].iter().any(|table| key.first() == Some(&(*table as u8)))
}

pub(super) fn time_ms(env: &dyn Env) -> u64 {
    env.wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShardHead {
    pub(super) shard: ShardId,
    /// The last entry whose effect the pairs show.
    pub(super) position: Position,
    /// The highest term that the replica knew of.
    pub(super) term: u64,
    /// The replica was damaged, so some of its records may be missing or outdated.
    #[serde(default)]
    pub(crate) is_damaged: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Header(Header),
    Shard(ShardHead),
    Pairs(Pairs),
    End,
}

#[derive(Default)]
pub(super) struct Encoder {
    checksum: u64,
}

impl Encoder {
    pub(super) fn encode(&mut self, frame: &Frame) -> Bytes {
        let body = cbor::encode(frame).expect("a frame holds only plain data");
        self.checksum = xxh3_64_with_seed(&body, self.checksum);
        let mut bytes = Vec::with_capacity(body.len() + 32);
        if matches!(frame, Frame::Header(_)) {
            bytes.put_slice(&MAGIC);
            bytes.put_u32(VERSION);
        }
        bytes.put_u32(body.len() as u32);
        bytes.put_u32(!(body.len() as u32));
        bytes.put_slice(&body);
        bytes.put_u64(self.checksum);
        bytes.into()
    }
}

/// What an archive holds, or what has been read of it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Contents {
    pub(crate) header: Header,
    pub(crate) shards: BTreeMap<ShardId, ShardHead>,
    pub(crate) records: u64,
    pub(crate) bytes: u64,
    checksum: u64,
}

/// Reads all of an archive. `name` is for messages.
pub(crate) fn verify(name: &str, source: impl Read) -> Result<Contents, ArchiveError> {
    let mut reader = Reader::open(name, source)?;
    while reader.next_pairs()?.is_some() {}
    Ok(reader.contents)
}

pub(crate) struct Reader<'a, R> {
    frames: FrameReader<'a, R>,
    pub(super) contents: Contents,
}

impl<'a, R: Read> Reader<'a, R> {
    pub(crate) fn open(name: &'a str, source: R) -> Result<Self, ArchiveError> {
        let mut frames = FrameReader { name, source, offset: 0, checksum: 0 };
        for expected in MAGIC {
            if frames.array()? != [expected] {
                return Err(frames.unreadable("is no Greenroom archive"));
            }
        }
        match u32::from_be_bytes(frames.array()?) {
            1..=VERSION => {}
            0 => return Err(frames.corrupt("it has no version")),
            newer => {
                return Err(frames.unreadable(&format!(
                    "has format version {newer}, and this release reads up to version {VERSION}: \
                     run a newer release"
                )));
            }
        }
        match frames.next()? {
            Frame::Header(header) if (1..ShardId::CONTROL.0).contains(&header.shards) => {
                let shards = BTreeMap::new();
                let contents = Contents { header, shards, records: 0, bytes: 0, checksum: 0 };
                Ok(Self { frames, contents })
            }
            _ => Err(frames.corrupt("it has no header")),
        }
    }

    /// `None` at the end of an archive that is whole.
    pub(crate) fn next_pairs(&mut self) -> Result<Option<(ShardId, Pairs)>, ArchiveError> {
        let Self { frames, contents } = self;
        loop {
            let count = contents.header.shards;
            let current = contents.shards.keys().next_back();
            match (frames.next()?, current.copied()) {
                (Frame::Shard(head), current)
                    if head.shard.0 < count && Some(head.shard) > current =>
                {
                    contents.shards.insert(head.shard, head);
                }
                (Frame::Pairs(pairs), Some(shard)) => {
                    contents.records += pairs.len() as u64;
                    return Ok(Some((shard, pairs)));
                }
                (Frame::End, _)
                    if contents.header.dump_of.is_some()
                        || contents.shards.len() == usize::from(count) =>
                {
                    contents.bytes = frames.offset;
                    contents.checksum = frames.checksum;
                    return frames.end().map(|()| None);
                }
                _ => return Err(frames.corrupt("a part is missing or out of place")),
            }
        }
    }
}

struct FrameReader<'a, R> {
    name: &'a str,
    source: R,
    offset: u64,
    checksum: u64,
}

impl<R: Read> FrameReader<'_, R> {
    fn next(&mut self) -> Result<Frame, ArchiveError> {
        let length = u32::from_be_bytes(self.array()?);
        if !length != u32::from_be_bytes(self.array()?) || length > FRAME_BYTES_MAX {
            return Err(self.corrupt("a part has no valid length"));
        }
        let mut body = vec![0; length as usize];
        self.fill(&mut body)?;
        self.checksum = xxh3_64_with_seed(&body, self.checksum);
        if self.array()? != self.checksum.to_be_bytes() {
            return Err(self.corrupt("a part fails its checksum"));
        }
        cbor::decode(&body).map_err(|cause| self.corrupt(&cause.to_string()))
    }

    fn end(&mut self) -> Result<(), ArchiveError> {
        match self.array::<1>() {
            Ok(_) => Err(self.corrupt("more follows its end")),
            Err(ArchiveError::Unreadable(_)) => Ok(()),
            Err(other) => Err(other),
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], ArchiveError> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), ArchiveError> {
        self.source.read_exact(bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof if self.offset == 0 => self.unreadable("is empty"),
            ErrorKind::UnexpectedEof => self.unreadable("is truncated: its end is missing"),
            _ => ArchiveError::Io(format!("cannot read {:?}: {error}", self.name)),
        })?;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn corrupt(&self, how: &str) -> ArchiveError {
        self.unreadable(&format!("is corrupt before byte {}: {how}", self.offset))
    }

    fn unreadable(&self, how: &str) -> ArchiveError {
        ArchiveError::Unreadable(format!("{:?} {how}", self.name))
    }
}

impl ShardHead {
    /// Of two copies, the greater has every acknowledged write that the other had, by Raft's rule.
    pub(super) fn recency(&self) -> (u64, u64) {
        (self.position.term, self.position.index)
    }

    /// A damaged replica may have lost the record of its position.
    pub(crate) fn may_be_newer_than(&self, other: &Self) -> bool {
        self.recency() > other.recency()
            || self.position == Position::default() && !other.is_damaged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(shards: &[u16]) -> Vec<Bytes> {
        let header = Header {
            cluster_name: "shop".into(),
            cluster: ClusterId(7),
            shards: 2,
            members: Vec::new(),
            time_ms: 0,
            dump_of: None,
            in_use: Versions::new(),
            damage: Vec::new(),
        };
        let shards = shards.iter().flat_map(|&shard| {
            let head = ShardHead {
                shard: ShardId(shard),
                position: Position::default(),
                term: 3,
                is_damaged: false,
            };
            [Frame::Shard(head), Frame::Pairs(vec![("key".into(), "value".into())])]
        });
        let mut encoder = Encoder::default();
        let frames = [Frame::Header(header)].into_iter().chain(shards).chain([Frame::End]);
        frames.map(|frame| encoder.encode(&frame)).collect()
    }

    fn refusal(bytes: &[u8]) -> String {
        verify("file", bytes).unwrap_err().to_string()
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused_by_its_cause() {
        let whole = frames(&[0, 1]).concat();
        assert_eq!(verify("file", &whole[..]).unwrap().records, 2);
        assert!(refusal(&[]).contains("is empty"));
        for end in 1..whole.len() {
            assert!(refusal(&whole[..end]).contains("is truncated"), "{end}");
        }
        for (at, bit) in (0..whole.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut bytes = whole.clone();
            bytes[at] ^= 1 << bit;
            let cause = match (at, bit) {
                (..12, _) => "no Greenroom archive",
                (15, 1) | (16.., _) => "is corrupt",
                _ => "run a newer release",
            };
            assert!(refusal(&bytes).contains(cause), "{at}: {}", refusal(&bytes));
        }
    }

    #[test]
    fn parts_that_are_missing_repeated_or_added_are_refused() {
        let mut lacking = frames(&[0, 1]);
        lacking.remove(2);
        let doubled = [frames(&[0, 1]), frames(&[0, 1])].concat();
        for frames in [lacking, doubled, frames(&[0]), frames(&[0, 0, 1]), frames(&[0, 2])] {
            assert!(refusal(&frames.concat()).contains("is corrupt"));
        }
    }
}
