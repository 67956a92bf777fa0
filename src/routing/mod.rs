//! Pools of the whole cluster behind one address.
//!
//! Any [pool](crate::pool) whose workers have a [`Protocol`](crate::remote::Protocol) can be routed
//! to. A [`Router`] sends each call to one node that runs the pool: a healthy one, as near as there
//! is. A call that was not delivered goes to the next; one whose outcome is unknown does so only if
//! its type was declared [`repeatable`](RouteSpec::repeatable).

mod call;
mod choice;
mod detector;
mod error;
mod handle;
mod health;
mod health_check;
mod monitor;
mod recent_keys;
mod selection;
mod spec;
mod status;
mod sticky;
mod table;
mod wire;

pub use self::{
    error::Error,
    handle::{Router, Routing},
    health::{Health, HealthSpec},
    spec::{Policy, RouteSpec},
    status::{Distance, Status, TargetStatus},
};
