//! From a folder to a store: made anew, recovered, or made in place of a damaged one.

use std::{fs, path::Path, sync::Arc};

use super::{
    Disk, DurableStore, Error, FirstFailure, Identity, Store, checker,
    error::Cause,
    folder::{FORMAT, Folder, FormatMarker, LOG, MARK, TREE, record_damage, unless_missing},
    folder_disk::{FolderDisk, SEGMENT_BYTES},
    format, format_1,
    inspect::{HASHED_BYTES, inspect},
    mark::{Mark, MarkFile},
    next_generation,
    tree::Tree,
};
use crate::{
    env::Env,
    ids::{Generation, StoreId},
};

/// Opens the store in `folder`, and makes either if need be. Blocks while it checks the log and the
/// ends of the tables; the rest is checked as it is read, and in the background.
pub(crate) fn open(env: &dyn Env, folder: &Path) -> Result<Arc<dyn Store>, Error> {
    Ok(Arc::new(open_with_segments_of(SEGMENT_BYTES, env, folder)?))
}

pub(super) fn open_with_segments_of(
    segment_bytes: usize,
    env: &dyn Env,
    name: &Path,
) -> Result<DurableStore, Error> {
    try_open(segment_bytes, env, name).map_err(|cause| Error::new(name, cause))
}

fn try_open(segment_bytes: usize, env: &dyn Env, name: &Path) -> Result<DurableStore, Cause> {
    let folder = Arc::new(Folder::claim(name)?);
    let mark = Mark::read(&folder.join(MARK));
    let previous = mark.as_ref().map_or(Generation(0), |mark| mark.generation);
    let generation = next_generation(previous, env);
    let opening = Opening { env, name, folder: &folder, generation, segment_bytes };

    let opened = folder.marker().and_then(|marker| match marker {
        Some(marker) if marker.ready => opening.recover(marker, mark?),
        Some(unfinished) => opening.create(unfinished.replaces_lost_data),
        None => opening.create(false),
    });
    match opened {
        Err(Cause::Damaged(damage)) => {
            let aside = folder.set_aside()?;
            tracing::error!(
                folder = ?name,
                set_aside_in = ?aside,
                "the data folder is damaged: {damage}; its data is set aside, and the node starts empty"
            );
            opening.create(true)
        }
        opened => opened,
    }
}

struct Opening<'a> {
    env: &'a dyn Env,
    name: &'a Path,
    folder: &'a Arc<Folder>,
    generation: Generation,
    segment_bytes: usize,
}

impl Opening<'_> {
    fn create(&self, replaces_lost_data: bool) -> Result<DurableStore, Cause> {
        let id = StoreId(self.env.random());
        let marker = FormatMarker { format: FORMAT, id, replaces_lost_data, ready: false };
        self.folder.write_marker(marker)?;
        for name in [TREE, LOG, format_1::STORE] {
            unless_missing(fs::remove_dir_all(self.folder.join(name)))?;
        }
        unless_missing(fs::remove_file(self.folder.join(MARK)))?;
        fs::create_dir(self.folder.join(LOG))?;

        let failure = FirstFailure::new(self.name);
        let disk = self.disk(Mark { id, generation: self.generation, synced: 0 }, &failure)?;
        format(&*disk, id)?;
        let marker = FormatMarker { ready: true, ..marker };
        self.folder.write_marker(marker)?;
        self.start(disk, marker, 0, failure)
    }

    fn recover(&self, marker: FormatMarker, mark: Mark) -> Result<DurableStore, Cause> {
        if mark.id != marker.id {
            return Err(Cause::of_mixed_stores());
        }
        let marker = format_1::migrate(self.folder, marker, mark)?;
        inspect(&self.folder.join(TREE), HASHED_BYTES)?;
        let failure = FirstFailure::new(self.name);
        let disk = self.disk(Mark { generation: self.generation, ..mark }, &failure)?;
        self.start(disk, marker, mark.synced, failure)
    }

    fn disk(&self, mark: Mark, failure: &Arc<FirstFailure>) -> Result<Arc<FolderDisk>, Cause> {
        let tree = Tree::open(&self.folder.join(TREE))?;
        let mark = MarkFile::open(&self.folder.join(MARK), mark)?;
        FolderDisk::new(self.folder.clone(), tree, mark, self.segment_bytes, failure.clone())
            .map(Arc::new)
    }

    fn start(
        &self,
        disk: Arc<FolderDisk>,
        marker: FormatMarker,
        synced: u64,
        failure: Arc<FirstFailure>,
    ) -> Result<DurableStore, Cause> {
        let FormatMarker { id, replaces_lost_data, .. } = marker;
        let path = disk.path.clone();
        // A start reads too little to be sure of finding the same damage.
        failure.record_with(move |cause| {
            if let Cause::Damaged(finding) = cause
                && let Err(error) = record_damage(&path, id, finding)
            {
                tracing::error!(%error, "cannot record that the data folder is damaged");
            }
        });
        let identity = Identity { id, generation: self.generation, replaces_lost_data };
        let store = DurableStore::start(disk.clone() as Arc<dyn Disk>, identity, synced, failure)?;
        let checker = checker::start(disk.clone(), &store.shared, marker, self.generation.0)?;
        *disk.checker.lock() = Some(checker);
        Ok(store)
    }
}
