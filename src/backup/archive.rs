//! Archives in files: backups of a cluster, and dumps of its stopped nodes.

use std::{
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

use serde::Serialize;

use crate::{
    ids::{NodeName, ShardId},
    shard::{
        ArchiveError,
        archive::{self, Contents},
    },
};

/// A file that has been read to its end and found whole.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Archive {
    /// Where it is.
    #[serde(serialize_with = "lossy")]
    pub file: PathBuf,
    /// The name of the cluster that it is from.
    pub cluster: String,
    /// For a dump, the node that it is from; `None` for a backup.
    pub dump_of: Option<NodeName>,
    /// When it was begun, by the writer's wall clock, in milliseconds since 1970.
    pub time_ms: u64,
    /// The shards that it holds.
    pub shards: usize,
    /// The stored records of those shards.
    pub records: u64,
    /// The size of the file.
    pub bytes: u64,
    /// For a dump, what could not be read of the folder. Empty if it was sound.
    pub damage: Vec<String>,
    /// The shards among those that it holds in which records may be missing or outdated.
    pub damaged_shards: Vec<ShardId>,
    #[serde(skip)]
    pub(super) contents: Contents,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Archive {
    /// Reads and verifies all of `file`.
    ///
    /// # Errors
    /// Says whether it is no archive, truncated, corrupt, or from a newer release.
    pub async fn open(file: impl AsRef<Path>) -> Result<Self, ArchiveError> {
        let file = file.as_ref().to_owned();
        blocking(move || Self::read(&file, open(&file)?)).await
    }

    pub(super) fn read(path: &Path, file: File) -> Result<Self, ArchiveError> {
        let contents = archive::verify(&path.to_string_lossy(), BufReader::new(file))?;
        let damaged = contents.shards.iter().filter(|(_, head)| head.is_damaged);
        Ok(Self {
            file: path.into(),
            cluster: contents.header.cluster_name.clone(),
            dump_of: contents.header.dump_of.clone(),
            time_ms: contents.header.time_ms,
            shards: contents.shards.len(),
            records: contents.records,
            bytes: contents.bytes,
            damage: contents.header.damage.clone(),
            damaged_shards: damaged.map(|(shard, _)| *shard).collect(),
            contents,
        })
    }
}

pub(super) fn open(file: &Path) -> Result<File, ArchiveError> {
    File::open(file).map_err(|error| ArchiveError::Io(format!("cannot read {file:?}: {error}")))
}

/// Files are read and written off the caller's thread.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ArchiveError> + Send + 'static,
) -> Result<T, ArchiveError> {
    let ended = tokio::task::spawn_blocking(work).await;
    ended.unwrap_or_else(|error| Err(ArchiveError::Io(format!("the work was cut short: {error}"))))
}
