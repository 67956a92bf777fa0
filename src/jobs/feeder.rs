//! Brings one queue's jobs to this node's pool, and their results back.
//!
//! The pool's mailbox holds no jobs, only [`Turn`]s: one for each job of this node's share of the
//! backlog. That is the demand that the architect sees. A worker that begins a turn asks here for a
//! job, and only then is one taken. So no job waits on a busy node while another has room.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};

use super::{
    Pulse, Terms,
    crew::Crew,
    depot::until,
    source::{Errand, Running, Source},
    wire::{self, For, HostedVisit, Outcome, Taker, Token, Visit, Visited},
    worker::{Assignment, Turn, Worker},
};
use crate::{
    actor::{Address, Async},
    ids::ShardId,
    remote::Remotes,
    shard::Releases,
};

/// Turns in a pool's mailbox. More would tell the architect nothing new.
pub(super) const TURNS_MAX: usize = 1024;

/// How long a stopping node tries to report, once its jobs have ended. It spans a failover.
const LAST_REPORTS_LIMIT: Duration = Duration::from_secs(3);

/// Events that are read before the feeder acts on them.
const EVENTS_AT_ONCE: usize = 256;

/// How long the details of a heartbeat may wait for a visit.
const BEAT_DELAY: Duration = Duration::from_secs(1);

/// While other partitions have jobs, one in this many results leaves its worker free for them.
const SHARED_ONE_IN: u64 = 8;

/// The pool's size and one ring for each visit bound how many wait.
pub(super) enum Event {
    /// With a backlog of 0, the partition has taken a job away.
    Rung(ShardId, u64),
    PoolStarted(Address<Async<Worker>>),
    /// A worker has begun a turn. Dropping the sender ends that without a job.
    Free(oneshot::Sender<Assignment>),
    /// An attempt's own timeout, and that of its silence.
    Limited(Token, Duration, Option<Duration>),
    Beat(Token),
    Ended(Token, Outcome),
    /// The node is stopping, and goes on when the sender is dropped.
    Leave(oneshot::Sender<()>),
}

pub(super) struct Feeder {
    terms: Arc<Terms>,
    remotes: Remotes,
    me: Taker,
    crew: watch::Receiver<Arc<Crew>>,
    /// To itself, for its assignments.
    events: mpsc::UnboundedSender<Event>,
    sources: BTreeMap<ShardId, Source>,
    /// The partitions take turns, from here on.
    next_source: ShardId,
    visits: u64,
    results: u64,
    /// Of all attempts that run.
    deadlines: BTreeSet<(Instant, Token)>,
    pool: Option<Address<Async<Worker>>>,
    /// Those that no worker has begun.
    turns: usize,
    free: VecDeque<oneshot::Sender<Assignment>>,
    phase: Phase,
    /// Until then it takes no job, since this node may be too old to read it.
    is_fit: bool,
}

enum Phase {
    Working,
    /// Running jobs have until then.
    Finishing(Instant, oneshot::Sender<()>),
    /// The last reports have until then.
    Reporting(Instant, oneshot::Sender<()>),
    Left,
}

/// Each ends with its shard, its number, and the reply if there is one.
type Visits = FuturesUnordered<BoxFuture<'static, (ShardId, u64, Reply)>>;

/// With the attempts that should stop.
type Reply = Option<(Visited, Vec<Token>)>;

impl Feeder {
    pub(super) fn new(
        terms: Arc<Terms>,
        remotes: Remotes,
        me: Taker,
        crew: watch::Receiver<Arc<Crew>>,
        events: mpsc::UnboundedSender<Event>,
    ) -> Self {
        Self {
            terms,
            remotes,
            me,
            crew,
            events,
            sources: BTreeMap::new(),
            next_source: ShardId(0),
            visits: 0,
            results: 0,
            deadlines: BTreeSet::new(),
            pool: None,
            turns: 0,
            free: VecDeque::new(),
            phase: Phase::Working,
            is_fit: false,
        }
    }

    pub(super) async fn run(
        mut self,
        mut events: mpsc::UnboundedReceiver<Event>,
        releases: Releases,
    ) -> Infallible {
        let mut visits = Visits::new();
        let mut heard = Vec::new();
        loop {
            let wake_at = self.act(&mut visits, Instant::now());
            tokio::select! {
                biased;
                () = releases.until_fit(), if !self.is_fit => self.is_fit = true,
                Some((shard, number, reply)) = visits.next() => self.returned(shard, number, reply),
                _ = events.recv_many(&mut heard, EVENTS_AT_ONCE) => {
                    heard.drain(..).for_each(|event| self.hear(event));
                }
                () = until(wake_at) => {}
            }
        }
    }

