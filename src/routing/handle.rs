//! A node's part in routing: it makes routers, and follows its peers' reports while it has any.

use std::{
    any::type_name, convert::Infallible, fmt, marker::PhantomData, sync::Arc, time::Duration,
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
    Error, HealthSpec, Policy, RouteSpec, Status,
    monitor::PoolMonitor,
    selection::{RouterState, RoutingState},
    sticky::StickyKeys,
    table::{PeerLink, PoolTable},
    wire::{ANSWER_TIMEOUT, ClaimKey, HEALTH_INTERVAL, REPORT_DELAY, WATCH_TIMEOUT, WatchPools},
};
use crate::{
    actor::Address,
    collections::VecSet,
    ids::NodeName,
    membership::{Liveness, Membership},
    pool::Pools,
    remote::{PreparedCall, Remotes},
    transport::{Lane, Transport},
};

/// After so many gossip intervals, a node that has started has heard of its peers.
const WARM_UP_INTERVALS: u32 = 8;

/// How often a new router looks whether the first reports are in.
const FIRST_REPORTS_INTERVAL: Duration = Duration::from_millis(5);

/// Makes a node's routers, and describes the health of its pools. Clones share them.
#[derive(Clone)]
pub struct Routing {
    state: Arc<RoutingState>,
    monitor: Arc<PoolMonitor>,
}

impl Routing {
    pub(crate) fn serve(
        remotes: Remotes,
        transport: Transport,
        membership: Membership,
        pools: Pools,
        gossip_interval: Duration,
    ) -> Self {
        let monitor = Arc::new(PoolMonitor::new(pools, remotes.clone()));
        let sticky_keys = Arc::new(StickyKeys::new(remotes.actors().clone(), transport.clone()));
        let watched = monitor.clone();
        let claimed = sticky_keys.clone();
        transport.handle(move |_, watch: WatchPools| {
            let monitor = watched.clone();
            async move { monitor.watch(watch).await }
        });
        transport.handle(move |_, claim: ClaimKey| std::future::ready(claimed.claim(claim)));
        let state = Arc::new(RoutingState {
            remotes,
            transport,
            membership,
            routers: Mutex::default(),
            router_added: Notify::new(),
            table: PoolTable::default(),
            sticky_keys,
            stopped: CancellationToken::new(),
            warm_at: Instant::now() + gossip_interval * WARM_UP_INTERVALS,
        });
        Self { state, monitor }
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
        spec.rules.check()?;
        self.state.remotes.name_of::<A>().map_err(|_| Error::NoProtocol(type_name::<A>()))?;
        let state = Arc::new(RouterState {
            node: self.state.clone(),
            rules: spec.rules,
            encode: PreparedCall::new::<A>,
            counters: Default::default(),
            policy: Mutex::new(spec.policy),
            turn: 0.into(),
        });
        self.add_router(&state).await;
        Ok(Router { state, workers: PhantomData })
    }

    /// Sets how one of this node's pools is judged, in place of what was set before. It returns
    /// when the check, if there is one, has run once.
    ///
    /// # Errors
    /// If the specification cannot work, or there is no such pool with a protocol.
    pub async fn set_health(&self, pool: &str, spec: HealthSpec) -> Result<(), Error> {
        self.monitor.set_health(pool, spec).await
    }

    /// The routers that are in use, each with its preferred pool.
    pub(crate) fn routers(&self) -> Vec<(Arc<str>, Status)> {
        let all: Vec<_> = self.state.routers.lock().iter().filter_map(|it| it.upgrade()).collect();
        all.iter().map(|it| (it.rules.pools[0].clone(), it.status())).collect()
    }

    pub(crate) async fn run(&self) -> Infallible {
        let _stopped = self.state.stopped.clone().drop_guard();
        tokio::select! {
            biased;
            never = self.monitor.run() => never,
            never = self.follow_all() => never,
        }
    }

