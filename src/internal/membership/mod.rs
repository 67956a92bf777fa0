//! Who is in the cluster, and who seems alive: chitchat's gossip, and the search for seeds.
//!
//! Liveness is a hint, never ownership. All tasks run on the thread that called
//! [`Membership::start`], and end with it. Handles may be used from any thread.

mod cipher;
mod datagram;
mod filter;
mod gossip;
mod record;
mod seeds;
mod shared;
mod socket;
#[cfg(test)]
mod tests;
mod tracker;
mod view;

use std::{future::pending, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::{
    gossip::Gossip,
    record::{OwnState, Phase},
    seeds::Seeds,
    shared::MembershipState,
};
pub(crate) use self::{
    shared::{Config, Error},
    view::{Liveness, Member, Seed, SeedStability, View},
};
pub(crate) use crate::transport::{client_generation, is_client};
use crate::{env::SharedEnv, ids::ClusterId, transport::Transport};

/// This node's part in gossip.
#[derive(Clone)]
pub(crate) struct Membership {
    shared: Arc<MembershipState>,
}

impl Membership {
    /// Asks the seeds whether they would have this node, and then starts to gossip. Silent seeds
    /// delay it by a second. If the cluster's id is stored, set it on `transport` first.
    pub(crate) async fn start(
        env: SharedEnv,
        transport: Transport,
        mut config: Config,
    ) -> Result<Self, Error> {
        if config.listen.port() == 0 {
            config.listen.set_port(transport.local_address.port());
        }
        let datagrams = env
            .bind_datagrams(config.listen)
            .await
            .map_err(|cause| Error::Listen { address: config.listen, cause: cause.to_string() })?;
        let shared = Arc::new(MembershipState {
            transport,
            own: Mutex::default(),
            remembered: watch::Sender::default(),
            view_is_stale: Notify::new(),
            view: watch::Sender::default(),
            filter: Mutex::default(),
            uninformed: Mutex::default(),
            ended: watch::Sender::default(),
        });
        for (key, value) in std::mem::take(&mut config.values) {
            shared.own.lock().publish(&key, value);
        }
        let seeds = Seeds::start(&shared, &config.seeds);
        seeds.admission(config.gossip_interval).await?;
        let gossip = Gossip::start(shared.clone(), datagrams, seeds, config).await?;
        tokio::task::spawn_local(gossip.run());
        Ok(Self { shared })
    }

    /// Includes this node. Its own changes show a moment after the call that made them.
    pub(crate) fn view(&self) -> Arc<View> {
        self.shared.view.borrow().clone()
    }

    /// Fires at every change, and at least once a gossip interval.
    pub(crate) fn changes(&self) -> watch::Receiver<Arc<View>> {
        self.shared.view.subscribe()
    }

    /// Sets one of this node's [`Member::values`]. One that is over the limits of `docs/wire.md` is
    /// logged, and leaves its key unset.
    pub(crate) fn publish(&self, key: &str, value: String) {
        self.change(|own| own.publish(key, value));
    }

    pub(crate) fn retract(&self, key: &str) {
        self.change(|own| own.retract(key));
    }

    /// From now on gossip and the transport shut out nodes with another id.
    pub(crate) fn set_cluster(&self, cluster: ClusterId) {
        self.shared.transport.set_cluster(cluster);
        self.shared.view_is_stale.notify_one();
    }

    /// Replaces the addresses that are sought like seeds, but not listed among them.
    pub(crate) fn remember(&self, addresses: Vec<SocketAddr>) {
        self.shared.remembered.send_if_modified(|remembered| {
            let changed = *remembered != addresses;
            *remembered = addresses;
            changed
        });
    }

    /// Sets [`Member::leaving`].
    pub(crate) fn begin_leave(&self) {
        self.change(|own| own.advance(Phase::Leaving));
    }

    /// Tells the live members that this node has left, waits briefly until they know, and stops.
    pub(crate) async fn leave(&self) {
        self.change(|own| own.advance(Phase::Left));
        // Gossip that has failed is just as stopped.
        let _ = self.ended().await;
    }

    /// Resolves if gossip ends other than by [`Self::leave`]. The node must then stop.
    pub(crate) async fn failed(&self) -> Error {
        match self.ended().await {
            Ok(()) => pending().await,
            Err(error) => error,
        }
    }

    fn change(&self, changes: impl FnOnce(&mut OwnState) -> bool) {
        if changes(&mut self.shared.own.lock()) {
            self.shared.view_is_stale.notify_one();
        }
    }

    async fn ended(&self) -> Result<(), Error> {
        let mut ended = self.shared.ended.subscribe();
        let outcome = ended.wait_for(Option::is_some).await.expect("this handle holds the sender");
        outcome.clone().expect("that is what was waited for")
    }
}
