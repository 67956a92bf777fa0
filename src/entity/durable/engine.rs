//! The actor of one durable entity.
//!
//! It never waits for a commit: each command runs on the state that the last one left, and its
//! reply is handed to the ledger. If a write is refused or a command fails halfway, the instance is
//! dropped, and read again once all earlier writes show. If a write fails later, the lease is over.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use actix::Message;
use tokio::sync::oneshot;

use super::{
    Entity,
    definition::Rules,
    instance::{DELETE, Instance, Order, Outcome},
    ledger::{Ledger, Waiter, unreadable},
    post::BACKLOG_MAX,
    records::{EntityId, Mail, Published, Stamp, kind_prefix, millis, shard_key},
    requests::{Recent, Request},
};
use crate::{
    actor::{AsyncActor, AsyncHandler, Ctx, Failure, Reason},
    codec::cbor::Record,
    env::Moment,
    placement,
    remote::{Envelope, REPEAT_WINDOW, Responder},
    shard::{Format, Need, Table, after, prefix_end},
};

/// Messages from the inbox that are handled before callers get a turn.
const INBOX_PAGE_BYTES: usize = 32 * 1024;

/// Messages and reminders may fill the outbox further than callers may. With the same bound, two
/// full shards that write to each other would both wait for ever.
pub(super) const BACKGROUND_BACKLOG_MAX: i64 = 10 * BACKLOG_MAX;

/// A caller's command.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Call {
    pub(super) envelope: Envelope,
    pub(super) responder: Option<Responder>,
    pub(super) arrived: Moment,
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(untaken) = self.responder.take() {
            untaken.refuse(Reason::Stopped);
        }
    }
}

/// See to due reminders and the inbox. The sender is told if all went well, once that is durable.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Wake(pub(super) oneshot::Sender<()>);

/// Why a command has left nothing to submit.
enum Halt {
    Refused(Reason),
    /// It can be run again once this has been put to use.
    Awaits(Need),
}

impl From<Reason> for Halt {
    fn from(reason: Reason) -> Self {
        Self::Refused(reason)
    }
}

impl Halt {
    /// For a message or a reminder, which is tried again anyway.
    fn into_reason(self) -> Reason {
        match self {
            Self::Refused(reason) => reason,
            Self::Awaits(_) => Reason::MailboxFull,
        }
    }
}

pub(super) struct Engine<A: Entity> {
    id: EntityId,
    rules: Arc<Rules<A>>,
    /// `None` if the lease ended before it started; it then gets no message.
    ledger: Option<Arc<Ledger>>,
    instance: Option<Instance<A>>,
    /// The number of its last submission, on which every later reply rests.
    last_write: u64,
    recent: Recent,
    /// Whether it has answered a call without keeping a record of it.
    has_unrecorded: bool,
    /// The inbox has been handled up to this key.
    inbox_from: Option<Vec<u8>>,
    /// The versions of its state and events that it has seen to be in use.
    cleared: [Option<u32>; 2],
}

impl<A: Entity> AsyncActor for Engine<A> {}

impl<A: Entity> AsyncHandler<Call> for Engine<A> {
    async fn handle(&mut self, mut call: Call, _: &mut Ctx<Self>) {
        let Some(ledger) = self.ledger.clone() else { return };
        let mut loaded = self.load(&ledger).await;
        if matches!(loaded, Err(Reason::Unreadable(_))) && *call.envelope.name == *DELETE {
            loaded =
                Instance::wreck(&self.id, &ledger.lease.state()).map(|it| self.instance = Some(it));
            let responder = call.responder.take_if(|_| loaded.is_ok());
            if let Some(mut responder) = responder
                && responder.begin()
            {
                self.call(&ledger, &mut call, responder);
            }
            // No other command may run on it, even if this one was not carried out.
            self.instance = None;
        }
        while let Some(mut responder) = call.responder.take() {
            let awaited = match loaded {
                // This checks the lease, after the state was read: so a read is linearizable.
                Ok(()) if responder.begin() => self.call(&ledger, &mut call, responder),
                Ok(()) => return,
                Err(reason) => return responder.refuse(reason),
            };
            let Some(need) = awaited else { return };
            loaded = match ledger.formats.require(&need).await {
                Ok(()) => self.load(&ledger).await,
                refused => refused,
            };
        }
    }
}

