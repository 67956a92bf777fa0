//! The description of a route.

use std::{
    any::{Any, TypeId},
    collections::BTreeSet,
    fmt,
    marker::PhantomData,
    sync::Arc,
};

use actix::{Handler, Message};
use serde::{Deserialize, Serialize};

use super::error::Error;

/// How a router chooses among the nearest healthy nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// Each in turn.
    #[default]
    RoundRobin,
    /// The one with the fewest jobs for each worker, other nodes' jobs included.
    LeastLoad,
}

/// Which pools a router sends to, and how. Their workers are of type `A`.
#[must_use]
pub struct RouteSpec<A> {
    pub(super) rules: RouteRules,
    pub(super) policy: Policy,
    workers: PhantomData<fn() -> A>,
}

/// What never changes about a route.
#[derive(Default)]
pub(super) struct RouteRules {
    /// The preferred one first.
    pub(super) pools: Vec<Arc<str>>,
    pub(super) capabilities: BTreeSet<String>,
    pub(super) prefers_near: bool,
    sticky_keys: Vec<Box<KeyOf>>,
    repeatable: Vec<TypeId>,
}

type KeyOf = dyn Fn(&dyn Any) -> Option<String> + Send + Sync;

impl<A> RouteSpec<A> {
    /// A route to the pools of this name, on whichever nodes run one, by round robin.
    pub fn new(pool: impl AsRef<str>) -> Self {
        let pools = vec![pool.as_ref().into()];
        let rules = RouteRules { pools, prefers_near: true, ..RouteRules::default() };
        Self { rules, policy: Policy::default(), workers: PhantomData }
    }

    /// The policy that it starts with.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Uses only nodes that list this in `node.capabilities`. A node needs all that are required.
    pub fn requires(mut self, capability: &str) -> Self {
        self.rules.capabilities.insert(capability.into());
        self
    }

    /// Adds a pool to use while no node, in any region, can serve those before it.
    pub fn fallback(mut self, pool: impl AsRef<str>) -> Self {
        self.rules.pools.push(pool.as_ref().into());
        self
    }

    /// Treats all nodes alike, and does not prefer this node's zone and region.
    pub fn anywhere(mut self) -> Self {
        self.rules.prefers_near = false;
        self
    }

    /// Sends all messages of type `M` that have the same key to the same node, from every node, for
    /// as long as that one is healthy.
    pub fn sticky<M>(mut self, key: impl Fn(&M) -> String + Send + Sync + 'static) -> Self
    where
        A: Handler<M>,
        M: Message + 'static,
    {
        self.rules.sticky_keys.push(Box::new(move |message| message.downcast_ref().map(&key)));
        self
    }

    /// Declares that handling an `M` twice is harmless. An ask is then sent again if its node dies
    /// or is wedged, or its handler panics.
    pub fn repeatable<M>(mut self) -> Self
    where
        A: Handler<M>,
        M: Message + 'static,
    {
        self.rules.repeatable.push(TypeId::of::<M>());
        self
    }
}

impl RouteRules {
    pub(super) fn key_of(&self, message: &dyn Any) -> Option<String> {
        self.sticky_keys.iter().find_map(|key_of| key_of(message))
    }

    pub(super) fn is_repeatable(&self, message: &dyn Any) -> bool {
        self.repeatable.contains(&message.type_id())
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let pools = self.pools.iter().map(|pool| ("pool", &**pool));
        let mut names = pools.chain(self.capabilities.iter().map(|it| ("capability", &**it)));
        let is_bad = |name: &str| name.is_empty() || name.contains(char::is_control);
        if let Some((what, name)) = names.find(|(_, name)| is_bad(name)) {
            let rule = "a name is not empty, and has no control characters";
            return Err(Error::Invalid(format!("{name:?} is no {what}: {rule}")));
        }
        match self.pools.iter().enumerate().find(|&(at, pool)| self.pools[..at].contains(pool)) {
            Some((_, pool)) => Err(Error::Invalid(format!("the route names pool {pool:?} twice"))),
            None => Ok(()),
        }
    }
}

impl<A> fmt::Debug for RouteSpec<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteSpec")
            .field("pools", &self.rules.pools)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
