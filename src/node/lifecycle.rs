//! The node's own thread: it has the layers put together, runs them, and takes them down in order.
//!
//! Raft, gossip and the transport run here, apart from the schedulers, so a blocked handler costs
//! no lease.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, future::join3};
use tokio::sync::{oneshot, watch};

use super::{Error, advertise, application::Application, assembly::assemble, layers::Layers};
use crate::{
    actor::Actors,
    config::Config,
    env::Env,
    shard::{self, LeaseHooks, Runner},
    storage::{self, Store},
};

/// How long a stopping node waits for its last calls to reach other nodes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a stopping node waits for its disk.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StopMode {
    Gracefully,
    Abruptly,
}

pub(crate) type OpenStore =
    Box<dyn FnOnce(&dyn Env) -> Result<Arc<dyn Store>, storage::Error> + Send>;

pub(super) async fn run(
    config: Config,
    application: Application,
    actors: Actors,
    open_store: OpenStore,
    started: oneshot::Sender<Arc<Layers>>,
    stopping: watch::Receiver<Option<StopMode>>,
) -> Result<(), Error> {
    let env = actors.env().clone();
    let threads = shard::Threads::start(&*env).await;
    let threads = threads
        .map_err(|error| Error::Broken(format!("cannot start the node's threads: {error}")))?;
    let store = open_store(&*env)?;
    let running = async {
        let (layers, runner) =
            assemble(config, application, actors.clone(), store.clone(), &threads).await?;
        let _ = started.send(layers.clone());
        let served = AssertUnwindSafe(serve(&layers, runner, stopping)).catch_unwind().await;
        layers.stopped.store(true, Relaxed);
        layers.remotes.close();
        layers.topics.close();
        layers.transport.close();
        served.unwrap_or_else(|panic| {
            Err(Error::Broken(format!("the node {}", crate::actor::Exit::from_panic(&*panic))))
        })
    };
    let outcome = running.await.inspect_err(|error| tracing::debug!(%error, "the node stops"));
    actors.shutdown().await;
    let closed = threads.stop().then(|()| store.close());
    if tokio::time::timeout(CLOSE_TIMEOUT, closed).await.is_err() {
        // Closing goes on without its future, so the folder is released once the disk answers.
        drop(store.close());
        tracing::error!(
            "the disk does not answer; the data folder may stay locked until the process ends"
        );
    }
    outcome
}

async fn serve(
    layers: &Layers,
    runner: Runner,
    stopping: watch::Receiver<Option<StopMode>>,
) -> Result<(), Error> {
    let config = &layers.config;
    // What the actors rely on opens before them, and hands over after them.
    let lease_hooks: Vec<Arc<dyn LeaseHooks>> = vec![
        layers.cache.lease_hooks(),
        Arc::new(layers.runtime.clone()),
        Arc::new(layers.entities.clone()),
    ];
    let mut to_abort = stopping.clone();
    let mut to_leave = stopping;
    let aborted =
        to_abort.wait_for(|stop| *stop == Some(StopMode::Abruptly)).map(|stop| stop.is_ok());
    let left = async {
        tokio::select! {
            biased;
            // An error means that the last handle is gone, which asks for the same.
            _ = to_leave.wait_for(Option::is_some) => {}
            () = layers.shards.removed() => {}
            () = layers.actors.host_ended() => {}
        }
        layers.membership.begin_leave();
        // Work in hand ends while the node still serves its shards.
        let limit = config.actors.stop_timeout;
        join3(layers.queues.leave(), layers.pipelines.drain(limit), layers.routing.leave(limit))
            .await;
        layers.shards.leave().await;
        layers.actors.shutdown().await;
        layers.remotes.flush(FLUSH_TIMEOUT).await;
        layers.topics.leave().await;
        layers.membership.leave().await;
    };
    #[cfg(feature = "forecast")]
    let recording = layers.recorder.run();
    #[cfg(not(feature = "forecast"))]
    let recording = std::future::pending::<std::convert::Infallible>();
    let address = layers.transport.identity().address;
    tokio::select! {
        biased;
        true = aborted => Ok(()),
        error = layers.rollback.refused() => Err(error.into()),
        error = runner.run(lease_hooks) => Err(error.into()),
        never = layers.remotes.run() => match never {},
        never = layers.cache.run(&layers.membership) => match never {},
        never = layers.topics.run() => match never {},
        never = recording => match never {},
        never = layers.clocks.run(), if !config.node.client => match never {},
        never = layers.queues.run() => match never {},
        never = layers.routing.run() => match never {},
        error = layers.membership.failed() => Err(error.into()),
        error = advertise::changed(&**layers.actors.env(), config, address) => Err(error),
        child = layers.actors.failed() => {
            Err(Error::Broken(format!("the critical actor {child:?} kept failing")))
        }
        () = left => Ok(()),
    }
}
