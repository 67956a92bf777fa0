//! What a release has stored, every later one opens: a data folder, a backup and a dump in each of
//! `tests/fixtures/format-*`.

mod application;
mod check;
mod write;

use super::*;
use crate::codec::fixtures;

/// Git keeps no empty folder, so each has a file of this name in a fixture.
const PLACEHOLDER: &str = ".keep";

/// Enough for a debug build on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// How a node came by a fixture's data.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Source {
    Folder,
    /// Taken while the node ran.
    Backup,
    /// Of the folder.
    Dump,
}

async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting).await.unwrap_or_else(|_| panic!("never: {what}"));
}

/// Leaves out most of the 64 MiB of zeros that a journal reserves after its end.
fn contents(file: &Path) -> Vec<u8> {
    const PAGE: usize = 4096;
    let mut bytes = fs::read(file).unwrap();
    let unused = bytes.rchunks_exact(PAGE).take_while(|page| **page == [0; PAGE]).count();
    bytes.truncate(bytes.len() - unused.saturating_sub(1) * PAGE);
    bytes
}

fn copy(from: &Path, to: &Path, is_fixture: bool) {
    fs::create_dir(to).unwrap_or_else(|cause| panic!("cannot create {}: {cause}", to.display()));
    let entries: Vec<_> = fs::read_dir(from).unwrap().map(Result::unwrap).collect();
    if entries.is_empty() && is_fixture {
        fs::write(to.join(PLACEHOLDER), "").unwrap();
    }
    for entry in entries.iter().filter(|entry| entry.file_name() != PLACEHOLDER) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name()), is_fixture),
            false => fs::write(to.join(entry.file_name()), contents(&entry.path())).unwrap(),
        }
    }
}

async fn opens_whole(fixture: &Path, source: Source) {
    let scratch = TempDir::new().unwrap();
    let folder = scratch.path().join("data");
    let config = config(folder.clone());
    let archive = |name| Archive::open(fixture.join(name));
    match source {
        Source::Folder => {
            copy(&fixture.join("data"), &folder, false);
            check::tables(&folder).await;
        }
        Source::Backup => archive("backup").await.unwrap().restore(&config).await.unwrap(),
        Source::Dump => {
            let recovery = Recovery::plan(vec![archive("dump").await.unwrap()]).unwrap();
            recovery.run(&config).await.unwrap();
        }
    }
    check::contents(config, source).await;
}

#[tokio::test]
async fn every_fixture_opens_whole_from_its_folder_its_backup_and_its_dump() {
    if let Some(new) = fixtures::wanted("format") {
        let scratch = TempDir::new().unwrap();
        write::fixture(scratch.path()).await;
        copy(scratch.path(), &new, true);
    }
    for fixture in fixtures::all("format") {
        let sources = [Source::Folder, Source::Backup, Source::Dump];
        futures_util::future::join_all(sources.map(|it| opens_whole(&fixture, it))).await;
    }
}
