//! Gives each run a thread of its own, and watches that its virtual time keeps moving.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use super::{
    Report, Scenario, Simulation, entropy, history::History, plan::RunPlan, run, workloads,
};
use crate::config::ConfigError;

/// Real time without one step, after which some task must be spinning or blocked.
const STALL_LIMIT: Duration = Duration::from_secs(60);

/// As much as a main thread has: all of a node's threads nest on this one.
const STACK_BYTES: usize = 8 * 1024 * 1024;

impl Simulation {
    /// Plays a scenario on a thread of its own. As for the command, `scenario` is a file's path, or
    /// a name that is built in or was given to [`scenario`](Self::scenario).
    ///
    /// The seed decides all faults and all load. The whole run replays exactly if it is the first
    /// in a [`replayable!`](crate::replayable) process, as it is under the command.
    ///
    /// # Errors
    /// If there is no such scenario, or it has a mistake. A failed check is in the report.
    pub fn play(&self, scenario: &str, seed: u64) -> Result<Report, ConfigError> {
        Ok(self.run(&self.find(Path::new(scenario))?, seed))
    }

    pub(crate) fn run(&self, scenario: &Scenario, seed: u64) -> Report {
        self.run_after(scenario, seed, |_| {})
    }

    /// `prepare` runs first on the run's thread, and is told whether the binary is replayable.
    pub(crate) fn run_after(
        &self,
        scenario: &Scenario,
        seed: u64,
        prepare: impl FnOnce(bool) + Send + 'static,
    ) -> Report {
        let clock = Arc::<AtomicU64>::default();
        let (done, report) = mpsc::sync_channel(1);
        let simulation = self.clone();
        let own_scenario = scenario.clone();
        let own_clock = clock.clone();
        let thread = std::thread::Builder::new().name("simulation".into()).stack_size(STACK_BYTES);
        let spawned = thread.spawn(move || {
            prepare(entropy::seed_thread(seed));
            let simulation = workloads::equip(&simulation, &own_scenario.spec);
            let _ = done.send(run::play(&simulation, &own_scenario, seed, own_clock));
        });
        let mut last = None;
        let failure = loop {
            if let Err(error) = &spawned {
                break format!("cannot start the simulation's thread: {error}");
            }
            let outcome = report.recv_timeout(STALL_LIMIT);
            let now = clock.load(Relaxed);
            match outcome {
                Ok(report) => return report,
                Err(RecvTimeoutError::Disconnected) => break "the simulation panicked".into(),
                Err(RecvTimeoutError::Timeout) if last.replace(now) == Some(now) => {
                    break format!("a task spins or blocks, {now} ms after the first start");
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        };
        let history = History { failures: vec![failure], ..History::default() };
        Report::new(scenario, seed, &RunPlan::new(scenario, seed), &history)
    }
}
