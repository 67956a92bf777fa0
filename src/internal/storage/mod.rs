//! A node's durable keys and values, and its shards' logs: atomic batches in, point-in-time views out.
//!
//! [`DurableStore`] is the store of a node with data, on a [`Disk`]. [`open()`] gives that of a data
//! folder, and the simulation has a disk of its own. A client's store is [`in_memory`].

mod batch;
mod changes;
mod checker;
mod checkpoint;
mod cluster_file;
mod compactor;
mod disk;
mod durable;
mod error;
mod failure;
mod folder;
mod folder_disk;
mod format_1;
mod inspect;
mod log;
mod mark;
mod memory;
mod open;
mod overlay;
mod raft_thread;
mod salvage;
mod stamp;
mod store;
mod table_file;
#[cfg(test)]
mod tests;
mod tree;
mod view;
mod writer;

pub(crate) use self::{
    batch::{Batch, KEY_BYTES_MAX, Space, entry_key},
    changes::Change,
    disk::{Disk, File, Pairs, SegmentFile, SegmentNumber, Tables},
    durable::{DurableStore, Identity},
    error::{Cause, Error},
    failure::FirstFailure,
    folder::StoppedFolder,
    memory::in_memory,
    open::open,
    raft_thread::RaftThreadMark,
    salvage::{Damage, salvage},
    stamp::format,
    store::{Store, View, next_generation, page},
};
