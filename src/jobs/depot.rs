//! The task that keeps all partitions of one shard under one lease.
//!
//! It runs on the node's thread, and sees jobs only as bytes. So a node whose schedulers are busy
//! with jobs still hands out others, and lets no lease run out.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use dashmap::DashMap;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use super::{
    Terms,
    bell::{Ring, Ringer},
    crew::Crew,
    partition::Partition,
    wire::{Adjust, Count, Dispose, FRONT, For, ListDead, Order, Put, Taker, Visit},
};
use crate::{
    actor::{Exit, Failure, Reason},
    codec::cbor,
    entity::{Annex, Lodger, Receipt},
    ids::ShardId,
    remote::{CallTarget, Envelope, Remotes, Responder, ShardHost},
    shard::{Format, Lease, Table},
};

/// How long a partition whose data cannot be read is left alone, but for calls.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// How long the copies of the last writes stay in memory.
const TIDY_AFTER: Duration = Duration::from_secs(1);

/// The depots of the shards that this node leads.
pub(super) struct Depots {
    common: Arc<Common>,
    /// The last of each shard. Callers' windows bound what waits in a channel.
    open: DashMap<ShardId, (Arc<Lease>, mpsc::UnboundedSender<Call>)>,
}

pub(super) struct Common {
    pub(super) remotes: Remotes,
    pub(super) queues: Vec<Arc<Terms>>,
    pub(super) crew: watch::Receiver<Arc<Crew>>,
    pub(super) ringer: Arc<Ringer>,
}

struct Call {
    envelope: Envelope,
    responder: Option<Responder>,
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(untaken) = self.responder.take() {
            untaken.refuse(Reason::Stopped);
        }
    }
}

impl Depots {
    pub(super) fn new(common: Common) -> Self {
        Self { common: Arc::new(common), open: DashMap::with_shard_amount(16) }
    }
}

impl ShardHost for Depots {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, mut responder: Responder) {
        let depot = self.open.get(&to.shard).map(|depot| depot.clone());
        let Some((lease, calls)) = depot.filter(|(lease, _)| lease.term() == to.term) else {
            return responder.redirect();
        };
        responder.guard(lease);
        let _ = calls.send(Call { envelope: envelope.clone(), responder: Some(responder) });
    }

    fn watch(&self, _: ShardId, _: &str) -> Option<BoxFuture<'static, Exit>> {
        None
    }
}

impl Lodger for Depots {
    fn table(&self) -> Table {
        Table::Jobs
    }

    fn open(&self, annex: Annex) -> BoxFuture<'static, ()> {
        let lease = annex.lease().clone();
        let (sender, calls) = mpsc::unbounded_channel();
        self.open.insert(lease.shard(), (Arc::new(lease), sender));
        let mut news = self.common.crew.clone();
        let crew = news.borrow_and_update().clone();
        let depot = Depot {
            common: self.common.clone(),
            shelves: self.common.queues.iter().map(Shelf::new).collect(),
            annex,
            crew,
        };
        depot.run(calls, news).boxed()
    }
}

struct Depot {
    common: Arc<Common>,
    annex: Annex,
    shelves: BTreeMap<Arc<str>, Shelf>,
    crew: Arc<Crew>,
}

struct Shelf {
    terms: Arc<Terms>,
    /// `None` until it is read, and again after a failure.
    partition: Option<Partition>,
    rests_until: Option<Instant>,
}

/// Each ends with the queue and the node, if that was not reached.
type Rings = FuturesUnordered<BoxFuture<'static, Option<(Arc<str>, Taker)>>>;

impl Shelf {
    fn new(terms: &Arc<Terms>) -> (Arc<str>, Self) {
        (terms.name.clone(), Self { terms: terms.clone(), partition: None, rests_until: None })
    }

