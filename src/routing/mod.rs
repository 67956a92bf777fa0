//! Pools of the whole cluster behind one address.
//!
//! Any [pool](crate::pool) whose workers have a [`Protocol`](crate::remote::Protocol) can be routed
//! to. A [`Router`] sends each call to one node that runs the pool: a healthy one, as near as there
//! is. A call that was not delivered goes to the next; one whose outcome is unknown does so only if
//! its type was declared [`repeatable`](RouteSpec::repeatable).

mod call;
mod checker;
mod choice;
mod doctor;
mod error;
mod health;
mod monitor;
mod router;
mod service;
mod spec;
mod status;
mod sticky;
mod table;
mod wire;

use std::time::Duration;

pub use self::{
    error::Error,
    health::{Health, HealthSpec},
    router::Router,
    service::Routing,
    spec::{Policy, RouteSpec},
    status::{Distance, Status, TargetStatus},
};

/// How often a node that is routed to looks at its pools, and a node that routes at its peers. With
/// a second to tell that a pool is wedged, it leaves time to spread the news within two.
const TICK: Duration = Duration::from_millis(200);

/// A pool that has just started is in the reports after this. Until then none is called unknown.
const NEWS_DELAY: Duration = Duration::from_millis(500);

/// How long a peer has for an answer that costs it nothing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
