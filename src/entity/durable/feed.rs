//! The reader's side of a type's feed of events.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    Catalog, EventSourced, Sourced, Stored,
    catalog_service::CatalogRequest,
    feed_pages::{EntityRecords, FeedPage, ReadFeed, Scan},
    model::sealed::Form,
    records::Published,
};
use crate::{
    actor::CallError,
    codec::{self, BoxError},
    ids::ShardId,
    runtime::WriteStamp,
};

/// A place in a type's feed. The default is the beginning. It can be stored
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
        shards: Vec<(ShardId, WriteStamp)>,
    },
    Scanning {
        kind: Arc<str>,
        shards: Vec<(ShardId, WriteStamp)>,
        scans: Vec<(ShardId, Scan)>,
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
    /// The cluster's time when the command ran.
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
    /// The feed no longer has its first events, so those that follow do not add up to the entities'
    /// states. This item is of no entity: its key is empty.
    Expired,
    /// Some events that the cursor has given are no longer true: the cluster was restored or
    /// recovered from before them. This item is of no entity either.
    Undone,
}

impl<E> Change<E> {
    fn notice(kind: ChangeKind<E>) -> Self {
        Self { key: String::new(), sequence: 0, time: SystemTime::UNIX_EPOCH, kind }
    }
}

/// Why a feed cannot be read. The cursor has not moved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FeedError {
    /// A shard gave no answer.
    #[error(transparent)]
    Call(CallError<()>),
    /// Events after the cursor are gone: they have passed the feed's retention, or came while the
    /// type had no feed.
    #[error(
        "events after the cursor are gone from the feed; begin again with `follow` and a new cursor"
    )]
    Expired,
    /// The type was described without `feed`.
    #[error("this type of entity has no feed; describe it with `.feed(retention)`")]
    NoFeed,
    /// The cursor is from the feed of the type with this name.
    #[error("the cursor belongs to the feed of {0:?}; keep one for each type of entity")]
    OtherType(String),
    /// The cursor is from [`Catalog::follow`], which has states left to give.
    #[error("the cursor has entities' states left to give; go on with `follow`")]
    StatesRemain,
}

/// One item of [`Catalog::follow`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update<S, E> {
    /// An entity as it is after its first `sequence` events. Its later ones follow.
    #[non_exhaustive]
    State {
        /// The entity's key.
        key: String,
        /// The events that `state` includes.
        sequence: u64,
        /// The state, or why this code cannot read it.
        state: Result<S, String>,
    },
    /// What has happened to an entity since its state was given, or since it was made.
    Change(Change<E>),
}

/// A cursor at work.
#[derive(Default)]
struct Position {
    places: BTreeMap<ShardId, WriteStamp>,
    /// The shards whose states have not all been given.
    scans: BTreeMap<ShardId, Scan>,
    /// Whether it has begun on a shard whose first events were gone.
    has_missed: bool,
}

impl Position {
    fn of(cursor: &Cursor, kind: &str) -> Result<Self, FeedError> {
        let (own, shards, scans) = match &cursor.0 {
            CursorFormat::Oldest => return Ok(Self::default()),
            CursorFormat::V1 { kind, shards } => (kind, shards, &[][..]),
            CursorFormat::Scanning { kind, shards, scans } => (kind, shards, &scans[..]),
        };
        if **own != *kind {
            return Err(FeedError::OtherType(own.to_string()));
        }
        Ok(Self {
            places: shards.iter().copied().collect(),
            scans: scans.iter().cloned().collect(),
            has_missed: false,
        })
    }

    fn into_cursor(self, kind: Arc<str>) -> Cursor {
        let shards = self.places.into_iter().collect();
        Cursor(match self.scans.is_empty() {
            true => CursorFormat::V1 { kind, shards },
            false => {
                CursorFormat::Scanning { kind, shards, scans: self.scans.into_iter().collect() }
            }
        })
    }

    fn advance(&mut self, shard: ShardId, page: &FeedPage) -> Result<(), FeedError> {
        match (self.places.insert(shard, page.end), self.scans.get(&shard)) {
            // The states that are yet to come include whatever is gone.
            (_, Some(Scan { after: None })) => {}
            (Some(place), _) if place < page.trimmed => return Err(FeedError::Expired),
            (Some(_), _) => {}
            (None, _) => self.has_missed |= page.trimmed != WriteStamp::default(),
        }
        match page.entities.as_deref() {
            Some([.., last]) => {
                _ = self.scans.insert(shard, Scan { after: Some(last.key.clone()) })
            }
            Some([]) => _ = self.scans.remove(&shard),
            None => {}
        }
        Ok(())
    }
}

