//! The architect's part in the whole cluster: it takes the snapshot for the cluster's rules, and
//! carries out their changes through the roster and the provisioner.

use std::{
    collections::VecDeque,
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Config, Means, Provision,
    cluster::{
        Amendment, Shard, Snapshot,
        leads::{Leads, Move},
        losses::Losses,
        nodes::{self, Nodes},
        readers::Readers,
        region::Region,
        summary::Summary,
        wedged::Wedged,
    },
    governor::{Governed, Governor},
};
use crate::{
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::{DrainOrder, DrainState, Roster, Shards},
};

const MINUTE: Duration = Duration::from_secs(60);

/// How often a drain is looked at.
const DRAIN_POLL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Overseer {
    losses: Governed<Losses>,
    wedged: Governed<Wedged>,
    region: Governed<Region>,
    leads: Governed<Leads>,
    readers: Governed<Readers>,
    nodes: Governed<Nodes>,
    /// When those of the last minute began.
    moves: VecDeque<Instant>,
    errand: Errand,
}

/// The last thing that the provisioner was asked for.
#[derive(Default)]
struct Errand {
    node: Option<NodeName>,
    error: Arc<Mutex<Option<String>>>,
}

impl Overseer {
    pub(super) async fn step(&mut self, means: &Means, (governor, now): (&mut Governor, Instant)) {
        let Some(roster) = means.shards.roster() else { return };
        self.moves.retain(|began| now - *began < MINUTE);
        let snapshot = self.snapshot(means, &roster, &governor.config);
        let leads = means.shards.serving(ShardId::CONTROL).is_some();
        let amend = async |amendment: &Amendment| amend(&means.shards, amendment).await;
        self.losses.step(&snapshot, (governor, now), leads, &amend).await;
        self.wedged.step(&snapshot, (governor, now), leads, &amend).await;
        self.region.step(&snapshot, (governor, now), leads, &amend).await;

        let mut counted = async |amendment: &Amendment| {
            self.moves.push_back(now);
            amend(amendment).await
        };
        self.leads
            .step(&snapshot, (governor, now), leads, async |it: &Move| counted(&it.amendment).await)
            .await;
        self.readers.step(&snapshot, (governor, now), leads, &mut counted).await;

        let limit = governor.config.provision_timeout;
        let provision =
            async |change: &nodes::Change| self.errand.begin(change, means, &roster, limit);
        self.nodes.step(&snapshot, (governor, now), true, provision).await;
        means.desired_nodes.store(self.nodes.rule.desired(&snapshot, &governor.config), Relaxed);
    }

    fn snapshot(&self, means: &Means, roster: &Roster, config: &Config) -> Snapshot {
        let view = means.membership.view();
        let alive =
            |node: &NodeName| view.members.get(node).filter(|it| it.liveness == Liveness::Live);
        let summary = |node: &NodeName| {
            let staying =
                alive(node).filter(|it| !it.leaving && !roster.draining.contains_key(node));
            Some((node.clone(), Summary::of_member(staying?)?))
        };
        let shard = |id: ShardId| {
            let claim = means.shards.directory().claim(id)?;
            Some(Shard {
                leader: claim.serving.then(|| claim.leader.clone()),
                voters: claim.voters().cloned().collect(),
            })
        };
        let is_serving = |leader: &NodeName| {
            leader != means.log.node() || means.shards.serving(ShardId::CONTROL).is_some()
        };
        Snapshot {
            nodes: roster.members.keys().filter_map(summary).collect(),
            gone: roster.members.keys().filter(|node| alive(node).is_none()).cloned().collect(),
            members: roster.members.keys().cloned().collect(),
            sites: roster.sites(),
            replicas: roster.replicas,
            shards: roster.shards().map(|id| shard(id).unwrap_or_default()).collect(),
            pins: roster.pins.clone(),
            lead_region: roster.lead_region.clone(),
            shunned: roster.shunned.clone(),
            readers: roster.readers.clone(),
            moves: self.moves.len(),
            nodes_min: config
                .nodes_min
                .max(means.nodes_min)
                .max(roster.replicas.min(roster.members.len())),
            removable: means.provisioner.as_ref().map(|it| {
                roster.members.keys().filter(|node| it.may_remove(node)).cloned().collect()
            }),
            me: Some(means.log.node().clone()),
            control_leader: shard(ShardId::CONTROL).and_then(|it| it.leader).filter(is_serving),
            provision_error: self.errand.error.lock().clone(),
        }
    }
}

