//! Who leads each shard, as far as this node has heard.
//!
//! A leader publishes a claim: straight to its peers, which is quick, and by gossip, which also
//! reaches nodes that it cannot. Claims only guide callers; the lease decides.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use dashmap::DashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Format, Releases};
use crate::{
    actor::Reason,
    ids::{NodeName, ReplicaId, ShardId, StoreId, Term},
    membership::View,
    remote::{Location, Locator},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) term: Term,
    /// Orders the claims of one term.
    pub(super) revision: u64,
    pub(crate) leader: NodeName,
    pub(crate) serving: bool,
    pub(crate) replicas: Vec<ClaimedReplica>,
    pub(super) last_id: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ClaimedReplica {
    pub(super) id: ReplicaId,
    pub(crate) node: NodeName,
    pub(super) store: StoreId,
    pub(crate) votes: bool,
    /// Whether the leader has heard from it lately.
    pub(crate) answers: bool,
    /// Whether it also has what is committed, on a disk that answers.
    pub(super) keeps_up: bool,
}

impl Claim {
    pub(crate) fn voters(&self) -> impl Iterator<Item = &NodeName> {
        self.replicas.iter().filter(|replica| replica.votes).map(|replica| &replica.node)
    }

    /// The voters, without those whose node is known to run on other data now.
    pub(crate) fn existing_voters(&self, view: &View) -> impl Iterator<Item = &NodeName> {
        let exists = |replica: &&ClaimedReplica| {
            view.members.get(&replica.node).is_none_or(|seen| seen.store == replica.store)
        };
        self.replicas.iter().filter(|it| it.votes).filter(exists).map(|replica| &replica.node)
    }

    /// Ids are never used twice, so one that was given out and is gone is gone for good.
    pub(super) fn has_removed(&self, id: ReplicaId) -> bool {
        id.0 <= self.last_id && self.replicas.iter().all(|replica| replica.id != id)
    }

    pub(super) fn gossip_key(shard: ShardId) -> String {
        format!("shard:{shard}")
    }

    pub(super) fn to_gossip(&self) -> String {
        serde_json::to_string(self).expect("a claim holds only plain data")
    }

    pub(super) fn from_gossip(key: &str, value: &str) -> Option<(ShardId, Self)> {
        let shard = ShardId(key.strip_prefix("shard:")?.parse().ok()?);
        Some((shard, serde_json::from_str(value).ok()?))
    }
}

pub(crate) struct Directory {
    count: OnceLock<u16>,
    entries: DashMap<ShardId, (Arc<Claim>, Arc<Location>)>,
    changed: watch::Sender<()>,
    elections: AtomicU64,
    /// For each shard, this node's reads of the nearest replica: on other nodes, and here.
    reads: OnceLock<Box<[[AtomicU64; 2]]>>,
    releases: Releases,
}

impl Directory {
    pub(super) fn new(releases: Releases) -> Self {
        Self {
            releases,
            count: OnceLock::new(),
            reads: OnceLock::new(),
            entries: DashMap::with_shard_amount(16),
            changed: watch::Sender::new(()),
            elections: AtomicU64::new(0),
        }
    }

    pub(crate) fn releases(&self) -> &Releases {
        &self.releases
    }

    pub(super) fn set_shard_count(&self, count: u16) {
        self.reads.get_or_init(|| (0..count).map(|_| Default::default()).collect());
        self.count.get_or_init(|| count);
        self.changed.send_replace(());
    }

    /// Waits until this node has a cluster.
    pub(crate) async fn counted(&self) -> u16 {
        if self.count.get().is_none() {
            let _ = self.changes().wait_for(|()| self.count.get().is_some()).await;
        }
        *self.count.get().expect("the sender is our own field, so the wait cannot fail")
    }

    pub(crate) fn claim(&self, shard: ShardId) -> Option<Arc<Claim>> {
        self.entries.get(&shard).map(|entry| entry.0.clone())
    }

    /// The shards whose nearest replica was read since the last call, each with the reads that went
    /// to another node and those that stayed here.
    pub(crate) fn take_reads(&self) -> impl Iterator<Item = (ShardId, [u64; 2])> {
        let counts = self.reads.get().into_iter().flatten();
        let taken = counts.map(|counts| counts.each_ref().map(|count| count.swap(0, Relaxed)));
        (0..).map(ShardId).zip(taken).filter(|(_, counts)| *counts != [0, 0])
    }

    /// The terms by which all shards have advanced since this node first heard of each.
    #[cfg(feature = "http")]
    pub(crate) fn elections(&self) -> u64 {
        self.elections.load(Relaxed)
    }

    /// Keeps `claim` if it is the newest. Only one task calls this: the driver, or a client's.
    pub(super) fn learn(&self, shard: ShardId, claim: Claim) {
        let age = |claim: &Claim| (claim.term, claim.revision);
        if self.claim(shard).is_some_and(|known| age(&known) >= age(&claim)) {
            return;
        }
        let terms = self.claim(shard).map_or(0, |known| claim.term.0 - known.term.0);
        self.elections.fetch_add(terms, Relaxed);
        let relays = claim.replicas.iter().filter(|it| it.answers && it.node != claim.leader);
        let location = Location {
            node: claim.leader.clone(),
            term: claim.term,
            serving: claim.serving,
            relays: relays.map(|replica| replica.node.clone()).collect(),
        };
        self.entries.insert(shard, (Arc::new(claim), Arc::new(location)));
        self.changed.send_replace(());
    }
}

impl Locator for Directory {
    fn shard_count(&self) -> Option<u16> {
        self.count.get().copied()
    }

    fn locate(&self, shard: ShardId) -> Option<Arc<Location>> {
        self.entries.get(&shard).map(|entry| entry.1.clone())
    }

    fn count_read(&self, shard: ShardId, is_local: bool) {
        if let Some(counts) = self.reads.get().and_then(|reads| reads.get(shard.index())) {
            counts[usize::from(is_local)].fetch_add(1, Relaxed);
        }
    }

    fn withheld(&self, kind: &str, message: &str) -> Option<Reason> {
        let types = [Format::actor(kind), Format::entity(kind)];
        let messages = [Format::message(kind, message), Format::command(kind, message)];
        self.releases.withheld(types.into_iter().chain(messages))
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}
