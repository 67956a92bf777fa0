//! Lets another of the library's services keep data on each shard, beside the entities.
//!
//! Its writes go through the shard's [`Ledger`], so they are ordered with the entities' writes, its
//! replies leave by the same rule, and its request keys expire by the same clock. It can also have
//! mail and alarms, as a type of entity does.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::{
    engine::BACKGROUND_BACKLOG_MAX,
    ledger::{Ledger, Waiter},
    records::{EntityId, Mail, Stamp, millis, shard_key},
    requests::{Recent, Request},
    sheet::Sheet,
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    placement,
    remote::{Envelope, Responder},
    shard::{Lease, Releases, Table, Writes, prefix_end},
};

/// The pause while the shard has no room for a write: about one round of the log.
const ROOM_RECHECK: Duration = Duration::from_millis(5);

/// A service that has an [`Annex`] on every shard that this node leads.
pub(crate) trait Lodger: Send + Sync + 'static {
    fn table(&self) -> Table;

    /// Called before the shard serves. The future runs on the node's thread until the lease ends.
    fn open(&self, annex: Annex) -> BoxFuture<'static, ()>;

    /// What it has mail and alarms under, in place of a type's name.
    fn kind(&self) -> Option<&'static str> {
        None
    }

    /// `key` has mail that shows in the store, or an alarm that has rung. It is woken again unless
    /// `done` is given to [`Annex::confirm`].
    fn wake(&self, _: ShardId, _key: Arc<str>, _done: oneshot::Sender<()>) {}
}

/// A shard under one lease, as it will be once all that was submitted has committed.
///
/// Changes gather in a draft, which reads see at once, and which is submitted or discarded whole.
pub(crate) struct Annex {
    ledger: Arc<Ledger>,
    /// The first is of the lodger's own table.
    sheets: Vec<Sheet>,
    extras: Extras,
    recent: Recent,
    last_write: u64,
}

/// What a draft has beside its sheets.
#[derive(Default)]
struct Extras {
    answered: Vec<(Request, Bytes)>,
    mail: Vec<(ShardId, Bytes)>,
    bytes: usize,
    /// Messages that leave the inbox.
    handled: i64,
    first_alarm: Option<u64>,
    first_expiry: Option<u64>,
}

/// Tells the attempts of one call from other calls.
pub(crate) struct Receipt(Request);

impl Receipt {
    /// For a call of a durable protocol to what `kind` and `key` name. The caller's idempotency
    /// key counts if there is one, and otherwise the key that its node made up.
    pub(crate) fn of(envelope: &Envelope, kind: &str, key: &Arc<str>) -> Option<Self> {
        let id = EntityId { kind: kind.into(), key: key.clone() };
        let internal = || Some(Request::internal(envelope.request.as_ref()?, &id));
        Request::keyed(envelope, &id).or_else(internal).map(Self)
    }
}

impl Annex {
    pub(super) fn new(ledger: Arc<Ledger>, table: Table) -> Self {
        let sheets = vec![Sheet::new(ledger.lease.clone(), table)];
        Self { ledger, sheets, extras: Extras::default(), recent: Recent::default(), last_write: 0 }
    }

    /// Another for the same lease. It sees this one's writes only once the lease has settled.
    pub(crate) fn blank(&self) -> Self {
        Self::new(self.ledger.clone(), self.sheets[0].table)
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.ledger.lease
    }

    pub(crate) fn releases(&self) -> &Releases {
        &self.ledger.formats
    }

    /// Any table, of which the lodger may use the keys of its own kind.
    pub(crate) fn table(&mut self, table: Table) -> &mut Sheet {
        let at = self.sheets.iter().position(|sheet| sheet.table == table).unwrap_or_else(|| {
            self.sheets.push(Sheet::new(self.ledger.lease.clone(), table));
            self.sheets.len() - 1
        });
        &mut self.sheets[at]
    }

    pub(crate) fn get<R: Record>(&self, key: &[u8]) -> Result<Option<R>, Failure> {
        self.sheets[0].get(key)
    }

    pub(crate) fn range<R: Record>(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, R)>, Failure> {
        self.sheets[0].range(from, to, limit)
    }

    pub(crate) fn put(&mut self, key: Vec<u8>, record: &impl Record) {
        self.sheets[0].put(key, record);
    }

    pub(crate) fn insert(&mut self, key: Vec<u8>, record: &impl Record) {
        self.sheets[0].insert(key, record);
    }

    pub(crate) fn delete(&mut self, key: Vec<u8>) {
        self.sheets[0].delete(key);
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
        self.extras.bytes += 1 + reply.len();
        self.extras.answered.push((request, reply));
    }

    /// Adds a message to the draft. It is handled exactly once, and in order.
    pub(crate) fn send(&mut self, mail: Mail) {
        let shards = self.ledger.remotes.shard_count().expect("a node with a lease has a cluster");
        let record = mail.to_record();
        self.extras.bytes += record.len();
        self.extras.mail.push((placement::shard_of(mail.key.as_bytes(), shards), record));
    }

    pub(crate) fn is_outbox_full(&self) -> bool {
        self.ledger.in_outbox.load(Relaxed) >= BACKGROUND_BACKLOG_MAX
    }

    /// The first messages for `key`, each with its place.
    pub(crate) fn inbox(
        &mut self,
        kind: &str,
        key: &str,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Mail)>, Failure> {
        let prefix = id(kind, key).key(&[]);
        self.table(Table::Inbox).range(&prefix, &prefix_end(&prefix), limit)
    }

