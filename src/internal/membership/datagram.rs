//! The datagrams that carry chitchat's messages. chitchat trusts what it decodes, so nothing reaches it
//! that is damaged or meant for another cluster.
//!
//! chitchat fills a message up to UDP's limit, and many networks drop IP fragments, so a message
//! travels in our own fragments, each of which fits one packet.

use std::net::SocketAddr;

use bytes::{Buf, BufMut};
use lru::LruCache;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    ids::{ClusterId, Generation},
    transport::WAY_TO_UPGRADE,
};

const MAGIC: [u8; 4] = *b"grgs";
const VERSION: u8 = 2;
const HEADER_BYTES: usize = 36;
const CHECKSUM_BYTES: usize = 8;

/// Sealed or not. It fits the least MTU of IPv6, and is what QUIC expects of every path.
pub(super) const DATAGRAM_BYTES_MAX: usize = 1200;

/// What encryption adds to a datagram.
pub(super) const OVERHEAD_BYTES: usize = 86;

pub(super) const FRAGMENT_BYTES_MAX: usize =
    DATAGRAM_BYTES_MAX - OVERHEAD_BYTES - HEADER_BYTES - CHECKSUM_BYTES;

/// Enough for chitchat's largest message.
pub(super) const FRAGMENTS_MAX: usize = 65_507_usize.div_ceil(FRAGMENT_BYTES_MAX);

/// A message's fragments are sent back to back, so few are unfinished at once even when every node of a
/// large cluster writes to one that has just started. They take 4 MiB at most.
const UNFINISHED_MAX: usize = 64;

/// What every datagram says about the node that sent it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Sender {
    name_hash: u64,
    /// The one that it belongs to, or is about to join.
    pub(super) cluster: Option<ClusterId>,
    pub(super) generation: Generation,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Fragment<'a> {
    pub(super) sender: Sender,
    message: u32,
    index: u8,
    count: u8,
    bytes: &'a [u8],
}

/// Why a datagram was dropped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum DropReason {
    #[error("it is damaged, or not Greenroom's gossip")]
    Garbage,
    #[error("it has gossip version {0}, and this release speaks {VERSION}; {WAY_TO_UPGRADE}")]
    Version(u8),
    #[error("it comes from a cluster of another name")]
    ClusterName,
    #[error("it comes from another cluster of the same name: its id is {theirs}, ours {ours}")]
    ClusterId { theirs: ClusterId, ours: ClusterId },
    #[error("it comes from cluster {0}, which no seed of this fresh node has vouched for")]
    Unvouched(ClusterId),
    #[error("too many nodes started in the last minutes; is one restarting in a loop?")]
    Crowded,
    #[error("it is sealed with a wrong cluster secret, or was changed on its way")]
    WrongSecret,
    #[error("this node requires a cluster secret, and the sender uses none")]
    Unsecured,
    #[error("the sender uses a cluster secret, and this node has none")]
    Secured,
    #[error("it has arrived before")]
    Repeated,
}

impl Sender {
    pub(super) fn new(name: &str, cluster: Option<ClusterId>, generation: Generation) -> Self {
        Self { name_hash: xxh3_64(name.as_bytes()), cluster, generation }
    }

    /// The datagrams of this sender's `number`th message.
    pub(super) fn wrap(self, number: u32, message: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let count = message.len().div_ceil(FRAGMENT_BYTES_MAX);
        message.chunks(FRAGMENT_BYTES_MAX).enumerate().map(move |(index, fragment)| {
            let mut datagram = Vec::with_capacity(HEADER_BYTES + fragment.len() + CHECKSUM_BYTES);
            datagram.put_slice(&MAGIC);
            datagram.put_slice(&[VERSION, index as u8, count as u8, self.cluster.is_some().into()]);
            datagram.put_u64_le(self.name_hash);
            datagram.put_u64_le(self.cluster.map_or(0, |cluster| cluster.0));
            datagram.put_u64_le(self.generation.0);
            datagram.put_u32_le(number);
            datagram.put_slice(fragment);
            with_checksum(datagram)
        })
    }

    /// Checks a datagram that was sent to this node.
    pub(super) fn open(self, datagram: &[u8]) -> Result<Fragment<'_>, DropReason> {
        match datagram.strip_prefix(&MAGIC) {
            Some([VERSION, ..]) => {}
            Some(&[other, ..]) => return Err(DropReason::Version(other)),
            _ => return Err(DropReason::Garbage),
        }
        let (mut header, bytes) = checked(datagram)
            .and_then(|whole| whole.split_at_checked(HEADER_BYTES))
            .ok_or(DropReason::Garbage)?;
        header.advance(MAGIC.len() + 1);
        let index = header.get_u8();
        let count = header.get_u8();
        let has_cluster = header.get_u8();
        let sender = Self {
            name_hash: header.get_u64_le(),
            cluster: Some(ClusterId(header.get_u64_le())).filter(|_| has_cluster != 0),
            generation: Generation(header.get_u64_le()),
        };
        match (sender.cluster, self.cluster) {
            _ if index >= count || usize::from(count) > FRAGMENTS_MAX => Err(DropReason::Garbage),
            _ if bytes.len() > FRAGMENT_BYTES_MAX => Err(DropReason::Garbage),
            _ if sender.name_hash != self.name_hash => Err(DropReason::ClusterName),
            (Some(theirs), Some(ours)) if theirs != ours => {
                Err(DropReason::ClusterId { theirs, ours })
            }
            _ => Ok(Fragment { sender, message: header.get_u32_le(), index, count, bytes }),
        }
    }
}

