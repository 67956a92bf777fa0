//! The actor that answers for a whole shard: it takes in messages, lists entities and reads feeds.

use std::sync::Arc;

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use serde::{Deserialize, Serialize};

use super::{
    Ledgers,
    feed_pages::{FeedPage, ReadFeed},
    ledger::{Ledger, unreadable},
    post,
    records::{Mail, Stamp, kind_prefix},
};
use crate::{
    actor::{Failure, Reason},
    entity::ShardedSpec,
    ids::ShardId,
    remote::Protocol,
    shard::{State, Table, after, prefix_end},
};

/// What is read for one answer.
const PAGE_BYTES: usize = 128 * 1024;

#[derive(Message, Serialize, Deserialize)]
#[rtype("Result<(), Failure>")]
pub(super) struct Post {
    pub(super) from: ShardId,
    pub(super) mail: Vec<(Stamp, Mail)>,
}

/// The next keys of a type. None means that the shard has no more.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype("Result<Vec<String>, Failure>")]
pub(super) struct List {
    pub(super) kind: Arc<str>,
    pub(super) after: Option<String>,
}

/// `None` if the lease ended before it started; it then gets no message.
pub(super) struct Clerk(Option<Arc<Ledger>>);

const MOVED: Failure = Failure::NotDelivered(Reason::Moved);

impl Clerk {
    pub(super) fn sharded(ledgers: Ledgers) -> ShardedSpec<Self> {
        let protocol = Protocol::new("greenroom.clerk")
            .message::<Post>("post")
            .message::<List>("list")
            .message::<ReadFeed>("feed");
        ShardedSpec::new(protocol, move |activation| Self(ledgers.of(activation))).built_in()
    }

    /// Reads the shard once it shows every acknowledged write.
    fn reading<T>(
        &self,
        read: impl FnOnce(State) -> Result<T, Failure> + 'static,
    ) -> ResponseFuture<Result<T, Failure>> {
        let ledger = self.0.clone();
        Box::pin(async move {
            let lease = &ledger.ok_or(MOVED)?.lease;
            lease.settled().await?;
            let state = lease.state();
            // Under a lease that has ended, the replica's data may have been replaced or deleted.
            if lease.is_held() { read(state) } else { Err(MOVED) }
        })
    }
}

impl Actor for Clerk {
    type Context = Context<Self>;
}

impl Handler<Post> for Clerk {
    type Result = ResponseFuture<Result<(), Failure>>;

    fn handle(&mut self, post: Post, _: &mut Context<Self>) -> Self::Result {
        let committed = self.0.as_ref().ok_or(MOVED).and_then(|ledger| post::take_in(ledger, post));
        Box::pin(async { committed?.await.map_err(|_| Failure::OutcomeUnknown(Reason::Moved)) })
    }
}

impl Handler<List> for Clerk {
    type Result = ResponseFuture<Result<Vec<String>, Failure>>;

    fn handle(&mut self, list: List, _: &mut Context<Self>) -> Self::Result {
        self.reading(move |state| {
            let prefix = kind_prefix(&list.kind);
            let from = list
                .after
                .map_or_else(|| prefix.clone(), |key| after(&[&prefix, key.as_bytes()].concat()));
            let page = state
                .range(Table::Heads, &from, &prefix_end(&prefix), PAGE_BYTES)
                .map_err(unreadable)?;
            Ok(page
                .iter()
                .map(|(key, _)| String::from_utf8_lossy(&key[prefix.len()..]).into())
                .collect())
        })
    }
}

impl Handler<ReadFeed> for Clerk {
    type Result = ResponseFuture<Result<FeedPage, Failure>>;

    fn handle(&mut self, feed: ReadFeed, _: &mut Context<Self>) -> Self::Result {
        self.reading(move |state| feed.answer(&state))
    }
}
