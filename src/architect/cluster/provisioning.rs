//! Has the provisioner add or release a node. The roster records that first, so that it outlives
//! the architect that began it.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{node_count::NodeChange, roster_change::amend_roster};
use crate::{
    architect::{ArchitectContext, Provision},
    codec::BoxError,
    ids::{NodeName, ShardId},
    shard::{DrainCommand, DrainState, Roster, Shards},
};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The addition or removal of a node that this architect has last begun, or taken over.
#[derive(Default)]
pub(super) struct Provisioning {
    pub(super) node: Option<NodeName>,
    /// No other node has led the control shard since.
    is_own: bool,
    /// Why it failed. The background task holds a clone for as long as it runs.
    error: Arc<Mutex<Option<String>>>,
}

fn another_leads(shards: &Shards, me: &NodeName) -> bool {
    shards.directory().claim(ShardId::CONTROL).is_some_and(|claim| claim.leader != *me)
}

/// Writes `change` into the roster, which may be ahead of the sample that it was decided on.
fn record(roster: &mut Roster, node: &NodeName, change: &NodeChange) -> Result<(), String> {
    if let Some((other, _)) = roster.provisioning().filter(|(other, _)| *other != node) {
        return Err(format!("{other} is still being added or removed"));
    }
    match change {
        NodeChange::Add { members, .. } | NodeChange::Await(members) => {
            roster.begin_provisioning(node.clone(), Some(members.clone()));
        }
        NodeChange::Abandon if roster.members.contains_key(node) => {
            return Err(format!("{node} has joined after all"));
        }
        NodeChange::Abandon | NodeChange::Remove(_) => {
            roster.begin_provisioning(node.clone(), None)
        }
        NodeChange::Keep(_) => roster.end_provisioning(node),
    }
    Ok(())
}

/// Ends when `node` is no longer a member.
async fn drain(shards: &Shards, node: &NodeName) -> Result<(), BoxError> {
    let begin = DrainCommand::Begin { allow_fewer_replicas: false };
    let (store, mut status) = shards.drain(node, begin).await?;
    while status.state == DrainState::Draining {
        sleep(DRAIN_POLL_INTERVAL).await;
        if let Ok((_, latest)) = shards.drain(node, DrainCommand::Report(Some(store))).await {
            status = latest;
        }
    }
    match status.state {
        DrainState::Removed => Ok(()),
        _ => Err("its drain was cancelled".into()),
    }
}

impl Provisioning {
    pub(super) fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }

    pub(super) fn is_running(&self) -> bool {
        Arc::strong_count(&self.error) > 1
    }

    pub(super) fn is_own(&self, node: &NodeName) -> bool {
        self.is_own && self.node.as_ref() == Some(node)
    }

    pub(super) fn observe_leader(&mut self, context: &ArchitectContext) {
        self.is_own &= !another_leads(&context.layers.shards, context.log.node());
    }

    pub(super) async fn begin(
        &mut self,
        change: &NodeChange,
        context: &ArchitectContext,
        limit: Duration,
    ) -> Result<(), String> {
        let node = match change {
            NodeChange::Add { .. } => {
                let name = format!(
                    "{}{:06x}",
                    Provision::NAME_PREFIX,
                    context.layers.actors.env().random() >> 40
                );
                name.parse().expect("it is a valid name")
            }
            NodeChange::Remove(node) | NodeChange::Keep(node) => node.clone(),
            NodeChange::Abandon | NodeChange::Await(_) => {
                self.node.clone().ok_or("no node was asked for")?
            }
        };
        self.carry_out(&node, change, context, limit).await
    }

    /// The work goes on in the background. A later sample shows its error.
    pub(super) async fn carry_out(
        &mut self,
        node: &NodeName,
        change: &NodeChange,
        context: &ArchitectContext,
        limit: Duration,
    ) -> Result<(), String> {
        let provisioner = context.provisioner.clone().ok_or("there is no provisioner")?;
        let roster =
            amend_roster(&context.layers.shards, &|roster| record(roster, node, change)).await?;

        *self = Self { node: Some(node.clone()), is_own: true, error: Arc::default() };
        let is_member = roster.members.contains_key(node);
        let others = roster.members.len() - usize::from(is_member);
        let order = Provision {
            node: node.clone(),
            nodes: others + usize::from(matches!(change, NodeChange::Add { .. })),
            seeds: roster.members.values().map(|it| it.address).collect(),
        };
        let change = change.clone();
        let shards = context.layers.shards.clone();
        let error = self.error.clone();
        let me = context.log.node().clone();
        let work = async move {
            match change {
                NodeChange::Add { .. } => provisioner.add(&order).await,
                NodeChange::Await(_) => Ok(()),
                NodeChange::Keep(node) => {
                    Ok(shards.drain(&node, DrainCommand::Cancel).await.map(drop)?)
                }
                NodeChange::Remove(_) | NodeChange::Abandon => {
                    if is_member {
                        drain(&shards, &order.node).await?;
                    }
                    match another_leads(&shards, &me) {
                        // The new leader has taken the removal over.
                        true => Ok(()),
                        false => provisioner.remove(&order).await,
                    }
                }
            }
        };
        context.layers.actors.host_runtime().spawn(async move {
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
