//! The actor of one durable entity.
//!
//! It never waits for a commit: each command runs on the state that the last one left, and the
//! runtime releases its reply. If a write is refused or a command fails halfway, the state in
//! memory is dropped, and read again once all earlier writes show. If a write fails later, the
//! lease is over.

use std::sync::Arc;

use actix::Message;
use bytes::Bytes;
use tokio::sync::oneshot;

use super::{
    Entity,
    loaded::{CommandOutcome, DELETE, EncodedCommand, LoadedEntity},
    records::Published,
    spec::EntityRules,
};
use crate::{
    actor::{AsyncActor, AsyncHandler, Ctx, Failure, Reason},
    env::Moment,
    remote::{Envelope, REPEAT_WINDOW, Responder},
    runtime::{
        BACKGROUND_BACKLOG_MAX, BACKLOG_MAX, OwnerId, QueuedCall, RequestId, ShardRuntime,
        Timeline, Transaction, Waiter, fingerprint, kind_prefix,
    },
    shard::{Format, Need, Table, Writes, after},
};

/// A caller's command.
#[derive(Message)]
#[rtype("()")]
pub(super) struct CommandCall {
    pub(super) call: QueuedCall,
    pub(super) arrived: Moment,
}

/// See [`ServiceHost::wake`](crate::runtime::ServiceHost::wake).
#[derive(Message)]
#[rtype("()")]
pub(super) struct Wake(pub(super) oneshot::Sender<()>);

/// Why a command has left nothing to submit.
enum NotSubmitted {
    Refused(Reason),
    /// It can be run again once this has been put to use.
    Awaits(Need),
}

impl From<Reason> for NotSubmitted {
    fn from(reason: Reason) -> Self {
        Self::Refused(reason)
    }
}

/// `None` if the lease ended before it started; it then gets no message.
pub(super) struct EntityActor<A: Entity>(pub(super) Option<RunningEntity<A>>);

pub(super) struct RunningEntity<A: Entity> {
    id: OwnerId,
    rules: Arc<EntityRules<A>>,
    transaction: Transaction,
    loaded: Option<LoadedEntity<A>>,
    /// Whether it has answered a call without keeping a record of it.
    has_unrecorded: bool,
    /// The inbox has been handled up to this key.
    inbox_from: Option<Vec<u8>>,
    /// The highest versions of its state and of its events that it has seen to be in use.
    state_version_in_use: Option<u32>,
    event_version_in_use: Option<u32>,
}

impl<A: Entity> AsyncActor for EntityActor<A> {}

impl<A: Entity> AsyncHandler<CommandCall> for EntityActor<A> {
    async fn handle(&mut self, command: CommandCall, _: &mut Ctx<Self>) {
        if let Some(entity) = &mut self.0 {
            entity.handle(command.call, command.arrived).await;
        }
    }
}

impl<A: Entity> AsyncHandler<Wake> for EntityActor<A> {
    async fn handle(&mut self, Wake(done): Wake, _: &mut Ctx<Self>) {
        let Some(entity) = &mut self.0 else { return };
        let reminded = entity.handle_reminders().await;
        match reminded.and(entity.handle_inbox().await) {
            Ok(()) => entity.transaction.release_after_commit(Waiter::Task(done)),
            Err(Reason::Moved | Reason::MailboxFull) => {}
            Err(reason) => warn_of_retry(&entity.id, &reason),
        }
    }
}

fn warn_of_retry(OwnerId { kind, key }: &OwnerId, reason: &Reason) {
    let kind = &**kind;
    tracing::warn!(kind, ?key, %reason, "a reminder or a message failed; it is kept, and tried again");
}

impl<A: Entity> RunningEntity<A> {
    pub(super) fn new(key: Arc<str>, rules: Arc<EntityRules<A>>, shard: Arc<ShardRuntime>) -> Self {
        Self {
            id: OwnerId { kind: rules.kind.clone(), key },
            rules,
            transaction: Transaction::new(shard),
            loaded: None,
            has_unrecorded: false,
            inbox_from: None,
            state_version_in_use: None,
            event_version_in_use: None,
        }
    }

    async fn handle(&mut self, mut call: QueuedCall, arrived: Moment) {
        let mut loaded = self.load().await;
        let is_unreadable = matches!(loaded, Err(Reason::Unreadable(_)));
        if is_unreadable && *call.envelope.name == *DELETE {
            let stand_in = LoadedEntity::unreadable(&self.id, &self.transaction.lease().state());
            loaded = stand_in.map(|it| self.loaded = Some(it));
        }
        while let Some(mut responder) = call.responder.take() {
            let awaited = match loaded {
                // This checks the lease, after the state was read: so a read is linearizable.
                Ok(()) if responder.begin() => self.answer(&call.envelope, arrived, responder),
                Ok(()) => None,
                Err(reason) => return responder.refuse(reason),
            };
            if is_unreadable {
                // No other command may run on the stand-in, even if this one was not carried out.
                self.loaded = None;
            }
            let Some((need, responder)) = awaited else { return };
            call.responder = Some(responder);
            loaded = match self.transaction.shard().releases.require(&need).await {
                Ok(()) => self.load().await,
                refused => refused,
            };
        }
    }

