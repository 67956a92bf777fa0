//! All entities of one type: listing, deleting, and the feed of their events.

use std::{
    collections::BTreeMap,
    fmt,
    marker::PhantomData,
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix::{Handler, Message};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Durables, Entity, EventSourced, Sourced, Stored,
    clerk::{Clerk, List, ReadFeed},
    instance::DELETE,
    model::sealed::Form,
    records::{Published, Stamp},
};
use crate::{
    actor::{CallError, Failure, Reason},
    codec::{self, cbor},
    ids::ShardId,
    placement,
    remote::{Place, Remotes},
};

/// The pause before a shard is asked again.
const RETRY: Duration = Duration::from_millis(20);

/// The entities of type `A`, in the whole cluster.
pub struct Catalog<A> {
    durables: Durables,
    entity: PhantomData<fn() -> A>,
}

/// A place in a type's feed. The default is the oldest event that is still kept. It can be stored
/// with serde, together with what was made of the events, to go on from there later.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cursor(CursorFormat);

/// Applications store it, so a change is a new variant.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum CursorFormat {
    #[default]
    Oldest,
    V1 {
        kind: Arc<str>,
        /// Pairs, since some formats take only text as the key of a map.
        shards: Vec<(ShardId, Stamp)>,
    },
}

/// One item of a feed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change<E> {
    /// The entity's key.
    pub key: String,
    /// Counts the entity's events from 1, and again from 1 after it has been deleted.
    pub sequence: u64,
    /// The wall clock of the node that ran the command.
    pub time: SystemTime,
    /// What happened.
    pub kind: ChangeKind<E>,
}

/// What a [`Change`] tells of.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind<E> {
    /// The entity emitted this event.
    Event(E),
    /// The entity was deleted.
    Deleted,
    /// An event that this code cannot decode, and why. To read it later, keep the earlier cursor.
    Unreadable(String),
}

/// Why a feed cannot be read. The cursor has not moved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FeedError {
    /// A shard gave no answer.
    #[error(transparent)]
    Call(CallError<()>),
    /// Events after the cursor have passed the feed's retention, and are gone.
    #[error("events after the cursor are older than the feed's retention, and are gone")]
    Expired,
    /// The type was described without `feed`.
    #[error("this type of entity has no feed; describe it with `.feed(retention)`")]
    NoFeed,
    /// The cursor is from the feed of the type with this name.
    #[error("the cursor belongs to the feed of {0:?}; keep one for each type of entity")]
    OtherType(String),
}

fn not_delivered(reason: Reason) -> CallError<()> {
    CallError::NotDelivered((), reason)
}

impl<A: Entity> Catalog<A> {
    pub(crate) fn new(durables: Durables) -> Self {
        Self { durables, entity: PhantomData }
    }

