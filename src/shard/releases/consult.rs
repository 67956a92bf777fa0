//! Asks other nodes for the roster, and the control shard's leader to put formats to use.

use std::{convert::Infallible, sync::Arc, time::Duration};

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
        let (consult, transport) = (Consult { known, needs }, &self.0.transport);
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

    fn other_hosts(&self) -> Vec<NodeName> {
        let (view, me) = (self.0.membership.view(), &self.0.transport.identity().name);
        let hosts = view
            .members
            .values()
            .filter(|it| it.liveness == Liveness::Live && !it.is_client() && it.cluster.is_some());
        hosts.map(|it| it.name.clone()).filter(|name| name != me).collect()
    }

    /// From the control shard's leader, or else from another host, which `turn` chooses.
    pub(in crate::shard) async fn fetch_roster(&self, turn: usize) {
        let hosts = self.other_hosts();
        let leader = self.directory().claim(ShardId::CONTROL).map(|claim| claim.leader.clone());
        if let Some(leader) = leader.filter(|leader| hosts.contains(leader))
            && self.consult(&leader, Vec::new()).await
        {
            return;
        }
        if let Some(host) = hosts.get(turn % hosts.len().max(1)) {
            self.consult(host, Vec::new()).await;
        }
    }

    /// The newest that any live host has.
    pub(in crate::shard) async fn newest_roster(&self) -> Option<Arc<Roster>> {
        join_all(self.other_hosts().iter().map(|host| self.consult(host, Vec::new()))).await;
        self.releases().roster()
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
