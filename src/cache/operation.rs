//! What a caller can ask of a shard, and what its leader does about it.

use std::{sync::Arc, time::Duration};

use actix::Message;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{
    Copies, Version,
    claims::{Ending, Grant, Verdict},
    copies::Cell,
    copy::ShardCopy,
    invalidations::{Reader, Readers},
    table::{Item, STRIPES, Table, WireItem, stripe_of, weight},
    value::Value,
};
use crate::{ids::Term, shard::Lease};

/// An operation on a key. The key's stripe comes first, so that the node's thread can pick the part
/// without decoding the rest.
#[derive(Serialize, Deserialize)]
pub(super) struct Call(u8, pub(super) SmolStr, pub(super) Operation);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Operation {
    /// The readers are to hear of the value's next change.
    Get(Readers),
    Delete,
    Set(Bytes, Option<Duration>, Condition),
    /// As `Get`, but if there is no value, asks for the right to load one.
    Claim(Reader, Option<Grant>),
    Renew(Grant),
    /// Ends a claim that has nothing to store.
    Release(Grant, Option<Ending>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Condition {
    Always,
    /// `None`: only if the key has no value.
    Version(Option<Version>),
    /// Only if this claim still stands.
    Claimed(Reader, Grant),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Outcome {
    Found(Option<WireItem>, Term),
    Deleted(bool),
    Written(Version),
    Conflict(Option<WireItem>),
    TooLarge {
        limit: usize,
    },
    Claimed(Verdict),
    /// Whether the claim still stood.
    Held(bool),
    /// The lead left between the mailbox and the handler. Nothing was done, and the call follows it.
    Moved,
}

impl Message for Call {
    type Result = Outcome;
}

impl Call {
    pub(super) fn new(key: &str, operation: Operation) -> Self {
        Self(stripe_of(key) as u8, key.into(), operation)
    }

    pub(super) fn stripe_in(encoded: &[u8]) -> usize {
        encoded.first().map_or(0, |&stripe| usize::from(stripe) % STRIPES)
    }
}

impl Operation {
    /// Whether it does no harm a second time.
    pub(super) fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Delete | Self::Set(_, _, Condition::Always | Condition::Version(_)))
    }
}

/// One shard under one lease. The table lives outside the actors, so that replication goes on while
/// their schedulers are blocked, and a split moves no entry.
pub(super) struct Led {
    pub(super) lease: Lease,
    pub(super) copies: Arc<Copies>,
    pub(super) table: Arc<Table>,
    cell: Arc<Cell>,
}

impl Led {
    pub(super) fn new(lease: Lease, copies: Arc<Copies>) -> Self {
        let cell = copies.cell(lease.shard());
        let table = cell.copy.lock().table.clone();
        Self { lease, copies, table, cell }
    }

    /// `None` if the lead has left.
    pub(super) fn apply(&self, key: SmolStr, operation: Operation) -> Option<Outcome> {
        let now = Instant::now();
        match operation {
            Operation::Get(readers) => self.found(self.table.get(&key, readers, now), now),
            Operation::Delete => self.change(|copy| {
                let existed = self.table.get(&key, Readers::NONE, now).is_some();
                copy.write(key.into(), None, self.copies.budget(), now)
                    .map(|_| Outcome::Deleted(existed))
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
                    if let Some(item) = look() {
                        return self.found(Some(item), now);
                    }
                    let claims = &mut copy.lead.as_mut()?.claims;
                    Some(Outcome::Claimed(claims.claim(
                        &key.clone().into(),
                        claimant,
                        awaited,
                        now,
                    )))
                })
            }
            Operation::Renew(grant) => self.change(|copy| {
                Some(Outcome::Held(copy.lead.as_mut()?.claims.renew(&key, grant, now)))
            }),
            Operation::Release(grant, ending) => self.change(|copy| {
                Some(Outcome::Held(copy.lead.as_mut()?.release(&key.into(), grant, ending, now)))
            }),
        }
    }

    /// Compresses about `bytes` of the values that were stored without, and says whether there were
    /// any.
    pub(super) fn compress_some(&self, bytes: usize) -> bool {
        let mut done = 0;
        while done < bytes && self.copies.compresses() {
            let items = self.table.untried(1);
            if items.is_empty() {
                break;
            }
            for (key, Item { value, version, .. }) in items {
                if done >= bytes {
                    break;
                }
                done += value.held().len();
                let value = value.compressed();
                if self.change(|copy| copy.reform(key, version, value)).is_none() {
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
    ) -> Option<Outcome> {
        // By its full size, so that what is accepted does not depend on compression.
        let budget = self.copies.budget();
        if weight(&key, &bytes) > budget {
            return Some(Outcome::TooLarge { limit: budget.saturating_sub(weight(&key, &[])) });
        }
        let value = Value::plain(bytes);
        let value = if self.copies.compresses() { value.compressed() } else { value };
        self.change(|copy| {
            let current = || self.table.get(&key, Readers::NONE, now);
            let holds = match condition {
                Condition::Always => true,
                Condition::Version(expected) => current().map(|it| it.version) == expected,
                Condition::Claimed(_, grant) => copy.lead.as_mut()?.release(&key, grant, None, now),
            };
            if !holds {
                return Some(Outcome::Conflict(current().map(|item| item.to_wire(now))));
            }
            let version = copy.write(key.clone(), Some((value, ttl)), budget, now)?;
            if let Condition::Claimed(loader, _) = condition {
                self.table.get(&key, loader.into(), now);
            }
            Some(Outcome::Written(version))
        })
    }

    /// A read takes no lock but its stripe's, and so asks the lease afterwards.
    fn found(&self, item: Option<Item>, now: Instant) -> Option<Outcome> {
        let found = || Outcome::Found(item.map(|item| item.to_wire(now)), self.lease.term());
        self.lease.is_held().then(found)
    }

    /// Changes take turns under the copy's lock, which gives them their one sequence.
    fn change<T>(&self, change: impl FnOnce(&mut ShardCopy) -> Option<T>) -> Option<T> {
        self.copies.change(&self.cell, |copy| {
            copy.lead_of(self.lease.term()).filter(|lead| !lead.sealed)?;
            change(copy)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::frame;

    #[test]
    fn a_calls_stripe_can_be_read_without_decoding_it() {
        for key in (0..200).map(|key| key.to_string()) {
            let encoded = frame::encode(&Call::new(&key, Operation::Delete));
            assert_eq!(Call::stripe_in(&encoded), stripe_of(&key));
        }
        assert_eq!([&[][..], &[255]].map(Call::stripe_in), [0, 15]);
    }
}
