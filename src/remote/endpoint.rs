//! An address with its protocol, usable without knowing the actor's type.

use std::{any::Any, sync::Arc};

use actix::{Actor, Context};
use futures_util::future::BoxFuture;

use super::{Protocol, Refused, Remotes, Responder, wire::Envelope};
use crate::actor::{Address, Exit, Failure};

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

pub(crate) trait Endpoint: Send + Sync {
    fn deliver(&self, envelope: &Envelope, responder: Responder) -> Result<(), Refused>;

    /// Asks with a message in JSON, and gives the reply in JSON.
    fn call_json(
        &self,
        remotes: &Remotes,
        message: &str,
        json: &[u8],
    ) -> BoxFuture<'static, Result<Vec<u8>, JsonError>>;

    fn watch(&self) -> BoxFuture<'static, Exit>;

    fn is_closed(&self) -> bool;

    /// An `Address<A>`.
    fn address(&self) -> &dyn Any;
}

pub(crate) struct Bound<A: Actor<Context = Context<A>>> {
    protocol: Arc<Protocol<A>>,
    address: Address<A>,
}

impl<A: Actor<Context = Context<A>>> Bound<A> {
    pub(crate) fn endpoint(protocol: &Arc<Protocol<A>>, address: Address<A>) -> Arc<dyn Endpoint> {
        Arc::new(Self { protocol: protocol.clone(), address })
    }
}

impl<A: Actor<Context = Context<A>>> Endpoint for Bound<A> {
    fn deliver(&self, envelope: &Envelope, responder: Responder) -> Result<(), Refused> {
        self.protocol.deliver(&self.address, envelope, responder)
    }

    fn call_json(
        &self,
        remotes: &Remotes,
        message: &str,
        json: &[u8],
    ) -> BoxFuture<'static, Result<Vec<u8>, JsonError>> {
        self.protocol.call_json(remotes, &self.address, message, json)
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        Box::pin(self.address.watch())
    }

    fn is_closed(&self) -> bool {
        self.address.is_closed()
    }

    fn address(&self) -> &dyn Any {
        &self.address
    }
}
