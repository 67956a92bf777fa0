//! Who leads each shard, as far as this node has heard.
//!
//! A leader publishes a claim: straight to its peers, which is quick, and by gossip, which also
//! reaches nodes that it cannot. Claims only guide callers; the lease decides.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use dashmap::DashMap;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::{Format, Releases};
use crate::{
    actor::Reason,
    collections::{VecMap, VecSet},
    ids::{ClusterId, NodeName, ReplicaId, ShardId, StoreId, Term},
    membership::{Liveness, Member, View},
    remote::{Location, Locator},
};

/// What a leader says of its shard.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) term: Term,
    /// Orders the claims of one term.
    pub(super) revision: u64,
    pub(crate) leader: NodeName,
    pub(crate) serving: bool,
    pub(crate) replicas: Vec<ClaimedReplica>,
    /// Every replica id up to this one has been used.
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

    fn from_gossip(key: &str, value: &str) -> Option<(ShardId, Self)> {
        let shard = ShardId(key.strip_prefix("shard:")?.parse().ok()?);
        Some((shard, serde_json::from_str(value).ok()?))
    }
}

/// What gossip has of `node`, if it shows it alive.
pub(super) fn live_member<'a>(view: &'a View, node: &NodeName) -> Option<&'a Member> {
    view.members.get(node).filter(|member| member.liveness == Liveness::Live)
}

struct KnownClaim {
    claim: Arc<Claim>,
    /// The same, as callers need it.
    location: Arc<Location>,
    learnt: Instant,
}

pub(crate) struct Directory {
    entries: DashMap<ShardId, KnownClaim>,
    changed: watch::Sender<()>,
    elections: AtomicU64,
    /// For each shard, this node's reads of the nearest replica: on other nodes, and here. It is
    /// set when this node has a cluster.
    reads: OnceLock<Box<[[AtomicU64; 2]]>>,
    releases: Releases,
}

impl Directory {
    pub(super) fn new(releases: Releases) -> Self {
        Self {
            releases,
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
        self.changed.send_replace(());
    }

    /// The number of shards. Waits until this node has a cluster.
    pub(crate) async fn counted(&self) -> u16 {
        if self.reads.get().is_none() {
            let _ = self.changes().wait_for(|()| self.reads.get().is_some()).await;
        }
        self.shard_count().expect("the sender is our own field, so the wait cannot fail")
    }

    pub(crate) fn claim(&self, shard: ShardId) -> Option<Arc<Claim>> {
        self.entries.get(&shard).map(|entry| entry.claim.clone())
    }

    /// The shard's claim, if that says that it is served, and the process that made it is alive.
    pub(crate) fn live_claim(&self, shard: ShardId, view: &View) -> Option<Arc<Claim>> {
        let known = self.entries.get(&shard).filter(|known| known.claim.serving)?;
        let leader = live_member(view, &known.claim.leader)?;
        // A claim outlives its process. One from before the leader was last seen to come up counts
        // only if the present process gossips it.
        let is_current =
            known.learnt >= leader.since || leader.values.contains_key(&Claim::gossip_key(shard));
        is_current.then(|| known.claim.clone())
    }

    /// The nodes that vote in any data shard.
    pub(super) fn voters(&self) -> VecSet<NodeName> {
        let mut voters = VecSet::new();
        for known in self.entries.iter().filter(|known| *known.key() != ShardId::CONTROL) {
            voters.extend(known.claim.voters().cloned());
        }
        voters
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
        if let Some(known) = self.claim(shard) {
            if age(&known) >= age(&claim) {
                return;
            }
            self.elections.fetch_add(claim.term.0 - known.term.0, Relaxed);
        }
        let relays = claim.replicas.iter().filter(|it| it.answers && it.node != claim.leader);
        let location = Location {
            node: claim.leader.clone(),
            term: claim.term,
            serving: claim.serving,
            relays: relays.map(|replica| replica.node.clone()).collect(),
        };
        let known =
            KnownClaim { claim: claim.into(), location: location.into(), learnt: Instant::now() };
        self.entries.insert(shard, known);
        self.changed.send_replace(());
    }
}

/// Reads the claims in gossip. It keeps each node's values, so as to decode only what has changed.
#[derive(Default)]
pub(super) struct GossipReader(VecMap<NodeName, BTreeMap<String, String>>);

impl GossipReader {
    /// Until a client has a `cluster`, gossip may show the nodes of several.
    pub(super) fn read(&mut self, view: &View, cluster: Option<ClusterId>, into: &Directory) {
        self.0.retain(|name, _| view.members.contains_key(name));
        for member in view.members.values().filter(|it| cluster.is_some() && it.cluster == cluster)
        {
            let read = self.0.entry(member.name.clone()).or_default();
            if *read == member.values {
                continue;
            }
            let fresh = member.values.iter().filter(|(key, value)| read.get(*key) != Some(value));
            for (shard, claim) in fresh.filter_map(|(key, value)| Claim::from_gossip(key, value)) {
                into.learn(shard, claim);
            }
            read.clone_from(&member.values);
        }
    }
}

impl Locator for Directory {
    fn shard_count(&self) -> Option<u16> {
        self.reads.get().map(|reads| reads.len() as u16)
    }

    fn locate(&self, shard: ShardId) -> Option<Arc<Location>> {
        self.entries.get(&shard).map(|entry| entry.location.clone())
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
