//! The peers that this node's subscribers cannot hear at present. No I/O.
//!
//! When such a peer is linked again, it says which topics it has published on. If it never is,
//! nobody can say, so the end of its outage is a gap for all.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    collections::VecMap,
    ids::{Generation, NodeName},
};

/// What is known of one run of a peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PeerRun {
    pub(super) generation: Generation,
    pub(super) reach: Reachability,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reachability {
    Left,
    Silent,
    /// It seems to be up, and has no link for this node's subscriptions.
    Up,
    Linked,
}

#[derive(Default)]
pub(super) struct Outages {
    open: VecMap<NodeName, Outage>,
    /// Runs of peers that have stopped publishing, and whose every publication has arrived.
    finished: VecMap<NodeName, Generation>,
    /// As of the last update, unless there were no subscriptions then.
    known: Option<VecMap<NodeName, PeerRun>>,
}

struct Outage {
    generation: Generation,
    up_since: Option<Instant>,
    is_overdue: bool,
}

/// What the driver must do after an update.
#[derive(Default)]
pub(super) struct OutageUpdate {
    /// Peers that are up and lack a link.
    pub(super) to_dial: Vec<NodeName>,
    /// Those of them that are still worth waiting for.
    pub(super) expected: Vec<NodeName>,
    /// One of the others. New subscriptions begin without it.
    pub(super) overdue: Option<NodeName>,
    /// A peer of which all subscribers must now be told.
    pub(super) unheard: Option<NodeName>,
}

impl Outages {
    pub(super) fn finish(&mut self, peer: &NodeName, generation: Generation) {
        self.finished.insert(peer.clone(), generation);
    }

    pub(super) fn has_finished(&self, peer: &NodeName, generation: Generation) -> bool {
        self.finished.get(peer) == Some(&generation)
    }

    /// `peer_runs` is `None` while this node has no subscriptions.
    pub(super) fn update(
        &mut self,
        peer_runs: Option<VecMap<NodeName, PeerRun>>,
        patience: Duration,
        now: Instant,
    ) -> OutageUpdate {
        let mut update = OutageUpdate::default();
        let mut peers = peer_runs.clone().unwrap_or_default();
        let known = std::mem::replace(&mut self.known, peer_runs);
        for (name, left) in peers.iter().filter(|(_, it)| it.reach == Reachability::Left) {
            let is_new = |known: &VecMap<NodeName, PeerRun>| {
                known.get(name).is_none_or(|it| it.generation != left.generation)
            };
            // It has come and gone unseen.
            if known.as_ref().is_some_and(is_new) {
                update.unheard = Some(name.clone());
            }
        }
        peers.retain(|_, it| it.reach != Reachability::Left);
        let is_present =
            |name: &NodeName, run| peers.get(name).is_some_and(|it| it.generation == run);
        self.open.retain(|name, outage| {
            if !is_present(name, outage.generation) {
                if self.finished.get(name) != Some(&outage.generation) {
                    update.unheard = Some(name.clone());
                }
                return false;
            }
            peers[name].reach != Reachability::Linked
        });
        self.finished.retain(|name, generation| is_present(name, *generation));
        for (name, &PeerRun { generation, reach }) in &peers {
            if reach == Reachability::Linked || self.finished.contains_key(name) {
                continue;
            }
            let fresh = Outage { generation, up_since: None, is_overdue: false };
            let outage = self.open.entry(name.clone()).or_insert(fresh);
            outage.up_since = (reach == Reachability::Up).then(|| outage.up_since.unwrap_or(now));
            let Some(since) = outage.up_since else { continue };
            update.to_dial.push(name.clone());
            if now - since < patience {
                update.expected.push(name.clone());
                continue;
            }
            update.overdue = Some(name.clone());
            if !std::mem::replace(&mut outage.is_overdue, true) {
                update.unheard = Some(name.clone());
            }
        }
        update
    }
}
