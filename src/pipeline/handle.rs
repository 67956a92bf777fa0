//! The handle to a running pipeline.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Error, StageStatus, Status, gauge::Gauge};
use crate::pool::Pools;

/// A running pipeline. Dropping every handle does not stop it.
#[derive(Clone)]
pub struct Pipeline(pub(super) Arc<PipelineState>);

/// What the driver and the handles have in common.
pub(super) struct PipelineState {
    pub(super) name: String,
    /// The pools of its local stages. They are not the node's, so nothing else lists or sizes them.
    pub(super) pools: Pools,
    pub(super) stages: Vec<Arc<Gauge>>,
    pub(super) produced: AtomicU64,
    pub(super) producer_failures: AtomicU64,
    pub(super) progress: watch::Sender<PipelineProgress>,
    /// `Stopped`, unless the driver finishes with another.
    pub(super) outcome: Mutex<Result<(), Error>>,
    pub(super) must_drain: AtomicBool,
    pub(super) must_stop: AtomicBool,
    pub(super) driver: AtomicWaker,
}

#[derive(Clone, Copy)]
pub(super) struct PipelineProgress {
    pub(super) settled: u64,
    /// Its workers have stopped too, and its names are free.
    pub(super) has_ended: bool,
}

impl PipelineState {
    pub(super) fn new(name: String, pools: Pools, stages: Vec<Arc<Gauge>>, position: u64) -> Self {
        Self {
            name,
            pools,
            stages,
            produced: position.into(),
            producer_failures: 0.into(),
            progress: watch::Sender::new(PipelineProgress { settled: position, has_ended: false }),
            outcome: Mutex::new(Err(Error::Stopped)),
            must_drain: false.into(),
            must_stop: false.into(),
            driver: AtomicWaker::new(),
        }
    }

    /// The name of a stage's pool among the node's actors, and in logs and dead letters.
    pub(super) fn label(&self, stage: &str) -> String {
        format!("{}/{stage}", self.name)
    }

    pub(super) fn stop(&self) {
        self.must_stop.store(true, Relaxed);
        self.driver.wake();
    }
}

impl Pipeline {
    /// The state at this moment, or at its end.
    pub fn status(&self) -> Status {
        let shared = &*self.0;
        let pools = shared.pools.status();
        let stages = shared.stages.iter().map(|gauge| {
            let label = shared.label(&gauge.stage);
            let measured = pools.iter().find(|pool| pool.name == label).map(|pool| pool.busy_time);
            gauge.update(|state| {
                // A local stage's pool knows best how long its workers were busy.
                state.status.busy_time = state.status.busy_time.max(measured.unwrap_or_default());
                state.status.clone()
            })
        });
        let settled = shared.progress.borrow().settled;
        Status {
            name: shared.name.clone(),
            settled,
            produced: shared.produced.load(Relaxed),
            producer_failures: shared.producer_failures.load(Relaxed),
            stages: stages.collect(),
        }
    }

    /// Changes how many items a stage works on at once. Work in hand is finished.
    ///
    /// # Errors
    /// If there is no such stage, `concurrency` is outside its bounds, or the pipeline has ended.
    pub fn set_concurrency(&self, stage: &str, concurrency: usize) -> Result<(), Error> {
        let shared = &*self.0;
        let Some(gauge) = shared.stages.iter().find(|gauge| gauge.stage == stage) else {
            let stages = shared.stages.iter().map(|gauge| gauge.stage.clone()).collect();
            return Err(Error::UnknownStage { stage: stage.to_owned(), stages });
        };
        // Under the gauge's lock, so that two callers leave the pool and the stage in agreement.
        gauge.update(|state| {
            let StageStatus { min, max, is_remote, .. } = state.status;
            if !(min..=max).contains(&concurrency) {
                return Err(Error::Concurrency {
                    stage: stage.into(),
                    min,
                    max,
                    wanted: concurrency,
                });
            }
            let resize = || shared.pools.resize(&shared.label(stage), concurrency).is_ok();
            if self.has_ended() || !(is_remote || resize()) {
                return Err(Error::Unknown(shared.name.clone()));
            }
            state.status.concurrency = concurrency;
            Ok(())
        })?;
        shared.driver.wake();
        Ok(())
    }

    /// Takes nothing more from the producer, and lets the items in flight finish.
    pub fn drain(&self) {
        self.0.must_drain.store(true, Relaxed);
        self.0.driver.wake();
    }

    /// Ends it now. The items in flight are rejected as
    /// [`Unfinished`](super::Rejection::Unfinished).
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Waits until the [settled](Status::settled) position is past `position`, and returns it; or
    /// `None` if the pipeline has ended short of that. Store it, to resume there after a crash.
    pub async fn settled_past(&self, position: u64) -> Option<u64> {
        let progress = self.until(|it| it.settled > position || it.has_ended).await;
        Some(progress.settled).filter(|&settled| settled > position)
    }

    /// Waits until the producer has ended or was drained, every item is settled, and the workers
    /// have stopped. The status tells whether any item was rejected.
    ///
    /// # Errors
    /// If it ended in another way, or a sink failed to close.
    pub async fn finished(&self) -> Result<Status, Error> {
        self.until(|progress| progress.has_ended).await;
        let outcome = self.0.outcome.lock().clone();
        outcome.map(|()| self.status())
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.progress.borrow().has_ended
    }

    async fn until(&self, test: impl FnMut(&PipelineProgress) -> bool) -> PipelineProgress {
        let mut progress = self.0.progress.subscribe();
        *progress.wait_for(test).await.expect("this handle holds the sender")
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline({:?})", self.0.name)
    }
}
