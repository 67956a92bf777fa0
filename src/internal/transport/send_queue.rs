//! What waits to be written on a link, and in which order it goes.
//!
//! Small messages are framed at once into one buffer, which the writer takes whole. A large
//! message waits in its flow's backlog and leaves in chunks, taking turns with other flows; later
//! messages of that flow wait behind it. The two have separate bounds, so that large messages never
//! use up the room of small ones.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use bytes::Bytes;

use super::{
    LinkService, MESSAGE_BYTES_MAX,
    frame::{CHUNK_BYTES_MAX, Frame, HEADER_BYTES, REASSEMBLY_BYTES_MAX, SLOTS},
};

/// About 10 ms of a 1 Gbit/s line: keeps it busy, and pushes back before latency grows.
pub(super) const FRAMED_BYTES_SOFT: usize = 1024 * 1024;

/// Keeps one flow from taking the whole backlog.
const FLOW_BYTES_SOFT: usize = 4 * 1024 * 1024;

/// The largest message leaves room for other flows.
const BACKLOG_BYTES_SOFT: usize = MESSAGE_BYTES_MAX + 2 * FLOW_BYTES_SOFT;

/// Replies cannot wait, so a peer that asks for more than it reads loses its link here.
pub(super) const QUEUED_BYTES_HARD: usize = 8 * MESSAGE_BYTES_MAX;

/// Chunks in one write, and so what a small message may find ahead of it in this process.
const TURN_BYTES: usize = 4 * CHUNK_BYTES_MAX;

/// What a message costs in a backlog beside its bytes, so that empty ones are bounded too.
const ENTRY_BYTES: usize = 64;

/// The most that one reply adds to a joint message, and the size from which that takes no more.
pub(crate) const JOINED_BYTES_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct SendQueue {
    framed: Vec<u8>,
    /// The last frame of `framed`, if it is a joint message: its service, flow and mark, and where
    /// it begins.
    joint: Option<((LinkService, u64, u32), usize)>,
    /// The first message of each is large. Its flow is either in `waiting` or in `sending`.
    backlogs: BTreeMap<u64, Backlog>,
    backlog_bytes: usize,
    /// Flows that wait for the peer to have room to reassemble their first message.
    waiting: VecDeque<u64>,
    sending: VecDeque<Sending>,
}

#[derive(Default)]
struct Backlog {
    messages: VecDeque<(LinkService, Bytes)>,
    bytes: usize,
}

struct Sending {
    flow: u64,
    slot: u8,
    length: usize,
    rest: Bytes,
}

impl SendQueue {
    /// A queue under its bound takes one message of any size.
    pub(super) fn has_room(&self, flow: u64, length: usize) -> bool {
        match self.backlogs.get(&flow) {
            None if length <= CHUNK_BYTES_MAX => self.has_room_for_small(),
            Some(backlog) if backlog.bytes >= FLOW_BYTES_SOFT => false,
            _ => self.backlog_bytes < BACKLOG_BYTES_SOFT,
        }
    }

    pub(super) fn has_room_for_small(&self) -> bool {
        self.framed.len() < FRAMED_BYTES_SOFT
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.framed.len() + self.backlog_bytes
    }

    pub(super) fn push(&mut self, service: LinkService, flow: u64, payload: &Bytes) {
        if payload.len() <= CHUNK_BYTES_MAX && !self.backlogs.contains_key(&flow) {
            return self.push_frame(Frame::Whole(service, payload));
        }
        let backlog = self.backlogs.entry(flow).or_insert_with(|| {
            self.waiting.push_back(flow);
            Backlog::default()
        });
        backlog.bytes += payload.len() + ENTRY_BYTES;
        self.backlog_bytes += payload.len() + ENTRY_BYTES;
        backlog.messages.push_back((service, payload.clone()));
    }

    pub(super) fn push_frame(&mut self, frame: Frame<'_>) {
        self.joint = None;
        frame.write(&mut self.framed);
    }

    /// See [`super::Link::answer_jointly`].
    #[inline]
    pub(super) fn join(
        &mut self,
        service: LinkService,
        flow: u64,
        mark: u32,
        write: impl FnOnce(&mut Vec<u8>, bool),
    ) -> bool {
        if self.backlogs.contains_key(&flow) || !self.has_room_for_small() {
            return false;
        }
        let key = (service, flow, mark);
        let end = self.framed.len();
        let open = self.joint.filter(|(last, at)| *last == key && end - at < JOINED_BYTES_MAX);
        let at = open.map_or(end, |(_, at)| at);
        if open.is_none() {
            self.push_frame(Frame::Whole(service, &[]));
            self.joint = Some((key, at));
        }
        write(&mut self.framed, open.is_none());
        let (header, body) = self.framed[at..].split_at_mut(HEADER_BYTES);
        Frame::set_length(header, body.len());
        true
    }

    /// Fills the empty `batch` with the next write.
    pub(super) fn take(&mut self, batch: &mut Vec<u8>) {
        mem::swap(&mut self.framed, batch);
        self.joint = None;
        // Under a flood of small messages, large ones still get half of the line.
        let limit = batch.len() + batch.len().max(TURN_BYTES);
        while batch.len() < limit {
            self.begin_waiting(batch);
            let Some(mut sending) = self.sending.pop_front() else { break };
            let chunk = sending.rest.split_to(sending.rest.len().min(CHUNK_BYTES_MAX));
            Frame::Chunk { slot: sending.slot, bytes: &chunk }.write(batch);
            if sending.rest.is_empty() {
                self.finish(sending.flow, batch);
            } else {
                self.sending.push_back(sending);
            }
        }
    }

    /// Gives back the memory of a burst.
    pub(super) fn shrink(&mut self) {
        self.framed.shrink_to(CHUNK_BYTES_MAX);
    }

    fn begin_waiting(&mut self, batch: &mut Vec<u8>) {
        while let Some(&flow) = self.waiting.front() {
            let (service, payload) = &self.backlogs[&flow].messages[0];
            let length = payload.len();
            let reserved: usize = self.sending.iter().map(|sending| sending.length).sum();
            let free = (0..SLOTS as u8).find(|&slot| self.sending.iter().all(|s| s.slot != slot));
            let Some(slot) = free.filter(|_| reserved + length <= REASSEMBLY_BYTES_MAX) else {
                return;
            };
            Frame::Begin { slot, service: *service, length: length as u32 }.write(batch);
            self.sending.push_back(Sending { flow, slot, length, rest: payload.clone() });
            self.waiting.pop_front();
        }
    }

    /// Drops the flow's first message, and sends the small ones that waited behind it.
    fn finish(&mut self, flow: u64, batch: &mut Vec<u8>) {
        let mut backlog = self.backlogs.remove(&flow).expect("a sending flow has a backlog");
        let (_, sent) = backlog.messages.pop_front().expect("a backlog is never empty");
        let mut freed = sent.len() + ENTRY_BYTES;
        while let Some((service, small)) =
            backlog.messages.pop_front_if(|(_, payload)| payload.len() <= CHUNK_BYTES_MAX)
        {
            Frame::Whole(service, &small).write(batch);
            freed += small.len() + ENTRY_BYTES;
        }
        backlog.bytes -= freed;
        self.backlog_bytes -= freed;
        if !backlog.messages.is_empty() {
            self.backlogs.insert(flow, backlog);
            self.waiting.push_back(flow);
        }
    }
}
