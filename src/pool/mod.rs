//! Pools of workers behind one address.
//!
//! The workers share a bounded mailbox, and each takes one job at a time.
//!
//! ```
//! use greenroom::{
//!     actor::{Actors, Async, AsyncActor, AsyncHandler, Config, Ctx},
//!     pool::{PoolSpec, Pools},
//! };
//!
//! struct Squarer;
//!
//! #[derive(actix::Message)]
//! #[rtype(u64)]
//! struct Square(u64);
//!
//! impl AsyncActor for Squarer {}
//!
//! impl AsyncHandler<Square> for Squarer {
//!     async fn handle(&mut self, Square(n): Square, _: &mut Ctx<Self>) -> u64 {
//!         n * n
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let actors = Actors::start(Config::default())?;
//! let pools = Pools::new(&actors);
//! let spec = PoolSpec::new("squares", || Async::new(Squarer)).workers(2, 16);
//! let squares = pools.spawn(spec).await?;
//! assert_eq!(squares.ask(Square(7)).await?, 49);
//! pools.resize("squares", 8)?;
//! actors.shutdown().await;
//! # Ok(())
//! # }
//! ```

mod causes;
mod dispatcher;
mod pools;
pub mod resource;
mod spec;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::causes::explain;
pub use self::{pools::Pools, spec::PoolSpec};
use crate::actor::SpawnError;

/// Why a pool was not started or resized.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bounds are not `1 <= min <= max <= 65,536`.
    #[error(
        "pool {name:?} cannot have {min} to {max} workers: it needs 1 <= min <= max <= {}",
        spec::WORKERS_MAX
    )]
    #[non_exhaustive]
    Bounds {
        /// The pool.
        name: String,
        /// The minimum that was asked for.
        min: usize,
        /// The maximum that was asked for.
        max: usize,
    },
    /// The size is outside the pool's bounds.
    #[error("pool {name:?} has {min} to {max} workers, so it cannot have {wanted}")]
    #[non_exhaustive]
    Size {
        /// The pool.
        name: String,
        /// Its minimum.
        min: usize,
        /// Its maximum.
        max: usize,
        /// The size that was asked for.
        wanted: usize,
    },
    /// No pool of this name runs on the node.
    #[error("no pool named {0:?} runs on this node")]
    Unknown(String),
    /// The name or the mailbox was refused, or one of the first workers did not start.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}

/// The state of one pool on one node.
///
/// The counters and times only grow. Between two readings, `arrived` over the time passed is the
/// arrival rate; `busy_time` over the jobs that ended is the mean service time; and `waiting_time`
/// over the same is the mean wait.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Unique on the node.
    pub name: String,
    /// The fewest workers it may have.
    pub min: usize,
    /// The most workers it may have, and the most jobs that ever run at once.
    pub max: usize,
    /// Its size, without those that are retiring.
    pub workers: usize,
    /// Workers that were removed, and are finishing their job or their hooks.
    pub retiring: usize,
    /// Workers with a job, retiring ones included.
    pub busy: usize,
    /// Jobs in the mailbox.
    pub queued: usize,
    /// Jobs that entered the mailbox.
    pub arrived: u64,
    /// Jobs that ran to their reply.
    pub completed: u64,
    /// Jobs that panicked, or were cut off by a stop.
    pub panicked: u64,
    /// Jobs that never ran, because their callers had given up.
    pub withdrawn: u64,
    /// The time that workers have spent on jobs, running ones included.
    pub busy_time: Duration,
    /// The time that jobs have spent in the mailbox, those still there included.
    pub waiting_time: Duration,
}
