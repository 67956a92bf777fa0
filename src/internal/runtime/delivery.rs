//! Gives an owner its messages, and parks those that fail.
//!
//! A message that fails moves from the inbox to the table `Parked`, and its sender's later messages
//! to that owner follow it there. So the inbox always drains, and order holds for each sender. A
//! message leaves either table in the entry that acts on it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{
    Depth, DurableMessage, OwnerId, ReplyTo, ShardRuntime, Timeline, Transaction, WriteStamp,
    messages::WITHDRAW,
    parked_service::Discard,
    records::{PairId, Stall},
    service::encode_reply,
    unreadable,
};
use crate::{
    actor::{Failure, Reason},
    codec::{cbor::Record, text::shorten},
    env::Moment,
    shard::{Table, after, prefix_end},
};

/// The time that a wake gives to parked messages, and then to the inbox. After that the owner's
/// callers and its thread's other actors get a turn.
const SHARE: Duration = Duration::from_millis(10);

/// The parked messages that are read at once.
const PARKED_PAGE: usize = 64;

const ERROR_BYTES_MAX: usize = 1024;

/// `Err` says why a message has failed. It has then left nothing in the transaction.
pub(crate) type Handled = Result<(), String>;

/// An owner, as it takes its messages. After an error of any method the wake is tried again, and
/// the owner must first roll back.
#[async_trait(?Send)]
pub(crate) trait Recipient {
    fn transaction(&mut self) -> &mut Transaction;

    /// It may submit what earlier messages have done. It must, if this one's changes are large.
    async fn handle_message(&mut self, message: &DurableMessage) -> Result<Handled, Failure>;

    /// An operator discards `message`, in the same entry.
    async fn on_discard(&mut self, _message: &DurableMessage) -> Result<(), Failure> {
        Ok(())
    }

    /// If this fails, it has rolled back.
    async fn submit(&mut self) -> Result<(), Failure>;
}

/// Handles what waits for `owner`, or some of it, with at most about `page_bytes` of its inbox. If
/// any is left, the owner is woken again. Call it only in a wake, since it reads the store.
pub(crate) async fn deliver(
    recipient: &mut dyn Recipient,
    owner: &OwnerId,
    page_bytes: usize,
) -> Result<(), Failure> {
    recipient.transaction().trim_overlay();
    let shard = recipient.transaction().shard().clone();
    let (first, due, discards) = {
        let mut backlog = shard.backlog.lock();
        let discards: Vec<_> =
            backlog.parked.discards.extract_if(.., |(to, _)| to == owner).collect();
        (backlog.inbox.first(owner), backlog.parked.due(owner), discards)
    };
    if first.is_none() && due.is_none() && discards.is_empty() {
        return Ok(());
    }
    let mut wake =
        Delivery { recipient, owner, shard: &shard, began: None, has_parked: due.is_some() };
    for (_, discard) in discards {
        wake.discard(discard).await?;
    }
    for from in due.into_iter().flatten() {
        wake.retry(PairId::of(&from, owner)).await?;
        if wake.is_out_of_time() {
            break;
        }
    }
    if let Some(first) = first {
        wake.began = None;
        wake.take_inbox(first, page_bytes).await?;
    }
    wake.recipient.submit().await?;
    let backlog = shard.backlog.lock();
    if backlog.inbox.first(owner).is_some()
        || backlog.parked.due(owner).is_some_and(|it| !it.is_empty())
    {
        shard.wake(owner.clone());
    }
    Ok(())
}

/// The wake of an owner whose kind this release lacks.
pub(super) async fn park_all(shard: &Arc<ShardRuntime>, owner: &OwnerId) -> Result<(), Failure> {
    deliver(&mut Absent(Transaction::new(shard.clone())), owner, 32 * 1024).await
}

struct Absent(Transaction);

impl Absent {
    fn cause(message: &DurableMessage) -> String {
        format!("the shard's leader has no type {:?}", message.kind)
    }
}

#[async_trait(?Send)]
impl Recipient for Absent {
    fn transaction(&mut self) -> &mut Transaction {
        &mut self.0
    }

    async fn handle_message(&mut self, message: &DurableMessage) -> Result<Handled, Failure> {
        Ok(Err(Self::cause(message)))
    }

    /// The entity would think for ever that its reminder is parked.
    async fn on_discard(&mut self, message: &DurableMessage) -> Result<(), Failure> {
        match message.reminder() {
            Some(_) => Err(Failure::NotDelivered(Reason::Unknown(Self::cause(message)))),
            None => Ok(()),
        }
    }