    /// Submits what `step` does to the partition, all of it or none.
    async fn change<T>(
        &mut self,
        annex: &mut Annex,
        remotes: &Remotes,
        step: impl FnOnce(&mut Partition, &mut Annex) -> Result<T, Failure>,
    ) -> Result<T, Reason> {
        let changed = self.load(annex, remotes).and_then(|partition| {
            let output = step(partition, annex)?;
            partition.save(annex);
            Ok(output)
        });
        let outcome = match changed {
            Ok(output) => annex.submit().await.map(|()| output),
            Err(failure) => Err(failure.into_reason()),
        };
        // A reused key is found before anything is changed.
        if let Err(reason) = &outcome
            && *reason != Reason::KeyReused
        {
            if annex.lease().is_held() {
                let queue = &*self.terms.name;
                let shard = annex.lease().shard();
                tracing::error!(queue, %shard, %reason, "a queue cannot go on; its jobs are kept");
            }
            annex.discard();
            (self.partition, self.rests_until) = (None, Some(Instant::now() + REST_AFTER_FAILURE));
        }
        outcome
    }

    fn load(&mut self, annex: &Annex, remotes: &Remotes) -> Result<&mut Partition, Failure> {
        Ok(match &mut self.partition {
            Some(partition) => partition,
            unread => {
                let shards = remotes.shard_count().expect("a node with a lease has a cluster");
                let env = remotes.actors().env().clone();
                unread.insert(Partition::load(annex, self.terms.clone(), shards, env)?)
            }
        })
    }
}

impl Depot {
    async fn run(
        mut self,
        mut calls: mpsc::UnboundedReceiver<Call>,
        mut news: watch::Receiver<Arc<Crew>>,
    ) {
        let mut rings = Rings::new();
        loop {
            let wake_at = self.tend(&mut rings).await;
            tokio::select! {
                biased;
                Ok(()) = news.changed() => {
                    self.crew = news.borrow_and_update().clone();
                    let partitions = self.shelves.values_mut().flat_map(|it| &mut it.partition);
                    partitions.for_each(|partition| partition.keep_to(&self.crew));
                }
                Some(missed) = rings.next() => {
                    if let Some((queue, taker)) = missed
                        && let Some(Shelf { partition: Some(it), .. }) = self.shelves.get_mut(&queue)
                    {
                        it.bell.set_awake(&taker, false);
                    }
                }
                call = calls.recv() => match call {
                    Some(call) => self.serve(call).await,
                    None => return,
                },
                () = until(wake_at) => {}
            }
        }
    }

    /// Does what is due, and says when more will be. With nothing to wait for, that is never.
    async fn tend(&mut self, rings: &mut Rings) -> Option<Instant> {
        let Self { common, annex, shelves, crew } = self;
        let mut times = Vec::new();
        for (queue, shelf) in shelves {
            shelf.rests_until.take_if(|until| *until <= Instant::now());
            if shelf.rests_until.is_none() {
                let tended = shelf.change(annex, &common.remotes, |it, annex| it.tend(annex, crew));
                times.extend(tended.await.ok().flatten());
            }
            times.extend(shelf.rests_until);
            let (Some(partition), None) = (&mut shelf.partition, shelf.rests_until) else {
                continue;
            };
            let now = Instant::now();
            for taker in partition.due_rings(crew, now) {
                let shard = annex.lease().shard();
                let backlog = partition.backlog();
                let ring = Ring { to: taker.node.clone(), queue: queue.clone(), shard, backlog };
                rings.push(common.ring(ring, taker, crew));
            }
            times.extend(partition.bell.wake_at(now));
        }
        annex.tidy();
        times.extend((!annex.is_tidy()).then(|| Instant::now() + TIDY_AFTER));
        times.into_iter().min()
    }

    async fn serve(&mut self, mut call: Call) {
        if !call.responder.as_mut().is_some_and(Responder::begin) {
            return;
        }
        // If the lease ends meanwhile, nothing was submitted, and the call follows the shard.
        let reply = self.answer(&call.envelope).await;
        if let Some(responder) = call.responder.take() {
            self.annex.reply(responder, reply);
        }
    }