    async fn load(&mut self) -> Result<(), Reason> {
        if self.loaded.is_none() {
            let shard = self.transaction.shard();
            // An earlier activation may have writes on their way.
            shard.lease.settled().await.map_err(|_| Reason::Moved)?;
            self.loaded = Some(LoadedEntity::load(&self.id, &shard.lease.state(), &shard.remotes)?);
        }
        Ok(())
    }

    /// Answers the call, unless its command must wait for a format to be put to use. Then it gives
    /// that, and the responder back.
    fn answer(
        &mut self,
        envelope: &Envelope,
        arrived: Moment,
        responder: Responder,
    ) -> Option<(Need, Responder)> {
        let Some(key) = &envelope.request else {
            let cause = format!("{} is durable on this node only", self.id.kind);
            responder.refuse(Reason::Unknown(cause));
            return None;
        };
        let had_unrecorded = std::mem::replace(&mut self.has_unrecorded, true);
        let internal = RequestId::internal(key, &self.id).brought_by(&responder);
        let keyed = RequestId::keyed(envelope, &self.id);
        match self.find_duplicate(keyed.as_ref().unwrap_or(&internal), envelope) {
            Ok(Some(first)) => return self.reply(responder, Ok(first)),
            Err(Reason::KeyReused) => return self.reply(responder, Err(Reason::KeyReused)),
            Err(reason) => {
                responder.refuse(reason);
                return None;
            }
            Ok(None) => {}
        }
        // The record of its first attempt may have expired while it waited.
        if key.is_repeat && self.transaction.shard().env().now().since(arrived) > REPEAT_WINDOW {
            return fail_as_unknown(responder, Reason::Timeout);
        }
        let command = EncodedCommand::new(&envelope.name, &envelope.body);
        let outcome = match self.run(&command, BACKLOG_MAX) {
            Ok(outcome) => outcome,
            Err(NotSubmitted::Refused(Reason::Panicked)) => {
                return fail_as_unknown(responder, Reason::Panicked);
            }
            Err(NotSubmitted::Refused(reason)) => return self.reply(responder, Err(reason)),
            Err(NotSubmitted::Awaits(need)) => return Some((need, responder)),
        };
        // A command that changed nothing left no record. Run again behind its sender's later
        // commands, it could undo them.
        if key.is_repeat
            && !outcome.is_read()
            && self.transaction.is_overtaken(&internal) != Ok(false)
        {
            self.loaded = None;
            return fail_as_unknown(responder, Reason::Moved);
        }
        // A repeat is always recorded, since its first attempt may still be on its way by a relay.
        if outcome.is_read() && keyed.is_none() && !key.is_repeat {
            return self.reply(responder, Ok(outcome.reply));
        }
        // Beside a caller's key, the internal one is needed only to show who has been overtaken.
        let internal = (keyed.is_none() || had_unrecorded).then_some(internal);
        for id in keyed.into_iter().chain(internal) {
            self.transaction.record_reply(id, outcome.reply.clone());
        }
        let caller = Waiter::Caller(responder, Ok(outcome.reply.clone()));
        if self.submit(outcome, caller).is_ok() {
            self.has_unrecorded = had_unrecorded;
        }
        None
    }

    fn find_duplicate(
        &mut self,
        id: &RequestId,
        envelope: &Envelope,
    ) -> Result<Option<Bytes>, Reason> {
        let rules = &self.rules;
        let in_format_1 = |shard: &ShardRuntime| {
            let to_compact = rules.command(&envelope.name)?.to_compact;
            let body = shard.remotes.scope(|| Ok(to_compact(&envelope.body))).ok()??;
            Some(fingerprint(&envelope.name, &body))
        };
        self.transaction.find_duplicate(id, &in_format_1).map_err(Failure::into_reason)
    }

    /// For a call that has written nothing. Its reply may still rest on earlier writes.
    fn reply<T>(&self, responder: Responder, reply: Result<Bytes, Reason>) -> Option<T> {
        self.transaction.release_after_commit(Waiter::Caller(responder, reply));
        None
    }

    /// After an error the entity must be loaded again.
    fn run(
        &mut self,
        command: &EncodedCommand<'_>,
        backlog_max: i64,
    ) -> Result<CommandOutcome, NotSubmitted> {
        let mut loaded = self.loaded.take().expect("it is loaded before every command");
        let remotes = &self.transaction.shard().remotes;
        let mut outcome = loaded.run(&self.id, &self.rules, remotes, command)?;
        if !outcome.messages.is_empty() && self.transaction.outbox_len() >= backlog_max {
            return Err(Reason::MailboxFull.into());
        }
        self.check_formats(&mut outcome)?;
        self.loaded = Some(loaded);
        Ok(outcome)
    }

