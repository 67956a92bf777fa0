//! A cached value as callers see it, and its version.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::ids::Term;

/// Leaves room in one message for the batch that a value is copied with.
pub(super) const VALUE_BYTES_MAX: usize = 8 * 1024 * 1024;

/// A value and its version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The bytes that were stored.
    pub value: Bytes,
    /// For [`Cache::compare_and_set`](super::Cache::compare_and_set).
    pub version: Version,
}

/// Names one write. A key never has the same version twice, not even after a crash has undone a
/// write, and its later versions are greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub(super) term: Term,
    pub(super) sequence: u64,
}

#[cfg(test)]
impl Version {
    pub(super) const FIRST: Self = Self { term: Term(1), sequence: 1 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.term, self.sequence)
    }
}
