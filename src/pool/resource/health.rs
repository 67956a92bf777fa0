//! Checks a pool's source at its interval, and sooner after a checkout has failed.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{Health, Source, spec::ResourceSettings};
use crate::{
    actor::{Backoff, Exit},
    pool::explain,
};

/// However many checkouts fail, checks are this far apart, so that they add little to the trouble.
const CHECK_GAP: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct HealthMonitor {
    health: watch::Sender<Health>,
    suspected: Notify,
}

impl HealthMonitor {
    pub(super) fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Asks for an early check. A failed checkout proves nothing: the server may only be full.
    pub(super) fn suspect(&self) {
        self.suspected.notify_one();
    }

    /// Resolves with the cause once the pool is sick.
    pub(super) async fn sickness(&self) -> String {
        let mut health = self.health.subscribe();
        loop {
            if let Health::Sick(cause) = &*health.borrow_and_update() {
                return cause.clone();
            }
            health.changed().await.expect("the monitor holds the sender");
        }
    }

    fn record(&self, pool: &str, health: Health) {
        match (self.health.send_replace(health.clone()), health) {
            (Health::Healthy, Health::Sick(cause)) => {
                tracing::warn!(?pool, ?cause, "a resource pool is sick");
            }
            (Health::Sick(_), Health::Healthy) => {
                tracing::info!(?pool, "a resource pool has recovered");
            }
            _ => {}
        }
    }

    /// Checks `source` for ever. `seed` decides the jitter of the retries.
    pub(super) async fn run(&self, source: &impl Source, settings: &ResourceSettings, seed: u64) {
        let gap = CHECK_GAP.min(settings.check_every);
        // A sick pool is checked no less often than its specification asks.
        let mut retries = Backoff::new(2 * gap, settings.check_every).retries(seed);
        loop {
            let check = AssertUnwindSafe(async { source.check().await }).catch_unwind();
            let health = match timeout(settings.check_timeout, check).await {
                Ok(Ok(Ok(()))) => Health::Healthy,
                Ok(Ok(Err(error))) => Health::Sick(explain(&*error)),
                Ok(Err(panic)) => Health::Sick(format!("the check {}", Exit::from_panic(&*panic))),
                Err(_) => {
                    Health::Sick(format!("no answer to a check in {:?}", settings.check_timeout))
                }
            };
            let is_healthy = health == Health::Healthy;
            self.record(&settings.name, health);
            if is_healthy {
                retries.reset();
                sleep(gap).await;
                let _ = timeout(settings.check_every - gap, self.suspected.notified()).await;
            } else {
                retries.wait().await;
            }
        }
    }
}
