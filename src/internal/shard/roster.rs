//! The control shard's data: who belongs to the cluster, and where each shard should be.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Error,
    members::{Peer, Target},
    releases::{self, MemberRelease},
    state::{State, Table, Writes},
};
use crate::{
    codec::cbor::Record,
    ids::{ClusterId, NodeName, ShardId, StoreId},
    membership,
    placement::{self, LeadPreference, Site},
};

/// Keeps the roster small. A drained node also remembers its removal itself, unless it was down.
const FORMER_MAX: usize = 256;

/// Every member holds a replica of the control shard, so every member has the roster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub(super) cluster: ClusterId,
    /// Rises with every change.
    pub(super) version: u64,
    /// Fixed at founding: replicas that disagreed on it could hold two leases at once.
    pub(crate) lease: Duration,
    pub(crate) replicas: usize,
    pub(crate) members: BTreeMap<NodeName, Member>,
    /// Leaders chosen by the architect, in place of the ring's.
    pub(crate) pins: BTreeMap<ShardId, NodeName>,
    /// The region whose nodes lead, where they can.
    #[serde(default)]
    pub(crate) lead_region: Option<String>,
    /// Nodes whose schedulers are blocked. They keep their replicas, but lead nothing.
    #[serde(default)]
    pub(crate) shunned: BTreeSet<NodeName>,
    /// Replicas without a vote, on nodes that read a shard much.
    #[serde(default)]
    pub(crate) readers: BTreeSet<(ShardId, NodeName)>,
    /// The node that an architect is adding or removing. Whoever leads the control shard sees it
    /// through, and begins no other meanwhile.
    #[serde(default, rename = "errand")]
    provisioning: Option<(NodeName, Provisioning)>,
    /// For each shard its nodes, the preferred leader first. It follows [`Roster::ideal`] a few
    /// shards at a time.
    pub(crate) assignment: Vec<Vec<NodeName>>,
    /// The nodes that vote in the control shard.
    pub(super) control: Vec<NodeName>,
    /// Nodes that are being emptied, and so are left out of placement.
    pub(crate) draining: BTreeMap<NodeName, StoreId>,
    /// The latest to have been retired or drained, oldest first.
    former: Vec<FormerMember>,
    /// What the members' releases read, and what is in use.
    #[serde(default)]
    pub(super) releases: releases::ReleaseTable,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Provisioning {
    /// With the members before it.
    Add(BTreeSet<NodeName>),
    /// Drain it if it is a member, and release it.
    Remove,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct FormerMember {
    peer: Peer,
    /// A retired node may come back; a drained one may not.
    #[serde(rename = "is_shut_out")]
    is_banned: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) store: StoreId,
    pub(crate) address: SocketAddr,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
    /// `None` until its release is known.
    #[serde(default, rename = "enrolment")]
    pub(crate) release: Option<MemberRelease>,
}

impl From<&membership::Member> for Member {
    fn from(seen: &membership::Member) -> Self {
        Self {
            store: seen.store,
            address: seen.address,
            zone: seen.zone.clone(),
            region: seen.region.clone(),
            release: MemberRelease::of(seen),
        }
    }
}

impl Record for Roster {}

impl Roster {
    pub(super) fn founding(
        cluster: ClusterId,
        members: BTreeMap<NodeName, Member>,
        config: &super::Config,
    ) -> Self {
        let mut roster = Self {
            cluster,
            version: 1,
            lease: config.lease,
            replicas: config.replicas,
            members,
            pins: BTreeMap::new(),
            lead_region: None,
            shunned: BTreeSet::new(),
            readers: BTreeSet::new(),
            provisioning: None,
            assignment: vec![Vec::new(); config.shards.into()],
            control: Vec::new(),
            draining: BTreeMap::new(),
            former: Vec::new(),
            releases: releases::ReleaseTable::default(),
        };
        roster.found_on(&config.release);
        roster.assignment = roster.ideal();
        roster.control = roster.ideal_control();
        roster
    }

    pub(super) fn read(state: &State) -> Result<Option<Self>, Error> {
        let record = state.get(Table::Roster, &[])?;
        Ok(record.map(|bytes| Self::from_record(&bytes)).transpose()?)
    }

    pub(super) fn to_writes(&self) -> Writes {
        let mut writes = Writes::default();
        writes.put(Table::Roster, &[], self.to_record());
        writes
    }

