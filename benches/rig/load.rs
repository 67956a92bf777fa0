//! The callers, which are the same code for us and for the peers that Rust drives.

use std::{
    cell::RefCell,
    future::ready,
    iter::repeat_n,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use hdrhistogram::Histogram;
use tokio::{sync::mpsc, task::unconstrained};

/// An open loop's calls arrive this far apart, in bunches. A finer pace would take the pacing
/// thread a large part of a core.
const TICK: Duration = Duration::from_micros(500);

/// An open loop's further calls wait, and that wait counts in their time.
const OPEN_CALLS_MAX: usize = 4096;

/// The calls in flight while keys are written or read back.
const VISITORS: usize = 256;

/// No two calls of a process have the same number.
static CALLS: AtomicU64 = AtomicU64::new(0);

pub struct Times {
    nanos: Histogram<u64>,
    began: Instant,
}

impl Default for Times {
    fn default() -> Self {
        let hour = Duration::from_secs(3600).as_nanos() as u64;
        Self { nanos: Histogram::new_with_max(hour, 3).unwrap(), began: Instant::now() }
    }
}

impl Times {
    pub fn record(&mut self, time: Duration) {
        self.nanos.saturating_record(time.as_nanos() as u64);
    }

    /// Their number, the seconds so far, and then p50, p99 and the longest in µs.
    pub fn figures(&self) -> Vec<f64> {
        let micros = [0.5, 0.99, 1.0].map(|it| self.nanos.value_at_quantile(it) as f64 / 1e3);
        [&[self.nanos.len() as f64, self.began.elapsed().as_secs_f64()], &micros[..]].concat()
    }
}

/// Each caller makes one call after another until the time is up, and at least one.
pub async fn closed(callers: u64, millis: u64, call: impl AsyncFn(u64)) -> Vec<f64> {
    let times = RefCell::new(Times::default());
    let end = Instant::now() + Duration::from_millis(millis);
    let caller = async |_| {
        let mut sent = Instant::now();
        loop {
            call(CALLS.fetch_add(1, Relaxed)).await;
            let now = Instant::now();
            times.borrow_mut().record(now - std::mem::replace(&mut sent, now));
            if now >= end {
                break;
            }
        }
    };
    // The callers share a task, and must not share one task's budget.
    unconstrained(stream::iter(0..callers).for_each_concurrent(None, caller)).await;
    times.borrow().figures()
}

/// Calls `rate` times a second, whatever the replies do, until `is_over` says so of the time that
/// has passed. A call's time counts from when it was due, so a stall shows in every call that it
/// delays.
pub async fn open(
    rate: u64,
    is_over: impl Fn(Duration) -> bool + Send + 'static,
    call: impl AsyncFn(u64),
) -> Vec<f64> {
    let mut times = Times::default();
    let began = Instant::now();
    // A full channel delays the pacer, but not the times at which its calls are due.
    let (send, mut bunches) = mpsc::channel(OPEN_CALLS_MAX);
    // Tokio's timers would add a millisecond or two to every call.
    thread::spawn(move || {
        let mut sent = 0;
        for at in (1..).map(|tick| TICK * tick).take_while(|&at| !is_over(at)) {
            let count = (at.as_secs_f64() * rate as f64).ceil() as usize - sent;
            thread::sleep((began + at).saturating_duration_since(Instant::now()));
            if count > 0 && send.blocking_send(repeat_n(began + at, count)).is_err() {
                break;
            }
            sent += count;
        }
    });
    let timed = async |due: Instant| {
        call(CALLS.fetch_add(1, Relaxed)).await;
        due.elapsed()
    };
    let dues = stream::poll_fn(|cx| bunches.poll_recv(cx)).flat_map(stream::iter);
    let calls = dues.map(timed).buffer_unordered(OPEN_CALLS_MAX).for_each(|time| {
        times.record(time);
        ready(())
    });
    unconstrained(calls).await;
    times.figures()
}

/// The `is_over` of a fixed time.
pub fn after(millis: u64) -> impl Fn(Duration) -> bool + Send + 'static {
    move |passed| passed > Duration::from_millis(millis)
}

/// Calls once for each key, and adds up the results.
pub async fn visit(keys: u64, call: impl AsyncFn(u64) -> u64) -> f64 {
    let results = stream::iter(0..keys).map(|key| call(key)).buffer_unordered(VISITORS);
    results.fold(0, |sum, result| ready(sum + result)).await as f64
}
