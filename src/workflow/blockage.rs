//! Why a workflow's code cannot go on, and what to do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::codec::text::shorten;

/// A blockage is stored with its workflow, and may quote a panic's message.
const DETAIL_BYTES_MAX: usize = 2048;

/// Why a workflow is blocked. Nothing of it is lost, and it resumes on code that can run it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Blockage {
    /// The kind of fault.
    pub cause: BlockCause,
    /// The step at which it was found.
    pub step: u64,
    /// What went wrong.
    pub detail: String,
    /// For a mismatch, what the history has.
    pub recorded: Option<String>,
    /// For a mismatch, what the code asked for.
    pub asked: Option<String>,
    /// How to correct it.
    pub fix: String,
}

/// The kind of a [`Blockage`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BlockCause {
    /// The code does not do what its history says that it did.
    Mismatch,
    /// The code panicked.
    Panic,
    /// The code awaits something that did not come from its context.
    ForeignFuture,
    /// The code loops without waiting for anything.
    Spinning,
    /// An input, a result or the history cannot be decoded, or a value that the code gives could
    /// not be read back.
    Unreadable,
    /// The node lacks the workflow's type, or a task queue that it uses.
    MissingCode,
    /// Its next step needs an activity, a command or a type that not every node has yet.
    AwaitsUpgrade,
    /// The code is in a blocking call or a long computation. The workflow goes on when that returns.
    Blocking,
}

impl Blockage {
    pub(super) fn new(cause: BlockCause, step: u64, detail: impl ToString) -> Self {
        let fix = match cause {
            BlockCause::Mismatch => {
                "deploy the earlier code again, or put the change behind `ctx.patched`; if the code \
                 has not changed, take time and random values from the context"
            }
            BlockCause::Panic => "deploy code that does not panic, or terminate the workflow",
            BlockCause::ForeignFuture => {
                "use `ctx.sleep` for time, an activity for I/O and threads, and `join` or `select` \
                 in place of a spawned task"
            }
            BlockCause::Spinning => {
                "leave the loop when a step fails, since after a cancellation or at a limit every \
                 step fails at once"
            }
            BlockCause::Unreadable => {
                "deploy code whose types read what was stored, for example with `#[serde(default)]` \
                 on a new field"
            }
            BlockCause::MissingCode => "give it to every node's builder",
            BlockCause::AwaitsUpgrade => "finish the upgrade; the workflow then goes on by itself",
            BlockCause::Blocking => {
                "move blocking calls and long computations into an activity, since every replay \
                 repeats them; the workflow goes on if the code returns"
            }
        };
        let detail = shorten(detail.to_string(), DETAIL_BYTES_MAX);
        Self { cause, step, detail, recorded: None, asked: None, fix: fix.into() }
    }

    pub(super) fn unreadable_history(why: impl fmt::Display) -> Self {
        Self::new(BlockCause::Unreadable, 0, format!("its history cannot be read: {why}"))
    }

    pub(super) fn mismatch(step: u64, recorded: Option<String>, asked: Option<String>) -> Self {
        let [recorded, asked] = [recorded, asked].map(|it| it.unwrap_or("no command".into()));
        let detail = format!("the history has {recorded}, and the code asked for {asked}");
        let blockage = Self::new(BlockCause::Mismatch, step, detail);
        Self { recorded: Some(recorded), asked: Some(asked), ..blockage }
    }

    /// For a mismatch of two values that have the same items.
    pub(super) fn blame_order(&mut self) {
        self.detail += "; the values differ only in the order of a sequence";
        self.fix =
            "give it a fixed order: sort what is collected from a `HashMap` or a set, or use \
                    a `BTreeMap` or a `BTreeSet`"
                .into();
    }
}

impl fmt::Display for Blockage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at step {}, {}; to fix it, {}", self.step, self.detail, self.fix)
    }
}

impl std::error::Error for Blockage {}
