//! What has happened to a workflow, as it is stored and as it is exported.
//!
//! A history is a row of turns. Each is one event that was delivered to the code, and then exactly
//! the commands that the code gave before it waited again.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{
    Error, WorkflowError,
    payload::{NewPayload, Payload, from_hex, to_hex},
};
use crate::codec::{text::shorten, value};

/// Of an exported history. Raise it when earlier code would replay one differently.
const FORMAT: u32 = 2;

/// What a message quotes of a payload.
const QUOTED_BYTES: usize = 300;

/// One entry of a [`History`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    #[serde(rename = "k")]
    pub(super) kind: EventKind,
    /// In `Started`, the run's first step.
    #[serde(rename = "s", default, skip_serializing_if = "is_default")]
    pub(super) step: u64,
    #[serde(rename = "n", default, skip_serializing_if = "is_default")]
    pub(super) name: String,
    /// A workflow's id or key, or an entity's key.
    #[serde(rename = "i", default, skip_serializing_if = "is_default")]
    pub(super) target: String,
    /// The wall clock, in milliseconds. A command has that of its turn.
    #[serde(rename = "t")]
    pub(super) time: u64,
    #[serde(rename = "p", default, skip_serializing_if = "is_default")]
    pub(super) payload: Option<Payload>,
    #[serde(rename = "e", default, skip_serializing_if = "is_default")]
    pub(super) error: Option<WorkflowError>,
    /// Of a timer.
    #[serde(rename = "d", default, skip_serializing_if = "is_default")]
    pub(super) millis: u64,
    #[serde(rename = "a", default, skip_serializing_if = "is_default")]
    pub(super) attempts: u32,
    #[serde(rename = "c", default, skip_serializing_if = "is_default")]
    pub(super) is_compensation: bool,
    /// The end of a compensation that an operator has retried. The code never sees it.
    #[serde(rename = "r", default, skip_serializing_if = "is_default")]
    pub(super) is_retry: bool,
    #[serde(rename = "o", default, skip_serializing_if = "is_default")]
    pub(super) opening: Option<RunParameters>,
    /// That of a command's [`NewPayload`], until the command is given.
    #[serde(skip)]
    pub(super) compact: Option<Bytes>,
}

/// What a run is given at its start, beside its input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RunParameters {
    pub(super) run: u64,
    /// Halves, so that any reader of JSON keeps them exact.
    pub(super) seed: [u32; 4],
    pub(super) history_limit: u64,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What an [`Event`] tells of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// The run began.
    Started,
    /// The code asked for an activity or a compensation.
    ActivityScheduled,
    /// An activity or a compensation succeeded.
    ActivityCompleted,
    /// An activity or a compensation failed for good, timed out or was cancelled.
    ActivityFailed,
    /// The code began to sleep.
    TimerStarted,
    /// Its sleep ended.
    TimerFired,
    /// The code started a child workflow.
    ChildStarted,
    /// The child succeeded.
    ChildCompleted,
    /// The child did not succeed.
    ChildFailed,
    /// The code started a workflow that it does not wait for.
    DetachedStarted,
    /// The code sent a command to a durable entity.
    EntityCalled,
    /// The entity replied.
    EntityReplied,
    /// The code sent a signal to a workflow.
    SignalSent,
    /// The code took a signal.
    SignalReceived,
    /// The code dropped a step, or a cancellation reached it.
    StepCancelled,
    /// The code took the new side of a change.
    VersionMarked,
    /// The workflow was asked to cancel.
    CancelRequested,
    /// The run ended, and the next begins.
    ContinuedAsNew,
    /// The workflow succeeded.
    Completed,
    /// The workflow returned an error.
    Failed,
    /// The workflow gave way to a cancellation.
    Cancelled,
    /// The workflow was ended without running its code.
    Terminated,
}

