//! The thread that runs supervisors, samples the schedulers, and takes everything down in the end.
//!
//! It runs no actor, so a handler that blocks its scheduler delays no restart and no deadline.

use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::spawn_local,
    time::{MissedTickBehavior, interval, timeout},
};

use super::{Actors, Exit, Order, supervision::Supervision};
use crate::env::Thread;

/// Utilisation covers the last two to three of these.
pub(super) const SAMPLE_EVERY: Duration = Duration::from_millis(500);

pub(super) struct Keeper {
    pub(super) actors: Actors,
    /// One for each supervisor and pool, taken as soon as it is sent.
    pub(super) tasks: UnboundedReceiver<BoxFuture<'static, ()>>,
}

impl Keeper {
    pub(super) async fn run(mut self) {
        let actors = self.actors.clone();
        let core = &actors.core;
        spawn_local(Supervision::root(&actors).run());
        let stopped = async {
            core.shutdown.notified().await;
            core.root.control.order(Order::Stop);
            timeout(core.config.shutdown_timeout, core.root.control.ended()).await.is_ok()
        };
        let in_time = tokio::select! {
            biased;
            in_time = stopped => in_time,
            never = self.serve() => never,
        };
        if !in_time {
            tracing::error!("actors did not stop within `shutdown_timeout`; killing the rest");
        }
        let joined = join_all(core.schedulers.close().into_iter().map(Thread::join));
        if timeout(core.config.stop_timeout, joined).await.is_err() {
            tracing::error!("a handler blocks its scheduler; the thread ends when it returns");
        }
    }

    async fn serve(&mut self) -> bool {
        let mut ticks = interval(SAMPLE_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.actors.sample(),
                Some(task) = self.tasks.recv() => drop(spawn_local(task)),
            }
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let core = &self.actors.core;
        core.root.set_closed(true);
        core.root.control.end(Exit::Killed);
        core.schedulers.close();
    }
}
