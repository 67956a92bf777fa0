//! What durable entities keep in a shard, beside the [runtime's records](crate::runtime). Numbers in
//! keys are big-endian. An entity's timer is set for its earliest reminder.
//!
//! | Table | Key | Value |
//! |---|---|---|
//! | `Heads` | type, 0, key | [`Head`] |
//! | `Events` | [`OwnerId`], sequence of the first | [`Events`] of one command |
//! | `Feed` | type, 0, stamp | [`Published`] |
//! | `FeedStart` | type | the stamp of the last record that was trimmed |
//! | `FeedStart` | type, 0 | the stamp that ends the last time without a feed |

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{codec::cbor::Record, runtime::OwnerId};

pub(super) fn head_key(id: &OwnerId) -> Vec<u8> {
    head_key_parts(id).concat()
}

pub(super) fn head_key_parts(id: &OwnerId) -> [&[u8]; 3] {
    [id.kind.as_bytes(), &[0], id.key.as_bytes()]
}

/// An entity exists while it has a head: its last snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    #[serde(rename = "v")]
    pub(super) version: u32,
    /// The events that the state includes.
    #[serde(rename = "n")]
    pub(super) sequence: u64,
    #[serde(rename = "s")]
    pub(super) state: Bytes,
    #[serde(rename = "r", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) reminders: Reminders,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Reminder {
    /// The cluster's time, in milliseconds, as is the period.
    pub(super) due: u64,
    pub(super) period: Option<u64>,
    pub(super) command: Arc<str>,
    pub(super) body: Bytes,
    /// It has failed. It no longer sets the timer, and a parked message stands for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_parked: bool,
}

/// By name.
pub(super) type Reminders = BTreeMap<String, Reminder>;

/// When the entity's timer fires.
pub(super) fn next_due(reminders: &Reminders) -> Option<u64> {
    reminders.values().filter(|it| !it.is_parked).map(|it| it.due).min()
}

/// Uses up a reminder that is due, and returns how many of its ticks were missed. A recurring one
/// keeps its rhythm.
pub(super) fn use_up(reminders: &mut Reminders, name: &str, now: u64) -> u64 {
    let Some(Reminder { due, period: Some(period), is_parked, .. }) = reminders.get_mut(name)
    else {
        reminders.remove(name);
        return 0;
    };
    let missed = now.saturating_sub(*due) / *period;
    *due = due.saturating_add(period.saturating_mul(missed + 1));
    *is_parked = false;
    missed
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Events {
    #[serde(rename = "v")]
    pub(super) version: u32,
    #[serde(rename = "e")]
    pub(super) events: Vec<Bytes>,
}

/// One command's events, in the feed.
#[derive(Serialize, Deserialize)]
pub(super) struct Published {
    pub(super) key: Arc<str>,
    /// Of the first event.
    pub(super) sequence: u64,
    pub(super) events: Events,
    /// The entity was deleted after them.
    pub(super) deleted: bool,
    /// The cluster's, in milliseconds.
    pub(super) time: u64,
    /// The shard's elapsed time, by which it expires.
    pub(super) elapsed: u64,
}

impl Record for Head {}
impl Record for Events {}
impl Record for Published {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn records_match_their_fixtures() {
        Samples::default()
            .record::<Head>("head")
            .record::<Events>("events")
            .record::<Published>("published")
            .runtime_records()
            .check("records", "entities");
    }
}
