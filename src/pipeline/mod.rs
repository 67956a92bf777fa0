//! Demand-driven pipelines: a producer, transformers and a consumer.
//!
//! A stage takes an item only while it holds fewer than its demand, so a slow consumer slows the
//! producer, and nothing piles up between them. A stage keeps each item until it has the result,
//! and tries again after a crash: every item is handled at least once, or rejected.
//!
//! ```
//! use futures_util::{TryStreamExt, stream};
//! use greenroom::{
//!     actor::Actors,
//!     pipeline::{PipelineSpec, Pipelines, Producer, Stage},
//! };
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let actors = Actors::start(Default::default())?;
//! let spec = PipelineSpec::new("squares", Producer::new(|from| stream::iter(from..4)))
//!     .then(Stage::new("square", async |n: u64| n * n).concurrency(2, 8));
//! let (_pipeline, squares) = Pipelines::new(&actors).stream(spec).await?;
//! assert_eq!(squares.try_collect::<Vec<_>>().await?, [0, 1, 4, 9]);
//! actors.shutdown().await;
//! # Ok(())
//! # }
//! ```

mod driver;
mod error;
mod gauge;
mod handle;
mod inlet;
mod item;
mod outlet;
mod pipelines;
mod producer;
mod running_producer;
mod running_stage;
mod spec;
mod stage;
mod status;
#[cfg(test)]
mod tests;
mod worker;

pub use self::{
    error::{Closed, Error, Rejection},
    handle::Pipeline,
    inlet::Inlet,
    outlet::Outlet,
    pipelines::Pipelines,
    producer::Producer,
    spec::PipelineSpec,
    stage::Stage,
    status::{StageStatus, Status},
};
