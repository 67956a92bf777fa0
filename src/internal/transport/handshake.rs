//! The first message in each direction, and the reasons to refuse a peer.
//!
//! The preamble never changes, and the body is CBOR, so that any two releases can at least tell
//! each other why they part.

use std::{io, net::SocketAddr};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::AsyncReadExt;

use super::identity::{Identity, Lane};
use crate::{
    codec::cbor,
    env::Stream,
    ids::{ClusterId, NodeName},
};

const MAGIC: [u8; 8] = *b"greenrm\0";

/// Begins the messages of the Noise handshake, which comes first if the dialer has a secret.
pub(super) const SEALED_MAGIC: [u8; 8] = *b"greenrm\x01";

const PREAMBLE_BYTES: usize = MAGIC.len() + 6;

/// The protocol versions that this release speaks.
pub(super) const VERSIONS: Versions = Versions { oldest: 2, newest: 2 };

/// What to do about a peer that speaks none of them.
pub(crate) const WAY_TO_UPGRADE: &str = "to upgrade: back up, stop all nodes, start the new release on all; a data folder that the new \
     one has opened is already upgraded, and the old one refuses it, but nothing is lost";

/// Several times the largest body, and all that a stranger can make us hold.
const BODY_BYTES_MAX: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Versions {
    pub(super) oldest: u16,
    pub(super) newest: u16,
}

impl Versions {
    /// The version that both ends then speak.
    pub(super) fn agree(self, other: Self) -> Option<u16> {
        let newest = self.newest.min(other.newest);
        (newest >= self.oldest.max(other.oldest)).then_some(newest)
    }
}

/// One end of a connection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub(crate) identity: Identity,
    pub(crate) cluster: Option<ClusterId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) from: PeerInfo,
    /// `None` for a probe, which opens no link.
    pub(super) wants: Option<LinkRequest>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct LinkRequest {
    pub(super) name: NodeName,
    pub(super) lane: Lane,
    /// Rises with each dial of one incarnation.
    pub(super) dial: u64,
}

pub(super) type HelloReply = Result<PeerInfo, DialRefusal>;

/// Why a node will not talk to a dialer. The texts read the same in the logs of both.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum DialRefusal {
    #[error(
        "no common protocol version: the dialer speaks {} to {}, the listener {} to {}; \
         {WAY_TO_UPGRADE}",
        dialer.oldest, dialer.newest, listener.oldest, listener.newest
    )]
    Version { dialer: Versions, listener: Versions },
    #[error("another cluster: the dialer's is named {dialer:?}, the listener's {listener:?}")]
    ClusterName { dialer: String, listener: String },
    #[error(
        "another cluster of the same name: the dialer's has id {dialer}, the listener's {listener}"
    )]
    ClusterId { dialer: ClusterId, listener: ClusterId },
    #[error("a fresh node talks only to the cluster of its seeds, and none has vouched for {0}")]
    Unvouched(ClusterId),
    #[error("the name {name:?} is in use by the live node at {holder}")]
    NameInUse { name: NodeName, holder: SocketAddr },
    #[error("the node at this address is {found:?}, not {expected:?}")]
    WrongNode { expected: NodeName, found: NodeName },
    #[error("the dialer has a newer link already")]
    Superseded,
    #[error("the listener has too many links")]
    Crowded,
    #[error("wrong cluster secret: the dialer's is none of those that the listener accepts")]
    WrongSecret,
    #[error("the listener requires a cluster secret, and the dialer uses none")]
    DialerUnsecured,
    #[error("the dialer uses a cluster secret, and the listener has none")]
    ListenerUnsecured,
}

/// Why a dial or a probe failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("{0}")]
    Refused(#[from] DialRefusal),
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("no answer in time")]
    TimedOut,
}