impl<S: EventSourced> Catalog<Sourced<S>> {
    /// The next events after `cursor`, which is moved past them: a page from every shard. Each
    /// entity's come in order, and none is skipped or repeated. An empty result means that every
    /// event acknowledged before the call has been read.
    ///
    /// The default cursor begins at the oldest event that is kept, with [`ChangeKind::Expired`]
    /// first if there were earlier ones. [`follow`](Self::follow) begins without such a loss.
    ///
    /// # Errors
    /// See [`FeedError`].
    pub async fn feed(&self, cursor: &mut Cursor) -> Result<Vec<Change<S::Event>>, FeedError> {
        let (kind, shards) = self.kind_with_feed().await?;
        let mut position = Position::of(cursor, &kind)?;
        if !position.scans.is_empty() {
            return Err(FeedError::StatesRemain);
        }
        let pages = self.next_pages(&kind, shards, &mut position).await?;
        let mut changes = Vec::new();
        if position.has_missed {
            changes.push(Change::notice(ChangeKind::Expired));
        }
        if pages.iter().any(|page| page.is_undone) {
            changes.push(Change::notice(ChangeKind::Undone));
        }
        let records = pages.into_iter().flat_map(|page| page.records);
        changes.extend(records.flat_map(|record| self.changes(record)));
        *cursor = position.into_cursor(kind);
        Ok(changes)
    }

    /// Like [`feed`](Self::feed), but the default cursor begins with the present state of each
    /// entity, and goes on with exactly the events after that state. So a projection can begin at
    /// any time, and begin again after [`FeedError::Expired`].
    ///
    /// # Errors
    /// See [`FeedError`].
    pub async fn follow(&self, cursor: &mut Cursor) -> Result<Vec<Update<S, S::Event>>, FeedError> {
        let (kind, shards) = self.kind_with_feed().await?;
        let mut position = Position::of(cursor, &kind)?;
        if cursor.0 == CursorFormat::Oldest {
            position.scans = (0..shards).map(|shard| (ShardId(shard), Scan::default())).collect();
        }
        // A page is empty, and yet not the last, if all its events are in states that are to come.
        let pages = loop {
            let pages = self.next_pages(&kind, shards, &mut position).await?;
            if position.scans.is_empty() || pages.iter().any(|page| !page.is_empty()) {
                break pages;
            }
        };
        let mut updates = Vec::new();
        if pages.iter().any(|page| page.is_undone) {
            updates.push(Update::Change(Change::notice(ChangeKind::Undone)));
        }
        for FeedPage { records, entities, .. } in pages {
            let changes = records.into_iter().flat_map(|record| self.changes(record));
            updates.extend(changes.map(Update::Change));
            updates.extend(entities.into_iter().flatten().map(|entity| self.state(entity)));
        }
        *cursor = position.into_cursor(kind);
        Ok(updates)
    }

    async fn kind_with_feed(&self) -> Result<(Arc<str>, u16), FeedError> {
        let (kind, shards) = self.kind_and_shards().await.map_err(FeedError::Call)?;
        self.durable_entities
            .types
            .get(&kind)
            .and_then(|it| it.feed_retention())
            .ok_or(FeedError::NoFeed)?;
        Ok((kind, shards))
    }

    async fn next_pages(
        &self,
        kind: &Arc<str>,
        shards: u16,
        position: &mut Position,
    ) -> Result<Vec<FeedPage>, FeedError> {
        let questions = (0..shards).map(ShardId).map(|shard| {
            let after = position.places.get(&shard).copied();
            let scan = position.scans.get(&shard).cloned();
            self.ask(shard, CatalogRequest::Feed(ReadFeed { kind: kind.clone(), after, scan }))
        });
        let questions: Vec<_> = questions.collect();
        let pages: Vec<FeedPage> = try_join_all(questions).await.map_err(FeedError::Call)?;
        for (shard, page) in (0..).map(ShardId).zip(&pages) {
            position.advance(shard, page)?;
        }
        Ok(pages)
    }

    fn changes(&self, record: Published) -> Vec<Change<S::Event>> {
        let Published { key, sequence, events, deleted, time, .. } = record;
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time);
        let read = |bytes: &Bytes| {
            let stored = Stored { version: events.version, bytes };
            let event = self.decoding(|| Sourced::<S>::read_event(stored));
            event.map_or_else(ChangeKind::Unreadable, ChangeKind::Event)
        };
        let kinds = events.events.iter().map(read).chain(deleted.then_some(ChangeKind::Deleted));
        let change = |(kind, sequence)| Change { key: key.to_string(), sequence, time, kind };
        kinds.zip(sequence..).map(change).collect()
    }

    fn state(&self, entity: EntityRecords) -> Update<S, S::Event> {
        let EntityRecords { key, sequence, records } = entity;
        let state = self.decoding(|| {
            let (head, later) =
                records.ok_or("its snapshot and later events exceed one message")?;
            let snapshot = Stored { version: head.version, bytes: &head.state };
            let mut state = snapshot.read(S::VERSION, S::upgrade)?;
            for events in &later {
                for bytes in &events.events {
                    let stored = Stored { version: events.version, bytes };
                    state.apply(&Sourced::<S>::read_event(stored)?);
                }
            }
            Ok(state)
        });
        Update::State { key, sequence, state }
    }

    /// Runs users' code, which may panic or meet an address.
    fn decoding<T>(&self, decode: impl FnOnce() -> Result<T, BoxError>) -> Result<T, String> {
        let decoded = self.remotes().scope(|| decode().map_err(codec::Error::new));
        decoded.map_err(|error| error.to_string())
    }
}
