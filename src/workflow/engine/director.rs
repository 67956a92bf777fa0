//! The actor of one shard's workflows.
//!
//! It never waits for a commit. Every step changes memory and the annex's draft together, and after
//! an error both are dropped. Replies leave once all that was submitted has committed.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use actix::Message;
use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use super::{
    runs::Run,
    waiters::{Parked, Waiters},
};
use crate::{
    actor::{AsyncActor, AsyncHandler, Ctx, Failure, Reason, Timer},
    codec::cbor,
    entity::{Annex, millis},
    jobs::{Yard, wire::HostedVisit},
    remote::{Envelope, Remotes, Responder},
    workflow::{Registry, machine::Sandbox},
};

/// Beyond this the draft is submitted before more is added. One more turn then still fits an entry.
const DRAFT_BYTES: usize = 512 * 1024;

/// The pause after the shard's data could not be read.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// How often idle workflows, and the copies of old writes, are dropped from memory.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// A client's order, or a worker's visit.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Call {
    pub(super) key: Arc<str>,
    pub(super) envelope: Envelope,
    pub(super) responder: Option<Responder>,
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(untaken) = self.responder.take() {
            untaken.refuse(Reason::Stopped);
        }
    }
}

/// See to a workflow's mail and deadlines. The sender is told if all went well, once that is durable.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Wake(pub(super) Arc<str>, pub(super) oneshot::Sender<()>);

/// Time has passed, or gossip has news.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Tick;

pub(super) enum Answer {
    Now(Bytes),
    /// When the workflow has ended, or after this long.
    Later {
        wait: Duration,
        in_full: bool,
    },
}

pub(super) struct Director {
    pub(super) registry: Arc<Registry>,
    pub(super) remotes: Remotes,
    pub(super) annex: Annex,
    pub(super) yard: Yard,
    /// Tells it from the shard's earlier directors, which may have had other code.
    pub(super) number: u64,
    pub(super) sandbox: Rc<Sandbox>,
    /// The workflows whose code is in memory.
    pub(super) runs: BTreeMap<Arc<str>, Box<Run>>,
    pub(super) waiters: Waiters,
    /// They leave with the next submission.
    pub(super) answers: Vec<(Parked, Bytes)>,
    /// Where the search for blocked workflows goes on.
    pub(super) blocked_from: Option<Vec<u8>>,
    is_loaded: bool,
    next_sweep: Instant,
    timer: Option<(Instant, Timer)>,
}

impl AsyncActor for Director {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        ctx.after(Duration::ZERO, Tick);
    }
}

impl AsyncHandler<Call> for Director {
    async fn handle(&mut self, mut call: Call, ctx: &mut Ctx<Self>) {
        let loaded = self.load().await;
        if !call.responder.as_mut().is_some_and(Responder::begin) {
            return;
        }
        let answer = match loaded {
            Err(failure) => Err(failure),
            Ok(()) if *call.envelope.name == *HostedVisit::NAME => self.visit(&call.envelope).await,
            Ok(()) => self.order(&call.key, &call.envelope),
        };
        let answer = self.conclude_with(answer).await;
        let responder = call.responder.take().expect("it has begun");
        match answer {
            Ok(Answer::Now(reply)) => self.annex.reply(responder, Ok(reply)),
            Ok(Answer::Later { wait, in_full }) => {
                let parked = Parked::new(responder, self.annex.lease().clone(), in_full);
                self.waiters.park(call.key.clone(), wait, parked);
            }
            Err(reason) => self.annex.reply(responder, Err(reason)),
        }
        self.tend(ctx).await;
    }
}

impl AsyncHandler<Wake> for Director {
    async fn handle(&mut self, Wake(key, done): Wake, ctx: &mut Ctx<Self>) {
        let woken = match self.load().await {
            Ok(()) => self.wake(&key).await,
            Err(failure) => Err(failure),
        };
        if self.conclude_with(woken).await.is_ok() {
            self.annex.confirm(done);
        }
        self.tend(ctx).await;
    }
}

impl AsyncHandler<Tick> for Director {
    async fn handle(&mut self, _: Tick, ctx: &mut Ctx<Self>) {
        self.tend(ctx).await;
    }
}

impl Director {
    pub(super) fn new(registry: Arc<Registry>, remotes: Remotes, annex: Annex, yard: Yard) -> Self {
        Self {
            number: remotes.actors().env().random(),
            registry,
            remotes,
            annex,
            yard,
            sandbox: Rc::default(),
            runs: BTreeMap::new(),
            waiters: Waiters::default(),
            answers: Vec::new(),
            blocked_from: Some(super::records::blocked_key("")),
            is_loaded: false,
            next_sweep: Instant::now(),
            timer: None,
        }
    }

