//! One queue's jobs on one shard.
//!
//! ```text
//! put ─▶ delayed ─▶ ready ─▶ claimed ─▶ finished
//!           ▲         ▲         │
//!           └─────────┴─────────┴─▶ dead ─▶ sent again, or discarded
//! ```
//!
//! Each step removes the record of a job's old place and writes that of its new one in the same
//! entry, so no job is lost. Only the end of a [`Claim`] records a result, so none has two.
//!
//! Every method changes memory and the annex's draft together. After an error, drop both.

mod hosted;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    JobId, Status, Terms,
    bell::Bell,
    crew::Crew,
    records::{Body, Claim, Delayed, Job, Keys, Ready, Tally},
    wire::{
        Adjust, Death, Dispose, Fate, Grant, ListDead, Outcome, Put, Taker, Token, Visit, Visited,
    },
};
use crate::{
    actor::{Failure, Reason},
    entity::{Annex, millis},
    env::SharedEnv,
    shard::after,
};

/// Jobs that one entry moves at most, so that it stays small and holds up the node's thread little.
const STEP_MAX: usize = 256;

/// A reply gets no further job once it has this many bytes of them.
const REPLY_BYTES: usize = 1024 * 1024;

/// While a job is delayed, the cluster's time is read this often, in case it has jumped.
const NAP_MAX_MS: u64 = 10_000;

/// If the cluster's time is further behind the partition's, it has been set back.
const SKEW_MS: u64 = 1000;

pub(crate) struct Partition {
    pub(super) terms: Arc<Terms>,
    keys: Keys,
    shards: u16,
    env: SharedEnv,
    tally: Tally,
    /// As last written.
    saved: Tally,
    hands: BTreeMap<Taker, Hand>,
    /// An instant, and the partition's time then.
    anchor: (Instant, u64),
    pub(super) bell: Bell,
    /// Nodes that have a job which was taken from them, and should come to hear of that.
    pub(super) summoned: BTreeSet<Taker>,
}

/// What one node has of the partition.
struct Hand {
    /// Its stored claims, each with the number of the visit that made it.
    claims: BTreeMap<JobId, (Job, u64)>,
    last_visit: u64,
    /// Leases are not stored: a new leader gives each a full one.
    expires: Instant,
}

impl Hand {
    fn new(expires: Instant) -> Self {
        Self { claims: BTreeMap::new(), last_visit: 0, expires }
    }

    fn has(&self, Token(id, visit): Token) -> bool {
        self.claims.get(&id).is_some_and(|claim| claim.1 == visit)
    }
}

#[derive(Clone, Copy)]
enum End {
    /// For a job that has waited its turn already.
    Front,
    Back,
}

impl Partition {
    /// Reads the tally and the claims, and none of the jobs that wait.
    pub(super) fn load(
        annex: &Annex,
        terms: Arc<Terms>,
        shards: u16,
        env: SharedEnv,
    ) -> Result<Self, Failure> {
        let keys = Keys::of(&terms.name);
        let now = Instant::now();
        let tally: Tally = annex.get(&keys.tally())?.unwrap_or_default();
        let from = keys.claim(JobId::FIRST);
        let to = keys.claim(JobId::LAST);
        let mut hands = BTreeMap::new();
        for (_, Claim { job, taker, visit }) in annex.range(&from, &to, tally.running as usize)? {
            let hand = hands.entry(taker).or_insert_with(|| Hand::new(now + terms.lease));
            hand.claims.insert(job.id, (job, visit));
            hand.last_visit = hand.last_visit.max(visit);
        }
        let anchor = (now, tally.time);
        let mut bell = Bell::default();
        bell.announce(tally.ready());
        let summoned = BTreeSet::new();
        Ok(Self { terms, keys, shards, env, tally, saved: tally, hands, anchor, bell, summoned })
    }

    /// Adds the tally to the draft. Call it before every submission.
    pub(super) fn save(&mut self, annex: &mut Annex) {
        if self.tally != self.saved {
            self.tally.time = self.time();
            annex.put(self.keys.tally(), &self.tally);
            self.saved = self.tally;
        }
    }

