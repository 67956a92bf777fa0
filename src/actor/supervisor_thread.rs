//! The thread that runs supervisors, samples the schedulers, and takes everything down in the end.
//!
//! It runs no actor, so a handler that blocks its scheduler delays no restart and no deadline.

use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::spawn_local,
    time::{MissedTickBehavior, interval, timeout},
};

use super::{
    Exit, StopRequest, scheduler::SAMPLE_INTERVAL, supervision::Supervision, system::System,
};
use crate::env::Thread;

/// It is dropped however the thread ends, even before it began.
pub(super) struct SupervisorThread(pub(super) Arc<System>);

type Tasks = UnboundedReceiver<BoxFuture<'static, ()>>;

impl SupervisorThread {
    /// `tasks` are those of supervisors and pools, and each is spawned as soon as it is sent.
    pub(super) async fn run(self, mut tasks: Tasks) {
        let system = &self.0;
        spawn_local(Supervision::new(system, &system.root, None, None).run());
        let stopped = async {
            system.shutdown.notified().await;
            system.root.control.request(StopRequest::Stop);
            timeout(system.config.shutdown_timeout, system.root.control.ended()).await.is_ok()
        };
        let in_time = tokio::select! {
            biased;
            in_time = stopped => in_time,
            never = self.serve(&mut tasks) => never,
        };
        if !in_time {
            tracing::error!("actors did not stop within `shutdown_timeout`; killing the rest");
        }
        let joined = join_all(system.schedulers.close().into_iter().map(Thread::join));
        if timeout(system.config.stop_timeout, joined).await.is_err() {
            tracing::error!("a handler blocks its scheduler; the thread ends when it returns");
        }
    }

    async fn serve(&self, tasks: &mut Tasks) -> bool {
        let system = &self.0;
        let mut ticks = interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    // Keeps the list short even if nobody reads the status.
                    system.backlog.measure();
                    system.schedulers.sample(system.env.now());
                }
                Some(task) = tasks.recv() => drop(spawn_local(task)),
            }
        }
    }
}

impl Drop for SupervisorThread {
    fn drop(&mut self) {
        let system = &self.0;
        system.root.set_closed(true);
        system.root.control.end(Exit::Killed);
        system.schedulers.close();
    }
}
