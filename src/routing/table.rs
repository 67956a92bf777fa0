//! What this node knows of the cluster's pools, for all its routers.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Distance, Health,
    choice::{Candidate, HealthEpoch, PoolId},
    spec::RouteRules,
    wire::PoolsReport,
};
use crate::{
    collections::VecMap,
    ids::NodeName,
    membership::{Liveness, View},
    transport::Link,
};

/// A node that was cut off gets its links back one by one, and has them all after this.
const REJOINING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct PoolTable(Mutex<Peers>);

#[derive(Default)]
struct Peers {
    /// Each node that has answered, or has failed to. This node is one of them.
    by_name: VecMap<NodeName, PeerPools>,
    last_epoch: u64,
    /// When this node was last seen to reach no majority.
    cut_off: Option<Instant>,
}

#[derive(Default)]
struct PeerPools {
    /// Kept when the node is lost, so that its pools are known to exist.
    report: Arc<PoolsReport>,
    link_state: PeerLink,
    /// Changes whenever the node may have been lost to others.
    epoch: u64,
    load: VecMap<Arc<str>, PoolLoad>,
}

#[derive(Default)]
pub(super) enum PeerLink {
    #[default]
    Lost,
    Own,
    Over(Link),
}

#[derive(Default)]
struct PoolLoad {
    /// The last report's jobs that were not this node's asks, and this node's tells since.
    others: usize,
    /// This node's asks that have no answer yet.
    asks: usize,
}

/// Counts as an ask at its pool until it is dropped.
pub(super) struct PendingAskGuard<'a> {
    table: &'a PoolTable,
    pool_id: &'a PoolId,
}

impl PeerLink {
    fn is_good(&self) -> bool {
        match self {
            Self::Lost => false,
            Self::Own => true,
            Self::Over(link) => link.is_open() && !link.is_suspect(),
        }
    }
}

impl Peers {
    fn covers(&self, view: &View) -> bool {
        view.members.keys().all(|node| self.by_name.contains_key(node))
    }

    /// Of the members that have not left: how many are reached, and how many are not.
    fn reach(&self, view: &View) -> (usize, usize) {
        let present = || view.members.values().filter(|it| it.liveness != Liveness::Left);
        let peers = present().filter_map(|it| self.by_name.get(&it.name));
        let reached = peers.filter(|peer| peer.link_state.is_good()).count();
        (reached, present().count() - reached)
    }
}

impl PoolTable {
    pub(super) fn note_report(
        &self,
        node: &NodeName,
        report: Arc<PoolsReport>,
        link_state: PeerLink,
    ) {
        let peers = &mut *self.0.lock();
        let peer = peers.by_name.entry(node.clone()).or_default();
        if !peer.link_state.is_good() {
            peers.last_epoch += 1;
            peer.epoch = peers.last_epoch;
        }
        peer.load.retain(|pool, _| report.pools.contains_key(pool));
        for (name, pool) in &report.pools {
            let load = peer.load.entry(name.clone()).or_default();
            load.others = pool.jobs.saturating_sub(load.asks);
        }
        peer.report = report;
        peer.link_state = link_state;
    }

    pub(super) fn lost(&self, node: &NodeName) {
        self.0.lock().by_name.entry(node.clone()).or_default().link_state = PeerLink::Lost;
    }

    pub(super) fn forget(&self, node: &NodeName) {
        self.0.lock().by_name.remove(node);
    }

    /// Begins a new epoch for nodes that are silent now, even if they speak again on the same link.
    pub(super) fn note_silences(&self, view: &View) {
        let peers = &mut *self.0.lock();
        peers.last_epoch += 1;
        let silent = peers.by_name.values_mut().filter(|peer| !peer.link_state.is_good());
        silent.for_each(|peer| peer.epoch = peers.last_epoch);
        let (reached, missing) = peers.reach(view);
        if reached <= missing && peers.covers(view) {
            peers.cut_off = Some(Instant::now());
        }
    }

    /// Whether it is the nodes out of reach that have gone, and not this one.
    pub(super) fn reaches_majority(&self, view: &View) -> bool {
        let peers = self.0.lock();
        let (reached, missing) = peers.reach(view);
        let is_rejoining = peers.cut_off.is_some_and(|at| at.elapsed() < REJOINING);
        missing == 0 || (reached > missing && !is_rejoining)
    }

    /// Whether every member has answered, or has failed to.
    pub(super) fn covers(&self, view: &View) -> bool {
        self.0.lock().covers(view)
    }

    pub(super) fn candidates(
        &self,
        view: &View,
        me: &NodeName,
        rules: &RouteRules,
    ) -> Vec<Candidate> {
        let Some(me) = view.members.get(me) else { return Vec::new() };
        let peers = self.0.lock();
        let mut candidates = Vec::new();
        for (preference, name) in rules.pools.iter().enumerate() {
            for member in view.members.values() {
                let Some(peer) = peers.by_name.get(&member.name) else { continue };
                let Some(pool) = peer.report.pools.get(name) else { continue };
                if !rules.capabilities.is_subset(&member.capabilities) {
                    continue;
                }
                let is_there = peer.link_state.is_good() && member.liveness != Liveness::Left;
                let load = peer.load.get(name);
                candidates.push(Candidate {
                    pool_id: PoolId { node: member.name.clone(), pool: name.clone() },
                    preference,
                    distance: match (member.region == me.region, member.zone == me.zone) {
                        (true, true) => Distance::Zone,
                        (true, false) => Distance::Region,
                        (false, _) => Distance::Abroad,
                    },
                    is_own: member.name == me.name,
                    health: if is_there { pool.health.clone() } else { Health::Unreachable },
                    may_be_slow: pool.may_be_slow,
                    epoch: HealthEpoch { of_link: peer.epoch, of_pool: pool.since },
                    workers: pool.workers,
                    jobs: load.map_or(0, |load| load.others.saturating_add(load.asks)),
                });
            }
        }
        candidates
    }

    pub(super) fn count_tell(&self, pool_id: &PoolId) {
        self.change(pool_id, |load| load.others = load.others.saturating_add(1));
    }

    pub(super) fn count_ask<'a>(&'a self, pool_id: &'a PoolId) -> PendingAskGuard<'a> {
        self.change(pool_id, |load| load.asks += 1);
        PendingAskGuard { table: self, pool_id }
    }

    fn change(&self, pool_id: &PoolId, change: impl FnOnce(&mut PoolLoad)) {
        let mut peers = self.0.lock();
        let peer = peers.by_name.get_mut(&pool_id.node);
        if let Some(load) = peer.and_then(|peer| peer.load.get_mut(&pool_id.pool)) {
            change(load);
        }
    }
}

impl Drop for PendingAskGuard<'_> {
    fn drop(&mut self) {
        // The node may have been forgotten and met again meanwhile.
        self.table.change(self.pool_id, |load| load.asks = load.asks.saturating_sub(1));
    }
}
