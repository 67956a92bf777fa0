//! Selects the pool for each attempt of a call, or explains why there is none.

use std::{
    any::Any,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Policy, Status, TargetStatus,
    choice::{self, Candidate, PoolId},
    spec::RouteRules,
    sticky::StickyKeys,
    table::PoolTable,
};
use crate::{
    actor::Reason,
    collections::VecSet,
    membership::Membership,
    remote::{PreparedCall, Remotes},
    transport::Transport,
};

/// An error names so many pools or capabilities, and counts the rest.
const NAMED_MAX: usize = 8;

/// What all the routers of a node share.
pub(super) struct RoutingState {
    pub(super) remotes: Remotes,
    pub(super) transport: Transport,
    pub(super) membership: Membership,
    /// Each lives for as long as a handle or an address of it does.
    pub(super) routers: Mutex<Vec<Weak<RouterState>>>,
    pub(super) router_added: Notify,
    pub(super) table: PoolTable,
    pub(super) sticky_keys: Arc<StickyKeys>,
    pub(super) stopped: CancellationToken,
    /// By then gossip has told this node of its peers.
    pub(super) warm_at: Instant,
}

impl RoutingState {
    /// Whether a pool or a key that no known node has can be taken to be nowhere.
    pub(super) fn knows_the_cluster(&self) -> bool {
        Instant::now() >= self.warm_at && self.table.covers(&self.membership.view())
    }
}

/// A router without its type. Its addresses point to this.
pub(super) struct RouterState {
    pub(super) node: Arc<RoutingState>,
    pub(super) rules: RouteRules,
    pub(super) encode: Encode,
    pub(super) counters: RouterCounters,
    pub(super) policy: Mutex<Policy>,
    /// Counts the choices so far, for round robin.
    pub(super) turn: AtomicUsize,
}

pub(super) type Encode = fn(&Remotes, &dyn Any) -> Result<PreparedCall, Reason>;

#[derive(Default)]
pub(super) struct RouterCounters {
    pub(super) calls: AtomicU64,
    pub(super) failovers: AtomicU64,
    pub(super) repeats: AtomicU64,
    pub(super) failed: AtomicU64,
}

/// Why a call has no pool at present.
pub(super) enum NoPool {
    /// This node has stopped.
    Stopped,
    /// No known node has the pool, with the capabilities.
    Unknown(Reason),
    /// Some node has it, or may have. With the look-up of a sticky key to wait for, if one runs.
    Unavailable(Reason, Option<watch::Receiver<()>>),
    /// Each pool that it may use has been tried.
    Exhausted,
}

impl RouterState {
    pub(super) fn status(&self) -> Status {
        let Self { counters, policy, .. } = self;
        let targets = self.candidates().into_iter().map(|it| TargetStatus {
            node: it.pool_id.node,
            pool: it.pool_id.pool.to_string(),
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
        let RoutingState { table, membership, remotes, .. } = &*self.node;
        table.candidates(&membership.view(), remotes.node(), &self.rules)
    }

    /// The pool for a call's next attempt. A sticky call has one only, however often it is refused.
    pub(super) fn select(&self, key: Option<&str>, tried: &[PoolId]) -> Result<PoolId, NoPool> {
        if self.node.stopped.is_cancelled() {
            return Err(NoPool::Stopped);
        }
        let all = self.candidates();
        let mut eligible = choice::eligible(&all);
        if eligible.is_empty() {
            return Err(self.explain(&all));
        }
        let Some(key) = key else {
            eligible.retain(|it| !tried.contains(&it.pool_id));
            let best = choice::best(eligible, self.rules.prefers_near);
            let policy = *self.policy.lock();
            let turn = self.turn.fetch_add(1, Relaxed);
            let picked = choice::pick(&best, policy, turn);
            return picked.map(|it| it.pool_id.clone()).ok_or(NoPool::Exhausted);
        };
        let among = choice::best(eligible, false);
        let may_look_up = self.node.knows_the_cluster();
        let reaches_majority = || self.node.table.reaches_majority(&self.node.membership.view());
        let capabilities = &self.rules.capabilities;
        match self.node.sticky_keys.locate(key, capabilities, &among, may_look_up, reaches_majority)
        {
            Ok(pool_id) if tried.contains(&pool_id) => Err(NoPool::Exhausted),
            Ok(pool_id) => Ok(pool_id),
            Err(lookup) => {
                let cause = "the node of its sticky key is still being looked up";
                Err(NoPool::Unavailable(Reason::Unavailable(cause.into()), lookup))
            }
        }
    }

    /// Why none of `all` is eligible.
    fn explain(&self, all: &[Candidate]) -> NoPool {
        if !all.is_empty() {
            let states = all
                .iter()
                .map(|it| format!("{:?} on {} {}", it.pool_id.pool, it.pool_id.node, it.health));
            return NoPool::Unavailable(Reason::Unavailable(list(states)), None);
        }
        let view = self.node.membership.view();
        let RouteRules { pools, capabilities, .. } = &self.rules;
        let known: VecSet<_> = view.members.values().flat_map(|it| &it.capabilities).collect();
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
        match self.node.knows_the_cluster() {
            true => NoPool::Unknown(Reason::Unknown(cause)),
            false => NoPool::Unavailable(Reason::Unavailable(cause), None),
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
