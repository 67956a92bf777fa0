//! Shards' data outside a cluster: backups, dumps of stopped nodes, and clusters founded on them.

mod backup;
mod dump;
mod error;
mod format;
#[cfg(test)]
mod fuzz;
mod holds;
mod restore;
mod steps;

pub use self::error::ArchiveError;
#[cfg(test)]
pub(crate) use self::format::Reader;
pub(crate) use self::{
    backup::Backup,
    dump::{dump, has_replicas},
    format::{Contents, verify},
    restore::{Restoring, newest},
};
pub(super) use self::{holds::LocalCuts, steps::run};
