//! The tour. Each step loads or breaks a real cluster, waits until it has answered as promised,
//! and reports only what the cluster said.

mod callers;
mod cluster;
mod failover;
mod skew;
mod surge;

use std::{collections::BTreeMap, io, net::SocketAddr, ops::ControlFlow, time::Duration};

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::cluster::{Error, LocalCluster, WAIT_MAX};
use crate::{
    Node, NodeName,
    architect::Outcome,
    cluster::{ClusterStatus, NodeState},
};

/// Fast enough to look live.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

const STEPS: usize = 5;

/// Shows the tour to whoever watches it.
pub(crate) trait Audience {
    fn begin(&mut self, number: usize, of: usize, title: &str);

    /// Something that happened.
    fn event(&mut self, text: &str);

    /// How things stand, many times a second.
    fn progress(&mut self, text: &str);

    /// The last progress no longer holds.
    fn clear(&mut self);
}

/// A step that has passed.
pub(crate) struct Step {
    pub(crate) title: &'static str,
    pub(crate) took: Duration,
    pub(crate) observed: String,
}

/// Either what was waited for, or how things stand.
type Progress<T> = ControlFlow<T, String>;

pub(crate) struct Tour<A> {
    cluster: LocalCluster,
    audience: A,
    /// Ends the tour early. Just dropping it would let a node that is starting outlive its folder.
    interrupted: CancellationToken,
    steps: Vec<Step>,
    /// The architects' decisions that the audience has heard of.
    shown_decisions: Vec<(NodeName, u64, String)>,
}

impl<A: Audience> Tour<A> {
    pub(crate) fn new(audience: A, interrupted: CancellationToken) -> io::Result<Self> {
        Ok(Self {
            cluster: LocalCluster::new()?,
            audience,
            interrupted,
            steps: Vec::new(),
            shown_decisions: Vec::new(),
        })
    }

    /// Stops at the first step that fails.
    pub(crate) async fn play(&mut self) -> Result<Vec<Step>, String> {
        self.step("Three nodes form a cluster", Self::found).await?;
        self.step("A surge multiplies workers", Self::surge).await?;
        self.step("Skewed keys move shards", Self::skew).await?;
        self.step("A node dies; every key answers", Self::lose_node).await?;
        self.step("A new node gets its replicas", Self::replace_node).await?;
        Ok(std::mem::take(&mut self.steps))
    }

    /// Where the running nodes answer HTTP.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = (&NodeName, SocketAddr)> {
        self.cluster.addresses()
    }

    /// Stops the nodes and removes their folders.
    pub(crate) async fn close(self) -> Result<(), Error> {
        self.cluster.close().await
    }

    async fn step(
        &mut self,
        title: &'static str,
        play: impl AsyncFnOnce(&mut Self) -> Result<String, Error>,
    ) -> Result<(), String> {
        self.audience.begin(self.steps.len() + 1, STEPS, title);
        let start = Instant::now();
        let observed = play(self).await;
        self.audience.clear();
        let observed = observed.map_err(|why| format!("the step {title:?} did not pass: {why}"))?;
        self.steps.push(Step { title, took: start.elapsed(), observed });
        Ok(())
    }

    async fn found(&mut self) -> Result<String, Error> {
        for _ in 0..3 {
            self.add_node().await?;
        }
        let cluster = self.settled().await?;
        Ok(format!("{} shards; leads: {}", cluster.shards.len(), leads_text(&cluster)))
    }

    async fn add_node(&mut self) -> Result<Node, Error> {
        let (node, http) = self.cluster.add().await?;
        let name = node.name();
        let peers = node.address();
        self.audience.event(&format!("node {name} listens on {peers} and http://{http}"));
        Ok(node)
    }

    /// Waits until every node is up, every shard has a leader and all its replicas, and no node
    /// leads more than 1.3 times its share.
    async fn settled(&mut self) -> Result<ClusterStatus, Error> {
        self.until("the cluster to settle", async |node| {
            let cluster = node.cluster_status().await;
            let up = cluster.nodes.iter().filter(|it| it.state == NodeState::Up).count();
            let whole = cluster.shards.iter().filter(|it| it.replicas.len() == up);
            let led = whole.filter(|it| it.leader.is_some()).count();
            let is_fair = leads(&cluster).values().all(|leads| leads * up * 10 <= led * 13);
            match up == cluster.node_count && led > 0 && led == cluster.shards.len() {
                true if is_fair => Progress::Break(cluster),
                true => {
                    Progress::Continue(format!("leads are evening out: {}", leads_text(&cluster)))
                }
                false => {
                    Progress::Continue(format!("{up} nodes are up, and {led} shards are served"))
                }
            }
        })
        .await
    }

    /// Looks through the oldest running node until `look` is content, and passes on what the
    /// architects do meanwhile.
    async fn until<T>(
        &mut self,
        goal: &str,
        mut look: impl AsyncFnMut(&Node) -> Progress<T>,
    ) -> Result<T, Error> {
        let node = self.cluster.oldest();
        let deadline = Instant::now() + WAIT_MAX;
        loop {
            self.cluster.check()?;
            let looked = self.interrupted.run_until_cancelled(look(&node)).await;
            self.show_decisions(&node).await;
            match looked.ok_or("it was interrupted")? {
                Progress::Break(found) => return Ok(found),
                Progress::Continue(state) if Instant::now() >= deadline => {
                    return Err(format!("waited {WAIT_MAX:?} for {goal}; {state}").into());
                }
                Progress::Continue(state) => self.audience.progress(&state),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn show_decisions(&mut self, node: &Node) {
        let decisions = node.decisions().await.into_iter();
        for decision in decisions.filter(|it| it.outcome != Outcome::Rejected) {
            let identity = (decision.node.clone(), decision.time_ms, decision.target.clone());
            if !self.shown_decisions.contains(&identity) {
                self.audience.event(&format!("architect of {}: {decision}", decision.node));
                self.shown_decisions.push(identity);
            }
        }
    }
}

fn leads(cluster: &ClusterStatus) -> BTreeMap<&NodeName, usize> {
    let mut leads = BTreeMap::new();
    for leader in cluster.shards.iter().filter_map(|shard| shard.leader.as_ref()) {
        *leads.entry(leader).or_default() += 1;
    }
    leads
}

fn leads_text(cluster: &ClusterStatus) -> String {
    let each = leads(cluster).into_iter().map(|(node, count)| format!("{node} {count}"));
    each.collect::<Vec<_>>().join(", ")
}
