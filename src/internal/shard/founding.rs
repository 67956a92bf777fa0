//! How a node gets its cluster's first roster: by founding the cluster, or by joining it.
//!
//! The lowest-named fresh node proposes one, naming every founder's store. Each founder stores it
//! as a promise, and takes no other until the proposer has given its own up. When all have
//! promised, the proposer decides; everyone else, founder or not, learns the first roster by asking.
//!
//! A name may list other nodes to each one that asks, so the proposer first has every founder
//! confirm that it knows of no cluster, and that its own seeds lead to founders only.
//!
//! A fresh node hears only the cluster of its seeds. Another that calls at its address may have
//! lost a member there, or may be this node's own, from before it was wiped. If that happens to
//! every seed, nothing tells the two apart, and the node neither joins nor founds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{
    Error, Shards,
    layout::{self, Descriptor, FIRST_ROSTER, PROMISE, Progress, ShardRecord, Slot},
    majority::RECOVERY_ADVICE,
    members::{Members, Peer},
    roster::{Member, Roster},
    state,
};
use crate::{
    actor::Backoff,
    codec::cbor::Record,
    collections::VecSet,
    ids::{ClusterId, NodeName, ShardId},
    membership::{self, Liveness, Seed, SeedStability, View},
    storage::{Batch, Space, Store},
    transport::{Lane, PeerRequest, Stranger, UntrustedCaller},
};

/// How often a founder that has promised asks the proposer whether it has decided.
const DECISION_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Allows for a slow sync of the promise.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// How often the log says why there is no cluster yet.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Serialize, Deserialize)]
enum FoundingState {
    Fresh,
    /// Its data was damaged. Founding would hide that loss behind an empty cluster.
    #[serde(rename = "Bereft")]
    LostData,
    Proposing(ClusterId),
    Promised(Arc<Roster>),
    Founded(Arc<Roster>),
}

#[derive(Serialize, Deserialize)]
enum FoundingRequest {
    Ask,
    Promise(Arc<Roster>),
}

impl PeerRequest for FoundingRequest {
    const NAME: &'static str = "shard.founding";
    const LANE: Lane = Lane::Bulk;
    type Reply = FoundingState;
}

/// Asks what the receiver's seeds and gossip have against these founders.
#[derive(Serialize, Deserialize)]
struct CheckFounders(Vec<NodeName>);

impl PeerRequest for CheckFounders {
    const NAME: &'static str = "shard.founding.objection";
    const LANE: Lane = Lane::Bulk;
    type Reply = FoundersCheck;
}

#[derive(Serialize, Deserialize)]
struct FoundersCheck {
    objection: Option<String>,
    /// Whether a cluster that is not the seeds' calls at its address.
    caller: UntrustedCaller,
}

pub(super) fn stored_first_roster(store: &dyn Store) -> Result<Option<Roster>, Error> {
    layout::read(&*store.view(), FIRST_ROSTER)
}

/// Waits until this node has a first roster on disk, and from now on answers others that seek one.
pub(super) async fn found_or_join(shards: &Shards) -> Result<Arc<Roster>, Error> {
    let store = &**shards.store();
    let founding = match (stored_first_roster(store)?, layout::read(&*store.view(), PROMISE)?) {
        (Some(first_roster), _) => FoundingState::Founded(Arc::new(first_roster)),
        (None, Some(promise)) => FoundingState::Promised(Arc::new(promise)),
        (None, None) if store.replaces_lost_data() => FoundingState::LostData,
        (None, None) => FoundingState::Fresh,
    };
    let me = Peer { node: shards.name().clone(), store: store.id() };
    let transport = &shards.0.transport;
    match &founding {
        FoundingState::Promised(promise) => transport.trust().set_promised(Some(promise.cluster)),
        FoundingState::LostData => transport.trust().set_promised(store.remembered_cluster()),
        _ => {}
    }
    let founding = Mutex::new(founding);
    let founder = Arc::new(Founder { me, shards: shards.clone(), founding });
    let answering = founder.clone();
    shards
        .0
        .transport
        .handle::<FoundingRequest, _>(move |_, request| answering.clone().answer(request));
    shards.serve(|shards, CheckFounders(founders)| {
        let objection = check_seeds(&shards.0.membership.view().without_clients(), &founders).err();
        std::future::ready(FoundersCheck { objection, caller: shards.0.transport.trust().caller() })
    });

    let mut retries = shards.retries(Backoff::BRIEF);
    let mut complained = Instant::now();
    loop {
        let founding = founder.founding.lock().await.clone();
        if let FoundingState::Founded(first_roster) = founding {
            store.remember_cluster(first_roster.cluster);
            return Ok(first_roster);
        }
        if let Some(obstacle) = founder.attempt(founding).await? {
            if complained.elapsed() >= COMPLAINT_INTERVAL {
                tracing::warn!("this node has no cluster yet: {obstacle}");
                complained = Instant::now();
            }
            *shards.0.obstacle.lock() = obstacle;
            retries.wait().await;
        }
    }
}

