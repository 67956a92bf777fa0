//! What a node knows of the cluster's time.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use tokio_util::sync::CancellationToken;

use super::Moment;

/// What must be added to this node's [`Moment`] to give some wall clock, in microseconds. It stays
/// true when the node's own wall clock jumps.
pub(crate) type Offset = i64;

/// No offset has been set.
const NONE: Offset = Offset::MIN;

/// The offset of a clock that showed `time` at `moment`.
pub(crate) fn offset_of(time: SystemTime, moment: Moment) -> Offset {
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Offset::try_from(since_1970.as_micros()).unwrap_or(Offset::MAX) - micros(moment)
}

/// What a clock with `offset` shows at `moment`.
pub(crate) fn time_at(moment: Moment, offset: Offset) -> SystemTime {
    let since_1970 = micros(moment).saturating_add(offset).max(0);
    SystemTime::UNIX_EPOCH + Duration::from_micros(since_1970 as u64)
}

fn micros(moment: Moment) -> i64 {
    (moment.0 / 1000) as i64
}

pub(crate) struct AgreedTime {
    offset: AtomicI64,
    is_known: CancellationToken,
}

impl Default for AgreedTime {
    fn default() -> Self {
        Self { offset: AtomicI64::new(NONE), is_known: CancellationToken::new() }
    }
}

impl AgreedTime {
    /// `None` while the node goes by its own wall clock.
    pub(crate) fn offset(&self) -> Option<Offset> {
        Some(self.offset.load(Relaxed)).filter(|&offset| offset != NONE)
    }

    pub(crate) fn set(&self, offset: Option<Offset>) {
        self.offset.store(offset.unwrap_or(NONE), Relaxed);
        self.is_known.cancel();
    }

    /// Resolves once it has been set. No timer may be set or fired before that.
    pub(crate) async fn known(&self) {
        self.is_known.cancelled().await;
    }
}
