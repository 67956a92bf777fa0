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

pub(crate) use self::causes::explain;
pub use self::{
    dispatcher::Status,
    pools::Pools,
    spec::{Error, PoolSpec},
};
