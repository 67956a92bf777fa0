//! The rule that sets the partitions of one supervisor, so that a crash loop stops few bystanders.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    condition::ConditionTracker,
    proposal::{Benefit, Candidate, LoadSignal, Proposal, SafetyCheck, number},
    rule::{Review, Rule, Trial},
};

/// Partitions that give up this often within this time are in a loop.
const ESCALATIONS_MIN: u32 = 2;
const WINDOW: Duration = Duration::from_secs(60);

/// The children of one partition, which one failure could stop together.
const CHILDREN_MAX: usize = 1000;

const SPLIT_FACTOR: usize = 4;

const FIRST_COOLDOWN: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Default)]
pub(crate) struct SupervisorSample {
    pub(crate) name: String,
    pub(crate) min: usize,
    pub(crate) max: usize,
    pub(crate) partitions: usize,
    pub(crate) children: usize,
    /// The children of the fullest partition.
    pub(crate) fullest: usize,
    /// This and the next are counts since the start.
    pub(crate) escalations: u64,
    pub(crate) bystanders: u64,
}

#[derive(Default)]
pub(crate) struct SupervisorRule {
    /// The samples of the window, at this number of partitions.
    recent: VecDeque<(Instant, SupervisorSample)>,
    crowded: ConditionTracker,
    calm: ConditionTracker,
}

impl SupervisorRule {
    /// If partitions are in a crash loop: the healthy children that each escalation stops.
    fn harm(&self) -> Option<(LoadSignal, f64)> {
        let ((began, first), (ended, last)) = self.recent.front().zip(self.recent.back())?;
        let escalations = last.escalations.saturating_sub(first.escalations);
        let bystanders = last.bystanders.saturating_sub(first.bystanders);
        let held = *ended - *began;
        let samples = escalations as u32;
        let signal =
            LoadSignal { held, held_min: Duration::ZERO, samples, samples_min: ESCALATIONS_MIN };
        signal.is_sustained().then(|| (signal, bystanders as f64 / escalations as f64))
    }

    fn split(&self, sample: &SupervisorSample, config: &Config) -> Option<Candidate<usize>> {
        let (signal, figure, before, cause) = match self.harm().filter(|(_, each)| *each >= 1.0) {
            Some((signal, each)) => {
                let cause = format!(
                    "{} times a partition has stopped about {} healthy children",
                    signal.samples,
                    number(each)
                );
                (signal, "bystanders_of_a_failure", each, cause)
            }
            None => {
                let cause = format!("one holds {} children", sample.fullest);
                let signal = self.crowded.sustained(config.move_after)?;
                (signal, "children_of_the_fullest", sample.fullest as f64, cause)
            }
        };
        let from = sample.partitions;
        let partitions =
            (sample.partitions * SPLIT_FACTOR).min(sample.max).max(sample.partitions + 1);
        let text = format!(
            "split supervisor {:?} from {from} into {partitions} partitions: {cause}",
            sample.name
        );
        let after = before * from as f64 / partitions as f64;
        let proposal = Proposal::new(Action::SplitSupervisor, &sample.name, signal, text)
            .seeing(&[("partitions", from as f64), ("children", sample.children as f64)])
            .requiring(SafetyCheck::count_at_most("its partitions", partitions, sample.max))
            .expecting(Benefit::less(figure, before, after).by_at_least(0.2));
        (sample.min < sample.max).then(|| proposal.by(partitions))
    }

    fn merge(&self, sample: &SupervisorSample, config: &Config) -> Option<Candidate<usize>> {
        let signal = self.calm.sustained(config.sustain)?;
        let from = sample.partitions;
        let partitions = (from / 2).max(sample.min);
        let text = format!(
            "merge supervisor {:?} from {from} partitions into {partitions}: none has failed for \
             {} s",
            sample.name,
            signal.held.as_secs()
        );
        let proposal = Proposal::new(Action::MergeSupervisor, &sample.name, signal, text)
            .seeing(&[("children", sample.children as f64)])
            .expecting(Benefit::less("partitions", from as f64, partitions as f64));
        Some(proposal.by(partitions))
    }
}

impl Rule for SupervisorRule {
    type Sample = SupervisorSample;
    type Change = usize;

    fn observe(&mut self, sample: &SupervisorSample, _: &Config, now: Instant) {
        let last = self.recent.back().map(|(_, last)| last);
        let is_quiet = last.is_none_or(|last| last.escalations == sample.escalations);
        if last.is_some_and(|last| last.partitions != sample.partitions) {
            *self = Self::default();
        }
        self.recent.retain(|(then, _)| now - *then <= WINDOW);
        self.recent.push_back((now, sample.clone()));
        self.crowded.record(sample.fullest > CHILDREN_MAX, now);
        let has_room = sample.partitions > sample.min && sample.fullest <= CHILDREN_MAX / 4;
        self.calm.record_strictly(is_quiet && has_room, now);
    }

    fn propose(&self, sample: &SupervisorSample, config: &Config) -> Vec<Candidate<usize>> {
        self.split(sample, config).or_else(|| self.merge(sample, config)).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<usize>,
        sample: &SupervisorSample,
        config: &Config,
    ) -> Review<usize> {
        let is_over = trial.age >= WINDOW.min(config.sustain);
        let undo = Some(trial.before("partitions") as usize);
        // Children that kept within their own budgets may spend one that they share.
        if trial.proposal.action == Action::MergeSupervisor {
            let partitions = sample.partitions as f64;
            let reason = "healthy children are stopped again";
            return match self.harm() {
                Some((_, 1.0..)) => Some(trial.failed(partitions, reason, undo, FIRST_COOLDOWN)),
                _ => is_over.then(|| trial.helped(partitions)),
            };
        }
        let observed = match (trial.benefit.figure, self.harm()) {
            ("children_of_the_fullest", _) => sample.fullest as f64,
            (_, Some((_, each))) => each,
            (_, None) if is_over => 0.0,
            (_, None) => return None,
        };
        // Children that have come since are bystanders too.
        let observed = observed * (trial.before("children") / sample.children as f64).min(1.0);
        Some(match trial.benefit.share_reached(observed) >= 0.25 {
            true => trial.helped(observed),
            false => {
                let reason = "the children stay together, as those of one key do";
                trial.failed(observed, reason, undo, FIRST_COOLDOWN)
            }
        })
    }
}
