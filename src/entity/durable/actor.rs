//! The actor of one durable entity, and how it answers callers. See [`wake`](super::wake) for the rest.
//!
//! It never waits for a commit: each command runs on the state that the last one left, and the
//! runtime releases its reply. If a write is refused or a command fails halfway, the state in
//! memory is dropped, and read again once all earlier writes show. If a write fails later, the
//! lease is over.

use std::sync::Arc;

use actix::Message;
use bytes::Bytes;

use super::{
    Entity,
    loaded::{CommandError, CommandOutcome, DELETE, EncodedCommand, LoadedEntity},
    records::{Published, head_key_parts},
    spec::EntityRules,
};
use crate::{
    actor::{AsyncActor, AsyncHandler, Ctx, Failure, Reason},
    env::Moment,
    remote::{Envelope, REPEAT_WINDOW, Responder},
    runtime::{
        OwnerId, Pressure, QueuedCall, RequestId, ShardRuntime, Timeline, Transaction, Waiter,
        fingerprint, kind_prefix,
    },
    shard::{Format, Need, Table, Writes},
};

/// A caller's command.
#[derive(Message)]
#[rtype("()")]
pub(super) struct CommandCall {
    pub(super) call: QueuedCall,
    pub(super) arrived: Moment,
}

/// Why a command has left nothing to submit.
pub(super) enum NotSubmitted {
    Failed(CommandError),
    /// It can be run again once this has been put to use.
    Awaits(Need),
}

impl From<Reason> for NotSubmitted {
    fn from(reason: Reason) -> Self {
        Self::Failed(reason.into())
    }
}

/// What a caller's command waits for before it runs again.
enum Wait {
    Format(Need),
    /// For this target to catch up with its messages.
    Target(OwnerId),
}

/// `None` if the lease ended before it started; it then gets no message.
pub(super) struct EntityActor<A: Entity>(pub(super) Option<RunningEntity<A>>);

