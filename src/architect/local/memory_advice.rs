//! Advice on memory: what is large, and what keeps growing.

use std::{collections::BTreeMap, convert::Infallible};

use bytesize::ByteSize;
use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    condition::{ConditionTracker, ConditionTrackers},
    proposal::{Candidate, LoadSignal, Proposal, mib},
    rule::Rule,
};

/// Less is not worth an operator's attention.
pub(crate) const LARGE_BYTES: u64 = 4 * 1024 * 1024;

/// The actors that are named for the size of their state.
const LARGEST_MAX: usize = 3;

#[derive(Debug, Clone, Default)]
pub(crate) struct AdviceSample {
    /// What compression would save in the cache, if it is off.
    pub(crate) compressible: u64,
    /// Each actor's reported state, the largest first.
    pub(crate) states: Vec<(String, u64)>,
    /// Things that should not keep growing, and their sizes.
    pub(crate) gauges: BTreeMap<Gauge, u64>,
    pub(crate) newest_name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gauge {
    /// An actor's name, and that of a buffer whose size it reports.
    Buffer(String, &'static str),
    Mailbox(String),
    /// The number of registered names.
    Names,
    /// The names of pools and the like, each of which labels a series of several metrics.
    Labels,
}

impl Gauge {
    /// The size from which its growth matters.
    pub(crate) fn floor(&self) -> u64 {
        match self {
            Self::Buffer(..) => LARGE_BYTES / 16,
            Self::Mailbox(_) | Self::Labels => 100,
            Self::Names => 1000,
        }
    }
}

/// A gauge's rise since it last fell back or stood still.
struct GaugeRise {
    tracker: ConditionTracker,
    first: u64,
    peak: u64,
    rose_at: Instant,
}

#[derive(Default)]
pub(crate) struct MemoryAdviceRule {
    compressible: ConditionTracker,
    large: ConditionTrackers<String>,
    growths: BTreeMap<Gauge, GaugeRise>,
}

fn advise_on_growth(
    gauge: &Gauge,
    growth: &GaugeRise,
    signal: LoadSignal,
    newest: Option<&String>,
) -> Proposal {
    let &GaugeRise { first, peak, .. } = growth;
    let seconds = signal.held.as_secs();
    let grown = format!("from {first} to {peak} in {seconds} s");
    let (target, text) = match gauge {
        Gauge::Buffer(actor, buffer) => (
            format!("{actor} {buffer}"),
            format!(
                "bound buffer {buffer:?} of actor {actor:?}: it has grown from {} to {} in \
                 {seconds} s",
                ByteSize(first),
                ByteSize(peak)
            ),
        ),
        Gauge::Mailbox(actor) => (
            format!("{actor} mailbox"),
            format!("speed up actor {actor:?}, or slow its senders: its mailbox has grown {grown}"),
        ),
        Gauge::Names => {
            let example = newest.map(|name| format!(", lately by {name:?}")).unwrap_or_default();
            let advice = "stop named actors when they are done";
            ("names".into(), format!("{advice}: the names have grown {grown}{example}"))
        }
        Gauge::Labels => (
            "metric labels".into(),
            format!("reuse pools and pipelines: their names label metrics, and have grown {grown}"),
        ),
    };
    Proposal::new(Action::AdviseMemory, target, signal, text)
        .seeing(&[("first", first as f64), ("now", peak as f64)])
}

impl Rule for MemoryAdviceRule {
    type Sample = AdviceSample;
    type Change = Infallible;

    fn observe(&mut self, sample: &AdviceSample, config: &Config, now: Instant) {
        self.compressible.record(sample.compressible >= LARGE_BYTES, now);
        let largest =
            sample.states.iter().take(LARGEST_MAX).filter(|(_, size)| *size >= LARGE_BYTES);
        self.large.record(largest.map(|(actor, _)| actor.clone()).collect(), now);

        let mut before = std::mem::take(&mut self.growths);
        for (gauge, &size) in &sample.gauges {
            let goes_on = |it: &GaugeRise| {
                size >= it.peak - it.peak / 10 && now - it.rose_at <= config.sustain / 3
            };
            let fresh = GaugeRise {
                tracker: ConditionTracker::default(),
                first: size,
                peak: size,
                rose_at: now,
            };
            let mut growth = before.remove(gauge).filter(goes_on).unwrap_or(fresh);
            growth.tracker.record(true, now);
            if size > growth.peak {
                growth.peak = size;
                growth.rose_at = now;
            }
            self.growths.insert(gauge.clone(), growth);
        }
    }

    fn propose(&self, sample: &AdviceSample, config: &Config) -> Vec<Candidate<Infallible>> {
        let compress = self.compressible.sustained(config.move_after).map(|signal| {
            let saved = sample.compressible;
            let text = format!(
                "turn on cache.compression: by a sample, it would save {} here",
                ByteSize(saved)
            );
            Proposal::new(Action::AdviseMemory, "cache", signal, text)
                .predicting(&[("saved_mib", mib(saved))])
        });
        let large = self.large.sustained(config.move_after).filter_map(|(actor, signal)| {
            let &(_, size) = sample.states.iter().find(|(name, _)| name == actor)?;
            let text = format!(
                "look at actor {actor:?}: with {}, its state is among the largest",
                ByteSize(size)
            );
            let proposal = Proposal::new(Action::AdviseMemory, actor, signal, text);
            Some(proposal.seeing(&[("state_mib", mib(size))]))
        });
        let growing = self.growths.iter().filter_map(|(gauge, growth)| {
            let has_grown = growth.peak >= gauge.floor().max(growth.first + growth.first / 2);
            let signal = growth.tracker.sustained(config.sustain).filter(|_| has_grown)?;
            Some(advise_on_growth(gauge, growth, signal, sample.newest_name.as_ref()))
        });
        compress.into_iter().chain(large).chain(growing).map(Proposal::into_advice).collect()
    }
}
