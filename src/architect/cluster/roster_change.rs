//! The changes that the cluster's rules make to the roster, and how long they are given to show.

use std::time::Duration;

use crate::{
    architect::rule::{Review, Trial},
    ids::{NodeName, ShardId},
    shard::{Roster, Shards},
};

/// After a change, the nodes' loads take this long to be measured and gossiped anew.
pub(super) const SETTLE_TIME: Duration = Duration::from_secs(5);

/// What has not moved by then will not: it outlasts hand-overs, and the copying of most shards.
pub(super) const EFFECT_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) const FIRST_COOLDOWN: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum RosterChange {
    /// Gives a shard's lead to a node, or back to the ring's choice.
    Pin(ShardId, Option<NodeName>),
    /// Sets or clears the region that the leads stay in.
    Region(Option<String>),
    /// Whether a node is kept from leading.
    Shun(NodeName, bool),
    /// Whether a node has a read replica of a shard.
    Reader(ShardId, NodeName, bool),
    Retire(NodeName),
}

impl RosterChange {
    pub(super) async fn commit(&self, shards: &Shards) -> Result<(), String> {
        let change = |roster: &mut Roster| {
            match self.clone() {
                Self::Pin(shard, node) => roster.pin(shard, node),
                Self::Region(region) => roster.lead_region = region,
                Self::Shun(node, true) => _ = roster.shunned.insert(node),
                Self::Shun(node, false) => _ = roster.shunned.remove(&node),
                Self::Reader(shard, node, true) => _ = roster.readers.insert((shard, node)),
                Self::Reader(shard, node, false) => _ = roster.readers.remove(&(shard, node)),
                Self::Retire(node) => roster.retire(&node),
            }
            Ok(())
        };
        amend_roster(shards, &change).await.map(drop)
    }
}

/// Commits `change`, unless it refuses or changes nothing, and returns the roster as it was before.
/// An unreadable roster stops the node by way of the shards' own reads.
pub(super) async fn amend_roster(
    shards: &Shards,
    change: &dyn Fn(&mut Roster) -> Result<(), String>,
) -> Result<Roster, String> {
    let mut result = Err(String::new());
    let mut is_unchanged = false;
    let amended = shards.amend(|roster| {
        let before = roster.clone();
        let changed = change(roster);
        is_unchanged = *roster == before;
        result = changed.map(|()| before);
    });
    match amended.await.unwrap_or(false) || is_unchanged {
        true => result,
        false => Err("the control shard did not confirm the change".into()),
    }
}

impl<C> Trial<C> {
    /// It has helped once it `is_done`, and has failed for `reason` if it is not so in time.
    pub(super) fn helps_if(
        &self,
        is_done: bool,
        observed: f64,
        reason: &str,
        undo: Option<C>,
    ) -> Review<C> {
        if is_done {
            return Some(self.helped(observed));
        }
        (self.age >= EFFECT_TIMEOUT).then(|| self.failed(observed, reason, undo, FIRST_COOLDOWN))
    }
}
