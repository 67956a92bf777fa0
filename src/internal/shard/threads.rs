//! The threads on which shards work, so that the Raft thread never waits for the disk.
//!
//! | Thread | Runs |
//! |---|---|
//! | The node's own | The driver, gossip and the transport |
//! | `greenroom-lease` | Each lease's task: the [`LeaseHooks`](super::LeaseHooks), and all that they spawn |
//!
//! In a simulation they are one runtime.

use std::{
    io,
    sync::{Arc, Weak},
};

use futures_util::FutureExt;
use tokio::{runtime::Handle, sync::oneshot};

use crate::env::{Env, Thread};

/// Owns the threads. Dropping it ends them without waiting.
pub(crate) struct Threads {
    runtimes: Arc<Runtimes>,
    /// Each thread runs until its sender is dropped.
    running: Vec<(oneshot::Sender<()>, Thread)>,
}

pub(super) struct Runtimes {
    pub(super) raft: Handle,
    pub(super) leases: Handle,
}

impl Threads {
    /// Call it on the thread that will run Raft.
    pub(crate) async fn start(env: &dyn Env) -> io::Result<Self> {
        let mut running = Vec::new();
        let mut start = async |name: &str| {
            let (stop, stopped) = oneshot::channel();
            let (report, runtime) = oneshot::channel();
            let main = async move {
                let _ = report.send(Handle::current());
                let _ = stopped.await;
            };
            let main = Box::new(|| main.boxed_local());
            running.push((stop, env.spawn_thread(name.into(), main)?));
            runtime.await.map_err(io::Error::other)
        };
        let runtimes =
            Runtimes { raft: Handle::current(), leases: start("greenroom-lease").await? };
        Ok(Self { runtimes: Arc::new(runtimes), running })
    }

    /// Weak, because a handle keeps its runtime's descriptors open, and a stopped node may be kept.
    pub(super) fn runtimes(&self) -> Weak<Runtimes> {
        Arc::downgrade(&self.runtimes)
    }

    /// Drops the threads' tasks, and waits until the threads have ended.
    pub(crate) async fn stop(self) {
        for (stop, thread) in self.running {
            drop(stop);
            thread.join().await;
        }
    }
}
