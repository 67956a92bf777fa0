//! The tour. Each step loads or breaks a real cluster, waits until it has answered as promised,
//! and reports only what the cluster said.

mod callers;
mod failover;
mod skew;
mod stage;
mod surge;

use std::{collections::BTreeMap, io, net::SocketAddr, ops::ControlFlow, time::Duration};

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::stage::Stage;
use crate::{
    Node, NodeName,
    architect::Outcome,
    cluster::{ClusterStatus, NodeState},
};

/// Several times what the slowest wait takes on an idle machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Fast enough to look live.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

const STEPS: usize = 5;

/// Whoever watches the tour.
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

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Either what was waited for, or how things stand.
type Look<T> = ControlFlow<T, String>;

pub(crate) struct Tour<A> {
    stage: Stage,
    audience: A,
    /// The tour is not just dropped, since a node that is starting would outlive its folder.
    interrupted: CancellationToken,
    steps: Vec<Step>,
    /// The architects' decisions that the audience has heard of.
    told: Vec<(NodeName, u64, String)>,
}

impl<A: Audience> Tour<A> {
    pub(crate) fn new(audience: A, interrupted: CancellationToken) -> io::Result<Self> {
        Ok(Self {
            stage: Stage::new()?,
            audience,
            interrupted,
            steps: Vec::new(),
            told: Vec::new(),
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
        self.stage.addresses()
    }

    /// Stops the nodes and removes their folders.
    pub(crate) async fn close(self) -> Result<(), Error> {
        self.stage.close().await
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
        let (node, http) = self.stage.add().await?;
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
                true if is_fair => Look::Break(cluster),
                true => Look::Continue(format!("leads are evening out: {}", leads_text(&cluster))),
                false => Look::Continue(format!("{up} nodes are up, and {led} shards are served")),
            }
        })
        .await
    }

    /// Looks through the oldest running node until `look` is content, and passes on what the
    /// architects do meanwhile.
    async fn until<T>(
        &mut self,
        goal: &str,
        mut look: impl AsyncFnMut(&Node) -> Look<T>,
    ) -> Result<T, Error> {
        let node = self.stage.oldest();
        let deadline = Instant::now() + PATIENCE;
        loop {
            self.stage.check()?;
            let looked = self.interrupted.run_until_cancelled(look(&node)).await;
            self.tell_decisions(&node).await;
            match looked.ok_or("it was interrupted")? {
                Look::Break(found) => return Ok(found),
                Look::Continue(state) if Instant::now() >= deadline => {
                    return Err(format!("waited {PATIENCE:?} for {goal}; {state}").into());
                }
                Look::Continue(state) => self.audience.progress(&state),
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    async fn tell_decisions(&mut self, node: &Node) {
        let decisions = node.decisions().await.into_iter();
        for decision in decisions.filter(|it| it.outcome != Outcome::Rejected) {
            let identity = (decision.node.clone(), decision.time_ms, decision.target.clone());
            if !self.told.contains(&identity) {
                self.audience.event(&format!("architect of {}: {decision}", decision.node));
                self.told.push(identity);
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
