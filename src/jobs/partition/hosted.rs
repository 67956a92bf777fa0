//! The steps from which the host of a queue makes its own rules. It sees every end of a claim, and
//! decides on retries itself.
//!
//! A job that is withdrawn loses only its body. Its place in the line is dropped when it comes up.

use bytes::Bytes;

use super::{End, Partition, STEP_MAX};
use crate::{
    actor::Failure,
    entity::Annex,
    jobs::{
        JobId,
        crew::Crew,
        records::{Body, Job, Ready},
        wire::{Outcome, Taker, Token, Visit},
    },
};

impl Partition {
    /// Writes a job's body, and leaves its place as it is.
    pub(crate) fn store(&mut self, annex: &mut Annex, id: JobId, body: Bytes, is_new: bool) {
        annex.put(self.keys.body(id), &Body(body));
        self.tally.enqueued += u64::from(is_new);
    }

    pub(crate) fn stored(&self, annex: &Annex, id: JobId) -> Result<Option<Bytes>, Failure> {
        Ok(annex.get(&self.keys.body(id))?.map(|Body(body)| body))
    }

    /// Gives a place to a job that has none.
    pub(crate) fn requeue(&mut self, annex: &mut Annex, id: JobId, delay_ms: u64, is_urgent: bool) {
        let job = Job { id, failures: 0 };
        match is_urgent {
            true => self.line_up(annex, job, End::Front),
            false => self.schedule(annex, job, delay_ms),
        }
    }

    pub(crate) fn holds(&self, taker: &Taker, token: Token) -> bool {
        self.hands.get(taker).is_some_and(|hand| hand.has(token))
    }

    /// False if the attempt has been superseded or has ended before. The job is left without a place.
    pub(crate) fn end_claim(&mut self, annex: &mut Annex, taker: &Taker, token: Token) -> bool {
        self.unclaim(annex, taker, token).is_some()
    }

    pub(crate) fn count_failure(&mut self) {
        self.tally.failed += 1;
    }

    /// Ends the job's claim, if it has one, and has its node come to hear of that.
    pub(crate) fn revoke(&mut self, annex: &mut Annex, id: JobId) -> bool {
        let Some((taker, token)) = self.claim_of(id) else { return false };
        self.unclaim(annex, &taker, token);
        self.summoned.insert(taker);
        true
    }

    /// Ends the job wherever it is. Its id must never be used again.
    pub(crate) fn withdraw(&mut self, annex: &mut Annex, id: JobId) {
        self.revoke(annex, id);
        annex.delete(self.keys.body(id));
        self.tally.finished += 1;
    }

    pub(in crate::jobs) fn claim_of(&self, id: JobId) -> Option<(Taker, Token)> {
        let mut hands = self.hands.iter();
        hands.find_map(|(taker, hand)| Some((taker.clone(), Token(id, hand.claims.get(&id)?.1))))
    }

    pub(in crate::jobs) fn is_full(&self) -> bool {
        self.tally.held() >= self.capacity()
    }

    /// Takes the ends of claims out of a visit, with those of which its node never heard. `None` if
    /// the visit is to be ignored.
    pub(in crate::jobs) fn receive(&self, visit: &mut Visit) -> Option<Vec<(Token, Outcome)>> {
        let mut ends = std::mem::take(&mut visit.reports);
        let Some(hand) = self.hands.get(&visit.taker) else { return Some(ends) };
        if visit.number <= hand.last_visit {
            return None;
        }
        let mut known: Vec<_> =
            ends.iter().map(|(token, _)| token).chain(&visit.held).copied().collect();
        known.sort();
        let unheard_of = self.tokens(&visit.taker).filter(|it| known.binary_search(it).is_err());
        ends.extend(unheard_of.map(|token| (token, Outcome::Released)));
        Some(ends)
    }

    /// A claim whose node has gone, and how it has.
    pub(in crate::jobs) fn next_lost(&self, crew: &Crew) -> Option<(Taker, Token, String)> {
        let (at, taker, how) = self.first_end(crew)?;
        let token = self.tokens(&taker).next().filter(|_| at <= tokio::time::Instant::now())?;
        let cause = format!("{taker} {how}");
        Some((taker, token, cause))
    }

    /// Drops the places of withdrawn jobs from the front of the line, for which no worker may come.
    pub(in crate::jobs) fn sweep(&mut self, annex: &mut Annex) -> Result<(), Failure> {
        for _ in 0..self.tally.ready().min(STEP_MAX as u64) {
            let place = self.keys.ready(self.tally.front);
            let Ready { job, .. } = annex.get(&place)?.ok_or_else(|| self.lacks("a ready job"))?;
            if self.stored(annex, job.id)?.is_some() {
                break;
            }
            annex.delete(place);
            self.tally.front += 1;
        }
        Ok(())
    }
}
