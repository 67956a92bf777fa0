//! Dumps the data folder of a stopped node into an archive.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use super::{
    archive::{Archive, blocking},
    partial::{PartialArchive, folder_of},
};
use crate::{
    env::{Env, Real},
    node::identity,
    shard::{ArchiveError, archive},
    storage::{self, Damage, StoppedFolder, Store},
};

impl Archive {
    /// Writes all that a stopped node has in its data `folder` to the new `file`, for a
    /// [`Recovery`](super::Recovery). The folder is not changed: the work is done on a copy beside
    /// `file`.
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
            let mut partial = PartialArchive::new(&file, false)?;
            let stopped = StoppedFolder::open(&folder)?
                .ok_or_else(|| ArchiveError::Refused(format!("{folder:?} is no data folder")))?;
            runtime.block_on(dump_latest(&stopped.stores, folder_of(&file), &mut partial))?;
            partial.finish()
        })
        .await
    }
}

/// Dumps the first of `folders` that has any replica, by way of a copy in `scratch`.
async fn dump_latest(
    folders: &[PathBuf],
    scratch: &Path,
    partial: &mut PartialArchive,
) -> Result<(), ArchiveError> {
    let env = Real::new();
    let mut findings = Vec::new();
    for (index, folder) in folders.iter().enumerate() {
        let copy = tempfile::Builder::new().prefix(".greenroom-").tempdir_in(scratch);
        let copy = copy.map_err(|error| partial.unwritable(error))?;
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
            dump_salvaged(&*store, &damage, &env, folder, &mut *partial).map(|()| true)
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