struct Founder {
    me: Peer,
    shards: Shards,
    /// Held across the write that changes it.
    founding: Mutex<FoundingState>,
}

impl Founder {
    async fn answer(self: Arc<Self>, request: FoundingRequest) -> FoundingState {
        let mut founding = self.founding.lock().await;
        if let (FoundingRequest::Promise(first_roster), FoundingState::Fresh) =
            (request, &*founding)
            && self.is_named_in(&first_roster)
            && layout::write_synced(&**self.shards.store(), PROMISE, &*first_roster).await.is_ok()
        {
            self.shards.0.transport.trust().set_promised(Some(first_roster.cluster));
            *founding = FoundingState::Promised(first_roster);
        }
        founding.clone()
    }

    fn is_named_in(&self, first_roster: &Roster) -> bool {
        first_roster.member_on(&self.me.node, self.me.store).is_some()
    }

    /// Takes one step. Returns what stands in the way, if anything does.
    async fn attempt(&self, founding: FoundingState) -> Result<Option<String>, Error> {
        let view = self.shards.0.membership.view().without_clients();
        let live = || view.members.values().filter(|it| it.liveness == Liveness::Live);
        let ask = async |node: &NodeName| {
            self.shards.0.transport.call(node, &FoundingRequest::Ask, CALL_TIMEOUT).await
        };
        for member in live().filter(|member| member.cluster.is_some()) {
            if let Ok(FoundingState::Founded(first_roster)) = ask(&member.name).await
                && self.shards.0.transport.trusts(first_roster.cluster)
            {
                return self.adopt(first_roster).await.map(|()| None);
            }
        }
        let caller = self.shards.0.transport.trust().caller();
        if let FoundingState::LostData = founding {
            return Ok(Some(advice_after_damage(caller)));
        }
        if let FoundingState::Promised(promise) = founding {
            let proposer = promise.members.keys().next().unwrap_or(&self.me.node);
            match ask(proposer).await {
                Ok(FoundingState::Founded(first_roster))
                    if first_roster.cluster == promise.cluster =>
                {
                    self.adopt(first_roster).await?;
                }
                Ok(FoundingState::Proposing(id)) if id == promise.cluster => {
                    sleep(DECISION_POLL_INTERVAL).await
                }
                Ok(_) => self.withdraw().await?,
                Err(error) => {
                    return Ok(Some(format!("{proposer} proposed one and is silent: {error}")));
                }
            }
            return Ok(None);
        }
        let obstacle = match founders(&view, &self.me.node, self.shards.0.config.bootstrap_expect) {
            Ok(founders) => match self.check_with_founders(&view, &founders).await {
                Ok(()) => return self.propose(founders).await,
                Err(obstacle) => obstacle,
            },
            Err(obstacle) => match caller {
                UntrustedCaller::Stranger(stranger) => {
                    format!("{obstacle}; {}", advice_on(stranger))
                }
                _ => obstacle,
            },
        };
        Ok(Some(obstacle))
    }

    async fn withdraw(&self) -> Result<(), Error> {
        let mut founding = self.founding.lock().await;
        let mut batch = Batch::default();
        batch.delete(Space::Meta, PROMISE);
        self.shards.store().write(batch).await?;
        self.shards.0.transport.trust().set_promised(None);
        *founding = FoundingState::Fresh;
        Ok(())
    }

