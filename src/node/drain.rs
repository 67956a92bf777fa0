//! Draining a node, from any node.

use std::time::Duration;

use super::Node;
use crate::{
    ids::{NodeName, StoreId},
    shard::{DrainError, DrainOrder, DrainState, DrainStatus},
};

/// About as often as the figures change.
const POLL: Duration = Duration::from_millis(200);

/// A drain that has begun. It goes on whether or not this is kept.
#[derive(Debug)]
pub struct Drain {
    via: Node,
    store: StoreId,
    status: DrainStatus,
}

impl Node {
    /// Begins to move every lead and replica off `node`, which may be this one, or dead. When none
    /// is left, it is removed from the cluster and stops. Its data folder is not admitted again.
    ///
    /// # Errors
    /// If there is no such node, if fewer than `cluster.replicas` live nodes would be left, or if
    /// no majority answers.
    pub async fn drain(&self, node: &NodeName) -> Result<Drain, DrainError> {
        self.begin_drain(node, false).await
    }

    /// Like [`Node::drain`], but accepts that shards then have fewer copies than
    /// `cluster.replicas`, until nodes are added.
    ///
    /// # Errors
    /// If there is no such node, if it is the last, or if no majority answers.
    pub async fn drain_to_fewer_replicas(&self, node: &NodeName) -> Result<Drain, DrainError> {
        self.begin_drain(node, true).await
    }

    /// Ends the drain of `node`, if there is one. The node gets its share back.
    ///
    /// # Errors
    /// If there is no such node, if it has been removed already, or if no majority answers.
    pub async fn cancel_drain(&self, node: &NodeName) -> Result<DrainStatus, DrainError> {
        Ok(self.0.parts.shards.drain(node, DrainOrder::Cancel).await?.1)
    }

    /// Whether `node` is being drained, and what it still holds.
    ///
    /// # Errors
    /// If there is no such node, or if no majority answers.
    pub async fn drain_status(&self, node: &NodeName) -> Result<DrainStatus, DrainError> {
        Ok(self.0.parts.shards.drain(node, DrainOrder::Report(None)).await?.1)
    }

    pub(crate) async fn begin_drain(
        &self,
        node: &NodeName,
        allow_fewer_replicas: bool,
    ) -> Result<Drain, DrainError> {
        let order = DrainOrder::Begin { allow_fewer_replicas };
        let (store, status) = self.0.parts.shards.drain(node, order).await?;
        Ok(Drain { via: self.clone(), store, status })
    }
}

impl Drain {
    /// How far it had come at the last look.
    pub fn status(&self) -> &DrainStatus {
        &self.status
    }

    /// Waits a moment, and looks again.
    ///
    /// # Errors
    /// If no majority answers. The drain goes on when one does.
    pub async fn refresh(&mut self) -> Result<&DrainStatus, DrainError> {
        tokio::time::sleep(POLL).await;
        let order = DrainOrder::Report(Some(self.store));
        self.status = self.via.0.parts.shards.drain(&self.status.node, order).await?.1;
        Ok(&self.status)
    }

    /// Waits until the node has been removed, however long its data takes to move.
    ///
    /// # Errors
    /// If the drain is cancelled, or if no majority answers.
    pub async fn finished(mut self) -> Result<(), DrainError> {
        loop {
            match self.status.state {
                DrainState::Removed => return Ok(()),
                DrainState::Staying => return Err(DrainError::Cancelled(self.status.node)),
                DrainState::Draining => self.refresh().await?,
            };
        }
    }
}
