//! The rules and the gate, fed with made-up samples and with a simulated queue.

mod cluster;
mod gate;
mod local;
mod nodes;
mod policies;
mod queue;
mod sizing;

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{
    Action, Config, Decision, DecisionLog, Outcome,
    gate::DecisionGate,
    rule::{Rule, RuleRunner},
};
use crate::{
    actor::tests::{millis, secs},
    env::SharedEnv,
    sim::{SimDisk, SimEnv},
};

fn open_log(disk: &SimDisk) -> DecisionLog {
    let env: SharedEnv = Arc::new(SimEnv::new(1));
    DecisionLog::open("a".parse().unwrap(), env.clone(), disk.open(&*env)).unwrap()
}

/// One rule behind the real gate, on a clock of its own.
struct Bench<R: Rule> {
    runner: RuleRunner<R>,
    gate: DecisionGate,
    log: DecisionLog,
}

impl<R: Rule<Change: Clone>> Bench<R> {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(adjust: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::default();
        let log = open_log(&SimDisk::default());
        adjust(&mut config);
        let gate = DecisionGate::new(config, log.clone(), Instant::now());
        Self { runner: RuleRunner::default(), gate, log }
    }

    /// One turn after `span`. Returns what it did.
    fn step(&mut self, span: Duration, sample: &R::Sample) -> Vec<R::Change> {
        self.gate.now += span;
        let mut changes = Vec::new();
        let act = async |change: &R::Change| {
            changes.push(change.clone());
            Ok(())
        };
        self.runner.step(sample, &mut self.gate, true, act).now_or_never().unwrap();
        self.gate.expire();
        changes
    }

    /// A turn each second, until one does something or `seconds` are over.
    fn hold(&mut self, seconds: u64, sample: &R::Sample) -> Option<R::Change> {
        (0..seconds).find_map(|_| self.step(secs(1), sample).pop())
    }

    /// It does nothing for `seconds`, and then acts within two more.
    #[track_caller]
    fn acts_after(&mut self, seconds: u64, sample: &R::Sample) -> R::Change {
        assert!(self.hold(seconds, sample).is_none(), "too early: {:#?}", self.log.all());
        self.hold(2, sample).unwrap_or_else(|| panic!("no action: {:#?}", self.log.all()))
    }

    fn outcomes(&self) -> Vec<(Action, Outcome)> {
        self.log.all().iter().map(|decision| (decision.action, decision.outcome)).collect()
    }

    #[track_caller]
    fn last(&self) -> Decision {
        self.log.all().pop().expect("there is a decision")
    }

    /// The last decision has this outcome, and these words.
    #[track_caller]
    fn said(&self, outcome: Outcome, words: &str) {
        let last = self.last();
        assert!(last.outcome == outcome && last.to_string().contains(words), "{last:#?}");
    }
}
