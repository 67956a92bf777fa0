//! How a cache shard's leader keeps its replicas current. It begins by adopting the newest copy,
//! sends its changes in the background, and hands over only to a replica that has its last write.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    Version,
    copies::ShardCopies,
    shard_copy::ReplicaProgress,
    table::weight,
    wire::{BATCH_BYTES, QueryVersion, Refill, RequestRefill},
};
use crate::{
    actor::{Backoff, Failure, Reason},
    collections::VecMap,
    ids::{NodeName, ShardId, Term},
    remote::Locator,
    shard::Lease,
    transport::{Lane, PeerRequest},
};

/// For one batch, which a replica takes without touching its disk or its schedulers.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// For a whole shard's copy. The shard serves nobody meanwhile.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// How often an idle replica is asked what it has, so that one which restarted is refilled.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How often a node that is waited for is checked for having fallen silent.
const REACHABILITY_INTERVAL: Duration = Duration::from_millis(50);

/// Writes are gathered this long, so that a busy shard sends batches.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);

impl ShardCopies {
    /// Adopts the newest copy, and sends changes to the replicas for as long as the lease lasts.
    pub(super) async fn take_lead(self: &Arc<Self>, lease: &Lease) -> Result<(), Failure> {
        self.share_memory();
        self.adopt(lease).await;
        if !self.get(lease.shard()).copy.lock().start_lead(lease.term(), Instant::now()) {
            return Err(Failure::NotDelivered(Reason::Moved));
        }
        let copies = self.clone();
        let held = lease.clone();
        lease.spawn(Box::pin(async move { _ = copies.replicate(&held).await }));
        Ok(())
    }

    /// Takes no more writes, and waits until the successor has the last one.
    pub(super) async fn hand_over(
        &self,
        lease: &Lease,
        to: Option<&NodeName>,
        limit: Duration,
    ) -> Result<(), Failure> {
        let shared = self.get(lease.shard());
        let mut progressed = shared.progressed.subscribe();
        if let Some(lead) = shared.copy.lock().lead_of(lease.term()) {
            lead.sealed = true;
        }
        let Some(to) = to else { return Ok(()) };
        // It may have restarted since it last answered.
        shared.copy.lock().note_progress(lease.term(), to, ReplicaProgress::Unknown);
        shared.written.send_replace(());
        let confirmed = progressed.wait_for(|()| shared.copy.lock().lag(to) == Some(0));
        // A successor that has died must not keep the shard closed for the whole limit.
        tokio::select! {
            biased;
            _ = confirmed => Ok(()),
            _ = timeout(limit, self.until_unreachable(to)) => Err(Failure::NotDelivered(Reason::Unreachable)),
        }
    }

    fn is_reachable(&self, node: &NodeName) -> bool {
        self.transport.link(node, Lane::Raft).is_some_and(|link| !link.is_suspect())
    }

    /// Raft elects by the log, which the cache is not in; so the winner may have an old copy or none.
    async fn adopt(&self, lease: &Lease) {
        self.get(lease.shard()).copy.lock().promise(lease.term(), Instant::now());
        // Starting from an older copy would overwrite the newer, so one failed call is no reason to.
        let adopted = async {
            let mut retries = Backoff::BRIEF.retries(self.transport.env().random());
            while self.try_adopt(lease).await.is_none() {
                retries.wait().await;
            }
        };
        if timeout(FETCH_TIMEOUT, adopted).await.is_err() {
            tracing::warn!(shard = %lease.shard(), "a replica's cache cannot be had; writes may be lost");
        }
    }

    /// `None` unless this node ends with the newest copy of all the replicas that it reaches.
    async fn try_adopt(&self, lease: &Lease) -> Option<()> {
        let query = QueryVersion { shard: lease.shard(), term: lease.term() };
        let reachable: Vec<_> =
            lease.first_replicas().iter().filter(|node| self.is_reachable(node)).collect();
        let answers =
            join_all(reachable.iter().map(|node| self.ask_while_reachable(node, &query))).await;
        let versions = answers.into_iter().collect::<Option<Vec<_>>>()?;
        let ours = self.get(lease.shard()).copy.lock().version;
        match versions.into_iter().zip(reachable).max().filter(|(newest, _)| *newest > ours) {
            Some((_, holder)) => {
                self.ask_while_reachable(holder, &RequestRefill(query)).await?.then_some(())
            }
            None => Some(()),
        }
    }

