//! Refuses a data folder that was put back from an old copy.
//!
//! A folder records a random token for each start, before any peer can hear of it, and each peer
//! records the latest start that it saw. A folder that lacks a start which a peer saw is a copy
//! from before that start. Neither a count nor the generation could tell: the copy raises both.
//!
//! Both ends begin every link with what they know. So a node takes nothing from a copy, and a copy
//! stops as soon as it reaches a peer that knows better.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{
    Error, StartRefusal,
    layout::{self, START_REFUSAL, STARTS},
};
use crate::{
    codec::{self, cbor::Record, frame},
    env::Env,
    ids::StoreId,
    membership,
    storage::Store,
    transport::{Link, LinkService, Receiver, Transport},
};

/// A peer that was away for more of a node's starts than this cannot judge it. They fit in one frame.
const OWN_STARTS_MAX: usize = 256;

/// Several times the largest cluster. The stores that started longest ago are forgotten.
const SEEN_STORES_MAX: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Start {
    /// Counts from 0.
    number: u64,
    token: u64,
}

/// A folder's latest starts.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct StartHistory {
    /// The number of the first token's start.
    first: u64,
    tokens: VecDeque<u64>,
}

impl StartHistory {
    fn push(&mut self, token: u64) {
        self.tokens.push_back(token);
        if self.tokens.len() > OWN_STARTS_MAX {
            self.tokens.pop_front();
            self.first += 1;
        }
    }

    fn latest(&self) -> Option<Start> {
        let token = *self.tokens.back()?;
        Some(Start { number: self.first.saturating_add(self.tokens.len() as u64 - 1), token })
    }

    fn lacks(&self, start: Start) -> bool {
        let index = start.number.checked_sub(self.first);
        index.is_some_and(|index| self.tokens.get(index as usize) != Some(&start.token))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Starts {
    own: StartHistory,
    /// The latest start of other nodes' stores, in the order in which they were seen.
    seen: VecDeque<(StoreId, Start)>,
}

impl Record for Starts {}

impl Starts {
    fn seen_of(&self, store: StoreId) -> Option<Start> {
        self.seen.iter().find(|(id, _)| *id == store).map(|(_, start)| *start)
    }

    fn see(&mut self, store: StoreId, start: Start) {
        self.seen.retain(|(id, _)| *id != store);
        self.seen.push_back((store, start));
        if self.seen.len() > SEEN_STORES_MAX {
            self.seen.pop_front();
        }
    }
}

/// The first message on a link, in each direction.
#[derive(Serialize, Deserialize)]
struct Greeting {
    history: StartHistory,
    /// The latest start of the receiver's store that the sender has seen.
    seen: Option<Start>,
}

pub(crate) struct RollbackCheck {
    store: Arc<dyn Store>,
    starts: Mutex<Starts>,
    is_copy: CancellationToken,
}

impl RollbackCheck {
    /// Records this start, durably. It must come before the transport is bound.
    pub(crate) async fn begin(store: Arc<dyn Store>, env: &dyn Env) -> Result<Arc<Self>, Error> {
        let mut starts: Starts = layout::read(&*store.view(), STARTS)?.unwrap_or_default();
        starts.own.push(env.random());
        layout::write_synced(&*store, STARTS, &starts).await?;
        Ok(Arc::new(Self { store, starts: Mutex::new(starts), is_copy: CancellationToken::new() }))
    }

    /// It must come before the transport opens its first link.
    pub(crate) fn serve(self: &Arc<Self>, transport: &Transport) {
        transport.serve(LinkService::Starts, self.clone());
    }

    /// Resolves if this node's folder turns out to be an old copy.
    pub(crate) async fn refused(&self) -> Error {
        self.is_copy.cancelled().await;
        StartRefusal::OldCopy.into()
    }
}

impl Receiver for RollbackCheck {
    fn opened(&self, link: &Link) {
        let starts = self.starts.lock();
        let seen = starts.seen_of(link.peer().store);
        let greeting = frame::encode(&Greeting { history: starts.own.clone(), seen });
        link.answer(LinkService::Starts, 0, greeting);
    }

    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        let Greeting { history, seen } = frame::decode(&payload)?;
        let peer = link.peer();
        let mut starts = self.starts.lock();
        if seen.is_some_and(|start| starts.own.lacks(start)) {
            // At its next start it may reach only peers that do not know.
            drop(layout::write_synced(&*self.store, START_REFUSAL, &StartRefusal::OldCopy));
            self.is_copy.cancel();
            return Err(codec::Error::new("this node runs on an old copy of its data folder"));
        }
        let known = starts.seen_of(peer.store);
        if known.is_some_and(|start| history.lacks(start)) {
            return Err(codec::Error::new("the peer runs on an old copy of its data folder"));
        }
        // A client has a new store at every start.
        let is_news =
            |start: &Start| known != Some(*start) && !membership::is_client(peer.generation);
        if let Some(start) = history.latest().filter(is_news) {
            starts.see(peer.store, start);
            // Writes are ordered, so this is durable before anything that the peer makes us write.
            drop(layout::write_synced(&*self.store, STARTS, &*starts));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn a_history_is_bounded_and_lacks_no_start_that_it_has_only_forgotten() {
        let mut history = StartHistory::default();
        history.push(1000);
        let copy = history.clone();
        let first = history.latest().unwrap();
        (1..1000).for_each(|token| history.push(token));
        let latest = history.latest().unwrap();
        assert_eq!((history.tokens.len(), latest.number), (OWN_STARTS_MAX, 999));
        assert!(!history.lacks(first) && !history.lacks(latest));
        assert!(history.lacks(Start { token: 0, ..latest }) && copy.lacks(latest));
    }

    #[test]
    fn starts_match_their_fixtures() {
        Samples::default().record::<Starts>("starts").check("records", "starts");
        Samples::default().bincode::<Greeting>("greeting").check("wire", "starts");
    }
}
