//! The node's side of pipelines.

use std::{convert::Infallible, time::Duration};

use super::{Footing, Types};
use crate::{
    node::{Error, Node},
    pipeline::Pipelines,
};

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared {}

pub(in crate::node) struct Running {
    pub(in crate::node) pipelines: Pipelines,
    drain_limit: Duration,
}

impl Declared {
    pub(super) fn add_types(&mut self, _: &mut Types) {}

    pub(super) async fn start(self, footing: &Footing<'_>) -> Result<Running, Error> {
        let drain_limit = footing.config.actors.stop_timeout;
        Ok(Running { pipelines: Pipelines::new(footing.actors), drain_limit })
    }
}

impl Running {
    pub(super) async fn run(&self) -> Infallible {
        std::future::pending().await
    }

    pub(super) async fn leave(&self) {
        self.pipelines.drain(self.drain_limit).await;
    }
}

impl Node {
    /// Its pipelines. When it shuts down, they get `actors.stop_timeout` to drain.
    pub fn pipelines(&self) -> &Pipelines {
        &self.0.parts.services.pipelines.pipelines
    }
}
