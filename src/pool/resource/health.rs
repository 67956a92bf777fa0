//! Checks a pool's source at its interval, and sooner after a checkout has failed.

use std::{convert::Infallible, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{Health, ResourcePool, Source};
use crate::{
    actor::{Backoff, Exit},
    env::SharedEnv,
    pool::explain,
};

/// However many checkouts fail, checks are this far apart, so that they add little to the trouble.
const CHECK_GAP: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Monitor {
    health: watch::Sender<Health>,
    suspected: Notify,
}

impl Monitor {
    pub(super) fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Asks for an early check. A failed checkout is no verdict: the server may only be full.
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
}

pub(super) async fn watch<S: Source>(pool: ResourcePool<S>, env: SharedEnv) -> Infallible {
    let terms = &pool.0.terms;
    let monitor = &pool.0.monitor;
    let gap = CHECK_GAP.min(terms.check_every);
    let mut failed = 0;
    let retry = Backoff::new(2 * gap, terms.check_every);
    loop {
        let check = AssertUnwindSafe(async { pool.0.source.check().await }).catch_unwind();
        let health = match timeout(terms.check_timeout, check).await {
            Ok(Ok(Ok(()))) => Health::Healthy,
            Ok(Ok(Err(error))) => Health::Sick(explain(&*error)),
            Ok(Err(panic)) => Health::Sick(format!("the check {}", Exit::from_panic(&*panic))),
            Err(_) => Health::Sick(format!("no answer to a check in {:?}", terms.check_timeout)),
        };
        let is_healthy = health == Health::Healthy;
        monitor.record(&terms.name, health);
        if is_healthy {
            failed = 0;
            sleep(gap).await;
            let _ = timeout(terms.check_every - gap, monitor.suspected.notified()).await;
        } else {
            sleep(retry.delay(failed, env.random())).await;
            failed = failed.saturating_add(1);
        }
    }
}
