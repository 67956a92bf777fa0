//! One machine, and the node's process on it.

use std::{
    cell::RefCell,
    fmt,
    panic::AssertUnwindSafe,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{runtime::Runtime, task::LocalSet};

use super::{disk::SimDisk, env::SimEnv, network::Network};
use crate::{
    actor::Exit,
    node::{Builder, Error, Node},
};

pub(crate) struct SimHost {
    pub(crate) disk: SimDisk,
    /// Nothing of the process runs, but its clocks do, and its sockets take data.
    pub(crate) paused: bool,
    /// The share by which its clocks run fast.
    pub(crate) drift: f64,
    /// How the last process ended, if it did so by itself.
    pub(crate) outcome: Option<Result<(), Error>>,
    /// Counts its processes.
    pub(crate) starts: u64,
    number: usize,
    network: Network,
    skew_millis: Arc<AtomicI64>,
    process: Option<Process>,
}

pub(super) struct Process {
    runtime: Runtime,
    tasks: LocalSet,
    status: Rc<RefCell<ProcessStatus>>,
    /// Time that has passed and is not on its clock yet, which moves in whole milliseconds.
    unapplied_time: Duration,
    /// Time that has passed during a pause, and by which its clock jumps when that ends.
    paused_time: Duration,
}

/// What the tasks of a process tell its machine.
#[derive(Default)]
struct ProcessStatus {
    /// Once it has started.
    node: Option<Node>,
    outcome: Option<Result<(), Error>>,
}

impl SimHost {
    pub(super) fn new(number: usize, network: Network) -> Self {
        Self {
            disk: SimDisk::default(),
            paused: false,
            drift: 0.0,
            outcome: None,
            starts: 0,
            number,
            network,
            skew_millis: Arc::default(),
            process: None,
        }
    }

    pub(super) fn start(&mut self, builder: Builder, seed: u64, now: Duration) {
        let machine = self.number;
        let network = self.network.clone();
        let skew_millis = self.skew_millis.clone();
        let disk = self.disk.clone();
        let process = self.start_process();
        let env = {
            let _clock = process.runtime.enter();
            SimEnv::on_machine(machine, network, seed, now, skew_millis)
        };
        let status = process.status.clone();
        process.spawn(Box::pin(async move {
            let life = async {
                let open = Box::new(move |env: &dyn crate::env::Env| Ok(disk.open(env)));
                let node = builder.start_in(Arc::new(env), open).await?;
                status.borrow_mut().node = Some(node.clone());
                node.stopped().await
            };
            let outcome = life.await;
            status.borrow_mut().outcome.get_or_insert(outcome);
        }));
    }

    /// Starts a process that has no task yet, in place of any that runs.
    pub(super) fn start_process(&mut self) -> &Process {
        self.kill();
        self.network.lock().set_powered(self.number, true);
        self.outcome = None;
        self.starts += 1;
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        self.process.insert(Process {
            runtime: runtime.expect("a runtime without I/O needs nothing from the system"),
            tasks: LocalSet::new(),
            status: Rc::default(),
            unapplied_time: Duration::ZERO,
            paused_time: Duration::ZERO,
        })
    }

    /// Whether there is a process, even if its node is still starting.
    pub(crate) fn is_alive(&self) -> bool {
        self.process.is_some()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|it| it.status.borrow().node.is_some())
    }

    pub(crate) fn set_skew(&self, millis: i64) {
        self.skew_millis.store(millis, Relaxed);
    }

    /// Starts `work` in the process, or drops it if the node is not running.
    pub(crate) fn spawn<T: 'static>(&self, work: impl AsyncFnOnce(Node) -> T + 'static) -> Task<T> {
        let task = Task(Rc::default());
        if let Some((process, node)) = self.node() {
            let result = task.0.clone();
            process.spawn(Box::pin(async move { drop(result.replace(Some(work(node).await))) }));
        }
        task
    }

    /// Looks at a running node, in no time.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&Node) -> T) -> Option<T> {
        let (process, node) = self.node()?;
        let _clock = process.runtime.enter();
        Some(look(&node))
    }

    /// The process dies, with some of what it had not synced. Its peers' connections are closed.
    pub(crate) fn crash(&mut self) {
        self.kill();
        self.disk.crash();
    }

    /// The machine says nothing more, and all that it had not synced is lost.
    pub(crate) fn lose_power(&mut self) {
        self.network.lock().set_powered(self.number, false);
        self.kill();
        self.disk.lose_unsynced();
    }

    pub(super) fn run_for(&mut self, span: Duration) {
        let is_frozen = self.paused || self.disk.spends_on_reads(span);
        let Some(process) = &mut self.process else { return };
        process.unapplied_time +=
            if self.drift == 0.0 { span } else { span.mul_f64(1.0 + self.drift) };
        let whole = Duration::from_millis(process.unapplied_time.as_millis() as u64);
        process.unapplied_time -= whole;
        if is_frozen {
            process.paused_time += whole;
            return;
        }
        let paused_time = std::mem::take(&mut process.paused_time);
        process.tasks.block_on(&process.runtime, async {
            if !paused_time.is_zero() {
                tokio::time::advance(paused_time).await;
            }
            // A paused clock moves only when every task waits.
            tokio::time::sleep(whole).await;
        });
        let outcome = process.status.borrow_mut().outcome.take();
        if outcome.is_some() {
            self.kill();
            self.outcome = outcome;
        }
    }

    fn node(&self) -> Option<(&Process, Node)> {
        let process = self.process.as_ref()?;
        Some((process, process.status.borrow().node.clone()?))
    }

    fn kill(&mut self) {
        let Some(Process { runtime, tasks, status, .. }) = self.process.take() else { return };
        // Destructors run, which those of a killed process would not: they must reach nothing.
        self.disk.freeze();
        self.network.lock().machines[self.number].muted = true;
        let clock = runtime.enter();
        drop((tasks, status));
        drop(clock);
        drop(runtime);
        self.network.lock().machines[self.number].muted = false;
    }
}

impl Drop for SimHost {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Process {
    /// A panic in `task` ends the process.
    pub(super) fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        let status = self.status.clone();
        self.tasks.spawn_local(async move {
            if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
                let error = Error::Broken(format!("work on it {}", Exit::from_panic(&*panic)));
                status.borrow_mut().outcome = Some(Err(error));
            }
        });
    }
}

/// The result of work on a node, once there is one.
pub struct Task<T>(Rc<RefCell<Option<T>>>);

impl<T> Task<T> {
    /// Whether [`Cluster::join`](crate::sim::Cluster::join) would return at once.
    pub fn is_done(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Whether the work is done, or has died with its node.
    pub(in crate::sim) fn has_ended(&self) -> bool {
        Rc::strong_count(&self.0) == 1
    }

    pub(in crate::sim) fn into_result(self) -> Option<T> {
        self.0.take()
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("is_done", &self.is_done()).finish()
    }
}
