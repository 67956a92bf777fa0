//! The frames that follow a handshake: a kind, a tag, a 16-bit length, and that many bytes.

use super::identity::LinkService;
use crate::{codec::Error, ids::ClusterId};

/// The largest message. It is held whole in memory at both ends.
pub(crate) const MESSAGE_BYTES_MAX: usize = 16 * 1024 * 1024;

/// Longer messages are cut up. At 1 Gbit/s a chunk delays other flows by a quarter millisecond.
pub(super) const CHUNK_BYTES_MAX: usize = 32 * 1024;

/// How many cut-up messages may be under way on a link, in one direction.
pub(super) const SLOTS: usize = 16;

/// Their total size: two of the largest messages still leave room for others.
pub(super) const REASSEMBLY_BYTES_MAX: usize = 3 * MESSAGE_BYTES_MAX;

pub(super) const HEADER_BYTES: usize = 4;

const PING: u8 = 0;
const WHOLE: u8 = 1;
const BEGIN: u8 = 2;
const CHUNK: u8 = 3;
const CLUSTER: u8 = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Ping,
    Whole(LinkService, &'a [u8]),
    /// Announces a message whose bytes follow as chunks of this slot.
    Begin {
        slot: u8,
        service: LinkService,
        length: u32,
    },
    Chunk {
        slot: u8,
        bytes: &'a [u8],
    },
    /// The sender's cluster, which it may not have had at the handshake.
    Cluster(ClusterId),
}

impl<'a> Frame<'a> {
    #[inline]
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, tag: u8, body: &[u8]| {
            debug_assert!(body.len() <= CHUNK_BYTES_MAX);
            let [low, high] = (body.len() as u16).to_le_bytes();
            out.extend_from_slice(&[kind, tag, low, high]);
            out.extend_from_slice(body);
        };
        match *self {
            Self::Ping => put(PING, 0, &[]),
            Self::Whole(service, bytes) => put(WHOLE, service as u8, bytes),
            Self::Begin { slot, service, length } => {
                let [a, b, c, d] = length.to_le_bytes();
                put(BEGIN, slot, &[service as u8, a, b, c, d]);
            }
            Self::Chunk { slot, bytes } => put(CHUNK, slot, bytes),
            Self::Cluster(cluster) => put(CLUSTER, 0, &cluster.0.to_le_bytes()),
        }
    }

    /// For a frame that has grown after it was written.
    #[inline]
    pub(super) fn set_length(header: &mut [u8], length: usize) {
        assert!(length <= CHUNK_BYTES_MAX);
        header[2..].copy_from_slice(&(length as u16).to_le_bytes());
    }

    /// The first frame of `bytes` and its size, or `None` if it has not all arrived.
    #[inline]
    pub(super) fn read(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Error> {
        let Some((&[kind, tag, low, high], rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let length = usize::from(u16::from_le_bytes([low, high]));
        if kind > CLUSTER {
            return Err(Error::new(format!("a frame of unknown kind {kind}")));
        }
        if length > CHUNK_BYTES_MAX {
            return Err(Error::new(format!(
                "a frame of {length} bytes, over the limit of {CHUNK_BYTES_MAX}"
            )));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let service = |byte: u8| {
            let service = LinkService::ALL.get(usize::from(byte)).copied();
            service.ok_or_else(|| Error::new(format!("unknown service {byte}")))
        };
        let frame = match (kind, body) {
            (WHOLE, _) => Self::Whole(service(tag)?, body),
            (CHUNK, _) => Self::Chunk { slot: tag, bytes: body },
            (PING, []) => Self::Ping,
            (BEGIN, &[byte, a, b, c, d]) => Self::Begin {
                slot: tag,
                service: service(byte)?,
                length: u32::from_le_bytes([a, b, c, d]),
            },
            (CLUSTER, _) if let Ok(id) = body.try_into() => {
                Self::Cluster(ClusterId(u64::from_le_bytes(id)))
            }
            _ => return Err(Error::new(format!("a frame of kind {kind} with {length} bytes"))),
        };
        Ok(Some((frame, HEADER_BYTES + length)))
    }
}
