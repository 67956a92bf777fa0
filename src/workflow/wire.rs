//! What clients and other shards say to a shard's workflows.

use std::sync::Arc;

use actix::{Actor, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Blockage, Description, Error, Filter, Summary, Token, WorkflowError, machine::Outcome,
    payload::Payload,
};
use crate::{
    codec::cbor::Record,
    entity::Mail,
    jobs,
    remote::{Kind, Protocol},
};

pub(super) const PROTOCOL: &str = "greenroom.workflows";

/// What workflows are stored and mailed under, where an entity has its type's name. No type can
/// have this one.
pub(super) const KIND: &str = "$w";

/// Names a shard's workflows in addresses. It has no values.
pub(super) enum Door {}

impl Actor for Door {
    type Context = Context<Self>;
}

impl Handler<Order> for Door {
    type Result = MessageResult<Order>;

    fn handle(&mut self, _: Order, _: &mut Context<Self>) -> Self::Result {
        match *self {}
    }
}

pub(super) fn kind() -> Kind {
    Kind::of(&Arc::new(Protocol::<Door>::new(PROTOCOL).cbor::<Order>("order").durable()))
}

/// The first group goes to a workflow's key, and the second to a shard.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Order {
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
        verdict: Verdict,
    },
    List {
        filter: Filter,
        after: Option<String>,
        limit: usize,
    },
    Count {
        queue: String,
    },
}

impl Message for Order {
    type Result = Result<Reply, Refusal>;
}

impl Order {
    /// With each value's fingerprint in its place, so that equal orders have the same bytes.
    pub(super) fn fingerprinted(mut self) -> Self {
        let values = match &mut self {
            Self::Start { input, .. } => [Some(input), None],
            Self::Signal { value, input, .. } => [Some(value), input.as_mut()],
            Self::Report { verdict: Verdict::Completed(it) | Verdict::Alive(it), .. } => {
                [Some(it), None]
            }
            _ => [None, None],
        };
        values.into_iter().flatten().for_each(Payload::reduce_to_fingerprint);
        self
    }

    pub(super) fn is_read(&self) -> bool {
        use Order::*;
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
pub(crate) enum Verdict {
    Completed(Payload),
    Failed { error: String, is_final: bool },
    Alive(Payload),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Done,
    /// `None` while the workflow runs.
    Outcome(Option<Outcome>),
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
        }
    }
}

/// One step of one workflow, and of no later one under the same key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Caller {
    pub(super) key: Arc<str>,
    pub(super) birth: [u64; 2],
    pub(super) step: u64,
}

/// Mail to a workflow, which arrives exactly once and in order.
#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Start {
        input: Payload,
        parent: Option<Caller>,
    },
    Signal {
        name: String,
        value: Payload,
    },
    /// It reaches only the child of that step, and no other workflow that has the id.
    Cancel(Caller),
    ChildEnded(Caller, Result<Payload, WorkflowError>),
}

impl Record for Note {}
impl Record for Caller {}

impl Note {
    pub(super) fn to(&self, key: &str) -> Mail {
        let kind = KIND.into();
        let name = "note".into();
        let body = self.to_record();
        Mail { kind, key: key.into(), name, body, reply_to: None }
    }
}
