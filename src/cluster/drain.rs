//! Draining a node, from any node.

use std::time::Duration;

use crate::{
    ids::{NodeName, StoreId},
    node::Node,
    shard::{DrainCommand, DrainError, DrainState, DrainStatus},
};

/// About as often as the figures change.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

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
        self.command_drain(node, DrainCommand::Cancel).await
    }

    /// Whether `node` is being drained, and what it still holds.
    ///
    /// # Errors
    /// If there is no such node, or if no majority answers.
    pub async fn drain_status(&self, node: &NodeName) -> Result<DrainStatus, DrainError> {
        self.command_drain(node, DrainCommand::Report(None)).await
    }

    pub(crate) async fn begin_drain(
        &self,
        node: &NodeName,
        allow_fewer_replicas: bool,
    ) -> Result<Drain, DrainError> {
        let command = DrainCommand::Begin { allow_fewer_replicas };
        let (store, status) = self.layers().shards.drain(node, command).await?;
        Ok(Drain { via: self.clone(), store, status })
    }

    async fn command_drain(
        &self,
        node: &NodeName,
        command: DrainCommand,
    ) -> Result<DrainStatus, DrainError> {
        self.layers().shards.drain(node, command).await.map(|(_, status)| status)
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
        tokio::time::sleep(POLL_INTERVAL).await;
        let command = DrainCommand::Report(Some(self.store));
        self.status = self.via.command_drain(&self.status.node, command).await?;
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
