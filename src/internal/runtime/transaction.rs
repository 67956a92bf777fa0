//! Gathers what must commit together, and submits it as one log entry.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use bytes::Bytes;
use serde::Serialize;

use super::{
    DeferredReply, Depth, DurableMessage, OwnerId, ReplyTo, RequestId, ShardRuntime, Timeline,
    Waiter, WriteStamp,
    backlog::Backlog,
    call_records::CallKey,
    overlay::Overlay,
    read_record,
    records::{PairId, Stall, shard_key},
    request_keys::{IdempotencyKey, Key},
    service::encode_reply,
    unreadable,
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    remote::Responder,
    shard::{Lease, Table, Writes},
};

/// Beyond this a step should submit before it adds more. One more turn of a workflow then still
/// fits into the entry.
pub(crate) const LARGE_BYTES: usize = 512 * 1024;

/// About one round of the log. With a longer one, entities would take all the room that is freed.
pub(super) const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// One writer's way to its shard: one entity's, or one service's. It is used again after each
/// submission, and its reads see all that it has written, committed or not.
pub(crate) struct Transaction {
    shard: Arc<ShardRuntime>,
    /// One for each table that it has written.
    overlays: Vec<Overlay>,
    draft: Draft,
    /// A hash of the one owner for which it writes, if there is just one.
    owner: Option<u64>,
    /// The number of its last submission, on which every later reply rests.
    last_submission: u64,
}

/// What has not been submitted yet, beside the changes in the overlays.
#[derive(Default)]
struct Draft {
    /// At least the size of all changes, and 0 only if there is none.
    bytes: usize,
    /// Those that reads do not see.
    writes: Writes,
    appends: Vec<Append>,
    inbox_removals: Vec<(OwnerId, WriteStamp, Depth)>,
    stalls: Vec<Stall>,
    /// By [`Timeline`], the earliest time that the scan of timers must learn of.
    earliest_timers: [Option<u64>; 2],
    /// A step answers one call.
    call_record: Option<(CallKey, Bytes)>,
    keyed_reply: Option<(IdempotencyKey, Bytes)>,
    deferred_replies: Vec<(DeferredReply, Bytes)>,
}

/// A record whose key ends in the entry's stamp, which is known only when that is submitted.
struct Append {
    to: AppendTo,
    record: Bytes,
}

enum AppendTo {
    Outbox(ShardId, OwnerId, Depth),
    Inbox(OwnerId, Depth),
    Other(Table, Vec<u8>),
}

impl Draft {
    fn moves_messages(&self) -> bool {
        let is_message = |append: &Append| !matches!(append.to, AppendTo::Other(..));
        self.appends.iter().any(is_message)
            || !self.inbox_removals.is_empty()
            || !self.stalls.is_empty()
    }

    fn count_messages(&self, stamp: WriteStamp, backlog: &mut Backlog) {
        for (n, append) in self.appends.iter().enumerate() {
            match &append.to {
                AppendTo::Outbox(shard, to, depth) => {
                    backlog.add_to_outbox(*shard, to, stamp.nth(n), *depth)
                }
                AppendTo::Inbox(owner, depth) => backlog.inbox.add(owner, stamp.nth(n), *depth),
                AppendTo::Other(..) => {}
            }
        }
        for (owner, stamp, depth) in &self.inbox_removals {
            backlog.inbox.remove(owner, *stamp, *depth);
        }
        self.stalls.iter().for_each(|stall| backlog.parked.update(stall));
    }
}

impl Transaction {
    pub(crate) fn new(shard: Arc<ShardRuntime>) -> Self {
        Self {
            shard,
            overlays: Vec::new(),
            draft: Draft::default(),
            owner: None,
            last_submission: 0,
        }
    }

    /// For the only writer of `owner`'s records.
    pub(crate) fn of_owner(shard: Arc<ShardRuntime>, owner: &OwnerId) -> Self {
        Self { owner: Some(owner.hash()), ..Self::new(shard) }
    }

