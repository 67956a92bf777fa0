//! Answers for all entities of a shard at once: it lists their keys, and reads their feeds.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::feed_pages::ReadFeed;
use crate::{
    actor::Failure,
    codec::cbor,
    runtime::{Answer, RequestId, Service, ServiceCall, Transaction, kind_prefix, unreadable},
    shard::{Lease, State, Table, after, prefix_end},
};

pub(super) const ADDRESS: &str = "$catalog";

/// What is read for one answer.
const PAGE_BYTES: usize = 128 * 1024;

#[derive(Serialize, Deserialize)]
pub(super) enum CatalogRequest {
    /// The reply is the next keys of a type. It is empty if the shard has no more.
    List { kind: Arc<str>, after: Option<String> },
    /// The reply is a [`FeedPage`](super::feed_pages::FeedPage).
    Feed(ReadFeed),
}

pub(super) struct CatalogService;

impl Service for CatalogService {
    const KIND: &'static str = "$catalog";

    const ADDRESSES: &'static [&'static str] = &[ADDRESS];

    const SERVES_HAND_OVER: bool = true;

    type Request = CatalogRequest;

    /// It only reads.
    fn request_id(_: &ServiceCall<'_, CatalogRequest>) -> Option<RequestId> {
        None
    }

    async fn handle(
        &mut self,
        call: ServiceCall<'_, CatalogRequest>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        let lease = transaction.lease().clone();
        // Reads wait for the store side by side, each in a task of its own.
        Ok(Answer::Later(Box::new(|_, caller| {
            tokio::task::spawn_local(async move { caller.reply(read(&lease, call.request).await) });
        })))
    }
}

async fn read(lease: &Lease, request: CatalogRequest) -> Result<Bytes, Failure> {
    // The entities have transactions of their own, so their writes must show in the store.
    lease.settled().await?;
    let state = lease.state();
    let reply = match request {
        CatalogRequest::List { kind, after } => cbor::encode(&list(&state, &kind, after)?),
        CatalogRequest::Feed(read) => cbor::encode(&read.answer(&state)?),
    };
    reply.map_err(unreadable)
}

fn list(state: &State, kind: &str, last: Option<String>) -> Result<Vec<String>, Failure> {
    let prefix = kind_prefix(kind);
    let from = last.map_or(prefix.clone(), |key| after(&[&prefix, key.as_bytes()].concat()));
    let page = state.range(Table::Heads, &from, &prefix_end(&prefix), PAGE_BYTES);
    let page = page.map_err(unreadable)?;
    Ok(page.iter().map(|(key, _)| String::from_utf8_lossy(&key[prefix.len()..]).into()).collect())
}
