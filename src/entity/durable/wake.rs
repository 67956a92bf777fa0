//! How an entity handles its messages and its reminders: many in one entry.
//!
//! A reminder that fails is marked in the entity's head, and the entity is sent a message that stands
//! for it. So it is parked, tried again, listed and discarded as messages are.

use std::collections::BTreeSet;

use actix::Message;
use async_trait::async_trait;
use tokio::sync::oneshot;

use super::{
    Entity,
    actor::{EntityActor, NotSubmitted, RunningEntity},
    loaded::{CommandError, EncodedCommand},
    records::{Head, Reminder, Reminders, head_key, next_due, use_up},
};
use crate::{
    actor::{AsyncHandler, Ctx, Failure, Reason},
    codec::cbor::Record,
    runtime::{
        DurableMessage, Handled, LARGE_BYTES, OwnerId, Pressure, REMINDER, Recipient, Timeline,
        Transaction, Waiter, deliver, read_record,
    },
    shard::Table,
};

/// The messages that are handled before callers get a turn, at most.
const INBOX_PAGE_BYTES: usize = 128 * 1024;

/// Putting a format to use takes moments. A message that has waited longer has failed.
const FORMAT_WAIT_MS: u64 = 1000;

/// See [`ServiceHost::wake`](crate::runtime::ServiceHost::wake).
#[derive(Message)]
#[rtype("()")]
pub(super) struct Wake(pub(super) oneshot::Sender<()>);

impl<A: Entity> AsyncHandler<Wake> for EntityActor<A> {
    async fn handle(&mut self, Wake(done): Wake, _: &mut Ctx<Self>) {
        let Some(entity) = &mut self.0 else { return };
        let id = entity.id.clone();
        let delivered =
            deliver(entity, &id, INBOX_PAGE_BYTES).await.inspect_err(|_| entity.roll_back());
        let reminded = entity.handle_reminders().await.inspect_err(|_| entity.roll_back());
        match delivered.and(reminded).map_err(Failure::into_reason) {
            Ok(()) => entity.transaction.release_after_commit(Waiter::Task(done)),
            Err(Reason::Moved | Reason::MailboxFull | Reason::NoLeader) => {}
            Err(reason) => {
                let OwnerId { kind, key } = id;
                tracing::warn!(kind = &*kind, ?key, %reason, "an entity cannot be woken; it is tried again");
            }
        }
    }
}

#[async_trait(?Send)]
impl<A: Entity> Recipient for RunningEntity<A> {
    fn transaction(&mut self) -> &mut Transaction {
        &mut self.transaction
    }

    async fn handle_message(&mut self, message: &DurableMessage) -> Result<Handled, Failure> {
        if let failed @ Err(_) = self.load_for_wake().await? {
            return Ok(failed);
        }
        let reminders = &self.loaded.as_ref().expect("it has been loaded").reminders;
        match message.reminder() {
            Some(name) if stands_for(message, reminders) => {
                self.run_for_wake(message, Some(name)).await
            }
            // It has been cancelled or replaced.
            Some(_) => Ok(Ok(())),
            None => self.run_for_wake(message, None).await,
        }
    }

    async fn on_discard(&mut self, message: &DurableMessage) -> Result<(), Failure> {
        let Some(name) = message.reminder() else { return Ok(()) };
        let now = self.transaction.shard().now(Timeline::Date);
        let skip = |reminders: &mut Reminders| {
            if stands_for(message, reminders) {
                use_up(reminders, name, now);
            }
        };
        self.edit_reminders(skip).await
    }

    async fn submit(&mut self) -> Result<(), Failure> {
        self.write_head();
        self.transaction.submit().await.inspect_err(|_| self.roll_back())
    }
}

fn stands_for(message: &DurableMessage, reminders: &Reminders) -> bool {
    let reminder = message.reminder().and_then(|name| reminders.get(name));
    reminder.is_some_and(|it| it.is_parked && it.due == message.sent)
}

impl<A: Entity> RunningEntity<A> {
    async fn load_for_wake(&mut self) -> Result<Handled, Failure> {
        if self.loaded.is_none() {
            self.submit().await?;
        }
        match self.load().await {
            Err(reason @ Reason::Unreadable(_)) => Ok(Err(reason.to_string())),
            loaded => loaded.map(Ok).map_err(Failure::NotDelivered),
        }
    }

