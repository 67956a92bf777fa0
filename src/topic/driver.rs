//! The task on the node's thread that dials peers, tells them this node's interest, and lets
//! `subscribe` return.

use std::{convert::Infallible, task::Waker, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{
    Topics,
    outages::{PeerRun, Reachability},
    state::TopicsState,
    wire::{self, Frame, INTEREST_FLOW},
};
use crate::{
    codec::frame,
    collections::VecMap,
    ids::NodeName,
    membership::Liveness,
    transport::{Lane, Link, LinkService},
};

/// The longest pause between turns: how late the driver may notice a change of membership, a
/// dial that takes too long, or room to report a gap.
const TURN_INTERVAL: Duration = Duration::from_millis(250);

/// How long a node that stops waits for its last publications to arrive, and how often it looks.
const LEAVE_LIMIT: Duration = Duration::from_secs(1);
const LEAVE_INTERVAL: Duration = Duration::from_millis(5);

impl Topics {
    /// Takes no more publications, and waits until the subscribers have those that it took.
    pub(crate) async fn leave(&self) {
        let delivered = async {
            while !self.0.remote_subscribers.lock().finish() {
                sleep(LEAVE_INTERVAL).await;
            }
        };
        // A subscriber that lacks some is told of a gap when its link closes.
        let _ = timeout(LEAVE_LIMIT, delivered).await;
    }

    pub(crate) async fn run(&self) -> Infallible {
        let shared = &*self.0;
        loop {
            let links: Vec<_> = shared.links.lock().values().cloned().collect();
            shared.confirm_subscriptions(&links);
            shared.remote_subscribers.lock().forget_recent();
            shared.remote_subscribers.lock().report_gaps();
            if !shared.tell_peers(&links) {
                let _ = timeout(TURN_INTERVAL, shared.wake_driver.notified()).await;
            }
            // Changes gather into batches meanwhile, and Raft gets its turn.
            tokio::task::yield_now().await;
        }
    }
}

impl TopicsState {
    /// Dials, confirms subscriptions, and tells them of peers that they may have missed.
    fn confirm_subscriptions(&self, links: &[Link]) {
        // One lock throughout, or a first subscription could be confirmed before any dial.
        let mut interest = self.interest.lock();
        // A node without subscriptions needs no links.
        let (subscriptions, _) = interest.size();
        let peers = (subscriptions > 0).then(|| self.peer_runs(links));
        let update = self.outages.lock().update(peers, self.patience, Instant::now());
        for name in &update.to_dial {
            self.transport.link(name, Lane::Topics);
        }
        let readers = update.unheard.map(|peer| interest.interrupt_all(&peer));
        let confirmed = interest.confirm_subscriptions(update.expected, update.overdue.as_ref());
        drop(interest);
        readers.into_iter().flatten().for_each(Waker::wake);
        confirmed.into_iter().for_each(|call| _ = call.send(()));
    }

    /// The newest run of each peer. Any link counts as a sign of life, because a node can be ready
    /// before gossip calls it live.
    fn peer_runs(&self, links: &[Link]) -> VecMap<NodeName, PeerRun> {
        let view = self.membership.view();
        let gossiped = view.members.values().map(|member| {
            let reach = match member.liveness {
                Liveness::Live => Reachability::Up,
                Liveness::Suspect => Reachability::Silent,
                Liveness::Left => Reachability::Left,
            };
            (&member.name, PeerRun { generation: member.generation, reach })
        });
        let connected = links.iter().map(|link| {
            let reach =
                if wire::is_subscriber(link) { Reachability::Linked } else { Reachability::Up };
            (&link.peer().name, PeerRun { generation: link.peer().generation, reach })
        });
        let mut peers = VecMap::new();
        for (name, run) in gossiped.chain(connected) {
            let best = peers.entry(name.clone()).or_insert(run);
            *best = run.max(*best);
        }
        peers.remove(self.remotes.node());
        peers
    }

    /// Sends each peer one change. Returns whether there was any.
    fn tell_peers(&self, links: &[Link]) -> bool {
        let mut told = false;
        for link in links.iter().filter(|link| wire::is_subscriber(link)) {
            let Some(change) = self.interest.lock().next_change(&link.peer().name) else {
                continue;
            };
            let change = frame::encode(&Frame::Change(change));
            if link.try_send(LinkService::Topics, INTEREST_FLOW, change).is_err() {
                // The next link starts from nothing.
                link.close();
            }
            told = true;
        }
        told
    }
}
