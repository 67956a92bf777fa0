//! Keeps a fault that repeats from flooding the log.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::collections::VecMap;

/// Often enough that an operator who looks at the latest lines finds the cause.
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Bounds memory and the log's rate, however many senders there are.
const ENTRIES_MAX: usize = 64;

#[derive(Default)]
pub(crate) struct LogThrottle {
    /// By a hash of the fault's kind and the machine.
    logged: Mutex<VecMap<u64, Instant>>,
}

impl LogThrottle {
    /// Whether to log this kind of fault, of this machine, now.
    pub(crate) fn allows(&self, kind: impl Hash, machine: IpAddr) -> bool {
        let mut hasher = DefaultHasher::new();
        (kind, machine).hash(&mut hasher);
        let fault = hasher.finish();
        let now = Instant::now();
        let mut logged = self.logged.lock();
        logged.retain(|_, at| now - *at < REPEAT_INTERVAL);
        let allowed = logged.len() < ENTRIES_MAX && !logged.contains_key(&fault);
        if allowed {
            logged.insert(fault, now);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_fault_is_logged_once_in_a_while_for_a_bounded_number_of_machines() {
        let throttle = LogThrottle::default();
        let machine = |n| IpAddr::from([127, 0, 0, n]);
        assert!(throttle.allows("name", machine(1)));
        assert!(!throttle.allows("name", machine(1)));
        assert!(throttle.allows("version", machine(1)));
        tokio::time::advance(REPEAT_INTERVAL).await;
        assert_eq!((1..200).filter(|&n| throttle.allows("name", machine(n))).count(), ENTRIES_MAX);
    }
}
