//! How a node gets its cluster's charter, which is the first roster.
//!
//! The lowest-named fresh node proposes one, naming every founder's store. Each founder stores it
//! as a promise, and takes no other until the proposer has given its own up. When all have
//! promised, the proposer decides; everyone else, founder or not, learns the charter by asking.
//!
//! A name may list other nodes to each one that asks, so the proposer first has every founder
//! confirm that it knows of no cluster, and that its own seeds lead to founders only.
//!
//! A fresh node hears only the cluster of its seeds. Another that calls at its address may have
//! lost a member there, or may be this node's own, from before it was wiped. If that happens to
//! every seed, nothing tells the two apart, and the node neither joins nor founds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{
    Error, Shards,
    layout::{self, CHARTER, Descriptor, PROMISE, Progress, ShardRecord, Slot},
    majority::WAY_BACK,
    members::{Members, Peer},
    roster::{Member, Roster},
    state,
};
use crate::{
    codec::cbor::Record,
    ids::{ClusterId, NodeName, ShardId},
    membership::{self, Listing, Liveness, Seed, View},
    storage::{Batch, Space, Store},
    transport::{Caller, Lane, Request, Stranger, Transport},
};

const RETRY: Duration = Duration::from_millis(100);

/// Allows for a slow sync of the promise.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// How often the log says why there is no cluster yet.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Serialize, Deserialize)]
enum Standing {
    Fresh,
    /// Its data was damaged. Founding would hide that loss behind an empty cluster.
    Bereft,
    Proposing(ClusterId),
    Promised(Arc<Roster>),
    Founded(Arc<Roster>),
}

#[derive(Serialize, Deserialize)]
enum Founding {
    Ask,
    Promise(Arc<Roster>),
}

impl Request for Founding {
    const NAME: &'static str = "shard.founding";
    const LANE: Lane = Lane::Bulk;
    type Reply = Standing;
}

/// Asks what the receiver's seeds and gossip have against these founders.
#[derive(Serialize, Deserialize)]
struct Objection(Vec<NodeName>);

impl Request for Objection {
    const NAME: &'static str = "shard.founding.objection";
    const LANE: Lane = Lane::Bulk;
    type Reply = Findings;
}

#[derive(Serialize, Deserialize)]
struct Findings {
    objection: Option<String>,
    caller: Caller,
}

pub(super) fn stored_charter(store: &dyn Store) -> Result<Option<Roster>, Error> {
    layout::read(&*store.view(), CHARTER)
}

/// Waits until this node has a charter on disk, and from now on answers others that seek one.
pub(super) async fn charter(shards: &Shards) -> Result<Arc<Roster>, Error> {
    let store = shards.0.context.store.clone();
    let standing = match (stored_charter(&*store)?, layout::read(&*store.view(), PROMISE)?) {
        (Some(charter), _) => Standing::Founded(Arc::new(charter)),
        (None, Some(promise)) => Standing::Promised(Arc::new(promise)),
        (None, None) if store.replaces_lost_data() => Standing::Bereft,
        (None, None) => Standing::Fresh,
    };
    let me = Peer { node: shards.0.transport.identity().name.clone(), store: store.id() };
    let transport = shards.0.transport.clone();
    match &standing {
        Standing::Promised(promise) => transport.trust().set_promised(Some(promise.cluster)),
        Standing::Bereft => transport.trust().set_promised(store.remembered_cluster()),
        _ => {}
    }
    let standing = Mutex::new(standing);
    let founder = Arc::new(Founder { me, store, transport, standing });
    let answering = founder.clone();
    shards.0.transport.handle::<Founding, _>(move |_, request| answering.clone().answer(request));
    let membership = shards.0.membership.clone();
    let transport = shards.0.transport.clone();
    shards.0.transport.handle::<Objection, _>(move |_, Objection(founders)| {
        let objection = check_seeds(&membership.view().without_clients(), &founders).err();
        std::future::ready(Findings { objection, caller: transport.trust().caller() })
    });

    let mut complained = Instant::now();
    loop {
        let standing = founder.standing.lock().await.clone();
        if let Standing::Founded(charter) = standing {
            founder.store.remember_cluster(charter.cluster);
            return Ok(charter);
        }
        if let Some(obstacle) = founder.attempt(shards, standing).await? {
            if complained.elapsed() >= COMPLAINT_INTERVAL {
                tracing::warn!("this node has no cluster yet: {obstacle}");
                complained = Instant::now();
            }
            shards.0.obstacle.send_replace(obstacle);
            sleep(RETRY).await;
        }
    }
}

