//! One subscriber's unread messages, still encoded, and the gaps between them.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Gap, limits::QUEUE_BYTES_MAX};
use crate::ids::NodeName;

/// Slots that an emptied queue keeps, so that a burst leaves little behind in each of many.
const SLOTS_KEPT: usize = 16;

/// Each change returns the reader's waker, for the caller to wake once it holds no lock.
pub(super) struct SubscriberQueue {
    pub(super) topic: Arc<str>,
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with what is missing just before it.
    messages: VecDeque<(Missing, Bytes)>,
    /// After the last of `messages`.
    missing: Missing,
    bytes: usize,
    ended: bool,
    reader: Option<Waker>,
}

#[derive(Default)]
struct Missing {
    count: u64,
    /// A node of which any number may be missing besides.
    unheard: Option<NodeName>,
}

impl SubscriberQueue {
    pub(super) fn new(topic: Arc<str>, capacity: usize) -> Self {
        Self { topic, capacity, state: Mutex::default() }
    }

    pub(super) fn push(&self, body: Bytes) -> Option<Waker> {
        let state = &mut *self.state.lock();
        while (state.messages.len() >= self.capacity || state.bytes + body.len() > QUEUE_BYTES_MAX)
            && let Some((earlier, oldest)) = state.messages.pop_front()
        {
            state.bytes -= oldest.len();
            let gap = state.first_gap();
            gap.count = gap.count.saturating_add(earlier.count).saturating_add(1);
            gap.unheard = gap.unheard.take().or(earlier.unheard);
        }
        state.bytes += body.len();
        state.messages.push_back((mem::take(&mut state.missing), body));
        state.reader.take()
    }

    /// Notes messages that never got here.
    pub(super) fn miss(&self, count: u64) -> Option<Waker> {
        let mut state = self.state.lock();
        state.missing.count = state.missing.count.saturating_add(count);
        state.reader.take()
    }

    /// Notes that messages of `peer` may not have got here.
    pub(super) fn interrupt(&self, peer: &NodeName) -> Option<Waker> {
        let mut state = self.state.lock();
        state.missing.unheard = Some(peer.clone());
        state.reader.take()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().messages.is_empty()
    }

    pub(super) fn end(&self) -> Option<Waker> {
        let mut state = self.state.lock();
        state.ended = true;
        state.reader.take()
    }

    pub(super) fn poll(&self, reader: &Waker) -> Poll<Option<Result<Bytes, Gap>>> {
        let mut state = self.state.lock();
        if let Some(peer) = state.first_gap().unheard.take() {
            return Poll::Ready(Some(Err(Gap::Interrupted(peer))));
        }
        if let missed @ 1.. = mem::take(&mut state.first_gap().count) {
            return Poll::Ready(Some(Err(Gap::Missed(missed))));
        }
        match state.messages.pop_front() {
            Some((_, body)) => {
                state.bytes -= body.len();
                Poll::Ready(Some(Ok(body)))
            }
            None if state.ended => Poll::Ready(None),
            None => {
                state.messages.shrink_to(SLOTS_KEPT);
                state.reader = Some(reader.clone());
                Poll::Pending
            }
        }
    }
}

impl State {
    fn first_gap(&mut self) -> &mut Missing {
        self.messages.front_mut().map_or(&mut self.missing, |(missing, _)| missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(queue: &SubscriberQueue) -> Vec<Result<Bytes, Gap>> {
        queue.end();
        let next = || match queue.poll(Waker::noop()) {
            Poll::Ready(item) => item,
            Poll::Pending => panic!("it has ended"),
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn gaps_keep_their_place_and_add_up_when_what_parts_them_is_dropped() {
        let queue = SubscriberQueue::new("t".into(), 2);
        for (missed, body) in [(10, "a"), (20, "b"), (30, "c")] {
            queue.miss(missed);
            queue.push(body.into());
        }
        queue.miss(40);
        let gap = |count| Err(Gap::Missed(count));
        assert_eq!(read(&queue), [gap(31), Ok("b".into()), gap(30), Ok("c".into()), gap(40)]);
    }

    #[test]
    fn an_interruption_outlives_the_message_after_it() {
        let queue = SubscriberQueue::new("t".into(), 1);
        let peer: NodeName = "b".parse().unwrap();
        queue.interrupt(&peer);
        ["a", "b"].into_iter().for_each(|body| _ = queue.push(body.into()));
        assert_eq!(
            read(&queue),
            [Err(Gap::Interrupted(peer)), Err(Gap::Missed(1)), Ok("b".into())]
        );
    }

    #[test]
    fn large_messages_fill_a_queue_by_their_bytes() {
        let queue = SubscriberQueue::new("t".into(), 1024);
        let body = Bytes::from(vec![0; QUEUE_BYTES_MAX / 4]);
        (0..7).for_each(|_| _ = queue.push(body.clone()));
        let sizes: Vec<_> = read(&queue).into_iter().map(|it| it.map(|body| body.len())).collect();
        assert_eq!(sizes[0], Err(Gap::Missed(3)));
        assert_eq!(sizes[1..], vec![Ok(body.len()); 4]);
    }
}
