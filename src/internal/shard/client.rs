//! A node that calls the shards and hosts none.
//!
//! It is no member: it is in gossip alone, where it hears who leads, and it keeps a copy of the
//! roster by asking for it.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{Error, Shards, directory::GossipReader, driver::Arrivals};
use crate::actor::Backoff;

/// How often gossip is read for claims. Leaders also send theirs directly.
const GOSSIP_INTERVAL: Duration = Duration::from_millis(100);

/// How far its roster may lag: that delays only the news that an upgrade is complete.
const ROSTER_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn run(shards: &Shards) -> Result<Infallible, Error> {
    tokio::select! {
        biased;
        never = follow_claims(shards) => match never {},
        ended = follow_roster(shards) => ended,
    }
}

async fn follow_claims(shards: &Shards) -> Infallible {
    let mut packets = Arrivals::serve(&shards.0.transport).probes;
    let mut gossip = GossipReader::default();
    loop {
        let cluster = shards.0.transport.cluster();
        gossip.read(&shards.0.membership.view(), cluster, shards.directory());
        let next = Instant::now() + GOSSIP_INTERVAL;
        while let Ok(Some(arrival)) = timeout_at(next, packets.recv()).await {
            for (shard, claim) in arrival.packet.claims.into_iter().filter(|_| cluster.is_some()) {
                shards.directory().learn(shard, claim);
            }
        }
    }
}

async fn follow_roster(shards: &Shards) -> Result<Infallible, Error> {
    let me = shards.name();
    let mut retries = shards.retries(Backoff::BRIEF);
    let mut turn = 0;
    loop {
        turn += 1;
        shards.fetch_roster(turn).await;
        let Some(roster) = shards.releases().roster() else {
            retries.wait().await;
            continue;
        };
        if roster.members.contains_key(me) {
            return Err(Error::NamedLikeMember(me.clone()));
        }
        if shards.roster().is_none() {
            tracing::info!(cluster = %roster.cluster, "joining the cluster as a client");
            shards.0.directory.set_shard_count(roster.shard_count());
            shards.0.membership.set_cluster(roster.cluster);
        }
        shards.0.membership.remember(roster.members.values().map(|it| it.address).collect());
        *shards.0.roster.lock() = Some(roster);
        sleep(ROSTER_INTERVAL).await;
    }
}
