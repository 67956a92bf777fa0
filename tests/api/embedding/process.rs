//! A process for one test alone, and what that process holds.

use std::{
    collections::BTreeSet,
    env, fs,
    process::Command,
    time::{Duration, Instant},
};

use super::application::PATIENCE;

const IS_ALONE: &str = "TEST_IS_ALONE";

/// Runs the calling test again, in a process of its own and an empty working directory, and there
/// calls `test`, which must be a closure written in that test.
pub fn alone(test: impl FnOnce()) {
    if env::var_os(IS_ALONE).is_some() {
        // tokio keeps one pair of sockets for the process, from its first runtime on.
        drop(tokio::runtime::Runtime::new().unwrap());
        return test();
    }
    let path = std::any::type_name_of_val(&test).trim_end_matches("::{{closure}}");
    let (_crate, name) = path.split_once("::").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([name, "--exact", "--nocapture"]).env(IS_ALONE, "1").current_dir(&folder);
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    // A process that was made to exit does not get as far as saying this.
    let has_passed = output.status.success() && out.contains("ok. 1 passed");
    assert!(has_passed, "{name} ended with {}:\n{out}\n{err}", output.status);
}

/// The threads and the file descriptors of this process. A folder's lock is one of the latter.
pub struct Holdings(BTreeSet<String>);

impl Holdings {
    pub fn now() -> Self {
        let entries = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let threads = entries("/proc/self/task").map(|path| path.display().to_string());
        let mut all: BTreeSet<_> = threads.collect();
        // Collected first, so that the listing's own descriptor is closed and has no target.
        let descriptors: Vec<_> = entries("/proc/self/fd").collect();
        all.extend(descriptors.iter().filter_map(|path| {
            Some(format!("{} -> {}", path.display(), fs::read_link(path).ok()?.display()))
        }));
        Self(all)
    }

    /// What the process has now, and did not have then.
    pub fn gained(&self) -> Vec<String> {
        let name = |entry| fs::read_to_string(format!("{entry}/comm")).unwrap_or_default();
        let gained = Self::now().0.into_iter().filter(|entry| !self.0.contains(entry));
        gained.map(|entry| format!("{entry} {}", name(entry.clone()).trim_end())).collect()
    }

    /// It waits, because even a thread that has been joined is listed for a moment longer.
    #[track_caller]
    pub fn assert_regained(&self) {
        until_empty(|| self.gained());
    }
}

#[track_caller]
pub fn until_empty(leftovers: impl Fn() -> Vec<String>) {
    let start = Instant::now();
    while let left = leftovers()
        && !left.is_empty()
    {
        assert!(start.elapsed() < PATIENCE, "left behind: {left:#?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