    /// False if there is no room. A job that is here already stays as it is.
    pub(super) fn put(&mut self, annex: &mut Annex, put: Put) -> Result<bool, Failure> {
        let Put { id, body, delay_ms } = put;
        match annex.get(&self.keys.body(id))? {
            Some(Body(first)) if crate::codec::value::is_same(&body, &first) => return Ok(true),
            Some(_) => return Err(Failure::NotDelivered(Reason::KeyReused)),
            None if self.tally.held() >= self.capacity() => return Ok(false),
            None => {}
        }
        annex.put(self.keys.body(id), &Body(body));
        self.tally.enqueued += 1;
        // A retry may come early, but not a job that its sender has delayed.
        let doubt = || millis(self.env.latest_cluster_time()).saturating_sub(self.cluster_time());
        let delay_ms = if delay_ms == 0 { 0 } else { delay_ms.saturating_add(doubt()) };
        self.schedule(annex, Job { id, failures: 0 }, delay_ms);
        Ok(true)
    }

    pub(super) fn visit(
        &mut self,
        annex: &mut Annex,
        crew: &Crew,
        visit: Visit,
    ) -> Result<Option<Visited>, Failure> {
        let Visit { taker, number, reports, mut held, want } = visit;
        let expires = Instant::now() + self.terms.lease;
        let hand = self.hands.entry(taker.clone()).or_insert_with(|| Hand::new(expires));
        if number <= hand.last_visit {
            return Ok(None);
        }
        (hand.last_visit, hand.expires) = (number, expires);

        for (token, outcome) in reports {
            self.conclude(annex, &taker, token, outcome);
        }
        held.sort();
        let unheard_of = self.tokens(&taker).filter(|token| held.binary_search(token).is_err());
        for token in unheard_of.take(STEP_MAX).collect::<Vec<_>>() {
            self.conclude(annex, &taker, token, Outcome::Released);
        }
        held.retain(|token| !self.hands[&taker].has(*token));

        // What a node that counts as dead took would be taken from it at once, at an attempt's cost.
        let is_welcome = !crew.is_gone(&taker);
        let granted = self.grant(annex, &taker, number, if is_welcome { want } else { 0 })?;
        let backlog = if is_welcome { self.backlog() } else { 0 };
        self.bell.set_awake(&taker, backlog > 0);
        Ok(Some(Visited { granted, revoked: held, backlog }))
    }

    /// Does a step of what time and gossip have made due, and says when to call it again.
    pub(super) fn tend(
        &mut self,
        annex: &mut Annex,
        crew: &Crew,
    ) -> Result<Option<Instant>, Failure> {
        let first_end = self.first_end(crew);
        let now = Instant::now();
        let is_own = self.terms.hosted_as.is_none();
        if let Some((_, taker, how)) = first_end.as_ref().filter(|(at, ..)| is_own && *at <= now) {
            for token in self.tokens(taker).take(STEP_MAX).collect::<Vec<_>>() {
                let job = self.unclaim(annex, taker, token).expect("it is one of its tokens");
                if let Some(job) = self.fail(annex, job, taker, format!("{taker} {how}"), false) {
                    self.line_up(annex, job, End::Front);
                }
            }
        }
        let nap = self.release_due(annex)?;
        Ok(first_end.map(|(at, ..)| at).into_iter().chain(nap.map(|nap| now + nap)).min())
    }

    /// When the first node loses its claims, and how.
    fn first_end(&self, crew: &Crew) -> Option<(Instant, Taker, &'static str)> {
        let ends = |(taker, hand): (&Taker, &Hand)| match crew.is_gone(taker) {
            _ if hand.claims.is_empty() => None,
            true => Some((Instant::now(), taker.clone(), "died or stopped")),
            false => Some((hand.expires, taker.clone(), "did not renew its lease")),
        };
        self.hands.iter().filter_map(ends).min()
    }

    /// The nodes to ring now.
    pub(super) fn due_rings(&mut self, crew: &Crew, now: Instant) -> Vec<Taker> {
        let able = crew.able(self.terms.capability.as_deref());
        self.bell.due(self.backlog(), able, now, &*self.env)
    }

    /// Forgets the nodes that have gone and have no job.
    pub(super) fn keep_to(&mut self, crew: &Crew) {
        self.hands.retain(|taker, hand| !hand.claims.is_empty() || crew.is_live(taker));
        self.bell.keep_to(crew);
    }

    /// The jobs that can be taken now.
    pub(super) fn backlog(&self) -> u64 {
        if self.tally.is_paused { 0 } else { self.tally.ready() }
    }

    pub(super) fn status(&self, annex: &Annex) -> Result<Status, Failure> {
        let Tally { delayed, running, dead, enqueued, finished, is_paused, .. } = self.tally;
        let next: Option<Ready> = annex.get(&self.keys.ready(self.tally.front))?;
        let waited = next.map_or(0, |next| self.cluster_time().saturating_sub(next.since));
        Ok(Status {
            ready: self.tally.ready(),
            delayed,
            running,
            dead,
            enqueued,
            finished,
            failed_attempts: self.tally.failed,
            longest_wait: Duration::from_millis(waited),
            capacity: self.capacity(),
            is_paused,
        })
    }

