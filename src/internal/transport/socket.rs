//! A link's connection and the write that is under way on it. The link's task and the schedulers
//! take turns at it.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::AsyncWrite;

use super::frame::{CHUNK_BYTES_MAX, Frame};
use crate::env::{Moment, Stream};

/// After this much in one direction the other direction, other links and timers get a turn.
pub(super) const TURN_BYTES: usize = 64 * 1024;

pub(super) struct Socket {
    pub(super) stream: Box<dyn Stream>,
    /// `batch[written..]` is still to be written.
    batch: Vec<u8>,
    written: usize,
    pub(super) wrote_at: Moment,
}

/// How a turn at writing ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteProgress {
    /// All that was taken has left.
    All,
    /// The turn was too short.
    Part,
    /// The waker will be called when the connection takes more.
    Blocked,
}

impl Socket {
    /// `greeting` is written before any frame.
    pub(super) fn new(stream: Box<dyn Stream>, greeting: Vec<u8>, now: Moment) -> Self {
        Self { stream, batch: greeting, written: 0, wrote_at: now }
    }

    /// Goes on with the last batch, or else with the one that `take` fills.
    pub(super) fn write(
        &mut self,
        cx: &mut Context<'_>,
        now: Moment,
        take: impl FnOnce(&mut Vec<u8>),
    ) -> io::Result<WriteProgress> {
        if self.batch.is_empty() {
            take(&mut self.batch);
        }
        let mut total = 0;
        while self.written < self.batch.len() && total < TURN_BYTES {
            match Pin::new(&mut self.stream).poll_write(cx, &self.batch[self.written..])? {
                Poll::Pending => return Ok(WriteProgress::Blocked),
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(bytes) => {
                    self.written += bytes;
                    self.wrote_at = now;
                    total += bytes;
                }
            }
        }
        if self.written == self.batch.len() {
            self.batch.clear();
            self.written = 0;
        }
        Ok(match Pin::new(&mut self.stream).poll_flush(cx)? {
            Poll::Pending => WriteProgress::Blocked,
            Poll::Ready(()) if self.batch.is_empty() => WriteProgress::All,
            Poll::Ready(()) => WriteProgress::Part,
        })
    }

    /// Makes a ping the next write, and gives back the memory of a burst, unless a write is under
    /// way. Says whether it did.
    pub(super) fn ping(&mut self) -> bool {
        let is_idle = self.batch.is_empty();
        if is_idle {
            self.batch.shrink_to(CHUNK_BYTES_MAX);
            Frame::Ping.write(&mut self.batch);
        }
        is_idle
    }
}
