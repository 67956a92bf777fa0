//! A node's durable keys and values: atomic batches in, point-in-time views out.
//!
//! [`open()`] gives the store of a data folder, on fjall. A client's is [`in_memory`], and the
//! simulation has its own.

mod batch;
mod checker;
mod cluster_file;
mod engine;
mod error;
mod failure;
mod folder;
mod inspect;
mod journal;
mod mark;
mod memory;
mod open;
mod raft_thread;
mod salvage;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use self::{
    batch::{Batch, KEY_BYTES_MAX, Space},
    error::{Cause, Error},
    failure::FirstFailure,
    folder::StoppedFolder,
    memory::in_memory,
    open::open,
    raft_thread::RaftThreadMark,
    salvage::{Damage, salvage},
    store::{Store, View, next_generation, page},
};