    pub(crate) fn shard_count(&self) -> u16 {
        self.assignment.len() as u16
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.shard_count()).map(ShardId)
    }

    pub(super) fn shards_and_control(&self) -> impl Iterator<Item = ShardId> + use<> {
        self.shards().chain([ShardId::CONTROL])
    }

    /// The member `node`, unless the roster has it on another store.
    pub(super) fn member_on(&self, node: &NodeName, store: StoreId) -> Option<&Member> {
        self.members.get(node).filter(|member| member.store == store)
    }

    /// The nodes that are to vote in `shard`.
    pub(super) fn assigned(&self, shard: ShardId) -> &[NodeName] {
        if shard == ShardId::CONTROL { &self.control } else { &self.assignment[shard.index()] }
    }

    /// How many members are not being drained.
    pub(super) fn staying(&self) -> usize {
        self.members.keys().filter(|node| !self.draining.contains_key(*node)).count()
    }

    /// As many voters as `shard` should have, and the members allow.
    #[cfg(any(feature = "http", feature = "sim"))]
    pub(crate) fn voters_wanted(&self, shard: ShardId) -> usize {
        let wanted = if shard == ShardId::CONTROL { self.control_voters() } else { self.replicas };
        wanted.min(self.staying())
    }

    /// Where the ring and the pins put each shard.
    pub(crate) fn ideal(&self) -> Vec<Vec<NodeName>> {
        let standing = |site: &Site| self.standing(&site.name);
        placement::place_by(&self.sites(), self.shard_count(), self.replicas, &self.pins, standing)
    }

    /// Whether both have the same [`Roster::ideal`] and the same ideal control shard.
    pub(super) fn places_like(&self, other: &Self) -> bool {
        self.members == other.members
            && self.pins == other.pins
            && self.replicas == other.replicas
            && self.draining == other.draining
            && self.shunned == other.shunned
            && self.lead_region == other.lead_region
    }

    pub(crate) fn standing(&self, node: &NodeName) -> LeadPreference {
        let region = self.members.get(node).and_then(|member| member.region.as_ref());
        match region {
            _ if self.shunned.contains(node) => LeadPreference::Shunned,
            Some(region) if self.lead_region.as_ref() == Some(region) => LeadPreference::Preferred,
            _ => LeadPreference::Ordinary,
        }
    }

    /// Three voters even where shards have fewer replicas, so that one loss never freezes the roster.
    fn control_voters(&self) -> usize {
        self.replicas.max(3)
    }

    pub(super) fn ideal_control(&self) -> Vec<NodeName> {
        placement::place_control(&self.sites(), self.control_voters())
    }

    pub(crate) fn sites(&self) -> Vec<Site> {
        let site = |(name, member): (&NodeName, &Member)| Site {
            name: name.clone(),
            zone: member.zone.clone(),
            region: member.region.clone(),
        };
        let stays = |(name, _): &(&NodeName, &Member)| !self.draining.contains_key(*name);
        // The others may have been retired since the drains began.
        let any_stays = self.members.iter().any(|it| stays(&it));
        self.members.iter().filter(|it| stays(it) || !any_stays).map(site).collect()
    }

    /// `None` while the shard is still assigned to a retired node.
    pub(super) fn target(&self, shard: ShardId) -> Option<Target> {
        let peer = |node: &NodeName| {
            Some(Peer { node: node.clone(), store: self.members.get(node)?.store })
        };
        if shard == ShardId::CONTROL {
            let others = self.members.keys().filter(|node| !self.control.contains(node));
            let voters = self.control.iter().map(peer).collect::<Option<_>>()?;
            return Some(Target { voters, learners: others.filter_map(peer).collect() });
        }
        let assigned = &self.assignment[shard.index()];
        let readers = self.readers.iter().filter(|(read, node)| {
            *read == shard && !assigned.contains(node) && !self.draining.contains_key(node)
        });
        let learners = readers.filter_map(|(_, node)| peer(node)).collect();
        Some(Target { voters: assigned.iter().map(peer).collect::<Option<_>>()?, learners })
    }

    /// Makes `node` the shard's preferred leader, or with `None` leaves that to the ring.
    pub(crate) fn pin(&mut self, shard: ShardId, node: Option<NodeName>) {
        self.pins.remove(&shard);
        self.pins.extend(node.map(|node| (shard, node)));
    }

    /// Records that `node` is to be added to `members`, or without them, removed.
    pub(crate) fn begin_provisioning(
        &mut self,
        node: NodeName,
        members: Option<BTreeSet<NodeName>>,
    ) {
        self.provisioning = Some((node, members.map_or(Provisioning::Remove, Provisioning::Add)));
    }

    /// What [`Roster::begin_provisioning`] has recorded.
    pub(crate) fn provisioning(&self) -> Option<(&NodeName, Option<&BTreeSet<NodeName>>)> {
        self.provisioning.as_ref().map(|(node, provisioning)| match provisioning {
            Provisioning::Add(members) => (node, Some(members)),
            Provisioning::Remove => (node, None),
        })
    }

    /// Forgets the recorded change, if it is about `node`.
    pub(crate) fn end_provisioning(&mut self, node: &NodeName) {
        self.provisioning.take_if(|(provisioned, _)| provisioned == node);
    }

    /// Takes `node` out of the cluster, so that its replicas are placed elsewhere.
    pub(crate) fn retire(&mut self, node: &NodeName) {
        if let Some(member) = self.members.remove(node) {
            self.record_former(Peer { node: node.clone(), store: member.store }, false);
        }
        self.pins.retain(|_, pinned| pinned != node);
        self.readers.retain(|(_, reader)| reader != node);
        self.shunned.remove(node);
    }

    /// Ends the drain of `node`, unless that has been cancelled.
    pub(super) fn remove_drained(&mut self, node: &NodeName) {
        if let Some(store) = self.draining.remove(node) {
            self.retire(node);
            self.record_former(Peer { node: node.clone(), store }, true);
        }
    }

    pub(super) fn bans(&self, store: StoreId) -> bool {
        self.former.iter().any(|former| former.peer.store == store && former.is_banned)
    }

    /// The store on which `node` is a member, or last was.
    pub(super) fn store_of(&self, node: &NodeName) -> Option<StoreId> {
        let former = self.former.iter().rfind(|former| former.peer.node == *node);
        self.members.get(node).map(|it| it.store).or(former.map(|it| it.peer.store))
    }

    fn record_former(&mut self, peer: Peer, is_banned: bool) {
        self.former.retain(|former| former.peer != peer);
        self.former.push(FormerMember { peer, is_banned });
        self.former.drain(..self.former.len().saturating_sub(FORMER_MAX));
    }
}
