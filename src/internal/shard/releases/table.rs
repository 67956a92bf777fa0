//! The roster's record of the releases that members run, and of the formats that are in use.

use serde::{Deserialize, Serialize};

use super::{Versions, release::FormatSupport};
use crate::{collections::VecMap, ids::Generation, membership};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::shard) struct ReleaseTable {
    /// What the releases that members run can read, by its digest.
    #[serde(rename = "repertoires")]
    pub(super) supports: VecMap<u64, FormatSupport>,
    pub(in crate::shard) in_use: Versions,
}

/// The release that one run of a member's process has.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberRelease {
    pub(super) generation: Generation,
    pub(super) digest: u64,
}

impl MemberRelease {
    pub(in crate::shard) fn of(seen: &membership::Member) -> Option<Self> {
        let digest = FormatSupport::gossiped_digest(&seen.values)?;
        Some(Self { generation: seen.generation, digest })
    }
}
