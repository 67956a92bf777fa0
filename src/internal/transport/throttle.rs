//! Keeps a fault that repeats from flooding the log.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Often enough that an operator who looks at the latest lines finds the cause.
const QUIET: Duration = Duration::from_secs(10);

/// Bounds memory and the log's rate, however many senders there are.
const ENTRIES_MAX: usize = 64;

#[derive(Default)]
pub(crate) struct Throttle {
    logged: Mutex<BTreeMap<(&'static str, IpAddr), Instant>>,
}

impl Throttle {
    /// Whether to log this kind of fault, of this machine, now.
    pub(crate) fn allows(&self, kind: &'static str, machine: IpAddr) -> bool {
        let now = Instant::now();
        let mut logged = self.logged.lock();
        logged.retain(|_, at| now - *at < QUIET);
        let allowed = logged.len() < ENTRIES_MAX && !logged.contains_key(&(kind, machine));
        if allowed {
            logged.insert((kind, machine), now);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_fault_is_logged_once_in_a_while_for_a_bounded_number_of_machines() {
        let throttle = Throttle::default();
        let machine = |n| IpAddr::from([127, 0, 0, n]);
        assert!(throttle.allows("name", machine(1)));
        assert!(!throttle.allows("name", machine(1)));
        assert!(throttle.allows("version", machine(1)));
        tokio::time::advance(QUIET).await;
        assert_eq!((1..200).filter(|&n| throttle.allows("name", machine(n))).count(), ENTRIES_MAX);
    }
}
