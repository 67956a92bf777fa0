//! What a node says about itself, as chitchat's keys and values.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use chitchat::NodeState;
use serde::{Deserialize, Serialize};

use crate::ids::{ClusterId, NodeName, StoreId};

/// Holds the [`NodeRecord`], whole, so that nobody sees half of it.
const RECORD_KEY: &str = "node";

/// Milliseconds since the node began to gossip. Set only while its name is contested.
pub(super) const AGE_KEY: &str = "age";

/// Starts the key of each published value. chitchat panics at a key whose first character is not
/// ASCII, which this also rules out.
const VALUE_PREFIX: &str = "v:";

/// For a key and its value. One that nearly fills a message would silently block all later ones.
pub(super) const ENTRY_BYTES_MAX: usize = 8 * 1024;

/// Every node holds every other's keys, and must fetch them all when it joins.
pub(super) const KEYS_MAX: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeRecord {
    pub(super) name: NodeName,
    pub(super) store: StoreId,
    pub(super) zone: Option<String>,
    pub(super) region: Option<String>,
    pub(super) capabilities: BTreeSet<String>,
    pub(super) cluster: Option<ClusterId>,
    pub(super) phase: Phase,
}

/// Only ever rises.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    #[default]
    Up,
    Leaving,
    Left,
    /// It found its name taken. It was never that node, so it must not stand for it as `Left`.
    Yielded,
}

impl NodeRecord {
    pub(super) fn read(state: &NodeState) -> Option<Self> {
        serde_json::from_str(state.get(RECORD_KEY)?).ok()
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a record holds only plain data")
    }

    pub(super) fn write(&self, state: &mut NodeState) {
        state.set(RECORD_KEY, self.to_json());
    }
}

pub(super) fn read_values(state: &NodeState) -> BTreeMap<String, String> {
    let entries = state.iter_prefix(VALUE_PREFIX);
    entries.map(|(key, entry)| (key[VALUE_PREFIX.len()..].into(), entry.value.clone())).collect()
}

/// What callers have set, on any thread. Each change returns whether it was one.
#[derive(Default)]
pub(super) struct OwnState {
    pub(super) phase: Phase,
    values: BTreeMap<String, String>,
    unwritten: BTreeSet<String>,
    /// Callers publish on a timer; one line says all that there is to say.
    complained: bool,
}

impl OwnState {
    pub(super) fn advance(&mut self, phase: Phase) -> bool {
        let changed = phase > self.phase;
        self.phase = self.phase.max(phase);
        changed
    }

    pub(super) fn publish(&mut self, key: &str, value: String) -> bool {
        let old = self.values.get(key);
        if old == Some(&value) {
            return false;
        }
        let bytes = key.len() + value.len();
        let keys = self.values.len();
        if bytes > ENTRY_BYTES_MAX || (old.is_none() && keys == KEYS_MAX) {
            if !mem::replace(&mut self.complained, true) {
                tracing::error!(
                    key = key.chars().take(64).collect::<String>(),
                    bytes,
                    keys,
                    "not gossiped: a node has at most {KEYS_MAX} values of {ENTRY_BYTES_MAX} bytes"
                );
            }
            return self.retract(key);
        }
        self.values.insert(key.into(), value);
        self.unwritten.insert(key.into());
        true
    }

    pub(super) fn retract(&mut self, key: &str) -> bool {
        let was_set = self.values.remove(key).is_some();
        if was_set {
            self.unwritten.insert(key.into());
        }
        was_set
    }

    pub(super) fn write_values(&mut self, state: &mut NodeState) {
        for key in mem::take(&mut self.unwritten) {
            let prefixed = format!("{VALUE_PREFIX}{key}");
            match self.values.get(&key) {
                Some(value) => state.set(prefixed, value),
                None if state.contains_key(&prefixed) => state.delete(&prefixed),
                None => {}
            }
        }
    }
}
