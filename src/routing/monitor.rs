//! The serving side: a node examines its pools for as long as some router wants to know.

use std::{convert::Infallible, mem::discriminant, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Error, Health, HealthSpec,
    detector::FaultDetector,
    health_check::RunningCheck,
    wire::{HEALTH_INTERVAL, PoolReport, PoolsReport, WATCH_TIMEOUT, WatchPools},
};
use crate::{collections::VecMap, pool::Pools, remote::Remotes};

pub(super) struct PoolMonitor {
    pools: Pools,
    remotes: Remotes,
    state: Mutex<MonitorState>,
    report: watch::Sender<Arc<PoolsReport>>,
    /// Notified when the first watcher comes.
    wanted: Notify,
}

#[derive(Default)]
struct MonitorState {
    /// `None` while nobody watches.
    watched_until: Option<Instant>,
    is_leaving: bool,
    detectors: VecMap<String, FaultDetector>,
    /// `wedged_after` and the check, of each pool that was given a [`HealthSpec`].
    rules: VecMap<String, (Duration, Option<RunningCheck>)>,
}

impl PoolMonitor {
    pub(super) fn new(pools: Pools, remotes: Remotes) -> Self {
        let report =
            PoolsReport { version: remotes.actors().env().random(), ..PoolsReport::default() };
        let report = watch::Sender::new(Arc::new(report));
        Self { pools, remotes, state: Mutex::default(), report, wanted: Notify::new() }
    }

    pub(super) async fn set_health(&self, pool: &str, spec: HealthSpec) -> Result<(), Error> {
        if spec.wedged_after.is_zero() {
            return Err(Error::Invalid("`wedged_after` must be more than zero".into()));
        }
        let is_pool = self.pools.status().iter().any(|status| status.name == pool);
        if !is_pool || self.remotes.find(pool).is_none() {
            return Err(Error::UnknownPool(pool.to_owned()));
        }
        let check = match spec.check {
            Some(check) => Some(RunningCheck::start(self.remotes.actors(), check).await?),
            None => None,
        };
        self.state.lock().rules.insert(pool.to_owned(), (spec.wedged_after, check));
        Ok(())
    }

    pub(super) async fn watch(&self, WatchPools { seen }: WatchPools) -> Arc<PoolsReport> {
        {
            let mut state = self.state.lock();
            // Its watcher asks again when it has the answer.
            if state.watched_until.replace(Instant::now() + 2 * WATCH_TIMEOUT).is_none()
                || seen.is_none()
            {
                self.examine(&mut state);
                self.wanted.notify_one();
            }
        }
        let mut report = self.report.subscribe();
        let _ =
            timeout(WATCH_TIMEOUT, report.wait_for(|report| Some(report.version) != seen)).await;
        self.report.borrow().clone()
    }

    pub(super) async fn run(&self) -> Infallible {
        loop {
            self.wanted.notified().await;
            loop {
                sleep(HEALTH_INTERVAL).await;
                let mut state = self.state.lock();
                if state.watched_until.is_none_or(|until| until < Instant::now()) {
                    state.watched_until = None;
                    state.detectors.clear();
                    break;
                }
                self.examine(&mut state);
            }
        }
    }

    /// Turns routers away, and gives the jobs in hand up to `limit` to end.
    pub(super) async fn leave(&self, limit: Duration) {
        {
            let mut state = self.state.lock();
            state.is_leaving = true;
            if state.watched_until.is_none() {
                return;
            }
            self.examine(&mut state);
        }
        let emptied = async {
            // Calls that were sent before the news arrived are still on their way.
            sleep(HEALTH_INTERVAL).await;
            while self.report.borrow().pools.values().any(|pool| pool.jobs > 0) {
                sleep(HEALTH_INTERVAL).await;
            }
        };
        let _ = timeout(limit, emptied).await;
    }

    fn examine(&self, state: &mut MonitorState) {
        let now = Instant::now();
        let before = self.report.borrow().clone();
        let version = before.version.wrapping_add(1);
        let mut pools = VecMap::new();
        for pool in self.pools.status() {
            if self.remotes.find(&pool.name).is_none() {
                continue;
            }
            let rules = state.rules.get(&pool.name);
            let limit = rules.map_or(HealthSpec::new().wedged_after, |(limit, _)| *limit);
            let failure = rules.and_then(|(_, check)| check.as_ref()?.failure(now));
            let detector = state
                .detectors
                .entry(pool.name.clone())
                .or_insert_with(|| FaultDetector::new(&pool));
            let may_be_slow = failure.is_none() && !state.is_leaving;
            let health = match (detector.examine(&pool, limit, now), failure) {
                (Health::Wedged, _) => Health::Wedged,
                (_, Some(cause)) => Health::CheckFailed(cause),
                _ if state.is_leaving => Health::Leaving,
                (health, None) => health,
            };
            let earlier = before.pools.get(&*pool.name);
            let is_alike = |it: &&PoolReport| discriminant(&it.health) == discriminant(&health);
            let since = earlier.filter(is_alike).map_or(version, |it| it.since);
            if since == version && !matches!(health, Health::Healthy | Health::Leaving) {
                tracing::warn!(pool = pool.name, "routers are told that the pool {health}");
            }
            let workers = pool.workers;
            let jobs = pool.busy + pool.queued;
            let arrived = pool.arrived;
            pools.insert(
                Arc::from(pool.name),
                PoolReport { health, may_be_slow, since, workers, jobs, arrived },
            );
        }
        state.detectors.retain(|name, _| pools.contains_key(&**name));
        if pools != before.pools {
            self.report.send_replace(Arc::new(PoolsReport { version, pools }));
        }
    }
}