pub(super) struct RunningEntity<A: Entity> {
    pub(super) id: OwnerId,
    rules: Arc<EntityRules<A>>,
    pub(super) transaction: Transaction,
    pub(super) loaded: Option<LoadedEntity<A>>,
    /// Whether it has answered a call without keeping a record of it.
    has_unrecorded: bool,
    /// When a target that slowed it last caught up. Commands that were queued before then may wait
    /// afresh, so a burst to a target that makes progress is paced, and not refused.
    caught_up: Moment,
    /// See [`CommandOutcome::head`].
    pub(super) staged_head: Option<Option<Bytes>>,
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

impl<A: Entity> RunningEntity<A> {
    pub(super) fn new(key: Arc<str>, rules: Arc<EntityRules<A>>, shard: Arc<ShardRuntime>) -> Self {
        let id = OwnerId { kind: rules.kind.clone(), key };
        Self {
            transaction: Transaction::of_owner(shard, &id),
            id,
            rules,
            loaded: None,
            has_unrecorded: false,
            caught_up: Moment(0),
            staged_head: None,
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
        let mut too_much = Pressure::Slow;
        while let Some(mut responder) = call.responder.take() {
            let awaited = match loaded {
                // This checks the lease, after the state was read: so a read is linearizable.
                Ok(()) if responder.begin() => {
                    self.answer(&call.envelope, arrived, too_much, responder)
                }
                Ok(()) => None,
                Err(reason) => return responder.refuse(reason),
            };
            if is_unreadable {
                // No other command may run on the stand-in, even if this one was not carried out.
                self.loaded = None;
            }
            let Some((wait, responder)) = awaited else { return };
            call.responder = Some(responder);
            let shard = self.transaction.shard();
            let waited = match wait {
                Wait::Format(need) => shard.releases.require(&need).await,
                Wait::Target(target) => {
                    too_much = Pressure::Refuse;
                    let waited = shard.env().now().since(arrived.max(self.caught_up));
                    if shard.slow_down(&self.id, &target, waited).await {
                        self.caught_up = shard.env().now();
                    }
                    Ok(())
                }
            };
            loaded = match waited {
                Ok(()) => self.load().await,
                refused => refused,
            };
        }
    }

    pub(super) async fn load(&mut self) -> Result<(), Reason> {
        if self.loaded.is_none() {
            // An earlier activation may have writes on their way.
            self.transaction.settle().await.map_err(|_| Reason::Moved)?;
            let shard = self.transaction.shard();
            self.loaded = Some(LoadedEntity::load(&self.id, &shard.lease.state(), &shard.remotes)?);
        }
        Ok(())
    }

    /// Answers the call, unless its command must wait. Then it says for what, and gives the responder back.
    fn answer(
        &mut self,
        envelope: &Envelope,
        arrived: Moment,
        too_much: Pressure,
        responder: Responder,
    ) -> Option<(Wait, Responder)> {
        let Some(key) = &envelope.request else {
            let cause = format!("{} is durable on this node only", self.id.kind);
            responder.refuse(Reason::Unknown(cause));
            return None;
        };
        let had_unrecorded = std::mem::replace(&mut self.has_unrecorded, true);
        let internal = RequestId::internal(key, &self.id);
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
        let outcome = match self.run(&command, too_much) {
            Ok(outcome) => outcome,
            Err(NotSubmitted::Awaits(need)) => return Some((Wait::Format(need), responder)),
            Err(NotSubmitted::Failed(error)) => {
                return match error {
                    CommandError::Panicked(_) => fail_as_unknown(responder, Reason::Panicked),
                    CommandError::Refused(reason) => self.reply(responder, Err(reason)),
                    CommandError::Crowded(target) if too_much == Pressure::Slow => {
                        Some((Wait::Target(target), responder))
                    }
                    CommandError::Crowded(_) => self.reply(responder, Err(Reason::MailboxFull)),
                };
            }
        };
        // A command that changed nothing left no record. Run again behind its sender's later
        // commands, it could undo them.
        if key.is_repeat && !outcome.is_read() && self.transaction.is_overtaken(&internal) {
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
        self.stage(outcome);
        self.write_head();
        match self.transaction.try_submit(caller) {
            Ok(()) => self.has_unrecorded = had_unrecorded,
            Err(_) => self.roll_back(),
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

    /// After an error the entity must be loaded again. The command fails if it sends to a target
    /// whose pressure is `too_much`.
    pub(super) fn run(
        &mut self,
        command: &EncodedCommand<'_>,
        too_much: Pressure,
    ) -> Result<CommandOutcome, NotSubmitted> {
        let mut loaded = self.loaded.take().expect("it is loaded before every command");
        let shard = self.transaction.shard();
        let has_room = |target: &OwnerId| shard.pressure(&self.id, target) < too_much;
        let mut outcome =
            match loaded.run(&self.id, &self.rules, &shard.remotes, command, &has_room) {
                Ok(outcome) => outcome,
                Err(error) => {
                    self.loaded = LoadedEntity::<A>::survives(command, &error).then_some(loaded);
                    return Err(NotSubmitted::Failed(error));
                }
            };
        self.check_formats(&mut outcome)?;
        self.loaded = Some(loaded);
        Ok(outcome)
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

    /// Adds `outcome` to the transaction, but for the head: of several only the last is written.
    pub(super) fn stage(&mut self, outcome: CommandOutcome) {
        let Self { id, transaction, .. } = self;
        self.staged_head = outcome.head.or(self.staged_head.take());
        transaction.write(outcome.writes);
        if let Some(published) = outcome.published {
            let time = transaction.shard().now(Timeline::Date);
            let elapsed = transaction.shard().now(Timeline::Elapsed);
            let published = Published { time, elapsed, ..published };
            transaction.append(Table::Feed, kind_prefix(&id.kind), &published);
        }
        outcome.messages.into_iter().for_each(|message| transaction.send(id, message));
        if outcome.due_before != outcome.due {
            transaction.move_timer(id, Timeline::Date, outcome.due_before, outcome.due);
        }
    }

    /// It comes before every submission.
    pub(super) fn write_head(&mut self) {
        let Some(head) = self.staged_head.take() else { return };
        let mut writes = Writes::default();
        writes.change(
            Table::Heads,
            &head_key_parts(&self.id),
            head.as_deref().as_ref().map(std::slice::from_ref),
        );
        self.transaction.write(writes);
    }

    pub(super) fn roll_back(&mut self) {
        self.transaction.roll_back();
        self.staged_head = None;
        self.loaded = None;
    }
}

fn fail_as_unknown<T>(responder: Responder, reason: Reason) -> Option<T> {
    responder.fail(Failure::OutcomeUnknown(reason));
    None
}
