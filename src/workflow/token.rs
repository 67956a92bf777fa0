//! What an outside system needs to end an activity.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    Error,
    payload::{from_hex, to_hex},
};
use crate::{ids::ShardId, jobs::JobId};

/// Lets its holder end one activity, and nothing else. As text it has 64 hexadecimal digits, of
/// which 32 are a secret from the operating system's randomness.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token {
    pub(super) job: JobId,
    pub(super) secret: [u64; 2],
}

impl Token {
    /// That of its workflow.
    pub(crate) fn shard(self) -> ShardId {
        self.job.shard()
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.job, to_hex(self.secret.map(u64::to_be_bytes).as_flattened()))
    }
}

/// Leaves out the secret.
impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token({}…)", self.job)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let read = || {
            let (job, secret) = text.split_at_checked(32)?;
            let secret = u128::from_be_bytes(from_hex(secret)?.try_into().ok()?);
            Some(Self { job: job.parse().ok()?, secret: [(secret >> 64) as u64, secret as u64] })
        };
        read().ok_or_else(|| Error::Invalid("an activity's token has 64 hexadecimal digits".into()))
    }
}

impl Serialize for Token {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Token {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
