//! Gathers what must commit together, and submits it as one log entry.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use serde::Serialize;

use super::{
    DeferredReply, DurableMessage, OwnerId, RequestId, ShardRuntime, Timeline, Waiter, WriteStamp,
    overlay::Overlay, records::shard_key, request_keys::RecentReplies, unreadable,
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::{self, Record},
    ids::ShardId,
    placement,
    remote::Responder,
    shard::{Lease, Table, Writes, prefix_end},
};

/// Beyond this a step should submit before it adds more. One more turn of a workflow then still
/// fits into the entry.
const LARGE_BYTES: usize = 512 * 1024;

/// The messages of one owner that are handled before callers get a turn.
const INBOX_PAGE_BYTES: usize = 32 * 1024;

/// About one round of the log. With a longer one, entities would take all the room that is freed.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A message, after its key in the inbox.
type InboxEntry = Result<(Bytes, DurableMessage), Failure>;

/// One writer's way to its shard: one entity's, or one service's. It is used again after each
/// submission, and its reads see all that it has written, committed or not.
pub(crate) struct Transaction {
    shard: Arc<ShardRuntime>,
    /// One for each table that it has written.
    overlays: Vec<Overlay>,
    draft: Draft,
    recent_replies: RecentReplies,
    /// The number of its last submission, on which every later reply rests.
    last_submission: u64,
}

/// What has not been submitted yet, beside the changes in the overlays.
#[derive(Default)]
struct Draft {
    /// At least the size of all changes, and 0 only if there is none.
    bytes: usize,
    appends: Vec<Append>,
    /// The keys of messages that have been handled.
    inbox_removals: Vec<Bytes>,
    /// Keys in a timeline's table, each with whether it is set or cleared.
    timers: Vec<(Timeline, Vec<u8>, bool)>,
    /// By [`Timeline`], the earliest time that the scan of timers must learn of.
    earliest_timers: [Option<u64>; 2],
    recorded_replies: Vec<(RequestId, Bytes)>,
    deferred_replies: Vec<(DeferredReply, Bytes)>,
}

/// A record whose key ends in the entry's stamp, which is known only when that is submitted.
struct Append {
    to: AppendTo,
    record: Bytes,
}

enum AppendTo {
    Outbox(ShardId),
    Inbox(OwnerId),
    Other(Table, Vec<u8>),
}

impl Transaction {
    pub(crate) fn new(shard: Arc<ShardRuntime>) -> Self {
        Self {
            shard,
            overlays: Vec::new(),
            draft: Draft::default(),
            recent_replies: RecentReplies::default(),
            last_submission: 0,
        }
    }

    pub(crate) fn shard(&self) -> &ShardRuntime {
        &self.shard
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.shard.lease
    }

    pub(crate) fn get<R: Record>(&self, table: Table, key: &[u8]) -> Result<Option<R>, Failure> {
        let bytes = match self.overlay(table).and_then(|overlay| overlay.get(key)) {
            Some(written) => written.clone(),
            None => self.lease().state().get(table, key).map_err(unreadable)?,
        };
        bytes.map(|bytes| R::from_record(&bytes)).transpose().map_err(unreadable)
    }

    /// The first `limit` records with keys in `from..to`.
    pub(crate) fn range<R: Record>(
        &self,
        table: Table,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, R)>, Failure> {
        let blank = Overlay::new(table);
        let overlay = self.overlay(table).unwrap_or(&blank);
        let pairs = overlay.range(&self.lease().state(), from, to, limit).map_err(unreadable)?;
        let decode =
            |(key, value): (_, Bytes)| Ok((key, R::from_record(&value).map_err(unreadable)?));
        pairs.into_iter().map(decode).collect()
    }

    pub(crate) fn put(&mut self, table: Table, key: Vec<u8>, record: &impl Record) {
        let record = record.to_record();
        self.draft.bytes += key.len() + record.len();
        self.overlay_mut(table).put(key, record);
    }

    /// For a key that has no record. If it is deleted again before the submission, nothing is written.
    pub(crate) fn insert(&mut self, table: Table, key: Vec<u8>, record: &impl Record) {
        self.overlay_mut(table).note_absent(&key);
        self.put(table, key, record);
    }

    pub(crate) fn delete(&mut self, table: Table, key: Vec<u8>) {
        self.draft.bytes += key.len();
        self.overlay_mut(table).delete(key);
    }

    /// Writes `record` under `prefix` and a [`WriteStamp`], so behind all earlier ones. Reads do not
    /// see it before it shows in the store.
    pub(crate) fn append(&mut self, table: Table, prefix: Vec<u8>, record: &impl Record) {
        self.append_to(AppendTo::Other(table, prefix), record.to_record());
    }

