//! The node's side of pipelines.

use std::time::Duration;

use super::Footing;
use crate::{node::Node, pipeline::Pipelines};

pub(in crate::node) struct Running {
    pub(in crate::node) pipelines: Pipelines,
    drain_limit: Duration,
}

impl Running {
    pub(super) fn start(footing: &Footing<'_>) -> Self {
        let drain_limit = footing.config.actors.stop_timeout;
        Self { pipelines: Pipelines::new(footing.actors), drain_limit }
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