    async fn submit(&mut self) -> Result<(), Failure> {
        self.0.submit().await
    }
}

struct Delivery<'a> {
    recipient: &'a mut dyn Recipient,
    owner: &'a OwnerId,
    shard: &'a ShardRuntime,
    began: Option<Moment>,
    /// Without any, no message has to be looked up.
    has_parked: bool,
}

impl Delivery<'_> {
    fn transaction(&mut self) -> &mut Transaction {
        self.recipient.transaction()
    }

    /// The time counts from the end of the first message, which may have had to load the owner.
    fn is_out_of_time(&mut self) -> bool {
        let now = self.shard.env().now();
        now.since(*self.began.get_or_insert(now)) >= SHARE
    }

    async fn take_inbox(&mut self, first: WriteStamp, page_bytes: usize) -> Result<(), Failure> {
        let prefix = self.owner.key(&[]);
        let stored = self.shard.lease.state();
        let page =
            stored.range(Table::Inbox, &first.after(&prefix), &prefix_end(&prefix), page_bytes);
        for (key, record) in page.map_err(unreadable)? {
            let message = DurableMessage::from_record(&record).map_err(unreadable)?;
            let stamp = WriteStamp::at_end_of(&key).ok_or_else(|| unreadable("a message's key"))?;
            let remove = |it: &mut Transaction| it.remove_from_inbox(&key, stamp, &message);
            let stall = match self.has_parked {
                true => self.stall(PairId::of(&message.sender(), self.owner))?,
                false => None,
            };
            if *message.name == *WITHDRAW {
                remove(self.transaction());
                // With nothing parked, the call has been applied or discarded, and answered so.
                if let Some((stall, call)) = stall.zip(message.reply_to.as_ref()) {
                    self.withdraw(stall, call)?;
                }
            } else if let Some(stall) = stall {
                remove(self.transaction());
                let error =
                    format!("it waits behind an earlier message, which failed: {}", stall.error);
                self.tell_caller(&message, |call| call.stalled(error));
                self.park(stall, stamp, message);
            } else if let Err(error) = self.attempt(&message, &remove).await? {
                if self.shard.backlog.lock().parked.takes_no_more_pairs() {
                    self.recipient.submit().await?;
                    return Err(Failure::NotDelivered(Reason::MailboxFull));
                }
                remove(self.transaction());
                let from = message.sender();
                let to = self.owner.clone();
                let stall =
                    Stall { from, to, depth: Depth::default(), attempts: 0, error: "".into() };
                let stall = self.note_failure(stall, &message, error);
                self.park(stall, stamp, message);
            }
            self.submit_if_large().await?;
            if self.is_out_of_time() {
                break;
            }
        }
        Ok(())
    }

    /// Handles a pair's parked messages until one fails, or the time is over.
    async fn retry(&mut self, pair: PairId) -> Result<(), Failure> {
        let Some(mut stall) = self.stall(pair)? else { return Ok(()) };
        let mut from = pair.0.to_vec();
        while stall.depth.messages > 0 {
            for (key, message) in self.parked_page(pair, &mut from)? {
                let mut rest = Stall { attempts: 0, ..stall.clone() };
                rest.depth.remove_first(message.depth());
                let remove = |it: &mut Transaction| {
                    it.delete(Table::Parked, key.clone());
                    it.set_stall(pair, rest.clone());
                };
                if let Err(error) = self.attempt(&message, &remove).await? {
                    stall.depth.oldest = message.depth().oldest;
                    let stall = self.note_failure(stall, &message, error);
                    self.transaction().set_stall(pair, stall);
                    return self.submit_if_large().await;
                }
                stall = rest;
                if self.is_out_of_time() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// If the message is handled, `remove` takes it away in the same entry.
    async fn attempt(
        &mut self,
        message: &DurableMessage,
        remove: &dyn Fn(&mut Transaction),
    ) -> Result<Handled, Failure> {
        if let failed @ Err(_) = self.recipient.handle_message(message).await? {
            return Ok(failed);
        }
        remove(self.transaction());
        match self.submit_if_large().await {
            // Then the entry had this message's changes alone.
            Err(Failure::NotDelivered(Reason::TooLarge)) => {
                Ok(Err("what its handler writes is too large for one entry".into()))
            }
            submitted => submitted.map(Ok),
        }
    }

    async fn submit_if_large(&mut self) -> Result<(), Failure> {
        if self.transaction().is_large() { self.recipient.submit().await } else { Ok(()) }
    }

    fn note_failure(&mut self, stall: Stall, message: &DurableMessage, error: String) -> Stall {
        let error = shorten(error, ERROR_BYTES_MAX);
        if stall.attempts == 0 {
            let OwnerId { kind, key } = self.owner;
            let name = &*message.name;
            tracing::warn!(
                kind = &**kind,
                ?key,
                name,
                ?error,
                "a message failed; it is parked, and tried again"
            );
        }
        if stall.attempts == 0 || *stall.error != *error {
            self.tell_caller(message, |call| call.stalled(error.clone()));
        }
        Stall { attempts: stall.attempts.saturating_add(1), error: error.into(), ..stall }
    }

    fn park(&mut self, mut stall: Stall, stamp: WriteStamp, mut message: DurableMessage) {
        if message.sent == 0 {
            message.sent = self.shard.now(Timeline::Date);
        }
        let pair = PairId::of(&stall.from, &stall.to);
        stall.depth.add(message.depth());
        self.has_parked = true;
        self.transaction().put(Table::Parked, stamp.after(&pair.0), &message);
        self.transaction().set_stall(pair, stall);
    }

    fn withdraw(&mut self, stall: Stall, call: &ReplyTo) -> Result<(), Failure> {
        let pair = PairId::of(&stall.from, &stall.to);
        let mut from = pair.0.to_vec();
        let mut read = 0;
        while read < stall.depth.messages {
            let page = self.parked_page(pair, &mut from)?;
            read += page.len() as u64;
            if let Some((key, message)) =
                page.into_iter().find(|(_, it)| it.reply_to.as_ref() == Some(call))
            {
                return self.drop_parked(pair, stall, key, &message, "it was withdrawn");
            }
        }
        Ok(())
    }

    async fn discard(
        &mut self,
        Discard { pair, stamp, request, caller }: Discard,
    ) -> Result<(), Failure> {
        if let Some(first) = self.transaction().find_duplicate(&request, &|_| None)? {
            self.transaction().reply(caller.into_responder(), Ok(first));
            return Ok(());
        }
        let key = stamp.after(&pair.0);
        let found = self.stall(pair)?.zip(self.transaction().get(Table::Parked, &key)?);
        let was_parked = found.is_some();
        if let Some((stall, message)) = found {
            if let Err(failure) = self.recipient.on_discard(&message).await {
                caller.reply(Err(failure.clone()));
                return Err(failure);
            }
            self.drop_parked(pair, stall, key, &message, "an operator discarded it")?;
            let OwnerId { kind, key } = self.owner;
            tracing::warn!(
                kind = &**kind,
                ?key,
                name = &*message.name,
                "a parked message is discarded"
            );
        }
        self.transaction().record_reply(request, encode_reply(&was_parked));
        self.transaction().reply_after_commit(caller, &was_parked);
        self.recipient.submit().await
    }

    fn drop_parked(
        &mut self,
        pair: PairId,
        mut stall: Stall,
        key: Vec<u8>,
        message: &DurableMessage,
        why: &str,
    ) -> Result<(), Failure> {
        let is_first =
            self.transaction().range::<DurableMessage>(Table::Parked, &pair.0, &key, 1)?.is_empty();
        if is_first {
            stall.attempts = 0;
        }
        stall.depth.remove_first(Depth { oldest: None, ..message.depth() });
        let why = format!("{why} while it was parked: {}", stall.error);
        self.tell_caller(message, |call| call.withdrawn(why));
        self.transaction().delete(Table::Parked, key);
        self.transaction().set_stall(pair, stall);
        Ok(())
    }

    fn stall(&mut self, pair: PairId) -> Result<Option<Stall>, Failure> {
        self.transaction().get(Table::Stalls, &pair.0)
    }

    /// The next of a pair's messages, of which its [`Stall`] must count more. It moves `from`.
    fn parked_page(
        &mut self,
        pair: PairId,
        from: &mut Vec<u8>,
    ) -> Result<Vec<(Vec<u8>, DurableMessage)>, Failure> {
        let page =
            self.transaction().range(Table::Parked, from, &prefix_end(&pair.0), PARKED_PAGE)?;
        let (last, _) = page.last().ok_or_else(|| unreadable("a parked message is missing"))?;
        *from = after(last);
        Ok(page)
    }

    fn tell_caller(
        &mut self,
        message: &DurableMessage,
        news: impl FnOnce(&ReplyTo) -> DurableMessage,
    ) {
        if let Some(call) = &message.reply_to {
            self.recipient.transaction().send(self.owner, news(call));
        }
    }
}
