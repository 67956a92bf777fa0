//! The node's side of routing.

use std::{convert::Infallible, time::Duration};

use super::Footing;
use crate::{node::Node, routing::Routing};

pub(in crate::node) struct Running {
    routing: Routing,
    leave_limit: Duration,
}

impl Running {
    pub(super) fn start(footing: &Footing<'_>) -> Self {
        let routing = Routing::serve(
            footing.remotes.clone(),
            footing.transport.clone(),
            footing.membership.clone(),
            footing.pools.clone(),
            footing.config.cluster.gossip_interval,
        );
        Self { routing, leave_limit: footing.config.actors.stop_timeout }
    }

    pub(super) async fn run(&self) -> Infallible {
        self.routing.run().await
    }

    pub(super) async fn leave(&self) {
        self.routing.leave(self.leave_limit).await;
    }
}

impl Node {
    /// Its routers to the cluster's pools, and the health checks of its own.
    pub fn routing(&self) -> &Routing {
        &self.0.parts.services.routing.routing
    }
}