/// Whether it claims to be one of these datagrams.
pub(super) fn is_gossip(datagram: &[u8]) -> bool {
    datagram.starts_with(&MAGIC)
}

/// A checksum stops accidents, which is all that a cluster without a secret can do.
fn with_checksum(mut datagram: Vec<u8>) -> Vec<u8> {
    datagram.put_u64_le(xxh3_64(&datagram));
    datagram
}

fn checked(datagram: &[u8]) -> Option<&[u8]> {
    let (whole, checksum) = datagram.split_last_chunk::<CHECKSUM_BYTES>()?;
    (xxh3_64(whole) == u64::from_le_bytes(*checksum)).then_some(whole)
}

/// Joins fragments, which may come in any order. A message that lost one is pushed out in time.
pub(super) struct Assembler {
    unfinished: LruCache<MessageId, Vec<Option<Vec<u8>>>>,
}

/// A message's source, its sender's generation, its number, and how many fragments it has.
type MessageId = (SocketAddr, Generation, u32, u8);

impl Default for Assembler {
    fn default() -> Self {
        Self { unfinished: LruCache::new(UNFINISHED_MAX.try_into().expect("it is not zero")) }
    }
}

impl Assembler {
    /// The whole message, if this was its last missing fragment.
    pub(super) fn add(&mut self, from: SocketAddr, fragment: &Fragment<'_>) -> Option<Vec<u8>> {
        let id = (from, fragment.sender.generation, fragment.message, fragment.count);
        let mut all = self.unfinished.pop(&id).unwrap_or_else(|| vec![None; fragment.count.into()]);
        all[usize::from(fragment.index)] = Some(fragment.bytes.into());
        if all.iter().all(Option::is_some) {
            return Some(all.into_iter().flatten().flatten().collect());
        }
        self.unfinished.put(id, all);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sender(name: &str, cluster: Option<u64>) -> Sender {
        Sender::new(name, cluster.map(ClusterId), Generation(3))
    }

    fn datagram(from: Sender) -> Vec<u8> {
        from.wrap(9, b"hello").next().unwrap()
    }

    #[test]
    fn no_damaged_or_shortened_datagram_is_opened() {
        let us = sender("shop", Some(1));
        let whole = datagram(us);
        assert_eq!(us.open(&whole).unwrap().bytes, b"hello");
        for position in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[position] ^= 4;
            assert!(us.open(&damaged).is_err(), "flipped at {position}");
            assert!(us.open(&whole[..position]).is_err(), "cut at {position}");
        }
    }

    #[test]
    fn only_our_cluster_and_fresh_nodes_are_heard() {
        let drop_reason = |ours, theirs| sender("shop", ours).open(&datagram(theirs)).err();
        assert_eq!(drop_reason(Some(1), sender("shop", None)), None);
        assert_eq!(drop_reason(None, sender("shop", Some(2))), None);
        assert_eq!(drop_reason(None, sender("bank", None)), Some(DropReason::ClusterName));
        let other = DropReason::ClusterId { theirs: ClusterId(0), ours: ClusterId(1) };
        assert_eq!(drop_reason(Some(1), sender("shop", Some(0))), Some(other));
        assert_eq!(sender("shop", None).open(b"grgs\x01"), Err(DropReason::Version(1)));
    }

    #[test]
    fn the_largest_message_is_joined_in_any_order_among_messages_that_lost_a_part() {
        let us = sender("shop", None);
        let from = "127.0.0.1:1".parse().unwrap();
        let message = b"0123456789".repeat(6_551);
        let mut assembler = Assembler::default();
        let mut add = |datagram: Vec<u8>| assembler.add(from, &us.open(&datagram).unwrap());
        for number in 0..100 {
            assert!(us.wrap(number, &message).skip(1).all(|datagram| add(datagram).is_none()));
        }
        let datagrams: Vec<_> = us.wrap(100, &message).collect();
        assert_eq!(datagrams.into_iter().rev().filter_map(add).collect::<Vec<_>>(), [message]);
        assert!(assembler.unfinished.len() <= UNFINISHED_MAX);
    }
}
