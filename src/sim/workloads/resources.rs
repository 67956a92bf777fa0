//! Workloads and checks for resource pools, on a modelled database with two read replicas.
//!
//! Over the run, one replica refuses connections, then the other falls silent, then both refuse.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use tokio::time::sleep;

use crate::{
    codec::BoxError,
    env::SharedEnv,
    node::Node,
    pool::resource::{CheckoutError, Health, Replicated, ResourceSpec, Source},
    sim::{Simulation, scenario::ScenarioSpec},
};

const SERVERS: [&str; 3] = ["primary", "east", "west"];
/// The server that never fails.
pub(super) const PRIMARY: usize = 0;
const SIZE_MAX: usize = 8;
const QUERY: Duration = Duration::from_millis(20);

/// What all nodes share.
#[derive(Default)]
pub(super) struct Database {
    duration: Duration,
    /// The time of the first operation.
    began: OnceLock<SystemTime>,
    /// By server.
    reads: [AtomicUsize; 3],
    failed_reads: AtomicUsize,
}

/// One node's connections to one server.
pub(super) struct Connections {
    server: usize,
    database: Arc<Database>,
    env: SharedEnv,
    size: AtomicUsize,
    /// Each loan holds a clone.
    loans: Arc<()>,
}

impl Connections {
    pub(super) fn new(node: &Node, server: usize, database: Arc<Database>) -> Self {
        let env = node.actors().env().clone();
        Self { server, database, env, size: AtomicUsize::new(0), loans: Arc::default() }
    }

    async fn reach(&self) -> Result<(), BoxError> {
        let Database { began, duration, .. } = &*self.database;
        let passed = began.get().and_then(|&it| self.env.wall_clock().duration_since(it).ok());
        let percent = passed.map_or(0, |it| (100.0 * it.div_duration_f64(*duration)) as u64);
        match (SERVERS[self.server], percent) {
            ("east", 10..25) | ("east" | "west", 70..85) => Err("connection refused".into()),
            ("west", 35..55) => std::future::pending().await,
            _ => Ok(()),
        }
    }
}

impl Source for Connections {
    type Item = (usize, Arc<()>);

    async fn get(&self) -> Result<Self::Item, BoxError> {
        let loan = self.loans.clone();
        let lent = Arc::strong_count(&loan) - 1;
        let size = self.size.load(Relaxed);
        assert!(lent <= size, "a pool of {size} lends {lent} connections");
        self.reach().await.map(|()| (self.server, loan))
    }

    async fn check(&self) -> Result<(), BoxError> {
        self.reach().await
    }

    fn resize(&self, size: usize) {
        self.size.store(size, Relaxed);
    }
}

impl Database {
    fn connect(self: &Arc<Self>, node: &Node) -> Result<(), crate::pool::resource::Error> {
        SERVERS.iter().enumerate().try_for_each(|(server, &name)| {
            let connections = Connections::new(node, server, self.clone());
            node.resources().add(ResourceSpec::new(name, connections).size(2, SIZE_MAX)).map(drop)
        })
    }

    fn pools(&self, node: &Node) -> Replicated<Connections> {
        self.began.get_or_init(|| node.actors().env().wall_clock());
        let [primary, east, west] =
            SERVERS.map(|name| node.resources().lookup(name).expect("it was added at the start"));
        Replicated::new(primary, [east, west])
    }

    async fn read(&self, node: &Node) -> Result<(), CheckoutError> {
        let connection = self.pools(node).read().await.inspect_err(|_| {
            self.failed_reads.fetch_add(1, Relaxed);
        })?;
        self.reads[connection.0].fetch_add(1, Relaxed);
        sleep(QUERY).await;
        Ok(())
    }

    async fn write(&self, node: &Node) -> Result<(), CheckoutError> {
        let connection = self.pools(node).write().await?;
        assert_eq!(connection.0, PRIMARY, "a write went to a replica");
        sleep(QUERY).await;
        Ok(())
    }

    /// Both replicas are out for 15 % of the run.
    fn judge_reads(&self) -> Result<(), String> {
        let [primary, east, west] = self.reads.each_ref().map(|it| it.load(Relaxed));
        let failed = self.failed_reads.load(Relaxed);
        let all = primary + east + west;
        match failed == 0 && (all / 20..=all * 3 / 10).contains(&primary) {
            true => Ok(()),
            false => Err(format!("{failed} failed; primary {primary}, east {east}, west {west}")),
        }
    }
}

pub(super) fn equip(simulation: Simulation, spec: &ScenarioSpec) -> Simulation {
    let database = Arc::new(Database { duration: spec.duration.0, ..Database::default() });
    let [starting, reading, writing] = [(); 3].map(|()| database.clone());
    simulation
        .on_start(async move |node| starting.connect(&node))
        .workload("database_read", async move |node, _| reading.read(&node).await)
        .workload("database_write", async move |node, _| writing.write(&node).await)
        .workload("database_resize", async |node, operation| {
            let size = 2 + operation.random as usize % (SIZE_MAX - 1);
            node.resources().resize(SERVERS[operation.key % SERVERS.len()], size)
        })
        .invariant("reads_fail_over_and_back", async move |_| database.judge_reads())
        .invariant("resource_pools_are_well_and_idle", async |node| {
            let mut pools = node.resources().status().into_iter();
            let odd = pools.find(|it| it.health != Health::Healthy || it.in_use + it.waiting > 0);
            odd.map_or(Ok(()), |pool| Err(format!("{pool:?}")))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scenario_of_resource_pools_passes() {
        let report = Simulation::default().play("resource-pools", 7).unwrap();
        assert!(report.passed, "{report}");
    }
}
