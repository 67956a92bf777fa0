//! Who is loading which of a shard's missing keys. It does no I/O.
//!
//! A loaded value is stored only under a claim that still stands. Every write and delete ends the
//! key's claim, and a new leader knows none, so a load can undo neither.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Version,
    invalidations::{Reader, Readers},
};
use crate::ids::Term;

/// A claim lapses this long after its last renewal. So long does a dead loader hold up others.
pub(super) const CLAIM_LIFE: Duration = Duration::from_secs(2);

/// The keys of one shard that are loaded at once, at up to 2 KiB each. Further loads wait.
const CLAIMS_MAX: usize = 1024;

/// Names one claim. None is given twice, and later ones are greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Grant(Version);

/// How a load ended that has stored nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Ending {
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

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Verdict {
    Granted(Grant),
    /// For the load under this grant, or for room.
    Wait(Option<Grant>),
    /// The load that was waited for, or a later one.
    Ended(Ending),
}

pub(super) struct Claims {
    last: Grant,
    keys: BTreeMap<Arc<str>, Load>,
}

struct Load {
    holder: Option<(Reader, Grant)>,
    waiters: Readers,
    /// Kept for the waiters, who have yet to ask.
    ended: Option<(Grant, Ending)>,
    lapses: Instant,
}

impl Claims {
    pub(super) fn new(term: Term) -> Self {
        Self { last: Grant(Version { term, sequence: 0 }), keys: BTreeMap::new() }
    }

    /// `awaited` is the first grant that the claimant was told to wait for.
    pub(super) fn claim(
        &mut self,
        key: &Arc<str>,
        claimant: Reader,
        awaited: Option<Grant>,
        now: Instant,
    ) -> Verdict {
        if self.keys.len() >= CLAIMS_MAX && !self.keys.contains_key(key) {
            return Verdict::Wait(None);
        }
        let fresh = || Load { holder: None, waiters: Readers::NONE, ended: None, lapses: now };
        let load = self.keys.entry(key.clone()).or_insert_with(fresh);
        match (&load.ended, load.holder) {
            (Some((grant, ending)), _) if awaited.is_some_and(|awaited| awaited <= *grant) => {
                Verdict::Ended(ending.clone())
            }
            // A node runs one load of a key at a time, so if it asks again, it has none.
            (_, Some((holder, grant))) if holder != claimant && now < load.lapses => {
                load.waiters |= claimant.into();
                Verdict::Wait(Some(grant))
            }
            _ => {
                self.last.0.sequence += 1;
                (load.holder, load.lapses) = (Some((claimant, self.last)), now + CLAIM_LIFE);
                Verdict::Granted(self.last)
            }
        }
    }

    /// Says whether the claim still stands.
    pub(super) fn renew(&mut self, key: &str, grant: Grant, now: Instant) -> bool {
        self.held(key, grant).map(|load| load.lapses = now + CLAIM_LIFE).is_some()
    }

    /// Gives the waiters, if the claim still stood. Without an `ending`, one of them loads.
    pub(super) fn release(
        &mut self,
        key: &str,
        grant: Grant,
        ending: Option<Ending>,
        now: Instant,
    ) -> Option<Readers> {
        let load = self.held(key, grant)?;
        let waiters = std::mem::take(&mut load.waiters);
        (load.holder, load.lapses) = (None, now + CLAIM_LIFE);
        if let Some(ending) = ending.filter(|_| waiters != Readers::NONE) {
            load.ended = Some((grant, ending));
        } else if load.ended.is_none() {
            self.keys.remove(key);
        }
        Some(waiters)
    }

    /// The key has been written or deleted. Gives the nodes that load it or wait for it.
    pub(super) fn void(&mut self, key: &str) -> Readers {
        let Some(Load { holder, mut waiters, .. }) = self.keys.remove(key) else {
            return Readers::NONE;
        };
        holder.into_iter().for_each(|(node, _)| waiters |= node.into());
        waiters
    }

    pub(super) fn drop_lapsed(&mut self, now: Instant) {
        self.keys.retain(|_, load| now < load.lapses);
    }

    fn held(&mut self, key: &str, grant: Grant) -> Option<&mut Load> {
        self.keys.get_mut(key).filter(|load| load.holder.is_some_and(|(_, held)| held == grant))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(claims: &mut Claims, node: &str, awaited: Option<Grant>, now: Instant) -> Verdict {
        claims.claim(&"k".into(), Reader::of(&node.parse().unwrap()), awaited, now)
    }

    fn granted(verdict: Verdict) -> Grant {
        let Verdict::Granted(grant) = verdict else { panic!("{verdict:?}") };
        grant
    }

    #[test]
    fn a_claim_that_arrives_twice_does_not_revive_one_that_a_delete_has_ended() {
        let claims = &mut Claims::new(Term(1));
        let now = Instant::now();
        let first = granted(claim(claims, "a", None, now));
        claims.void("k");
        granted(claim(claims, "a", None, now));
        assert!(!claims.renew("k", first, now));
    }

    #[test]
    fn an_ending_reaches_those_who_waited_even_if_a_newcomer_loads_again() {
        let claims = &mut Claims::new(Term(1));
        let now = Instant::now();
        let first = granted(claim(claims, "a", None, now));
        assert_eq!(claim(claims, "b", None, now), Verdict::Wait(Some(first)));
        claims.release("k", first, Some(Ending::Absent), now).unwrap();
        let second = granted(claim(claims, "c", None, now));
        assert_eq!(claim(claims, "b", Some(first), now), Verdict::Ended(Ending::Absent));
        assert_eq!(claim(claims, "d", Some(second), now), Verdict::Wait(Some(second)));
    }

    #[test]
    fn claims_are_bounded_and_lapse() {
        let claims = &mut Claims::new(Term(1));
        let now = Instant::now();
        for key in 0..CLAIMS_MAX {
            let node = Reader::of(&"a".parse().unwrap());
            granted(claims.claim(&key.to_string().into(), node, None, now));
        }
        assert_eq!(claim(claims, "b", None, now), Verdict::Wait(None));
        claims.drop_lapsed(now + CLAIM_LIFE);
        granted(claim(claims, "b", None, now + CLAIM_LIFE));
    }
}
