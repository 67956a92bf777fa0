//! Whole nodes on turmoil hosts, driven step by step from a synchronous test.

use std::{
    cell::RefCell,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::mpsc;

use super::{SimDisk, Simulated};
use crate::{Builder, ClusterStatus, Config, Error, Node, NodeName, NodeState};

const PORT: u16 = 7101;

/// Virtual time after which a wait counts as a hang.
const PATIENCE: Duration = Duration::from_secs(120);

type Job = Box<dyn FnOnce(Node) -> LocalBoxFuture<'static, ()>>;
type Application = Rc<dyn Fn(Config) -> Builder>;

/// Nodes are numbered from 0, and named `a`, `b`, `c` and so on.
pub(crate) struct Cluster {
    sim: turmoil::Sim<'static>,
    rng: fastrand::Rng,
    founders: usize,
    application: Application,
    hosts: Vec<Rc<RefCell<Host>>>,
}

#[derive(Default)]
struct Host {
    disk: SimDisk,
    jobs: Option<mpsc::UnboundedSender<Job>>,
    failure: Option<Error>,
}

/// The result of work on a node, once there is one.
pub(crate) struct Task<T>(Rc<RefCell<Option<T>>>);

impl<T> Task<T> {
    pub(crate) fn is_done(&self) -> bool {
        self.0.borrow().is_some()
    }
}

pub(crate) fn name(node: usize) -> NodeName {
    char::from(b'a' + node as u8).to_string().parse().expect("a letter is a name")
}

pub(crate) fn number(name: &NodeName) -> usize {
    (name.as_str().as_bytes()[0] - b'a').into()
}

fn ip(node: usize) -> IpAddr {
    Ipv4Addr::new(192, 168, 0, node as u8 + 1).into()
}

impl Cluster {
    /// No node runs yet. The first `founders` that are added are everyone's seeds.
    pub(crate) fn empty(
        seed: u64,
        founders: usize,
        application: impl Fn(Config) -> Builder + 'static,
    ) -> Self {
        let sim = turmoil::Builder::new()
            .rng_seed(seed)
            .simulation_duration(Duration::MAX)
            .max_message_latency(Duration::from_millis(5))
            .tcp_capacity(1024)
            .udp_capacity(1024)
            .build();
        let (rng, application) = (fastrand::Rng::with_seed(seed), Rc::new(application));
        Self { sim, rng, founders, application, hosts: Vec::new() }
    }

    /// A settled cluster of `nodes`.
    pub(crate) fn new(
        seed: u64,
        nodes: usize,
        application: impl Fn(Config) -> Builder + 'static,
    ) -> Self {
        let mut cluster = Self::empty(seed, nodes, application);
        (0..nodes).for_each(|_| _ = cluster.add());
        cluster.settle();
        cluster
    }

    pub(crate) fn add(&mut self) -> usize {
        let (node, host) = (self.hosts.len(), Rc::new(RefCell::new(Host::default())));
        self.hosts.push(host.clone());
        let mut config = Config::default();
        config.cluster.seeds =
            (0..self.founders).map(|seed| SocketAddr::new(ip(seed), PORT).to_string()).collect();
        config.cluster.bootstrap_expect = self.founders;
        (config.node.name, config.node.listen) = (name(node), SocketAddr::new(ip(node), PORT));
        let (application, seeds) = (self.application.clone(), RefCell::new(self.rng.fork()));
        self.sim.host(ip(node), move || {
            let (host, builder, seed) =
                (host.clone(), application(config.clone()), seeds.borrow_mut().u64(..));
            async move {
                let failure = run_host(&host, builder, seed).await.err();
                let mut host = host.borrow_mut();
                (host.jobs, host.failure) = (None, failure);
                Ok(())
            }
        });
        node
    }

    pub(crate) fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.rng
    }

    pub(crate) fn now(&self) -> Duration {
        self.sim.elapsed()
    }

    pub(crate) fn disk(&self, node: usize) -> SimDisk {
        self.hosts[node].borrow().disk.clone()
    }

    pub(crate) fn running(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&node| self.hosts[node].borrow().jobs.is_some()).collect()
    }

    /// Loses the process, and some of what the disk had not synced.
    pub(crate) fn crash(&mut self, node: usize) {
        self.sim.crash(ip(node));
        self.hosts[node].borrow_mut().jobs = None;
        self.disk(node).crash();
    }

    pub(crate) fn restart(&mut self, node: usize) {
        self.hosts[node].borrow_mut().jobs = None;
        self.sim.bounce(ip(node));
    }

    /// A graceful stop, to its end.
    pub(crate) fn stop(&mut self, node: usize) {
        self.spawn(node, async |node| node.shutdown().await);
        self.step_until("the node stops", |cluster| !cluster.running().contains(&node));
    }

    pub(crate) fn cut(&mut self, one: usize, other: usize) {
        self.sim.partition(ip(one), ip(other));
    }

    /// Sets the time that each message takes between two nodes.
    pub(crate) fn delay(&mut self, one: usize, other: usize, latency: Duration) {
        self.sim.set_link_latency(ip(one), ip(other), latency);
    }

    pub(crate) fn isolate(&mut self, node: usize) {
        (0..self.hosts.len())
            .filter(|&other| other != node)
            .for_each(|other| self.cut(node, other));
    }

    pub(crate) fn heal(&mut self) {
        for one in 0..self.hosts.len() {
            (0..one).for_each(|other| self.sim.repair(ip(one), ip(other)));
        }
    }

    /// Starts `work` on a node, once that is running.
    pub(crate) fn spawn<T: 'static>(
        &mut self,
        node: usize,
        work: impl AsyncFnOnce(Node) -> T + 'static,
    ) -> Task<T> {
        self.step_until("the node runs", |cluster| cluster.running().contains(&node));
        let task = Task(Rc::default());
        let result = task.0.clone();
        let job: Job = Box::new(|node| {
            async move { drop(result.replace(Some(work(node).await))) }.boxed_local()
        });
        let _ = self.hosts[node].borrow().jobs.as_ref().expect("it runs").send(job);
        task
    }

    pub(crate) fn join<T>(&mut self, task: Task<T>) -> T {
        self.step_until("the task ends", |_| task.is_done());
        task.0.take().expect("it is done")
    }

    pub(crate) fn on<T: 'static>(
        &mut self,
        node: usize,
        work: impl AsyncFnOnce(Node) -> T + 'static,
    ) -> T {
        let task = self.spawn(node, work);
        self.join(task)
    }

    pub(crate) fn status(&mut self, node: usize) -> ClusterStatus {
        self.on(node, async |node| node.cluster_status().await)
    }

    pub(crate) fn run_for(&mut self, span: Duration) {
        let end = self.now() + span;
        while self.now() < end {
            self.step();
        }
    }

    /// Looks ten times a second.
    pub(crate) fn wait(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now() + PATIENCE;
        while !condition(self) {
            if self.now() >= deadline {
                let status = self.running().first().map(|&node| self.status(node));
                panic!("gave up waiting until {what}: {status:?}");
            }
            self.run_for(Duration::from_millis(100));
        }
    }

    /// Waits until every node is up and every shard is where the ring and the pins want it.
    pub(crate) fn settle(&mut self) {
        self.run_for(Duration::from_millis(100));
        self.wait("the cluster settles", |cluster| {
            let running = cluster.running();
            !running.is_empty()
                && running.iter().all(|&node| cluster.is_settled(node, running.len()))
        });
    }

    fn is_settled(&mut self, node: usize, nodes: usize) -> bool {
        let status = self.status(node);
        let ideal = self.on(node, async |node| node.shards().roster().map(|roster| roster.ideal()));
        let is_placed = |(shard, mut ideal): (&crate::ShardStatus, Vec<NodeName>)| {
            let leader = ideal.first().cloned();
            ideal.sort();
            (&shard.leader, &shard.replicas) == (&leader, &ideal)
        };
        status.node_count == nodes
            && status.all_connected
            && status.nodes.iter().all(|node| node.state == NodeState::Up)
            && ideal.is_some_and(|ideal| status.shards.iter().zip(ideal).all(is_placed))
    }

    /// Waits for a node to stop by itself. Any other failure of a node fails the test.
    pub(crate) fn failure(&mut self, node: usize) -> Error {
        let deadline = self.now() + PATIENCE;
        loop {
            if let Some(error) = self.hosts[node].borrow_mut().failure.take() {
                return error;
            }
            assert!(self.now() < deadline, "node {} does not fail", name(node));
            self.step();
        }
    }

    fn step_until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        let deadline = self.now() + PATIENCE;
        while !condition(self) {
            assert!(self.now() < deadline, "gave up waiting until {what}");
            self.step();
        }
    }

    fn step(&mut self) {
        for (node, host) in self.hosts.iter().enumerate() {
            if let Some(error) = &host.borrow().failure {
                panic!("node {} failed at {:?}: {error}", name(node), self.now());
            }
        }
        self.sim.step().expect("no host's task fails");
    }
}

async fn run_host(host: &RefCell<Host>, builder: Builder, seed: u64) -> Result<(), Error> {
    let disk = host.borrow().disk.clone();
    let node = builder
        .start_in(Arc::new(Simulated::new(seed)), Box::new(move |env| Ok(disk.open(env))))
        .await?;
    let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
    host.borrow_mut().jobs = Some(jobs);
    let mut tasks = tokio::task::JoinSet::new();
    loop {
        tokio::select! {
            biased;
            outcome = node.stopped() => return outcome,
            Some(job) = queue.recv() => drop(tasks.spawn_local(job(node.clone()))),
            Some(task) = tasks.join_next() => task.map_err(|panic| Error::Broken(panic.to_string()))?,
        }
    }
}