impl EventKind {
    /// Whether the code gives it, instead of being given it.
    pub(super) fn is_command(self) -> bool {
        use EventKind::*;
        match self {
            ActivityScheduled | TimerStarted | ChildStarted | DetachedStarted | EntityCalled
            | SignalSent | StepCancelled | VersionMarked | ContinuedAsNew | Completed | Failed
            | Cancelled => true,
            Started | ActivityCompleted | ActivityFailed | TimerFired | ChildCompleted
            | ChildFailed | EntityReplied | SignalReceived | CancelRequested | Terminated => false,
        }
    }
}

impl Event {
    pub(super) fn new(kind: EventKind, step: u64, name: &str) -> Self {
        Self {
            kind,
            step,
            name: name.into(),
            target: String::new(),
            time: 0,
            payload: None,
            error: None,
            millis: 0,
            attempts: 0,
            is_compensation: false,
            is_retry: false,
            opening: None,
            compact: None,
        }
    }

    pub(super) fn with(self, payload: Payload) -> Self {
        Self { payload: Some(payload), ..self }
    }

    pub(super) fn with_new_payload(self, NewPayload { payload, compact }: NewPayload) -> Self {
        Self { payload: Some(payload), compact, ..self }
    }

    /// The end of a step, of the first of `kinds` if it succeeded.
    pub(super) fn ended(
        [success, failure]: [EventKind; 2],
        step: u64,
        name: &str,
        outcome: Result<Payload, WorkflowError>,
    ) -> Self {
        match outcome {
            Ok(payload) => Self::new(success, step, name).with(payload),
            Err(error) => Self { error: Some(error), ..Self::new(failure, step, name) },
        }
    }

    /// What it tells of.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// The name of its activity, signal, workflow or change. It may be empty.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number that joins a command to its end, or 0.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The wall clock of the node that recorded it.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.time)
    }

    /// Its input or result, if it has one of the type `T`.
    pub fn value<T: DeserializeOwned>(&self) -> Option<T> {
        self.payload.as_ref()?.decode().ok()
    }

    /// Why its step or workflow failed.
    pub fn error(&self) -> Option<&WorkflowError> {
        self.error.as_ref()
    }

    /// Whether its activity undoes a step of a saga.
    pub fn is_compensation(&self) -> bool {
        self.is_compensation
    }

    /// About what it takes in the store. The same in every release, since limits count it.
    pub(super) fn weight(&self) -> usize {
        let error = self.error.as_ref().map_or(0, |error| error.message().len());
        128 + self.target.len() + self.payload.as_ref().map_or(0, Payload::len) + error
    }

    /// Whether the code, in giving `asked`, does what this recorded command did. Without a node an
    /// entity's command has no name.
    pub(super) fn is_repeated_by(&self, asked: &Self) -> bool {
        let is_nameless = asked.kind == EventKind::EntityCalled && asked.name.is_empty();
        (self.kind, self.step, self.millis) == (asked.kind, asked.step, asked.millis)
            && (self.name == asked.name || is_nameless)
            && self.target == asked.target
            && self.payload == asked.payload
    }

    /// Whether `asked` has this command's value, but for the order of a sequence.
    pub(super) fn is_reordered_by(&self, asked: &Self) -> bool {
        let both = self.payload.as_ref().zip(asked.payload.as_ref());
        both.is_some_and(|(old, new)| old != new && value::differs_only_in_order(&new.0, &old.0))
    }

    /// For a message to people.
    pub(super) fn quote(&self) -> String {
        let kind = serde_json::to_value(self.kind).unwrap_or_default();
        let mut words = vec![kind.as_str().unwrap_or_default().to_owned()];
        words.extend((!self.name.is_empty()).then(|| format!("{:?}", self.name)));
        words.extend((!self.target.is_empty()).then(|| format!("for {:?}", self.target)));
        if self.kind == EventKind::TimerStarted {
            words.push(format!("for {:?}", Duration::from_millis(self.millis)));
        }
        let quoted = |it: &Payload| shorten(it.to_json().to_string(), QUOTED_BYTES);
        words.extend(self.payload.as_ref().map(|it| format!("with {}", quoted(it))));
        words.join(" ")
    }

    /// Adds it to a page, which is a CBOR sequence.
    pub(super) fn append_to(&self, page: &mut Vec<u8>) {
        ciborium::into_writer(self, page).expect("an event holds only plain data");
    }

    pub(super) fn read_page(mut page: &[u8], events: &mut Vec<Self>) -> Result<(), String> {
        #[cfg(test)]
        crate::codec::fuzz::observe::<Self>("page", page, |it| {
            Self::read_page(it, &mut Vec::new()).is_ok()
        });
        while !page.is_empty() {
            events.push(ciborium::from_reader(&mut page).map_err(|error| error.to_string())?);
        }
        Ok(())
    }
}

