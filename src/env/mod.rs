//! The seam between a node and the world: clocks, randomness, sockets, DNS and threads.
//!
//! Node code reaches these only through [`Env`], and reads other time only from `tokio::time`.
//! That is what lets the same code run on virtual time.

mod agreed_time;
mod deferred_flush;
pub(crate) mod files;
mod interface;
mod memory;
mod moment;
mod real;
#[cfg(test)]
pub(crate) mod sabotage;
mod thread;

pub(crate) use self::{
    agreed_time::{AgreedTime, Agreement, Offset, offset_of, time_at},
    deferred_flush::{DeferredFlush, Flushable},
    interface::{Datagrams, Env, Listener, SharedEnv, Stream},
    moment::Moment,
    real::Real,
    thread::{BusyMeter, Thread, ThreadMain},
};
