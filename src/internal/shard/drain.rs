//! Takes a node out of the cluster for good.
//!
//! A draining node is left out of placement, so ordinary moves empty it. It stays a learner of the
//! control shard until the end. Then the control leader takes it off the roster, bans its
//! store, and tells it so, now or whenever it shows up.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    Error, Roster, Shards, StartRefusal,
    layout::{self, START_REFUSAL},
};
use crate::{
    actor::Backoff,
    collections::VecMap,
    ids::{NodeName, ShardId, StoreId},
    membership::{Liveness, View},
    transport::{Lane, PeerRequest},
};

/// About as often as gossip can bring news.
const INTERVAL: Duration = Duration::from_millis(200);

/// Allows for a slow sync of the roster.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a control leader is sought: several failovers.
const LEASES_TO_FIND_LEADER: u32 = 8;

/// How far the drain of a node has come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DrainStatus {
    /// The node in question.
    pub node: NodeName,
    /// Whether it is being drained.
    pub state: DrainState,
    /// The shards that it still leads.
    pub leads: usize,
    /// The shards of which it still has a replica.
    pub replicas: usize,
    /// Other members that are down. No replica moves to one until it is back or replaced.
    pub waiting_for: Vec<NodeName>,
}

/// Whether a node is being drained.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DrainState {
    /// No drain was begun, or it was cancelled.
    Staying,
    /// Its leads and replicas are moving to other nodes.
    Draining,
    /// It is no member, and its data folder will not be admitted again.
    Removed,
}

/// Why a drain was not begun, cancelled or finished.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum DrainError {
    /// The cluster has no node of this name.
    #[error("there is no node {node:?}; the members are {members:?}")]
    #[non_exhaustive]
    UnknownNode {
        /// The name that was asked for.
        node: NodeName,
        /// The names that there are.
        members: Vec<NodeName>,
    },
    /// No live node would be left to take the data.
    #[error("{0} cannot be drained, because no live node would be left; add one first")]
    LastNode(NodeName),
    /// Shards would have fewer copies than `cluster.replicas`.
    #[error(
        "the live nodes that would be left can keep only {left} of the {replicas} copies of \
         cluster.replicas; add a node first, or allow fewer replicas"
    )]
    #[non_exhaustive]
    TooFewNodes {
        /// The live nodes that would be left.
        left: usize,
        /// The copies that each shard should have.
        replicas: usize,
    },
    /// It is too late to cancel.
    #[error("{0} has been removed already; to join again, start it on an empty data folder")]
    AlreadyRemoved(NodeName),
    /// Somebody cancelled the drain that was waited for.
    #[error("the drain of {0} was cancelled")]
    Cancelled(NodeName),
    /// No leader of the members' list answered. The request may have been applied, and is safe to
    /// repeat.
    #[error("no majority of the cluster answers: {0}")]
    NoMajority(String),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum DrainCommand {
    Begin {
        allow_fewer_replicas: bool,
    },
    Cancel,
    /// On this store, if one is given: another may have joined under the name since.
    Report(Option<StoreId>),
}

/// With the store on which the node is a member, or last was.
type DrainReply = Result<(StoreId, DrainStatus), DrainError>;

#[derive(Serialize, Deserialize)]
struct DrainRequest {
    #[serde(rename = "0")]
    node: NodeName,
    #[serde(rename = "1")]
    command: DrainCommand,
}

impl PeerRequest for DrainRequest {
    const NAME: &'static str = "shard.drain";
    const LANE: Lane = Lane::Calls;
    /// `None` from a node that does not lead the control shard, or did not to the end.
    type Reply = Option<DrainReply>;
}

/// Tells the node that runs on this store that it has been removed.
#[derive(Serialize, Deserialize)]
struct RemovalNotice(StoreId);

impl PeerRequest for RemovalNotice {
    const NAME: &'static str = "shard.dismissal";
    const LANE: Lane = Lane::Calls;
    type Reply = ();
}

/// Carries out `command`. Every command can be repeated.
fn apply(
    roster: &mut Roster,
    DrainRequest { node, command }: &DrainRequest,
    view: &View,
) -> Result<(StoreId, DrainState), DrainError> {
    let asked = if let DrainCommand::Report(store) = command { *store } else { None };
    let store = asked.or(roster.store_of(node)).ok_or_else(|| DrainError::UnknownNode {
        node: node.clone(),
        members: roster.members.keys().cloned().collect(),
    })?;
    let state = match roster.draining.get(node) {
        _ if roster.bans(store) => DrainState::Removed,
        Some(_) => DrainState::Draining,
        None => DrainState::Staying,
    };
    let state = match (*command, state) {
        (DrainCommand::Begin { allow_fewer_replicas }, DrainState::Staying) => {
            let missing = roster.missing(view);
            let stays = |other: &&NodeName| {
                *other != node && !roster.draining.contains_key(*other) && !missing.contains(other)
            };
            match (roster.members.keys().filter(stays).count(), roster.replicas) {
                (0, _) => return Err(DrainError::LastNode(node.clone())),
                (left, replicas) if left < replicas && !allow_fewer_replicas => {
                    return Err(DrainError::TooFewNodes { left, replicas });
                }
                _ => roster.draining.insert(node.clone(), store),
            };
            DrainState::Draining
        }
        (DrainCommand::Cancel, DrainState::Removed) => {
            return Err(DrainError::AlreadyRemoved(node.clone()));
        }
        (DrainCommand::Cancel, _) => {
            roster.draining.remove(node);
            DrainState::Staying
        }
        (DrainCommand::Begin { .. } | DrainCommand::Report(_), state) => state,
    };
    Ok((store, state))
}

