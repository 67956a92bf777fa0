//! Whole nodes in a simulated world, driven step by step from a synchronous test.

use std::{fmt, time::Duration};

use super::{
    Probe,
    names::node_name,
    panics,
    scenario::Topology,
    world::{FolderCopy, LinkFault, Task, World},
};
use crate::{
    cluster::{ClusterStatus, NodeState, ShardStatus},
    collections::VecSet,
    config::Config,
    ids::NodeName,
    node::{Builder, Error, Node},
};

/// Virtual time after which a wait counts as a hang.
const WAIT_MAX: Duration = Duration::from_secs(120);

/// A cluster of real nodes on virtual time, all on the caller's thread. Use it from a plain
/// `#[test]`, outside any tokio runtime.
///
/// Nodes are numbered from 0, and named `a`, `b`, `c` and so on. Time passes only within calls to
/// the cluster. A call panics, and so fails the test, if it has waited for two virtual minutes,
/// if work on a node has panicked, or if a node has failed. So does dropping the cluster, after a
/// panic that a supervisor or tokio caught and that [`Cluster::panics`] has not taken.
pub struct Cluster {
    pub(crate) world: World,
}

impl Cluster {
    /// A settled cluster of `nodes`. At every start of a node, `application` is given that node's
    /// configuration. The seed decides latencies, ids and what a crash loses.
    pub fn new(seed: u64, nodes: usize, application: impl Fn(Config) -> Builder + 'static) -> Self {
        let mut cluster = Self::empty(seed, nodes, application);
        for _ in 0..nodes {
            cluster.add();
        }
        cluster.settle();
        cluster
    }

    /// No node runs yet. The first `founders` that are added are everyone's seeds.
    pub(crate) fn empty(
        seed: u64,
        founders: usize,
        application: impl Fn(Config) -> Builder + 'static,
    ) -> Self {
        #[cfg(test)]
        super::entropy::seed_thread(seed);
        let topology = Topology { nodes: founders, ..Topology::default() };
        Self { world: World::new(seed, topology, Config::default(), application) }
    }

    /// Starts one more node, and returns its number. There can be 250.
    pub fn add(&mut self) -> usize {
        assert!(self.world.hosts.len() < 250, "a simulated cluster has at most 250 nodes");
        self.world.add()
    }

    /// The name of the node with this number.
    pub fn name(&self, node: usize) -> NodeName {
        node_name(node)
    }

    /// The virtual time since the first node started.
    pub fn now(&self) -> Duration {
        self.world.now
    }

    /// The nodes that have started, and not ended.
    pub fn running(&self) -> Vec<usize> {
        self.world.running()
    }

    /// Kills the process, and loses some of what its disk had not synced.
    pub fn crash(&mut self, node: usize) {
        self.world.hosts[node].crash();
    }

    /// Starts a node again, on the disk that it had. If it is running, it is killed first.
    pub fn restart(&mut self, node: usize) {
        self.world.start(node);
    }

    /// A graceful stop, to its end.
    pub fn shutdown(&mut self, node: usize) {
        self.spawn(node, async |node| node.shutdown().await);
        self.step_until("the node stops", |cluster| !cluster.world.hosts[node].is_alive());
    }

    /// Crashes the node, and empties its disk.
    pub fn wipe(&mut self, node: usize) {
        self.crash(node);
        self.world.hosts[node].disk.wipe();
    }

    /// Freezes the process. Its clocks run on, and what is sent to it waits.
    pub fn pause(&mut self, node: usize) {
        self.world.hosts[node].paused = true;
    }

    /// Ends a pause.
    pub fn resume(&mut self, node: usize) {
        self.world.hosts[node].paused = false;
    }

    /// Copies the node's data folder, as a snapshot of its disk would. The node may be running.
    pub fn copy_folder(&mut self, node: usize) -> FolderCopy {
        self.world.hosts[node].disk.copy()
    }

    /// Crashes the node, and puts `copy` in the place of its data folder.
    pub fn roll_back(&mut self, node: usize, copy: &FolderCopy) {
        self.crash(node);
        self.world.hosts[node].disk.roll_back(copy);
    }

    /// Makes a `share`, from 0 to 1, of the node's stored records unreadable. It finds that out
    /// when it reads one, or within 10 s by its background check. It then [fails](Self::failure),
    /// and is rebuilt from its peers after a [restart](Self::restart).
    pub fn damage_disk(&mut self, node: usize, share: f64) {
        self.world.hosts[node].disk.damage(share);
    }

    /// No write or sync of the node ends until [`Cluster::release_disk`], even after a restart.
    pub fn hang_disk(&mut self, node: usize) {
        self.world.hosts[node].disk.set_hung(true);
    }

    /// Ends a hang of the node's disk.
    pub fn release_disk(&mut self, node: usize) {
        self.world.hosts[node].disk.set_hung(false);
    }

    /// Sets the time that each read of the node's store takes. It starts at zero. A read by an
    /// actor holds up that actor's scheduler; any other holds up the whole node, Raft included.
    pub fn slow_reads(&mut self, node: usize, latency: Duration) {
        self.world.hosts[node].disk.set_read_latency(latency);
    }