impl<A: Entity> AsyncHandler<Wake> for Engine<A> {
    async fn handle(&mut self, Wake(done): Wake, _: &mut Ctx<Self>) {
        let Some(ledger) = self.ledger.clone() else { return };
        let outcomes = [self.ring(&ledger).await, self.drain(&ledger).await];
        match outcomes.into_iter().find_map(Result::err) {
            None => ledger.release_after(self.last_write, Waiter::Task(done)),
            Some(Reason::Moved | Reason::MailboxFull) => {}
            Some(reason) => {
                let kind = &*self.id.kind;
                let key = &*self.id.key;
                tracing::warn!(kind, ?key, %reason, "a reminder or a message failed; it is kept, and tried again");
            }
        }
    }
}

impl<A: Entity> Engine<A> {
    pub(super) fn new(key: Arc<str>, rules: Arc<Rules<A>>, ledger: Option<Arc<Ledger>>) -> Self {
        let id = EntityId { kind: rules.kind.clone(), key };
        Self {
            id,
            rules,
            ledger,
            instance: None,
            last_write: 0,
            recent: Recent::default(),
            has_unrecorded: false,
            inbox_from: None,
            cleared: [None; 2],
        }
    }

    async fn load(&mut self, ledger: &Ledger) -> Result<(), Reason> {
        if self.instance.is_none() {
            // An earlier instance may have writes on their way.
            ledger.lease.settled().await.map_err(|_| Reason::Moved)?;
            self.instance = Some(Instance::load(&self.id, &ledger.lease.state(), &ledger.remotes)?);
        }
        Ok(())
    }

    /// If the command must wait for a first use, this gives that, and `call` has its responder back.
    fn call(&mut self, ledger: &Ledger, call: &mut Call, responder: Responder) -> Option<Need> {
        let mut awaited = None;
        self.answer(ledger, call, responder, &mut awaited);
        let (need, responder) = awaited?;
        call.responder = Some(responder);
        Some(need)
    }

