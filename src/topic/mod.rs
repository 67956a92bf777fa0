//! Publish and subscribe across the cluster.
//!
//! A node tells each peer directly which topics it wants, and publishers send straight to the
//! nodes that asked. Neither gossip nor a shard carries any of it, so no majority is needed.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let config = greenroom::Config::standalone(&folder);
//! # let node = greenroom::Node::builder(config).start().await?;
//! let prices = node.topic::<u32>("prices/tea");
//! let mut subscription = prices.subscribe().await?;
//! prices.publish(&420).await?;
//! assert_eq!(subscription.recv().await, Some(Ok(420)));
//! # node.shutdown().await?;
//! # Ok(())
//! # }
//! ```

mod driver;
mod error;
mod handle;
mod interest;
mod limits;
mod outages;
mod queue;
mod remote_subscribers;
mod state;
mod subscription;
mod topics;
mod wire;

pub use self::{
    error::{Error, Gap},
    handle::Topic,
    subscription::Subscription,
    topics::{Status, Topics},
};
