//! The checks that the sections share.

use std::{fmt::Debug, ops::RangeInclusive};

use super::error::Invalid;

pub(super) const MIB: u64 = 1024 * 1024;

/// Zones and regions travel in gossip and in the roster.
const LABEL_BYTES_MAX: usize = 128;

pub(super) fn invalid(
    key: &'static str,
    problem: impl Into<String>,
    suggestion: impl Into<String>,
) -> Result<(), Invalid> {
    Err(Invalid { key, problem: problem.into(), suggestion: suggestion.into() })
}

pub(super) fn within<T: PartialOrd + Debug>(
    key: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    if range.contains(&value) {
        return Ok(());
    }
    invalid(
        key,
        format!("{value:?} is out of range"),
        format!("use {:?} to {:?}", range.start(), range.end()),
    )
}

pub(super) fn label(key: &'static str, text: &str) -> Result<(), Invalid> {
    if (1..=LABEL_BYTES_MAX).contains(&text.len()) && !text.chars().any(char::is_control) {
        return Ok(());
    }
    invalid(
        key,
        "this is no usable name",
        format!("use 1 to {LABEL_BYTES_MAX} bytes without control characters"),
    )
}