    /// Runs a message or a reminder. Those are tried again anyway, so they wait for nothing.
    fn run_in_background(
        &mut self,
        command: &EncodedCommand<'_>,
    ) -> Result<CommandOutcome, Reason> {
        self.run(command, BACKGROUND_BACKLOG_MAX).map_err(|halt| match halt {
            NotSubmitted::Refused(reason) => reason,
            NotSubmitted::Awaits(_) => Reason::MailboxFull,
        })
    }

    /// Whether all that `outcome` would store is in use.
    fn check_formats(&mut self, outcome: &mut CommandOutcome) -> Result<(), NotSubmitted> {
        let releases = &self.transaction.shard().releases;
        let new_state = outcome.state_version.filter(|it| Some(*it) > self.state_version_in_use);
        let new_events = outcome.event_version.filter(|it| Some(*it) > self.event_version_in_use);
        let mut needs = Vec::new();
        needs.extend(new_state.map(|version| Format::entity(&self.id.kind).at(version)));
        needs.extend(new_events.map(|version| Format::events(&self.id.kind).at(version)));
        needs.extend(outcome.formats.drain(..).map(|format| releases.written(format)));
        if let Some(at) = releases.check_all(&needs).map_err(|(_, reason)| reason)? {
            return Err(NotSubmitted::Awaits(needs.swap_remove(at)));
        }
        self.state_version_in_use = new_state.or(self.state_version_in_use);
        self.event_version_in_use = new_events.or(self.event_version_in_use);
        Ok(())
    }

    fn submit(&mut self, outcome: CommandOutcome, waiter: Waiter) -> Result<(), Reason> {
        let submitted = submit_outcome(&mut self.transaction, &self.id, outcome, waiter);
        if submitted.is_err() {
            self.transaction.roll_back();
            self.loaded = None;
        }
        submitted
    }

    /// Handles the reminders that are due, earliest first. One that fails holds up no other.
    async fn handle_reminders(&mut self) -> Result<(), Reason> {
        self.load().await?;
        let now = self.transaction.shard().now(Timeline::Date);
        let mut due = std::collections::BTreeSet::new();
        for (name, reminder) in self.loaded.iter().flat_map(|it| &it.reminders) {
            due.extend((reminder.due <= now).then(|| (reminder.due, name.clone())));
        }
        let mut all = Ok(());
        for (_, name) in due {
            self.load().await?;
            // An earlier one may have cancelled or moved it.
            let current = self.loaded.as_ref().and_then(|it| it.reminders.get(&name));
            let Some(reminder) = current.filter(|it| it.due <= now).cloned() else { continue };
            let command = EncodedCommand::new(&reminder.command, &reminder.body);
            let command = EncodedCommand { reminder: Some((&name, now)), ..command };
            let outcome = self.run_in_background(&command);
            all = all.and(outcome.and_then(|outcome| self.submit(outcome, Waiter::Nobody)));
        }
        // One that failed stays the earliest, so the entity's timer does not fire for the others.
        // The retries of this wake handle those.
        all?;
        if let Some(due) = self.loaded.as_ref().and_then(LoadedEntity::next_due) {
            self.transaction.keep_timer(Timeline::Date, due);
        }
        self.transaction.try_submit(Writes::default(), Waiter::Nobody)
    }

    /// Handles the front of the inbox, in order. A message that fails holds up those behind it.
    async fn handle_inbox(&mut self) -> Result<(), Reason> {
        self.load().await?;
        let page = self.transaction.read_inbox(&self.id, self.inbox_from.as_deref());
        for entry in page.map_err(Failure::into_reason)? {
            let (key, message) = entry.map_err(Failure::into_reason)?;
            let mut outcome =
                self.run_in_background(&EncodedCommand::new(&message.name, &message.body))?;
            outcome.messages.extend(message.reply_to.map(|to| to.answer(&outcome.reply)));
            self.transaction.remove_from_inbox(key.clone());
            self.submit(outcome, Waiter::Nobody)?;
            self.inbox_from = Some(after(&key));
        }
        Ok(())
    }
}

fn fail_as_unknown<T>(responder: Responder, reason: Reason) -> Option<T> {
    responder.fail(Failure::OutcomeUnknown(reason));
    None
}

fn submit_outcome(
    transaction: &mut Transaction,
    id: &OwnerId,
    outcome: CommandOutcome,
    waiter: Waiter,
) -> Result<(), Reason> {
    if let Some(published) = outcome.published {
        let time = transaction.shard().now(Timeline::Date);
        let elapsed = transaction.shard().now(Timeline::Elapsed);
        let published = Published { time, elapsed, ..published };
        transaction.append(Table::Feed, kind_prefix(&id.kind), &published);
    }
    outcome.messages.iter().for_each(|message| transaction.send(message));
    if outcome.due_before != outcome.due {
        transaction.move_timer(id, Timeline::Date, outcome.due_before, outcome.due);
    }
    transaction.try_submit(outcome.writes, waiter)
}
