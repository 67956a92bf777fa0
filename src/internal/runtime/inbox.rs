//! Takes in the messages that other shards send, each exactly once.
//!
//! A source shard sends its messages in the order of their stamps, and again until they are
//! acknowledged. The target keeps one high-water mark for each source, and stores what lies beyond
//! it in one entry with the new mark.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{
    Answer, BACKLOG_MAX, DurableMessage, RequestId, Service, ServiceCall, Transaction, WriteStamp,
    records::shard_key,
};
use crate::{
    actor::{Failure, Reason},
    ids::ShardId,
    shard::Table,
};

pub(super) const ADDRESS: &str = "$inbox";

/// The front of one shard's outbox for another. The reply is `()`, once they are all durable.
#[derive(Serialize, Deserialize)]
pub(super) struct MessageBatch {
    pub(super) from: ShardId,
    pub(super) messages: Vec<(WriteStamp, DurableMessage)>,
}

pub(super) struct InboxService;

impl Service for InboxService {
    const KIND: &'static str = "$inbox";

    const ADDRESSES: &'static [&'static str] = &[ADDRESS];

    type Request = MessageBatch;

    /// The marks tell repeats.
    fn request_id(_: &ServiceCall<'_, MessageBatch>) -> Option<RequestId> {
        None
    }

    async fn handle(
        &mut self,
        call: ServiceCall<'_, MessageBatch>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        if transaction.shard().in_inbox.load(Relaxed) >= BACKLOG_MAX {
            return Err(Failure::NotDelivered(Reason::MailboxFull));
        }
        let source = shard_key(call.request.from);
        let mut mark: WriteStamp = transaction.get(Table::Marks, &source)?.unwrap_or_default();
        for (stamp, message) in call.request.messages {
            if stamp > mark {
                mark = stamp;
                transaction.add_to_inbox(&message);
            }
        }
        transaction.put(Table::Marks, source.into(), &mark);
        Ok(Answer::now(&()))
    }
}
