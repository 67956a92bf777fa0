//! Standard error. A node writes it on a thread of its own, so that it never waits for a reader.
//!
//! When the reader falls behind, the oldest lines are dropped: the newest say why a node stopped.

use std::{
    collections::VecDeque,
    io::{self, Write},
    mem,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::http::DroppedLogLines;

/// Some thousands of lines, which outlast a collector's restart. The writing thread may hold as
/// much again.
const QUEUED_BYTES_MAX: usize = 1024 * 1024;

/// How long the end of the process waits for a reader.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Set once the thread runs.
static QUEUE: OnceLock<&LineQueue> = OnceLock::new();

#[derive(Default)]
struct LineQueue {
    state: Mutex<PendingLines>,
    changed: Condvar,
    dropped: DroppedLogLines,
}

#[derive(Default)]
struct PendingLines {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    is_writing: bool,
}

/// From now on no write waits. `describe_gap` gives the line that stands for so many dropped ones.
pub(super) fn write_in_background(describe_gap: fn(u64) -> String) -> io::Result<DroppedLogLines> {
    static STORAGE: LazyLock<LineQueue> = LazyLock::new(LineQueue::default);
    if QUEUE.get().is_none() {
        let thread = std::thread::Builder::new().name("greenroom-log".into());
        thread.spawn(move || STORAGE.keep_writing(describe_gap))?;
    }
    Ok(QUEUE.get_or_init(|| &STORAGE).dropped.clone())
}

/// Writes whole lines, if anybody still reads them.
pub(super) fn write(line: &[u8]) {
    match QUEUE.get() {
        Some(queue) => queue.push(line),
        None => drop(io::stderr().write_all(line)),
    }
}

/// Writes one line for people.
pub(super) fn note(text: &str) {
    write(format!("{}\n", printable(text)).as_bytes());
}

/// Keeps users' text from commanding the terminal.
pub(super) fn printable(text: &str) -> String {
    let shown = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(shown).collect()
}

/// Waits briefly until all is written.
pub(super) fn flush() {
    if let Some(queue) = QUEUE.get() {
        let is_behind = |state: &mut PendingLines| state.is_writing || !state.lines.is_empty();
        queue.changed.wait_while_for(&mut queue.state.lock(), is_behind, FLUSH_TIMEOUT);
    }
}

/// Flushes when it is dropped, so also after a panic.
pub(super) struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        flush();
    }
}

/// For `tracing`, which writes each line in one piece.
pub(super) struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LineQueue {
    fn push(&self, line: &[u8]) {
        if line.len() > QUEUED_BYTES_MAX {
            return self.dropped.add_one();
        }
        let mut state = self.state.lock();
        state.bytes += line.len();
        state.lines.push_back(line.into());
        while state.bytes > QUEUED_BYTES_MAX {
            state.bytes -= state.lines.pop_front().map_or(0, |oldest| oldest.len());
            self.dropped.add_one();
        }
        self.changed.notify_all();
    }

    fn keep_writing(&self, describe_gap: fn(u64) -> String) {
        let mut reported = 0;
        loop {
            let lines = self.take();
            let gap = self.dropped.count() - reported;
            if gap > 0 && io::stderr().write_all(describe_gap(gap).as_bytes()).is_ok() {
                reported += gap;
            }
            for line in lines {
                if io::stderr().write_all(&line).is_err() {
                    self.dropped.add_one();
                }
            }
        }
    }

    /// Waits for lines and takes them all. A call means that those of the last call are written.
    fn take(&self) -> VecDeque<Vec<u8>> {
        let mut state = self.state.lock();
        state.is_writing = false;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.lines.is_empty());
        mem::replace(&mut *state, PendingLines { is_writing: true, ..PendingLines::default() })
            .lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_keeps_the_newest_lines_within_its_bytes() {
        let queue = LineQueue::default();
        (0..10).for_each(|number| queue.push(&vec![number; QUEUED_BYTES_MAX / 4]));
        queue.push(&vec![0; QUEUED_BYTES_MAX + 1]);
        assert_eq!(Vec::from_iter(queue.take().iter().map(|line| line[0])), [6, 7, 8, 9]);
        assert_eq!(queue.dropped.count(), 7);
    }
}
