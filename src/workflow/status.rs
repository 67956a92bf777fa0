//! What clients and operators see of workflows.

use std::{fmt, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Blockage, Warning, WorkflowError, payload::Payload};
use crate::runtime::millis;

/// Where a workflow stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It is working or waiting.
    Running,
    /// Its code cannot go on. See [`Blockage`].
    Blocked,
    /// It returned a result.
    Completed,
    /// It returned an error.
    Failed,
    /// It gave way to a cancellation, or was terminated.
    Cancelled,
}

impl Status {
    /// Whether it is final.
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Blocked)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "running",
            Self::Blocked => "blocked",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        })
    }
}

/// One workflow in a list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The name of its type.
    #[serde(rename = "type")]
    pub kind: String,
    /// Its id.
    pub id: String,
    /// Where it stands.
    pub status: Status,
    /// When its first run began, in milliseconds since 1970.
    pub started_ms: u64,
    /// When it ended.
    pub ended_ms: Option<u64>,
    /// Its compensations that wait for an operator.
    pub failed_compensations: usize,
}

/// One workflow in full.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// What a list shows of it.
    pub summary: Summary,
    pub(super) result: Option<Payload>,
    /// Why it failed or was cancelled.
    pub error: Option<WorkflowError>,
    /// Why it is blocked.
    pub blockage: Option<Blockage>,
    /// The number of its present run.
    pub run: u64,
    /// The events in that run's history.
    pub events: u64,
    /// Whether it has been asked to cancel.
    pub is_cancel_requested: bool,
    /// Its activities that have not ended, and its compensations that have failed.
    pub activities: Vec<OpenActivity>,
    /// Its calls to entities that have no outcome yet.
    #[serde(default)]
    pub calls: Vec<OpenCall>,
    /// When its next timer fires, in milliseconds since 1970.
    pub wakes_ms: Option<u64>,
    /// The signals that its code has not taken.
    pub signals_waiting: u64,
    /// What its present run has been warned of.
    pub warnings: Vec<Warning>,
}

/// An activity that has not ended, or a compensation that has failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpenActivity {
    /// Its step.
    pub step: u64,
    /// Its name.
    pub name: String,
    /// Its task queue.
    pub queue: String,
    /// Where it stands.
    pub state: ActivityState,
    /// Its present attempt, from 1.
    pub attempt: u32,
    /// The beginning of its last error.
    pub error: Option<String>,
}

/// Where an [`OpenActivity`] stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActivityState {
    /// It waits for a worker, or for the time of its next attempt.
    Waiting,
    /// A worker has it.
    Running,
    /// It waits for an outside system.
    Outside,
    /// It is a compensation that has failed for good, and waits for an operator.
    Failed,
}

/// A call to an entity that has been neither applied nor withdrawn, as far as its workflow knows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpenCall {
    /// Its step.
    pub step: u64,
    /// The name of the entity's type.
    pub entity: String,
    /// The entity's key.
    pub key: String,
    /// The command's name.
    pub command: String,
    /// Whether the workflow has asked for it back.
    #[serde(rename = "withdrawing")]
    pub is_withdrawing: bool,
    /// The beginning of its last error, if the entity has failed to handle it.
    pub error: Option<String>,
}

/// Which workflows to list. The default matches all.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[must_use]
pub struct Filter {
    pub(super) kind: Option<String>,
    pub(super) id_prefix: String,
    status: Option<Status>,
    started_from: Option<u64>,
    started_before: Option<u64>,
    has_failed_compensations: bool,
}

impl Filter {
    /// Only those of the type with this name.
    pub fn kind(self, name: &str) -> Self {
        Self { kind: Some(name.into()), ..self }
    }

    /// Only those whose id begins so.
    pub fn id_prefix(self, prefix: &str) -> Self {
        Self { id_prefix: prefix.into(), ..self }
    }

    /// Only those that stand so.
    pub fn status(self, status: Status) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Only those that started at this time or later.
    pub fn started_from(self, time: SystemTime) -> Self {
        Self { started_from: Some(millis(time)), ..self }
    }

    /// Only those that started before this time.
    pub fn started_before(self, time: SystemTime) -> Self {
        Self { started_before: Some(millis(time)), ..self }
    }

    /// Only those with a compensation that waits for an operator.
    pub fn with_failed_compensations(self) -> Self {
        Self { has_failed_compensations: true, ..self }
    }

    pub(super) fn matches(&self, it: &Summary) -> bool {
        self.kind.as_ref().is_none_or(|kind| *kind == it.kind)
            && it.id.starts_with(&self.id_prefix)
            && self.status.is_none_or(|status| status == it.status)
            && self.started_from.is_none_or(|time| it.started_ms >= time)
            && self.started_before.is_none_or(|time| it.started_ms < time)
            && (!self.has_failed_compensations || it.failed_compensations > 0)
    }
}

/// A part of a list, in an order that means nothing but never changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Page {
    /// The workflows.
    pub workflows: Vec<Summary>,
    /// Pass this as `after` for the next page. `None` is the end.
    pub next: Option<String>,
}
