//! Addresses and calls across nodes.
//!
//! An actor that other nodes call has a [`Protocol`]. Its [`Address`](crate::actor::Address) then works from any node,
//! and can travel inside a message.

mod address_serde;
pub(crate) mod admission;
mod batch;
mod context;
mod endpoint;
mod epochs;
mod incoming;
mod outgoing;
mod prepared;
mod protocol;
mod remotes;
mod request_numbers;
mod responder;
mod route;
mod scope;
mod watch;
mod watches;
mod wire;

pub use self::protocol::Protocol;
pub(crate) use self::{
    admission::Priority,
    context::{Location, Locator},
    endpoint::{CallTarget, Endpoint, JsonError, RefusedCall, ShardHost},
    prepared::PreparedCall,
    protocol::{ErasedProtocol, TypedEndpoint},
    remotes::Remotes,
    responder::{AdmissionGate, Responder},
    route::Shortcut,
    wire::{Envelope, KEY_BYTES_MAX, Place, REPEAT_WINDOW, RequestKey, Target},
};
