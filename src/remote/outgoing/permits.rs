//! Gives large writes permits, so that no more of their bytes are under way than commit promptly.
//!
//! More would only wait in sockets, mailboxes and the log, ahead of everyone else's calls. Here they
//! wait in their own streams, where they hold up nobody and can still end as not delivered.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{collections::VecMap, ids::NodeName, remote::admission::is_within_share};

/// A route's window starts at this, and grows up to what a node may have uncommitted.
const BYTES_MIN: usize = 1024 * 1024;
const BYTES_MAX: usize = 8 * 1024 * 1024;

/// A larger call counts as this, or one that is stuck would hold a whole window.
const CALL_BYTES_MAX: usize = BYTES_MIN / 4;

/// The window grows while answers take less than this, and shrinks otherwise. It is above two round
/// trips between continents.
const PROMPT: Duration = Duration::from_millis(500);

/// A call that takes longer is stuck for a reason of its own, and counts no more.
pub(super) const PERMIT_COUNTS_FOR: Duration = Duration::from_secs(2);

/// A type or a service, and the node that its calls are sent to, or `None` for any relay. Each has a
/// window of its own.
pub(super) type Route = (Arc<str>, Option<NodeName>);

#[derive(Default)]
pub(in crate::remote) struct Permits {
    state: Mutex<PermitsState>,
    /// There is something to [`take_granted`](Self::take_granted).
    pub(super) has_granted: Notify,
}

#[derive(Default)]
struct PermitsState {
    /// Only those with a call under way.
    windows: VecMap<Route, ByteWindow>,
    granted: Vec<(Route, Claimant)>,
}

struct ByteWindow {
    limit: usize,
    used: usize,
    used_by_stream: VecMap<u64, usize>,
    /// One for each stream at most. None of them has room.
    waiting: VecDeque<Claimant>,
}

/// A stream, and the size of its next call.
#[derive(Clone, Copy)]
struct Claimant {
    stream: u64,
    bytes: usize,
}

/// One call's part of a window, until this is dropped.
pub(super) struct Permit {
    permits: Arc<Permits>,
    pub(super) route: Route,
    claimant: Claimant,
    /// When its call was sent.
    pub(super) sent: Option<Instant>,
}

impl ByteWindow {
    fn new() -> Self {
        Self { limit: BYTES_MIN, used: 0, used_by_stream: VecMap::new(), waiting: VecDeque::new() }
    }

    fn has_room_for(&self, stream: u64) -> bool {
        let own = self.used_by_stream.get(&stream).copied().unwrap_or(0);
        is_within_share(own, self.limit.saturating_sub(self.used))
    }

    fn add(&mut self, Claimant { stream, bytes }: Claimant) {
        self.used += bytes;
        *self.used_by_stream.entry(stream).or_default() += bytes;
    }

    fn remove(&mut self, Claimant { stream, bytes }: Claimant) {
        self.used -= bytes;
        let own = self.used_by_stream.get_mut(&stream).expect("it was added");
        *own -= bytes;
        if *own == 0 {
            self.used_by_stream.remove(&stream);
        }
    }

    fn adapt(&mut self, bytes: usize, took: Duration) {
        if took >= PROMPT {
            self.limit = self.limit.saturating_sub(bytes / 2).max(BYTES_MIN);
        } else if !self.waiting.is_empty() {
            self.limit = (self.limit + bytes / 2).min(BYTES_MAX);
        }
    }

    fn grant_next(&mut self) -> Option<Claimant> {
        if self.used >= self.limit {
            return None;
        }
        let at = self.waiting.iter().position(|it| self.has_room_for(it.stream))?;
        let claimant = self.waiting.remove(at)?;
        self.add(claimant);
        Some(claimant)
    }
}

impl Permits {
    /// Without room the stream joins the queue, and is granted its permit later.
    pub(super) fn take(
        self: &Arc<Self>,
        route: &Route,
        stream: u64,
        bytes: usize,
    ) -> Option<Permit> {
        let claimant = Claimant { stream, bytes: bytes.min(CALL_BYTES_MAX) };
        let mut state = self.state.lock();
        let window = state.windows.entry(route.clone()).or_insert_with(ByteWindow::new);
        if !window.has_room_for(stream) {
            window.waiting.push_back(claimant);
            return None;
        }
        window.add(claimant);
        Some(Permit { permits: self.clone(), route: route.clone(), claimant, sent: None })
    }

    /// The permits of streams that have waited, each with its stream's id.
    pub(super) fn take_granted(self: &Arc<Self>) -> Vec<(u64, Permit)> {
        let granted = std::mem::take(&mut self.state.lock().granted);
        let permit = |(route, claimant): (Route, Claimant)| {
            (claimant.stream, Permit { permits: self.clone(), route, claimant, sent: None })
        };
        granted.into_iter().map(permit).collect()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let PermitsState { windows, granted } = &mut *self.permits.state.lock();
        let window = windows.get_mut(&self.route).expect("a window lasts as long as its permits");
        window.remove(self.claimant);
        if let Some(sent) = self.sent {
            window.adapt(self.claimant.bytes, sent.elapsed());
        }
        while let Some(claimant) = window.grant_next() {
            granted.push((self.route.clone(), claimant));
            self.permits.has_granted.notify_one();
        }
        if window.used == 0 {
            windows.remove(&self.route);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: usize = BYTES_MIN / 16;

    fn route(node: &str) -> Route {
        ("page".into(), Some(node.parse().unwrap()))
    }

    #[test]
    fn one_stream_gets_half_of_a_window_and_those_that_wait_are_served_in_turn() {
        let permits = Arc::new(Permits::default());
        let take = |stream| permits.take(&route("a"), stream, CALL);
        let greedy: Vec<_> = std::iter::from_fn(|| take(0)).collect();
        let mut others: Vec<_> = (1..=10).filter_map(take).collect();
        assert_eq!((greedy.len(), others.len()), (8, 8));
        assert!(permits.take(&route("b"), 11, CALL).is_some(), "another node has its own window");

        others.pop();
        let granted = permits.take_granted();
        assert_eq!(Vec::from_iter(granted.iter().map(|(stream, _)| *stream)), [9]);
        drop((greedy, others, granted));
        assert_eq!(permits.take_granted().len(), 2);
        assert!(permits.state.lock().windows.is_empty());
    }

    #[test]
    fn one_stream_of_huge_calls_leaves_room_for_another() {
        let permits = Arc::new(Permits::default());
        let _stuck: Vec<_> =
            std::iter::from_fn(|| permits.take(&route("a"), 0, BYTES_MIN)).collect();
        assert!(permits.take(&route("a"), 1, CALL).is_some());
    }

    #[test]
    fn a_window_grows_while_calls_wait_and_answers_are_prompt_and_shrinks_when_they_are_not() {
        let mut window = ByteWindow::new();
        let mut limit_after = |took, is_waited_for| {
            window.waiting.resize(usize::from(is_waited_for), Claimant { stream: 0, bytes: CALL });
            (0..1000).for_each(|_| window.adapt(CALL, took));
            window.limit
        };
        assert_eq!(limit_after(PROMPT / 2, false), BYTES_MIN);
        assert_eq!(limit_after(PROMPT / 2, true), BYTES_MAX);
        assert_eq!(limit_after(PROMPT, true), BYTES_MIN);
    }
}