    /// Cuts the link between two nodes, both ways.
    pub fn cut(&mut self, one: usize, other: usize) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    /// Loses all that `from` sends to `to`.
    pub fn cut_one_way(&mut self, from: usize, to: usize) {
        let cut = LinkFault { loss: 1.0, ..LinkFault::default() };
        self.world.network.lock().link_faults.insert((from, to), cut);
    }

    /// Sets the time that a packet takes between two nodes, each way. It starts at 1 ms.
    pub fn delay(&mut self, one: usize, other: usize, latency: Duration) {
        self.world.network.lock().set_latency(one, other, latency);
    }

    /// Cuts all of a node's links.
    pub fn isolate(&mut self, node: usize) {
        let others = (0..self.world.hosts.len()).filter(|&other| other != node);
        others.for_each(|other| self.cut(node, other));
    }

    /// Mends every link.
    pub fn heal(&mut self) {
        self.world.network.lock().link_faults.clear();
    }

    /// Starts `work` on a node, once that is running. It dies with the node.
    pub fn spawn<T: 'static>(
        &mut self,
        node: usize,
        work: impl AsyncFnOnce(Node) -> T + 'static,
    ) -> Task<T> {
        self.step_until("the node runs", |cluster| cluster.world.hosts[node].is_running());
        self.world.hosts[node].spawn(work)
    }

    /// Lets time pass until the task has its result.
    pub fn join<T>(&mut self, task: Task<T>) -> T {
        self.step_until("the task ends", |_| task.is_done());
        task.into_result().expect("it is done")
    }

    /// Runs `work` on a node, to its end.
    pub fn on<T: 'static>(
        &mut self,
        node: usize,
        work: impl AsyncFnOnce(Node) -> T + 'static,
    ) -> T {
        let task = self.spawn(node, work);
        self.join(task)
    }

    /// The cluster as `node` sees it.
    pub fn status(&mut self, node: usize) -> ClusterStatus {
        self.on(node, async |node| node.cluster_status().await)
    }

    /// Lets time pass.
    pub fn run_for(&mut self, span: Duration) {
        let end = self.now() + span;
        while self.now() < end {
            self.step();
        }
    }

    /// Lets time pass until `condition` holds. It looks ten times a second.
    pub fn wait(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now() + WAIT_MAX;
        while !condition(self) {
            if self.now() >= deadline {
                let status = self.running().first().map(|&node| self.status(node));
                panic!("gave up waiting until {what}: {status:?}");
            }
            self.run_for(Duration::from_millis(100));
        }
    }

    /// Lets time pass until the probe has a value, and takes the oldest.
    pub fn expect<T>(&mut self, probe: &Probe<T>) -> T {
        let mut value = None;
        self.step_until("the probe has a value", |_| {
            value = probe.take();
            value.is_some()
        });
        value.expect("the wait has ended")
    }

    /// Waits until every node is up and every shard is where the ring and the pins want it.
    pub fn settle(&mut self) {
        self.run_for(Duration::from_millis(100));
        self.wait("the cluster settles", |cluster| {
            let running = cluster.running();
            !running.is_empty()
                && running.iter().all(|&node| cluster.is_settled(node, running.len()))
        });
    }

    /// Takes the messages of the panics on this thread, those that a supervisor caught included.
    pub fn panics(&mut self) -> Vec<String> {
        panics::take()
    }

    /// Waits for a node to stop by itself, and says why it did.
    pub fn failure(&mut self, node: usize) -> Error {
        self.step_until(&format!("node {} fails", node_name(node)), |cluster| {
            matches!(cluster.world.hosts[node].outcome, Some(Err(_)))
        });
        self.world.hosts[node].outcome.take().and_then(Result::err).expect("the wait has ended")
    }

    fn is_settled(&mut self, node: usize, nodes: usize) -> bool {
        let status = self.status(node);
        let ideal = self.on(node, async |node| node.shards().roster().map(|roster| roster.ideal()));
        let is_placed = |(shard, ideal): (&ShardStatus, Vec<NodeName>)| {
            shard.leader.as_ref() == ideal.first() && shard.replicas == *VecSet::from_iter(ideal)
        };
        status.node_count + status.clients.len() == nodes
            && status.all_connected
            && status.nodes.iter().chain(&status.clients).all(|node| node.state == NodeState::Up)
            && ideal.is_some_and(|ideal| status.shards.iter().zip(ideal).all(is_placed))
    }

    fn step_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let deadline = self.now() + WAIT_MAX;
        while !condition(self) {
            assert!(self.now() < deadline, "gave up waiting until {what}");
            self.step();
        }
    }

    fn step(&mut self) {
        for (node, host) in self.world.hosts.iter().enumerate() {
            if let Some(Err(error)) = &host.outcome {
                panic!("node {} failed at {:?}: {error}", node_name(node), self.now());
            }
        }
        self.world.step();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let unexpected = panics::take();
        assert!(
            unexpected.is_empty() || std::thread::panicking(),
            "there were panics that the test did not take with `Cluster::panics`: {unexpected:#?}"
        );
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster")
            .field("now", &self.now())
            .field("running", &self.running())
            .finish()
    }
}