    pub(super) fn adjust(&mut self, adjust: Adjust) {
        match adjust {
            Adjust::Capacity(capacity) => self.tally.capacity = capacity,
            Adjust::Paused(is_paused) => {
                self.tally.is_paused = is_paused;
                self.bell.announce(self.backlog());
            }
        }
    }

    pub(super) fn list_dead(
        &self,
        annex: &Annex,
        ListDead { from, limit }: ListDead,
    ) -> Result<Vec<(Death, Bytes)>, Failure> {
        let mut page = Vec::new();
        let mut bytes = 0;
        for death in self.deaths(annex, from, JobId::LAST, limit)? {
            let body = self.body(annex, death.id)?;
            bytes += body.len();
            page.push((death, body));
            if bytes >= REPLY_BYTES {
                break;
            }
        }
        Ok(page)
    }

    pub(super) fn dispose(
        &mut self,
        annex: &mut Annex,
        Dispose { from, to, fate }: Dispose,
    ) -> Result<(u64, Option<JobId>), Failure> {
        let deaths = self.deaths(annex, from, to, STEP_MAX)?;
        for &Death { id, .. } in &deaths {
            annex.delete(self.keys.dead(id));
            self.tally.dead -= 1;
            match fate {
                Fate::SendAgain => self.line_up(annex, Job { id, failures: 0 }, End::Back),
                Fate::Discard => annex.delete(self.keys.body(id)),
            }
        }
        Ok((deaths.len() as u64, deaths.get(STEP_MAX - 1).map(|last| last.id.next())))
    }

    fn grant(
        &mut self,
        annex: &mut Annex,
        taker: &Taker,
        visit: u64,
        want: usize,
    ) -> Result<Vec<Grant>, Failure> {
        let mut granted = Vec::new();
        let mut bytes = 0;
        for _ in 0..STEP_MAX {
            if granted.len() >= want || bytes >= REPLY_BYTES || self.backlog() == 0 {
                break;
            }
            let place = self.keys.ready(self.tally.front);
            let Ready { job, .. } = annex.get(&place)?.ok_or_else(|| self.lacks("a ready job"))?;
            let body = match self.terms.hosted_as {
                Some(_) => self.stored(annex, job.id)?,
                None => Some(self.body(annex, job.id)?),
            };
            annex.delete(place);
            self.tally.front += 1;
            let Some(body) = body else { continue };
            annex.put(self.keys.claim(job.id), &Claim { job, taker: taker.clone(), visit });
            self.hands.get_mut(taker).expect("it is visiting").claims.insert(job.id, (job, visit));
            self.tally.running += 1;
            bytes += body.len();
            granted.push(Grant { id: job.id, attempt: job.failures + 1, body });
        }
        Ok(granted)
    }

    /// Records how an attempt ended, unless it has been superseded or has ended before.
    fn conclude(&mut self, annex: &mut Annex, taker: &Taker, token: Token, outcome: Outcome) {
        let Some(job) = self.unclaim(annex, taker, token) else { return };
        match outcome {
            Outcome::Done => {
                annex.delete(self.keys.body(job.id));
                self.tally.finished += 1;
            }
            Outcome::Failed { error, is_final } => {
                if let Some(job) = self.fail(annex, job, taker, error, is_final) {
                    let delay = self.terms.backoff.delay(job.failures - 1, self.env.random());
                    self.schedule(annex, job, delay.as_millis() as u64);
                }
            }
            // Only a hosted queue's attempts end in the other ways, and those never come here.
            _ => self.line_up(annex, job, End::Front),
        }
    }

    fn unclaim(&mut self, annex: &mut Annex, taker: &Taker, token: Token) -> Option<Job> {
        let hand = self.hands.get_mut(taker).filter(|hand| hand.has(token))?;
        let (job, _) = hand.claims.remove(&token.0)?;
        annex.delete(self.keys.claim(job.id));
        self.tally.running -= 1;
        Some(job)
    }

