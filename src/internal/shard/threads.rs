//! The threads on which shards work, so that the Raft thread never waits for the disk.
//!
//! | Thread | Runs |
//! |---|---|
//! | The node's own, or Raft thread | The driver, gossip and the transport |
//! | `greenroom-lease` | Each lease's task: the `LeaseHooks`, and all that they spawn |
//! | `greenroom-read` | Other reads of the store, such as the scans for a snapshot |

use std::{
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Error;
use crate::{
    actor::Exit,
    env::{Env, Thread},
};

/// Owns the lease thread and the reader thread. Dropping it ends them without waiting.
pub(crate) struct Threads {
    pub(super) leases: Spawner,
    pub(super) reader: Spawner,
    raft: Arc<Handle>,
    running: [Thread; 2],
    stop: DropGuard,
}

impl Threads {
    /// Call it on the thread that will run Raft.
    pub(crate) async fn start(env: &dyn Env) -> io::Result<Self> {
        let stopped = CancellationToken::new();
        let stop = stopped.clone().drop_guard();
        let (leases, lease_thread) = Spawner::start(env, "greenroom-lease", stopped.clone())?;
        let (reader, reader_thread) = Spawner::start(env, "greenroom-read", stopped)?;
        let raft = Arc::new(Handle::current());
        Ok(Self { leases, reader, raft, running: [lease_thread, reader_thread], stop })
    }

    /// Weak, because a handle keeps its runtime's descriptors open, and a stopped node may be kept.
    pub(super) fn raft(&self) -> Weak<Handle> {
        Arc::downgrade(&self.raft)
    }

    /// Drops the threads' tasks, and waits until the threads have ended.
    pub(crate) async fn stop(self) {
        drop(self.stop);
        for thread in self.running {
            thread.join().await;
        }
    }
}

/// Starts tasks on one thread, where they may call `spawn_local`. Its queue is bounded by its
/// users, who have a few tasks for each shard.
#[derive(Clone)]
pub(super) struct Spawner(pub(super) mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl Spawner {
    fn start(env: &dyn Env, name: &str, stopped: CancellationToken) -> io::Result<(Self, Thread)> {
        let (sender, mut tasks) = mpsc::unbounded_channel();
        let main = async move {
            while let Some(Some(task)) = stopped.run_until_cancelled(tasks.recv()).await {
                tokio::task::spawn_local(task);
            }
        };
        Ok((Self(sender), env.spawn_thread(name.into(), Box::new(|| main.boxed_local()))?))
    }

    /// Runs `task` to its end, or until the thread stops.
    pub(super) fn spawn(&self, task: BoxFuture<'static, ()>) {
        let _ = self.0.send(task);
    }

    /// Starts `task` at once. Dropping the future that is returned cancels it. The error says that
    /// it panicked, or that the thread has stopped.
    pub(super) fn run<T: Send + 'static>(
        &self,
        task: BoxFuture<'static, Result<T, Error>>,
    ) -> BoxFuture<'static, Result<T, Error>> {
        let (mut sender, result) = oneshot::channel();
        self.spawn(Box::pin(async move {
            let result = tokio::select! {
                biased;
                () = sender.closed() => return,
                result = AssertUnwindSafe(task).catch_unwind() => result,
            };
            let _ = sender.send(result.unwrap_or_else(|panic| {
                Err(Error::Broken(format!("a task {}", Exit::from_panic(&*panic))))
            }));
        }));
        let stopped = |_| Err(Error::Broken("the node has stopped".into()));
        result.map(move |result| result.unwrap_or_else(stopped)).boxed()
    }
}
