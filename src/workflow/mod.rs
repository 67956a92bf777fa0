//! Durable workflows: sagas, signals and timers as plain async Rust.
//!
//! A workflow is an `async fn` that takes a [`Context`]. The result of each step that it awaits is
//! recorded in its shard's log, and after a failover or an eviction the function is run again on
//! those results. So it must be deterministic, and leave all effects to [activities](Activity).
//!
//! Name things with [`Workflow`], [`Activity`], [`Signal`] and [`Query`], give the code to every
//! node's builder, and use it through a [`Handle`]. Test it with a [`Rehearsal`].

mod activity;
mod blockage;
mod client;
mod context;
mod counts;
mod effects;
mod engine;
mod error;
mod handle;
mod history;
mod limits;
mod machine;
mod names;
mod payload;
mod registry;
mod rehearsal;
mod saga;
mod select;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod threads;
mod token;
mod untyped_handle;
mod windows;
mod wire;

pub(crate) use self::{
    activity::NodeHandles,
    counts::{Attention, Troubled},
    registry::{Blocked, Registry},
};
pub use self::{
    activity::{ActivityContext, ActivityError},
    blockage::{BlockCause, Blockage},
    client::Workflows,
    context::Context,
    error::{Error, ErrorKind, WorkflowError},
    handle::Handle,
    history::{Event, EventKind, History},
    limits::Warning,
    names::{Activity, Query, Signal, Workflow},
    rehearsal::Rehearsal,
    saga::Saga,
    select::{Either, select, select_all},
    spec::{TaskQueueSpec, WorkflowSpec},
    status::{ActivityState, Description, Filter, OpenActivity, OpenCall, Page, Status, Summary},
    token::Token,
};
#[cfg(feature = "http")]
pub(crate) use self::{
    limits::key_of, payload::Payload, untyped_handle::UntypedHandle, wire::ActivityReport,
};
