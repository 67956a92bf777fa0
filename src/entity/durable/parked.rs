//! What an operator can do about parked messages.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::{
    actor::{CallError, Failure, Reason},
    codec::value,
    ids::ShardId,
    remote::Place,
    runtime::{
        ListedMessage, OwnerId, PARKED_ADDRESS, ParkedId, ParkedRequest, Runtime, ServiceClient,
    },
};

/// A page ends after this many bytes of messages, even if it has fewer than were asked for.
const PAGE_BYTES: usize = 4 * 1024 * 1024;

/// The messages and reminders whose handlers have failed, and those that wait behind them.
///
/// They are tried again by themselves, and only [`discard`](Self::discard) drops one.
#[derive(Clone)]
pub struct Parked {
    client: ServiceClient,
    idempotency_key: Option<Arc<str>>,
}

/// A part of the [list](Parked::list).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ParkedPage {
    /// Those of one sender to one target stand together, in the order in which they were sent.
    pub messages: Vec<ParkedMessage>,
    /// The `after` of the next page, unless this is the last.
    pub next: Option<String>,
}

/// A message or reminder that is parked.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ParkedMessage {
    /// For [`Parked::retry`] and [`Parked::discard`]. It is safe in a URL.
    pub id: String,
    /// Its target.
    pub to: Party,
    /// `None` for a message that was stored without its sender.
    pub from: Option<Party>,
    /// The command's name.
    pub message: String,
    /// The command, as JSON text.
    pub body: String,
    /// How often it has failed. 0 for one that only waits behind another.
    pub attempts: u32,
    /// The last failure of it, or of the message that it waits behind.
    pub error: String,
    /// When it was sent, or when the reminder was due.
    pub sent: SystemTime,
}

/// The sender or the target of a message.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Party {
    /// An entity's type, `$w` for a workflow, or `$reminder`.
    pub kind: String,
    /// The entity's key, the workflow's type and id with a `/` between them, or the reminder's name.
    pub key: String,
}

impl Parked {
    pub(super) fn new(runtime: &Runtime) -> Self {
        Self { client: runtime.client(PARKED_ADDRESS), idempotency_key: None }
    }

    /// A [`discard`](Self::discard) that is repeated under `key` gives its first answer.
    #[must_use]
    pub fn keyed(&self, key: &str) -> Self {
        Self { idempotency_key: Some(key.into()), ..self.clone() }
    }

    /// Up to `limit` messages, from the start or after an earlier page's `next`.
    ///
    /// # Errors
    /// If `after` is no such text, or a shard gives no answer in time.
    pub async fn list(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<ParkedPage, CallError<()>> {
        // It only reads, so no outcome is unknown.
        self.read_page(after, limit.max(1))
            .await
            .map_err(|it| CallError::NotDelivered((), it.into_reason()))
    }

    /// Tries the first parked message of this one's sender and target now, and then those behind it.
    /// It does not wait for that. Gives false if this message is not parked any more.
    ///
    /// # Errors
    /// If `id` is no message's id, or its shard gives no answer in time.
    pub async fn retry(&self, id: &str) -> Result<bool, CallError<()>> {
        self.repair(id, ParkedRequest::Retry).await.map_err(|it| it.with_message(()))
    }

    /// Drops one message for good, so that those behind it go on. A workflow that sent it is told that
    /// its call was not applied, and a recurring reminder goes on with its next tick. Gives false if
    /// the message is not parked any more: it may have been handled.
    ///
    /// # Errors
    /// If `id` is no message's id, or its shard gives no answer in time.
    pub async fn discard(&self, id: &str) -> Result<bool, CallError<()>> {
        self.repair(id, ParkedRequest::Discard).await.map_err(|it| it.with_message(()))
    }

    async fn read_page(&self, after: Option<&str>, limit: usize) -> Result<ParkedPage, Failure> {
        let shards = self.client.shard_count().await?;
        let mut after = after.map(|text| parse(text, shards)).transpose()?;
        let mut shard = after.map_or(0, |id| id.shard.0);
        let mut messages = Vec::<ParkedMessage>::new();
        let mut bytes = 0;
        while shard < shards {
            // One more shows whether there is a next page.
            let request =
                ParkedRequest::List { after, limit: (limit - messages.len()).saturating_add(1) };
            let listed: Vec<ListedMessage> =
                self.client.ask(Place::Shard(ShardId(shard)), &request).await?;
            after = listed.last().map(|it| it.id);
            shard += u16::from(listed.is_empty());
            for listed in listed {
                if messages.len() == limit || bytes >= PAGE_BYTES {
                    return Ok(ParkedPage {
                        next: messages.last().map(|it| it.id.clone()),
                        messages,
                    });
                }
                bytes += listed.message.bytes();
                messages.push(ParkedMessage::of(listed));
            }
        }
        Ok(ParkedPage { messages, next: None })
    }

    async fn repair(
        &self,
        id: &str,
        request: fn(ParkedId) -> ParkedRequest,
    ) -> Result<bool, Failure> {
        let id = parse(id, self.client.shard_count().await?)?;
        let key = self.idempotency_key.clone();
        self.client.ask_with(Place::Shard(id.shard), &request(id), key, Duration::ZERO).await
    }
}

fn parse(text: &str, shards: u16) -> Result<ParkedId, Failure> {
    let id = ParkedId::parse(text).filter(|id| id.shard.0 < shards);
    let unknown = || Reason::Unknown(format!("{text:?} is not the id of a parked message"));
    id.ok_or_else(|| Failure::NotDelivered(unknown()))
}

impl ParkedMessage {
    fn of(ListedMessage { id, message, attempts, error }: ListedMessage) -> Self {
        let party = |OwnerId { kind, key }| Party { kind: kind.to_string(), key: key.to_string() };
        Self {
            id: id.to_string(),
            to: party(message.target()),
            from: Some(message.sender()).filter(|it| !it.kind.is_empty()).map(party),
            message: message.name.to_string(),
            body: value::to_json(&message.body).get().into(),
            attempts,
            error: error.to_string(),
            sent: SystemTime::UNIX_EPOCH + Duration::from_millis(message.sent),
        }
    }
}

impl fmt::Debug for Parked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parked").finish_non_exhaustive()
    }
}
