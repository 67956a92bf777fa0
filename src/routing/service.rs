//! A node's part in routing: it makes routers, and follows its peers' reports while it has any.

use std::{
    any::type_name,
    collections::BTreeSet,
    convert::Infallible,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use actix::{Actor, Context};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    ANSWER_TIMEOUT, Error, HealthSpec, NEWS_DELAY, RouteSpec, Router, TICK,
    monitor::Monitor,
    router::Routes,
    sticky::Keys,
    table::{Contact, Table},
    wire::{Claim, HOLD, Watch},
};
use crate::{
    ids::NodeName,
    membership::{Liveness, Membership},
    pool::Pools,
    remote::Remotes,
    transport::{Lane, Transport},
};

/// After so many gossip intervals, a node that has started has heard of its peers.
const WARM_UP_INTERVALS: u32 = 8;

/// How often a new router looks whether the first reports are in.
const SURVEY_POLL: Duration = Duration::from_millis(5);

/// Makes a node's routers, and describes the health of its pools. Clones share them.
#[derive(Clone)]
pub struct Routing(Arc<Core>);

pub(super) struct Core {
    pub(super) remotes: Remotes,
    pub(super) membership: Membership,
    pub(super) table: Table,
    pub(super) keys: Arc<Keys>,
    pub(super) stopped: CancellationToken,
    transport: Transport,
    monitor: Arc<Monitor>,
    warm_at: Instant,
    /// Each lives for as long as a handle or an address of it does.
    routers: Mutex<Vec<Weak<Routes>>>,
    wanted: Notify,
}

impl Routing {
    pub(crate) fn serve(
        remotes: Remotes,
        transport: Transport,
        membership: Membership,
        pools: Pools,
        gossip_interval: Duration,
    ) -> Self {
        let monitor = Arc::new(Monitor::new(pools, remotes.clone()));
        let keys = Arc::new(Keys::new(remotes.actors().clone(), transport.clone()));
        let watched = monitor.clone();
        let claimed = keys.clone();
        transport.handle(move |_, watch: Watch| {
            let monitor = watched.clone();
            async move { monitor.watch(watch).await }
        });
        transport.handle(move |_, claim: Claim| std::future::ready(claimed.claim(claim)));
        Self(Arc::new(Core {
            remotes,
            membership,
            table: Table::default(),
            keys,
            stopped: CancellationToken::new(),
            transport,
            monitor,
            warm_at: Instant::now() + gossip_interval * WARM_UP_INTERVALS,
            routers: Mutex::default(),
            wanted: Notify::new(),
        }))
    }

    /// Makes a router, and waits up to a second to hear which nodes run its pools. They may also
    /// start later. Keep the router or its address: the node follows its peers while it has one.
    ///
    /// # Errors
    /// If the specification cannot work, or `A` has no protocol on this node.
    pub async fn router<A>(&self, spec: RouteSpec<A>) -> Result<Router<A>, Error>
    where
        A: Actor<Context = Context<A>>,
    {
        spec.terms.check()?;
        let core = &self.0;
        core.remotes.name_of::<A>().map_err(|_| Error::NoProtocol(type_name::<A>()))?;
        let router = Router::new(core.clone(), spec);
        let began = Instant::now();
        let is_surveyed = || {
            core.table.covers(&core.membership.view())
                && (router.has_targets() || began.elapsed() >= NEWS_DELAY)
        };
        while !is_surveyed() && began.elapsed() < ANSWER_TIMEOUT {
            sleep(SURVEY_POLL).await;
        }
        Ok(router)
    }

    /// Sets how one of this node's pools is judged, in place of what was set before. It returns
    /// when the check, if there is one, has run once.
    ///
    /// # Errors
    /// If the specification cannot work, or there is no such pool with a protocol.
    pub async fn set_health(&self, pool: &str, spec: HealthSpec) -> Result<(), Error> {
        self.0.monitor.set_health(pool, spec).await
    }

    /// The routers that are in use, each with its preferred pool.
    #[cfg(feature = "http")]
    pub(crate) fn routers(&self) -> Vec<(Arc<str>, super::Status)> {
        let all: Vec<_> = self.0.routers.lock().iter().filter_map(|it| it.upgrade()).collect();
        all.iter().map(|it| (it.terms.pools[0].clone(), it.status())).collect()
    }

    pub(crate) async fn run(&self) -> Infallible {
        let _stopped = self.0.stopped.clone().drop_guard();
        tokio::select! {
            biased;
            never = self.0.monitor.run() => never,
            never = self.0.follow_all() => never,
        }
    }

    /// Turns routers away, and gives the jobs in hand up to `limit` to end.
    pub(crate) async fn leave(&self, limit: Duration) {
        self.0.monitor.leave(limit).await;
    }
}

impl Core {
    /// Whether a pool or a key that no known node has can be taken to be nowhere.
    pub(super) fn knows_the_cluster(&self) -> bool {
        Instant::now() >= self.warm_at && self.table.covers(&self.membership.view())
    }

    /// The node follows its peers from now on, until its last router has gone.
    pub(super) fn enlist(&self, routes: &Arc<Routes>) {
        let mut routers = self.routers.lock();
        routers.retain(|it| it.strong_count() > 0);
        routers.push(Arc::downgrade(routes));
        self.wanted.notify_one();
    }

    fn is_in_use(&self) -> bool {
        self.routers.lock().iter().any(|it| it.strong_count() > 0)
    }

    async fn follow_all(&self) -> Infallible {
        let mut followers = FuturesUnordered::new();
        let mut followed = BTreeSet::new();
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Some(node) = followers.next() => {
                    self.table.forget(&node);
                    followed.remove(&node);
                }
                () = self.wanted.notified() => {}
                _ = ticks.tick(), if self.is_in_use() => self.table.note_silences(&self.membership.view()),
            }
            if self.is_in_use() {
                for node in self.membership.view().members.keys() {
                    if followed.insert(node.clone()) {
                        followers.push(self.follow(node.clone()));
                    }
                }
            }
        }
    }

    /// Keeps the table's entry for `node` current, until either is of no more use.
    async fn follow(&self, node: NodeName) -> NodeName {
        let mut seen = None;
        while self.is_in_use()
            && let Some(liveness) = self.membership.view().members.get(&node).map(|it| it.liveness)
        {
            let link = || self.transport.link(&node, Lane::Calls);
            let answer = if node == *self.remotes.node() {
                Some((self.monitor.watch(Watch { seen }).await, Contact::Own))
            } else if liveness == Liveness::Live || link().is_some() {
                let timeout = ANSWER_TIMEOUT + if seen.is_some() { HOLD } else { Duration::ZERO };
                let report = self.transport.call(&node, &Watch { seen }, timeout).await;
                report.ok().zip(link().map(Contact::Over))
            } else {
                None
            };
            seen = answer.as_ref().map(|(report, _)| report.version);
            match answer {
                Some((report, contact)) => self.table.heard(&node, report, contact),
                None => {
                    self.table.lost(&node);
                    sleep(TICK).await;
                }
            }
        }
        node
    }
}

impl fmt::Debug for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routing").field("node", self.0.remotes.node()).finish_non_exhaustive()
    }
}