    /// Turns routers away, and gives the jobs in hand up to `limit` to end.
    pub(crate) async fn leave(&self, limit: Duration) {
        self.monitor.leave(limit).await;
    }

    /// The node follows its peers from now on, until its last router has gone. Waits for their
    /// first reports.
    async fn add_router(&self, router: &Arc<RouterState>) {
        self.state.routers.lock().retain(|it| it.strong_count() > 0);
        self.state.routers.lock().push(Arc::downgrade(router));
        self.state.router_added.notify_one();
        let began = Instant::now();
        let has_reports = || {
            self.state.table.covers(&self.state.membership.view())
                && (!router.candidates().is_empty() || began.elapsed() >= REPORT_DELAY)
        };
        while !has_reports() && began.elapsed() < ANSWER_TIMEOUT {
            sleep(FIRST_REPORTS_INTERVAL).await;
        }
    }

    fn is_in_use(&self) -> bool {
        self.state.routers.lock().iter().any(|it| it.strong_count() > 0)
    }

    async fn follow_all(&self) -> Infallible {
        let RoutingState { table, membership, router_added, .. } = &*self.state;
        let mut followers = FuturesUnordered::new();
        let mut followed = VecSet::new();
        let mut ticks = interval(HEALTH_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Some(node) = followers.next() => {
                    table.forget(&node);
                    followed.remove(&node);
                }
                () = router_added.notified() => {}
                _ = ticks.tick(), if self.is_in_use() => table.note_silences(&membership.view()),
            }
            if self.is_in_use() {
                for node in membership.view().members.keys() {
                    if followed.insert(node.clone()) {
                        followers.push(self.follow(node.clone()));
                    }
                }
            }
        }
    }

    /// Keeps the table's entry for `node` current, until either is of no more use.
    async fn follow(&self, node: NodeName) -> NodeName {
        let RoutingState { table, membership, transport, remotes, .. } = &*self.state;
        let mut seen = None;
        while self.is_in_use()
            && let Some(liveness) = membership.view().members.get(&node).map(|it| it.liveness)
        {
            let link = || transport.link(&node, Lane::Calls);
            let answer = if node == *remotes.node() {
                Some((self.monitor.watch(WatchPools { seen }).await, PeerLink::Own))
            } else if liveness == Liveness::Live || link().is_some() {
                let timeout =
                    ANSWER_TIMEOUT + if seen.is_some() { WATCH_TIMEOUT } else { Duration::ZERO };
                let report = transport.call(&node, &WatchPools { seen }, timeout).await;
                report.ok().zip(link().map(PeerLink::Over))
            } else {
                None
            };
            seen = answer.as_ref().map(|(report, _)| report.version);
            match answer {
                Some((report, link_state)) => table.note_report(&node, report, link_state),
                None => {
                    table.lost(&node);
                    sleep(HEALTH_INTERVAL).await;
                }
            }
        }
        node
    }
}

impl fmt::Debug for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routing").field("node", self.state.remotes.node()).finish_non_exhaustive()
    }
}

/// Sends calls to the pools of a [`RouteSpec`]. Clones share its policy and counters.
pub struct Router<A> {
    state: Arc<RouterState>,
    workers: PhantomData<fn() -> A>,
}

impl<A: Actor<Context = Context<A>>> Router<A> {
    /// The address through which calls are routed. It cannot be sent to another node.
    pub fn address(&self) -> Address<A> {
        Address::routed(self.state.clone())
    }

    /// Changes the policy, for all its addresses.
    pub fn set_policy(&self, policy: Policy) {
        *self.state.policy.lock() = policy;
    }

    /// The state at this moment.
    pub fn status(&self) -> Status {
        self.state.status()
    }
}

impl<A> Clone for Router<A> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), workers: PhantomData }
    }
}

impl<A> fmt::Debug for Router<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Router({:?})", self.state.rules.pools)
    }
}
