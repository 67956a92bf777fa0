//! The leader of a cache shard: it adopts the newest copy, feeds the replicas in the background,
//! and hands over only to one that has its last write.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    Version,
    copies::Copies,
    copy::Known,
    table::weight,
    wire::{BATCH_BYTES, Fetch, Inquire, Refill},
};
use crate::{
    actor::{Failure, Reason},
    ids::{NodeName, ShardId, Term},
    remote::Locator,
    shard::Lease,
    transport::{Lane, Request},
};

/// For one batch, which a replica takes without touching its disk or its schedulers.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// For a whole shard's copy. The shard serves nobody meanwhile.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// How often an idle replica is asked what it has, so that one which restarted is refilled.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The pause after a failed call.
const RETRY: Duration = Duration::from_millis(200);

/// Writes are gathered this long, so that a busy shard sends batches.
const GATHER: Duration = Duration::from_millis(5);

impl Copies {
    /// Adopts the newest copy, and feeds the replicas for as long as the lease lasts.
    pub(super) async fn take_lead(self: &Arc<Self>, lease: &Lease) -> Result<(), Failure> {
        self.share_memory();
        self.adopt(lease).await;
        if !self.get(lease.shard()).copy.lock().start_lead(lease.term(), Instant::now()) {
            return Err(Failure::NotDelivered(Reason::Moved));
        }
        let copies = self.clone();
        let lease = lease.clone();
        tokio::spawn(async move { lease.during(copies.feed_all(&lease)).await });
        Ok(())
    }

    /// Takes no more writes, and waits until the successor has the last one.
    pub(super) async fn hand_over(
        &self,
        lease: &Lease,
        to: Option<&NodeName>,
        limit: Duration,
    ) -> Result<(), Failure> {
        let cell = self.get(lease.shard());
        let mut heard = cell.heard.subscribe();
        if let Some(lead) = cell.copy.lock().lead_of(lease.term()) {
            lead.sealed = true;
        }
        let Some(to) = to else { return Ok(()) };
        // It may have restarted since it last answered.
        cell.copy.lock().heard(lease.term(), to, Known::Nothing);
        cell.written.send_replace(());
        let confirmed = heard.wait_for(|()| cell.copy.lock().lag(to) == Some(0));
        // A successor that has died must not keep the shard closed for the whole limit.
        tokio::select! {
            biased;
            _ = confirmed => Ok(()),
            _ = timeout(limit, self.out_of_touch(to)) => Err(Failure::NotDelivered(Reason::Unreachable)),
        }
    }

    fn is_in_touch(&self, node: &NodeName) -> bool {
        self.transport.link(node, Lane::Raft).is_some_and(|link| !link.is_suspect())
    }

    /// Raft elects by the log, which the cache is not in; so the winner may have an old copy or none.
    async fn adopt(&self, lease: &Lease) {
        self.get(lease.shard()).copy.lock().promise(lease.term(), Instant::now());
        // Starting from an older copy would overwrite the newer, so one failed call is no reason to.
        let adopted = async {
            while self.try_adopt(lease).await.is_none() {
                sleep(RETRY / 4).await;
            }
        };
        if timeout(FETCH_TIMEOUT, adopted).await.is_err() {
            tracing::warn!(shard = %lease.shard(), "a replica's cache cannot be had; writes may be lost");
        }
    }

    /// `None` unless this node ends with the newest copy of all the replicas in touch.
    async fn try_adopt(&self, lease: &Lease) -> Option<()> {
        let inquiry = Inquire { shard: lease.shard(), term: lease.term() };
        let reachable: Vec<_> =
            lease.first_replicas().iter().filter(|node| self.is_in_touch(node)).collect();
        let answers =
            join_all(reachable.iter().map(|node| self.ask_in_touch(node, &inquiry))).await;
        let versions = answers.into_iter().collect::<Option<Vec<_>>>()?;
        let ours = self.get(lease.shard()).copy.lock().version;
        match versions.into_iter().zip(reachable).max().filter(|(newest, _)| *newest > ours) {
            Some((_, holder)) => self.ask_in_touch(holder, &Fetch(inquiry)).await?.then_some(()),
            None => Some(()),
        }
    }