    /// The first reply to an earlier attempt of this request. It fails with `KeyReused` if the key
    /// was used for another; `older_fingerprint` is what format 1 would have recorded for this one.
    pub(crate) fn find_duplicate(
        &mut self,
        id: &RequestId,
        older_fingerprint: &dyn Fn(&ShardRuntime) -> Option<u64>,
    ) -> Result<Option<Bytes>, Failure> {
        self.recent_replies.find_duplicate(id, older_fingerprint, &self.shard)
    }

    /// See [`RecentReplies::is_overtaken`].
    pub(crate) fn is_overtaken(&self, internal: &RequestId) -> Result<bool, Failure> {
        self.recent_replies.is_overtaken(internal, &self.shard)
    }

    /// Later attempts of this request will be given `reply`.
    pub(crate) fn record_reply(&mut self, id: RequestId, reply: Bytes) {
        self.draft.bytes += 1 + reply.len();
        self.draft.recorded_replies.push((id, reply));
    }

    /// The message is handled exactly once, after this shard's earlier ones to the same target.
    pub(crate) fn send(&mut self, message: &DurableMessage) {
        let to = placement::shard_of(message.key.as_bytes(), self.shard.shard_count());
        self.append_to(AppendTo::Outbox(to), message.to_record());
    }

    /// The messages that the whole shard has yet to send.
    pub(crate) fn outbox_len(&self) -> i64 {
        self.shard.in_outbox.load(Relaxed)
    }

    pub(super) fn add_to_inbox(&mut self, message: &DurableMessage) {
        let owner = OwnerId { kind: message.kind.clone(), key: message.key.clone() };
        self.append_to(AppendTo::Inbox(owner), message.to_record());
    }

    /// A page of the owner's messages, from the key `from` on. If there may be more, the owner is
    /// woken again. It reads only the store, so call it at the start of a wake.
    pub(crate) fn read_inbox(
        &self,
        owner: &OwnerId,
        from: Option<&[u8]>,
    ) -> Result<impl Iterator<Item = InboxEntry> + use<>, Failure> {
        let prefix = owner.key(&[]);
        let from = from.unwrap_or(&prefix);
        let page =
            self.lease().state().range(Table::Inbox, from, &prefix_end(&prefix), INBOX_PAGE_BYTES);
        let page = page.map_err(unreadable)?;
        let bytes: usize = page.iter().map(|(key, record)| key.len() + record.len()).sum();
        if bytes >= INBOX_PAGE_BYTES / 2 {
            self.shard.wake(owner.clone());
        }
        Ok(page.into_iter().map(|(key, record)| {
            Ok((key, DurableMessage::from_record(&record).map_err(unreadable)?))
        }))
    }

    pub(crate) fn remove_from_inbox(&mut self, key: Bytes) {
        self.draft.bytes += key.len();
        self.draft.inbox_removals.push(key);
    }

    /// Has `owner` woken at `to`, in place of `from`. Times are in milliseconds.
    pub(crate) fn move_timer(
        &mut self,
        owner: &OwnerId,
        timeline: Timeline,
        from: Option<u64>,
        to: Option<u64>,
    ) {
        for (time, is_set) in [(from, false), (to, true)] {
            let Some(key) = time.map(|time| owner.timer_key(time)) else { continue };
            self.draft.bytes += key.len();
            self.draft.timers.push((timeline, key, is_set));
        }
        if let Some(due) = to {
            self.keep_timer(timeline, due);
        }
    }

    /// A timer for `due`, which may have fired already, is to fire again. An owner that is woken
    /// and finds its timer not yet due must call this, since the time may have gone back.
    pub(crate) fn keep_timer(&mut self, timeline: Timeline, due: u64) {
        let earliest = &mut self.draft.earliest_timers[timeline as usize];
        *earliest = Some(earliest.map_or(due, |other| other.min(due)));
    }

    /// Answers a call of an earlier step, if this step commits.
    pub(crate) fn reply_after_commit(&mut self, call: DeferredReply, reply: &impl Serialize) {
        let reply = cbor::encode(reply).expect("a reply holds only plain data");
        self.draft.deferred_replies.push((call, reply));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.draft.bytes == 0
    }

    pub(crate) fn is_large(&self) -> bool {
        self.draft.bytes >= LARGE_BYTES
    }

    /// Drops all that has not been submitted, and returns whether that included any change.
    pub(crate) fn roll_back(&mut self) -> bool {
        self.overlays.iter_mut().for_each(Overlay::roll_back);
        std::mem::take(&mut self.draft).bytes > 0
    }

    /// Submits the changes as soon as the shard has room. It does not wait for the commit: if that
    /// fails, the lease is over. After an error, roll back.
    pub(crate) async fn submit(&mut self) -> Result<(), Failure> {
        loop {
            match self.try_submit(Writes::default(), Waiter::Nobody) {
                Err(Reason::MailboxFull) => tokio::time::sleep(ROOM_POLL_INTERVAL).await,
                outcome => return outcome.map_err(Failure::NotDelivered),
            }
        }
    }

