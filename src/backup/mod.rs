//! Backup, restore, and recovery from a lost majority.
//!
//! [`Node::backup`](crate::Node::backup) gives a [`Backup`], which is saved as an [`Archive`].

mod archive;
mod dump;
mod online;
mod partial;
mod recovery;

#[cfg(feature = "cli")]
pub(crate) use self::partial::PartialArchive;
pub use self::{archive::Archive, online::Backup, recovery::Recovery};
#[cfg(test)]
pub(crate) use self::{dump::dump, recovery::fill};
pub use crate::shard::ArchiveError;
