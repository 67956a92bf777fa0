//! A node's pipelines.

use std::{any::type_name, fmt, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{
    Error, Outlet, Pipeline, PipelineSpec, StageStatus, Status,
    driver::{Driver, DriverActor},
    gauge::Gauge,
    handle::PipelineState,
    outlet::OutletBuffer,
    running_producer::RunningProducer,
    running_stage::{RunningStage, Unsettled},
    spec::UntypedSpec,
    stage::{AttemptError, MakeAttempt, StageRunner, StageSpec},
    worker::{ProcessItem, Worker, WorkerShared},
};
use crate::{
    actor::{Actors, Address, Async, Restart, SpawnError, Spec, WeakRegistry},
    pool::{self, PoolSpec, Pools},
};

/// The pipelines of one node. Clones share them.
#[derive(Clone)]
pub struct Pipelines {
    actors: Actors,
    running: Arc<WeakRegistry<PipelineState>>,
}

impl Pipelines {
    /// No pipelines yet. A [`Node`](crate::Node) has its own.
    pub fn new(actors: &Actors) -> Self {
        Self { actors: actors.clone(), running: Arc::new(WeakRegistry::new()) }
    }

    /// Starts a pipeline whose last stage is its consumer.
    ///
    /// # Errors
    /// If the specification cannot work, its name is taken, or a stage's first workers fail to
    /// start. Nothing has then been taken from the producer.
    pub async fn spawn(&self, spec: PipelineSpec<()>) -> Result<Pipeline, Error> {
        self.start(spec.untyped, None).await
    }

    /// Starts a pipeline whose consumer is whoever reads the outlet.
    ///
    /// # Errors
    /// As [`Pipelines::spawn`].
    pub async fn stream<T>(&self, spec: PipelineSpec<T>) -> Result<(Pipeline, Outlet<T>), Error> {
        let buffer =
            Arc::new(OutletBuffer::new(&self.actors, &spec.untyped.name, type_name::<T>()));
        let pipeline = self.start(spec.untyped, Some(buffer.clone())).await?;
        let outlet = Outlet::new(buffer, pipeline.0.clone());
        Ok((pipeline, outlet))
    }

    /// The running pipeline of this name.
    pub fn lookup(&self, name: &str) -> Option<Pipeline> {
        self.running.get(name).map(Pipeline).filter(|pipeline| !pipeline.has_ended())
    }

    /// The state of each running pipeline, by name.
    pub fn status(&self) -> Vec<Status> {
        self.all().iter().map(Pipeline::status).collect()
    }

    /// As [`Pipeline::set_concurrency`], by name.
    ///
    /// # Errors
    /// If there is no such pipeline or stage, or `concurrency` is outside the stage's bounds.
    pub(crate) fn set_concurrency(
        &self,
        pipeline: &str,
        stage: &str,
        concurrency: usize,
    ) -> Result<(), Error> {
        let found = self.lookup(pipeline).ok_or_else(|| Error::Unknown(pipeline.to_owned()))?;
        found.set_concurrency(stage, concurrency)
    }

    /// Drains them all, for at most `limit`.
    pub(crate) async fn drain(&self, limit: Duration) {
        let all = self.all();
        all.iter().for_each(Pipeline::drain);
        let _ = tokio::time::timeout(limit, join_all(all.iter().map(Pipeline::finished))).await;
    }

    fn all(&self) -> Vec<Pipeline> {
        let pipelines = self.running.all().into_iter().map(Pipeline);
        pipelines.filter(|pipeline| !pipeline.has_ended()).collect()
    }

    async fn start(
        &self,
        untyped: UntypedSpec,
        outlet_buffer: Option<Arc<OutletBuffer>>,
    ) -> Result<Pipeline, Error> {
        untyped.check()?;
        if self.lookup(&untyped.name).is_some() {
            return Err(SpawnError::NameTaken(untyped.name).into());
        }
        let gauges = untyped.stages.iter().map(|spec| self.gauge(spec)).collect();
        let name = untyped.name.clone();
        let pools = Pools::new(&self.actors);
        let shared = Arc::new(PipelineState::new(name, pools, gauges, untyped.source.position));
        let mut cleanup = Cleanup { shared: shared.clone(), pools: Vec::new() };
        let driver = match self.launch(untyped, outlet_buffer, &mut cleanup).await {
            Ok(driver) => driver,
            Err(error) => {
                cleanup.run().await;
                return Err(error);
            }
        };
        self.running.insert(&shared.name, &shared);
        self.actors.spawn_background(async move {
            driver.watch().await;
            cleanup.run().await;
        });
        Ok(Pipeline(shared))
    }

    /// The driver comes last, so that a shutdown stops it before the pools.
    async fn launch(
        &self,
        untyped: UntypedSpec,
        outlet_buffer: Option<Arc<OutletBuffer>>,
        cleanup: &mut Cleanup,
    ) -> Result<Address<DriverActor>, Error> {
        let UntypedSpec { name, source, mut stages, patience } = untyped;
        let shared = cleanup.shared.clone();
        let mut calls = Vec::new();
        for spec in &mut stages {
            calls.push(cleanup.start_stage(spec).await?);
        }

        // A driver is not `Send`, so it is put together on its scheduler.
        let actors = self.actors.clone();
        let assemble = move || {
            let stages = stages.into_iter().zip(calls).zip(&shared.stages);
            let stages = stages.map(|((spec, call), gauge)| {
                let label = shared.label(&spec.name);
                RunningStage::new(&actors, label, spec, call, gauge.clone(), patience)
            });
            let stages = stages.collect();
            let producer = RunningProducer::new(source, patience, actors.env().random());
            let unsettled = Unsettled::default();
            Driver { shared, producer, stages, outlet_buffer, unsettled }
        };
        let assemble = Mutex::new(Some(assemble));
        let spec =
            Spec::new(name, move || DriverActor(assemble.lock().take().map(|assemble| assemble())));
        Ok(self.actors.spawn(spec.restart(Restart::Temporary)).await?)
    }

    fn gauge(&self, spec: &StageSpec) -> Arc<Gauge> {
        let status = StageStatus {
            name: spec.name.clone(),
            is_remote: matches!(spec.runner, StageRunner::Address(_)),
            min: spec.min,
            max: spec.max,
            concurrency: spec.min,
            demand: spec.demand(),
            ..StageStatus::default()
        };
        Arc::new(Gauge::new(self.actors.env().clone(), status))
    }
}

impl fmt::Debug for Pipelines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipelines").field(&self.all()).finish()
    }
}

