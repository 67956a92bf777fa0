//! From a folder to a store: made anew, recovered, or made in place of a damaged one.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    path::Path,
    sync::Arc,
};

use super::{
    Batch, Error, FirstFailure, Store,
    engine::Engine,
    error::Cause,
    folder::{FORMAT, Folder, FormatMarker, MARK, STORE, unless_missing},
    inspect::{HASHED_BYTES, inspect},
    mark::{CommitMark, MarkFile},
    next_generation, writer,
};
use crate::{
    env::Env,
    ids::{Generation, StoreId},
};

/// Within the store, what was cut from the journal, until the store is known to be whole without it.
const TORN_TAIL: &str = "torn-tail";

/// Opens the store in `folder`, and makes either if need be. Blocks while it checks the journals
/// and the ends of the tables; the rest is checked as it is read, and in the background.
pub(crate) fn open(env: &dyn Env, folder: &Path) -> Result<Arc<dyn Store>, Error> {
    try_open(env, folder).map_err(|cause| Error::new(folder, cause))
}

fn try_open(env: &dyn Env, name: &Path) -> Result<Arc<dyn Store>, Cause> {
    // fjall panics without one, even if the folder's path is absolute.
    std::env::current_dir().map_err(|error| {
        Cause::Io(format!("the process has no working directory ({error}); change to another"))
    })?;
    let folder = Folder::claim(name)?;
    let mark = CommitMark::read(&folder.join(MARK));
    let previous = mark.as_ref().map_or(Generation(0), |mark| mark.generation);
    let generation = next_generation(previous, env);
    let failure = FirstFailure::new(name);
    let opening = Opening { env, folder: &folder, failure: &failure, generation };

    let opened = folder.marker().and_then(|marker| match marker {
        Some(marker) if marker.ready => opening.recover(marker, mark?),
        Some(unfinished) => opening.create(unfinished.replaces_lost_data),
        None => opening.create(false),
    });
    let (marker, engine, mark) = match opened {
        Err(Cause::Damaged(damage)) => {
            let aside = folder.set_aside()?;
            tracing::error!(
                folder = ?name,
                set_aside_in = ?aside,
                "the data folder is damaged: {damage}; its data is set aside, and the node starts empty"
            );
            opening.create(true)?
        }
        opened => opened?,
    };
    Ok(writer::start(folder, marker, generation, engine, mark, failure)?)
}

struct Opening<'a> {
    env: &'a dyn Env,
    folder: &'a Folder,
    failure: &'a Arc<FirstFailure>,
    generation: Generation,
}

impl Opening<'_> {
    fn create(&self, replaces_lost_data: bool) -> Result<(FormatMarker, Engine, MarkFile), Cause> {
        let mut marker = FormatMarker {
            format: FORMAT,
            id: StoreId(self.env.random()),
            replaces_lost_data,
            ready: false,
        };
        self.folder.write_marker(marker)?;
        let store = self.folder.join(STORE);
        unless_missing(fs::remove_dir_all(&store))?;
        unless_missing(fs::remove_file(self.folder.join(MARK)))?;

        let mut engine = Engine::open(&store, marker.id, self.failure.clone())?;
        // The first stamp ties fjall's files to this store's id.
        engine.commit(Batch::default())?;
        let mark = self.mark(&engine)?;
        marker.ready = true;
        self.folder.write_marker(marker)?;
        Ok((marker, engine, mark))
    }

    fn recover(
        &self,
        marker: FormatMarker,
        mark: CommitMark,
    ) -> Result<(FormatMarker, Engine, MarkFile), Cause> {
        let store = self.folder.join(STORE);
        let check = |id, commits| {
            if id != marker.id || mark.id != marker.id {
                Err(Cause::Damaged("it mixes the files of different stores".into()))
            } else if commits < mark.commits {
                let synced = mark.commits;
                Err(Cause::Damaged(format!("{commits} of {synced} synced commits are readable")))
            } else {
                Ok(())
            }
        };

        let journals = inspect(&store, HASHED_BYTES)?;
        if let Some(last) = journals.last {
            check(last.id, last.commits)?;
        }
        if let Some((journal, end)) = journals.torn_tail()? {
            // With no whole commit before it, only the tables can show that the tail is unsynced.
            let keep = journals.last.is_none().then(|| store.join(TORN_TAIL));
            cut(journal, end, keep.as_deref())?;
        }
        // fjall insists on this empty file, which some backup programs leave out.
        File::options().create(true).append(true).open(store.join("lock"))?;
        let engine = Engine::open(&store, marker.id, self.failure.clone())?;
        check(engine.stamp().id, engine.stamp().commits)?;
        if journals.first.is_some_and(|first| !engine.tree().has_flushed_all_before(first)) {
            return Err(Cause::Damaged("commits are missing between tables and journal".into()));
        }
        unless_missing(fs::remove_file(store.join(TORN_TAIL)))?;
        let mark = self.mark(&engine)?;
        // Records carry their own versions, so this one atomic step is the whole upgrade. It comes
        // before any write that an earlier release would misread.
        let upgraded = FormatMarker { format: FORMAT, ..marker };
        if upgraded != marker {
            self.folder.write_marker(upgraded)?;
        }
        Ok((upgraded, engine, mark))
    }

    /// What a killed process left unsynced is about to be read as fact, so it is synced first.
    fn mark(&self, engine: &Engine) -> Result<MarkFile, Cause> {
        engine.sync()?;
        let stamp = engine.stamp();
        let mark = CommitMark { id: stamp.id, generation: self.generation, commits: stamp.commits };
        MarkFile::open(&self.folder.join(MARK), mark)
    }
}

/// Cuts the journal at `end`, and moves the rest to `keep` if that is given.
fn cut(journal: &Path, end: u64, keep: Option<&Path>) -> io::Result<()> {
    let mut journal = File::options().read(true).write(true).open(journal)?;
    if let Some(keep) = keep {
        let mut tail = File::create(keep)?;
        journal.seek(SeekFrom::Start(end))?;
        io::copy(&mut journal, &mut tail)?;
        tail.sync_all()?;
    }
    journal.set_len(end)?;
    journal.sync_all()
}
