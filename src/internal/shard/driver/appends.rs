//! The appends on their way to one peer. Pure.
//!
//! A socket is first in, first out, and holds megabytes. So appends wait here, where shards take
//! turns, and only a window of them is under way. The peer confirms a packet once it has taken it
//! and its disk has room for more. The window follows the link: it is wide enough to fill a distant
//! one, and so narrow that a quiet shard's entry finds little ahead of it.
//!
//! Raft repairs whatever is dropped here.

use std::{collections::VecDeque, time::Duration};

use crate::{
    collections::VecMap,
    env::Moment,
    ids::ShardId,
    shard::wire::{LogPlace, RaftMessage},
};

/// Two of the longest ordinary appends.
const WINDOW_BYTES_MIN: usize = 512 * 1024;

/// All that a shard may leave uncommitted.
const WINDOW_BYTES_MAX: usize = 8 * 1024 * 1024;

/// The window narrows while packets take this much longer than the link's round trip.
const QUEUEING_MAX: Duration = Duration::from_millis(100);

/// Bounds what a slow peer makes us hold beside the logs, with which appends share their entries.
const WAITING_BYTES_MAX: usize = 32 * 1024 * 1024;

/// A packet takes no more appends once it has this much.
const PACKET_BYTES: usize = 128 * 1024;

/// What a shard may send in its turn, unless one append is longer.
const TURN_BYTES: usize = 32 * 1024;

pub(super) struct AppendQueue {
    shards: VecMap<ShardId, ShardAppends>,
    /// The shards that have appends waiting, each once.
    turns: VecDeque<ShardId>,
    waiting_bytes: usize,
    last_number: u64,
    unconfirmed: VecDeque<SentPacket>,
    unconfirmed_bytes: usize,
    window_bytes: usize,
    /// The shortest since a packet last had the link to itself.
    round_trip: Duration,
}

#[derive(Default)]
struct ShardAppends {
    /// Each follows the one before it in the log.
    waiting: VecDeque<RaftMessage>,
    bytes: usize,
    /// Where the last append that left with entries began, and its packet's number.
    last_sent: Option<(LogPlace, u64)>,
}

struct SentPacket {
    number: u64,
    bytes: usize,
    at: Moment,
    was_alone: bool,
}

impl AppendQueue {
    /// Numbers begin at random, so that a confirmation for an earlier link confirms nothing.
    pub(super) fn new(random: u64) -> Self {
        Self {
            shards: VecMap::new(),
            turns: VecDeque::new(),
            waiting_bytes: 0,
            last_number: random >> 16,
            unconfirmed: VecDeque::new(),
            unconfirmed_bytes: 0,
            window_bytes: WINDOW_BYTES_MIN,
            round_trip: Duration::ZERO,
        }
    }

    pub(super) fn push(&mut self, shard: ShardId, append: RaftMessage) {
        let start = append.start();
        let queue = self.shards.entry(shard).or_default();
        // Until a follower has answered its first append, raft-rs repeats that at every probe.
        let oldest = self.unconfirmed.front().map_or(u64::MAX, |packet| packet.number);
        if queue.last_sent.is_some_and(|(sent, number)| sent == start && number >= oldest) {
            return;
        }
        match queue.waiting.back().map(RaftMessage::end) {
            None => self.turns.push_back(shard),
            Some(end) if end == start => {}
            // The follower would reject it, since what lies between was dropped.
            Some(end) if end.is_before(start) => return,
            // raft-rs has gone back, or the term or the replica is another.
            Some(_) => {
                queue.waiting.clear();
                self.waiting_bytes -= std::mem::take(&mut queue.bytes);
            }
        }
        queue.bytes += append.bytes();
        self.waiting_bytes += append.bytes();
        queue.waiting.push_back(append);
        while self.waiting_bytes > WAITING_BYTES_MAX && self.shorten_longest() {}
    }

    /// Never takes a shard's only append, so that every shard gets on.
    fn shorten_longest(&mut self) -> bool {
        let queues = self.shards.values_mut().filter(|queue| queue.waiting.len() > 1);
        let Some(longest) = queues.max_by_key(|queue| queue.bytes) else { return false };
        let bytes = longest.waiting.pop_back().map_or(0, |append| append.bytes());
        longest.bytes -= bytes;
        self.waiting_bytes -= bytes;
        true
    }

    /// Drops what waits for shards that this node no longer leads. It would keep their followers
    /// from electing another leader.
    pub(super) fn keep_only(&mut self, leads: impl Fn(ShardId) -> bool) {
        self.turns.retain(|&shard| {
            let is_kept = leads(shard);
            if !is_kept {
                self.waiting_bytes -= self.shards.remove(&shard).map_or(0, |queue| queue.bytes);
            }
            is_kept
        });
    }