    /// Up to `limit` keys of entities that have something stored, in an order that means nothing
    /// but never changes. Pass a page's last key as `after` for the next; an empty page is the end.
    ///
    /// # Errors
    /// If a shard gives no answer in time.
    pub async fn list(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>, CallError<()>> {
        let (kind, shards) = self.kind_and_shards().await?;
        let mut shard = after.map_or(0, |key| placement::shard_of(key.as_bytes(), shards).0);
        let (mut keys, mut after) = (Vec::new(), after.map(str::to_owned));
        while keys.len() < limit && shard < shards {
            let page = self.ask(ShardId(shard), List { kind: kind.clone(), after }).await?;
            after = page.last().cloned();
            shard += u16::from(page.is_empty());
            keys.extend(page);
        }
        keys.truncate(limit);
        Ok(keys)
    }

    /// Deletes an entity's state and reminders, and says whether it had any. Its next command finds
    /// the default state. This also works on one that cannot be read.
    ///
    /// # Errors
    /// As for any command.
    pub async fn delete(&self, key: &str) -> Result<bool, CallError<()>> {
        let reply = self.remotes().ask_by_name::<A>(Place::Keyed(key.into()), DELETE).await;
        let reply = reply.map_err(|failure| failure.with_message(()))?;
        cbor::decode(&reply).map_err(|error| CallError::OutcomeUnknown(error.into()))
    }

    fn remotes(&self) -> &Remotes {
        &self.durables.0.remotes
    }

    async fn kind_and_shards(&self) -> Result<(Arc<str>, u16), CallError<()>> {
        let kind = self.remotes().name_of::<A>().map_err(not_delivered)?;
        let counted = timeout(
            self.remotes().actors().config().ask_timeout,
            self.durables.0.shards.directory().counted(),
        );
        Ok((kind, counted.await.map_err(|_| not_delivered(Reason::NoLeader))?))
    }

    /// These only read, so they are asked again until the deadline.
    async fn ask<M, T>(&self, shard: ShardId, question: M) -> Result<T, CallError<()>>
    where
        Clerk: Handler<M>,
        M: Message<Result = Result<T, Failure>> + Clone + Send + 'static,
        T: Send + 'static,
    {
        let clerk = self.remotes().address::<Clerk>(Place::Shard(shard));
        let deadline = Instant::now() + self.remotes().actors().config().ask_timeout;
        loop {
            let asked = clerk
                .ask_within(question.clone(), deadline.saturating_duration_since(Instant::now()));
            match asked.await.map_err(Failure::from).flatten().map_err(Failure::into_reason) {
                Err(Reason::Moved | Reason::NoLeader | Reason::Unreachable)
                    if Instant::now() + RETRY < deadline =>
                {
                    sleep(RETRY).await;
                }
                outcome => return outcome.map_err(not_delivered),
            }
        }
    }
}

impl<S: EventSourced> Catalog<Sourced<S>> {
    /// The next events after `cursor`, which is moved past them: a page from every shard. Each
    /// entity's come in order, and none is skipped or repeated. An empty result means that every
    /// event acknowledged before the call has been read.
    ///
    /// # Errors
    /// See [`FeedError`].
    pub async fn feed(&self, cursor: &mut Cursor) -> Result<Vec<Change<S::Event>>, FeedError> {
        let (kind, shards) = self.kind_and_shards().await.map_err(FeedError::Call)?;
        self.durables
            .0
            .species
            .get(&kind)
            .and_then(|it| it.feed_retention())
            .ok_or(FeedError::NoFeed)?;
        let mut places: BTreeMap<_, _> = match &cursor.0 {
            CursorFormat::Oldest => BTreeMap::new(),
            CursorFormat::V1 { kind: own, shards } if *own == kind => {
                shards.iter().copied().collect()
            }
            CursorFormat::V1 { kind, .. } => return Err(FeedError::OtherType(kind.to_string())),
        };
        let pages = (0..shards).map(ShardId).map(|shard| {
            self.ask(shard, ReadFeed { kind: kind.clone(), after: places.get(&shard).copied() })
        });
        let (pages, mut changes) =
            (try_join_all(pages).await.map_err(FeedError::Call)?, Vec::new());
        for (shard, page) in (0..).map(ShardId).zip(pages) {
            let place = places.entry(shard).or_insert(page.trimmed);
            if *place < page.trimmed {
                return Err(FeedError::Expired);
            }
            for (stamp, record) in page.records {
                *place = stamp;
                self.unpack(record, &mut changes);
            }
        }
        cursor.0 = CursorFormat::V1 { kind, shards: places.into_iter().collect() };
        Ok(changes)
    }

    fn unpack(&self, record: Published, changes: &mut Vec<Change<S::Event>>) {
        let Published { key, sequence, events, deleted, time, .. } = record;
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time);
        let read = |bytes: &bytes::Bytes| {
            let stored = Stored { version: events.version, bytes };
            let event = self
                .remotes()
                .scope(|| Sourced::<S>::read_event(stored).map_err(codec::Error::new));
            event.map_or_else(|error| ChangeKind::Unreadable(error.to_string()), ChangeKind::Event)
        };
        let kinds = events.events.iter().map(read).chain(deleted.then_some(ChangeKind::Deleted));
        changes.extend(kinds.zip(sequence..).map(|(kind, sequence)| Change {
            key: key.to_string(),
            sequence,
            time,
            kind,
        }));
    }
}

impl<A> fmt::Debug for Catalog<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalog").finish_non_exhaustive()
    }
}