struct Founder {
    me: Peer,
    store: Arc<dyn Store>,
    transport: Transport,
    /// Held across the write that changes it.
    standing: Mutex<Standing>,
}

impl Founder {
    async fn answer(self: Arc<Self>, request: Founding) -> Standing {
        let mut standing = self.standing.lock().await;
        if let (Founding::Promise(charter), Standing::Fresh) = (request, &*standing)
            && self.is_named_in(&charter)
            && layout::write_synced(&*self.store, PROMISE, &*charter).await.is_ok()
        {
            self.transport.trust().set_promised(Some(charter.cluster));
            *standing = Standing::Promised(charter);
        }
        standing.clone()
    }

    fn is_named_in(&self, charter: &Roster) -> bool {
        charter.members.get(&self.me.node).is_some_and(|member| member.store == self.me.store)
    }

    /// Takes one step. Returns what stands in the way, if anything does.
    async fn attempt(&self, shards: &Shards, standing: Standing) -> Result<Option<String>, Error> {
        let view = shards.0.membership.view().without_clients();
        let live = || view.members.values().filter(|it| it.liveness == Liveness::Live);
        let ask = async |node: &NodeName| {
            shards.0.transport.call(node, &Founding::Ask, CALL_TIMEOUT).await
        };
        for member in live().filter(|member| member.cluster.is_some()) {
            if let Ok(Standing::Founded(charter)) = ask(&member.name).await
                && self.transport.trusts(charter.cluster)
            {
                return self.adopt(shards, charter).await.map(|()| None);
            }
        }
        let caller = self.transport.trust().caller();
        if let Standing::Bereft = standing {
            return Ok(Some(advice_after_damage(caller)));
        }
        if let Standing::Promised(promise) = standing {
            let proposer = promise.members.keys().next().unwrap_or(&self.me.node);
            match ask(proposer).await {
                Ok(Standing::Founded(charter)) if charter.cluster == promise.cluster => {
                    self.adopt(shards, charter).await?;
                }
                Ok(Standing::Proposing(id)) if id == promise.cluster => sleep(RETRY / 4).await,
                Ok(_) => self.withdraw().await?,
                Err(error) => {
                    return Ok(Some(format!("{proposer} proposed one and is silent: {error}")));
                }
            }
            return Ok(None);
        }
        let obstacle = match founders(&view, &self.me.node, shards.0.config.bootstrap_expect) {
            Ok(founders) => match self.consult(&view, &founders).await {
                Ok(()) => return self.propose(shards, founders).await,
                Err(obstacle) => obstacle,
            },
            Err(obstacle) => match caller {
                Caller::Stranger(stranger) => format!("{obstacle}; {}", advice_on(stranger)),
                _ => obstacle,
            },
        };
        Ok(Some(obstacle))
    }

    async fn withdraw(&self) -> Result<(), Error> {
        let mut standing = self.standing.lock().await;
        let mut batch = Batch::default();
        batch.delete(Space::Meta, PROMISE);
        self.store.write(batch).await?;
        self.transport.trust().set_promised(None);
        *standing = Standing::Fresh;
        Ok(())
    }

    /// Asks each founder whether anything speaks against founding.
    async fn consult(
        &self,
        view: &View,
        founders: &BTreeMap<NodeName, Member>,
    ) -> Result<(), String> {
        let question = Objection(founders.keys().cloned().collect());
        let others = founders.keys().filter(|node| **node != self.me.node);
        let answers = join_all(others.map(async |node| {
            match self.transport.call(node, &question, CALL_TIMEOUT).await {
                Ok(Findings { objection: None, caller }) => Ok((node, caller)),
                Ok(Findings { objection: Some(cause), .. }) => Err(format!("on {node}, {cause}")),
                Err(error) => Err(format!("{node} did not answer: {error}")),
            }
        }));
        let mut callers = answers.await.into_iter().collect::<Result<BTreeMap<_, _>, _>>()?;
        callers.insert(&self.me.node, self.transport.trust().caller());

        let mut seeds: Vec<_> = view.seeds.iter().flat_map(|seed| &seed.nodes).collect();
        if seeds.is_empty() {
            seeds.push(&self.me.node);
        }
        // An old cluster would call at every seed, so one that has listened in vain is enough.
        let mut obstacle = "it is listening for a cluster that it may have belonged to".into();
        for caller in seeds.into_iter().filter_map(|seed| callers.get(seed)) {
            match caller {
                Caller::Nobody => return Ok(()),
                Caller::Stranger(stranger) => obstacle = advice_on(*stranger),
                Caller::TooEarlyToTell => {}
            }
        }
        Err(obstacle)
    }

