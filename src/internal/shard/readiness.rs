//! Whether a node should get traffic, and in words why not.

use std::{convert::Infallible, time::Duration};

use super::{Shards, directory::live_member, lease_rules::Timing};

/// Far below the time after which the thread counts as stalled.
const TURN_INTERVAL: Duration = Duration::from_millis(500);

impl Shards {
    /// Why this node should get no traffic, if it should not, and what to do if that will not pass.
    pub(crate) fn unready(&self) -> Option<String> {
        let unready_cause = self.unready_cause()?;
        Some(match self.lost_majority_advice() {
            Some(advice) => format!("{unready_cause}; {advice}"),
            None => unready_cause,
        })
    }

    /// What to do, while some shards have lost their majority. That alone makes no node unready:
    /// nearly every node has a part in one of them, and the other shards go on.
    pub(crate) fn lost_majority_advice(&self) -> Option<String> {
        self.0.lost_majority_advice.lock().clone()
    }

    /// For how long the thread that runs Raft has had no turn.
    pub(crate) fn stalled_for(&self) -> Duration {
        self.0.context.env.now().since(*self.0.last_turn.lock()).saturating_sub(TURN_INTERVAL)
    }

    /// Runs on the Raft thread, to show that it is not blocked.
    pub(super) async fn note_turns(&self) -> Infallible {
        loop {
            *self.0.last_turn.lock() = self.0.context.env.now();
            tokio::time::sleep(TURN_INTERVAL).await;
        }
    }

    fn unready_cause(&self) -> Option<String> {
        let me = self.0.transport.identity();
        if self.is_leaving() {
            return Some("it is stopping".into());
        }
        let stalled = self.stalled_for();
        if stalled > Timing(self.0.config.lease).lag_max() {
            return Some(format!("its main thread has been blocked for {}s", stalled.as_secs()));
        }
        if self.is_client() {
            return self.client_unready_cause();
        }
        let Some(report) = *self.0.report.borrow() else {
            return Some(format!("it has no cluster yet: {}", self.0.obstacle.lock()));
        };
        let Some(roster) = self.roster().filter(|it| it.member_on(&me.name, me.store).is_some())
        else {
            return Some("it has not been admitted; that takes a majority of the cluster".into());
        };
        if !self.is_release_accepted() {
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
        match (report.unreadiness, unheard.count()) {
            _ if live <= all / 2 => Some(format!("it is in touch with {live} of {all} nodes")),
            (_, 0) => report.unreadiness.map(|cause| cause.to_string()),
            (_, unheard) => Some(format!("it knows no leader of {unheard} shards")),
        }
    }

    /// Why this client cannot call every shard, if it cannot.
    fn client_unready_cause(&self) -> Option<String> {
        let Some(roster) = self.roster() else {
            return Some("it is a client, and no host of a cluster has answered it".into());
        };
        let view = self.0.membership.view();
        let is_led = |shard| {
            self.directory().claim(shard).is_some_and(|it| live_member(&view, &it.leader).is_some())
        };
        let all = roster.members.len();
        let missing = roster.missing(&view).len();
        match roster.shards().filter(|&shard| !is_led(shard)).count() {
            _ if all - missing <= all / 2 => {
                Some(format!("it is in touch with {} of {all} nodes", all - missing))
            }
            0 => None,
            leaderless => Some(format!("it knows no live leader of {leaderless} shards")),
        }
    }
}
