//! Asks other nodes for the roster, and the control shard's leader to put formats to use.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Need, Releases};
use crate::{
    actor::Backoff,
    collections::VecSet,
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::{Roster, Shards, control},
    transport::{Lane, PeerRequest},
};

/// Allows for a slow sync of the roster.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct RosterRequest {
    /// The version of the asker's roster.
    known: u64,
    /// Heeded only by the control shard's leader.
    needs: Vec<Need>,
}

impl PeerRequest for RosterRequest {
    const NAME: &'static str = "shard.consult";
    const LANE: Lane = Lane::Calls;
    /// The roster, if it is newer.
    type Reply = Option<Arc<Roster>>;
}

impl Shards {
    async fn answer_roster_request(
        self,
        RosterRequest { known, needs }: RosterRequest,
    ) -> Option<Arc<Roster>> {
        if !needs.is_empty() {
            // The control loop meets any error too, and stops the node.
            let amended = self.amend(|roster| {
                // A node that has just gone back a release should hold up the use, not be refused.
                control::admit(roster, &self.0.membership.view());
                let voters = self.directory().voters();
                needs.iter().for_each(|need| roster.put_to_use(need, &voters));
            });
            amended.await.ok()?;
        }
        self.releases().roster().filter(|roster| roster.version > known)
    }

    /// Returns whether `node` answered.
    async fn request_roster(&self, node: &NodeName, needs: Vec<Need>) -> bool {
        let known = self.releases().roster().map_or(0, |roster| roster.version);
        let request = RosterRequest { known, needs };
        let Ok(newer) = self.call(node, request, CALL_TIMEOUT, Self::answer_roster_request).await
        else {
            return false;
        };
        let cluster = self.0.transport.cluster();
        if let Some(roster) = newer.filter(|it| cluster.is_none_or(|own| own == it.cluster)) {
            self.releases().learn(roster);
        }
        true
    }

    /// Leaves every such request unanswered, until the node is restarted.
    #[cfg(test)]
    pub(crate) fn ignore_roster_requests(&self) {
        self.0
            .transport
            .handle::<RosterRequest, _>(|_, _| std::future::pending::<Option<Arc<Roster>>>());
    }

    fn other_hosts(&self) -> Vec<NodeName> {
        let view = self.0.membership.view();
        let me = self.name();
        let hosts = view
            .members
            .values()
            .filter(|it| it.liveness == Liveness::Live && !it.is_client() && it.cluster.is_some());
        hosts.map(|it| it.name.clone()).filter(|name| name != me).collect()
    }

    /// From the control shard's leader, or else from another host, which `turn` chooses. Returns
    /// whether one answered.
    pub(in crate::shard) async fn fetch_roster(&self, turn: usize) -> bool {
        let hosts = self.other_hosts();
        let leader = self.directory().claim(ShardId::CONTROL).map(|claim| claim.leader.clone());
        if let Some(leader) = leader.filter(|leader| hosts.contains(leader))
            && self.request_roster(&leader, Vec::new()).await
        {
            return true;
        }
        match hosts.get(turn % hosts.len().max(1)) {
            Some(host) => self.request_roster(host, Vec::new()).await,
            None => false,
        }
    }

    /// The newest that any live host has. Fails unless all of `required` answer.
    pub(in crate::shard) async fn newest_roster(
        &self,
        required: &[NodeName],
    ) -> Result<Arc<Roster>, String> {
        let mut hosts = VecSet::from_iter(self.other_hosts());
        hosts.extend(required.iter().cloned());
        let answers =
            join_all(hosts.iter().map(|host| self.request_roster(host, Vec::new()))).await;
        for (host, has_answered) in hosts.iter().zip(answers) {
            if !has_answered && required.contains(host) {
                return Err(format!("node {host} did not say which formats are in use"));
            }
        }
        self.releases().roster().ok_or_else(|| "this node is no member yet".into())
    }
}

pub(in crate::shard) fn serve(shards: &Shards) {
    shards.serve(Shards::answer_roster_request);
}

/// Fails the waiters when it is dropped, so that nobody waits for a node that has stopped.
struct CloseOnDrop<'a>(&'a Releases);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Asks the control shard's leader for the first uses that this node wants, and tells their waiters.
pub(in crate::shard) async fn run(shards: &Shards) -> Infallible {
    let CloseOnDrop(releases) = &CloseOnDrop(shards.releases());
    let mut retries = shards.retries(Backoff::BRIEF);
    loop {
        let needs = releases.wanted().await;
        let mut rosters = releases.rosters();
        if let Some(claim) = shards.directory().claim(ShardId::CONTROL) {
            shards.request_roster(&claim.leader, needs).await;
        }
        let delay = retries.next_delay();
        tokio::select! {
            biased;
            _ = rosters.changed() => retries.reset(),
            () = tokio::time::sleep(delay) => {}
        }
        releases.settle(&shards.directory().voters());
    }
}