/// Stops the pools of a pipeline's local stages, and marks it as ended, when its driver has gone.
/// It does so even if the start is cancelled or the node stops.
struct Cleanup {
    shared: Arc<PipelineState>,
    pools: Vec<StagePool>,
}

struct StagePool {
    stage: String,
    address: Address<Async<Worker>>,
    worker_shared: Arc<WorkerShared>,
}

impl Cleanup {
    /// Starts the stage's pool, if it needs one. `spec` is not `Sync`, hence the exclusive borrow.
    async fn start_stage(&mut self, spec: &mut StageSpec) -> Result<MakeAttempt, Error> {
        let worker_shared = match &spec.runner {
            StageRunner::Address(call) => return Ok(call.clone()),
            StageRunner::Workers(make) => Arc::new(WorkerShared::new(make.clone(), spec.timeout)),
        };
        let stage = spec.name.clone();
        let theirs = worker_shared.clone();
        let worker = move || Async::new(Worker::new(theirs.clone()));
        let pool = PoolSpec::new(self.shared.label(&stage), worker);
        let pool = pool.workers(spec.min, spec.max).mailbox(2 * spec.max);
        let address = self.shared.pools.spawn(pool).await.map_err(|error| match error {
            pool::Error::Spawn(error) => Error::Spawn(error),
            other => Error::Invalid(other.to_string()),
        })?;
        worker_shared.open();
        self.pools.push(StagePool { stage, address: address.clone(), worker_shared });
        // The worker applies the timeout, so that the wait for a worker does not count.
        Ok(Arc::new(move |item, _| {
            let reply = address.ask_within(ProcessItem(item), Duration::MAX);
            Box::pin(async move { reply.await?.map_err(AttemptError::Code) })
        }))
    }

    async fn run(self) {
        // The last reading of the pools' busy times.
        Pipeline(self.shared.clone()).status();
        self.stop();
        for pool in &self.pools {
            pool.address.watch().await;
        }
    }

    fn stop(&self) {
        self.shared.stop();
        self.pools.iter().for_each(|pool| _ = pool.address.stop());
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        self.stop();
        let unclosed = self.pools.iter().find_map(|StagePool { stage, worker_shared, .. }| {
            Some(Error::Close { stage: stage.clone(), cause: worker_shared.close_failure()? })
        });
        if let (Some(error), outcome @ Ok(())) = (unclosed, &mut *self.shared.outcome.lock()) {
            *outcome = Err(error);
        }
        self.shared.progress.send_modify(|progress| progress.has_ended = true);
    }
}
