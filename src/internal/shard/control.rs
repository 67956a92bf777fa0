//! The work of the control shard's leader: admitting nodes and pacing moves.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use super::{
    Error, Shards, pacing,
    roster::{Member, Roster},
};
use crate::{
    ids::{NodeName, ShardId},
    membership::{Liveness, View},
};

/// About as often as gossip can bring news.
const INTERVAL: Duration = Duration::from_millis(200);

/// The ideal placement of a roster, kept because working it out takes far longer than comparing.
#[derive(Default)]
struct Ideal {
    of: Option<Roster>,
    shards: Vec<Vec<NodeName>>,
    control: Vec<NodeName>,
}

impl Ideal {
    fn refresh(&mut self, roster: &Roster) {
        if !self.of.as_ref().is_some_and(|of| of.places_like(roster)) {
            let shards = roster.ideal();
            let control = roster.ideal_control();
            *self = Self { of: Some(roster.clone()), shards, control };
        }
    }
}

pub(super) async fn run(shards: &Shards) -> Result<Infallible, Error> {
    let mut ideal = Ideal::default();
    loop {
        sleep(INTERVAL).await;
        shards
            .amend(|roster| {
                let view = shards.0.membership.view();
                admit(roster, &view);
                roster.replicas = roster.replicas.max(shards.0.config.replicas);
                ideal.refresh(roster);
                assign(shards, roster, &ideal, &view);
            })
            .await?;
    }
}

pub(super) fn admit(roster: &mut Roster, view: &View) {
    let cluster = Some(roster.cluster);
    let ours = view.members.values().filter(|seen| seen.cluster == cluster && !seen.is_client());
    for seen in ours.filter(|seen| seen.liveness == Liveness::Live && !seen.leaving) {
        // A wiped node waits until the drain under its name is over.
        let is_successor = roster.draining.get(&seen.name).is_some_and(|it| *it != seen.store);
        if is_successor || roster.shuts_out(seen.store) || !roster.accepts_release_of(seen) {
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

fn assign(shards: &Shards, roster: &mut Roster, ideal: &Ideal, view: &View) {
    let is_live =
        |node: &NodeName| view.members.get(node).is_some_and(|it| it.liveness == Liveness::Live);
    let voters = |shard: ShardId| {
        let claim = shards.directory().claim(shard).filter(|claim| is_live(&claim.leader))?;
        Some(claim.voters().cloned().collect())
    };
    pacing::advance(&mut roster.assignment, &ideal.shards, |n| voters(ShardId(n as u16)), is_live);
    let assigned = std::slice::from_mut(&mut roster.control);
    let ideal = std::slice::from_ref(&ideal.control);
    pacing::advance(assigned, ideal, |_| voters(ShardId::CONTROL), is_live);
}

impl Shards {
    /// Changes the roster, if this node leads the control shard. Returns whether a change is
    /// known to have committed.
    pub(crate) async fn amend(&self, change: impl FnOnce(&mut Roster)) -> Result<bool, Error> {
        // Callers have other work, which a majority of hung disks must not hold up for long.
        let amended = tokio::time::timeout(self.0.config.lease * 3, self.amend_in_turn(change));
        amended.await.unwrap_or(Ok(false))
    }

    async fn amend_in_turn(&self, change: impl FnOnce(&mut Roster)) -> Result<bool, Error> {
        let _alone = self.0.amending.lock().await;
        let Some(lease) = self.serving(ShardId::CONTROL) else { return Ok(false) };
        if lease.settled().await.is_err() {
            return Ok(false);
        }
        let Some(before) = Roster::read(&lease.state())? else { return Ok(false) };
        let mut roster = before.clone();
        change(&mut roster);
        if roster == before {
            return Ok(false);
        }
        roster.version += 1;
        Ok(lease.commit(roster.to_writes()).await.is_ok())
    }
}