    /// Resolves when the store shows all that this writer, and any before it, has submitted.
    pub(crate) async fn settle(&self) -> Result<(), Failure> {
        match self.owner.is_some_and(|owner| self.shard.replies.is_settled_for(owner)) {
            true => Ok(()),
            false => self.lease().settled().await,
        }
    }

    pub(crate) fn shard(&self) -> &Arc<ShardRuntime> {
        &self.shard
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.shard.lease
    }

    pub(crate) fn get<R: Record>(&self, table: Table, key: &[u8]) -> Result<Option<R>, Failure> {
        match self.overlay(table).and_then(|overlay| overlay.get(key)) {
            Some(written) => {
                written.as_ref().map(|it| R::from_record(it)).transpose().map_err(unreadable)
            }
            None => read_record(&self.lease().state(), table, key),
        }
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

    /// Reads do not see these before they show in the store.
    pub(crate) fn write(&mut self, writes: Writes) {
        self.draft.bytes += writes.bytes();
        self.draft.writes.extend(writes);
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
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Deduplication) {
            return Ok(None);
        }
        let found = match id.0 {
            Key::Idempotency(ref key) => key.find_duplicate(older_fingerprint, &self.shard),
            Key::Internal(key) => {
                let found = self.shard.call_records.lock().find(key)?;
                found.map(|found| found.read(key, self.lease())).transpose()
            }
        };
        // Another writer may have submitted the record, which may not have committed yet.
        if found != Ok(None) {
            self.last_submission = self.shard.replies.next_submission() - 1;
        }
        found
    }

    /// Whether the same node has had a later request to the same owner recorded.
    pub(crate) fn is_overtaken(&self, internal: &RequestId) -> bool {
        matches!(internal.0, Key::Internal(key) if self.shard.call_records.lock().is_overtaken(key))
    }

    /// Later attempts of this request will be given `reply`.
    pub(crate) fn record_reply(&mut self, id: RequestId, reply: Bytes) {
        self.draft.bytes += 1 + reply.len();
        let was_free = match id.0 {
            Key::Internal(key) => self.draft.call_record.replace((key, reply)).is_none(),
            Key::Idempotency(key) => self.draft.keyed_reply.replace((key, reply)).is_none(),
        };
        assert!(was_free, "a step has answered two calls");
    }

    /// The message is handled exactly once, after the earlier ones of `from` to the same target.
    /// The sender heeds the target's [pressure](ShardRuntime::pressure).
    pub(crate) fn send(&mut self, from: &OwnerId, message: DurableMessage) {
        let sent = self.shard.now(Timeline::Date);
        let message = DurableMessage { from: Some(from.clone()), sent, ..message };
        let to = message.target();
        let shard = self.shard.shard_of(&to);
        self.append_to(AppendTo::Outbox(shard, to, message.depth()), message.to_record());
    }

    /// Asks for an earlier call back. The caller is sent either its reply or
    /// [`Withdrawn`](super::Withdrawn), once.
    pub(crate) fn withdraw(&mut self, to: OwnerId, call: ReplyTo) {
        self.send(&call.caller(), call.withdrawal(to));
    }

    pub(crate) fn add_to_inbox(&mut self, message: &DurableMessage) {
        self.append_to(AppendTo::Inbox(message.target(), message.depth()), message.to_record());
    }

    pub(super) fn remove_from_inbox(
        &mut self,
        key: &[u8],
        stamp: WriteStamp,
        message: &DurableMessage,
    ) {
        self.draft.bytes += key.len();
        self.draft.writes.delete(Table::Inbox, key);
        self.draft.inbox_removals.push((message.target(), stamp, message.depth()));
    }

