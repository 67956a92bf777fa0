//! The keys whose actors are started again after a failover, in the shard's log.
//!
//! Key: the protocol's name, a zero byte, the actor's key. Value: a version byte.

use std::sync::Arc;

use bytes::Bytes;

use crate::{
    actor::Failure,
    runtime::{kind_prefix, unreadable},
    shard::{Lease, Table, Writes, prefix_end},
};

const VERSION: &[u8] = &[1];

/// Does not wait for the commit. Returns false if the log has no room for it now.
pub(super) fn set(lease: &Lease, kind: &str, key: &str, is_remembered: bool) -> bool {
    let key = [&kind_prefix(kind), key.as_bytes()].concat();
    let mut writes = Writes::default();
    match is_remembered {
        true => writes.put(Table::Remembered, &key, Bytes::from_static(VERSION)),
        false => writes.delete(Table::Remembered, &key),
    }
    lease.propose(writes).is_ok()
}

/// In order. They take less memory than the actors that are about to be started for them.
pub(super) fn read(lease: &Lease, kind: &str) -> Result<Vec<Arc<str>>, Failure> {
    let prefix = kind_prefix(kind);
    let pairs = lease
        .state()
        .range(Table::Remembered, &prefix, &prefix_end(&prefix), usize::MAX)
        .map_err(unreadable)?;
    Ok(pairs.iter().map(|(key, _)| String::from_utf8_lossy(&key[prefix.len()..]).into()).collect())
}