    pub(crate) fn handled(&mut self, place: Vec<u8>) {
        self.table(Table::Inbox).delete(place);
        self.extras.handled += 1;
    }

    /// Has `key` woken at the cluster's time `to`, instead of `from`.
    pub(crate) fn move_alarm(&mut self, kind: &str, key: &str, from: Option<u64>, to: Option<u64>) {
        let id = id(kind, key);
        let due = self.table(Table::Due);
        from.into_iter().for_each(|time| due.delete(id.due_key(time)));
        to.into_iter().for_each(|time| due.set(id.due_key(time), Some(Bytes::new())));
        self.extras.first_alarm = self.extras.first_alarm.into_iter().chain(to).min();
    }

    /// An alarm that may have rung is to ring again.
    pub(crate) fn keep_alarm(&mut self, due: u64) {
        self.extras.first_alarm = Some(self.extras.first_alarm.map_or(due, |it| it.min(due)));
    }

    /// The milliseconds that the shard's leaders have seen pass. No wall clock changes that.
    pub(crate) fn elapsed(&self) -> u64 {
        self.ledger.elapsed()
    }

    /// Has `key` woken once [`Annex::elapsed`] has reached `at`.
    pub(crate) fn set_expiry(&mut self, kind: &str, key: &str, at: u64) {
        self.table(Table::Expiring).set(id(kind, key).due_key(at), Some(Bytes::new()));
        self.keep_expiry(at);
    }

    /// An expiry that may have rung is to ring again.
    pub(crate) fn keep_expiry(&mut self, at: u64) {
        self.extras.first_expiry = Some(self.extras.first_expiry.map_or(at, |it| it.min(at)));
    }

    pub(crate) fn clear_expiry(&mut self, kind: &str, key: &str, at: u64) {
        self.table(Table::Expiring).delete(id(kind, key).due_key(at));
    }

    /// Has `key` woken soon.
    pub(crate) fn wake(&self, kind: &str, key: &str) {
        self.ledger.to_wake.mark(id(kind, key));
    }

    /// At least the draft's size, and 0 only if nothing has been done to it.
    pub(crate) fn draft_bytes(&self) -> usize {
        self.extras.bytes + self.sheets.iter().map(|sheet| sheet.bytes).sum::<usize>()
    }

    pub(crate) fn discard(&mut self) {
        self.sheets.iter_mut().for_each(|sheet| drop(sheet.take_draft()));
        self.extras = Extras::default();
    }

    /// Proposes the draft as one entry, as soon as the shard has room. It does not wait for the
    /// commit: if that fails, the lease is over. After an error the draft is gone.
    pub(crate) async fn submit(&mut self) -> Result<(), Reason> {
        let first_alarm = self.extras.first_alarm.take();
        let first_expiry = self.extras.first_expiry.take();
        if self.draft_bytes() > 0 {
            self.propose().await?;
        }
        if let Some(due) = first_alarm {
            self.ledger.alarms.announce_at(due, millis(self.ledger.env().cluster_time()));
        }
        if let Some(at) = first_expiry {
            self.ledger.expiries.announce_at(at, self.elapsed());
        }
        Ok(())
    }

    async fn propose(&mut self) -> Result<(), Reason> {
        let drafts: Vec<_> = self.sheets.iter_mut().map(Sheet::take_draft).collect();
        let Extras { answered, mail, handled, .. } = std::mem::take(&mut self.extras);
        let writes = |stamp: Stamp| {
            let mut writes = Writes::default();
            self.sheets.iter().zip(&drafts).for_each(|(sheet, it)| sheet.write(it, &mut writes));
            for (request, reply) in &answered {
                request.write(reply, &self.ledger, &mut writes);
            }
            for (n, (to, record)) in mail.iter().enumerate() {
                writes.put(Table::Outbox, &stamp.nth(n).after(&shard_key(*to)), record.clone());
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
        self.sheets.iter_mut().zip(drafts).for_each(|(sheet, it)| sheet.submitted(it, number));
        for (request, reply) in answered {
            self.recent.remember(number, request, reply);
        }
        self.ledger.in_inbox.fetch_sub(handled, Relaxed);
        self.ledger.in_outbox.fetch_add(mail.len() as i64, Relaxed);
        mail.iter().for_each(|(to, _)| self.ledger.to_post.mark(*to));
        self.tidy();
        Ok(())
    }

    /// Answers once all that was submitted has committed.
    pub(crate) fn reply(&self, responder: Responder, reply: Result<Bytes, Reason>) {
        // Under a lease that has ended, what was read may have been replaced or deleted.
        if self.lease().is_held() {
            self.ledger.release_after(self.last_write, Waiter::Caller(responder, reply));
        } else {
            responder.ask_again();
        }
    }

    /// Tells `done` once all that was submitted has committed.
    pub(crate) fn confirm(&self, done: oneshot::Sender<()>) {
        self.ledger.release_after(self.last_write, Waiter::Task(done));
    }

    /// Drops the copies of writes that the store shows by now.
    pub(crate) fn tidy(&mut self) {
        let visible = self.ledger.visible();
        self.sheets.iter_mut().for_each(|sheet| sheet.tidy(visible));
    }

    /// Whether [`Annex::tidy`] has nothing left to drop.
    pub(crate) fn is_tidy(&self) -> bool {
        self.sheets.iter().all(Sheet::is_tidy)
    }
}

fn id(kind: &str, key: &str) -> EntityId {
    EntityId { kind: kind.into(), key: key.into() }
}