    /// Adds the next packet's appends to `messages`, and returns its number, if one may leave.
    pub(super) fn next_packet(
        &mut self,
        now: Moment,
        messages: &mut Vec<(ShardId, RaftMessage)>,
    ) -> Option<u64> {
        if self.turns.is_empty() || self.unconfirmed_bytes >= self.window_bytes {
            return None;
        }
        self.last_number += 1;
        let number = self.last_number;
        let mut bytes = 0;
        while bytes < PACKET_BYTES
            && let Some(shard) = self.turns.pop_front()
        {
            let queue = self.shards.get_mut(&shard).expect("a shard that has a turn has appends");
            let turn_end = bytes + TURN_BYTES;
            while let Some(append) = queue.waiting.pop_front_if(|_| bytes < turn_end) {
                bytes += append.bytes();
                queue.bytes -= append.bytes();
                if append.has_entries() {
                    queue.last_sent = Some((append.start(), number));
                }
                messages.push((shard, append));
            }
            if !queue.waiting.is_empty() {
                self.turns.push_back(shard);
            }
        }
        self.waiting_bytes -= bytes;
        let was_alone = self.unconfirmed.is_empty();
        self.unconfirmed.push_back(SentPacket { number, bytes, at: now, was_alone });
        self.unconfirmed_bytes += bytes;
        Some(number)
    }

    /// The peer has taken the packet `number`. Each before it was taken too, or is lost.
    pub(super) fn confirm(&mut self, number: u64, now: Moment) {
        if number > self.last_number {
            return;
        }
        while let Some(packet) = self.unconfirmed.pop_front_if(|packet| packet.number <= number) {
            self.unconfirmed_bytes -= packet.bytes;
            let took = now.since(packet.at);
            self.round_trip = if packet.was_alone { took } else { self.round_trip.min(took) };
            if took > self.round_trip + QUEUEING_MAX {
                let narrower = self.window_bytes.saturating_sub(packet.bytes / 2);
                self.window_bytes = narrower.max(WINDOW_BYTES_MIN);
            } else if !self.turns.is_empty() {
                self.window_bytes = (self.window_bytes + packet.bytes).min(WINDOW_BYTES_MAX);
            }
        }
    }

    pub(super) fn shards_waiting(&self) -> usize {
        self.turns.len()
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.turns.is_empty()
    }

    pub(super) fn unconfirmed_bytes(&self) -> usize {
        self.unconfirmed_bytes
    }

    /// The last packet's number, if that was sent over `wait` ago and is not confirmed.
    pub(super) fn overdue(&self, wait: Duration, now: Moment) -> Option<u64> {
        self.unconfirmed.back().filter(|last| now.since(last.at) > wait).map(|last| last.number)
    }
}

#[cfg(test)]
mod tests {
    use raft::eraftpb::{Entry, Message, MessageType};

    use super::*;

    const HOT: ShardId = ShardId(0);
    const QUIET: ShardId = ShardId(1);

    /// Of one entry of 256 KiB.
    fn append(index: u64) -> RaftMessage {
        static DATA: [u8; 256 * 1024] = [0; _];
        let entry = Entry { index, data: bytes::Bytes::from_static(&DATA), ..Entry::default() };
        let entries = vec![entry].into();
        let msg_type = MessageType::MsgAppend;
        Message { msg_type, index: index - 1, entries, ..Message::default() }.into()
    }

    /// The entries that leave if the peer confirms each packet at once.
    fn drain(queue: &mut AppendQueue) -> Vec<(ShardId, u64)> {
        let mut messages = Vec::new();
        while let Some(number) = queue.next_packet(Moment(0), &mut messages) {
            queue.confirm(number, Moment(0));
        }
        messages.into_iter().map(|(shard, append)| (shard, append.end().index)).collect()
    }

    #[test]
    fn a_full_queue_keeps_the_start_of_its_longest_shard_and_all_of_the_others() {
        let mut queue = AppendQueue::new(0);
        (1..1000).for_each(|index| queue.push(HOT, append(index)));
        (1..3).for_each(|index| queue.push(QUIET, append(index)));
        let sent = drain(&mut queue);
        assert_eq!(sent[..4], [(HOT, 1), (QUIET, 1), (HOT, 2), (QUIET, 2)]);
        assert!(sent[4..].iter().copied().eq((3..=125).map(|index| (HOT, index))));
        assert_eq!(queue.waiting_bytes, 0);
    }

    #[test]
    fn what_raft_has_gone_back_on_and_what_a_former_leader_left_are_not_sent() {
        let mut queue = AppendQueue::new(0);
        [5, 6, 7, 2].into_iter().for_each(|index| queue.push(HOT, append(index)));
        queue.push(QUIET, append(1));
        queue.keep_only(|shard| shard == HOT);
        assert_eq!(drain(&mut queue), [(HOT, 2)]);
        assert_eq!(queue.waiting_bytes, 0);
    }

    #[test]
    fn a_confirmation_for_another_link_opens_no_window() {
        let mut queue = AppendQueue::new(500 << 16);
        (1..10).for_each(|index| queue.push(HOT, append(index)));
        let next = |queue: &mut AppendQueue| queue.next_packet(Moment(0), &mut Vec::new());
        assert_eq!([(); 3].map(|()| next(&mut queue)), [Some(501), Some(502), None]);
        [500, 503].into_iter().for_each(|number| queue.confirm(number, Moment(0)));
        assert_eq!(next(&mut queue), None);
        queue.confirm(502, Moment(0));
        assert_eq!(next(&mut queue), Some(503));
    }
}
