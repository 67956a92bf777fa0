//! The name of one job.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::Error;
use crate::{env::Env, ids::ShardId, placement};

/// The shard's number takes the bits above these.
const OWN_BITS: u32 = 112;

/// Names a job from its enqueueing to its end, through every attempt. As text it has 32
/// hexadecimal digits. Jobs that are enqueued under the same key on one queue have the same id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(u128);

impl JobId {
    pub(super) const FIRST: Self = Self(0);
    pub(super) const LAST: Self = Self(u128::MAX);

    pub(crate) fn new(shard: ShardId, bits: u128) -> Self {
        Self((u128::from(shard.0) << OWN_BITS) | (bits & ((1 << OWN_BITS) - 1)))
    }

    pub(super) fn random(shard: ShardId, env: &dyn Env) -> Self {
        Self::new(shard, (u128::from(env.random()) << 64) | u128::from(env.random()))
    }

    /// On the shard of an entity with that key, which is where a message under that key is sent.
    pub(super) fn keyed(queue: &str, key: &str, shards: u16) -> Self {
        let bits = xxh3_128_with_seed(key.as_bytes(), xxh3_64(queue.as_bytes()));
        Self::new(placement::shard_of(key.as_bytes(), shards), bits)
    }

    pub(crate) fn shard(self) -> ShardId {
        ShardId((self.0 >> OWN_BITS) as u16)
    }

    pub(super) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(super) fn to_key(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JobId({self})")
    }
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_plain = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(text, 16).ok().filter(|_| is_plain).map(Self).ok_or_else(|| {
            let shown: String = text.chars().take(40).collect();
            Error::Invalid(format!("{shown:?} is no job's id, which has 32 hexadecimal digits"))
        })
    }
}

impl Serialize for JobId {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for JobId {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_keeps_its_shard_and_reads_back_from_text() {
        let id = JobId::new(ShardId(0x0102), u128::MAX);
        assert_eq!(id.to_string(), format!("0102{}", "f".repeat(28)));
        assert_eq!((id.to_string().parse().ok(), id.shard()), (Some(id), ShardId(0x0102)));
        for bad in ["", "7", &format!("+{}", "0".repeat(31)), &"g".repeat(32)] {
            assert!(bad.parse::<JobId>().is_err(), "{bad:?}");
        }
    }

    /// Stored jobs are found by it, and outside systems have seen it.
    #[test]
    fn the_id_of_a_key_never_changes() {
        assert_eq!(
            JobId::keyed("mail", "invoice-17", 64).to_string(),
            "0036f47fd47cd4bbafb3ceed784ccb89"
        );
        assert_ne!(JobId::keyed("mail", "a", 64), JobId::keyed("post", "a", 64));
    }
}
