//! The node's forecasts of the cluster's load.

use super::Node;
use crate::capacity::{self, Plan, Recorder};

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
        &self.0.layers.recorder
    }
}
