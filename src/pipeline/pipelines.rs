//! A node's pipelines.

use std::{
    any::type_name,
    collections::BTreeMap,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{
    Error, Outlet, Pipeline, PipelineSpec, StageStatus, Status,
    driver::{Driver, Host, Ledger},
    gauge::Gauge,
    handle::Shared,
    intake::Intake,
    outlet::Tray,
    spec::Blueprint,
    stage::{Plan, Site},
    station::Station,
    worker::{Worker, Workshop},
};
use crate::{
    actor::{Actors, Address, Async, Restart, SpawnError, Spec},
    pool::{self, PoolSpec, Pools},
};

/// The pipelines of one node. Clones share them.
#[derive(Clone)]
pub struct Pipelines {
    actors: Actors,
    running: Arc<Mutex<BTreeMap<String, Weak<Shared>>>>,
}

impl Pipelines {
    /// No pipelines yet. A [`Node`](crate::Node) has its own.
    pub fn new(actors: &Actors) -> Self {
        Self { actors: actors.clone(), running: Arc::default() }
    }

    /// Starts a pipeline whose last stage is its consumer.
    ///
    /// # Errors
    /// If the specification cannot work, its name is taken, or a stage's first workers fail to
    /// start. Nothing has then been taken from the producer.
    pub async fn spawn(&self, spec: PipelineSpec<()>) -> Result<Pipeline, Error> {
        self.start(spec.blueprint, None).await
    }

    /// Starts a pipeline whose consumer is whoever reads the outlet.
    ///
    /// # Errors
    /// As [`Pipelines::spawn`].
    pub async fn stream<T>(&self, spec: PipelineSpec<T>) -> Result<(Pipeline, Outlet<T>), Error> {
        let tray = Arc::new(Tray::new(&self.actors, &spec.blueprint.name, type_name::<T>()));
        let pipeline = self.start(spec.blueprint, Some(tray.clone())).await?;
        let outlet = Outlet::new(tray, pipeline.0.clone());
        Ok((pipeline, outlet))
    }

    /// The running pipeline of this name.
    pub fn lookup(&self, name: &str) -> Option<Pipeline> {
        let pipeline = Pipeline(self.running.lock().get(name)?.upgrade()?);
        Some(pipeline).filter(|pipeline| !pipeline.has_ended())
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
        let held: Vec<_> = self.running.lock().values().filter_map(Weak::upgrade).collect();
        held.into_iter().map(Pipeline).filter(|pipeline| !pipeline.has_ended()).collect()
    }

    async fn start(
        &self,
        blueprint: Blueprint,
        tray: Option<Arc<Tray>>,
    ) -> Result<Pipeline, Error> {
        blueprint.check()?;
        if self.lookup(&blueprint.name).is_some() {
            return Err(SpawnError::NameTaken(blueprint.name).into());
        }
        let gauges = blueprint.stages.iter().map(|plan| (plan.name.clone(), self.gauge(plan)));
        let name = blueprint.name.clone();
        let pools = Pools::new(&self.actors);
        let shared = Arc::new(Shared::new(name, pools, gauges.collect(), blueprint.position));
        let mut remains =
            Remains { shared: shared.clone(), workers: Vec::new(), workshops: Vec::new() };
        let driver = match self.launch(blueprint, tray, &mut remains).await {
            Ok(driver) => driver,
            Err(error) => {
                remains.clear().await;
                return Err(error);
            }
        };
        let mut running = self.running.lock();
        running.retain(|_, pipeline| pipeline.strong_count() > 0);
        running.insert(shared.name.clone(), Arc::downgrade(&shared));
        self.actors.keep(async move {
            driver.watch().await;
            remains.clear().await;
        });
        Ok(Pipeline(shared))
    }

    /// The driver comes last, so that a shutdown stops it before the pools.
    async fn launch(
        &self,
        Blueprint { name, source, position, stages, patience }: Blueprint,
        tray: Option<Arc<Tray>>,
        remains: &mut Remains,
    ) -> Result<Address<Host>, Error> {
        let shared = remains.shared.clone();
        let mut staffed = Vec::new();
        for plan in stages {
            let mut workers = None;
            if let Site::Workers(make) = &plan.site {
                let workshop = Arc::new(Workshop::new(make.clone(), plan.timeout));
                let theirs = workshop.clone();
                let worker = move || Async::new(Worker::new(theirs.clone()));
                let spec = PoolSpec::new(shared.label(&plan.name), worker);
                let spec = spec.workers(plan.min, plan.max).mailbox(2 * plan.max);
                workers = Some(shared.pools.spawn(spec).await.map_err(|error| match error {
                    pool::Error::Spawn(error) => Error::Spawn(error),
                    other => Error::Invalid(other.to_string()),
                })?);
                workshop.open();
                remains.workshops.push((plan.name.clone(), workshop));
            }
            remains.workers.extend(workers.clone());
            staffed.push((plan, workers));
        }

        let actors = self.actors.clone();
        let assemble = move || {
            let stations = staffed.into_iter().zip(&shared.stages);
            let stations = stations.map(|((plan, workers), (name, gauge))| {
                Station::new(&actors, shared.label(name), plan, workers, gauge.clone(), patience)
            });
            let stations = stations.collect();
            let intake = Intake::new(actors.env().clone(), source, position, patience);
            let ledger = Ledger::default();
            let outcome = Err(Error::Stopped);
            Driver { shared, intake, stations, tray, ledger, outcome }
        };
        let assemble = Mutex::new(Some(assemble));
        let spec = Spec::new(name, move || Host(assemble.lock().take().map(|assemble| assemble())));
        Ok(self.actors.spawn(spec.restart(Restart::Temporary)).await?)
    }

    fn gauge(&self, plan: &Plan) -> Arc<Gauge> {
        let status = StageStatus {
            name: plan.name.clone(),
            is_remote: matches!(plan.site, Site::Address(_)),
            min: plan.min,
            max: plan.max,
            concurrency: plan.min,
            demand: plan.demand(),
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

/// What is left of a pipeline after its driver. It goes even if the start or the node is cut short.
struct Remains {
    shared: Arc<Shared>,
    workers: Vec<Address<Async<Worker>>>,
    /// Each with the name of its stage.
    workshops: Vec<(String, Arc<Workshop>)>,
}

impl Remains {
    async fn clear(self) {
        // The last reading of the pools' busy times.
        Pipeline(self.shared.clone()).status();
        self.stop();
        join_all(self.workers.iter().map(Address::watch)).await;
    }

    fn stop(&self) {
        self.shared.stop();
        self.workers.iter().for_each(|pool| _ = pool.stop());
    }
}

impl Drop for Remains {
    fn drop(&mut self) {
        self.stop();
        let unclosed = self.workshops.iter().find_map(|(stage, workshop)| {
            Some(Error::Close { stage: stage.clone(), cause: workshop.close_failure()? })
        });
        if let (Some(error), outcome @ Ok(())) = (unclosed, &mut *self.shared.outcome.lock()) {
            *outcome = Err(error);
        }
        self.shared.progress.send_modify(|progress| progress.has_ended = true);
    }
}
