//! Has the provisioner add or release a node. The roster records that first, so that it outlives
//! the architect that began it.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{Means, Provision, cluster::nodes::Change};
use crate::{
    codec::BoxError,
    ids::{NodeName, ShardId},
    shard::{DrainOrder, DrainState, Roster, Shards},
};

/// How often a drain is looked at.
const DRAIN_POLL: Duration = Duration::from_millis(500);

/// The last thing that this architect has asked for, or taken over.
#[derive(Default)]
pub(super) struct Errand {
    node: Option<NodeName>,
    /// No other node has led the control shard since.
    is_own: bool,
    /// The work in the background shares it for as long as it runs.
    error: Arc<Mutex<Option<String>>>,
}

fn another_leads(shards: &Shards, me: &NodeName) -> bool {
    shards.directory().claim(ShardId::CONTROL).is_some_and(|claim| claim.leader != *me)
}

/// Writes `change` into the roster, which may be ahead of the snapshot that it was decided on.
fn record(roster: &mut Roster, node: &NodeName, change: &Change) -> Result<(), String> {
    if let Some((other, _)) = roster.ordered().filter(|(other, _)| *other != node) {
        return Err(format!("{other} is still being added or removed"));
    }
    match change {
        Change::Add { members, .. } | Change::Await(members) => {
            roster.order(node.clone(), Some(members.clone()));
        }
        Change::Abandon if roster.members.contains_key(node) => {
            return Err(format!("{node} has joined after all"));
        }
        Change::Abandon | Change::Remove(_) => roster.order(node.clone(), None),
        Change::Keep(_) => roster.end_errand(node),
    }
    Ok(())
}

/// Ends when `node` is no longer a member.
async fn drain(shards: &Shards, node: &NodeName) -> Result<(), BoxError> {
    let begin = DrainOrder::Begin { allow_fewer_replicas: false };
    let (store, mut status) = shards.drain(node, begin).await?;
    while status.state == DrainState::Draining {
        sleep(DRAIN_POLL).await;
        let report = shards.drain(node, DrainOrder::Report(Some(store))).await;
        status = report.map_or(status, |it| it.1);
    }
    match status.state {
        DrainState::Removed => Ok(()),
        _ => Err("its drain was cancelled".into()),
    }
}

impl Errand {
    pub(super) fn node(&self) -> Option<&NodeName> {
        self.node.as_ref()
    }

    pub(super) fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }

    pub(super) fn is_running(&self) -> bool {
        Arc::strong_count(&self.error) > 1
    }

    pub(super) fn is_own(&self, node: &NodeName) -> bool {
        self.is_own && self.node() == Some(node)
    }

    pub(super) fn note_leader(&mut self, means: &Means) {
        self.is_own &= !another_leads(&means.shards, means.log.node());
    }

    pub(super) async fn begin(
        &mut self,
        change: &Change,
        means: &Means,
        limit: Duration,
    ) -> Result<(), String> {
        let node = match change {
            Change::Add { .. } => {
                let name =
                    format!("{}{:06x}", Provision::NAME_PREFIX, means.actors.env().random() >> 40);
                name.parse().expect("it is a valid name")
            }
            Change::Remove(node) | Change::Keep(node) => node.clone(),
            Change::Abandon | Change::Await(_) => {
                self.node.clone().ok_or("no node was asked for")?
            }
        };
        self.carry_out(&node, change, means, limit).await
    }

    /// It goes on in the background, and leaves its error for a later snapshot.
    pub(super) async fn carry_out(
        &mut self,
        node: &NodeName,
        change: &Change,
        means: &Means,
        limit: Duration,
    ) -> Result<(), String> {
        let provisioner = means.provisioner.clone().ok_or("there is no provisioner")?;
        let mut recorded = None;
        let amended = means.shards.amend(|roster| {
            let before = roster.clone();
            recorded = Some((record(roster, node, change), *roster == before, before));
        });
        let is_committed = amended.await.unwrap_or(false);
        let (verdict, _, roster) = recorded
            .filter(|(_, was_so, _)| is_committed || *was_so)
            .ok_or("the control shard did not confirm the change")?;
        verdict?;

        *self = Self { node: Some(node.clone()), is_own: true, error: Arc::default() };
        let is_member = roster.members.contains_key(node);
        let others = roster.members.len() - usize::from(is_member);
        let order = Provision {
            node: node.clone(),
            nodes: others + usize::from(matches!(change, Change::Add { .. })),
            seeds: roster.members.values().map(|it| it.address).collect(),
        };
        let change = change.clone();
        let shards = means.shards.clone();
        let error = self.error.clone();
        let me = means.log.node().clone();
        let work = async move {
            match change {
                Change::Add { .. } => provisioner.add(&order).await,
                Change::Await(_) => Ok(()),
                Change::Keep(node) => {
                    Ok(shards.drain(&node, DrainOrder::Cancel).await.map(drop)?)
                }
                Change::Remove(_) | Change::Abandon => {
                    if is_member {
                        drain(&shards, &order.node).await?;
                    }
                    match another_leads(&shards, &me) {
                        // That one has taken the errand over.
                        true => Ok(()),
                        false => provisioner.remove(&order).await,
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
