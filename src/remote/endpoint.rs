//! What an incoming call is delivered to: a local actor, or the host of something on the shards.

use std::{any::Any, collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{Envelope, Responder, scope::SerdeScope};
use crate::{
    actor::{Exit, Failure, Reason},
    ids::{ShardId, Term},
};

/// An envelope that did not enter the mailbox, with its responder.
pub(crate) type RefusedCall = (Responder, Reason);

pub(crate) type JsonCall<'a> = BoxFuture<'a, Result<Vec<u8>, JsonError>>;

/// Why a call made in JSON has no reply.
#[derive(Debug)]
pub(crate) enum JsonError {
    NotFound(String),
    BadMessage(String),
    Failed(Failure),
}

impl From<Failure> for JsonError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// An address with its protocol, usable without knowing the actor's type.
pub(crate) trait Endpoint: Send + Sync {
    fn deliver(&self, envelope: &Envelope, responder: Responder) -> Result<(), RefusedCall>;

    /// Asks with a message in JSON, and gives the reply in JSON.
    fn call_json<'a>(&self, scope: &'a dyn SerdeScope, message: &str, json: &[u8]) -> JsonCall<'a>;

    fn watch(&self) -> BoxFuture<'static, Exit>;

    fn is_closed(&self) -> bool;

    /// An `Address<A>`.
    fn address(&self) -> &dyn Any;
}

/// A sharded actor, and the term in which its caller expects this node to serve it.
#[derive(Clone, Copy)]
pub(crate) struct CallTarget<'a> {
    pub(crate) shard: ShardId,
    pub(crate) term: Term,
    pub(crate) key: &'a str,
    /// The caller is an actor of the same shard.
    pub(crate) from_within: bool,
}

/// Takes the calls of one protocol on all the shards that this node leads.
pub(crate) trait ShardHost: Send + Sync + 'static {
    /// Redirects the responder unless this node serves the shard in that term.
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder);

    /// The end of the present activation, if there is one.
    fn watch(&self, _shard: ShardId, _key: &str) -> Option<BoxFuture<'static, Exit>> {
        None
    }
}

/// The local actors whose addresses have been sent to other nodes.
#[derive(Default)]
pub(super) struct Exports(Mutex<ExportTable>);

#[derive(Default)]
struct ExportTable {
    endpoints: HashMap<u64, Arc<dyn Endpoint>>,
    /// Actors that have ended are dropped at this size, so the table follows the live ones.
    sweep_at: usize,
}

impl Exports {
    pub(super) fn get(&self, id: u64) -> Option<Arc<dyn Endpoint>> {
        self.0.lock().endpoints.get(&id).cloned()
    }

    pub(super) fn add(&self, id: u64, endpoint: &dyn Fn() -> Arc<dyn Endpoint>) {
        let mut table = self.0.lock();
        if table.endpoints.len() >= table.sweep_at {
            table.endpoints.retain(|_, endpoint| !endpoint.is_closed());
            table.sweep_at = (table.endpoints.len() * 2).max(1024);
        }
        table.endpoints.entry(id).or_insert_with(endpoint);
    }

    pub(super) fn clear(&self) {
        self.0.lock().endpoints.clear();
    }
}