/// An unreadable roster stops the node by way of the shards' own reads.
async fn amend(shards: &Shards, amendment: &Amendment) -> Result<(), String> {
    let mut was_so = false;
    let amended = shards.amend(|roster| {
        let before = roster.clone();
        match amendment.clone() {
            Amendment::Pin(shard, node) => roster.pin(shard, node),
            Amendment::Region(region) => roster.lead_region = region,
            Amendment::Shun(node, true) => _ = roster.shunned.insert(node),
            Amendment::Shun(node, false) => _ = roster.shunned.remove(&node),
            Amendment::Reader(shard, node, true) => _ = roster.readers.insert((shard, node)),
            Amendment::Reader(shard, node, false) => _ = roster.readers.remove(&(shard, node)),
            Amendment::Retire(node) => roster.retire(&node),
        }
        was_so = *roster == before;
    });
    match amended.await.unwrap_or(false) || was_so {
        true => Ok(()),
        false => Err("the control shard did not confirm the change".into()),
    }
}

impl Errand {
    /// It goes on in the background, and leaves its error for a later snapshot.
    fn begin(
        &mut self,
        change: &nodes::Change,
        means: &Means,
        roster: &Roster,
        limit: Duration,
    ) -> Result<(), String> {
        let provisioner = means.provisioner.clone().ok_or("there is no provisioner")?;
        let (node, nodes) = match change {
            nodes::Change::Add { members, .. } => {
                let name =
                    format!("{}{:06x}", Provision::NAME_PREFIX, means.actors.env().random() >> 40);
                (name.parse().expect("it is a valid name"), members.len() + 1)
            }
            nodes::Change::Remove(node) | nodes::Change::Keep(node) => {
                (node.clone(), roster.members.len() - 1)
            }
            nodes::Change::Abandon => {
                (self.node.clone().ok_or("no node was asked for")?, roster.members.len())
            }
        };
        *self = Self { node: Some(node.clone()), error: Arc::default() };
        let order = Provision {
            node,
            nodes,
            seeds: roster.members.values().map(|it| it.address).collect(),
        };
        let (change, shards, error) = (change.clone(), means.shards.clone(), self.error.clone());
        let work = async move {
            match change {
                nodes::Change::Add { .. } => provisioner.add(&order).await,
                nodes::Change::Abandon => provisioner.remove(&order).await,
                nodes::Change::Keep(node) => {
                    Ok(shards.drain(&node, DrainOrder::Cancel).await.map(drop)?)
                }
                nodes::Change::Remove(node) => {
                    let begin = DrainOrder::Begin { allow_fewer_replicas: false };
                    let (store, mut status) = shards.drain(&node, begin).await?;
                    while status.state == DrainState::Draining {
                        sleep(DRAIN_POLL).await;
                        status = shards
                            .drain(&node, DrainOrder::Report(Some(store)))
                            .await
                            .map_or(status, |it| it.1);
                    }
                    match status.state {
                        DrainState::Removed => provisioner.remove(&order).await,
                        _ => Err("its drain was cancelled".into()),
                    }
                }
            }
        };
        means.actors.host_runtime().spawn(async move {
            let failure = match timeout(limit, AssertUnwindSafe(work).catch_unwind()).await {
                Ok(Ok(Ok(()))) => return,
                Ok(Ok(Err(error))) => error.to_string().chars().take(500).collect(),
                Ok(Err(_)) => "the provisioner panicked".to_owned(),
                Err(_) => "the provisioner did not finish in time".to_owned(),
            };
            tracing::error!(failure, "a node was not added or removed");
            *error.lock() = Some(failure);
        });
        Ok(())
    }
}
