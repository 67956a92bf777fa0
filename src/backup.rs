//! Backup, restore, and recovery from a lost majority.
//!
//! [`Node::backup`](crate::Node::backup) gives a [`Backup`], which is saved as an [`Archive`].

pub use crate::{
    node::{Archive, Backup, Recovery},
    shard::ArchiveError,
};
