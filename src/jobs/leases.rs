//! Keeps a node's claims alive, and stops its attempts before a shard may give them up.
//!
//! 1. A partition gives up a node's claims one lease after it last *received* word from that node.
//!    A new leader counts from its own start, which is after all that its predecessor answered.
//! 2. The node drops its attempts a little less than one lease after it *sent* the last word that
//!    a leader answered under its shard's lease. An answer that comes later revives nothing.
//!
//! Word is a poll, or a [`Renew`]. That is answered on the transport's thread and touches neither
//! the log nor a scheduler, so no load and no blocked code can cost a claim.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
    task::Poll,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{QueueSettings, wire::WorkerNode};
use crate::{
    collections::{VecMap, VecSet},
    ids::{NodeName, ShardId},
    runtime::{LedShards, Runtime, ShardRuntime, sleep_until_any},
    shard::Shards,
    transport::{Lane, PeerRequest, Transport},
};

/// Short enough for a dead node's jobs to start again in about 5 s, even if it led their shard.
pub(super) const DEFAULT_LEASE: Duration = Duration::from_secs(4);

/// By default a lease also lasts this many of the cluster's, so that it spans a failover.
const CLUSTER_LEASES: u32 = 4;

/// A lease is renewed after this part of it. Its holder also gives it up as much before its end,
/// which covers clocks that are 5 % apart and leaves time to drop the attempts.
const PARTS: u32 = 8;

/// How often a node that has claims looks for those to renew, and repeats an unanswered renewal.
const CHECK_INTERVAL: Duration = Duration::from_millis(125);

const RENEW_TIMEOUT: Duration = Duration::from_secs(3);

/// A node's right to run the jobs that it has taken from one partition. It is renewed until it is
/// dropped.
pub(super) struct ClaimLease {
    partition: (ShardId, Arc<str>),
    pub(super) length: Duration,
    /// When the last word that was answered was sent, and when the attempts must be dropped.
    times: Mutex<(Instant, Instant)>,
}

impl ClaimLease {
    /// It covers the claims of the polls that begin from `now` on.
    pub(super) fn new(partition: (ShardId, Arc<str>), length: Duration, now: Instant) -> Self {
        Self { partition, length, times: Mutex::new((now, now + length - length / PARTS)) }
    }

    /// Word that was `sent` then has been answered.
    pub(super) fn renew(&self, sent: Instant, now: Instant) {
        let (renewed, end) = &mut *self.times.lock();
        *renewed = sent.max(*renewed);
        if now < *end {
            *end = *renewed + self.length - self.length / PARTS;
        }
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        now >= self.end()
    }

    /// Runs `attempt` while this lasts. It reads the clock before every step, so an attempt takes
    /// no further one after a pause of its process or its scheduler.
    pub(super) async fn during<T>(&self, attempt: impl Future<Output = T>) -> Option<T> {
        let mut attempt = pin!(attempt);
        let mut timer = pin!(sleep_until(self.end()));
        poll_fn(|cx| {
            if self.is_over(Instant::now()) {
                return Poll::Ready(None);
            }
            let polled = attempt.as_mut().poll(cx);
            if polled.is_pending() && timer.as_mut().poll(cx).is_ready() {
                timer.as_mut().reset(self.end());
                cx.waker().wake_by_ref();
            }
            polled.map(Some)
        })
        .await
    }

    fn end(&self) -> Instant {
        self.times.lock().1
    }

    /// Whether it has gone for `parts` of its length without a renewal.
    fn is_older_than(&self, parts: u32, now: Instant) -> bool {
        now >= self.times.lock().0 + self.length / PARTS * parts
    }
}

/// When the leases that nodes have on one partition end, as its leader sees them.
#[derive(Clone, Default)]
pub(super) struct Expiries(Arc<Mutex<VecMap<WorkerNode, Instant>>>);

impl Expiries {
    pub(super) fn renew(&self, node: &WorkerNode, length: Duration) {
        let now = Instant::now();
        let mut all = self.0.lock();
        all.retain(|_, end| *end > now);
        let end = all.entry(node.clone()).or_insert(now);
        *end = (now + length).max(*end);
    }

    pub(super) fn of(&self, node: &WorkerNode) -> Option<Instant> {
        self.0.lock().get(node).copied()
    }
}

/// Renews all that one node has on the shards of one leader.
#[derive(Clone, Serialize, Deserialize)]
struct Renew {
    /// Another node than this passes it on.
    to: NodeName,
    node: WorkerNode,
    /// Each with its shard and queue, and its length.
    leases: Vec<((ShardId, Arc<str>), Duration)>,
}

impl PeerRequest for Renew {
    const NAME: &'static str = "jobs.renew";
    const LANE: Lane = Lane::Probes;
    /// Those of the shards that the node leads.
    type Reply = Vec<ShardId>;
}

/// Both sides of the leases of all queues, on one node.
pub(super) struct Leases {
    pub(super) me: WorkerNode,
    transport: Transport,
    shards: Shards,
    led: Arc<LedShards<Arc<ShardRuntime>>>,
    held: Mutex<Vec<Weak<ClaimLease>>>,
    added: Notify,
    /// By shard and queue.
    given: Mutex<VecMap<(ShardId, Arc<str>), Expiries>>,
}

