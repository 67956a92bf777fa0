//! The names of the things that one release may read and another not.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::collections::VecMap;

/// What may come before the colon. Stored: never change one.
const KINDS: [&str; 10] = [
    "actor", "message", "entity", "events", "command", "queue", "workflow", "patch", "activity",
    "tasks",
];

/// Such as `entity:account` or `command:account/pay`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Format(String);

/// Each version stands for the earlier ones too.
pub(crate) type Versions = VecMap<Format, u32>;

/// A format that is about to be used. Version 0 asks only that it is known.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Need {
    pub(super) format: Format,
    pub(super) version: u32,
}

impl Format {
    pub(crate) fn actor(kind: &str) -> Self {
        Self(format!("actor:{kind}"))
    }

    /// Of a sharded actor. It is never stored, and so never in use.
    pub(crate) fn message(kind: &str, name: &str) -> Self {
        Self(format!("message:{kind}/{name}"))
    }

    pub(crate) fn entity(kind: &str) -> Self {
        Self(format!("entity:{kind}"))
    }

    pub(crate) fn events(kind: &str) -> Self {
        Self(format!("events:{kind}"))
    }

    pub(crate) fn command(kind: &str, name: &str) -> Self {
        Self(format!("command:{kind}/{name}"))
    }

    pub(crate) fn queue(name: &str) -> Self {
        Self(format!("queue:{name}"))
    }

    pub(crate) fn workflow(kind: &str) -> Self {
        Self(format!("workflow:{kind}"))
    }

    pub(crate) fn patch(kind: &str, name: &str) -> Self {
        Self(format!("patch:{kind}/{name}"))
    }

    pub(crate) fn activity(name: &str) -> Self {
        Self(format!("activity:{name}"))
    }

    pub(crate) fn tasks(queue: &str) -> Self {
        Self(format!("tasks:{queue}"))
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some((kind, name)) if KINDS.contains(&kind) && !name.is_empty() => {
                Ok(Self(text.into()))
            }
            _ => Err(format!(
                "{text:?} names nothing that can be dropped; write it like \"entity:account\", \
                 beginning with one of: {}",
                KINDS.join(", ")
            )),
        }
    }

    pub(crate) fn at(self, version: u32) -> Need {
        Need { format: self, version }
    }

    /// The entity or workflow that this format belongs to, and is dropped with.
    pub(super) fn whole(&self) -> Option<Self> {
        let (kind, name) = self.0.split_once(':')?;
        let owner = name.split('/').next()?;
        match kind {
            "events" | "command" => Some(Self::entity(owner)),
            "patch" => Some(Self::workflow(owner)),
            _ => None,
        }
    }

    pub(super) fn is_message(&self) -> bool {
        self.0.starts_with("message:")
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Need {
    pub(super) fn is_met_by(&self, versions: &Versions) -> bool {
        versions.get(&self.format).is_some_and(|version| *version >= self.version)
    }

    /// Makes `versions` meet it.
    pub(crate) fn raise(self, versions: &mut Versions) {
        let version = versions.entry(self.format).or_default();
        *version = self.version.max(*version);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.escape_debug())
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version {
            0 | 1 => write!(f, "{}", self.format),
            version => write!(f, "version {version} of {}", self.format),
        }
    }
}
