//! Archives in files: backups of a cluster, and dumps of its stopped nodes.

use std::{
    fs::File,
    io::{BufReader, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::{
    Recovery,
    draft::{Draft, folder_of},
    identity,
};
use crate::{
    config::Config,
    env::{Env, Real},
    ids::{NodeName, ShardId},
    shard::{
        ArchiveError,
        archive::{self, Contents},
    },
    storage::{self, Damage, StoppedFolder, Store},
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

    /// Writes all that a stopped node has in its data `folder` to the new `file`, for a
    /// [`Recovery`]. The folder is not changed: the work is done on a copy beside `file`.
    ///
    /// Of a damaged folder it takes all that can be read, and [`damage`](Self::damage) says what
    /// could not. If the node has set its data aside and has no other yet, it takes that.
    ///
    /// # Errors
    /// If the node is running, if the folder holds no cluster's data, or if `file` exists.
    pub async fn dump(
        folder: impl AsRef<Path>,
        file: impl AsRef<Path>,
    ) -> Result<Self, ArchiveError> {
        let folder = folder.as_ref().to_owned();
        let file = file.as_ref().to_owned();
        let runtime = tokio::runtime::Handle::current();
        blocking(move || {
            let real = |path: &Path| path.canonicalize().ok();
            if real(folder_of(&file)).zip(real(&folder)).is_some_and(|(a, b)| a.starts_with(b)) {
                let why = format!("{file:?} is inside the data folder; name a file elsewhere");
                return Err(ArchiveError::Refused(why));
            }
            let mut draft = Draft::new(&file, false)?;
            let stopped = StoppedFolder::open(&folder)?
                .ok_or_else(|| ArchiveError::Refused(format!("{folder:?} is no data folder")))?;
            runtime.block_on(dump_latest(&stopped.stores, folder_of(&file), &mut draft))?;
            draft.finish()
        })
        .await
    }

    /// Prepares the empty `node.data_dir` of `config` from this backup. The node that is started on
    /// it is a new cluster of one, with the backup's number of shards. Others join it through their
    /// seeds, with any names and in any number.
    ///
    /// # Errors
    /// If this is a dump, if the folder is not empty, or if `cluster.seeds` leaves out this node. If
    /// it fails midway, no node starts on the folder.
    pub async fn restore(&self, config: &Config) -> Result<(), ArchiveError> {
        if let Some(node) = &self.dump_of {
            return Err(ArchiveError::Refused(format!(
                "{:?} is a dump of node {node}, and no consistent backup; use `greenroom recover`",
                self.file
            )));
        }
        Recovery::plan(vec![self.clone()])?.run(config).await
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

/// Dumps the first of `folders` that has any replica, by way of a copy in `scratch`.
async fn dump_latest(
    folders: &[PathBuf],
    scratch: &Path,
    draft: &mut Draft,
) -> Result<(), ArchiveError> {
    let env = Real::new();
    let mut findings = Vec::new();
    for (index, folder) in folders.iter().enumerate() {
        let copy = tempfile::Builder::new().prefix(".greenroom-").tempdir_in(scratch);
        let copy = copy.map_err(|error| draft.unwritable(error))?;
        let store = storage::open(&env, copy.path())?;
        let is_dumped = async {
            let mut damage = storage::salvage(folder, &*store).await?;
            findings.append(&mut damage.findings);
            let is_sound = folders.len() == 1 && findings.is_empty();
            if !is_sound && !archive::has_replicas(&*store)? {
                return Ok(false);
            }
            if index > 0 {
                findings.push(format!("the node had set this data aside, in {folder:?}"));
            }
            let earlier = folders[index + 1..].iter();
            findings.extend(earlier.map(|it| format!("{it:?} is left out; it can be dumped too")));
            damage.findings = std::mem::take(&mut findings);
            dump_salvaged(&*store, &damage, &env, folder, &mut *draft).map(|()| true)
        };
        let is_dumped = is_dumped.await;
        store.close().await;
        if is_dumped? {
            return Ok(());
        }
    }
    let findings: String = findings.iter().map(|finding| format!("; {finding}")).collect();
    Err(ArchiveError::Refused(format!(
        "{:?} holds no replica that can be read{findings}",
        folders[0]
    )))
}

#[cfg(test)]
pub(crate) fn dump(
    store: &dyn Store,
    env: &dyn Env,
    folder: &Path,
    out: impl Write,
) -> Result<(), ArchiveError> {
    dump_salvaged(store, &Damage::default(), env, folder, out)
}

fn dump_salvaged(
    store: &dyn Store,
    damage: &Damage,
    env: &dyn Env,
    folder: &Path,
    out: impl Write,
) -> Result<(), ArchiveError> {
    let names = match identity::stored(store)? {
        Some(names) => names,
        // They only label the dump.
        None if archive::has_replicas(store)? => {
            ("unknown".into(), "unknown".parse().expect("it is a valid name"))
        }
        None => return Err(ArchiveError::Refused(format!("{folder:?} holds no cluster's data"))),
    };
    archive::dump(store, damage, env, names, out)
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
