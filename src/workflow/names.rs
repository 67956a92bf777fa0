//! Typed names, which callers and code share as constants.

use std::{fmt, marker::PhantomData, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    actor::Backoff,
    codec::value::{self, Decode},
};

pub(super) const DEFAULT_QUEUE: &str = "default";

/// The longest attempt, unless the activity says otherwise.
pub(super) const START_TO_CLOSE: Duration = Duration::from_secs(600);

/// Names a type of workflow with the input `I` and the result `O`.
pub struct Workflow<I, O> {
    pub(super) name: &'static str,
    /// Reads an input back before it is sent.
    pub(super) decode: Decode<I>,
    types: PhantomData<fn(I) -> O>,
}

/// Names a message of type `T` to a running workflow.
pub struct Signal<T> {
    pub(super) name: &'static str,
    pub(super) decode: Decode<T>,
    types: PhantomData<fn(T) -> T>,
}

/// Names a question to a workflow, with the argument `A` and the answer `R`.
pub struct Query<A, R> {
    pub(super) name: &'static str,
    types: PhantomData<fn(A) -> R>,
}

/// Names an activity with the input `I` and the result `O`, and says how it is run.
///
/// The settings are the caller's, so one call can differ from another:
/// `ctx.activity(CHARGE.attempts(1), &order)`. Changing them breaks no replay.
#[must_use]
pub struct Activity<I, O> {
    pub(super) name: &'static str,
    pub(super) queue: &'static str,
    pub(super) policy: ActivityPolicy,
    pub(super) decode: Decode<I>,
    types: PhantomData<fn(I) -> O>,
}

/// An activity's retries and timeouts, in milliseconds. `None` is the default.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ActivityPolicy {
    #[serde(rename = "a", skip_serializing_if = "Option::is_none")]
    pub(super) attempts: Option<u32>,
    #[serde(rename = "b", skip_serializing_if = "Option::is_none")]
    backoff: Option<Backoff>,
    #[serde(rename = "s", skip_serializing_if = "Option::is_none")]
    pub(super) schedule_to_start: Option<u64>,
    #[serde(rename = "r", skip_serializing_if = "Option::is_none")]
    pub(super) start_to_close: Option<u64>,
    #[serde(rename = "c", skip_serializing_if = "Option::is_none")]
    pub(super) schedule_to_close: Option<u64>,
    #[serde(rename = "h", skip_serializing_if = "Option::is_none")]
    pub(super) heartbeat: Option<u64>,
}

impl ActivityPolicy {
    /// The milliseconds until the next attempt, if there is one after `attempt` has failed.
    pub(super) fn retry_after(&self, attempt: u32, random: u64) -> Option<u64> {
        let usual = Backoff::new(Duration::from_secs(1), Duration::from_secs(100));
        let delay = self.backoff.unwrap_or(usual).delay(attempt.saturating_sub(1), random);
        self.attempts.is_none_or(|most| attempt < most).then_some(to_millis(delay))
    }

    pub(super) fn attempt_limit(&self) -> u64 {
        self.start_to_close.unwrap_or(to_millis(START_TO_CLOSE))
    }
}

/// In milliseconds, rounded up. A thousand years at most, so that a sum of times cannot overflow.
pub(super) const fn to_millis(duration: Duration) -> u64 {
    const MOST: u128 = 1000 * 365 * 24 * 3600 * 1000;
    let millis = duration.as_nanos().div_ceil(1_000_000);
    (if millis < MOST { millis } else { MOST }) as u64
}

impl<I, O> Activity<I, O> {
    /// Runs it on this task queue, in place of the one called `default`.
    pub const fn queue(mut self, queue: &'static str) -> Self {
        self.queue = queue;
        self
    }

    /// Gives it at most this many attempts, and at least one. By default there is no limit.
    pub const fn attempts(mut self, attempts: u32) -> Self {
        self.policy.attempts = Some(attempts);
        self
    }

    /// The delays between its attempts: by default 1 s, doubling up to 100 s.
    pub const fn backoff(mut self, backoff: Backoff) -> Self {
        self.policy.backoff = Some(backoff);
        self
    }

    /// Fails it for good if an attempt waits this long for a worker.
    pub const fn schedule_to_start(mut self, limit: Duration) -> Self {
        self.policy.schedule_to_start = Some(to_millis(limit));
        self
    }

    /// Cancels and retries an attempt that takes longer: 10 minutes by default.
    pub const fn start_to_close(mut self, limit: Duration) -> Self {
        self.policy.start_to_close = Some(to_millis(limit));
        self
    }

    /// Fails it for good if all its attempts and waits together take longer.
    pub const fn schedule_to_close(mut self, limit: Duration) -> Self {
        self.policy.schedule_to_close = Some(to_millis(limit));
        self
    }

    /// Cancels and retries an attempt that sends no heartbeat for this long.
    pub const fn heartbeat(mut self, limit: Duration) -> Self {
        self.policy.heartbeat = Some(to_millis(limit));
        self
    }
}

const NO_POLICY: ActivityPolicy = ActivityPolicy {
    attempts: None,
    backoff: None,
    schedule_to_start: None,
    start_to_close: None,
    schedule_to_close: None,
    heartbeat: None,
};

/// Derives would ask the same of the types.
macro_rules! name {
    ($name:ident<$($type:ident),*> $(reads $read:ident)? $(, $field:ident: $value:expr)*) => {
        impl<$($type),*> $name<$($type),*> {
            /// The name has 1 to 48 letters, digits, `-`, `_` or `.`. It is stored in histories, so
            /// it must never change.
            pub const fn new(name: &'static str) -> Self
            $(where $read: DeserializeOwned)?
            {
                Self { name, $(decode: value::decode::<$read>,)? $($field: $value,)* types: PhantomData }
            }

            /// Its name.
            pub const fn name(&self) -> &'static str {
                self.name
            }
        }

        impl<$($type),*> Clone for $name<$($type),*> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($type),*> Copy for $name<$($type),*> {}

        impl<$($type),*> fmt::Debug for $name<$($type),*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.name).finish()
            }
        }
    };
}

name!(Workflow<I, O> reads I);
name!(Signal<T> reads T);
name!(Query<A, R>);
name!(Activity<I, O> reads I, queue: DEFAULT_QUEUE, policy: NO_POLICY);
