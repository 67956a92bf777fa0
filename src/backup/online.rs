//! Backups of a running cluster.

use std::{fmt, io::Write, path::Path};

use bytes::Bytes;

use super::{
    archive::{Archive, blocking},
    partial::PartialArchive,
};
use crate::{
    node::Node,
    shard::{ArchiveError, archive},
};

/// One consistent cut through all shards, to be read as an archive.
///
/// The cut stays readable while leads and replicas move. It is lost if a node that led a shard at
/// the time stops, or if nothing is read for a minute.
pub struct Backup(archive::Backup);

impl Node {
    /// Takes a cut of everything durable in the cluster; the cache is not. Calls go on meanwhile,
    /// and messages between shards wait for a few round trips.
    ///
    /// ```no_run
    /// # async fn nightly(node: greenroom::Node) -> Result<(), greenroom::backup::ArchiveError> {
    /// node.backup().await?.save("shop.backup").await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// If for 20 s there is no moment at which every shard has a leader that answers this node.
    pub async fn backup(&self) -> Result<Backup, ArchiveError> {
        self.layers().shards.backup().await.map(Backup)
    }
}

impl Backup {
    /// The archive's next bytes, or `None` after the last. They come at `cluster.snapshot_rate`.
    ///
    /// # Errors
    /// If the cut is lost. What was read until then will not pass for an archive.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, ArchiveError> {
        self.0.chunk().await
    }

    /// Writes the archive to a new file, which gets its name only when it is whole, verified and
    /// synced.
    ///
    /// # Errors
    /// If the file exists or cannot be written, or if the cut is lost.
    pub async fn save(mut self, file: impl AsRef<Path>) -> Result<Archive, ArchiveError> {
        let file = file.as_ref().to_owned();
        let mut partial = blocking(move || PartialArchive::new(&file, false)).await?;
        while let Some(chunk) = self.chunk().await? {
            partial = blocking(move || match partial.write_all(&chunk) {
                Ok(()) => Ok(partial),
                Err(error) => Err(partial.unwritable(error)),
            })
            .await?;
        }
        blocking(move || partial.finish()).await
    }
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backup").finish_non_exhaustive()
    }
}
