//! What an application does at each start of a node.

use futures_util::{FutureExt, future::BoxFuture};

use super::{Builder, Error, Node};
use crate::codec::BoxError;

type Step = Box<dyn FnOnce(Node) -> BoxFuture<'static, Result<(), BoxError>> + Send>;

#[derive(Default)]
pub(crate) struct Starts(Vec<Step>);

impl Builder {
    /// Adds a step that [`start`](Self::start) runs last: the place to spawn pools and local
    /// actors, and to work on queues. Steps run in their order, and the first error stops the node.
    ///
    /// The node may not have found its cluster yet. If it has, calls and activities may reach it
    /// before the step has ended.
    ///
    /// ```
    /// use greenroom::{pool::PoolSpec, prelude::*};
    ///
    /// struct Mailer;
    ///
    /// impl AsyncActor for Mailer {}
    ///
    /// fn describe(node: Builder) -> Builder {
    ///     let mailers = PoolSpec::new("mailers", || Async::new(Mailer)).workers(1, 32);
    ///     node.on_start(async |node| node.pools().spawn(mailers).await)
    /// }
    /// ```
    pub fn on_start<F, T, E>(mut self, step: impl FnOnce(Node) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let step = |node| async move { step(node).await.map(drop).map_err(E::into) }.boxed();
        self.starts.0.push(Box::new(step));
        self
    }
}

impl Starts {
    pub(crate) async fn run(self, node: &Node) -> Result<(), Error> {
        for step in self.0 {
            step(node.clone())
                .await
                .map_err(|error| Error::Application(crate::pool::explain(&*error)))?;
        }
        Ok(())
    }
}