    /// Asks each founder whether anything speaks against founding.
    async fn check_with_founders(
        &self,
        view: &View,
        founders: &BTreeMap<NodeName, Member>,
    ) -> Result<(), String> {
        let question = CheckFounders(founders.keys().cloned().collect());
        let others = founders.keys().filter(|node| **node != self.me.node);
        let answers = join_all(others.map(async |node| {
            match self.shards.0.transport.call(node, &question, CALL_TIMEOUT).await {
                Ok(FoundersCheck { objection: None, caller }) => Ok((node, caller)),
                Ok(FoundersCheck { objection: Some(cause), .. }) => {
                    Err(format!("on {node}, {cause}"))
                }
                Err(error) => Err(format!("{node} did not answer: {error}")),
            }
        }));
        let mut callers = answers.await.into_iter().collect::<Result<Vec<_>, _>>()?;
        callers.push((&self.me.node, self.shards.0.transport.trust().caller()));

        let mut seeds: Vec<_> = view.seeds.iter().flat_map(|seed| &seed.nodes).collect();
        if seeds.is_empty() {
            seeds.push(&self.me.node);
        }
        // An old cluster would call at every seed, so one that has listened in vain is enough.
        let mut obstacle = "it is listening for a cluster that it may have belonged to".into();
        for (_, caller) in seeds.iter().filter_map(|seed| callers.iter().find(|it| it.0 == *seed)) {
            match caller {
                UntrustedCaller::Nobody => return Ok(()),
                UntrustedCaller::Stranger(stranger) => obstacle = advice_on(*stranger),
                UntrustedCaller::TooEarlyToTell => {}
            }
        }
        Err(obstacle)
    }

    async fn propose(&self, founders: BTreeMap<NodeName, Member>) -> Result<Option<String>, Error> {
        let id = ClusterId(self.shards.env().random());
        match &mut *self.founding.lock().await {
            founding @ FoundingState::Fresh => *founding = FoundingState::Proposing(id),
            _ => return Ok(None),
        }
        let first_roster = Arc::new(Roster::founding(id, founders, &self.shards.0.config));
        let request = FoundingRequest::Promise(first_roster.clone());
        let others = first_roster.members.keys().filter(|node| **node != self.me.node);
        let refusals = join_all(others.map(async |node| {
            match self.shards.0.transport.call(node, &request, CALL_TIMEOUT).await {
                Ok(FoundingState::Promised(promise)) if promise.cluster == id => None,
                Ok(FoundingState::LostData) => {
                    Some(format!("{node} has lost its data; {RECOVERY_ADVICE}"))
                }
                Ok(_) => Some(format!("{node} is bound to another founding")),
                Err(error) => Some(format!("{node} did not answer: {error}")),
            }
        }));
        let obstacle = refusals.await.into_iter().flatten().next();
        match obstacle {
            None => self.adopt(first_roster).await?,
            Some(_) => *self.founding.lock().await = FoundingState::Fresh,
        }
        Ok(obstacle)
    }

    /// Stores the first roster and, for a founder, its first replicas. A store that is named in it and
    /// has no first roster has never acted for those replicas, so they may start blank.
    async fn adopt(&self, first_roster: Arc<Roster>) -> Result<(), Error> {
        let mut founding = self.founding.lock().await;
        let mut batch =
            first_records(&first_roster, &self.me, 1, &|_| Slot::fresh(self.shards.env()))?;
        batch.delete(Space::Meta, PROMISE);
        self.shards.store().write(batch).await?;
        let role = if self.is_named_in(&first_roster) { "founded" } else { "joining" };
        tracing::info!(cluster = %first_roster.cluster, "{role} the cluster");
        *founding = FoundingState::Founded(first_roster);
        Ok(())
    }
}

/// A synced batch with the first roster, and the replicas that it gives `me`, which begin in `term`.
pub(super) fn first_records(
    first_roster: &Roster,
    me: &Peer,
    term: u64,
    slot_of: &dyn Fn(ShardId) -> Slot,
) -> Result<Batch, Error> {
    let mut batch = Batch::default();
    batch.put(Space::Meta, FIRST_ROSTER, first_roster.to_record());
    for shard in first_roster.shards_and_control() {
        let members = Members::founding(first_roster.target(shard).unwrap_or_default());
        let Some(id) = members.id_of(me) else { continue };
        let slot = slot_of(shard);
        Descriptor { id, slot, members }.write(shard, &mut batch);
        Progress::founding(term).write(shard, &mut batch);
        if shard == ShardId::CONTROL {
            let mut entry = Vec::new();
            first_roster.to_writes().append_to(&mut entry);
            state::apply(&entry, slot, &mut batch)?;
        }
    }
    batch.require_sync();
    Ok(batch)
}

fn advice_on(Stranger { cluster, address }: Stranger) -> String {
    format!(
        "cluster {cluster} calls from {address}, and this node may have belonged to it; to join \
         it, add that address to cluster.seeds; to found another, give that another cluster.name"
    )
}

