//! One child process, which outlives neither its handle nor the benchmark.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::work::resident_bytes;

/// What is shown of each process's log when a benchmark fails.
const LOG_LINES: usize = 20;

pub struct Process {
    name: String,
    child: Child,
    answers: mpsc::Receiver<Vec<f64>>,
    log: NamedTempFile,
    last_signal: Signal,
}

impl Process {
    /// Only for the main thread, since the child ends with the thread that started it.
    pub fn start(name: &str, command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let [errors, mut remarks] = [(); 2].map(|()| log.as_file().try_clone().unwrap());
        #[cfg(target_os = "linux")]
        // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(command, || {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let (output, (send, answers)) = (child.stdout.take().unwrap(), mpsc::sync_channel(1));
        thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                let parse = |it: &str| it.split_whitespace().map(str::parse).collect();
                match line.strip_prefix("= ").map(parse) {
                    Some(Ok(figures)) => _ = send.send(figures),
                    _ => _ = writeln!(remarks, "{line}"),
                }
            }
        });
        Self { name: name.into(), child, answers, log, last_signal: Signal::KILL }
    }

    /// For a program that would leave something behind if it were killed.
    pub fn ending_with(mut self, signal: Signal) -> Self {
        self.last_signal = signal;
        self
    }

    pub fn order(&mut self, order: &str) {
        let sent = self.child.stdin.as_mut().unwrap().write_all(format!("{order}\n").as_bytes());
        sent.unwrap_or_else(|_| panic!("{} ended before {order:?}", self.name));
    }

    pub fn answer_within(&mut self, timeout: Duration) -> Option<Vec<f64>> {
        match self.answers.recv_timeout(timeout) {
            Ok(figures) => Some(figures),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => panic!("{} has ended", self.name),
        }
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.name);
    }

    /// Does not wait for its end.
    pub fn kill(&self) {
        kill_process(Pid::from_child(&self.child), Signal::KILL).unwrap();
    }

    pub fn show_log(&self) {
        let log = std::fs::read(self.log.path()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
        eprintln!("--- the log of {}\n{last}", self.name);
    }

    pub fn resident_bytes(&self) -> f64 {
        resident_bytes(&self.child.id().to_string())
    }

    /// User and system time.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        let ticks: f64 = fields.map(|field| field.parse::<f64>().unwrap()).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The id of one that has been waited for may be another's by now.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.child), self.last_signal);
        }
        let _ = self.child.wait();
        if thread::panicking() {
            self.show_log();
        }
    }
}