impl Shards {
    /// Takes `command` to the control shard's leader.
    pub(crate) async fn drain(&self, node: &NodeName, command: DrainCommand) -> DrainReply {
        let me = self.0.transport.identity();
        let mut retries = self.retries(Backoff::BRIEF);
        let lease = self.roster().map_or(self.0.config.lease, |roster| roster.lease);
        let deadline = Instant::now() + lease * LEASES_TO_FIND_LEADER;
        while Instant::now() < deadline {
            // A removed node stops, and can then ask nobody.
            if self.0.removed.is_cancelled()
                && matches!(command, DrainCommand::Report(Some(store)) if store == me.store)
            {
                return Ok((me.store, self.drain_status(node, DrainState::Removed)));
            }
            if let Some(claim) = self.directory().claim(ShardId::CONTROL) {
                let request = DrainRequest { node: node.clone(), command };
                let call = self.call(&claim.leader, request, CALL_TIMEOUT, Self::answer_drain);
                if let Ok(Some(reply)) = call.await {
                    return reply;
                }
            }
            retries.wait().await;
        }
        let cause = self.unready().unwrap_or("the list of members has no leader".into());
        Err(DrainError::NoMajority(cause))
    }

    /// Resolves once this node knows that it has been removed.
    pub(crate) async fn removed(&self) {
        self.0.removed.cancelled().await;
    }

    async fn answer_drain(self, request: DrainRequest) -> Option<DrainReply> {
        let mut applied = None;
        let amended = self.amend(|roster| {
            let before = roster.draining.len();
            let reply = apply(roster, &request, &self.0.membership.view());
            applied = Some((reply, roster.draining.len() != before));
        });
        let committed = amended.await.ok()?;
        let (reply, changed) = applied.filter(|(_, changed)| committed || !changed)?;
        let DrainRequest { node, command } = request;
        if changed {
            tracing::info!(%node, order = ?command, "a drain was ordered");
        }
        Some(reply.map(|(store, state)| (store, self.drain_status(&node, state))))
    }

    fn drain_status(&self, node: &NodeName, state: DrainState) -> DrainStatus {
        let mut status = DrainStatus {
            node: node.clone(),
            state,
            leads: 0,
            replicas: 0,
            waiting_for: Vec::new(),
        };
        let Some(roster) = self.roster().filter(|_| state != DrainState::Removed) else {
            return status;
        };
        for claim in roster.shards().filter_map(|shard| self.directory().claim(shard)) {
            status.leads += usize::from(claim.leader == *node);
            status.replicas += usize::from(claim.replicas.iter().any(|it| it.node == *node));
        }
        status.waiting_for = roster.missing(&self.0.membership.view());
        status.waiting_for.retain(|other| other != node && !roster.draining.contains_key(other));
        status
    }

    /// Whether no shard's claim needs `node`, and the roster assigns it to none.
    fn is_rid_of(&self, node: &NodeName, roster: &Roster) -> bool {
        let is_rid = |shard: ShardId| {
            self.directory().claim(shard).is_some_and(|claim| match shard {
                ShardId::CONTROL => claim.voters().all(|voter| voter != node),
                _ => claim.replicas.iter().all(|replica| replica.node != *node),
            })
        };
        let mut assigned = roster.assignment.iter().flatten().chain(&roster.control);
        assigned.all(|other| other != node) && roster.shards_and_control().all(is_rid)
    }

    async fn accept_removal(self, RemovalNotice(store): RemovalNotice) {
        let me = self.0.transport.identity();
        // The control leader may have judged by a stale claim. It will ask again.
        let is_needed = |shard| {
            let claim = self.directory().claim(shard);
            claim.is_some_and(|claim| claim.voters().any(|voter| *voter == me.name))
        };
        let mut shards = (0..self.directory().counted().await).map(ShardId);
        if store == me.store
            && !shards.any(is_needed)
            && layout::write_synced(&**self.store(), START_REFUSAL, &StartRefusal::Removed)
                .await
                .is_ok()
            && !self.0.removed.is_cancelled()
        {
            tracing::info!("stopping: {}", StartRefusal::Removed);
            self.0.removed.cancel();
        }
    }
}

/// Answers requests and, on the control shard's leader, ends the drains that are done.
pub(super) async fn run(shards: &Shards) -> Result<Infallible, Error> {
    shards.serve(Shards::answer_drain);
    shards.serve(Shards::accept_removal);

    let mut empty_since = VecMap::new();
    loop {
        sleep(INTERVAL).await;
        let Some(roster) = shards.serving(ShardId::CONTROL).and(shards.roster()) else {
            empty_since.clear();
            continue;
        };
        let empty = roster.draining.keys().filter(|node| shards.is_rid_of(node, &roster));
        let since = |node: &NodeName| empty_since.get(node).copied().unwrap_or_else(Instant::now);
        empty_since = empty.map(|node| (node.clone(), since(node))).collect();
        // A move onto the node that began just before the drain shows in a claim within a lease.
        for (node, _) in empty_since.iter().filter(|(_, since)| since.elapsed() >= roster.lease) {
            if shards.amend(|roster| roster.remove_drained(node)).await? {
                tracing::info!(%node, "removed a drained node");
            }
        }

        let view = shards.0.membership.view();
        let removed = view.members.values().filter(|seen| {
            seen.liveness == Liveness::Live && !seen.leaving && roster.bans(seen.store)
        });
        let tell = |name, store| shards.0.transport.call(name, &RemovalNotice(store), CALL_TIMEOUT);
        join_all(removed.map(|seen| tell(&seen.name, seen.store))).await;
    }
}