    /// Counts a failed attempt. Gives the job back if it gets another, and otherwise buries it.
    fn fail(
        &mut self,
        annex: &mut Annex,
        Job { id, failures }: Job,
        taker: &Taker,
        error: String,
        is_final: bool,
    ) -> Option<Job> {
        let attempts = failures + 1;
        self.tally.failed += 1;
        if !is_final && attempts < self.terms.attempts {
            return Some(Job { id, failures: attempts });
        }
        let queue = &*self.terms.name;
        tracing::warn!(queue, job = %id, attempts, ?error, "a job has become a dead letter");
        let death =
            Death { id, attempts, error, node: taker.node.clone(), time: self.cluster_time() };
        annex.put(self.keys.dead(id), &death);
        self.tally.dead += 1;
        None
    }

    fn schedule(&mut self, annex: &mut Annex, job: Job, delay_ms: u64) {
        if delay_ms == 0 {
            return self.line_up(annex, job, End::Back);
        }
        // The present millisecond has partly passed.
        let due = (self.time() + 1).saturating_add(delay_ms);
        annex.put(self.keys.delayed(due, job.id), &Delayed { job, due });
        self.tally.delayed += 1;
        self.tally.next_due = Some(self.tally.next_due.map_or(due, |next| next.min(due)));
    }

    fn line_up(&mut self, annex: &mut Annex, job: Job, end: End) {
        let Tally { front, back, .. } = &mut self.tally;
        let place = match end {
            End::Front => {
                *front -= 1;
                *front
            }
            End::Back => std::mem::replace(back, *back + 1),
        };
        annex.insert(self.keys.ready(place), &Ready { job, since: self.cluster_time() });
        self.bell.announce(1);
    }

    /// Lines up delayed jobs whose time has come, and says when to look again.
    fn release_due(&mut self, annex: &mut Annex) -> Result<Option<Duration>, Failure> {
        let Some(first) = self.tally.next_due else { return Ok(None) };
        let time = self.time();
        if first <= time {
            let from = self.keys.delayed(first, JobId::FIRST);
            let to = self.keys.delayed(time + 1, JobId::FIRST);
            let due = annex.range::<Delayed>(&from, &to, STEP_MAX)?;
            let rest = due.last().map_or(to, |(last, _)| after(last));
            for (key, Delayed { job, .. }) in due {
                annex.delete(key);
                self.tally.delayed -= 1;
                self.line_up(annex, job, End::Back);
            }
            let end = self.keys.delayed(u64::MAX, JobId::LAST);
            let next = annex.range::<Delayed>(&rest, &end, self.tally.delayed.min(1) as usize)?;
            self.tally.next_due = next.first().map(|(_, it)| it.due);
        }
        // The next leader cannot tell from the cluster's time how far the partition's has come.
        if time > self.cluster_time() + SKEW_MS && time >= self.saved.time + NAP_MAX_MS {
            self.tally.time = time;
        }
        let nap = |due: u64| Duration::from_millis(due.saturating_sub(time).min(NAP_MAX_MS));
        Ok(self.tally.next_due.map(nap))
    }

    /// The cluster's time, except that it runs on steadily if that goes back while a job is delayed.
    /// So retries that were scheduled while it was ahead are not held up.
    fn time(&mut self) -> u64 {
        let now = Instant::now();
        let cluster_time = self.cluster_time();
        let steady = self.anchor.1 + (now - self.anchor.0).as_millis() as u64;
        if steady > cluster_time && self.tally.next_due.is_some() {
            return steady;
        }
        self.anchor = (now, cluster_time);
        cluster_time
    }

    fn cluster_time(&self) -> u64 {
        millis(self.env.cluster_time())
    }

    fn capacity(&self) -> u64 {
        self.tally.capacity.unwrap_or(self.terms.capacity).div_ceil(self.shards.into())
    }

    fn tokens(&self, taker: &Taker) -> impl Iterator<Item = Token> {
        self.hands[taker].claims.iter().map(|(id, (_, visit))| Token(*id, *visit))
    }

    fn deaths(
        &self,
        annex: &Annex,
        from: JobId,
        to: JobId,
        limit: usize,
    ) -> Result<Vec<Death>, Failure> {
        let from = self.keys.dead(from);
        let to = after(&self.keys.dead(to));
        let limit = limit.min(STEP_MAX).min(self.tally.dead as usize);
        Ok(annex.range(&from, &to, limit)?.into_iter().map(|(_, death)| death).collect())
    }

    fn body(&self, annex: &Annex, id: JobId) -> Result<Bytes, Failure> {
        let body = annex.get(&self.keys.body(id))?;
        body.map(|Body(body)| body).ok_or_else(|| self.lacks("a job's content"))
    }

    fn lacks(&self, what: &str) -> Failure {
        let cause = format!("queue {:?}: {what} is missing", self.terms.name);
        Failure::NotDelivered(Reason::Unreadable(cause))
    }
}