    async fn propose(
        &self,
        shards: &Shards,
        founders: BTreeMap<NodeName, Member>,
    ) -> Result<Option<String>, Error> {
        let id = ClusterId(shards.0.context.env.random());
        match &mut *self.standing.lock().await {
            standing @ Standing::Fresh => *standing = Standing::Proposing(id),
            _ => return Ok(None),
        }
        let charter = Arc::new(Roster::founding(id, founders, &shards.0.config));
        let request = Founding::Promise(charter.clone());
        let others = charter.members.keys().filter(|node| **node != self.me.node);
        let refusals = join_all(others.map(async |node| {
            match shards.0.transport.call(node, &request, CALL_TIMEOUT).await {
                Ok(Standing::Promised(promise)) if promise.cluster == id => None,
                Ok(Standing::Bereft) => Some(format!("{node} has lost its data; {WAY_BACK}")),
                Ok(_) => Some(format!("{node} is bound to another founding")),
                Err(error) => Some(format!("{node} did not answer: {error}")),
            }
        }));
        let obstacle = refusals.await.into_iter().flatten().next();
        match obstacle {
            None => self.adopt(shards, charter).await?,
            Some(_) => *self.standing.lock().await = Standing::Fresh,
        }
        Ok(obstacle)
    }

    /// Stores the charter and, for a founder, its first replicas. A store that is named in it and
    /// has no charter has never acted for those replicas, so they may start blank.
    async fn adopt(&self, shards: &Shards, charter: Arc<Roster>) -> Result<(), Error> {
        let mut standing = self.standing.lock().await;
        let mut batch = Batch::default();
        batch.put(Space::Meta, CHARTER, charter.to_record());
        batch.delete(Space::Meta, PROMISE);
        for shard in charter.shards_and_control() {
            let members = Members::founding(charter.target(shard).unwrap_or_default());
            let Some(id) = members.id_of(&self.me) else { continue };
            let slot = Slot::fresh(&*shards.0.context.env);
            Descriptor { id, slot, members }.write(shard, &mut batch);
            Progress::founding(1).write(shard, &mut batch);
            if shard == ShardId::CONTROL {
                let mut entry = Vec::new();
                charter.to_writes().append_to(&mut entry);
                state::apply(&entry, slot, &mut batch)?;
            }
        }
        batch.require_sync();
        self.store.write(batch).await?;
        let role = if self.is_named_in(&charter) { "founded" } else { "joining" };
        tracing::info!(cluster = %charter.cluster, "{role} the cluster");
        *standing = Standing::Founded(charter);
        Ok(())
    }
}

fn advice_on(Stranger { cluster, address }: Stranger) -> String {
    format!(
        "cluster {cluster} calls from {address}, and this node may have belonged to it; to join \
         it, add that address to cluster.seeds; to found another, give that another cluster.name"
    )
}

/// A recovery beside a cluster that still runs would split its users.
fn advice_after_damage(caller: Caller) -> String {
    let advice = match caller {
        Caller::TooEarlyToTell => "it is listening for its cluster".into(),
        Caller::Stranger(Stranger { cluster, address }) => format!(
            "cluster {cluster} calls from {address}; if that is its own, add that address to \
             cluster.seeds"
        ),
        Caller::Nobody => format!(
            "no node of its cluster answers; {WAY_BACK}; or, to start from nothing, give it an \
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
    let clusters: BTreeSet<_> = view.seeds.iter().flat_map(|seed| &seed.clusters).collect();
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
            (Listing::Fixed, _) => {}
            // Every node that is listed only to itself would found a cluster of its own.
            (_, [_]) => {
                return Err(format!(
                    "seed {seed} lists only this node so far; for a cluster of one, leave \
                     cluster.seeds empty"
                ));
            }
            (Listing::Changing, _) => {
                return Err(format!("seed {seed} may be about to list more nodes"));
            }
            (Listing::Steady, _) => {}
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
