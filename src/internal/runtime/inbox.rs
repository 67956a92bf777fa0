//! Takes in the messages that other shards send, each exactly once.
//!
//! A source shard sends its messages in the order of their stamps, and again until they are
//! acknowledged. The target keeps one high-water mark for each source, and stores what lies beyond
//! it in one entry with the new mark.

use serde::{Deserialize, Serialize};

use super::{
    Answer, DurableMessage, OwnerId, RequestId, Service, ServiceCall, Transaction, WriteStamp,
    pressure, records::shard_key,
};
use crate::{
    actor::{Failure, Reason},
    ids::ShardId,
    shard::Table,
};

pub(super) const ADDRESS: &str = "$inbox";

/// The front of one shard's outbox for another. The reply comes once they are all durable. It
/// is a list of [`Report`](pressure::Report)s, for those of [`Self::pairs`] that are under pressure.
#[derive(Serialize, Deserialize)]
pub(super) struct MessageBatch {
    pub(super) from: ShardId,
    pub(super) messages: Vec<(WriteStamp, DurableMessage)>,
    /// Senders and targets whose pressure is asked for although they have no message here.
    pub(super) asks: Vec<(OwnerId, OwnerId)>,
}

impl MessageBatch {
    /// Each sender with its target.
    pub(super) fn pairs(&self) -> impl Iterator<Item = (OwnerId, OwnerId)> {
        let sent = self.messages.iter().map(|(_, message)| (message.sender(), message.target()));
        sent.chain(self.asks.iter().cloned())
    }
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
        let reports = {
            let backlog = transaction.shard().backlog.lock();
            if !call.request.messages.is_empty() && pressure::is_inbox_full(&backlog) {
                return Err(Failure::NotDelivered(Reason::MailboxFull));
            }
            Answer::now(&pressure::report(&backlog, call.request.pairs()))
        };
        if call.request.messages.is_empty() {
            return Ok(reports);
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
        Ok(reports)
    }
}
