//! The rule that sets the partitions of one supervisor, so that a crash loop stops few bystanders.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    gate::{Benefit, Guard, Proposal, Signal, number},
    governor::{Finding, Plan, Rule, Trial},
    streak::Streak,
};

/// Partitions that give up this often within this time are in a loop.
const ESCALATIONS_MIN: u64 = 2;
const WINDOW: Duration = Duration::from_secs(60);

/// The children of one partition, which one failure could stop together.
const CHILDREN_MAX: usize = 1000;

const STEP: usize = 4;

const FIRST_HOLD: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Default)]
pub(in crate::architect) struct Snapshot {
    pub(in crate::architect) name: String,
    pub(in crate::architect) min: usize,
    pub(in crate::architect) max: usize,
    pub(in crate::architect) partitions: usize,
    pub(in crate::architect) children: usize,
    /// The children of the fullest partition.
    pub(in crate::architect) fullest: usize,
    /// This and the next are counts since the start.
    pub(in crate::architect) escalations: u64,
    pub(in crate::architect) bystanders: u64,
}

#[derive(Default)]
pub(in crate::architect) struct Supervisor {
    partitions: usize,
    /// The two counts within the window, at this number of partitions.
    recent: VecDeque<(Instant, u64, u64)>,
    crowded: Streak,
    calm: Streak,
}

impl Supervisor {
    /// The escalations of the window, and the bystanders of each.
    fn harm(&self) -> Option<(Signal, f64)> {
        let (then, now) = self.recent.front().zip(self.recent.back())?;
        let escalations =
            Some(now.1.saturating_sub(then.1)).filter(|&count| count >= ESCALATIONS_MIN)?;
        let held = now.0 - then.0;
        let samples = escalations as u32;
        let signal =
            Signal { held, held_min: Duration::ZERO, samples, samples_min: ESCALATIONS_MIN as u32 };
        Some((signal, now.2.saturating_sub(then.2) as f64 / escalations as f64))
    }

    fn split(&self, now: &Snapshot, config: &Config) -> Option<Plan<usize>> {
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
                let cause = format!("one holds {} children", now.fullest);
                (
                    self.crowded.sustained(config.move_after)?,
                    "children_of_the_fullest",
                    now.fullest as f64,
                    cause,
                )
            }
        };
        let from = now.partitions;
        let partitions = (now.partitions * STEP).min(now.max).max(now.partitions + 1);
        let text = format!(
            "split supervisor {:?} from {from} into {partitions} partitions: {cause}",
            now.name
        );
        let proposal = Proposal::new(Action::SplitSupervisor, &now.name, signal, text)
            .seeing([("partitions", from as f64), ("children", now.children as f64)])
            .guarded([Guard::at_most("its partitions", partitions, now.max)])
            .expecting(
                Benefit::less(figure, before, before * from as f64 / partitions as f64)
                    .by_at_least(0.2),
            );
        (now.min < now.max).then_some((proposal, Some(partitions)))
    }

    fn merge(&self, now: &Snapshot, config: &Config) -> Option<Plan<usize>> {
        let signal = self.calm.sustained(config.sustain)?;
        let from = now.partitions;
        let partitions = (from / 2).max(now.min);
        let text = format!(
            "merge supervisor {:?} from {from} partitions into {partitions}: none has failed for {} s",
            now.name,
            signal.held.as_secs()
        );
        let proposal = Proposal::new(Action::MergeSupervisor, &now.name, signal, text)
            .seeing([("children", now.children as f64)])
            .expecting(Benefit::less("partitions", from as f64, partitions as f64));
        Some((proposal, Some(partitions)))
    }
}

impl Rule for Supervisor {
    type Snapshot = Snapshot;
    type Change = usize;

    fn observe(&mut self, snapshot: &Snapshot, _: &Config, now: Instant) {
        let is_quiet = self.recent.back().is_none_or(|last| last.1 == snapshot.escalations);
        if std::mem::replace(&mut self.partitions, snapshot.partitions) != snapshot.partitions {
            (self.recent, self.crowded, self.calm) = Default::default();
        }
        self.recent.retain(|(then, ..)| now - *then <= WINDOW);
        self.recent.push_back((now, snapshot.escalations, snapshot.bystanders));
        self.crowded.note(snapshot.fullest > CHILDREN_MAX, now);
        let has_room = snapshot.partitions > snapshot.min && snapshot.fullest <= CHILDREN_MAX / 4;
        self.calm.note_strictly(is_quiet && has_room, now);
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<usize>> {
        self.split(snapshot, config).or_else(|| self.merge(snapshot, config)).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<usize>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<usize>> {
        let is_over = trial.age >= WINDOW.min(config.sustain);
        let undo = Some(trial.proposal.evidence["partitions"] as usize);
        // Children that kept within their own budgets may spend one that they share.
        if trial.proposal.action == Action::MergeSupervisor {
            let partitions = now.partitions as f64;
            let reason = "healthy children are stopped again";
            return match self.harm() {
                Some((_, 1.0..)) => Some(trial.failed(partitions, reason, undo, FIRST_HOLD)),
                _ => is_over.then(|| trial.helped(partitions)),
            };
        }
        let observed = match (trial.benefit.figure, self.harm()) {
            ("children_of_the_fullest", _) => now.fullest as f64,
            (_, Some((_, each))) => each,
            (_, None) if is_over => 0.0,
            (_, None) => return None,
        };
        // Children that have come since are bystanders too.
        let observed =
            observed * (trial.proposal.evidence["children"] / now.children as f64).min(1.0);
        Some(match trial.benefit.share_reached(observed) >= 0.25 {
            true => trial.helped(observed),
            false => {
                let reason = "the children stay together, as those of one key do";
                trial.failed(observed, reason, undo, FIRST_HOLD)
            }
        })
    }
}
