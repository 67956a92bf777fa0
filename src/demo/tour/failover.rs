//! A node dies without a word, and a new one takes its place. No cached value is lost.

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{Audience, Error, Progress, Tour, leads, leads_text};
use crate::{Node, NodeName};

const KEYS: usize = 300;

fn entries() -> impl Iterator<Item = (String, String)> {
    (1..=KEYS).map(|number| (format!("key-{number}"), format!("value-{number}")))
}

/// Asks for all keys at once. Each call waits through a failover by itself.
async fn read_all(node: &Node) -> Result<usize, Error> {
    let reads = entries().map(async |(key, value)| match node.cache().get(&key).await? {
        Some(entry) if entry.value == value => Ok::<_, Error>(()),
        other => Err(format!("{key} should be {value:?}, and is {other:?}").into()),
    });
    Ok(try_join_all(reads).await?.len())
}

impl<A: Audience> Tour<A> {
    pub(super) async fn lose_node(&mut self) -> Result<String, Error> {
        let node = self.cluster.oldest();
        let writes = entries().map(async |(key, value)| node.cache().set(&key, value, None).await);
        let written = try_join_all(writes).await?.len();
        self.copied().await?;
        self.audience.event(&format!("{written} keys are written, and every node has a copy"));

        let cluster = self.settled().await?;
        let busiest = leads(&cluster).into_iter().max_by_key(|&(_, leads)| leads);
        let (victim, led) = busiest.ok_or("no node leads a shard")?;
        let died = Instant::now();
        self.cluster.kill(victim).await?;
        self.audience.event(&format!("node {victim} is dead; it led {led} shards"));
        let answered = read_all(&self.cluster.oldest()).await?;
        Ok(format!(
            "{answered} of {written} keys answered {:.2} s after {victim} died",
            died.elapsed().as_secs_f64()
        ))
    }

    pub(super) async fn replace_node(&mut self) -> Result<String, Error> {
        let new = self.add_node().await?;
        let name = new.name();
        let running: Vec<NodeName> = self.addresses().map(|(name, _)| name.clone()).collect();
        self.until("the new node to get its replicas", async |node| {
            let shards = node.cluster_status().await.shards;
            let held = shards.iter().filter(|shard| shard.replicas.contains(name)).count();
            match shards.iter().all(|shard| shard.replicas == running) {
                true => Progress::Break(()),
                false => {
                    Progress::Continue(format!("{name} has {held} of {} replicas", shards.len()))
                }
            }
        })
        .await?;
        self.copied().await?;
        let cluster = self.settled().await?;
        let answered = read_all(&new).await?;
        let held = cluster.shards.iter().filter(|shard| shard.replicas.contains(name)).count();
        Ok(format!(
            "{name} has {held} replicas and {answered} keys; leads: {}",
            leads_text(&cluster)
        ))
    }

    /// The cache is copied in the background, and a crash may undo what has not been.
    async fn copied(&mut self) -> Result<(), Error> {
        self.until("every node to have every key", async |node| {
            let nodes = node.cluster_status().await.nodes;
            match nodes.iter().find(|node| node.cache.entries < KEYS) {
                Some(it) => {
                    Progress::Continue(format!("{} has {} keys", it.name, it.cache.entries))
                }
                None => Progress::Break(()),
            }
        })
        .await
    }
}
