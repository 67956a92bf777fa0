//! What a shard's leader does about each operation.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{
    copies::{ShardCopies, SharedCopy},
    meter::Meter,
    node_set::NodeSet,
    operation::{CacheReply, Condition, Operation},
    shard_copy::ShardCopy,
    table::{Item, Table, weight},
    value::Value,
};
use crate::shard::Lease;

/// One shard's table under one lease. It lives outside the actors, so that replication goes on while
/// their schedulers are blocked, and a split moves no entry.
pub(super) struct ShardLeader {
    pub(super) lease: Lease,
    pub(super) copies: Arc<ShardCopies>,
    pub(super) table: Arc<Table>,
    pub(super) meter: Meter,
    shared: Arc<SharedCopy>,
}

impl ShardLeader {
    pub(super) fn new(lease: Lease, copies: Arc<ShardCopies>) -> Self {
        let shared = copies.get(lease.shard());
        let table = shared.copy.lock().table.clone();
        Self { lease, copies, table, meter: Meter::default(), shared }
    }

    /// `None` if the lead has left.
    pub(super) fn apply(&self, key: SmolStr, operation: Operation) -> Option<CacheReply> {
        let now = Instant::now();
        match operation {
            Operation::Get(subscribers) => self.found(self.table.get(&key, subscribers, now), now),
            Operation::Delete => self.change(|copy| {
                let existed = self.table.get(&key, NodeSet::NONE, now).is_some();
                copy.write(key.into(), None, self.copies.budget(), now)
                    .map(|_| CacheReply::Deleted(existed))
            }),
            Operation::Set(value, ttl, condition) => {
                self.set(key.into(), value, ttl, condition, now)
            }
            Operation::Claim(claimant, awaited) => {
                let look = || self.table.get(&key, claimant.into(), now);
                if let Some(item) = look() {
                    return self.found(Some(item), now);
                }
                self.change(|copy| {
                    // It may have been written before the lock was taken.
                    if let Some(item) = look() {
                        return self.found(Some(item), now);
                    }
                    let claims = &mut copy.lead.as_mut()?.claims;
                    let reply = claims.claim(&key.clone().into(), claimant, awaited, now);
                    Some(CacheReply::Claimed(reply))
                })
            }
            Operation::Renew(claim_id) => self.change(|copy| {
                Some(CacheReply::Held(copy.lead.as_mut()?.claims.renew(&key, claim_id, now)))
            }),
            Operation::Release(claim_id, outcome) => self.change(|copy| {
                let lead = copy.lead.as_mut()?;
                Some(CacheReply::Held(lead.release(&key.into(), claim_id, outcome, now)))
            }),
        }
    }

    /// Compresses about `bytes` of the values that were stored without, and says whether there were
    /// any.
    pub(super) fn compress_some(&self, bytes: usize) -> bool {
        let mut done = 0;
        while done < bytes && self.copies.compresses() {
            let items = self.table.to_compress(1);
            if items.is_empty() {
                break;
            }
            for (key, Item { value, version, .. }) in items {
                if done >= bytes {
                    break;
                }
                done += value.stored().len();
                let value = value.compressed();
                if self.change(|copy| copy.replace_encoding(key, version, value)).is_none() {
                    return false;
                }
            }
        }
        done > 0
    }

    fn set(
        &self,
        key: Arc<str>,
        bytes: Bytes,
        ttl: Option<Duration>,
        condition: Condition,
        now: Instant,
    ) -> Option<CacheReply> {
        // By its full size, so that what is accepted does not depend on compression.
        let budget = self.copies.budget();
        if weight(&key, &bytes) > budget {
            return Some(CacheReply::TooLarge { limit: budget.saturating_sub(weight(&key, &[])) });
        }
        let value = Value::plain(bytes);
        let value = if self.copies.compresses() { value.compressed() } else { value };
        self.change(|copy| {
            let current = || self.table.get(&key, NodeSet::NONE, now);
            let holds = match condition {
                Condition::Always => true,
                Condition::Version(expected) => current().map(|it| it.version) == expected,
                Condition::Claimed(_, claim_id) => {
                    copy.lead.as_mut()?.release(&key, claim_id, None, now)
                }
            };
            if !holds {
                return Some(CacheReply::Conflict(current().map(|item| item.to_wire(now))));
            }
            let version = copy.write(key.clone(), Some((value, ttl)), budget, now)?;
            if let Condition::Claimed(loader, _) = condition {
                self.table.get(&key, loader.into(), now);
            }
            Some(CacheReply::Written(version))
        })
    }

    /// A read locks only its stripe, and so cannot see that the lead has left. It checks the lease
    /// after it has read.
    fn found(&self, item: Option<Item>, now: Instant) -> Option<CacheReply> {
        let found = || CacheReply::Found(item.map(|item| item.to_wire(now)), self.lease.term());
        self.lease.is_held().then(found)
    }

    /// Changes take turns under the copy's lock, which gives them their one sequence.
    fn change<T>(&self, change: impl FnOnce(&mut ShardCopy) -> Option<T>) -> Option<T> {
        self.copies.change(&self.shared, |copy| {
            copy.lead_of(self.lease.term()).filter(|lead| !lead.sealed)?;
            change(copy)
        })
    }
}
