//! The work of the control shard's leader: admitting nodes and pacing moves.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use super::{
    Error, Lease, Shards,
    directory::live_member,
    pacing,
    roster::{Member, Roster},
};
use crate::{
    ids::{NodeName, ShardId},
    membership::{Liveness, View},
};

/// About as often as gossip can bring news.
const INTERVAL: Duration = Duration::from_millis(200);

pub(super) async fn run(shards: &Shards) -> Result<Infallible, Error> {
    // Working out the ideal placement takes far longer than comparing two rosters.
    let mut placed = None::<Roster>;
    let mut ideal = Vec::new();
    loop {
        sleep(INTERVAL).await;
        shards
            .amend(|roster| {
                let view = shards.0.membership.view();
                admit(roster, &view);
                roster.replicas = roster.replicas.max(shards.0.config.replicas);
                if !placed.as_ref().is_some_and(|placed| placed.places_like(roster)) {
                    ideal = roster.ideal();
                    ideal.push(roster.ideal_control());
                    placed = Some(roster.clone());
                }
                assign(shards, roster, &ideal, &view);
            })
            .await?;
    }
}

/// Adds the live nodes of this cluster to the roster, and notes their present stores and releases.
pub(super) fn admit(roster: &mut Roster, view: &View) {
    let cluster = Some(roster.cluster);
    let ours = view.members.values().filter(|seen| seen.cluster == cluster && !seen.is_client());
    for seen in ours.filter(|seen| seen.liveness == Liveness::Live && !seen.leaving) {
        // A wiped node waits until the drain under its name is over.
        let is_successor = roster.draining.get(&seen.name).is_some_and(|it| *it != seen.store);
        if is_successor || roster.bans(seen.store) || !roster.accepts_release_of(seen) {
            continue;
        }
        match roster.members.insert(seen.name.clone(), Member::from(seen)) {
            None => tracing::info!(node = %seen.name, "admitting a node"),
            Some(known) if known.store != seen.store => {
                tracing::warn!(node = %seen.name, "a node is back without its data; rebuilding it");
            }
            Some(_) => {}
        }
    }
    roster.tidy_releases();
}

/// Moves the assignment towards `ideal`, which has the control shard after the data shards.
fn assign(shards: &Shards, roster: &mut Roster, ideal: &[Vec<NodeName>], view: &View) {
    let (ideal, ideal_control) = ideal.split_at(roster.assignment.len());
    let is_live = |node: &NodeName| live_member(view, node).is_some();
    let voters = |shard: ShardId| {
        let claim = shards.directory().claim(shard).filter(|claim| is_live(&claim.leader))?;
        Some(claim.voters().cloned().collect())
    };
    pacing::advance(&mut roster.assignment, ideal, |n| voters(ShardId(n as u16)), is_live);
    let assigned = std::slice::from_mut(&mut roster.control);
    pacing::advance(assigned, ideal_control, |_| voters(ShardId::CONTROL), is_live);
}

impl Shards {
    /// Changes the roster, if this node leads the control shard. Returns whether a change is
    /// known to have committed.
    pub(crate) async fn amend(&self, change: impl FnOnce(&mut Roster)) -> Result<bool, Error> {
        let amended = async {
            let _alone = self.0.amending.lock().await;
            let Some((lease, before)) = self.latest_roster().await? else { return Ok(false) };
            let mut roster = before.clone();
            change(&mut roster);
            if roster == before {
                return Ok(false);
            }
            roster.version += 1;
            Ok(lease.commit(roster.to_writes()).await.is_ok())
        };
        // Callers have other work, which a majority of hung disks must not hold up for long.
        tokio::time::timeout(self.0.config.lease * 3, amended).await.unwrap_or(Ok(false))
    }

    /// With every change that was proposed so far, if this node leads the control shard.
    async fn latest_roster(&self) -> Result<Option<(Lease, Roster)>, Error> {
        let Some(lease) = self.serving(ShardId::CONTROL) else { return Ok(None) };
        if lease.settled().await.is_err() {
            return Ok(None);
        }
        let state = lease.state();
        let roster = self.read(move || Roster::read(&state)).await;
        // A read may fail because the lease has ended meanwhile, which is no reason to stop.
        Ok(if lease.is_held() { roster?.map(|roster| (lease, roster)) } else { None })
    }
}