    fn answer(
        &mut self,
        ledger: &Ledger,
        call: &Call,
        responder: Responder,
        awaited: &mut Option<(Need, Responder)>,
    ) {
        let Call { envelope, arrived, .. } = call;
        let Some(key) = &envelope.request else {
            return responder
                .refuse(Reason::Unknown(format!("{} is durable on this node only", self.id.kind)));
        };
        let had_unrecorded = std::mem::replace(&mut self.has_unrecorded, true);
        let internal = Request::internal(key, &self.id).brought_by(&responder);
        let keyed = Request::keyed(envelope, &self.id);
        let request = keyed.as_ref().unwrap_or(&internal);
        let last_write = self.last_write;
        let reply =
            |responder, reply| ledger.release_after(last_write, Waiter::Caller(responder, reply));
        match self.recent.find(request, ledger) {
            Ok(Some(first))
                if first.fingerprint == request.fingerprint
                    || first.is_for_compact(envelope, &self.rules, ledger) =>
            {
                return reply(responder, Ok(first.reply));
            }
            Ok(Some(_)) => return reply(responder, Err(Reason::KeyReused)),
            Err(failure) => return responder.refuse(failure.into_reason()),
            // The record of its first attempt may have expired while it waited.
            Ok(None) if key.is_repeat && ledger.env().now().since(*arrived) > REPEAT_WINDOW => {
                return responder.fail(Failure::OutcomeUnknown(Reason::Timeout));
            }
            Ok(None) => {}
        }
        let order = Order { name: &envelope.name, body: &envelope.body, reminder: None };
        let mut outcome = match self.run(ledger, &order, BACKLOG_MAX) {
            Ok(outcome) => outcome,
            Err(Halt::Refused(Reason::Panicked)) => {
                return responder.fail(Failure::OutcomeUnknown(Reason::Panicked));
            }
            Err(Halt::Refused(reason)) => return reply(responder, Err(reason)),
            Err(Halt::Awaits(need)) => {
                *awaited = Some((need, responder));
                return;
            }
        };
        // A command that changed nothing left no record. Run again behind its sender's later
        // commands, it could undo them.
        if key.is_repeat
            && !outcome.is_read()
            && self.recent.is_overtaken(&internal, ledger) != Ok(false)
        {
            self.instance = None;
            return responder.fail(Failure::OutcomeUnknown(Reason::Moved));
        }
        // A repeat is always recorded, since its first attempt may still be on its way by a relay.
        if outcome.is_read() && keyed.is_none() && !key.is_repeat {
            return reply(responder, Ok(outcome.reply));
        }
        // Beside a caller's key, the internal one is needed only to show who has been overtaken.
        let internal = (keyed.is_none() || had_unrecorded).then_some(internal);
        let requests = [keyed, internal];
        let answer = outcome.reply.clone();
        for request in requests.iter().flatten() {
            request.write(&answer, ledger, &mut outcome.writes);
        }
        if self.submit(ledger, outcome, Waiter::Caller(responder, Ok(answer.clone()))).is_ok() {
            self.has_unrecorded = had_unrecorded;
            for request in requests.into_iter().flatten() {
                self.recent.remember(self.last_write, request, answer.clone());
            }
        }
    }

    fn run(
        &mut self,
        ledger: &Ledger,
        order: &Order<'_>,
        backlog_max: i64,
    ) -> Result<Outcome, Halt> {
        let mut instance = self.instance.take().expect("it is loaded before every command");
        let mut outcome = instance.run(&self.id, &self.rules, &ledger.remotes, order)?;
        if !outcome.mail.is_empty() && ledger.in_outbox.load(Relaxed) >= backlog_max {
            return Err(Reason::MailboxFull.into());
        }
        self.check_formats(ledger, &mut outcome)?;
        self.instance = Some(instance);
        Ok(outcome)
    }

    /// Whether all that `outcome` would store is in use.
    fn check_formats(&mut self, ledger: &Ledger, outcome: &mut Outcome) -> Result<(), Halt> {
        let written = [outcome.state_version, outcome.event_version];
        let new = |at: usize| written[at].filter(|_| written[at] > self.cleared[at]);
        let state = new(0).map(|version| Format::entity(&self.id.kind).at(version));
        let events = new(1).map(|version| Format::events(&self.id.kind).at(version));
        let mail = outcome.formats.drain(..).map(|format| ledger.formats.written(format));
        let mut needs: Vec<_> = state.into_iter().chain(events).chain(mail).collect();
        if let Some(at) = ledger.formats.check_all(&needs).map_err(|(_, reason)| reason)? {
            return Err(Halt::Awaits(needs.swap_remove(at)));
        }
        self.cleared = [0, 1].map(|at| self.cleared[at].max(written[at]));
        Ok(())
    }

