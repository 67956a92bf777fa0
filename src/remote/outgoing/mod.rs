//! Calls on their way out, kept until their target has taken them.
//!
//! Each target has a stream of its own, with a window of its own, so a full mailbox holds up only
//! those who write to it.

mod call;
mod key;
mod path;
mod stream;
mod streams;
mod window;

pub(super) use self::{
    call::{OutgoingCall, ReplySink},
    key::StreamKey,
    stream::NoRoom,
    streams::{LocalDelivery, OutgoingCalls, PendingAsk},
};
