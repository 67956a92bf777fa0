//! Looks at the nodes from outside: their metrics, their views and their architects' decisions.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::api::Api;
use crate::{
    architect::Decision,
    collections::VecMap,
    ids::NodeName,
    sim::{
        history::{NodeSample, Survey},
        names::node_name,
    },
};

/// Four samples to a failover, and fewer in a run so long that it would have over `SAMPLES_MAX`.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLES_MAX: u32 = 2000;

/// A node keeps its decisions in memory, so those of its last second may die with it.
const DECISIONS_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Observer {
    /// Not the clients' own, so that their backlog hides no node.
    pub(super) api: Api,
    pub(super) samples: Mutex<Vec<(Duration, Vec<NodeSample>)>>,
    /// By time, node, target and summary; each as it was last seen.
    decisions: Mutex<VecMap<(u64, NodeName, String, String), Decision>>,
}

impl Observer {
    pub(super) fn new(api: Api) -> Self {
        Self { api, samples: Mutex::default(), decisions: Mutex::default() }
    }

    /// Never returns.
    pub(super) async fn watch(self: Arc<Self>, nodes: usize, start: Instant, duration: Duration) {
        let ticks = |period| {
            let mut ticks = interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        };
        let sampling = async {
            let period = SAMPLE_INTERVAL.max(duration / SAMPLES_MAX);
            let mut ticks = ticks(period);
            loop {
                let at = ticks.tick().await.saturating_duration_since(start);
                let seen =
                    join_all((0..nodes).map(|node| timeout(period, self.sample(node)))).await;
                self.samples.lock().push((at, seen.into_iter().flatten().flatten().collect()));
            }
        };
        let collecting = async {
            let mut ticks = ticks(DECISIONS_INTERVAL);
            // Any node tells the decisions of all that it reaches.
            for node in (0..nodes).cycle() {
                ticks.tick().await;
                self.collect(node).await;
            }
        };
        tokio::join!(sampling, collecting);
    }

    pub(super) async fn collect(&self, node: usize) {
        let seen: Option<Vec<Decision>> = self.api.json(node, "/v1/scaling/decisions").await;
        let keyed = seen
            .into_iter()
            .flatten()
            .map(|it| ((it.time_ms, it.node.clone(), it.target.clone(), it.summary.clone()), it));
        self.decisions.lock().extend(keyed);
    }

    /// Those since `start`, in the run's time.
    pub(super) fn decisions(&self, start: Instant) -> Vec<Decision> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let origin = now.saturating_sub(start.elapsed()).as_millis() as u64;
        let shifted = |decision: &Decision| {
            Some(Decision { time_ms: decision.time_ms.checked_sub(origin)?, ..decision.clone() })
        };
        self.decisions.lock().values().filter_map(shifted).collect()
    }

    pub(super) async fn survey(&self, members: &[usize], start: Instant) -> Survey {
        let view = async |&node| Some((node_name(node), self.api.json(node, "/v1/cluster").await?));
        let views = join_all(members.iter().map(view)).await.into_iter().flatten().collect();
        let members = members.iter().copied().map(node_name).collect();
        Survey { at: start.elapsed(), members, views, ideal: None }
    }

    async fn sample(&self, node: usize) -> Option<NodeSample> {
        let metrics = self.api.get(node, "/metrics?queues=false").await?;
        let metrics = String::from_utf8_lossy(&metrics);
        let sum = |name: &str| {
            let series = metrics.lines().filter(|line| line.split([' ', '{']).next() == Some(name));
            series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>()
        };
        Some(NodeSample {
            name: node_name(node),
            leads: sum("greenroom_shards_led") as usize,
            workers: sum("greenroom_pool_workers") as usize,
            mailbox_depth: sum("greenroom_mailbox_depth") as usize,
        })
    }
}
