//! The public handle of one route.

use std::{fmt, marker::PhantomData, sync::Arc};

use actix::{Actor, Context};

use super::{Policy, Status, call::RouterAddress, selection::RouterState};
use crate::{actor::Address, remote::PreparedCall};

/// Sends calls to the pools of a [`RouteSpec`]. Clones share its policy and counters.
pub struct Router<A> {
    pub(super) state: Arc<RouterState>,
    pub(super) workers: PhantomData<fn() -> A>,
}

impl<A: Actor<Context = Context<A>>> Router<A> {
    /// The address through which calls are routed. It cannot be sent to another node.
    pub fn address(&self) -> Address<A> {
        let state = self.state.clone();
        Address::routed(Arc::new(RouterAddress { router: state, encode: PreparedCall::new::<A> }))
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
