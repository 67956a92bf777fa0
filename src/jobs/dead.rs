//! A queue's dead letters: reading them, sending them again, discarding them.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use super::{
    Error, JobId, Queue,
    queue::UntypedQueue,
    wire::{DeadRecord, Disposal, QueueOperation},
};
use crate::{
    codec::value::{self, Decode},
    ids::{NodeName, ShardId},
};

/// A page gets no further jobs once it has this many bytes of them.
const PAGE_BYTES: usize = 8 * 1024 * 1024;

/// A job that was given up. It stays in its queue until it is sent again or discarded.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadJob<J> {
    /// The job's id.
    pub id: JobId,
    /// The job, or why this code cannot read it.
    pub job: Result<J, String>,
    /// The attempts that failed.
    pub attempts: u32,
    /// Why the last one did, cut to about 1,024 bytes.
    pub error: String,
    /// Where the last one ran.
    pub node: NodeName,
    /// When it was given up, by the wall clock of its shard's leader.
    pub time: SystemTime,
}

impl<J> Queue<J> {
    /// Up to `limit` dead letters, in the order of their ids; fewer if they pass 8 MiB. Pass a
    /// page's last id as `after` for the next. An empty page is the end.
    ///
    /// # Errors
    /// If a shard gives no answer in time.
    pub async fn dead_letters(
        &self,
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Vec<DeadJob<J>>, Error>
    where
        J: DeserializeOwned,
    {
        self.dead_letters_as(after, limit, value::decode).await
    }

    pub(crate) async fn dead_letters_as<T>(
        &self,
        after: Option<JobId>,
        limit: usize,
        decode: Decode<T>,
    ) -> Result<Vec<DeadJob<T>>, Error> {
        let untyped = &self.untyped;
        let mut from = after.map_or(JobId::FIRST, JobId::next);
        let shards = untyped.shards().await?;
        let mut found = Vec::new();
        let mut bytes = 0;
        while found.len() < limit && bytes < PAGE_BYTES && from.shard().0 < shards {
            let operation = QueueOperation::ListDead { from, limit: limit - found.len() };
            let page: Vec<(DeadRecord, Bytes)> = untyped.ask(from.shard(), operation).await?;
            let next_shard = JobId::new(ShardId(from.shard().0 + 1), 0);
            from = page.last().map_or(next_shard, |(last, _)| last.id.next());
            bytes += page.iter().map(|(_, body)| body.len()).sum::<usize>();
            found.extend(page);
        }
        let unpacked =
            found.into_iter().map(|(DeadRecord { id, attempts, error, node, time }, body)| {
                let job =
                    untyped.client.remotes.scope(|| decode(&body)).map_err(|why| why.to_string());
                let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time);
                DeadJob { id, job, attempts, error, node, time }
            });
        Ok(unpacked.collect())
    }

    /// Queues a dead letter again, under the same id and with all its attempts. Returns whether
    /// there was one with this id.
    ///
    /// # Errors
    /// If its shard gives no answer in time.
    pub async fn retry(&self, id: JobId) -> Result<bool, Error> {
        self.untyped.dispose_of_one(id, Disposal::SendAgain).await
    }

    /// Queues every dead letter again, once, and returns their number.
    ///
    /// # Errors
    /// If a shard gives no answer in time. Those of the others have been sent.
    pub async fn retry_all(&self) -> Result<u64, Error> {
        self.untyped.dispose_of_all(Disposal::SendAgain).await
    }

    /// Deletes a dead letter for good. Returns whether there was one with this id.
    ///
    /// # Errors
    /// If its shard gives no answer in time.
    pub async fn discard(&self, id: JobId) -> Result<bool, Error> {
        self.untyped.dispose_of_one(id, Disposal::Discard).await
    }

    /// Deletes every dead letter for good, and returns their number.
    ///
    /// # Errors
    /// If a shard gives no answer in time. Those of the others have been deleted.
    pub async fn discard_all(&self) -> Result<u64, Error> {
        self.untyped.dispose_of_all(Disposal::Discard).await
    }
}

impl UntypedQueue {
    async fn dispose_of_one(&self, id: JobId, disposal: Disposal) -> Result<bool, Error> {
        if id.shard().0 >= self.shards().await? {
            return Ok(false);
        }
        let operation = QueueOperation::Dispose { from: id, to: id, disposal };
        let (jobs, _): (u64, Option<JobId>) = self.ask(id.shard(), operation).await?;
        Ok(jobs > 0)
    }

    async fn dispose_of_all(&self, disposal: Disposal) -> Result<u64, Error> {
        let shards = (0..self.shards().await?).map(ShardId);
        let sweeps: Vec<_> = shards.map(|shard| self.sweep(shard, disposal)).collect();
        join_all(sweeps).await.into_iter().map(|swept| swept.map_err(Error::in_part)).sum()
    }

    /// Goes by id, so a job that dies again meanwhile is not met twice.
    async fn sweep(&self, shard: ShardId, disposal: Disposal) -> Result<u64, Error> {
        let mut total = 0;
        let mut next = Some(JobId::FIRST);
        while let Some(from) = next {
            let operation = QueueOperation::Dispose { from, to: JobId::LAST, disposal };
            let (jobs, rest): (u64, _) = self.ask(shard, operation).await?;
            total += jobs;
            next = rest;
        }
        Ok(total)
    }
}
