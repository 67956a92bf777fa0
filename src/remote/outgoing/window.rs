//! A stream's calls, by their numbers. They mostly end in their order, which is the fast case.

use std::collections::VecDeque;

use super::call::OutgoingCall;

#[derive(Default)]
pub(super) struct CallWindow(VecDeque<(u64, OutgoingCall)>);

impl CallWindow {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `number` is higher than any before.
    pub(super) fn push(&mut self, number: u64, call: OutgoingCall) {
        if self.0.capacity() == 0 {
            // Most streams never have a second.
            self.0.reserve_exact(1);
        }
        self.0.push_back((number, call));
    }

    pub(super) fn first(&self) -> Option<&OutgoingCall> {
        self.0.front().map(|(_, call)| call)
    }

    pub(super) fn get(&mut self, number: u64) -> Option<&mut OutgoingCall> {
        let at = self.position(number);
        self.0.get_mut(at).filter(|(found, _)| *found == number).map(|(_, call)| call)
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<OutgoingCall> {
        let at = self.position(number);
        let is_there = self.0.get(at)?.0 == number;
        let removed = match at {
            _ if !is_there => None,
            0 => self.0.pop_front(),
            _ => self.0.remove(at),
        };
        removed.map(|(_, call)| call)
    }

    #[inline]
    pub(super) fn discard(&mut self, number: u64) {
        match self.0.front() {
            Some((first, _)) if *first == number => drop(self.0.drain(..1)),
            _ => drop(self.remove(number)),
        }
    }

    pub(super) fn from(&mut self, number: u64) -> impl Iterator<Item = (u64, &mut OutgoingCall)> {
        let at = self.position(number);
        self.0.range_mut(at..).map(|(number, call)| (*number, call))
    }

    /// Of the first call with this number or a higher one.
    #[inline]
    fn position(&self, number: u64) -> usize {
        match (self.0.front(), self.0.back()) {
            (Some((first, _)), _) if *first >= number => 0,
            (_, Some((last, _))) if *last == number => self.0.len() - 1,
            _ => self.0.partition_point(|(found, _)| *found < number),
        }
    }
}
