//! What became of a run. Its JSON form and its summary for a terminal come from one value.
//!
//! Times are milliseconds since the cluster had formed.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    check::{self, Check},
    history::{CallOutcome, CallRecord, History, NodeSample},
    plan::RunPlan,
    scenario::{Scenario, name_of},
};
use crate::{architect::Decision, collections::sort_by_key};

/// Raised when a field of the JSON changes its meaning or goes.
const VERSION: u32 = 1;

/// A longer list of faults or decisions is cut short in the summary.
const LINES_MAX: usize = 40;

/// The verdict on one run, with its evidence. `Display` gives the summary, and `Serialize` all of
/// it, with the faults, the calls and the decisions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    pub(crate) version: u32,
    /// The scenario's name.
    pub scenario: String,
    /// What the scenario says of itself.
    pub(crate) description: String,
    /// The seed that faults and load were drawn from.
    pub seed: u64,
    /// Whether every check passed.
    pub passed: bool,
    /// Covers every packet and every client's result. Real processes have none.
    pub trace_hash: Option<String>,
    /// When the last fault had ended.
    pub(crate) healed_ms: u64,
    /// When the run ended.
    pub(crate) ended_ms: u64,
    /// Each checker's verdict.
    pub checks: Vec<Check>,
    /// The faults that the runner could not inject, and the checks that it could not make.
    #[serde(default)]
    pub limits: Vec<String>,
    /// All attempts of all clients.
    pub(crate) calls: CallCounts,
    /// What the nodes sent and moved. Real processes do not tell.
    pub(crate) traffic: Option<Traffic>,
    /// The run, as it went.
    pub(crate) timeline: Timeline,
}

/// The attempts that ended in some period.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallCounts {
    /// Those that succeeded.
    pub(crate) answered: usize,
    /// Those that were not delivered.
    pub(crate) refused: usize,
    /// Those of unknown outcome.
    pub(crate) unknown: usize,
    /// The median latency of those that succeeded.
    pub(crate) p50_ms: Option<f64>,
    /// Their 99th percentile.
    pub(crate) p99_ms: Option<f64>,
}

/// The cost of keeping the cluster together, since it had formed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Traffic {
    /// The gossip that one node sent in a second, on average.
    pub(crate) gossip_bytes_per_node_second: u64,
    /// The same for connections: Raft, calls and snapshots.
    pub(crate) peer_bytes_per_node_second: u64,
    /// The replicas that ended on a node where they did not begin.
    pub(crate) replicas_moved: usize,
    /// The shards that ended under another leader.
    pub(crate) leads_moved: usize,
}

/// What happened when.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timeline {
    /// By their beginning.
    pub(crate) faults: Vec<FaultSpan>,
    /// At even intervals.
    pub(crate) samples: Vec<Sample>,
    /// The architects' decisions. Here `time_ms` is the run's time too.
    pub(crate) decisions: Vec<Decision>,
}

/// One fault.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FaultSpan {
    /// As in the scenario file.
    pub(crate) kind: String,
    /// The kind, whom it struck, and how hard.
    pub(crate) summary: String,
    pub(crate) from_ms: u64,
    pub(crate) until_ms: u64,
}

/// The cluster at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) at_ms: u64,
    /// The nodes that answered.
    pub(crate) nodes: Vec<NodeSample>,
    /// The attempts that ended since the sample before.
    pub(crate) calls: CallCounts,
}

impl CallCounts {
    fn count(calls: &[&CallRecord]) -> Self {
        let count = |answer| calls.iter().filter(|call| call.answer == answer).count();
        let answered = calls.iter().filter(|call| call.answer.is_success());
        let mut times: Vec<_> = answered.map(|call| call.ended - call.began).collect();
        sort_by_key(&mut times, |&time| time);
        let percentile =
            |p: usize| times.get(times.len() * p / 100).map(|it| it.as_micros() as f64 / 1e3);
        Self {
            answered: times.len(),
            refused: count(CallOutcome::Refused),
            unknown: count(CallOutcome::Unknown),
            p50_ms: percentile(50),
            p99_ms: percentile(99),
        }
    }
}