    async fn answer(&mut self, envelope: &Envelope) -> Result<Bytes, Reason> {
        let crew = self.crew.clone();
        match &*envelope.name {
            Put::NAME => {
                let For::<Put> { queue, order } = decode(envelope)?;
                // The same job may come again under its key with another delay.
                let job = Envelope { body: order.body.clone(), ..envelope.clone() };
                let receipt = Receipt::of(&job, FRONT, &queue);
                // Its sender will try another shard, so an attempt still on its way must be refused
                // too. Under the caller's key, the job may be accepted later.
                let is_final =
                    envelope.request.as_ref().is_some_and(|it| it.is_repeat && it.key.is_none());
                let put = |it: &mut Partition, annex: &mut Annex| it.put(annex, order);
                self.once(&queue, receipt, put, |is_accepted| *is_accepted || is_final).await
            }
            Visit::NAME => {
                let For::<Visit> { queue, order } = decode(envelope)?;
                self.once(&queue, None, |it, annex| it.visit(annex, &crew, order), |_| false).await
            }
            Count::NAME => {
                let For::<Count> { queue, .. } = decode(envelope)?;
                self.once(&queue, None, |it, annex| it.status(annex), |_| false).await
            }
            ListDead::NAME => {
                let For::<ListDead> { queue, order } = decode(envelope)?;
                self.once(&queue, None, |it, annex| it.list_dead(annex, order), |_| false).await
            }
            Adjust::NAME => {
                let For::<Adjust> { queue, order } = decode(envelope)?;
                let adjust = |it: &mut Partition, _: &mut Annex| {
                    it.adjust(order);
                    Ok(())
                };
                self.once(&queue, Receipt::of(envelope, FRONT, &queue), adjust, |()| true).await
            }
            Dispose::NAME => {
                let For::<Dispose> { queue, order } = decode(envelope)?;
                let receipt = Receipt::of(envelope, FRONT, &queue);
                let is_repeat = envelope.is_repeat();
                let dispose = |it: &mut Partition, annex: &mut Annex| it.dispose(annex, order);
                self.once(&queue, receipt, dispose, |(jobs, _)| *jobs > 0 || is_repeat).await
            }
            other => Err(Reason::Unknown(format!("queues have no message {other:?}"))),
        }
    }

    /// Runs `step`, unless `receipt` has been answered before. A reply that `is_kept` is recorded.
    async fn once<T: Serialize>(
        &mut self,
        queue: &str,
        receipt: Option<Receipt>,
        step: impl FnOnce(&mut Partition, &mut Annex) -> Result<T, Failure>,
        is_kept: impl FnOnce(&T) -> bool,
    ) -> Result<Bytes, Reason> {
        let remotes = &self.common.remotes;
        let shelf = self.shelves.get_mut(queue).ok_or_else(|| {
            let unknown =
                Reason::Unknown(format!("node {} has no queue {queue:?}", remotes.node()));
            self.annex.releases().withheld([Format::queue(queue)]).unwrap_or(unknown)
        })?;
        let step = |partition: &mut Partition, annex: &mut Annex| {
            if let Some(first) = receipt.as_ref().map(|it| annex.recall(it)).transpose()?.flatten()
            {
                return Ok(first);
            }
            let output = step(partition, annex)?;
            let reply = cbor::encode(&output).expect("a reply holds only plain data");
            if let Some(receipt) = receipt.filter(|_| is_kept(&output)) {
                annex.record(receipt, reply.clone());
            }
            Ok(reply)
        };
        shelf.change(&mut self.annex, remotes, step).await
    }
}

impl Common {
    pub(super) fn ring(
        &self,
        ring: Ring,
        taker: Taker,
        crew: &Crew,
    ) -> BoxFuture<'static, Option<(Arc<str>, Taker)>> {
        let env = self.remotes.actors().env();
        let mut others: Vec<_> = crew.able(None).map(|it| it.node).collect();
        others.retain(|node| *node != ring.to && node != self.remotes.node());
        let relay = others.get((env.random() % others.len().max(1) as u64) as usize).cloned();
        let ringer = self.ringer.clone();
        let queue = ring.queue.clone();
        async move { (!ringer.ring(ring, relay).await).then_some((queue, taker)) }.boxed()
    }
}

fn decode<M: DeserializeOwned>(envelope: &Envelope) -> Result<For<M>, Reason> {
    Ok(cbor::decode(&envelope.body)?)
}

/// Never resolves without a time.
pub(super) async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
