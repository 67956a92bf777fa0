//! Takes one cut through all shards, and reads it out as an archive.
//!
//! Every shard is pinned at a time when all are on hold. So a message that its receiver's view
//! shows is in its sender's view too, and one that the sender's view has dropped was received.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    ArchiveError,
    cut::{Answer, HOLD_LEASES, Order, Step, VIEW_LIFE},
    format::{Encoder, Frame, Header},
};
use crate::{
    ids::{NodeName, ShardId},
    shard::{Roster, Shards},
    transport::CallError,
};

/// Outlasts a few failovers, and ends before a command stops waiting for its answer.
const PATIENCE: Duration = Duration::from_secs(20);

/// Lets messages flow between two attempts.
const RETRY: Duration = Duration::from_millis(200);

/// For one part, which may wait for a busy disk.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// For a word that needs no disk, and whose loss is made up for.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Backup {
    cut: Cut,
    encoder: Encoder,
    next: Next,
    renewed: Instant,
    /// When the bytes read so far are paid for.
    due: Instant,
}

enum Next {
    Header(Header),
    Part(ShardId, Bytes),
    End,
    Nothing,
}

/// One attempt's holds and views, on all nodes.
struct Cut {
    shards: Shards,
    id: u64,
    /// By shard.
    leaders: Vec<NodeName>,
}

impl Shards {
    pub(crate) async fn backup(&self) -> Result<Backup, ArchiveError> {
        let deadline = Instant::now() + PATIENCE;
        let (cut, roster) = loop {
            match self.cut_with_roster().await {
                Ok(taken) => break taken,
                Err(_) if Instant::now() < deadline => sleep(RETRY).await,
                Err(cause) => {
                    return Err(ArchiveError::Unavailable(format!(
                        "a backup needs a leader for every shard at once, and for {PATIENCE:?} \
                         there was no such moment: {cause}"
                    )));
                }
            }
        };
        let name = self.0.transport.identity().cluster_name.clone();
        let next = Next::Header(Header::new(&roster, name, None, &*self.0.context.env));
        let now = Instant::now();
        Ok(Backup { cut, encoder: Encoder::default(), next, renewed: now, due: now })
    }

    async fn cut_with_roster(&self) -> Result<(Cut, Arc<Roster>), String> {
        let roster = self.roster().ok_or("this node is no member yet")?;
        let cut = Cut::take(self, &roster).await?;
        // Asked for after the cut, so that it has every format that the cut may hold.
        let roster = self.newest_roster(&cut.leaders).await?;
        Ok((cut, roster))
    }
}

impl Backup {
    /// Changes nothing before its last wait, so it can be cancelled or tried again.
    pub(crate) async fn chunk(&mut self) -> Result<Option<Bytes>, ArchiveError> {
        let (frames, next) = match &self.next {
            Next::Header(header) => {
                (vec![Frame::Header(header.clone())], Next::Part(ShardId(0), Bytes::new()))
            }
            Next::Part(shard, from) => self.part(*shard, from.clone()).await?,
            Next::End => {
                self.cut.tell_all(Step::Forget).await;
                (vec![Frame::End], Next::Nothing)
            }
            Next::Nothing => return Ok(None),
        };
        self.next = next;
        let bytes = frames.iter().map(|it| self.encoder.encode(it)).collect::<Vec<_>>().concat();
        let seconds = bytes.len() as f64 / self.cut.shards.0.config.snapshot_rate as f64;
        self.due = Instant::now() + Duration::from_secs_f64(seconds);
        Ok(Some(bytes.into()))
    }