    /// One with no message left is deleted.
    pub(super) fn set_stall(&mut self, pair: PairId, stall: Stall) {
        match stall.depth.messages {
            0 => self.delete(Table::Stalls, pair.0.into()),
            _ => self.put(Table::Stalls, pair.0.into(), &stall),
        }
        self.draft.stalls.push(stall);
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
            match is_set {
                true => self.draft.writes.put(timeline.table(), &key, Bytes::new()),
                false => self.draft.writes.delete(timeline.table(), &key),
            }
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
        self.draft.deferred_replies.push((call, encode_reply(reply)));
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
            let writes = self.draft.writes.clone();
            match self.try_submit(Waiter::Nobody) {
                Err(Reason::MailboxFull) => self.draft.writes = writes,
                outcome => return outcome.map_err(Failure::NotDelivered),
            }
            tokio::time::sleep(ROOM_POLL_INTERVAL).await;
        }
    }

    /// Submits the changes, unless the shard has no room. `waiter` is released after the commit, or
    /// else refused. After an error, roll back.
    pub(crate) fn try_submit(&mut self, waiter: Waiter) -> Result<(), Reason> {
        if self.is_empty() {
            self.release_after_commit(waiter);
        } else {
            let writes = std::mem::take(&mut self.draft.writes);
            // Held from before the proposal, so that nobody finds a message that is not counted.
            let backlog = self.draft.moves_messages().then(|| self.shard.backlog.lock());
            let mut records =
                self.draft.call_record.as_ref().map(|_| self.shard.call_records.lock());
            let mut cell = None;
            let entry = |stamp| {
                let mut writes = self.entry(writes, stamp);
                if let Some((records, (key, reply))) =
                    records.as_ref().zip(self.draft.call_record.as_ref())
                {
                    if !records.has_room_for(*key) {
                        return Err(Reason::MailboxFull);
                    }
                    cell = records.write(*key, reply, &mut writes);
                }
                Ok(writes)
            };
            let number = self.shard.replies.submit(self.owner, entry, waiter)?;
            if let (Some(mut records), Some(cell)) = (records.take(), cell) {
                let record = self.draft.call_record.take().expect("it has been written");
                records.submitted(record, cell, number, self.shard.replies.visible());
            }
            drop(records);
            if let Some(mut backlog) = backlog {
                let stamp = WriteStamp(self.lease().term().0, number, 0);
                self.draft.count_messages(stamp, &mut backlog);
                self.shard.messages_moved.fetch_max(number, SeqCst);
            }
            self.last_submission = number;
            self.overlays.iter_mut().for_each(|overlay| overlay.submitted(number));
        }
        let draft = std::mem::take(&mut self.draft);
        self.announce(draft);
        Ok(())
    }

    /// Releases `waiter` once all that this writer has submitted has committed.
    pub(crate) fn release_after_commit(&self, waiter: Waiter) {
        self.shard.replies.release_after(self.last_submission, waiter);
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
        if let Some((key, reply)) = &self.draft.keyed_reply {
            key.write(reply, &self.shard, &mut writes);
        }
        for (n, Append { to, record }) in self.draft.appends.iter().enumerate() {
            let stamp = stamp.nth(n);
            let (table, key) = match to {
                AppendTo::Outbox(shard, ..) => (Table::Outbox, stamp.after(&shard_key(*shard))),
                AppendTo::Inbox(owner, _) => (Table::Inbox, stamp.after(&owner.key(&[]))),
                AppendTo::Other(table, prefix) => (*table, stamp.after(prefix)),
            };
            writes.put(table, &key, record.clone());
        }
        writes
    }

    /// Tells the shard's background work of a draft that has just been submitted.
    fn announce(&self, draft: Draft) {
        let shard = &*self.shard;
        if let Some((key, reply)) = draft.keyed_reply {
            let mut recent = shard.recent_replies.lock();
            recent.forget(shard.replies.visible());
            recent.remember(self.last_submission, key, reply);
        }
        for append in draft.appends {
            match append.to {
                AppendTo::Outbox(to, ..) => shard.to_send.push(to),
                AppendTo::Inbox(owner, _) => shard.wake(owner),
                AppendTo::Other(..) => {}
            }
        }
        if !draft.stalls.is_empty() {
            shard.stalls_changed.notify_one();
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