    fn hear(&mut self, event: Event) {
        let now = Instant::now();
        match event {
            Event::Rung(shard, backlog) => {
                let source = self.sources.entry(shard).or_insert_with(|| Source::new(now));
                if backlog == 0 { source.visit_by(now) } else { source.rung(backlog) }
            }
            Event::Limited(token, timeout, silence) => {
                if let Some(running) = self.running(token) {
                    (running.ends_at, running.silence) = (now + timeout, silence);
                    self.watch(token, now);
                }
            }
            Event::Beat(token) => {
                let source = self.sources.get_mut(&token.0.shard());
                source.into_iter().for_each(|source| source.visit_by(now + BEAT_DELAY));
            }
            Event::PoolStarted(pool) => (self.pool, self.turns) = (Some(pool), 0),
            Event::Free(worker) => {
                self.turns = self.turns.saturating_sub(1);
                self.free.push_back(worker);
            }
            Event::Ended(token, outcome) => self.end(token, Some(outcome)),
            Event::Leave(done) => {
                self.phase = Phase::Finishing(now + self.terms.stop_timeout, done)
            }
        }
    }

    fn returned(&mut self, shard: ShardId, number: u64, reply: Reply) {
        let now = Instant::now();
        let source = self.sources.get_mut(&shard).expect("a source stays while it is visited");
        let Some((Visited { granted, revoked, backlog }, stopping)) = reply else {
            return source.failed(now, self.remotes.actors().env().random());
        };
        source.answered(backlog);
        for grant in granted {
            let token = Token(grant.id, number);
            let deadline = now + self.terms.timeout;
            let Some(worker) = self.free.pop_front() else {
                source.reports.push_back((token, Outcome::Released));
                continue;
            };
            let (leash, cancelled) = oneshot::channel();
            let pulse = self
                .terms
                .hosted_as
                .as_ref()
                .map(|_| Arc::new(Pulse::new(token, self.events.clone())));
            let running = Running {
                deadline,
                ends_at: deadline,
                pulse: pulse.clone(),
                silence: None,
                _leash: leash,
            };
            source.running.insert(token, running);
            self.deadlines.insert((deadline, token));
            // If the worker has gone, dropping the assignment releases the job.
            let _ =
                worker.send(Assignment::new(token, grant, pulse, cancelled, self.events.clone()));
        }
        stopping
            .iter()
            .filter_map(|it| source.running.get(it)?.pulse.as_ref())
            .for_each(|it| it.stop());
        revoked.into_iter().for_each(|token| self.end(token, None));
    }

    fn running(&mut self, token: Token) -> Option<&mut Running> {
        self.sources.get_mut(&token.0.shard())?.running.get_mut(&token)
    }

    /// Ends a running attempt whose time is up, and otherwise sets when to look again.
    fn watch(&mut self, token: Token, now: Instant) {
        let running = self.running(token).expect("it has a deadline");
        let quiet_until =
            running.pulse.as_ref().zip(running.silence).map(|(it, span)| it.last_beat() + span);
        let next = quiet_until.map_or(running.ends_at, |time| time.min(running.ends_at));
        let is_silent = next < running.ends_at;
        let is_hosted = running.pulse.is_some();
        let before = std::mem::replace(&mut running.deadline, next);
        self.deadlines.remove(&(before, token));
        if next > now {
            self.deadlines.insert((next, token));
        } else if is_hosted {
            self.end(token, Some(Outcome::TimedOut { is_silent }));
        } else {
            let error = format!("the attempt took longer than {:?}", self.terms.timeout);
            self.end(token, Some(Outcome::Failed { error, is_final: false }));
        }
    }

    /// Cancels the attempt if it still runs. Only its first end counts.
    fn end(&mut self, token: Token, outcome: Option<Outcome>) {
        let has_result =
            matches!((&outcome, &self.phase), (Some(Outcome::Returned(_)), Phase::Working));
        self.results += u64::from(has_result);
        let is_wanted =
            |(shard, it): (&ShardId, &Source)| *shard != token.0.shard() && it.has_backlog();
        let is_shared =
            self.results.is_multiple_of(SHARED_ONE_IN) && self.sources.iter().any(is_wanted);
        if let Some(source) = self.sources.get_mut(&token.0.shard())
            && let Some(Running { deadline, pulse, .. }) = source.running.remove(&token)
        {
            self.deadlines.remove(&(deadline, token));
            source.spare += usize::from(has_result && !is_shared);
            // The next attempt is given them.
            let details =
                pulse.filter(|_| outcome.is_some() && !has_result).and_then(|it| it.take_details());
            source.beats.extend(details.map(|details| (token, details)));
            source.reports.extend(outcome.map(|outcome| (token, outcome)));
        }
    }

