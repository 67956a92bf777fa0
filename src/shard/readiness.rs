//! Whether a node should get traffic, and in words why not.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Roster, Shards};
use crate::membership::Liveness;

impl Shards {
    /// Why this node should get no traffic, if it should not, and what to do if that will not pass.
    pub(crate) fn unready(&self) -> Option<String> {
        match (self.hindrance(), self.0.stranded.lock().clone()) {
            (Some(hindrance), Some(advice)) => Some(format!("{hindrance}; {advice}")),
            (hindrance, advice) => hindrance.or(advice),
        }
    }

    fn hindrance(&self) -> Option<String> {
        let me = self.0.transport.identity();
        if self.0.leaving.load(Relaxed) {
            return Some("it is stopping".into());
        }
        if self.is_client() {
            return self.client_hindrance();
        }
        let Some(health) = *self.0.health.borrow() else {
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
        let live = all - roster.missing(&self.0.membership.view()).len();
        let unheard = roster.shards().filter(|&shard| self.0.directory.claim(shard).is_none());
        match (health.behind, unheard.count()) {
            _ if live <= all / 2 => Some(format!("it is in touch with {live} of {all} nodes")),
            (0, 0) => None,
            (0, unheard) => Some(format!("it knows no leader of {unheard} shards")),
            (behind, _) => Some(format!("{behind} of its replicas are catching up")),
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
        let (all, missing) = (roster.members.len(), roster.missing(&view).len());
        match roster.shards().filter(|&shard| !is_led(shard)).count() {
            _ if all - missing <= all / 2 => {
                Some(format!("it is in touch with {} of {all} nodes", all - missing))
            }
            0 => None,
            unled => Some(format!("it knows no live leader of {unled} shards")),
        }
    }
}
