//! Asks other nodes for the roster, and the control shard's leader to put formats to use.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Need, Releases};
use crate::{
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::{Roster, Shards, control},
    transport::{Lane, Request},
};

/// Allows for a slow sync of the roster.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// The pause before a first use is asked for again.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Consult {
    /// The version of the asker's roster.
    known: u64,
    /// Heeded only by the control shard's leader.
    needs: Vec<Need>,
}

impl Request for Consult {
    const NAME: &'static str = "shard.consult";
    const LANE: Lane = Lane::Calls;
    /// The roster, if it is newer.
    type Reply = Option<Arc<Roster>>;
}

impl Shards {
    async fn advise(self, Consult { known, needs }: Consult) -> Option<Arc<Roster>> {
        if !needs.is_empty() {
            // The control loop meets any error too, and stops the node.
            let amended = self.amend(|roster| {
                // A node that has just gone back a release should hold up the use, not be refused.
                control::admit(roster, &self.0.membership.view());
                needs.iter().for_each(|need| roster.put_to_use(need, self.directory()));
            });
            amended.await.ok()?;
        }
        self.releases().roster().filter(|roster| roster.version > known)
    }

    /// Returns whether `node` answered.
    async fn consult(&self, node: &NodeName, needs: Vec<Need>) -> bool {
        let known = self.releases().roster().map_or(0, |roster| roster.version);
        let consult = Consult { known, needs };
        let transport = &self.0.transport;
        let reply = match *node == transport.identity().name {
            true => tokio::time::timeout(CALL_TIMEOUT, self.clone().advise(consult)).await.ok(),
            false => transport.call(node, &consult, CALL_TIMEOUT).await.ok(),
        };
        let Some(newer) = reply else { return false };
        let cluster = transport.cluster();
        if let Some(roster) = newer.filter(|it| cluster.is_none_or(|own| own == it.cluster)) {
            self.releases().learn(roster);
        }
        true
    }

    /// Leaves every such request unanswered, until the node is restarted.
    #[cfg(test)]
    pub(crate) fn ignore_consults(&self) {
        self.0.transport.handle::<Consult, _>(|_, _| std::future::pending::<Option<Arc<Roster>>>());
    }

    fn other_hosts(&self) -> Vec<NodeName> {
        let view = self.0.membership.view();
        let me = &self.0.transport.identity().name;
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
            && self.consult(&leader, Vec::new()).await
        {
            return true;
        }
        match hosts.get(turn % hosts.len().max(1)) {
            Some(host) => self.consult(host, Vec::new()).await,
            None => false,
        }
    }

    /// The newest that any live host has. Fails unless all of `required` answer.
    pub(in crate::shard) async fn newest_roster(
        &self,
        required: &[NodeName],
    ) -> Result<Arc<Roster>, String> {
        let mut hosts = BTreeSet::from_iter(self.other_hosts());
        hosts.extend(required.iter().cloned());
        let answers = join_all(hosts.iter().map(|host| self.consult(host, Vec::new()))).await;
        for (host, has_answered) in hosts.iter().zip(answers) {
            if !has_answered && required.contains(host) {
                return Err(format!("node {host} did not say which formats are in use"));
            }
        }
        self.releases().roster().ok_or_else(|| "this node is no member yet".into())
    }
}

pub(in crate::shard) fn serve(shards: &Shards) {
    let adviser = shards.clone();
    shards.0.transport.handle::<Consult, _>(move |_, consult| adviser.clone().advise(consult));
}

/// Nobody waits for a node that has stopped.
struct Closing<'a>(&'a Releases);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Has what this node wants put to use, and tells those who wait.
pub(in crate::shard) async fn run(shards: &Shards) -> Infallible {
    let Closing(releases) = &Closing(shards.releases());
    loop {
        let needs = releases.wanted().await;
        let mut rosters = releases.rosters();
        if let Some(claim) = shards.directory().claim(ShardId::CONTROL) {
            shards.consult(&claim.leader, needs).await;
        }
        tokio::select! {
            biased;
            _ = rosters.changed() => {}
            () = sleep(RETRY) => {}
        }
        releases.settle(shards.directory());
    }
}
