//! A stream's calls, by their numbers. They mostly end in their order, which is the fast case.

use std::collections::VecDeque;

use super::call::OutgoingCall;

#[derive(Default)]
pub(super) struct CallWindow(VecDeque<OutgoingCall>);

impl CallWindow {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its number is higher than any before.
    pub(super) fn push(&mut self, call: OutgoingCall) {
        if self.0.capacity() == 0 {
            // Most streams never have a second.
            self.0.reserve_exact(1);
        }
        self.0.push_back(call);
    }

    pub(super) fn first(&self) -> Option<&OutgoingCall> {
        self.0.front()
    }

    /// The first call with this number or a higher one.
    pub(super) fn next(&self, number: u64) -> Option<&OutgoingCall> {
        self.0.get(self.position(number))
    }

    pub(super) fn get(&mut self, number: u64) -> Option<&mut OutgoingCall> {
        let at = self.position(number);
        self.0.get_mut(at).filter(|call| call.number == number)
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<OutgoingCall> {
        let at = self.position(number);
        match at {
            _ if self.0.get(at)?.number != number => None,
            0 => self.0.pop_front(),
            _ => self.0.remove(at),
        }
    }

    #[inline]
    pub(super) fn discard(&mut self, number: u64) {
        match self.0.front() {
            Some(first) if first.number == number => drop(self.0.drain(..1)),
            _ => drop(self.remove(number)),
        }
    }

    pub(super) fn from(&mut self, number: u64) -> impl Iterator<Item = &mut OutgoingCall> {
        let at = self.position(number);
        self.0.range_mut(at..)
    }

    /// Of the first call with this number or a higher one.
    #[inline]
    fn position(&self, number: u64) -> usize {
        match (self.0.front(), self.0.back()) {
            (Some(first), _) if first.number >= number => 0,
            (_, Some(last)) if last.number == number => self.0.len() - 1,
            _ => self.0.partition_point(|call| call.number < number),
        }
    }
}
