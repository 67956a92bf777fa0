//! A route's handle, and the choice of a seat for each attempt.

use std::{
    collections::BTreeSet,
    fmt,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use actix::{Actor, Context};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Policy, RouteSpec, Status, TargetStatus,
    call::Entrance,
    choice::{self, Candidate, Seat},
    service::Core,
    spec::Terms,
    sticky::Unplaced,
};
use crate::{
    actor::{Address, Reason},
    remote::Dispatch,
};

/// An error names so many pools or capabilities, and counts the rest.
const NAMED_MAX: usize = 8;

/// Sends calls to the pools of a [`RouteSpec`]. Clones share its policy and counters.
pub struct Router<A> {
    routes: Arc<Routes>,
    workers: PhantomData<fn() -> A>,
}

/// A router without its type.
pub(super) struct Routes {
    pub(super) core: Arc<Core>,
    pub(super) terms: Terms,
    pub(super) counters: Counters,
    policy: Mutex<Policy>,
    turn: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Counters {
    pub(super) calls: AtomicU64,
    pub(super) failovers: AtomicU64,
    pub(super) repeats: AtomicU64,
    pub(super) failed: AtomicU64,
}

/// Why a call has no seat at present.
pub(super) enum Obstacle {
    /// This node has stopped.
    Stopped,
    /// No known node has the pool, with the capabilities.
    Nowhere(Reason),
    /// With the look-up to wait for, if there is one.
    Passing(Reason, Option<watch::Receiver<()>>),
    /// Each seat that it may have has been tried.
    Exhausted,
}

impl<A: Actor<Context = Context<A>>> Router<A> {
    pub(super) fn new(core: Arc<Core>, spec: RouteSpec<A>) -> Self {
        let routes = Routes {
            core,
            terms: spec.terms,
            counters: Counters::default(),
            policy: Mutex::new(spec.policy),
            turn: AtomicUsize::new(0),
        };
        let routes = Arc::new(routes);
        routes.core.enlist(&routes);
        Self { routes, workers: PhantomData }
    }

    pub(super) fn has_targets(&self) -> bool {
        !self.routes.candidates().is_empty()
    }

    /// The address through which calls are routed. It cannot be sent to another node.
    pub fn address(&self) -> Address<A> {
        let routes = self.routes.clone();
        Address::routed(Arc::new(Entrance { routes, encode: Dispatch::new::<A> }))
    }

    /// Changes the policy, for all its addresses.
    pub fn set_policy(&self, policy: Policy) {
        *self.routes.policy.lock() = policy;
    }

    /// The state at this moment.
    pub fn status(&self) -> Status {
        self.routes.status()
    }
}

impl Routes {
    pub(super) fn status(&self) -> Status {
        let Self { counters, policy, .. } = self;
        let targets = self.candidates().into_iter().map(|it| TargetStatus {
            node: it.seat.node,
            pool: it.seat.pool.to_string(),
            distance: it.distance,
            health: it.health,
            workers: it.workers,
            jobs: it.jobs,
        });
        Status {
            policy: *policy.lock(),
            calls: counters.calls.load(Relaxed),
            failovers: counters.failovers.load(Relaxed),
            repeats: counters.repeats.load(Relaxed),
            failed: counters.failed.load(Relaxed),
            targets: targets.collect(),
        }
    }

    pub(super) fn candidates(&self) -> Vec<Candidate> {
        let Core { table, membership, remotes, .. } = &*self.core;
        table.candidates(&membership.view(), remotes.node(), &self.terms)
    }

    /// The seat for a call's next attempt. A sticky call has one only, however often it is refused.
    pub(super) fn seat(&self, key: Option<&str>, tried: &[Seat]) -> Result<Seat, Obstacle> {
        if self.core.stopped.is_cancelled() {
            return Err(Obstacle::Stopped);
        }
        let all = self.candidates();
        let mut eligible = choice::eligible(&all);
        if eligible.is_empty() {
            return Err(self.explain(&all));
        }
        let Some(key) = key else {
            eligible.retain(|it| !tried.contains(&it.seat));
            let best = choice::best(eligible, self.terms.prefers_near);
            let policy = *self.policy.lock();
            let turn = self.turn.fetch_add(1, Relaxed);
            let picked = choice::pick(&best, policy, turn);
            return picked.map(|it| it.seat.clone()).ok_or(Obstacle::Exhausted);
        };
        let among = choice::best(eligible, false);
        let may_look_up = self.core.knows_the_cluster();
        let may_overrule = || self.core.table.may_overrule(&self.core.membership.view());
        let capabilities = &self.terms.capabilities;
        match self.core.keys.seat(key, capabilities, &among, may_look_up, may_overrule) {
            Ok(seat) if tried.contains(&seat) => Err(Obstacle::Exhausted),
            Ok(seat) => Ok(seat),
            Err(Unplaced(lookup)) => {
                let cause = "the node of its sticky key is still being looked up";
                Err(Obstacle::Passing(Reason::Unavailable(cause.into()), lookup))
            }
        }
    }

    pub(super) fn describe(&self) -> String {
        format!("the route to {:?}", self.terms.pools[0])
    }

    /// Why none of `all` is eligible.
    fn explain(&self, all: &[Candidate]) -> Obstacle {
        if !all.is_empty() {
            let states = all
                .iter()
                .map(|it| format!("{:?} on {} {}", it.seat.pool, it.seat.node, it.health));
            return Obstacle::Passing(Reason::Unavailable(list(states)), None);
        }
        let view = self.core.membership.view();
        let Terms { pools, capabilities, .. } = &self.terms;
        let known: BTreeSet<_> = view.members.values().flat_map(|it| &it.capabilities).collect();
        let pools = list(pools.iter().map(|pool| format!("{pool:?}")));
        let cause = match capabilities.iter().find(|it| !known.contains(it)) {
            Some(lacking) => {
                let known = list(known.iter().map(|it| format!("{it:?}")));
                format!("no node has the capability {lacking:?}; those known are: {known}")
            }
            None if capabilities.is_empty() => {
                format!("no node runs a pool {pools} with a protocol")
            }
            None => format!("no node with the capabilities {capabilities:?} runs a pool {pools}"),
        };
        match self.core.knows_the_cluster() {
            true => Obstacle::Nowhere(Reason::Unknown(cause)),
            false => Obstacle::Passing(Reason::Unavailable(cause), None),
        }
    }
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(NAMED_MAX);
    let named: Vec<_> = items.take(NAMED_MAX).collect();
    match (named.join(", "), more) {
        (named, _) if named.is_empty() => "none".into(),
        (named, 0) => named,
        (named, more) => format!("{named}, and {more} more"),
    }
}

impl<A> Clone for Router<A> {
    fn clone(&self) -> Self {
        Self { routes: self.routes.clone(), workers: PhantomData }
    }
}

impl<A> fmt::Debug for Router<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Router({:?})", self.routes.terms.pools)
    }
}
