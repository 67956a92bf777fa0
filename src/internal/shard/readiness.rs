//! Whether a node should get traffic, and in words why not.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{Roster, Shards, timers::Timing};
use crate::membership::Liveness;

/// Far below the time after which the thread counts as stalled.
const TURN_INTERVAL: Duration = Duration::from_millis(500);

/// What the driver says of this node's replicas, at every probe.
#[derive(Debug, Clone, Copy)]
pub(super) struct Report {
    pub(super) leads: usize,
    pub(super) shortfall: Option<Shortfall>,
}

/// Why the other nodes cannot count on this one's replicas.
#[derive(Debug, Clone, Copy)]
pub(super) enum Shortfall {
    Disk(Duration),
    CatchingUp(usize),
    Behind(Duration),
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk(wait) => write!(f, "it has waited {}s for its disk", wait.as_secs()),
            Self::CatchingUp(count) => write!(f, "{count} of its replicas are catching up"),
            Self::Behind(lag) => write!(f, "its replicas are up to {}s behind", lag.as_secs()),
        }
    }
}

impl Shards {
    /// Why this node should get no traffic, if it should not, and what to do if that will not pass.
    pub(crate) fn unready(&self) -> Option<String> {
        let hindrance = self.hindrance()?;
        Some(match self.stranded() {
            Some(advice) => format!("{hindrance}; {advice}"),
            None => hindrance,
        })
    }

    /// What to do, while some shards have lost their majority. That alone makes no node unready:
    /// nearly every node has a part in one of them, and the other shards go on.
    pub(crate) fn stranded(&self) -> Option<String> {
        self.0.stranded.lock().clone()
    }

    /// For how long the thread that runs Raft has had no turn.
    pub(crate) fn stalled_for(&self) -> Duration {
        self.0.context.env.now().since(*self.0.last_turn.lock()).saturating_sub(TURN_INTERVAL)
    }

    pub(super) async fn note_turns(&self) -> Infallible {
        loop {
            *self.0.last_turn.lock() = self.0.context.env.now();
            tokio::time::sleep(TURN_INTERVAL).await;
        }
    }

    fn hindrance(&self) -> Option<String> {
        let me = self.0.transport.identity();
        if self.0.leaving.load(Relaxed) {
            return Some("it is stopping".into());
        }
        let stalled = self.stalled_for();
        if stalled > Timing(self.0.config.lease).lag_max() {
            return Some(format!("its main thread has been blocked for {}s", stalled.as_secs()));
        }
        if self.is_client() {
            return self.client_hindrance();
        }
        let Some(report) = *self.0.report.borrow() else {
            return Some(format!("it has no cluster yet: {}", *self.0.obstacle.borrow()));
        };
        let is_member = |roster: &Arc<Roster>| {
            roster.members.get(&me.name).is_some_and(|it| it.store == me.store)
        };
        let Some(roster) = self.roster().filter(is_member) else {
            return Some("it has not been admitted; that takes a majority of the cluster".into());
        };
        if !self.is_cleared() {
            return Some(
                "its release reads less than its last one, and a majority has yet to accept it"
                    .into(),
            );
        }
        if roster.draining.contains_key(&me.name) {
            return Some("it is being drained".into());
        }
        let all = roster.members.len();
        let live = all - self.absent(&roster).len();
        let unheard = roster.shards().filter(|&shard| self.0.directory.claim(shard).is_none());
        match (report.shortfall, unheard.count()) {
            _ if live <= all / 2 => Some(format!("it is in touch with {live} of {all} nodes")),
            (_, 0) => report.shortfall.map(|shortfall| shortfall.to_string()),
            (_, unheard) => Some(format!("it knows no leader of {unheard} shards")),
        }
    }

    /// Why this client cannot call every shard, if it cannot.
    fn client_hindrance(&self) -> Option<String> {
        let Some(roster) = self.roster() else {
            return Some("it is a client, and no host of a cluster has answered it".into());
        };
        let view = self.0.membership.view();
        let is_led = |shard| {
            let leader = self.directory().claim(shard).and_then(|it| view.members.get(&it.leader));
            leader.is_some_and(|it| it.liveness == Liveness::Live)
        };
        let all = roster.members.len();
        let missing = roster.missing(&view).len();
        match roster.shards().filter(|&shard| !is_led(shard)).count() {
            _ if all - missing <= all / 2 => {
                Some(format!("it is in touch with {} of {all} nodes", all - missing))
            }
            0 => None,
            unled => Some(format!("it knows no live leader of {unled} shards")),
        }
    }
}
