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
mod adopt;
mod ask;
mod async_actor;
mod backoff;
mod bulletin;
mod cell;
mod config;
mod context;
mod control;
mod current;
mod dead_letters;
mod error;
mod family;
mod host;
mod keeper;
mod latency;
mod letter;
mod mailbox;
mod partitioned;
mod partitions;
mod profile;
mod pump;
mod replies;
mod respond;
mod route;
mod scheduler;
mod seating;
mod signals;
mod sizes;
mod spec;
mod status;
mod supervision;
mod supervisor;
mod team;
#[cfg(test)]
pub(crate) mod tests;
mod tree;
mod wait;

/// The primitives of `mailbox` and `signals`. Their model check puts loom's in this place.
mod sync {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

    pub(super) use crate::env::Latch as Mutex;
}

#[cfg(any(test, feature = "sim"))]
pub(crate) use self::scheduler::{is_in_simulated_round, spend};
pub use self::{
    actors::Actors,
    address::Address,
    async_actor::{Async, AsyncActor, AsyncHandler, AsyncResponse, Ctx, Timer},
    backoff::Backoff,
    config::Config,
    dead_letters::{DeadLetter, DeadLetters},
    error::{CallError, Exit, Reason, SpawnError},
    partitioned::{
        PartitionError, PartitionStatus, PartitionedSpec, PartitionedStatus, PartitionedSupervisor,
    },
    sizes::{report_buffer, report_state},
    spec::{Restart, Spec, Strategy, SupervisorSpec},
    status::{SchedulerStatus, Status},
    supervisor::Supervisor,
};
pub(crate) use self::{
    backoff::Retries,
    bulletin::{Bulletin, Fate},
    control::Order,
    current::current_fence,
    error::Failure,
    latency::{Latencies, LatencyCounts},
    profile::{Label, Mover, Usage},
    route::{Fence, RemoteDelivery, Route, Telling, Tenancy},
    team::{Crew, JobEnd, Team, Worker},
    tree::Tree,
};
