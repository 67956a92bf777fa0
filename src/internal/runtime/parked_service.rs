//! Lists, retries and discards a shard's parked messages, for an operator.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Answer, DeferredReply, DurableMessage, RequestId, Service, ServiceCall, Transaction,
    WriteStamp, read_record,
    records::{PairId, Stall},
    unreadable,
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    shard::{State, Table, after},
};

pub(crate) const PARKED_ADDRESS: &str = "$parked";

/// What is read for one answer.
const PAGE_BYTES: usize = 128 * 1024;

/// Discards that may wait for their targets on one shard.
const DISCARDS_MAX: usize = 1024;

/// Names one parked message in the whole cluster. Its text is safe in a URL.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ParkedId {
    pub(crate) shard: ShardId,
    pair: PairId,
    stamp: WriteStamp,
}

impl ParkedId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let [shard, pair, term, submission, n] = text.splitn(5, '-').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            shard: ShardId(shard.parse().ok()?),
            pair: PairId(u128::from_str_radix(pair, 16).ok()?.to_be_bytes()),
            stamp: WriteStamp(term.parse().ok()?, submission.parse().ok()?, n.parse().ok()?),
        })
    }

    fn key(&self) -> Vec<u8> {
        self.stamp.after(&self.pair.0)
    }
}

impl fmt::Display for ParkedId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WriteStamp(term, submission, n) = self.stamp;
        let pair = u128::from_be_bytes(self.pair.0);
        write!(f, "{}-{pair:032x}-{term}-{submission}-{n}", self.shard.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ParkedRequest {
    /// The reply is the next [`ListedMessage`]s. It is empty if the shard has no more.
    List {
        after: Option<ParkedId>,
        limit: usize,
    },
    /// The reply to these says whether the message was parked.
    Retry(ParkedId),
    Discard(ParkedId),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ListedMessage {
    pub(crate) id: ParkedId,
    pub(crate) message: DurableMessage,
    /// 0 for one that only waits behind another, whose error this is.
    pub(crate) attempts: u32,
    pub(crate) error: Arc<str>,
}

/// Waits for the message's target, which alone may change what is parked.
pub(super) struct Discard {
    pub(super) pair: PairId,
    pub(super) stamp: WriteStamp,
    pub(super) request: RequestId,
    pub(super) caller: DeferredReply,
}

pub(super) struct ParkedService;

impl Service for ParkedService {
    const KIND: &'static str = "$parked";

    const ADDRESSES: &'static [&'static str] = &[PARKED_ADDRESS];

    type Request = ParkedRequest;

    /// A discard is recorded by the target, in the entry that carries it out.
    fn request_id(_: &ServiceCall<'_, ParkedRequest>) -> Option<RequestId> {
        None
    }

    async fn handle(
        &mut self,
        call: ServiceCall<'_, ParkedRequest>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        let shard = transaction.shard().clone();
        // The targets have transactions of their own, so their writes must show in the store.
        shard.lease.settled().await?;
        let stored = shard.lease.state();
        match call.request {
            ParkedRequest::List { after, limit } => {
                Ok(Answer::now(&list(&stored, shard.lease.shard(), after, limit)?))
            }
            ParkedRequest::Retry(id) => {
                let stall = stall_of(&stored, id)?;
                if let Some(Stall { from, to, .. }) = &stall {
                    shard.backlog.lock().parked.make_due(from, to);
                    shard.wake(to.clone());
                }
                Ok(Answer::now(&stall.is_some()))
            }
            ParkedRequest::Discard(id @ ParkedId { pair, stamp, .. }) => {
                let stall = stall_of(&stored, id)?;
                let request = RequestId::of(call.envelope, &Self::owner(call.key.clone()));
                let request = request.expect("a service's calls have keys");
                if let Some(reply) = transaction.find_duplicate(&request, &|_| None)? {
                    return Ok(Answer::Now { reply, is_final: true });
                }
                let Some(Stall { to, .. }) = stall else { return Ok(Answer::now(&false)) };
                if shard.backlog.lock().parked.discards.len() >= DISCARDS_MAX {
                    return Err(Failure::NotDelivered(Reason::MailboxFull));
                }
                Ok(Answer::Later(Box::new(move |_, caller| {
                    let discard = Discard { pair, stamp, request, caller };
                    shard.backlog.lock().parked.discards.push((to.clone(), discard));
                    shard.wake(to);
                })))
            }
        }
    }
}

/// `None` unless this very message is parked.
fn stall_of(stored: &State, id: ParkedId) -> Result<Option<Stall>, Failure> {
    match stored.get(Table::Parked, &id.key()).map_err(unreadable)? {
        Some(_) => read_record(stored, Table::Stalls, &id.pair.0),
        None => Ok(None),
    }
}

fn list(
    stored: &State,
    shard: ShardId,
    last: Option<ParkedId>,
    limit: usize,
) -> Result<Vec<ListedMessage>, Failure> {
    let from = last.map(|id| after(&id.key())).unwrap_or_default();
    let page = stored.scan(Table::Parked, &from, PAGE_BYTES).map_err(unreadable)?;
    let mut listed = Vec::<ListedMessage>::new();
    for (key, record) in page.iter().take(limit) {
        let parts = key.first_chunk().copied().map(PairId).zip(WriteStamp::at_end_of(key));
        let (pair, stamp) = parts.ok_or_else(|| unreadable("a parked message's key"))?;
        let (attempts, error) = match listed.last().filter(|it| it.id.pair == pair) {
            Some(before) => (0, before.error.clone()),
            None => {
                let stall: Option<Stall> = read_record(stored, Table::Stalls, &pair.0)?;
                let stall = stall.ok_or_else(|| unreadable("a parked message has no cause"))?;
                let earlier = stored.range(Table::Parked, &pair.0, key, 0).map_err(unreadable)?;
                (if earlier.is_empty() { stall.attempts } else { 0 }, stall.error)
            }
        };
        let message = DurableMessage::from_record(record).map_err(unreadable)?;
        listed.push(ListedMessage {
            id: ParkedId { shard, pair, stamp },
            message,
            attempts,
            error,
        });
    }
    Ok(listed)
}
