//! One machine, and the node's process on it.

use std::{
    cell::RefCell,
    panic::AssertUnwindSafe,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{runtime::Runtime, task::LocalSet};

use super::{Network, OnStart, SimDisk, env::SimEnv};
use crate::{
    actor::Exit,
    node::{Builder, Error, Node},
};

pub(crate) struct Host {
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
    shared: Rc<RefCell<Shared>>,
    /// Time that has passed and is not on its clock yet, which moves in whole milliseconds.
    owed: Duration,
    slept: Duration,
}

#[derive(Default)]
struct Shared {
    node: Option<Node>,
    outcome: Option<Result<(), Error>>,
}

impl Host {
    pub(super) fn new(number: usize, network: Network) -> Self {
        let (disk, skew_millis) = Default::default();
        let paused = false;
        let drift = 0.0;
        let outcome = None;
        let starts = 0;
        let process = None;
        Self { disk, paused, drift, outcome, starts, number, network, skew_millis, process }
    }

    pub(super) fn start(
        &mut self,
        builder: Builder,
        on_start: Option<OnStart>,
        seed: u64,
        now: Duration,
    ) {
        let machine = self.number;
        let network = self.network.clone();
        let skew_millis = self.skew_millis.clone();
        let disk = self.disk.clone();
        let process = self.start_process();
        let env = {
            let _clock = process.runtime.enter();
            SimEnv::on_machine(machine, network, seed, now, skew_millis)
        };
        let shared = process.shared.clone();
        process.spawn(async move {
            let life = async {
                let open = Box::new(move |env: &dyn crate::env::Env| Ok(disk.open(env)));
                let node = builder.start_in(Arc::new(env), open).await?;
                if let Some(on_start) = on_start
                    && let Err(cause) = on_start(node.clone()).await
                {
                    // If the node has stopped by itself, that is why the step failed.
                    node.abort().await?;
                    return Err(Error::Broken(cause));
                }
                shared.borrow_mut().node = Some(node.clone());
                node.stopped().await
            };
            let outcome = life.await;
            shared.borrow_mut().outcome.get_or_insert(outcome);
        });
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
            shared: Rc::default(),
            owed: Duration::ZERO,
            slept: Duration::ZERO,
        })
    }

    /// Whether there is a process, even if its node is still starting.
    pub(crate) fn is_alive(&self) -> bool {
        self.process.is_some()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|it| it.shared.borrow().node.is_some())
    }

    pub(crate) fn set_skew(&self, millis: i64) {
        self.skew_millis.store(millis, Relaxed);
    }

    /// Starts `work` in the process, or drops it if the node is not running.
    pub(crate) fn spawn(&self, work: impl AsyncFnOnce(Node) + 'static) {
        if let Some((process, node)) = self.node() {
            process.spawn(async move { work(node).await });
        }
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
        let Some(process) = &mut self.process else { return };
        process.owed += if self.drift == 0.0 { span } else { span.mul_f64(1.0 + self.drift) };
        let whole = Duration::from_millis(process.owed.as_millis() as u64);
        process.owed -= whole;
        if self.paused {
            process.slept += whole;
            return;
        }
        let slept = std::mem::take(&mut process.slept);
        process.tasks.block_on(&process.runtime, async {
            if !slept.is_zero() {
                tokio::time::advance(slept).await;
            }
            // A paused clock moves only when every task waits.
            tokio::time::sleep(whole).await;
        });
        let outcome = process.shared.borrow_mut().outcome.take();
        if outcome.is_some() {
            self.kill();
            self.outcome = outcome;
        }
    }

    fn node(&self) -> Option<(&Process, Node)> {
        let process = self.process.as_ref()?;
        Some((process, process.shared.borrow().node.clone()?))
    }

    fn kill(&mut self) {
        let Some(Process { runtime, tasks, shared, .. }) = self.process.take() else { return };
        // Destructors run, which those of a killed process would not: they must reach nothing.
        self.disk.freeze();
        self.network.lock().set_muted(self.number, true);
        let clock = runtime.enter();
        drop((tasks, shared));
        drop(clock);
        drop(runtime);
        self.network.lock().set_muted(self.number, false);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Process {
    /// A panic in `task` ends the process.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let shared = self.shared.clone();
        self.tasks.spawn_local(async move {
            if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
                let error = Error::Broken(format!("work on it {}", Exit::from_panic(&*panic)));
                shared.borrow_mut().outcome = Some(Err(error));
            }
        });
    }
}
