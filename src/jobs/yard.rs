//! Queues whose partitions another service keeps, so that it can change its own data and its jobs in
//! one entry. Nodes take their jobs as they do any others.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    JobId, Status,
    bell::Ring,
    crew::Crew,
    depot::Common,
    partition::Partition,
    wire::{Outcome, Taker, Token, Visit, Visited},
};
use crate::{actor::Failure, entity::Annex, ids::ShardId};

/// All hosted queues of a node.
#[derive(Clone)]
pub(crate) struct Hosting(pub(super) Arc<Common>);

/// The hosted partitions of one shard under one lease, by their host's names for them.
///
/// Every method changes memory and the annex's draft together. After an error, load it again.
pub(crate) struct Yard {
    common: Arc<Common>,
    /// The node's own, on which rings are sent.
    runtime: Handle,
    missed: Arc<Missed>,
    crew: Arc<Crew>,
    partitions: BTreeMap<Arc<str>, Partition>,
}

/// The nodes that a ring did not reach, with the queue of each.
#[derive(Default)]
struct Missed(Mutex<Vec<(Arc<str>, Taker)>>, Notify);

/// Says when a yard must be tended before its time.
pub(crate) struct News(watch::Receiver<Arc<Crew>>, Arc<Missed>);

impl News {
    pub(crate) async fn next(&mut self) {
        tokio::select! {
            biased;
            Ok(()) = self.0.changed() => {}
            () = self.1.1.notified() => {}
        }
    }
}

impl Hosting {
    /// Call it on the node's thread.
    pub(crate) fn yard(&self) -> (Yard, News) {
        let mut news = self.0.crew.clone();
        let missed = Arc::<Missed>::default();
        let crew = news.borrow_and_update().clone();
        let common = self.0.clone();
        let runtime = Handle::current();
        let partitions = BTreeMap::new();
        (Yard { common, runtime, missed: missed.clone(), crew, partitions }, News(news, missed))
    }
}

impl Yard {
    /// Another for the same lease, which has yet to be loaded.
    pub(crate) fn blank(&self) -> Self {
        let common = self.common.clone();
        let runtime = self.runtime.clone();
        let missed = self.missed.clone();
        let crew = self.crew.clone();
        Self { common, runtime, missed, crew, partitions: BTreeMap::new() }
    }

    pub(crate) fn load(&mut self, annex: &Annex) -> Result<(), Failure> {
        let remotes = &self.common.remotes;
        let shards = remotes.shard_count().expect("a node with a lease has a cluster");
        self.partitions.clear();
        for terms in &self.common.queues {
            let partition =
                Partition::load(annex, terms.clone(), shards, remotes.actors().env().clone())?;
            self.partitions.extend(terms.hosted_as.clone().map(|name| (name, partition)));
        }
        Ok(())
    }

    /// Call it before every submission.
    pub(crate) fn save(&mut self, annex: &mut Annex) {
        self.partitions.values_mut().for_each(|partition| partition.save(annex));
    }

    pub(crate) fn partition(&mut self, queue: &str) -> Option<&mut Partition> {
        self.partitions.get_mut(queue)
    }

    pub(crate) fn is_claimed(&self, queue: &str, id: JobId) -> bool {
        self.partitions.get(queue).is_some_and(|it| it.claim_of(id).is_some())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.partitions.values().any(Partition::is_full)
    }

    pub(crate) fn status(&self, annex: &Annex, queue: &str) -> Result<Option<Status>, Failure> {
        self.partitions.get(queue).map(|partition| partition.status(annex)).transpose()
    }

    /// The first half of a visit: the claims that the host must end. `None` if it is to be ignored.
    pub(crate) fn receive(
        &mut self,
        queue: &str,
        visit: &mut Visit,
    ) -> Option<Vec<(Token, Outcome)>> {
        self.hear_news();
        self.partitions.get(queue)?.receive(visit)
    }

    /// The second half: it renews the lease, and takes.
    pub(crate) fn visit(
        &mut self,
        annex: &mut Annex,
        queue: &str,
        visit: Visit,
    ) -> Result<Option<Visited>, Failure> {
        self.partitions.get_mut(queue).map_or(Ok(None), |it| it.visit(annex, &self.crew, visit))
    }

    /// A claim that the host must end because its node has gone, with its queue and the cause.
    pub(crate) fn next_lost(&mut self) -> Option<(Arc<str>, Taker, Token, String)> {
        self.hear_news();
        self.partitions.iter().find_map(|(queue, partition)| {
            let (taker, token, cause) = partition.next_lost(&self.crew)?;
            Some((queue.clone(), taker, token, cause))
        })
    }

    /// Does a step of what time has made due, and says when to call it again.
    pub(crate) fn tend(&mut self, annex: &mut Annex) -> Result<Option<Instant>, Failure> {
        let mut next = None;
        for partition in self.partitions.values_mut() {
            next = partition.tend(annex, &self.crew)?.into_iter().chain(next).min();
        }
        Ok(next)
    }

    /// Call it now and then after jobs have been withdrawn.
    pub(crate) fn sweep(&mut self, annex: &mut Annex) -> Result<(), Failure> {
        self.partitions.values_mut().try_for_each(|partition| partition.sweep(annex))
    }

    /// Rings the nodes that should come, and says when to call it again.
    pub(crate) fn ring(&mut self, shard: ShardId) -> Option<Instant> {
        let now = Instant::now();
        for (queue, taker) in std::mem::take(&mut *self.missed.0.lock()) {
            self.partitions
                .get_mut(&queue)
                .into_iter()
                .for_each(|it| it.bell.set_awake(&taker, false));
        }
        for (name, partition) in &mut self.partitions {
            let terms = partition.terms.clone();
            let backlog = partition.backlog();
            let summoned = std::mem::take(&mut partition.summoned).into_iter().map(|it| (it, 0));
            let due = partition.due_rings(&self.crew, now).into_iter().map(|it| (it, backlog));
            for (taker, backlog) in summoned.chain(due) {
                let ring =
                    Ring { to: taker.node.clone(), queue: terms.name.clone(), shard, backlog };
                let rung = self.common.ring(ring, taker, &self.crew);
                let missed = self.missed.clone();
                let name = name.clone();
                self.runtime.spawn(async move {
                    if let Some((_, taker)) = rung.await {
                        missed.0.lock().push((name, taker));
                        missed.1.notify_one();
                    }
                });
            }
        }
        self.partitions.values().filter_map(|partition| partition.bell.wake_at(now)).min()
    }

    fn hear_news(&mut self) {
        let crew = self.common.crew.borrow();
        if !Arc::ptr_eq(&crew, &self.crew) {
            self.crew = crew.clone();
            self.partitions.values_mut().for_each(|partition| partition.keep_to(&self.crew));
        }
    }
}
