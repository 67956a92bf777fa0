//! The `[actors]` section.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Far more threads than any machine has cores: a larger number is a slip.
const SCHEDULERS_MAX: usize = 1024;

/// Settings of a node's actors.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The threads that run actors at the start. The default, 0, means one for each core.
    pub schedulers: usize,
    /// The host's budget of such threads, up to which the architect may add more. The default, 0,
    /// means as many as `schedulers`.
    pub schedulers_max: usize,
    /// The messages that a mailbox holds, unless its actor's [`Spec`](super::Spec) says otherwise.
    pub mailbox_capacity: usize,
    /// How long an ask waits for its reply, and a tell for room.
    #[serde(with = "crate::codec::units::duration")]
    pub ask_timeout: Duration,
    /// How long an actor may take to start before that counts as a failure.
    #[serde(with = "crate::codec::units::duration")]
    pub start_timeout: Duration,
    /// How long an actor may take to stop before it is killed.
    #[serde(with = "crate::codec::units::duration")]
    pub stop_timeout: Duration,
    /// How long all actors together may take to stop before the rest are killed.
    #[serde(with = "crate::codec::units::duration")]
    pub shutdown_timeout: Duration,
    /// The restarts allowed within `restart_window`: to each child of the root, and by default to
    /// all children of another supervisor together.
    pub max_restarts: u32,
    /// The period over which restarts are counted.
    #[serde(with = "crate::codec::units::duration")]
    pub restart_window: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            schedulers: 0,
            schedulers_max: 0,
            mailbox_capacity: 1024,
            ask_timeout: Duration::from_secs(5),
            start_timeout: Duration::from_secs(30),
            stop_timeout: Duration::from_secs(5),
            shutdown_timeout: Duration::from_secs(30),
            max_restarts: 10,
            restart_window: Duration::from_secs(30),
        }
    }
}

impl Config {
    /// The first key whose value cannot work, and what it must be.
    pub(crate) fn check(&self) -> Result<(), (&'static str, String)> {
        if self.schedulers > SCHEDULERS_MAX {
            return Err(("actors.schedulers", format!("must be at most {SCHEDULERS_MAX}")));
        }
        if self.schedulers_max > SCHEDULERS_MAX {
            return Err(("actors.schedulers_max", format!("must be at most {SCHEDULERS_MAX}")));
        }
        if (1..self.schedulers).contains(&self.schedulers_max) {
            return Err(("actors.schedulers_max", "must be at least `schedulers`".to_owned()));
        }
        let zeroes = [
            ("actors.mailbox_capacity", self.mailbox_capacity == 0),
            ("actors.ask_timeout", self.ask_timeout.is_zero()),
            ("actors.start_timeout", self.start_timeout.is_zero()),
            ("actors.stop_timeout", self.stop_timeout.is_zero()),
            ("actors.shutdown_timeout", self.shutdown_timeout.is_zero()),
            ("actors.restart_window", self.restart_window.is_zero()),
        ];
        match zeroes.into_iter().find(|&(_, is_zero)| is_zero) {
            Some((key, _)) => Err((key, "must be more than zero".to_owned())),
            None => Ok(()),
        }
    }
}