/// The events of a workflow's present run, oldest first.
#[derive(Debug, Clone, PartialEq)]
pub struct History(pub(super) Vec<Event>);

/// An event in JSON.
#[derive(Serialize, Deserialize)]
struct ExportedEvent {
    event: EventKind,
    name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    step: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    target: String,
    time_ms: u64,
    /// For people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    /// For replay: the payload as it is stored, in hexadecimal.
    #[serde(default, skip_serializing_if = "is_default")]
    raw: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    error: Option<WorkflowError>,
    #[serde(default, skip_serializing_if = "is_default")]
    duration_ms: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    attempts: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    compensation: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    retried: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    opening: Option<RunParameters>,
    /// In the first event.
    #[serde(default, skip_serializing_if = "is_default")]
    format: Option<u32>,
}

impl History {
    /// Its events.
    pub fn events(&self) -> &[Event] {
        &self.0
    }

    /// As the HTTP API and `greenroom workflow history --json` give it.
    pub fn to_json(&self) -> String {
        let all = self.0.iter().cloned().map(|it| ExportedEvent {
            event: it.kind,
            name: it.name,
            step: it.step,
            target: it.target,
            time_ms: it.time,
            value: it.payload.as_ref().map(Payload::to_json),
            raw: it.payload.map(|payload| to_hex(&payload.0)),
            error: it.error,
            duration_ms: it.millis,
            attempts: it.attempts,
            compensation: it.is_compensation,
            retried: it.is_retry,
            opening: it.opening,
            format: it.opening.map(|_| FORMAT),
        });
        serde_json::to_string(&all.collect::<Vec<_>>()).expect("it holds only plain data")
    }

    /// Reads an exported history.
    ///
    /// # Errors
    /// If the text is none, or is of a later format.
    pub fn from_json(json: &str) -> Result<Self, Error> {
        let invalid = |cause: String| Error::Invalid(format!("that is no history: {cause}"));
        let all: Vec<&RawValue> =
            serde_json::from_str(json).map_err(|it| invalid(it.to_string()))?;
        #[derive(Deserialize)]
        struct First {
            format: u32,
        }
        match all.first().and_then(|first| serde_json::from_str(first.get()).ok()) {
            Some(First { format: 1..=FORMAT }) => {}
            Some(First { format }) => {
                return Err(Error::Invalid(format!(
                    "the history has format {format}, and this release reads up to format {FORMAT}"
                )));
            }
            None => return Err(invalid("it does not begin with a `started` event".into())),
        }
        let read = |(at, event): (usize, &RawValue)| {
            let it: ExportedEvent = serde_json::from_str(event.get())
                .map_err(|error| invalid(format!("event {at}: {error}")))?;
            let raw = it.raw.map(|raw| {
                from_hex(&raw)
                    .ok_or_else(|| invalid(format!("event {at}: `raw` is not hexadecimal")))
            });
            Ok(Event {
                kind: it.event,
                step: it.step,
                name: it.name,
                target: it.target,
                time: it.time_ms,
                payload: raw.transpose()?.map(|raw| Payload(raw.into())),
                error: it.error,
                millis: it.duration_ms,
                attempts: it.attempts,
                is_compensation: it.compensation,
                is_retry: it.retried,
                opening: it.opening,
                compact: None,
            })
        };
        all.into_iter().enumerate().map(read).collect::<Result<_, Error>>().map(Self)
    }
}
