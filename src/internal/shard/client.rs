//! A node that calls the shards and hosts none.
//!
//! It is no member: it is in gossip alone, where it hears who leads, and it keeps a copy of the
//! roster by asking for it.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{Error, Shards, directory::Claim, driver};

/// How often gossip is read for claims. Leaders also send theirs directly.
const INTERVAL: Duration = Duration::from_millis(100);

/// How far its roster may lag: that delays only the news that an upgrade is complete.
const REFRESH: Duration = Duration::from_secs(1);

pub(super) async fn run(shards: &Shards) -> Result<Infallible, Error> {
    tokio::select! {
        biased;
        never = follow_claims(shards) => match never {},
        ended = follow_roster(shards) => ended,
    }
}

async fn follow_claims(shards: &Shards) -> Infallible {
    let mut packets = driver::packets(&shards.0.transport);
    let mut read = None;
    loop {
        let view = shards.0.membership.view();
        // Until it has a cluster, gossip may show the nodes of several.
        let cluster = shards.0.transport.cluster();
        if cluster.is_some() && read.as_ref() != Some(&view) {
            let hosts = view.members.values().filter(|it| it.cluster == cluster);
            let values = hosts.flat_map(|member| &member.values);
            for (shard, claim) in values.filter_map(|(key, value)| Claim::from_gossip(key, value)) {
                shards.directory().learn(shard, claim);
            }
            read = Some(view);
        }
        let next = Instant::now() + INTERVAL;
        while let Ok(Some((_, packet))) = timeout_at(next, packets.recv()).await {
            for (shard, claim) in packet.claims.into_iter().filter(|_| cluster.is_some()) {
                shards.directory().learn(shard, claim);
            }
        }
    }
}

async fn follow_roster(shards: &Shards) -> Result<Infallible, Error> {
    let me = &shards.0.transport.identity().name;
    let mut turn = 0;
    loop {
        turn += 1;
        shards.fetch_roster(turn).await;
        let Some(roster) = shards.releases().roster() else {
            sleep(INTERVAL).await;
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
        shards.0.roster.send_replace(Some(roster));
        sleep(REFRESH).await;
    }
}
