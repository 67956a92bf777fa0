//! The service that keeps one shard's partitions of the job queues.
//!
//! It sees jobs only as bytes, and runs on no scheduler. So a node whose schedulers are busy with
//! jobs still hands out others, and lets no lease run out.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    Partition, Partitions,
    partition::STEP_MAX,
    wire::{
        EnqueueReply, PRODUCERS_ADDRESS, PollReply, QueueOperation, QueueRequest, WORKERS_ADDRESS,
        WorkerPoll,
    },
};
use crate::{
    actor::{Failure, Reason},
    remote::Envelope,
    runtime::{Answer, RequestId, Service, ServiceCall, Transaction},
    shard::Format,
};

pub(super) struct JobService(pub(super) Partitions);

impl Service for JobService {
    const KIND: &'static str = "greenroom.jobs";

    const ADDRESSES: &'static [&'static str] = &[PRODUCERS_ADDRESS, WORKERS_ADDRESS];

    type Request = QueueRequest;

    fn load(&mut self, _: &mut Transaction) -> Result<(), Failure> {
        self.0.unload_last();
        Ok(())
    }

    fn request_id(call: &ServiceCall<'_, QueueRequest>) -> Option<RequestId> {
        let QueueRequest::Operate { queue, operation } = &call.request else { return None };
        let owner = Self::owner(queue.clone());
        match operation {
            QueueOperation::Count | QueueOperation::ListDead { .. } => None,
            QueueOperation::Enqueue { body, .. } => {
                // The same job may come again under its key with another delay.
                let job =
                    Envelope { name: "put".into(), body: body.clone(), ..call.envelope.clone() };
                RequestId::of(&job, &owner)
            }
            _ => RequestId::of(call.envelope, &owner),
        }
    }

    async fn handle(
        &mut self,
        call: ServiceCall<'_, QueueRequest>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        let (queue, operation) = match call.request {
            QueueRequest::Poll(poll) => return Ok(Answer::now(&self.poll(poll, transaction)?)),
            QueueRequest::Operate { queue, operation } => (queue, operation),
        };
        let partition = self.partition(&queue, transaction)?;
        let is_repeat = call.envelope.is_repeat();
        Ok(match operation {
            QueueOperation::Enqueue { id, body, delay_ms } => {
                let is_accepted = partition.enqueue(transaction, id, body, delay_ms)?;
                // The sender of a refused repeat will try another shard, so an attempt still on its
                // way must be refused too. Under the caller's key, the job may be accepted later.
                let is_keyed = call.envelope.request.as_ref().is_some_and(|it| it.key.is_some());
                let reply = match is_accepted && partition.keeps_workers_waiting() {
                    true => EnqueueReply::SlowDown,
                    false => EnqueueReply::Accepted(is_accepted),
                };
                Answer::final_if(is_accepted || (is_repeat && !is_keyed), &reply)
            }
            QueueOperation::Count => Answer::now(&partition.status(transaction)?),
            QueueOperation::Adjust(adjust) => {
                partition.adjust(adjust);
                Answer::now(&())
            }
            QueueOperation::ListDead { from, limit } => {
                Answer::now(&partition.list_dead(transaction, from, limit)?)
            }
            QueueOperation::Dispose { from, to, disposal } => {
                let (jobs, rest) = partition.dispose(transaction, from, to, disposal)?;
                Answer::final_if(jobs > 0 || is_repeat, &(jobs, rest))
            }
        })
    }

    async fn tick(&mut self, transaction: &mut Transaction) -> Result<Option<Instant>, Failure> {
        for _ in 0..STEP_MAX {
            let Some(lost) = self.0.next_lost() else { break };
            self.0.get(&lost.queue).expect("it has the claim").retry_lost(transaction, lost);
        }
        self.0.tick(transaction).await
    }

    fn save(&mut self, transaction: &mut Transaction) {
        self.0.save(transaction);
    }
}

impl JobService {
    fn poll(
        &mut self,
        mut poll: WorkerPoll,
        transaction: &mut Transaction,
    ) -> Result<Option<PollReply>, Failure> {
        let partition = self.partition(&poll.queue, transaction)?;
        let Some(ended) = partition.begin_poll(&mut poll) else { return Ok(None) };
        for (attempt, outcome) in ended {
            partition.end_attempt(transaction, &poll.node, attempt, outcome);
        }
        self.0.finish_poll(transaction, poll).map(Some)
    }

    fn partition(
        &mut self,
        queue: &Arc<str>,
        transaction: &Transaction,
    ) -> Result<&mut Partition, Failure> {
        self.0.load(queue, transaction).unwrap_or_else(|| {
            let shard = transaction.shard();
            let unknown = format!("node {} has no queue {queue:?}", shard.remotes.node());
            let withheld = shard.releases.withheld([Format::queue(queue)]);
            Err(Failure::NotDelivered(withheld.unwrap_or(Reason::Unknown(unknown))))
        })
    }
}
