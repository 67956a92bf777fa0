//! Lets another of the library's services keep a table on each shard, beside the entities.
//!
//! Its writes go through the shard's [`Ledger`], so they are ordered with the entities' writes, its
//! replies leave by the same rule, and its request keys expire by the same clock.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    ledger::{Ledger, Waiter, unreadable},
    records::EntityId,
    requests::{Recent, Request},
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    remote::{Letter, Ticket},
    shard::{Lease, Table, Writes, after},
};

/// What one step of a scan reads from the store.
const PAGE_BYTES: usize = 8 * 1024;

/// The pause while the shard has no room for a write: about one round of the log.
const ROOM_RECHECK: Duration = Duration::from_millis(5);

/// A service that has an [`Annex`] on every shard that this node leads.
pub(crate) trait Lodger: Send + Sync + 'static {
    fn table(&self) -> Table;

    /// Called before the shard serves. The future runs on the node's thread until the lease ends.
    fn open(&self, annex: Annex) -> BoxFuture<'static, ()>;
}

/// One table under one lease, as it will be once all that was submitted has committed.
///
/// Changes gather in a draft, which reads see at once, and which is submitted or discarded whole.
pub(crate) struct Annex {
    ledger: Arc<Ledger>,
    table: Table,
    /// `None` deletes.
    draft: BTreeMap<Vec<u8>, Option<Bytes>>,
    answered: Vec<(Request, Bytes)>,
    /// Writes that may not show in the store yet, each with the number of its last submission.
    /// The lease's bound on uncommitted writes bounds them.
    pending: BTreeMap<Vec<u8>, (u64, Option<Bytes>)>,
    order: VecDeque<(u64, Vec<u8>)>,
    recent: Recent,
    last_write: u64,
}

/// Tells the attempts of one call from other calls.
pub(crate) struct Receipt(Request);

impl Receipt {
    /// For a call of a durable protocol to what `kind` and `key` name. The caller's idempotency
    /// key counts if there is one, and otherwise the key that its node made up.
    pub(crate) fn of(letter: &Letter, kind: &str, key: &Arc<str>) -> Option<Self> {
        let id = EntityId { kind: kind.into(), key: key.clone() };
        let internal = || Some(Request::internal(letter.request.as_ref()?, &id));
        Request::keyed(letter, &id).or_else(internal).map(Self)
    }
}

impl Annex {
    pub(super) fn new(ledger: Arc<Ledger>, table: Table) -> Self {
        let (draft, answered, pending, order, recent) = Default::default();
        Self { ledger, table, draft, answered, pending, order, recent, last_write: 0 }
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.ledger.lease
    }

    pub(crate) fn get<R: Record>(&self, key: &[u8]) -> Result<Option<R>, Failure> {
        let known = self.draft.get(key).or_else(|| self.pending.get(key).map(|(_, value)| value));
        let bytes = match known {
            Some(value) => value.clone(),
            None => self.lease().state().get(self.table, key).map_err(unreadable)?,
        };
        bytes.map(|bytes| R::from_record(&bytes)).transpose().map_err(unreadable)
    }

    /// The first `limit` records with keys in `from..to`.
    pub(crate) fn range<R: Record>(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, R)>, Failure> {
        let (stored, mut from, mut found) = (self.lease().state(), from.to_vec(), Vec::new());
        while found.len() < limit && *from < *to {
            let page = stored.range(self.table, &from, to, PAGE_BYTES).map_err(unreadable)?;
            let end = page.last().map_or_else(|| to.to_vec(), |(last, _)| after(last));
            let mut merged: BTreeMap<&[u8], _> =
                page.iter().map(|(key, value)| (&key[..], Some(value))).collect();
            let span = from..end.clone();
            let pending = self.pending.range(span.clone()).map(|(key, (_, value))| (key, value));
            let newer = pending.chain(self.draft.range(span));
            merged.extend(newer.map(|(key, value)| (&key[..], value.as_ref())));
            let live = merged.into_iter().filter_map(|(key, value)| Some((key, value?)));
            for (key, value) in live.take(limit - found.len()) {
                found.push((key.to_vec(), R::from_record(value).map_err(unreadable)?));
            }
            from = end;
        }
        Ok(found)
    }

    pub(crate) fn put(&mut self, key: Vec<u8>, record: &impl Record) {
        self.draft.insert(key, Some(record.to_record()));
    }

    pub(crate) fn delete(&mut self, key: Vec<u8>) {
        self.draft.insert(key, None);
    }

    /// The reply to an earlier attempt of the call. It fails if the key was used for another.
    pub(crate) fn recall(&mut self, Receipt(request): &Receipt) -> Result<Option<Bytes>, Failure> {
        match self.recent.find(request, &self.ledger)? {
            Some(first) if first.fingerprint != request.fingerprint => {
                Err(Failure::NotDelivered(Reason::KeyReused))
            }
            first => Ok(first.map(|it| it.reply)),
        }
    }

    /// Adds to the draft that the call has been answered with `reply`.
    pub(crate) fn record(&mut self, Receipt(request): Receipt, reply: Bytes) {
        self.answered.push((request, reply));
    }

    pub(crate) fn discard(&mut self) {
        self.draft.clear();
        self.answered.clear();
    }

    /// Proposes the draft as one entry, as soon as the shard has room. It does not wait for the
    /// commit: if that fails, the lease is over. After an error the draft is gone.
    pub(crate) async fn submit(&mut self) -> Result<(), Reason> {
        let (draft, answered) =
            (std::mem::take(&mut self.draft), std::mem::take(&mut self.answered));
        if draft.is_empty() && answered.is_empty() {
            return Ok(());
        }
        let writes = |_| {
            let mut writes = Writes::default();
            for (key, value) in &draft {
                match value {
                    Some(value) => writes.put(self.table, key, value.clone()),
                    None => writes.delete(self.table, key),
                }
            }
            for (request, reply) in &answered {
                request.write(reply, &self.ledger, &mut writes);
            }
            writes
        };
        let number = loop {
            match self.ledger.submit(writes, Waiter::Nobody) {
                Err(Reason::MailboxFull) => tokio::time::sleep(ROOM_RECHECK).await,
                submitted => break submitted?,
            }
        };
        self.last_write = number;
        for (key, value) in draft {
            self.order.push_back((number, key.clone()));
            self.pending.insert(key, (number, value));
        }
        for (request, reply) in answered {
            self.recent.remember(number, request, reply);
        }
        self.tidy();
        Ok(())
    }

    /// Answers once all that was submitted has committed.
    pub(crate) fn reply(&self, ticket: Ticket, reply: Result<Bytes, Reason>) {
        // Under a lease that has ended, what was read may have been replaced or deleted.
        if self.lease().is_held() {
            self.ledger.release_after(self.last_write, Waiter::Caller(ticket, reply));
        } else {
            ticket.ask_again();
        }
    }

    /// Drops the copies of writes that the store shows by now.
    pub(crate) fn tidy(&mut self) {
        let visible = self.ledger.visible();
        while let Some((number, key)) = self.order.pop_front_if(|(number, _)| *number <= visible) {
            if self.pending.get(&key).is_some_and(|(last, _)| *last == number) {
                self.pending.remove(&key);
            }
        }
    }

    /// Whether [`Annex::tidy`] has nothing left to drop.
    pub(crate) fn is_tidy(&self) -> bool {
        self.order.is_empty()
    }
}
