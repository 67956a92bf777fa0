//! Names and numbers that identify things in a cluster.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// Names travel in every handshake and in gossip, which must stay small.
const NAME_BYTES_MAX: usize = 128;

/// The operator's name for a node, unique in its cluster.
///
/// A name has 1 to 128 bytes, and neither white space nor control characters, so it is safe to
/// print in a table or a log line.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(Arc<str>);

/// Why a text is no [`NodeName`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is no node name: use 1 to {NAME_BYTES_MAX} bytes without spaces or control characters"
)]
pub struct InvalidName(String);

impl NodeName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for NodeName {
    type Err = InvalidName;

    fn from_str(name: &str) -> Result<Self, InvalidName> {
        let printable = !name.chars().any(|c| c.is_whitespace() || c.is_control());
        if printable && (1..=NAME_BYTES_MAX).contains(&name.len()) {
            Ok(Self(name.into()))
        } else {
            Err(InvalidName(name.chars().take(NAME_BYTES_MAX + 1).collect()))
        }
    }
}

impl TryFrom<String> for NodeName {
    type Error = InvalidName;

    fn try_from(name: String) -> Result<Self, InvalidName> {
        name.parse()
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

macro_rules! number {
    ($(#[$doc:meta])* $vis:vis $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(
            Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[serde(transparent)]
        $vis struct $name(pub(crate) $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!($format, self.0))
            }
        }
    };
}

number! {
    /// A shard's number, from 0 to one less than the cluster's shard count.
    pub ShardId(u16), "{}"
}
number! {
    /// Drawn at random when a cluster is founded; tells apart clusters of the same name.
    pub(crate) ClusterId(u64), "{:016x}"
}

/// A restored cluster's id begins with the half that its parent's ends with. So every node can tell
/// which cluster has replaced its own, and errs once in four billion pairs.
impl ClusterId {
    pub(crate) fn restored(self, random: u64) -> Self {
        Self(self.0 << 32 | random >> 32)
    }

    pub(crate) fn is_restored_from(self, parent: Self) -> bool {
        self.0 >> 32 == parent.0 & u64::from(u32::MAX)
    }
}

number! {
    /// Drawn at random when a data folder is made; a wiped node comes back with another.
    pub(crate) StoreId(u64), "{:016x}"
}
number! {
    /// Rises at every start of a node; tells its incarnations apart.
    pub(crate) Generation(u64), "{}"
}
number! {
    /// One replica of one shard. A shard never uses an id twice.
    pub(crate) ReplicaId(u64), "{}"
}
number! {
    /// A Raft term. A shard has at most one leader, and so one lease, in a term.
    pub(crate) Term(u64), "{}"
}

impl ShardId {
    /// The shard that holds the roster. No key maps to it.
    pub(crate) const CONTROL: Self = Self(u16::MAX);

    /// The shard's number.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_printable_and_short() {
        for good in ["a", "eu-1.shop", "nœud"] {
            assert_eq!(good.parse::<NodeName>().unwrap().as_str(), good);
        }
        for bad in ["", "a b", "a\n", "\u{1b}[0m", &"x".repeat(129)] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn decoding_checks_a_name_too() {
        assert!(serde_json::from_str::<NodeName>(r#""a\nb""#).is_err());
    }
}