impl Leases {
    pub(super) fn new(transport: &Transport, shards: &Shards, runtime: &Runtime) -> Arc<Self> {
        let identity = transport.identity();
        Arc::new(Self {
            me: WorkerNode {
                name: identity.name.clone(),
                generation: identity.generation,
                store: Some(identity.store),
            },
            transport: transport.clone(),
            shards: shards.clone(),
            led: runtime.led_shards().clone(),
            held: Mutex::default(),
            added: Notify::new(),
            given: Mutex::default(),
        })
    }

    pub(super) fn serve(self: &Arc<Self>) {
        let this = self.clone();
        self.transport.handle::<Renew, _>(move |_, renew| {
            let this = this.clone();
            async move { this.pass(&renew.to, &renew).await }
        });
    }

    /// A lease for the poll that begins now.
    pub(super) fn begin(
        &self,
        shard: ShardId,
        queue: &QueueSettings,
        now: Instant,
    ) -> Arc<ClaimLease> {
        let length = queue.lease.unwrap_or_else(|| {
            let of_cluster = self.shards.roster().map_or(Duration::ZERO, |roster| roster.lease);
            DEFAULT_LEASE.max(of_cluster * CLUSTER_LEASES)
        });
        let lease = Arc::new(ClaimLease::new((shard, queue.name.clone()), length, now));
        self.held.lock().push(Arc::downgrade(&lease));
        self.added.notify_one();
        lease
    }

    pub(super) fn expiries(&self, partition: (ShardId, Arc<str>)) -> Expiries {
        self.given.lock().entry(partition).or_default().clone()
    }

    /// Renews this node's leases. While it has none, it sends nothing and sets no timer.
    pub(super) async fn run(&self) -> Infallible {
        let mut under_way = FuturesUnordered::new();
        let mut next_check = None;
        let mut checks = 0;
        loop {
            tokio::select! {
                biased;
                Some(()) = under_way.next() => {}
                () = self.added.notified(), if next_check.is_none() => {
                    next_check = Some(Instant::now() + CHECK_INTERVAL);
                }
                () = sleep_until_any(next_check) => {
                    let now = Instant::now();
                    checks += 1;
                    for ((to, via), leases) in self.due(now, checks) {
                        under_way.push(self.renew(to, via, leases));
                    }
                    next_check = (!self.held.lock().is_empty()).then_some(now + CHECK_INTERVAL);
                }
            }
        }
    }

    /// The leases to renew, by their shard's leader and the node to send to. One that is overdue
    /// also goes by way of the other replicas in turn, in case only a link is cut.
    fn due(&self, now: Instant, turn: usize) -> VecMap<(NodeName, NodeName), Vec<Arc<ClaimLease>>> {
        let mut held = self.held.lock();
        held.retain(|lease| lease.strong_count() > 0);
        let mut due = VecMap::<_, Vec<_>>::new();
        for lease in held.iter().filter_map(Weak::upgrade).filter(|it| it.is_older_than(1, now)) {
            let Some(claim) = self.shards.directory().claim(lease.partition.0) else { continue };
            let leader = &claim.leader;
            let is_third = |node: &&NodeName| *node != leader && **node != self.me.name;
            let relays: Vec<_> = claim.voters().filter(is_third).collect();
            let relay = relays.get(turn % relays.len().max(1)).copied();
            for via in relay.filter(|_| lease.is_older_than(2, now)).into_iter().chain([leader]) {
                due.entry((leader.clone(), via.clone())).or_default().push(lease.clone());
            }
        }
        due
    }

    async fn renew(&self, to: NodeName, via: NodeName, leases: Vec<Arc<ClaimLease>>) {
        let asked = leases.iter().map(|it| (it.partition.clone(), it.length)).collect();
        // A renewal must not keep a lease alive that its attempts have dropped.
        let leases: Vec<_> = leases.into_iter().map(|lease| Arc::downgrade(&lease)).collect();
        let sent = Instant::now();
        let led = self.pass(&via, &Renew { to, node: self.me.clone(), leases: asked }).await;
        let led = VecSet::from_iter(led);
        for lease in leases.iter().filter_map(Weak::upgrade) {
            if led.contains(&lease.partition.0) {
                lease.renew(sent, Instant::now());
            }
        }
    }

    async fn pass(&self, via: &NodeName, renew: &Renew) -> Vec<ShardId> {
        if *via != self.me.name {
            return self.transport.call(via, renew, RENEW_TIMEOUT).await.unwrap_or_default();
        }
        // Also while the shard is handed over, which can take longer than a lease.
        let is_led = |shard| self.led.get(shard).is_some_and(|it| it.lease.is_held());
        let renew_one = |(partition, length): &((ShardId, Arc<str>), Duration)| {
            self.expiries(partition.clone()).renew(&renew.node, *length);
            partition.0
        };
        renew.leases.iter().filter(|((shard, _), _)| is_led(*shard)).map(renew_one).collect()
    }
}

#[cfg(test)]
#[test]
fn a_lease_counts_from_the_sending_of_its_renewal_and_a_late_answer_revives_nothing() {
    let start = Instant::now();
    let at = |millis| start + Duration::from_millis(millis);
    let lease = ClaimLease::new((ShardId(0), "mail".into()), DEFAULT_LEASE, start);
    lease.renew(at(1000), at(3400));
    lease.renew(at(500), at(3450));
    assert_eq!([4499, 4500].map(|time| lease.is_over(at(time))), [false, true]);
    lease.renew(at(4400), at(4500));
    assert!(lease.is_over(at(4500)));
}
