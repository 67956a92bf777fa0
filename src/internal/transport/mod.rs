//! Framed connections between nodes.
//!
//! A [`Link`] is one TCP connection, for one lane, dialer and peer. Both ends send on it. Messages
//! of one flow on one link arrive in order, as a prefix of what was sent; nothing is sent again on
//! the next link. With a cluster secret, a link is authenticated and encrypted before anything on
//! it is decoded. The formats are in `docs/wire.md`.
//!
//! All tasks run on the thread that called [`Transport::bind`], and end with it. Handles may be
//! used from any thread.

mod accept;
mod connection;
mod dial;
mod encrypted;
mod frame;
mod handle;
mod handshake;
mod identity;
mod keyring;
mod link;
mod noise;
mod receive_buffer;
mod request;
mod route;
mod send_queue;
mod socket;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod throttle;
mod trust;

pub(crate) use self::{
    frame::MESSAGE_BYTES_MAX,
    handle::{Error, Transport},
    handshake::{DialError, DialRefusal, PeerInfo, WAY_TO_UPGRADE},
    identity::{Identity, Lane, LinkService, Peer, client_generation, is_client},
    keyring::Keyring,
    link::{Link, Receiver, SendError},
    request::{PeerRequest, RequestError},
    send_queue::JOINED_BYTES_MAX,
    throttle::LogThrottle,
    trust::{Stranger, UntrustedCaller},
};
