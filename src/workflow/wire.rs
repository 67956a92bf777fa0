//! What clients and other shards say to a shard's workflows.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Blockage, Description, Error, Filter, Summary, Token, WorkflowError,
    machine::StepOutcome,
    payload::Payload,
    windows::{CALL_BYTES, WINDOW_BYTES},
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    jobs::{self, wire::WorkerPoll},
    runtime::{DurableMessage, OwnerId},
};

/// Where clients call the workflows' service.
pub(super) const ADDRESS: &str = "$workflows";

/// What workflows are stored and sent messages under, where an entity has its type's name. No type
/// can have this one.
pub(super) const KIND: &str = "$w";

/// The first group goes to a workflow's key, and the second to a shard.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum WorkflowRequest {
    /// The reply comes when the workflow has ended, or after `wait_ms`.
    Start {
        input: Payload,
        wait_ms: u64,
    },
    /// With an input, it starts the workflow if there is none.
    Signal {
        name: String,
        value: Payload,
        input: Option<Payload>,
    },
    Query {
        name: String,
        argument: Payload,
    },
    /// As for `Start`.
    Await {
        wait_ms: u64,
    },
    Describe {
        wait_ms: u64,
    },
    History {
        from_page: u32,
    },
    Cancel,
    Terminate {
        reason: String,
    },
    /// Tries a blocked workflow's code, and the failed compensations, again.
    Retry,
    Dismiss,

    Report {
        token: Token,
        #[serde(rename = "verdict")]
        report: ActivityReport,
    },
    List {
        filter: Filter,
        after: Option<String>,
        limit: usize,
    },
    Count {
        queue: String,
    },
    /// As for a job queue, and with the same reply. That of all others is a `Result<Reply, Refusal>`.
    Poll(WorkerPoll),
}

impl WorkflowRequest {
    /// How long its reply may wait for the workflow's end.
    pub(super) fn wait(&self) -> Duration {
        match self {
            Self::Start { wait_ms, .. } | Self::Await { wait_ms } | Self::Describe { wait_ms } => {
                Duration::from_millis(*wait_ms)
            }
            _ => Duration::ZERO,
        }
    }

    /// What it takes of its workflow's window. The others pass a flood, so that an operator can
    /// still see the workflow and stop it.
    pub(super) fn weight(&self) -> Option<usize> {
        match self {
            Self::Signal { value, input, .. } => {
                Some(CALL_BYTES + value.len() + input.as_ref().map_or(0, Payload::len))
            }
            Self::Query { argument, .. } => Some(CALL_BYTES + argument.len()),
            Self::History { .. } => Some(WINDOW_BYTES / 2),
            _ => None,
        }
    }

    /// With each value's fingerprint in its place, so that equal requests have the same bytes.
    pub(super) fn fingerprinted(mut self) -> Self {
        let values = match &mut self {
            Self::Start { input, .. } => [Some(input), None],
            Self::Signal { value, input, .. } => [Some(value), input.as_mut()],
            Self::Report {
                report: ActivityReport::Completed(it) | ActivityReport::Alive(it),
                ..
            } => [Some(it), None],
            _ => [None, None],
        };
        values.into_iter().flatten().for_each(Payload::reduce_to_fingerprint);
        self
    }

    pub(super) fn is_read(&self) -> bool {
        use WorkflowRequest::*;
        matches!(
            self,
            Query { .. }
                | Await { .. }
                | Describe { .. }
                | History { .. }
                | List { .. }
                | Count { .. }
        )
    }
}

/// What an outside system says of an activity.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum ActivityReport {
    Completed(Payload),
    Failed { error: String, is_final: bool },
    Alive(Payload),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Done,
    /// `None` while the workflow runs.
    Outcome(Option<StepOutcome>),
    Described(Box<Description>),
    Answer(Payload),
    /// `run` tells one history from any other under the same key.
    Events {
        run: (u64, u64),
        bytes: Bytes,
        next_page: Option<u32>,
    },
    /// With the key after which to go on, if the shard may have more.
    Listed(Vec<Summary>, Option<String>),
    Counted(jobs::Status),
    /// Whether a signal started its workflow, or an activity should stop.
    Flag(bool),
    Number(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    AlreadyStarted,
    NotFound,
    Ended,
    Full,
    NoActivity,
    Unknown(String),
    Invalid(String),
    Blocked(Box<Blockage>),
    Query(String),
    /// The shard takes no new workflow of this type for now. Only for a first attempt at a start.
    Behind,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::AlreadyStarted => Self::AlreadyStarted,
            Refusal::NotFound => Self::NotFound,
            Refusal::Ended => Self::Ended,
            Refusal::Full => Self::Full,
            Refusal::NoActivity => Self::NoActivity,
            Refusal::Unknown(cause) => Self::Unknown(cause),
            Refusal::Invalid(cause) => Self::Invalid(cause),
            Refusal::Blocked(blockage) => Self::Blocked(blockage),
            Refusal::Query(cause) => Self::Query(cause),
            Refusal::Behind => Self::call(Failure::NotDelivered(Reason::MailboxFull)),
        }
    }
}

/// One step of one workflow, and of no later one under the same key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct StepId {
    pub(super) key: Arc<str>,
    pub(super) birth: [u64; 2],
    pub(super) step: u64,
}

/// A message to a workflow, which arrives exactly once and in order.
#[derive(Serialize, Deserialize)]
pub(super) enum WorkflowMessage {
    Start {
        input: Payload,
        parent: Option<StepId>,
    },
    Signal {
        name: String,
        value: Payload,
    },
    /// It reaches only the child of that step, and no other workflow that has the id.
    Cancel(StepId),
    ChildEnded(StepId, Result<Payload, WorkflowError>),
}

impl Record for WorkflowMessage {}
impl Record for StepId {}

/// A workflow, as the sender or the target of a message.
pub(super) fn owner(key: Arc<str>) -> OwnerId {
    OwnerId { kind: KIND.into(), key }
}

/// The sender of a workflow's `Cancel` and `ChildEnded`. They must not wait behind its signals that
/// are parked, since they may be what makes room for those.
pub(super) fn control_sender(key: Arc<str>) -> OwnerId {
    OwnerId { kind: "$wc".into(), key }
}

impl WorkflowMessage {
    pub(super) fn to(&self, key: &str) -> DurableMessage {
        DurableMessage::new(owner(key.into()), "note".into(), self.to_record())
    }
}

#[cfg(test)]
#[test]
fn replies_match_their_fixtures() {
    let mut samples = crate::codec::fixtures::Samples::default();
    samples.cbor::<Result<Reply, Refusal>>("reply").check("wire", "workflows");
}
