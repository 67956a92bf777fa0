//! Who is loading which of a shard's missing keys. It does no I/O.
//!
//! A loaded value is stored only under a claim that still stands. Every write and delete ends the
//! key's claim, and a new leader knows none, so a load can undo neither.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Version,
    node_set::{NodeHash, NodeSet},
};
use crate::ids::Term;

/// A claim lapses this long after its last renewal. A dead loader holds up others that long.
pub(super) const CLAIM_TTL: Duration = Duration::from_secs(2);

/// The keys of one shard that are loaded at once, at up to 2 KiB each. Further loads wait.
const CLAIMS_MAX: usize = 1024;

/// Names one claim. None is given twice, and later ones are greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ClaimId(Version);

/// How a load ended that has stored nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum LoadOutcome {
    /// The source has no value.
    Absent,
    Failed(String),
    Panicked(String),
    Timeout,
    TooLarge {
        bytes: usize,
        limit: usize,
    },
}

/// What the shard tells a node that wants to load a key.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ClaimReply {
    Granted(ClaimId),
    /// For the load under this claim; with `None`, until fewer keys are being loaded.
    Wait(Option<ClaimId>),
    /// The load that was waited for, or a later one.
    Ended(LoadOutcome),
}

pub(super) struct LoadClaims {
    last: ClaimId,
    keys: BTreeMap<Arc<str>, KeyClaim>,
}

struct KeyClaim {
    holder: Option<(NodeHash, ClaimId)>,
    waiters: NodeSet,
    /// Kept for the waiters, who have yet to ask.
    ended: Option<(ClaimId, LoadOutcome)>,
    lapses: Instant,
}

impl LoadClaims {
    pub(super) fn new(term: Term) -> Self {
        Self { last: ClaimId(Version { term, sequence: 0 }), keys: BTreeMap::new() }
    }

    /// `awaited` is the first claim that the claimant was told to wait for.
    pub(super) fn claim(
        &mut self,
        key: &Arc<str>,
        claimant: NodeHash,
        awaited: Option<ClaimId>,
        now: Instant,
    ) -> ClaimReply {
        if self.keys.len() >= CLAIMS_MAX && !self.keys.contains_key(key) {
            return ClaimReply::Wait(None);
        }
        let fresh = || KeyClaim { holder: None, waiters: NodeSet::NONE, ended: None, lapses: now };
        let load = self.keys.entry(key.clone()).or_insert_with(fresh);
        match (&load.ended, load.holder) {
            (Some((claim_id, outcome)), _)
                if awaited.is_some_and(|awaited| awaited <= *claim_id) =>
            {
                ClaimReply::Ended(outcome.clone())
            }
            // A node runs one load of a key at a time, so if it asks again, it has none.
            (_, Some((holder, claim_id))) if holder != claimant && now < load.lapses => {
                load.waiters |= claimant.into();
                ClaimReply::Wait(Some(claim_id))
            }
            _ => {
                self.last.0.sequence += 1;
                load.holder = Some((claimant, self.last));
                load.lapses = now + CLAIM_TTL;
                ClaimReply::Granted(self.last)
            }
        }
    }

    /// Says whether the claim still stands.
    pub(super) fn renew(&mut self, key: &str, claim_id: ClaimId, now: Instant) -> bool {
        self.held(key, claim_id).map(|load| load.lapses = now + CLAIM_TTL).is_some()
    }

    /// Gives the waiters, if the claim still stood. Without an `outcome`, one of them loads.
    pub(super) fn release(
        &mut self,
        key: &str,
        claim_id: ClaimId,
        outcome: Option<LoadOutcome>,
        now: Instant,
    ) -> Option<NodeSet> {
        let load = self.held(key, claim_id)?;
        let waiters = std::mem::take(&mut load.waiters);
        load.holder = None;
        load.lapses = now + CLAIM_TTL;
        if let Some(outcome) = outcome.filter(|_| waiters != NodeSet::NONE) {
            load.ended = Some((claim_id, outcome));
        } else if load.ended.is_none() {
            self.keys.remove(key);
        }
        Some(waiters)
    }

    /// The key has been written or deleted. Gives the nodes that load it or wait for it.
    pub(super) fn cancel(&mut self, key: &str) -> NodeSet {
        let Some(KeyClaim { holder, mut waiters, .. }) = self.keys.remove(key) else {
            return NodeSet::NONE;
        };
        if let Some((node, _)) = holder {
            waiters |= node.into();
        }
        waiters
    }

    pub(super) fn drop_lapsed(&mut self, now: Instant) {
        self.keys.retain(|_, load| now < load.lapses);
    }

    fn held(&mut self, key: &str, claim_id: ClaimId) -> Option<&mut KeyClaim> {
        self.keys.get_mut(key).filter(|load| load.holder.is_some_and(|(_, held)| held == claim_id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(
        claims: &mut LoadClaims,
        node: &str,
        awaited: Option<ClaimId>,
        now: Instant,
    ) -> ClaimReply {
        claims.claim(&"k".into(), NodeHash::of(&node.parse().unwrap()), awaited, now)
    }

    fn granted(reply: ClaimReply) -> ClaimId {
        let ClaimReply::Granted(claim_id) = reply else { panic!("{reply:?}") };
        claim_id
    }

    #[test]
    fn a_claim_that_arrives_twice_does_not_revive_one_that_a_delete_has_ended() {
        let claims = &mut LoadClaims::new(Term(1));
        let now = Instant::now();
        let first = granted(claim(claims, "a", None, now));
        claims.cancel("k");
        granted(claim(claims, "a", None, now));
        assert!(!claims.renew("k", first, now));
    }

    #[test]
    fn an_ending_reaches_those_who_waited_even_if_a_newcomer_loads_again() {
        let claims = &mut LoadClaims::new(Term(1));
        let now = Instant::now();
        let first = granted(claim(claims, "a", None, now));
        assert_eq!(claim(claims, "b", None, now), ClaimReply::Wait(Some(first)));
        claims.release("k", first, Some(LoadOutcome::Absent), now).unwrap();
        let second = granted(claim(claims, "c", None, now));
        assert_eq!(claim(claims, "b", Some(first), now), ClaimReply::Ended(LoadOutcome::Absent));
        assert_eq!(claim(claims, "d", Some(second), now), ClaimReply::Wait(Some(second)));
    }

    #[test]
    fn claims_are_bounded_and_lapse() {
        let claims = &mut LoadClaims::new(Term(1));
        let now = Instant::now();
        for key in 0..CLAIMS_MAX {
            let node = NodeHash::of(&"a".parse().unwrap());
            granted(claims.claim(&key.to_string().into(), node, None, now));
        }
        assert_eq!(claim(claims, "b", None, now), ClaimReply::Wait(None));
        claims.drop_lapsed(now + CLAIM_TTL);
        granted(claim(claims, "b", None, now + CLAIM_TTL));
    }
}