/// A recovery beside a cluster that still runs would split its users.
fn advice_after_damage(caller: UntrustedCaller) -> String {
    let advice = match caller {
        UntrustedCaller::TooEarlyToTell => "it is listening for its cluster".into(),
        UntrustedCaller::Stranger(Stranger { cluster, address }) => format!(
            "cluster {cluster} calls from {address}; if that is its own, add that address to \
             cluster.seeds"
        ),
        UntrustedCaller::Nobody => format!(
            "no node of its cluster answers; {RECOVERY_ADVICE}; or, to start from nothing, give it an \
             empty folder"
        ),
    };
    format!("its data was damaged and is set aside, and {advice}")
}

/// The founders that `me` should propose, or why it should not.
fn founders(
    view: &View,
    me: &NodeName,
    expect: usize,
) -> Result<BTreeMap<NodeName, Member>, String> {
    let is_live = |member: &&membership::Member| member.liveness == Liveness::Live;
    let live: BTreeMap<_, _> =
        view.members.values().filter(is_live).map(|it| (it.name.clone(), it.into())).collect();
    check_seeds(view, &live.keys().cloned().collect::<Vec<_>>())?;
    match live.keys().next() {
        _ if live.len() < expect => {
            Err(format!("{} of the {expect} nodes of cluster.bootstrap_expect are up", live.len()))
        }
        Some(lowest) if lowest != me => Err(format!("waiting for {lowest} to found it")),
        _ => Ok(live),
    }
}

/// Whether this node knows of no cluster, and its seeds, as far as it can tell, stand for none but
/// `founders`.
fn check_seeds(view: &View, founders: &[NodeName]) -> Result<(), String> {
    let clusters: VecSet<_> = view.seeds.iter().flat_map(|seed| &seed.clusters).collect();
    if clusters.len() > 1 {
        let each = view.seeds.iter().flat_map(|Seed { seed, clusters, .. }| {
            clusters.iter().map(move |cluster| format!("{seed} in {cluster}"))
        });
        return Err(format!(
            "its seeds are in different clusters ({}); list only those of the one to join",
            Vec::from_iter(each).join(", ")
        ));
    }
    if let Some(member) = view.members.values().find(|member| member.cluster.is_some()) {
        return Err(format!("{} belongs to one, but has not answered", member.name));
    }
    for Seed { seed, nodes, clusters, silent, listing } in &view.seeds {
        if !clusters.is_empty() {
            return Err(format!("seed {seed} belongs to one, but has not been heard by gossip"));
        }
        // A silent seed may hold a cluster already; founding another would split the users.
        if let Some(cause) = silent {
            return Err(format!(
                "seed {seed} has not answered ({cause}); every seed must, to found one"
            ));
        }
        if let Some(node) = nodes.iter().find(|node| !founders.contains(node)) {
            return Err(format!("seed {seed} ({node}) has not been heard by gossip"));
        }
        match (listing, founders) {
            (SeedStability::Fixed, _) => {}
            // Every node that is listed only to itself would found a cluster of its own.
            (_, [_]) => {
                return Err(format!(
                    "seed {seed} lists only this node so far; for a cluster of one, leave \
                     cluster.seeds empty"
                ));
            }
            (SeedStability::Changing, _) => {
                return Err(format!("seed {seed} may be about to list more nodes"));
            }
            (SeedStability::Steady, _) => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{Generation, StoreId};

    fn member(name: &str, cluster: Option<ClusterId>, liveness: Liveness) -> membership::Member {
        membership::Member {
            name: name.parse().unwrap(),
            store: StoreId(1),
            generation: Generation(1),
            address: ([127, 0, 0, 1], 7101).into(),
            zone: None,
            region: None,
            capabilities: Default::default(),
            cluster,
            liveness,
            leaving: false,
            since: Instant::now(),
            values: BTreeMap::new(),
        }
    }

    #[test]
    fn a_founder_that_has_heard_of_a_cluster_objects() {
        let fresh = ["a", "b"].map(|name| member(name, None, Liveness::Live));
        let members = fresh.into_iter().map(|it| (it.name.clone(), it)).collect();
        let mut view = View { members, seeds: Vec::new() };
        let names: Vec<_> = view.members.keys().cloned().collect();
        assert_eq!(check_seeds(&view, &names), Ok(()));

        let silent = member("x", Some(ClusterId(7)), Liveness::Suspect);
        view.members.insert(silent.name.clone(), silent);
        let objection = check_seeds(&view, &names).unwrap_err();
        assert_eq!(objection, "x belongs to one, but has not answered");
    }
}
