//! Opens a copy of a data folder, since opening repairs, compacts or sets aside what it finds.

use std::{fs, io, path::Path, sync::Arc};

use super::{
    Error, Store,
    error::Cause,
    folder::{Folder, MARK, MARKER, STORE, unless_missing},
};
use crate::env::Env;

/// Copies the store in `folder`, which no node may be using, into the empty folder `scratch`, and
/// opens it there. `None` if `folder` is no data folder.
pub(crate) fn open_copy(
    env: &dyn Env,
    folder: &Path,
    scratch: &Path,
) -> Result<Option<Arc<dyn Store>>, Error> {
    if !folder.join(MARKER).is_file() {
        return Ok(None);
    }
    let copied = || -> Result<(), Cause> {
        let source = Folder::claim(folder)?;
        for name in [MARKER, MARK, STORE] {
            unless_missing(copy(&source.join(name), &scratch.join(name)))?;
        }
        Ok(())
    };
    copied().map_err(|cause| match cause {
        Cause::DiskFull(_) => Error::new(scratch, cause),
        _ => Error::new(folder, cause),
    })?;
    super::open(env, scratch).map(Some).map_err(|error| match error.cause {
        Cause::NewerFormat { .. } => Error::new(folder, error.cause),
        _ => error,
    })
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}
