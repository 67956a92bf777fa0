//! The bounds of one workflow. Its code sees them as errors, so replay depends on them: changing
//! one needs a new format of history.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ErrorKind, WorkflowError};

/// Payloads are stored and copied in batches, which must stay small.
pub(super) const PAYLOAD_BYTES_MAX: usize = 256 * 1024;
pub(super) const PAYLOAD_BYTES_WARNED: usize = PAYLOAD_BYTES_MAX / 4;

/// A replay reads the whole history, and holds up its scheduler meanwhile. A type may lower this.
pub(super) const HISTORY_EVENTS_MAX: u64 = 50_000;
pub(super) const HISTORY_BYTES_MAX: usize = 32 * 1024 * 1024;

/// The warning comes at this part of either limit of the history.
pub(super) const HISTORY_WARNED_AT: u64 = 5;

/// They are kept in one record, which is written at every event.
pub(super) const PENDING_MAX: usize = 1000;
pub(super) const PENDING_WARNED: usize = PENDING_MAX / 2;

/// The commands that follow one event commit in one log entry, some of them twice.
pub(super) const TURN_BYTES_MAX: usize = 2 * 1024 * 1024;

/// An id is part of stored keys, and travels with every call.
pub(super) const ID_BYTES_MAX: usize = 512;
pub(super) const NAME_BYTES_MAX: usize = 48;

/// Says that a workflow nears a limit, or has met something odd. Each is logged when it appears.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Warning {
    /// The history has reached a fifth of its limit.
    LongHistory,
    /// A payload has reached a quarter of the limit.
    LargePayload,
    /// Half as many steps as the limit allows have been pending at once.
    ManyPending,
    /// A signal could not be decoded, and was skipped. It is in the history of the run that skipped
    /// it, and this warning stays through all later runs.
    BadSignal,
    /// It gets no event until there is room: at a workflow that it has sent to, or on a thread for
    /// its code. This warning lasts only as long, and is not logged.
    HeldBack,
}

impl Warning {
    /// A skipped signal was acknowledged, and goes with its run's history. Nothing else tells of it.
    pub(super) fn outlasts_run(self) -> bool {
        self == Self::BadSignal
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LongHistory => "its history is long; use `continue_as_new` or child workflows",
            Self::LargePayload => "a payload has over 64 KiB, of 256; pass a reference instead",
            Self::ManyPending => "over 500 steps are pending, of 1,000; bound the concurrency",
            Self::BadSignal => "a signal could not be decoded, and was skipped",
            Self::HeldBack => {
                "it waits for room at a workflow that it has sent to, or for a thread"
            }
        })
    }
}

/// `what` is the kind of thing that has the name.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), WorkflowError> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    if is_plain && (1..=NAME_BYTES_MAX).contains(&name.len()) {
        return Ok(());
    }
    let name = crate::codec::text::shorten(name.into(), 2 * NAME_BYTES_MAX);
    let rule = format!("use 1 to {NAME_BYTES_MAX} letters, digits, '-', '_' or '.'");
    Err(WorkflowError::of(ErrorKind::Invalid, format!("{name:?} is no name for {what}: {rule}")))
}

/// The key of a workflow. A type's name has no slash, so an id may.
pub(crate) fn key_of(kind: &str, id: &str) -> Result<String, WorkflowError> {
    check_name("a workflow", kind)?;
    if !(1..=ID_BYTES_MAX).contains(&id.len()) {
        let cause = format!("the id has {} bytes, and must have 1 to {ID_BYTES_MAX}", id.len());
        return Err(WorkflowError::of(ErrorKind::Invalid, cause));
    }
    Ok([kind, "/", id].concat())
}

/// The type and the id.
pub(super) fn split_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or((key, ""))
}