    /// Gives up as soon as the node falls silent.
    async fn ask_while_reachable<R: PeerRequest>(
        &self,
        node: &NodeName,
        request: &R,
    ) -> Option<R::Reply> {
        tokio::select! {
            biased;
            reply = self.transport.call(node, request, FETCH_TIMEOUT) => reply.ok(),
            () = self.until_unreachable(node) => None,
        }
    }

    async fn until_unreachable(&self, node: &NodeName) {
        while self.is_reachable(node) {
            sleep(REACHABILITY_INTERVAL).await;
        }
    }

    /// Keeps one task for each replica, as the shard's members change.
    async fn replicate(self: &Arc<Self>, lease: &Lease) {
        let shared = self.get(lease.shard());
        let directory = self.shards.directory();
        let mut changes = directory.changes();
        // Dropping a `JoinSet` ends its task.
        let mut tasks = VecMap::<NodeName, JoinSet<()>>::new();
        let mut replicas = lease.first_replicas().to_vec();
        loop {
            if let Some(claim) = directory.claim(lease.shard()).filter(|it| it.term == lease.term())
            {
                let all = claim.replicas.iter().map(|it| it.node.clone());
                replicas = all.filter(|it| *it != claim.leader).collect();
            }
            if let Some(lead) = shared.copy.lock().lead_of(lease.term()) {
                lead.replicas.retain(|node, _| replicas.contains(node));
                for node in &replicas {
                    lead.replicas.entry(node.clone()).or_insert(ReplicaProgress::Unknown);
                    tasks.entry(node.clone()).or_insert_with(|| {
                        let task =
                            self.clone().replicate_to(lease.shard(), lease.term(), node.clone());
                        JoinSet::from_iter([task])
                    });
                }
            }
            tasks.retain(|node, _| replicas.contains(node));
            let _ = changes.changed().await;
        }
    }

    async fn replicate_to(self: Arc<Self>, shard: ShardId, term: Term, node: NodeName) {
        let shared = self.get(shard);
        let mut written = shared.written.subscribe();
        let mut retries = Backoff::PEER.retries(self.transport.env().random());
        loop {
            written.mark_unchanged();
            let append = shared.copy.lock().append_for(shard, &node, Instant::now());
            let answer = match append {
                Some(append) => self.transport.call(&node, &append, CALL_TIMEOUT).await.ok(),
                None => self.refill(shard, term, &node).await.map(Some),
            };
            let lag = {
                let mut copy = shared.copy.lock();
                let progress = answer.map_or(ReplicaProgress::Unknown, ReplicaProgress::Has);
                copy.note_progress(term, &node, progress);
                copy.lag(&node)
            };
            shared.progressed.send_replace(());
            if answer.is_none() {
                retries.wait().await;
                continue;
            }
            retries.reset();
            if lag == Some(0) && timeout(CHECK_INTERVAL, written.changed()).await.is_ok() {
                sleep(BATCH_INTERVAL).await;
            }
        }
    }

    /// Sends `node` the whole copy, and gives the version that it then has.
    pub(super) async fn refill(
        &self,
        shard: ShardId,
        term: Term,
        node: &NodeName,
    ) -> Option<Version> {
        let (version, items) = {
            let shared = self.get(shard);
            let copy = shared.copy.lock();
            (copy.version?, copy.table.items())
        };
        let mut rest = items.into_iter().peekable();
        for number in 0.. {
            let mut items = Vec::new();
            let mut bytes = 0;
            let now = Instant::now();
            while let Some((key, item)) = rest.next_if(|_| bytes < BATCH_BYTES) {
                bytes += weight(&key, item.value.stored());
                items.push((key, item.to_wire(now)));
            }
            let batch =
                Refill { shard, term, version, number, items, is_last: rest.peek().is_none() };
            self.transport.call(node, &batch, CALL_TIMEOUT).await.ok().filter(|fitted| *fitted)?;
            if batch.is_last {
                break;
            }
        }
        Some(version)
    }
}
