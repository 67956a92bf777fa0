//! Make-believe work: waiting, and burning CPU time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Ten minutes is ample to outlast any deadline, and a slip of a few zeros costs no worker forever.
const MILLIS_MAX: u64 = 600_000;

/// How long a message asks to be worked on.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "u64", into = "u64")]
pub(super) struct Millis(pub(super) u64);

impl TryFrom<u64> for Millis {
    type Error = String;

    fn try_from(millis: u64) -> Result<Self, String> {
        match millis <= MILLIS_MAX {
            true => Ok(Self(millis)),
            false => Err(format!("{millis} ms is over the limit of {MILLIS_MAX}")),
        }
    }
}

impl From<Millis> for u64 {
    fn from(Millis(millis): Millis) -> Self {
        millis
    }
}

pub(super) async fn sleep(time: Option<Millis>) {
    if let Some(Millis(millis @ 1..)) = time {
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }
}

/// Blocks its scheduler, as a computation would.
pub(super) fn spin(time: Option<Millis>) {
    let Some(Millis(millis)) = time else { return };
    let spent = stopwatch();
    while spent() < Duration::from_millis(millis) {
        (0..100).for_each(|_| std::hint::spin_loop());
    }
}

/// Counts only the time in which this thread has a core, so that more threads make no more work
/// get done.
#[cfg(target_os = "linux")]
fn stopwatch() -> impl Fn() -> Duration {
    use rustix::time::{ClockId, clock_gettime};

    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let start = now();
    move || now() - start
}

#[cfg(not(target_os = "linux"))]
fn stopwatch() -> impl Fn() -> Duration {
    let start = std::time::Instant::now();
    move || start.elapsed()
}
