//! Advice on memory: what is large, and what keeps growing.

use std::{collections::BTreeMap, convert::Infallible};

use tokio::time::Instant;

use super::{bytes, mib};
use crate::architect::{
    Action, Config,
    gate::{Proposal, Signal},
    governor::{Finding, Plan, Rule, Trial},
    streak::{Streak, Streaks},
};

/// Less is not worth an operator's attention.
pub(in crate::architect) const LARGE: u64 = 4 * 1024 * 1024;

/// The actors that are named for the size of their state.
const LARGEST_MAX: usize = 3;

#[derive(Debug, Clone, Default)]
pub(in crate::architect) struct Snapshot {
    /// What compression would save in the cache, if it is off.
    pub(in crate::architect) compressible: u64,
    /// Each actor's reported state, the largest first.
    pub(in crate::architect) states: Vec<(String, u64)>,
    /// Things that should not keep growing, and their sizes.
    pub(in crate::architect) gauges: BTreeMap<Gauge, u64>,
    pub(in crate::architect) newest_name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::architect) enum Gauge {
    /// An actor's, by its name.
    Buffer(String, &'static str),
    Mailbox(String),
    Names,
    /// The names of pools and the like, each of which labels a series of several metrics.
    Labels,
}

impl Gauge {
    /// The size from which its growth matters.
    pub(in crate::architect) fn floor(&self) -> u64 {
        match self {
            Self::Buffer(..) => LARGE / 16,
            Self::Mailbox(_) | Self::Labels => 100,
            Self::Names => 1000,
        }
    }
}

/// A size since it last fell back or stood still.
struct Growth {
    streak: Streak,
    first: u64,
    peak: u64,
    rose_at: Instant,
}

#[derive(Default)]
pub(in crate::architect) struct Advice {
    compressible: Streak,
    large: Streaks<String>,
    growths: BTreeMap<Gauge, Growth>,
}

fn advise_on_growth(
    gauge: &Gauge,
    growth: &Growth,
    signal: Signal,
    newest: Option<&String>,
) -> Proposal {
    let &Growth { first, peak, .. } = growth;
    let seconds = signal.held.as_secs();
    let grown = format!("from {first} to {peak} in {seconds} s");
    let (target, text) = match gauge {
        Gauge::Buffer(actor, buffer) => (
            format!("{actor} {buffer}"),
            format!(
                "bound buffer {buffer:?} of actor {actor:?}: it has grown from {} to {} in {seconds} s",
                bytes(first),
                bytes(peak)
            ),
        ),
        Gauge::Mailbox(actor) => (
            format!("{actor} mailbox"),
            format!("speed up actor {actor:?}, or slow its senders: its mailbox has grown {grown}"),
        ),
        Gauge::Names => {
            let example = newest.map(|name| format!(", lately by {name:?}")).unwrap_or_default();
            (
                "names".into(),
                format!(
                    "stop named actors when they are done: the names have grown {grown}{example}"
                ),
            )
        }
        Gauge::Labels => (
            "metric labels".into(),
            format!("reuse pools and pipelines: their names label metrics, and have grown {grown}"),
        ),
    };
    Proposal::new(Action::AdviseMemory, target, signal, text)
        .seeing([("first", first as f64), ("now", peak as f64)])
}

impl Rule for Advice {
    type Snapshot = Snapshot;
    type Change = Infallible;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        self.compressible.note(snapshot.compressible >= LARGE, now);
        let largest = snapshot.states.iter().take(LARGEST_MAX).filter(|(_, size)| *size >= LARGE);
        self.large.note(largest.map(|(actor, _)| actor.clone()), now);

        let mut before = std::mem::take(&mut self.growths);
        for (gauge, &size) in &snapshot.gauges {
            let goes_on = |it: &Growth| {
                size >= it.peak - it.peak / 10 && now - it.rose_at <= config.sustain / 3
            };
            let fresh = Growth { streak: Streak::default(), first: size, peak: size, rose_at: now };
            let mut growth = before.remove(gauge).filter(goes_on).unwrap_or(fresh);
            growth.streak.note(true, now);
            if size > growth.peak {
                (growth.peak, growth.rose_at) = (size, now);
            }
            self.growths.insert(gauge.clone(), growth);
        }
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<Infallible>> {
        let compress = self.compressible.sustained(config.move_after).map(|signal| {
            let saved = snapshot.compressible;
            let text = format!(
                "turn on cache.compression: by a sample, it would save {} here",
                bytes(saved)
            );
            Proposal::new(Action::AdviseMemory, "cache", signal, text)
                .predicting([("saved_mib", mib(saved))])
        });
        let large = self.large.sustained(config.move_after).filter_map(|(actor, signal)| {
            let &(_, size) = snapshot.states.iter().find(|(name, _)| name == actor)?;
            let text = format!(
                "look at actor {actor:?}: with {}, its state is among the largest",
                bytes(size)
            );
            Some(
                Proposal::new(Action::AdviseMemory, actor, signal, text)
                    .seeing([("state_mib", mib(size))]),
            )
        });
        let growing = self.growths.iter().filter_map(|(gauge, growth)| {
            let has_grown = growth.peak >= gauge.floor().max(growth.first + growth.first / 2);
            let signal = growth.streak.sustained(config.sustain).filter(|_| has_grown)?;
            Some(advise_on_growth(gauge, growth, signal, snapshot.newest_name.as_ref()))
        });
        compress.into_iter().chain(large).chain(growing).map(|proposal| (proposal, None)).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Infallible>,
        _: &Snapshot,
        _: &Config,
    ) -> Option<Finding<Infallible>> {
        match trial.change {}
    }
}
