//! The node's side of routing.

use std::{convert::Infallible, time::Duration};

use super::{Footing, Types};
use crate::{
    node::{Error, Node},
    routing::Routing,
};

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared {}

pub(in crate::node) struct Running {
    routing: Routing,
    leave_limit: Duration,
}

impl Declared {
    pub(super) fn add_types(&mut self, _: &mut Types) {}

    pub(super) async fn start(self, footing: &Footing<'_>) -> Result<Running, Error> {
        let routing = Routing::serve(
            footing.remotes.clone(),
            footing.transport.clone(),
            footing.membership.clone(),
            footing.pools.clone(),
            footing.config.cluster.gossip_interval,
        );
        Ok(Running { routing, leave_limit: footing.config.actors.stop_timeout })
    }
}

impl Running {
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
