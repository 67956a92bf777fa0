//! Supervised actors with bounded mailboxes, on scheduler threads.
//!
//! An actor is an ordinary [`actix::Actor`], or an [`AsyncActor`] inside [`Async`].
//!
//! ```
//! use greenroom::actor::{Actors, Async, AsyncActor, AsyncHandler, Config, Ctx, Spec};
//!
//! struct Counter(u64);
//!
//! #[derive(actix::Message)]
//! #[rtype(u64)]
//! struct Add(u64);
//!
//! impl AsyncActor for Counter {}
//!
//! impl AsyncHandler<Add> for Counter {
//!     async fn handle(&mut self, Add(n): Add, _: &mut Ctx<Self>) -> u64 {
//!         self.0 += n;
//!         self.0
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let actors = Actors::start(Config::default())?;
//! let counter = actors.spawn(Spec::new("counter", || Async::new(Counter(0)))).await?;
//! counter.tell(Add(2)).await?;
//! assert_eq!(counter.ask(Add(3)).await?, 5);
//! actors.shutdown().await;
//! # Ok(())
//! # }
//! ```

mod actors;
mod address;
mod any_actor;
mod ask;
mod async_actor;
mod backlog;
mod backoff;
mod broadcast;
mod cell;
mod config;
mod context;
mod control;
mod current;
mod dead_letters;
mod dispatch;
mod error;
mod latency;
mod mailbox;
mod message;
mod partitioned;
mod partitions;
mod profile;
mod pump;
mod replies;
mod respond;
mod restarts;
mod route;
mod scheduler;
mod schedulers;
mod signals;
mod sizes;
mod spec;
mod spin_lock;
mod status;
mod supervision;
mod supervisor;
mod supervisor_state;
mod supervisor_thread;
mod system;
mod task;
#[cfg(test)]
pub(crate) mod tests;
mod tree;
mod wait;
mod weak_registry;
mod workers;

/// The primitives of `mailbox`, `signals` and `spin_lock`. Their model check,
/// `tests/api/mailbox_model.rs`, puts loom's in this place.
mod sync {
    pub(super) use std::{
        cell::UnsafeCell,
        sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering},
    };

    pub(super) use crossbeam::utils::Backoff as SpinWait;
}

pub(crate) use self::scheduler::with_cost;
#[cfg(any(test, feature = "sim"))]
pub(crate) use self::scheduler::{is_in_simulated_round, spend};
pub use self::{
    actors::Actors,
    address::Address,
    async_actor::{Async, AsyncActor, AsyncHandler, Ctx, Timer},
    backoff::Backoff,
    config::Config,
    current::{report_buffer, report_state},
    dead_letters::{DeadLetter, DeadLetters},
    error::{CallError, Exit, Reason, SpawnError},
    partitioned::{PartitionedSpec, PartitionedSupervisor},
    partitions::{PartitionError, PartitionStatus, PartitionedStatus},
    respond::AsyncResponse,
    spec::{Restart, Spec, Strategy, SupervisorSpec},
    status::{SchedulerStatus, Status},
    supervisor::Supervisor,
};
pub(crate) use self::{
    backoff::Retries,
    broadcast::CountedBroadcast,
    control::StopRequest,
    current::current_fence,
    dispatch::{Dispatch, JobEnd},
    error::{Failure, catch_panic, drop_catching_panic},
    latency::{Latencies, LatencyCounts},
    profile::{Label, MoveHandle, SchedulerUsage},
    restarts::RestartOutcome,
    route::{Fence, LeaseInfo, RemoteDelivery, Route, TellFuture},
    tree::SupervisionTree,
    weak_registry::WeakRegistry,
    workers::{WorkerGroup, WorkerHandle},
};