    fn submit(&mut self, ledger: &Ledger, outcome: Outcome, waiter: Waiter) -> Result<(), Reason> {
        let Outcome { mut writes, mail, published, due, .. } = outcome;
        let shards = ledger.remotes.shard_count().expect("a node with a lease has a cluster");
        let mail: Vec<_> = mail
            .iter()
            .map(|it| (placement::shard_of(it.key.as_bytes(), shards), it.to_record()))
            .collect();
        let published = published.map(|(sequence, events, deleted)| {
            let key = self.id.key.clone();
            let time = millis(ledger.env().cluster_time());
            Published { key, sequence, events, deleted, time, elapsed: ledger.elapsed() }
                .to_record()
        });
        let stamped = |stamp: Stamp| {
            for (n, (to, record)) in mail.iter().enumerate() {
                writes.put(Table::Outbox, &stamp.nth(n).after(&shard_key(*to)), record.clone());
            }
            if let Some(record) = published {
                writes.put(Table::Feed, &stamp.after(&kind_prefix(&self.id.kind)), record);
            }
            writes
        };
        self.last_write = ledger.submit(stamped, waiter).inspect_err(|_| self.instance = None)?;
        ledger.in_outbox.fetch_add(mail.len() as i64, Relaxed);
        mail.iter().for_each(|(to, _)| ledger.to_post.mark(*to));
        due.inspect(|due| ledger.alarms.announce(*due));
        Ok(())
    }

    /// Handles the reminders that are due, earliest first. One that fails holds up no other.
    async fn ring(&mut self, ledger: &Ledger) -> Result<(), Reason> {
        self.load(ledger).await?;
        let now = millis(ledger.env().cluster_time());
        let reminders = self.instance.iter().flat_map(|instance| &instance.reminders);
        let mut due: Vec<_> = reminders
            .filter(|(_, it)| it.due <= now)
            .map(|(name, it)| (it.due, name.clone()))
            .collect();
        due.sort();

        let mut all = Ok(());
        for (_, name) in due {
            self.load(ledger).await?;
            // An earlier one may have cancelled or moved it.
            let current = self.instance.as_ref().and_then(|it| it.reminders.get(&name));
            let Some(reminder) = current.filter(|it| it.due <= now).cloned() else { continue };
            let order = Order {
                name: &reminder.command,
                body: &reminder.body,
                reminder: Some((&name, now)),
            };
            let outcome =
                self.run(ledger, &order, BACKGROUND_BACKLOG_MAX).map_err(Halt::into_reason);
            all = all.and(outcome.and_then(|outcome| self.submit(ledger, outcome, Waiter::Nobody)));
        }
        // One that failed stays the earliest, and so hides the alarms of the others; the agenda's
        // retries ring those.
        all?;
        // The alarm that has rung may be for this time too: set again, or the time went back.
        self.instance
            .as_ref()
            .and_then(Instance::next_due)
            .inspect(|due| ledger.alarms.announce(*due));
        Ok(())
    }

    /// Handles the front of the inbox, in order. A message that fails holds up those behind it.
    async fn drain(&mut self, ledger: &Ledger) -> Result<(), Reason> {
        ledger.lease.settled().await.map_err(|_| Reason::Moved)?;
        self.load(ledger).await?;
        let prefix = self.id.key(&[]);
        let failed = |error: &dyn std::fmt::Display| unreadable(error).into_reason();
        let from = self.inbox_from.as_ref().unwrap_or(&prefix);
        let page = ledger
            .lease
            .state()
            .range(Table::Inbox, from, &prefix_end(&prefix), INBOX_PAGE_BYTES)
            .map_err(|error| failed(&error))?;
        for (key, record) in &page {
            let mail = Mail::from_record(record).map_err(|error| failed(&error))?;
            let order = Order { name: &mail.name, body: &mail.body, reminder: None };
            let mut outcome =
                self.run(ledger, &order, BACKGROUND_BACKLOG_MAX).map_err(Halt::into_reason)?;
            outcome.mail.extend(mail.reply_to.map(|to| to.answer(&outcome.reply)));
            outcome.writes.delete(Table::Inbox, key);
            self.submit(ledger, outcome, Waiter::Nobody)?;
            ledger.in_inbox.fetch_sub(1, Relaxed);
            self.inbox_from = Some(after(key));
        }
        if page.iter().map(|(key, record)| key.len() + record.len()).sum::<usize>()
            >= INBOX_PAGE_BYTES / 2
        {
            ledger.to_wake.mark(self.id.clone());
        }
        Ok(())
    }
}
