//! What this node knows of the cluster's pools, for all its routers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Distance, Health,
    choice::{Candidate, Seat, Spell},
    spec::Terms,
    wire::Report,
};
use crate::{
    ids::NodeName,
    membership::{Liveness, View},
    transport::Link,
};

/// A node that was cut off gets its links back one by one, and has them all after this.
const REJOINING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Table(Mutex<Peers>);

#[derive(Default)]
struct Peers {
    /// Each node that has answered, or has failed to. This node is one of them.
    by_name: BTreeMap<NodeName, Peer>,
    spells: u64,
    /// When this node was last seen to reach no majority.
    cut_off: Option<Instant>,
}

#[derive(Default)]
struct Peer {
    /// Kept when the node is lost, so that its pools are known to exist.
    report: Arc<Report>,
    contact: Contact,
    /// Changes whenever the node may have been lost to others.
    spell: u64,
    usage: BTreeMap<Arc<str>, Usage>,
}

#[derive(Default)]
pub(super) enum Contact {
    #[default]
    Lost,
    Own,
    Over(Link),
}

#[derive(Default)]
struct Usage {
    /// The last report's jobs that were not this node's asks, and this node's tells since.
    others: usize,
    /// This node's asks that have no answer yet.
    asks: usize,
}

/// Counts as an ask at its seat until it is dropped.
pub(super) struct Occupancy<'a>(&'a Table, &'a Seat);

impl Contact {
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

    /// Of the members that have not left: how many are in good contact, and how many are not.
    fn reach(&self, view: &View) -> (usize, usize) {
        let present = || view.members.values().filter(|it| it.liveness != Liveness::Left);
        let peers = present().filter_map(|it| self.by_name.get(&it.name));
        let reached = peers.filter(|peer| peer.contact.is_good()).count();
        (reached, present().count() - reached)
    }
}

impl Table {
    pub(super) fn heard(&self, node: &NodeName, report: Arc<Report>, contact: Contact) {
        let peers = &mut *self.0.lock();
        let peer = peers.by_name.entry(node.clone()).or_default();
        if !peer.contact.is_good() {
            peers.spells += 1;
            peer.spell = peers.spells;
        }
        peer.usage.retain(|pool, _| report.pools.contains_key(pool));
        for (name, pool) in &report.pools {
            let usage = peer.usage.entry(name.clone()).or_default();
            usage.others = pool.jobs.saturating_sub(usage.asks);
        }
        (peer.report, peer.contact) = (report, contact);
    }

    pub(super) fn lost(&self, node: &NodeName) {
        self.0.lock().by_name.entry(node.clone()).or_default().contact = Contact::Lost;
    }

    pub(super) fn forget(&self, node: &NodeName) {
        self.0.lock().by_name.remove(node);
    }

    /// Ends the spells of nodes that are silent now, even if they speak again on the same link.
    pub(super) fn note_silences(&self, view: &View) {
        let peers = &mut *self.0.lock();
        peers.spells += 1;
        let silent = peers.by_name.values_mut().filter(|peer| !peer.contact.is_good());
        silent.for_each(|peer| peer.spell = peers.spells);
        let (reached, missing) = peers.reach(view);
        if reached <= missing && peers.covers(view) {
            peers.cut_off = Some(Instant::now());
        }
    }

    /// Whether it is the nodes out of reach that have gone, and not this one.
    pub(super) fn may_overrule(&self, view: &View) -> bool {
        let peers = self.0.lock();
        let (reached, missing) = peers.reach(view);
        let is_rejoining = peers.cut_off.is_some_and(|at| at.elapsed() < REJOINING);
        missing == 0 || (reached > missing && !is_rejoining)
    }

    /// Whether every member has answered, or has failed to.
    pub(super) fn covers(&self, view: &View) -> bool {
        self.0.lock().covers(view)
    }

    pub(super) fn candidates(&self, view: &View, me: &NodeName, terms: &Terms) -> Vec<Candidate> {
        let Some(me) = view.members.get(me) else { return Vec::new() };
        let peers = self.0.lock();
        let mut candidates = Vec::new();
        for (preference, name) in terms.pools.iter().enumerate() {
            for member in view.members.values() {
                let Some(peer) = peers.by_name.get(&member.name) else { continue };
                let Some(pool) = peer.report.pools.get(name) else { continue };
                if !terms.capabilities.is_subset(&member.capabilities) {
                    continue;
                }
                let is_there = peer.contact.is_good() && member.liveness != Liveness::Left;
                let usage = peer.usage.get(name);
                candidates.push(Candidate {
                    seat: Seat { node: member.name.clone(), pool: name.clone() },
                    preference,
                    distance: match (member.region == me.region, member.zone == me.zone) {
                        (true, true) => Distance::Zone,
                        (true, false) => Distance::Region,
                        (false, _) => Distance::Abroad,
                    },
                    is_own: member.name == me.name,
                    health: if is_there { pool.health.clone() } else { Health::Unreachable },
                    may_be_slow: pool.may_be_slow,
                    spell: Spell(peer.spell, pool.since),
                    workers: pool.workers,
                    jobs: usage.map_or(0, |usage| usage.others.saturating_add(usage.asks)),
                });
            }
        }
        candidates
    }

    pub(super) fn told(&self, seat: &Seat) {
        self.change(seat, |usage| usage.others = usage.others.saturating_add(1));
    }

    pub(super) fn occupy<'a>(&'a self, seat: &'a Seat) -> Occupancy<'a> {
        self.change(seat, |usage| usage.asks += 1);
        Occupancy(self, seat)
    }

    fn change(&self, seat: &Seat, change: impl FnOnce(&mut Usage)) {
        let mut peers = self.0.lock();
        let peer = peers.by_name.get_mut(&seat.node);
        if let Some(usage) = peer.and_then(|peer| peer.usage.get_mut(&seat.pool)) {
            change(usage);
        }
    }
}

impl Drop for Occupancy<'_> {
    fn drop(&mut self) {
        // The node may have been forgotten and met again meanwhile.
        self.0.change(self.1, |usage| usage.asks = usage.asks.saturating_sub(1));
    }
}