    /// The cluster's time, in milliseconds.
    pub(super) fn now(&self) -> u64 {
        millis(self.remotes.actors().env().cluster_time())
    }

    /// The same, for setting a timer or a deadline.
    pub(super) fn latest_now(&self) -> u64 {
        millis(self.remotes.actors().env().latest_cluster_time())
    }

    pub(super) fn random(&self) -> u64 {
        self.remotes.actors().env().random()
    }

    pub(super) fn is_draft_full(&self) -> bool {
        self.annex.draft_bytes() >= DRAFT_BYTES
    }

    /// Call it only between two steps that may commit apart.
    pub(super) async fn make_room(&mut self) -> Result<(), Failure> {
        if self.is_draft_full() { self.submit().await } else { Ok(()) }
    }

    async fn load(&mut self) -> Result<(), Failure> {
        if !self.is_loaded {
            // An earlier instance may have writes on their way.
            self.annex.lease().settled().await?;
            self.yard.load(&self.annex)?;
            self.is_loaded = true;
        }
        Ok(())
    }

    async fn submit(&mut self) -> Result<(), Failure> {
        self.yard.save(&mut self.annex);
        if let Err(reason) = self.annex.submit().await {
            self.forget();
            return Err(Failure::NotDelivered(reason));
        }
        for (parked, reply) in self.answers.drain(..) {
            self.annex.reply(parked.into_responder(), Ok(reply));
        }
        Ok(())
    }

    /// Submits what was done, all of it or none.
    async fn conclude_with<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Reason> {
        let outcome = match outcome {
            Ok(output) => self.submit().await.map(|()| output),
            Err(failure) => Err(failure),
        };
        if outcome.is_err() && self.annex.draft_bytes() > 0 {
            self.forget();
        }
        outcome.map_err(Failure::into_reason)
    }

    fn forget(&mut self) {
        self.annex.discard();
        self.runs.clear();
        self.answers.clear();
        self.is_loaded = false;
    }

    /// Does what is due, and sets the timer for when more will be.
    async fn tend(&mut self, ctx: &mut Ctx<Self>) {
        let now = Instant::now();
        let chores = self.chores(now).await;
        let next = match self.conclude_with(chores).await {
            Ok(next) => next.into_iter().chain(self.yard.ring(self.annex.lease().shard())).min(),
            Err(reason) => {
                if self.annex.lease().is_held() {
                    let shard = self.annex.lease().shard();
                    tracing::error!(%shard, %reason, "a shard's workflows cannot go on; they are kept");
                }
                Some(now + REST_AFTER_FAILURE)
            }
        };
        let holds_memory = !self.runs.is_empty() || !self.annex.is_tidy();
        let next = next.into_iter().chain(holds_memory.then_some(self.next_sweep.max(now))).min();
        self.timer.take_if(|(at, _)| *at <= now);
        if let Some(next) = next.filter(|next| self.timer.as_ref().is_none_or(|(at, _)| next < at))
        {
            let timer = ctx.after(next.saturating_duration_since(Instant::now()), Tick);
            self.timer.replace((next, timer)).inspect(|(_, later)| later.cancel());
        }
    }

    async fn chores(&mut self, now: Instant) -> Result<Option<Instant>, Failure> {
        let is_sweep_due = now >= self.next_sweep;
        if is_sweep_due {
            self.next_sweep = now + SWEEP_EVERY;
        }
        self.load().await?;
        self.recover_lost().await?;
        if is_sweep_due {
            self.annex.tidy();
            self.yard.sweep(&mut self.annex)?;
            self.evict_idle(now)?;
        }
        while let Some((key, parked)) = self.waiters.take_due(now) {
            // If the workflow cannot be read, the caller is told by the responder's drop.
            if let Ok(reply) = self.with_run(&key, |this, run| Ok(this.report(run, parked.in_full)))
            {
                let reply = reply.ok_or(crate::workflow::wire::Refusal::NotFound);
                self.answers.push((parked, encoded(&reply)));
            }
        }
        let searching = self.wake_blocked()?.then_some(now + Duration::from_millis(50));
        let queues = self.yard.tend(&mut self.annex)?;
        Ok([searching, queues, self.waiters.next_due()].into_iter().flatten().min())
    }
}

pub(super) fn encoded(reply: &impl serde::Serialize) -> Bytes {
    cbor::encode(reply).expect("a reply holds only plain data")
}
