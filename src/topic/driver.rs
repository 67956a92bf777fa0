//! The task on the node's thread that dials peers, tells them this node's interest, and lets
//! `subscribe` return.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::{
    Shared, Topics,
    wire::{self, Frame, INTEREST_FLOW},
};
use crate::{
    codec::frame,
    ids::NodeName,
    membership::Liveness,
    transport::{Lane, Link, Service},
};

/// The longest pause between turns: how late the driver may notice a change of membership, a
/// dial that takes too long, or room to report a gap.
const TURN_INTERVAL: Duration = Duration::from_millis(250);

impl Topics {
    pub(crate) async fn run(&self) -> Infallible {
        let (shared, mut unlinked) = (&*self.0, BTreeMap::new());
        loop {
            let links: Vec<_> = shared.links.lock().values().cloned().collect();
            shared.settle(&links, &mut unlinked);
            shared.audience.lock().report_gaps();
            if !shared.tell_peers(&links) {
                let _ = timeout(TURN_INTERVAL, shared.news.notified()).await;
            }
            // Changes gather into batches meanwhile, and Raft gets its turn.
            tokio::task::yield_now().await;
        }
    }
}

impl Shared {
    /// Dials, and confirms subscriptions. `unlinked` has when each missing link was first missed.
    fn settle(&self, links: &[Link], unlinked: &mut BTreeMap<NodeName, Instant>) {
        // One lock throughout, or a first subscription could be confirmed before any dial.
        let mut interest = self.interest.lock();
        // A node without subscriptions needs no links.
        let missing = if interest.size().0 == 0 { BTreeSet::new() } else { self.missing(links) };
        unlinked.retain(|name, _| missing.contains(name));
        let mut expected = Vec::new();
        for name in missing {
            self.transport.link(&name, Lane::Topics);
            if unlinked.entry(name.clone()).or_insert_with(Instant::now).elapsed() < self.patience {
                expected.push(name);
            }
        }
        let confirmed = interest.settle(expected);
        drop(interest);
        confirmed.into_iter().for_each(|call| _ = call.send(()));
    }

    /// The peers that seem to be up, to which this node has no link for its subscriptions. Other
    /// links count as a sign of life, because a node can be ready before gossip calls it live.
    fn missing(&self, links: &[Link]) -> BTreeSet<NodeName> {
        let view = self.membership.view();
        let live = view.members.values().filter(|member| member.liveness == Liveness::Live);
        let connected = links.iter().map(|link| &link.peer().name);
        let mut peers: BTreeSet<_> = live.map(|member| &member.name).chain(connected).collect();
        peers.remove(self.remotes.node());
        for link in links.iter().filter(|link| wire::is_ours(link)) {
            peers.remove(&link.peer().name);
        }
        peers.into_iter().cloned().collect()
    }

    /// Sends each peer one change. Returns whether there was any.
    fn tell_peers(&self, links: &[Link]) -> bool {
        let mut told = false;
        for link in links.iter().filter(|link| wire::is_ours(link)) {
            let Some(change) = self.interest.lock().next_change(&link.peer().name) else {
                continue;
            };
            let change = frame::encode(&Frame::Change(change));
            if link.try_send(Service::Topics, INTEREST_FLOW, change).is_err() {
                // The next link starts from nothing.
                link.close();
            }
            told = true;
        }
        told
    }
}