    /// Gives up as soon as the node falls silent.
    async fn ask_in_touch<R: Request>(&self, node: &NodeName, request: &R) -> Option<R::Reply> {
        tokio::select! {
            biased;
            reply = self.transport.call(node, request, FETCH_TIMEOUT) => reply.ok(),
            () = self.out_of_touch(node) => None,
        }
    }

    async fn out_of_touch(&self, node: &NodeName) {
        while self.is_in_touch(node) {
            sleep(RETRY / 4).await;
        }
    }

    /// Keeps one task for each replica, as the shard's members change.
    async fn feed_all(self: &Arc<Self>, lease: &Lease) {
        let cell = self.get(lease.shard());
        let directory = self.shards.directory();
        let mut changes = directory.changes();
        let mut tasks = JoinSet::new();
        let mut feeds = BTreeMap::new();
        let mut replicas = lease.first_replicas().to_vec();
        loop {
            if let Some(claim) = directory.claim(lease.shard()).filter(|it| it.term == lease.term())
            {
                replicas = claim
                    .replicas
                    .iter()
                    .map(|it| it.node.clone())
                    .filter(|it| *it != claim.leader)
                    .collect();
            }
            if let Some(lead) = cell.copy.lock().lead_of(lease.term()) {
                lead.replicas.retain(|node, _| replicas.contains(node));
                for node in &replicas {
                    lead.replicas.entry(node.clone()).or_insert(Known::Nothing);
                    feeds.entry(node.clone()).or_insert_with(|| {
                        tasks.spawn(self.clone().feed(lease.shard(), lease.term(), node.clone()))
                    });
                }
            }
            feeds
                .extract_if(.., |node, _| !replicas.contains(node))
                .for_each(|(_, task)| task.abort());
            while tasks.try_join_next().is_some() {}
            let _ = changes.changed().await;
        }
    }

    async fn feed(self: Arc<Self>, shard: ShardId, term: Term, node: NodeName) {
        let cell = self.get(shard);
        let mut written = cell.written.subscribe();
        loop {
            written.mark_unchanged();
            let append = cell.copy.lock().append_for(shard, &node, Instant::now());
            let answer = match append {
                Some(append) => self.transport.call(&node, &append, CALL_TIMEOUT).await.ok(),
                None => self.refill(shard, term, &node).await.map(Some),
            };
            let lag = {
                let mut copy = cell.copy.lock();
                copy.heard(term, &node, answer.map_or(Known::Nothing, Known::Has));
                copy.lag(&node)
            };
            cell.heard.send_replace(());
            match (answer, lag) {
                (None, _) => sleep(RETRY).await,
                (Some(_), Some(0)) => {
                    if timeout(CHECK_INTERVAL, written.changed()).await.is_ok() {
                        sleep(GATHER).await;
                    }
                }
                (Some(_), _) => {}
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
            let cell = self.get(shard);
            let copy = cell.copy.lock();
            (copy.version?, copy.table.items())
        };
        let mut rest = items.into_iter().peekable();
        for number in 0.. {
            let mut items = Vec::new();
            let mut bytes = 0;
            let now = Instant::now();
            while let Some((key, item)) = rest.next_if(|_| bytes < BATCH_BYTES) {
                bytes += weight(&key, item.value.held());
                items.push((key, item.to_wire(now)));
            }
            let part =
                Refill { shard, term, version, number, items, is_last: rest.peek().is_none() };
            self.transport.call(node, &part, CALL_TIMEOUT).await.ok().filter(|fitted| *fitted)?;
            if part.is_last {
                break;
            }
        }
        Some(version)
    }
}