    /// Does what is due, and says when more will be. With nothing to wait for, that is never.
    fn act(&mut self, visits: &mut Visits, now: Instant) -> Option<Instant> {
        while let Some(&(_, token)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.watch(token, now);
        }
        let lease_ends = self.keep_to_leases(now);
        let phase_ends = self.wind_down(now);
        let on_offer = match self.phase {
            Phase::Working if self.is_fit => {
                self.sources.values().map(|source| source.on_offer(now)).sum()
            }
            _ => 0,
        };
        self.free.truncate(usize::try_from(on_offer).unwrap_or(usize::MAX));
        self.set_out(visits, now);
        self.give_turns(on_offer - self.free.len() as u64, self.promised(now));
        self.sources.retain(|_, source| !source.is_spent());
        let times = self.sources.values().filter_map(|source| source.wake_at(now));
        times
            .chain(self.deadlines.first().map(|(at, _)| *at))
            .chain(phase_ends)
            .chain(lease_ends)
            .min()
    }

    /// Drops the hosted attempts whose lease is over, since their host may be undoing them by now.
    /// Says when the next lease ends.
    fn keep_to_leases(&mut self, now: Instant) -> Option<Instant> {
        let lease = self.terms.hosted_as.as_ref().map(|_| self.terms.lease)?;
        let is_over = |source: &&Source| source.lease_end(lease).is_some_and(|end| end <= now);
        let over = self.sources.values().filter(is_over).flat_map(|it| it.running.keys().copied());
        for token in over.collect::<Vec<_>>() {
            self.end(token, Some(Outcome::Released));
        }
        self.sources.values().filter_map(|source| source.lease_end(lease)).min()
    }

    fn promised(&self, now: Instant) -> usize {
        self.sources.values().map(|source| source.promised(now)).sum()
    }

    fn set_out(&mut self, visits: &mut Visits, now: Instant) {
        let mut free = self.free.len().saturating_sub(self.promised(now));
        let mut sources: Vec<_> = self.sources.iter_mut().collect();
        let first = sources.partition_point(|(shard, _)| **shard < self.next_source);
        sources.rotate_left(first);
        for (&shard, source) in sources {
            let Some(errand) = source.set_out(free, self.terms.lease, now) else { continue };
            let Errand { want, spare, beats, reports, held } = errand;
            if want > 0 {
                (free, self.next_source) = (free - want, ShardId(shard.0 + 1));
            }
            self.visits += 1;
            let number = self.visits;
            let queue = self.terms.name.clone();
            let visit = Visit { taker: self.me.clone(), number, reports, held, want: want + spare };
            let asked = match self.terms.hosted_as.clone() {
                Some(queue) => {
                    wire::visit_host(&self.remotes, shard, HostedVisit { queue, visit, beats })
                }
                None => wire::visit(&self.remotes, shard, For { queue, order: visit })
                    .map(|reply| Some((reply.ok()??, Vec::new())))
                    .boxed(),
            };
            visits.push(asked.map(move |reply| (shard, number, reply)).boxed());
        }
    }

    /// Tops up the pool's mailbox to this node's share of the jobs that no worker waits for. Those
    /// that are `promised` to this node are all its own.
    fn give_turns(&mut self, unclaimed: u64, promised: usize) {
        let Some(pool) = self.pool.as_ref().filter(|_| unclaimed > 0) else { return };
        let nodes = self.crew.borrow().able(self.terms.capability.as_deref()).count().max(1);
        let most = self.terms.workers.1.min(TURNS_MAX);
        let own = unclaimed.min(promised.saturating_sub(self.free.len()) as u64);
        let share = (own + (unclaimed - own).div_ceil(nodes as u64)).min(most as u64) as usize;
        while self.turns < share && !pool.is_closed() && pool.try_tell(Turn).is_ok() {
            self.turns += 1;
        }
    }

    /// Moves a stopping node on, and says when its present phase ends.
    fn wind_down(&mut self, now: Instant) -> Option<Instant> {
        loop {
            self.phase = match std::mem::replace(&mut self.phase, Phase::Left) {
                Phase::Finishing(end, done) if now >= end || self.deadlines.is_empty() => {
                    while let Some(&(_, token)) = self.deadlines.first() {
                        self.end(token, Some(Outcome::Released));
                    }
                    Phase::Reporting(now + LAST_REPORTS_LIMIT, done)
                }
                Phase::Reporting(end, done)
                    if now >= end || self.sources.values().all(Source::is_settled) =>
                {
                    let _ = done.send(());
                    Phase::Left
                }
                phase => {
                    self.phase = phase;
                    return match self.phase {
                        Phase::Finishing(end, _) | Phase::Reporting(end, _) => Some(end),
                        Phase::Working | Phase::Left => None,
                    };
                }
            };
        }
    }
}