    async fn part(
        &mut self,
        shard: ShardId,
        from: Bytes,
    ) -> Result<(Vec<Frame>, Next), ArchiveError> {
        let leader = &self.cut.leaders[shard.index()];
        loop {
            if self.renewed.elapsed() >= VIEW_LIFE / 6 {
                self.cut.tell_all(Step::Renew).await;
                self.renewed = Instant::now();
            }
            if Instant::now() >= self.due {
                break;
            }
            sleep_until(self.due.min(self.renewed + VIEW_LIFE / 6)).await;
        }
        let deadline = Instant::now() + PATIENCE;
        let cause = loop {
            match self.cut.ask(leader, Step::Read(shard, from.clone()), READ_TIMEOUT).await {
                Ok(Ok(Answer::Part(head, pairs, next))) => {
                    let head = from.is_empty().then_some(Frame::Shard(head));
                    let next = match next {
                        Some(key) => Next::Part(shard, key),
                        None if shard.index() + 1 == self.cut.leaders.len() => Next::End,
                        None => Next::Part(ShardId(shard.0 + 1), Bytes::new()),
                    };
                    return Ok((head.into_iter().chain([Frame::Pairs(pairs)]).collect(), next));
                }
                Ok(Ok(Answer::Done)) => break "it sent no data".into(),
                Ok(Err(cause)) => break cause,
                Err(_) if Instant::now() < deadline => sleep(RETRY).await,
                Err(cause) => break cause.to_string(),
            }
        };
        Err(ArchiveError::Unavailable(format!(
            "the backup broke off at shard {shard}, on node {leader}: {cause}; take another"
        )))
    }
}

impl Cut {
    async fn take(shards: &Shards, roster: &Roster) -> Result<Self, String> {
        let missing = roster.missing(&shards.0.membership.view());
        let leader = |shard| {
            let claim = shards.directory().claim(shard);
            let claim = claim.filter(|it| it.serving && !missing.contains(&it.leader));
            claim.map(|it| it.leader.clone()).ok_or_else(|| format!("shard {shard} has no leader"))
        };
        let leaders = roster.shards().map(leader).collect::<Result<_, _>>()?;
        let cut = Self { shards: shards.clone(), id: shards.0.context.env.random(), leaders };
        let steps = async {
            cut.require(Step::Hold, roster.lease).await?;
            cut.require(|_| Step::Pin, roster.lease * HOLD_LEASES).await?;
            cut.require(|_| Step::Release, roster.lease).await
        };
        steps.await.map(|()| cut)
    }

    fn by_node(&self) -> BTreeMap<&NodeName, Vec<ShardId>> {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for (shard, leader) in (0..).map(ShardId).zip(&self.leaders) {
            nodes.entry(leader).or_default().push(shard);
        }
        nodes
    }

    async fn require(
        &self,
        step: impl Fn(Vec<ShardId>) -> Step,
        limit: Duration,
    ) -> Result<(), String> {
        let mut calls = Vec::new();
        for (node, shards) in self.by_node() {
            let answer = self.ask(node, step(shards), limit);
            calls.push(async move {
                let answer = answer.await.unwrap_or_else(|error| Err(error.to_string()));
                answer.map_err(|cause| format!("node {node}: {cause}"))
            });
        }
        try_join_all(calls).await.map(drop)
    }

    fn tell_all(&self, step: Step) -> impl Future<Output = ()> + Send + use<> {
        let nodes = self.by_node().into_keys();
        let calls = join_all(nodes.map(|node| self.ask(node, step.clone(), NOTICE_TIMEOUT)));
        async { drop(calls.await) }
    }

    fn ask(
        &self,
        node: &NodeName,
        step: Step,
        limit: Duration,
    ) -> impl Future<Output = Result<Result<Answer, String>, CallError>> + Send + use<> {
        let shards = self.shards.clone();
        let node = node.clone();
        let order = Order { cut: self.id, step };
        async move {
            if node != shards.0.transport.identity().name {
                return shards.0.transport.call(&node, &order, limit).await;
            }
            let answer = timeout(limit, shards.0.cuts.obey(&shards, order)).await;
            answer.map_err(|_| CallError::OutcomeUnknown(format!("no answer in {limit:?}")))
        }
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        // Without a runtime, holds and views are left to expire.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(self.tell_all(Step::Forget));
        }
    }
}
