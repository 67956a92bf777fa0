//! The folders in `tests/fixtures`, which hold what releases have stored and sent.
//!
//! Each is named for its kind and a number, and is never changed. The tests of a kind check all of
//! its folders. With `NEW_FIXTURE` set to the name of a new one, they write that first.

mod invent;
mod samples;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

pub(crate) use self::samples::{Samples, offer};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn number(kind: &str, name: &str) -> Option<u32> {
    name.strip_prefix(kind)?.strip_prefix('-')?.parse().ok()
}

/// Those of the folders of `kind`, in order. There may be gaps.
fn numbers(kind: &str) -> Vec<u32> {
    let names = fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().file_name());
    let mut numbers: Vec<_> = names.filter_map(|name| number(kind, name.to_str()?)).collect();
    numbers.sort_unstable();
    assert!(!numbers.is_empty(), "there is no fixture {kind}-1");
    numbers
}

/// The folders of `kind`, oldest first.
pub(crate) fn all(kind: &str) -> Vec<PathBuf> {
    numbers(kind).into_iter().map(|number| root().join(format!("{kind}-{number}"))).collect()
}

/// The folder that this run is to write, if it is of `kind`.
pub(crate) fn wanted(kind: &str) -> Option<PathBuf> {
    let name = std::env::var("NEW_FIXTURE").ok()?;
    let is_known =
        ["format", "records", "histories", "values", "wire"].map(|kind| number(kind, &name));
    assert!(is_known.iter().any(Option::is_some), "NEW_FIXTURE={name} is no name like wire-2");
    number(kind, &name).map(|_| root().join(name))
}

/// Never replaces a file.
pub(crate) fn create(file: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    let written = fs::File::create_new(file).and_then(|mut it| it.write_all(content.as_ref()));
    written.unwrap_or_else(|cause| panic!("cannot create {}: {cause}", file.display()));
}

/// The value of each variant of an enum that has no fields.
pub(crate) fn variants<T: serde::Deserialize<'static>>() -> Vec<T> {
    let (first, others) = invent::value::<T>("");
    let others = others.into_iter().map(|other| invent::value(&other.path).0);
    [first].into_iter().chain(others).collect()
}
