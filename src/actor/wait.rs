//! Bounded waits.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use tokio::time::Instant;

/// Stands for "never", and cannot overflow a clock as `Duration::MAX` does.
const SPAN_MAX: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

pub(super) fn deadline(now: Instant, span: Duration) -> Instant {
    now + span.min(SPAN_MAX)
}

/// The future's output, or `None` after `timeout`.
///
/// Setting a timer costs as much as all the rest of an ask. So if what is awaited is `nearby`, in
/// the caller's own run queue, the caller first queues up behind it, and mostly needs no timer.
pub(super) async fn within<F: Future>(
    timeout: Duration,
    nearby: bool,
    future: F,
) -> Option<F::Output> {
    let mut future = pin!(future);
    if nearby {
        let mut queued = false;
        let early = poll_fn(|cx| {
            if !std::mem::replace(&mut queued, true) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Poll::Ready(future.as_mut().poll(cx))
        });
        if let Poll::Ready(output) = early.await {
            return Some(output);
        }
    }
    // Boxed, because a timer is larger than the futures that it bounds, and those get moved.
    Box::pin(tokio::time::timeout(timeout, future)).await.ok()
}