/// What both ends can judge alike. Only a fresh node knows which ids it trusts.
pub(super) fn check(
    dialer: &PeerInfo,
    listener: &PeerInfo,
    wants: Option<&LinkRequest>,
) -> Result<(), DialRefusal> {
    let from = &dialer.identity;
    let to = &listener.identity;
    if from.cluster_name != to.cluster_name {
        let dialer = from.cluster_name.clone();
        let listener = to.cluster_name.clone();
        return Err(DialRefusal::ClusterName { dialer, listener });
    }
    if let (Some(dialer), Some(listener)) = (dialer.cluster, listener.cluster)
        && dialer != listener
    {
        return Err(DialRefusal::ClusterId { dialer, listener });
    }
    if let Some(wanted) = wants.filter(|wanted| wanted.name != to.name) {
        return Err(DialRefusal::WrongNode {
            expected: wanted.name.clone(),
            found: to.name.clone(),
        });
    }
    if from.name == to.name && from != to {
        return Err(DialRefusal::NameInUse { name: to.name.clone(), holder: to.address });
    }
    Ok(())
}

pub(super) fn encode(versions: Versions, body: &impl Serialize) -> Vec<u8> {
    let body = cbor::encode(body).expect("a handshake holds only plain data");
    [&preamble(MAGIC, versions, body.len())[..], &body].concat()
}

pub(super) fn preamble(magic: [u8; 8], versions: Versions, length: usize) -> [u8; PREAMBLE_BYTES] {
    let numbers = [versions.oldest, versions.newest, length as u16].map(u16::to_le_bytes);
    let mut preamble = [0; PREAMBLE_BYTES];
    preamble[..magic.len()].copy_from_slice(&magic);
    preamble[magic.len()..].copy_from_slice(numbers.as_flattened());
    preamble
}

/// Reads exactly one handshake. The inner error is the sender's versions, if we share none.
pub(super) async fn read<T: DeserializeOwned>(
    stream: &mut Box<dyn Stream>,
) -> io::Result<Result<T, Versions>> {
    RawHandshake::read(stream).await?.decode()
}

/// A handshake whose body has not been looked at.
pub(super) struct RawHandshake {
    pub(super) preamble: [u8; PREAMBLE_BYTES],
    pub(super) body: Vec<u8>,
}

impl RawHandshake {
    pub(super) async fn read(stream: &mut Box<dyn Stream>) -> io::Result<Self> {
        let mut preamble = [0; PREAMBLE_BYTES];
        stream.read_exact(&mut preamble).await?;
        let [magic @ .., _, _, _, _, low, high] = preamble;
        if magic != MAGIC && magic != SEALED_MAGIC {
            return Err(invalid("the other end does not speak Greenroom's peer protocol"));
        }
        let length = u16::from_le_bytes([low, high]);
        if usize::from(length) > BODY_BYTES_MAX {
            return Err(invalid(format!("a handshake of {length} bytes, over {BODY_BYTES_MAX}")));
        }
        // Read even if it is of no use: closing with unread bytes could discard our refusal.
        let mut body = vec![0; length.into()];
        stream.read_exact(&mut body).await?;
        Ok(Self { preamble, body })
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.preamble.starts_with(&SEALED_MAGIC)
    }

    pub(super) fn versions(&self) -> Versions {
        let [.., a, b, c, d, _, _] = self.preamble;
        Versions { oldest: u16::from_le_bytes([a, b]), newest: u16::from_le_bytes([c, d]) }
    }

    pub(super) fn decode<T: DeserializeOwned>(&self) -> io::Result<Result<T, Versions>> {
        if self.is_sealed() {
            return Err(invalid("a key exchange out of turn"));
        }
        if VERSIONS.agree(self.versions()).is_none() {
            return Ok(Err(self.versions()));
        }
        let malformed = |cause| invalid(format!("a malformed handshake: {:?}", format!("{cause}")));
        cbor::decode(&self.body).map(Ok).map_err(malformed)
    }
}

pub(super) fn invalid(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.into())
}