    /// Submits `writes`, which reads will not see, and the changes, unless the shard has no room.
    /// `waiter` is released after the commit, or else refused. After an error, roll back.
    pub(crate) fn try_submit(&mut self, writes: Writes, waiter: Waiter) -> Result<(), Reason> {
        if self.is_empty() && writes.bytes() == 0 {
            self.release_after_commit(waiter);
        } else {
            let number = self.shard.replies.submit(|stamp| self.entry(writes, stamp), waiter)?;
            self.last_submission = number;
            self.overlays.iter_mut().for_each(|overlay| overlay.submitted(number));
        }
        let draft = std::mem::take(&mut self.draft);
        self.announce(draft);
        Ok(())
    }

    /// Releases `waiter` once all that this writer has submitted has committed.
    pub(crate) fn release_after_commit(&self, waiter: Waiter) {
        if !matches!(waiter, Waiter::Nobody) {
            self.shard.replies.release_after(self.last_submission, waiter);
        }
    }

    pub(super) fn reply(&self, responder: Responder, reply: Result<Bytes, Reason>) {
        // Under a lease that has ended, what was read may have been replaced or deleted.
        if self.lease().is_held() {
            self.release_after_commit(Waiter::Caller(responder, reply));
        } else {
            responder.ask_again();
        }
    }

    /// Drops the copies of writes that the store shows by now, and returns whether any is left.
    pub(super) fn trim_overlay(&mut self) -> bool {
        let visible = self.shard.replies.visible();
        self.overlays.iter_mut().fold(false, |is_left, overlay| overlay.trim(visible) | is_left)
    }

    /// Adds all changes to `writes`.
    fn entry(&self, mut writes: Writes, stamp: WriteStamp) -> Writes {
        self.overlays.iter().for_each(|overlay| overlay.write_changes(&mut writes));
        for (id, reply) in &self.draft.recorded_replies {
            id.write(reply, &self.shard, &mut writes);
        }
        for (n, Append { to, record }) in self.draft.appends.iter().enumerate() {
            let stamp = stamp.nth(n);
            let (table, key) = match to {
                AppendTo::Outbox(shard) => (Table::Outbox, stamp.after(&shard_key(*shard))),
                AppendTo::Inbox(owner) => (Table::Inbox, stamp.after(&owner.key(&[]))),
                AppendTo::Other(table, prefix) => (*table, stamp.after(prefix)),
            };
            writes.put(table, &key, record.clone());
        }
        for key in &self.draft.inbox_removals {
            writes.delete(Table::Inbox, key);
        }
        for (timeline, key, is_set) in &self.draft.timers {
            match is_set {
                true => writes.put(timeline.table(), key, Bytes::new()),
                false => writes.delete(timeline.table(), key),
            }
        }
        writes
    }

    /// Tells the shard's background work of a draft that has just been submitted.
    fn announce(&mut self, draft: Draft) {
        let shard = &*self.shard;
        for (id, reply) in draft.recorded_replies {
            self.recent_replies.remember(self.last_submission, id, reply);
        }
        for append in draft.appends {
            match append.to {
                AppendTo::Outbox(to) => {
                    shard.in_outbox.fetch_add(1, Relaxed);
                    shard.to_send.push(to);
                }
                AppendTo::Inbox(owner) => {
                    shard.in_inbox.fetch_add(1, Relaxed);
                    shard.wake(owner);
                }
                AppendTo::Other(..) => {}
            }
        }
        if !draft.inbox_removals.is_empty() {
            shard.in_inbox.fetch_sub(draft.inbox_removals.len() as i64, Relaxed);
        }
        for timeline in [Timeline::Date, Timeline::Elapsed] {
            if let Some(due) = draft.earliest_timers[timeline as usize] {
                shard.timers(timeline).announce(due, shard.now(timeline));
            }
        }
        for (call, reply) in draft.deferred_replies {
            self.reply(call.into_responder(), Ok(reply));
        }
    }

    fn append_to(&mut self, to: AppendTo, record: Bytes) {
        self.draft.bytes += record.len();
        self.draft.appends.push(Append { to, record });
    }

    fn overlay(&self, table: Table) -> Option<&Overlay> {
        self.overlays.iter().find(|overlay| overlay.table == table)
    }

    fn overlay_mut(&mut self, table: Table) -> &mut Overlay {
        let at = self.overlays.iter().position(|it| it.table == table).unwrap_or_else(|| {
            self.overlays.push(Overlay::new(table));
            self.overlays.len() - 1
        });
        &mut self.overlays[at]
    }
}
