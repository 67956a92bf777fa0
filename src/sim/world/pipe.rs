//! One direction of a connection: what is on its way, and what waits to be read.

use std::{collections::VecDeque, task::Waker, time::Duration};

use bytes::Bytes;

/// The bytes that may be sent and not yet read.
pub(super) const WINDOW: usize = 4 * 1024 * 1024;

/// A connection's two pipes differ in the lowest bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PipeId(pub(super) u64);

impl PipeId {
    pub(super) fn back(self) -> Self {
        Self(self.0 ^ 1)
    }
}

pub(super) enum Segment {
    Open(u16),
    Opened,
    Data(Bytes),
    Finish,
    Reset,
}

#[derive(Default)]
pub(super) struct Pipe {
    pub(super) from: usize,
    pub(super) to: usize,
    /// With the time at which each is due. Unless it is empty, one event is scheduled for it.
    pub(super) unsent: VecDeque<(Duration, Segment)>,
    pub(super) is_scheduled: bool,
    /// When a narrow link has carried all that was sent.
    pub(super) busy_until: Duration,
    /// How often in a row its first segment has been lost.
    pub(super) losses: u32,
    pub(super) received: VecDeque<Bytes>,
    pub(super) unread_bytes: usize,
    pub(super) is_open: bool,
    pub(super) is_finished: bool,
    pub(super) is_reset: bool,
    /// The socket that read it is gone.
    pub(super) is_abandoned: bool,
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}