    /// The entity must be loaded.
    async fn run_for_wake(
        &mut self,
        message: &DurableMessage,
        reminder: Option<&str>,
    ) -> Result<Handled, Failure> {
        let now = self.transaction.shard().now(Timeline::Date);
        let reminder = reminder.map(|name| (name, now));
        let command =
            EncodedCommand { reminder, ..EncodedCommand::new(&message.name, &message.body) };
        let mut outcome = match self.run(&command, Pressure::Stop) {
            Ok(outcome) => outcome,
            Err(NotSubmitted::Awaits(_)) if now.abs_diff(message.sent) < FORMAT_WAIT_MS => {
                // The earlier messages need not be handled again.
                self.submit().await?;
                return Err(Failure::NotDelivered(Reason::MailboxFull));
            }
            Err(NotSubmitted::Awaits(_)) => {
                return Ok(Err("what it writes has yet to be put to use in the cluster".into()));
            }
            Err(NotSubmitted::Failed(error)) => {
                return Ok(Err(match error {
                    CommandError::Refused(reason) => reason.to_string(),
                    CommandError::Panicked(exit) => format!("its handler {exit}"),
                    CommandError::Crowded(OwnerId { kind, key }) => {
                        format!("its handler sends to {kind} {key:?}, which has no room")
                    }
                }));
            }
        };
        outcome.messages.extend(message.reply_to.as_ref().map(|to| to.answer(&outcome.reply)));
        let senders = outcome.messages.len() * (self.id.kind.len() + self.id.key.len());
        let is_large = outcome.bytes_beside_head() + senders >= LARGE_BYTES;
        if is_large {
            self.submit().await?;
        }
        self.stage(outcome);
        if is_large {
            self.write_head();
        }
        Ok(Ok(()))
    }

    /// Handles the reminders that are due, earliest first. One that fails holds up no other.
    async fn handle_reminders(&mut self) -> Result<(), Failure> {
        let now = self.transaction.shard().now(Timeline::Date);
        let is_due = |reminder: &Reminder| reminder.due <= now && !reminder.is_parked;
        let all_due = |all: &Reminders| -> BTreeSet<_> {
            all.iter()
                .filter(|(_, it)| is_due(it))
                .map(|(name, it)| (it.due, name.clone()))
                .collect()
        };
        for (_, name) in self.with_reminders(all_due).await? {
            // An earlier one may have cancelled or moved it.
            let reminder = self.with_reminders(|all| all.get(&name).cloned()).await?;
            let Some(reminder) = reminder.filter(is_due) else { continue };
            let message = DurableMessage {
                from: Some(OwnerId { kind: REMINDER.into(), key: name.as_str().into() }),
                sent: reminder.due,
                ..DurableMessage::new(self.id.clone(), reminder.command, reminder.body)
            };
            let is_handled = self.loaded.is_some()
                && self.run_for_wake(&message, Some(&name)).await?.is_ok()
                && match self.submit().await {
                    Err(Failure::NotDelivered(Reason::TooLarge)) => false,
                    submitted => submitted.map(|()| true)?,
                };
            if !is_handled {
                let park = |all: &mut Reminders| {
                    all.get_mut(&name).into_iter().for_each(|it| it.is_parked = true)
                };
                self.edit_reminders(park).await?;
                self.transaction.add_to_inbox(&message);
                self.submit().await?;
            }
        }
        if let Some(due) = self.with_reminders(next_due).await? {
            self.transaction.keep_timer(Timeline::Date, due);
        }
        self.submit().await
    }

    /// Loads the entity. Its reminders can be read even if its state cannot.
    async fn with_reminders<T>(
        &mut self,
        read: impl FnOnce(&Reminders) -> T,
    ) -> Result<T, Failure> {
        _ = self.load_for_wake().await?;
        match &self.loaded {
            Some(loaded) => Ok(read(&loaded.reminders)),
            None => Ok(read(&self.stored_head()?.map(|it| it.reminders).unwrap_or_default())),
        }
    }

    /// Changes them without the entity's code, which may be at fault.
    async fn edit_reminders(&mut self, edit: impl FnOnce(&mut Reminders)) -> Result<(), Failure> {
        self.submit().await?;
        self.loaded = None;
        self.transaction.lease().settled().await?;
        let Some(mut head) = self.stored_head()? else { return Ok(()) };
        let due_before = next_due(&head.reminders);
        edit(&mut head.reminders);
        self.transaction.move_timer(
            &self.id,
            Timeline::Date,
            due_before,
            next_due(&head.reminders),
        );
        self.staged_head = Some(Some(head.to_record()));
        Ok(())
    }

    fn stored_head(&self) -> Result<Option<Head>, Failure> {
        read_record(&self.transaction.lease().state(), Table::Heads, &head_key(&self.id))
    }
}