impl Report {
    /// Runs the checkers. The history's decisions must have the run's time.
    pub(crate) fn new(scenario: &Scenario, seed: u64, plan: &RunPlan, history: &History) -> Self {
        let mut calls: Vec<_> = history.calls.iter().collect();
        sort_by_key(&mut calls, |call| call.ended);
        let mut rest = &calls[..];
        let samples = history.samples.iter().cloned().map(|(at, nodes)| {
            let (ended, later) = rest.split_at(rest.partition_point(|call| call.ended <= at));
            rest = later;
            Sample { at_ms: millis(at), nodes, calls: CallCounts::count(ended) }
        });
        let faults = plan.faults.iter().map(|fault| FaultSpan {
            kind: fault.kind.name(),
            summary: fault.to_string(),
            from_ms: millis(fault.from),
            until_ms: millis(fault.until),
        });
        let checks = check::all(scenario, plan, history);
        let ended = calls.last().map_or(history.healed, |call| call.ended).max(history.survey.at);
        Self {
            version: VERSION,
            scenario: scenario.name.clone(),
            description: scenario.spec.description.clone(),
            seed,
            passed: checks.iter().all(|check| check.passed),
            trace_hash: None,
            healed_ms: millis(history.healed),
            ended_ms: millis(ended),
            checks,
            limits: Vec::new(),
            calls: CallCounts::count(&calls),
            traffic: None,
            timeline: Timeline {
                faults: faults.collect(),
                samples: samples.collect(),
                decisions: history.decisions.clone(),
            },
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = |millis: u64| millis as f64 / 1e3;
        writeln!(f, "{}, seed {}", printable(&self.scenario), self.seed)?;
        let faults = self.timeline.faults.iter().map(|it| match it.until_ms - it.from_ms {
            0 => (it.from_ms, it.summary.clone()),
            span => (it.from_ms, format!("{}, for {} s", it.summary, seconds(span))),
        });
        let decisions = self.timeline.decisions.iter().map(|it| {
            (it.time_ms, format!("architect of {}: {it} ({})", it.node, name_of(it.outcome)))
        });
        let mut events: Vec<_> = faults.chain(decisions).collect();
        events.push((self.healed_ms, "all faults have ended".into()));
        sort_by_key(&mut events, |(at, _)| *at);
        for (at, text) in events.iter().take(LINES_MAX) {
            writeln!(f, "{:9.3} s  {}", seconds(*at), printable(text))?;
        }
        if events.len() > LINES_MAX {
            writeln!(f, "{:13}and {} more", "", events.len() - LINES_MAX)?;
        }

        let CallCounts { answered, refused, unknown, p50_ms, p99_ms } = self.calls;
        write!(f, "\ncalls: {answered} answered, {refused} refused, {unknown} of unknown outcome")?;
        if let Some((p50, p99)) = p50_ms.zip(p99_ms) {
            write!(f, "; median {p50} ms, 99th percentile {p99} ms")?;
        }
        if let Some(it) = &self.traffic {
            let gossip = it.gossip_bytes_per_node_second;
            let peers = it.peer_bytes_per_node_second;
            write!(f, "\neach node sent: {gossip} B/s of gossip, {peers} B/s to peers")?;
            write!(f, "\nmoved: {} replicas, {} leads", it.replicas_moved, it.leads_moved)?;
        }
        writeln!(f, "\n")?;
        for Check { name, passed, detail } in &self.checks {
            let mark = if *passed { "ok" } else { "FAILED" };
            writeln!(f, "  {mark:6}  {:15}  {}", printable(name), printable(detail))?;
        }
        for limit in &self.limits {
            writeln!(f, "  {:6}  {}", "note", printable(limit))?;
        }
        let verdict = if self.passed { "passed" } else { "FAILED" };
        write!(f, "\n{verdict} after {:.1} s", seconds(self.ended_ms))?;
        self.trace_hash.iter().try_for_each(|hash| write!(f, " of virtual time; trace {hash}"))
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}

/// Keeps users' text from commanding the terminal.
pub(super) fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}
