//! One child process, which never outlives its handle.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::OnceLock,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::until;

/// `greenroom`, unless a benchmark with an application of its own sets it first.
pub static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// The command, deaf to the settings of whoever runs the tests.
pub fn greenroom(arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM.get_or_init(|| env!("CARGO_BIN_EXE_greenroom").into()));
    command.args(arguments).env_clear().stdin(Stdio::null());
    command
}

pub struct Process {
    child: Child,
    /// Files, since a full pipe would stop the child.
    output: TempDir,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = TempDir::new().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        Self { child: command.stdout(file("out")).stderr(file("err")).spawn().unwrap(), output }
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn stdout(&self) -> String {
        text(&self.file("out"))
    }

    pub fn stderr(&self) -> String {
        text(&self.file("err"))
    }

    /// Sends `signal`, and returns the exit code: `None` if the signal itself ended it.
    pub fn end_with(&mut self, signal: Signal) -> Option<i32> {
        self.assert_running();
        kill_process(self.id(), signal).unwrap();
        self.exit_code()
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        until(|| self.child.try_wait().unwrap().ok_or("it still runs".into())).code()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "it has ended:\n{}", self.stdout());
    }

    /// Waits until `text` is on standard error.
    #[track_caller]
    pub fn says(&mut self, text: &str) {
        until(|| {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let has_said = self.stderr().contains(text);
            assert!(has_said || !has_ended, "it ended without saying {text:?}");
            has_said.then_some(()).ok_or(format!("it has not said {text:?}"))
        });
    }

    fn file(&self, name: &str) -> PathBuf {
        self.output.path().join(name)
    }
}

fn text(file: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into()
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- standard error of process {}\n{}", self.child.id(), self.stderr());
        }
    }
}
