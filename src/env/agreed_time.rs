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

/// How a node has come by the cluster's time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Agreement {
    /// There are too few members to outvote a clock.
    OwnClock,
    Majority(Offset),
    /// All nodes that are up have just started, and no majority of clocks agrees.
    InDoubt {
        earliest: Offset,
        latest: Offset,
    },
}

/// Atomics, since every scheduler reads it. No reader needs more than one of them.
pub(crate) struct AgreedTime {
    earliest: AtomicI64,
    latest: AtomicI64,
    of_majority: AtomicI64,
    is_known: CancellationToken,
}

impl Default for AgreedTime {
    fn default() -> Self {
        Self {
            earliest: AtomicI64::new(NONE),
            latest: AtomicI64::new(NONE),
            of_majority: AtomicI64::new(NONE),
            is_known: CancellationToken::new(),
        }
    }
}

impl AgreedTime {
    /// `None` while the node goes by its own wall clock.
    pub(super) fn earliest(&self) -> Option<Offset> {
        load(&self.earliest)
    }

    pub(super) fn latest(&self) -> Option<Offset> {
        load(&self.latest)
    }

    /// `None` unless a majority agrees. Only such an offset may be passed on, or stored.
    pub(crate) fn of_majority(&self) -> Option<Offset> {
        load(&self.of_majority)
    }

    pub(crate) fn set(&self, agreement: Agreement) {
        let (earliest, latest, of_majority) = match agreement {
            Agreement::OwnClock => (NONE, NONE, NONE),
            Agreement::Majority(offset) => (offset, offset, offset),
            Agreement::InDoubt { earliest, latest } => (earliest, latest, NONE),
        };
        self.earliest.store(earliest, Relaxed);
        self.latest.store(latest, Relaxed);
        self.of_majority.store(of_majority, Relaxed);
        self.is_known.cancel();
    }

    /// Resolves once it has been set. No timer may be set or fired before that.
    pub(crate) async fn known(&self) {
        self.is_known.cancelled().await;
    }
}

fn load(offset: &AtomicI64) -> Option<Offset> {
    Some(offset.load(Relaxed)).filter(|&offset| offset != NONE)
}
