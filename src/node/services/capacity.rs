//! The node's side of resource pools and of capacity planning.

use std::convert::Infallible;

use super::Footing;
#[cfg(feature = "forecast")]
use crate::capacity::{self, Gauges, Plan, Recorder};
use crate::{node::Node, pool::resource::Resources};

pub(in crate::node) struct Running {
    pub(in crate::node) resources: Resources,
    #[cfg(feature = "forecast")]
    recorder: Recorder,
}

impl Running {
    pub(super) fn start(footing: &Footing<'_>) -> Self {
        let resources = Resources::new(footing.actors);
        Self {
            #[cfg(feature = "forecast")]
            recorder: Recorder::serve(
                Gauges {
                    actors: footing.actors.clone(),
                    pools: footing.pools.clone(),
                    resources: resources.clone(),
                },
                footing.store.clone(),
                footing.transport.clone(),
                footing.membership.clone(),
                footing.shards.clone(),
            ),
            resources,
        }
    }

    pub(super) async fn run(&self) -> Infallible {
        #[cfg(feature = "forecast")]
        let recording = self.recorder.run();
        #[cfg(not(feature = "forecast"))]
        let recording = std::future::pending();
        recording.await
    }
}

impl Node {
    /// Its resource pools, which its architect sizes.
    pub fn resources(&self) -> &Resources {
        &self.0.parts.services.capacity.resources
    }
}

#[cfg(feature = "forecast")]
impl Node {
    /// Forecasts the cluster's load against its nodes' limits, on a thread of its own. Every
    /// forecast is multiplied by `growth`, so 1.0 follows the trend alone.
    ///
    /// # Errors
    /// If `growth` is not from 0.01 to 1,000, the node has stopped, or other plans keep it busy.
    pub async fn plan(&self, growth: f64) -> Result<Plan, capacity::Error> {
        self.recorder().plan(growth, self.config().cluster.replicas).await
    }

    /// The cluster's load by the hour, as this node has it.
    ///
    /// # Errors
    /// If the node has stopped, or plans keep it busy.
    #[cfg(any(test, feature = "http"))]
    pub(crate) async fn load_history(&self) -> Result<capacity::History, capacity::Error> {
        self.recorder().history().await
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.0.parts.services.capacity.recorder
    }
}
