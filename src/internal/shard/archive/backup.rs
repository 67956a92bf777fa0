//! Takes one cut through all shards, and reads it out as an archive.
//!
//! A cut is a view of every shard, each taken while no shard sends messages to another. So
//! a message that its receiver's view
//! shows is in its sender's view too, and one that the sender's view has dropped was received.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all, try_join_all};
use tokio::time::{Instant, sleep_until};

use super::{
    ArchiveError,
    format::{Encoder, Frame, Header},
    steps::{BackupReply, BackupRequest, BackupStep, HOLD_LEASES, VIEW_LIFE},
};
use crate::{
    actor::Backoff,
    collections::VecMap,
    ids::{NodeName, ShardId},
    shard::{Roster, Shards},
    transport::RequestError,
};

/// Outlasts a few failovers, and ends before a command stops waiting for its answer.
const RETRY_LIMIT: Duration = Duration::from_secs(20);

/// For one part, which may wait for a busy disk.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// For renewing and forgetting a cut. Those need no disk, and are repeated or made up for by expiry.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Backup {
    cut: Cut,
    encoder: Encoder,
    next: NextChunk,
    renewed: Instant,
    /// When `cluster.snapshot_rate` allows the next part.
    due: Instant,
}

enum NextChunk {
    Header(Header),
    Part(ShardId, Bytes),
    End,
    Nothing,
}

/// An attempt holds back the messages between shards, which need at least 200 ms to flow again.
const BETWEEN_ATTEMPTS: Backoff =
    Backoff::new(Duration::from_millis(400), Duration::from_millis(400));

/// One attempt's holds and views, on all nodes.
struct Cut {
    shards: Shards,
    id: u64,
    /// By shard.
    leaders: Vec<NodeName>,
}

impl Shards {
    pub(crate) async fn backup(&self) -> Result<Backup, ArchiveError> {
        let deadline = Instant::now() + RETRY_LIMIT;
        let mut retries = self.retries(BETWEEN_ATTEMPTS);
        let (cut, roster) = loop {
            match self.cut_with_roster().await {
                Ok(taken) => break taken,
                Err(_) if Instant::now() < deadline => retries.wait().await,
                Err(cause) => {
                    return Err(ArchiveError::Unavailable(format!(
                        "a backup needs a leader for every shard at once, and for {RETRY_LIMIT:?} \
                         there was no such moment: {cause}"
                    )));
                }
            }
        };
        let name = self.0.transport.identity().cluster_name.clone();
        let next = NextChunk::Header(Header::new(&roster, name, None, self.env()));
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
            NextChunk::Header(header) => {
                (vec![Frame::Header(header.clone())], NextChunk::Part(ShardId(0), Bytes::new()))
            }
            NextChunk::Part(shard, from) => self.part(*shard, from.clone()).await?,
            NextChunk::End => {
                self.cut.tell_all(BackupStep::Forget).await;
                (vec![Frame::End], NextChunk::Nothing)
            }
            NextChunk::Nothing => return Ok(None),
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
    ) -> Result<(Vec<Frame>, NextChunk), ArchiveError> {
        let leader = &self.cut.leaders[shard.index()];
        loop {
            if self.renewed.elapsed() >= VIEW_LIFE / 6 {
                self.cut.tell_all(BackupStep::Renew).await;
                self.renewed = Instant::now();
            }
            if Instant::now() >= self.due {
                break;
            }
            sleep_until(self.due.min(self.renewed + VIEW_LIFE / 6)).await;
        }
        let deadline = Instant::now() + RETRY_LIMIT;
        let mut retries = self.cut.shards.retries(Backoff::PEER);
        let cause = loop {
            match self.cut.ask(leader, BackupStep::Read(shard, from.clone()), READ_TIMEOUT).await {
                Ok(Ok(BackupReply::Part(head, pairs, next))) => {
                    let head = from.is_empty().then_some(Frame::Shard(head));
                    let next = match next {
                        Some(key) => NextChunk::Part(shard, key),
                        None if shard.index() + 1 == self.cut.leaders.len() => NextChunk::End,
                        None => NextChunk::Part(ShardId(shard.0 + 1), Bytes::new()),
                    };
                    return Ok((head.into_iter().chain([Frame::Pairs(pairs)]).collect(), next));
                }
                Ok(Ok(BackupReply::Done)) => break "it sent no data".into(),
                Ok(Err(cause)) => break cause,
                Err(_) if Instant::now() < deadline => retries.wait().await,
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
        let view = shards.0.membership.view();
        let leader = |shard| {
            let claim = shards.directory().live_claim(shard, &view);
            claim.map(|it| it.leader.clone()).ok_or_else(|| format!("shard {shard} has no leader"))
        };
        let leaders = roster.shards().map(leader).collect::<Result<_, _>>()?;
        let cut = Self { shards: shards.clone(), id: shards.env().random(), leaders };
        cut.require(BackupStep::Hold, roster.lease).await?;
        cut.require(|_| BackupStep::Pin, roster.lease * HOLD_LEASES).await?;
        cut.require(|_| BackupStep::Release, roster.lease).await?;
        Ok(cut)
    }

    fn by_node(&self) -> VecMap<&NodeName, Vec<ShardId>> {
        let mut nodes = VecMap::<_, Vec<_>>::new();
        for (shard, leader) in (0..).map(ShardId).zip(&self.leaders) {
            nodes.entry(leader).or_default().push(shard);
        }
        nodes
    }

    /// Has every leader take the step, which is made from the shards that it leads.
    async fn require(
        &self,
        step: fn(Vec<ShardId>) -> BackupStep,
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

    fn tell_all(&self, step: BackupStep) -> impl Future<Output = ()> + Send + use<> {
        let nodes = self.by_node().into_keys();
        let calls = join_all(nodes.map(|node| self.ask(node, step.clone(), NOTICE_TIMEOUT)));
        async { drop(calls.await) }
    }

    fn ask(
        &self,
        node: &NodeName,
        step: BackupStep,
        limit: Duration,
    ) -> BoxFuture<'static, Result<Result<BackupReply, String>, RequestError>> {
        self.shards.call(node, BackupRequest { cut: self.id, step }, limit, Shards::answer_backup)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        // Without a runtime, holds and views are left to expire.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(self.tell_all(BackupStep::Forget));
        }
    }
}
