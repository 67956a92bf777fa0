//! Archives in files: backups of a cluster, and dumps of its stopped nodes.

use std::{
    fs::File,
    io::{BufReader, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::{
    Config, Recovery,
    draft::{Draft, folder_of},
    identity,
};
use crate::{
    env::{Env, Real},
    ids::NodeName,
    shard::{
        ArchiveError,
        archive::{self, Contents},
    },
    storage::{self, Store},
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
    /// # Errors
    /// If the node is running, if the folder holds no cluster's data, or if `file` exists.
    pub async fn dump(
        folder: impl AsRef<Path>,
        file: impl AsRef<Path>,
    ) -> Result<Self, ArchiveError> {
        let (folder, file) = (folder.as_ref().to_owned(), file.as_ref().to_owned());
        let runtime = tokio::runtime::Handle::current();
        blocking(move || {
            let real = |path: &Path| path.canonicalize().ok();
            if real(folder_of(&file)).zip(real(&folder)).is_some_and(|(a, b)| a.starts_with(b)) {
                let why = format!("{file:?} is inside the data folder; name a file elsewhere");
                return Err(ArchiveError::Refused(why));
            }
            let (env, mut draft) = (Real::new(), Draft::new(&file, false)?);
            let scratch =
                tempfile::Builder::new().prefix(".greenroom-").tempdir_in(folder_of(&file));
            let scratch = scratch.map_err(|error| draft.unwritable(error))?;
            let store = storage::open_copy(&env, &folder, scratch.path())?
                .ok_or_else(|| ArchiveError::Refused(format!("{folder:?} is no data folder")))?;
            let dumped = dump(&*store, &env, &folder, &mut draft);
            runtime.block_on(store.close());
            dumped.and_then(|()| draft.finish())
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
        Ok(Self {
            file: path.into(),
            cluster: contents.header.cluster_name.clone(),
            dump_of: contents.header.dump_of.clone(),
            time_ms: contents.header.time_ms,
            shards: contents.shards.len(),
            records: contents.records,
            bytes: contents.bytes,
            contents,
        })
    }
}

pub(crate) fn dump(
    store: &dyn Store,
    env: &dyn Env,
    folder: &Path,
    out: impl Write,
) -> Result<(), ArchiveError> {
    let names = identity::stored(store)?.filter(|_| archive::has_charter(store));
    let why = match store.replaces_lost_data() {
        true => "is damaged, and holds no data that can be read",
        false => "holds no cluster's data",
    };
    let names = names.ok_or_else(|| ArchiveError::Refused(format!("{folder:?} {why}")))?;
    archive::dump(store, env, names, out)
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
