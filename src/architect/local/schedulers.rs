//! The rules that add and remove schedulers, and even out their load.

use std::time::Duration;

use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    condition::ConditionTracker,
    proposal::{self, Benefit, Candidate, LoadSignal, Proposal, SafetyCheck, percent},
    rule::{Review, Rule, Trial, TrialResult},
};

/// Utilisation is a mean over this many seconds, which must pass before a change shows in full.
pub(crate) const SMOOTHED_OVER: usize = 4;

/// Schedulers are added until they would be this busy.
const TARGET_UTILISATION: f64 = 0.6;

/// Each move restarts an actor.
const MOVES_MAX: usize = 256;

/// The share of a predicted gain that must show.
const REACHED_MIN: f64 = 0.25;

const FIRST_COOLDOWN: Duration = Duration::from_secs(30);

/// Going back up to the schedulers that the node began with is cheap, so it may be tried again
/// soon.
const RETURN_COOLDOWN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub(crate) struct SchedulersSample {
    /// Of each scheduler that takes actors.
    pub(crate) utilisations: Vec<f64>,
    /// Their mean over the last second alone.
    pub(crate) latest: f64,
    pub(crate) run_queue: usize,
    pub(crate) messages_per_second: f64,
    /// The busiest of the actors that can be moved, busiest first.
    pub(crate) movable: Vec<ActorLoad>,
    pub(crate) at_start: usize,
    pub(crate) max: usize,
}

/// An actor's share of its scheduler.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ActorLoad {
    pub(crate) actor: u64,
    pub(crate) scheduler: usize,
    pub(crate) share: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct SchedulersChange {
    pub(crate) count: usize,
    /// Each actor, from and to.
    pub(crate) moves: Vec<(u64, usize, usize)>,
}

impl SchedulersChange {
    fn undone(&self, count: usize) -> Self {
        let moves = self.moves.iter().map(|&(actor, from, to)| (actor, to, from));
        Self { count, moves: moves.collect() }
    }
}

#[derive(Default)]
pub(crate) struct SchedulersRule {
    saturated: ConditionTracker,
    /// Run queues are long, and no shorter than in the last sample.
    queueing: ConditionTracker,
    /// Their length when that began, and in the last sample.
    first_queue: usize,
    last_queue: usize,
    /// There are fewer than at the start, and they are busier than is aimed at.
    too_few: ConditionTracker,
    uneven: ConditionTracker,
    idle: ConditionTracker,
}

fn mean(values: &[f64]) -> f64 {
    proposal::mean(values.iter().copied())
}

fn busiest(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

/// The coefficient of variation. Below the idle threshold that takes the mean's place, since 1 %
/// beside 2 % is no imbalance.
fn variation(values: &[f64], config: &Config) -> f64 {
    let middle = mean(values);
    let variance = proposal::mean(values.iter().map(|value| (value - middle).powi(2)));
    variance.sqrt() / middle.max(config.idle)
}

/// Moves each actor, the busiest first, to the emptiest scheduler, if that narrows their gap.
fn even_out(loads: &mut [f64], movable: &[ActorLoad]) -> Vec<(u64, usize, usize)> {
    let mut moves = Vec::new();
    for &ActorLoad { actor, scheduler: from, share } in movable {
        let to = (0..loads.len()).min_by(|&a, &b| loads[a].total_cmp(&loads[b])).unwrap_or(from);
        if moves.len() < MOVES_MAX
            && loads.get(from).is_some_and(|load| load - loads[to] > 1.25 * share)
        {
            loads[from] -= share;
            loads[to] += share;
            moves.push((actor, from, to));
        }
    }
    moves
}

impl SchedulersRule {
    /// Whether run queues have been long and growing.
    pub(crate) fn growing_queues(&self, config: &Config) -> Option<LoadSignal> {
        self.queueing.sustained(config.move_after).filter(|_| self.last_queue > self.first_queue)
    }

    fn add(
        &self,
        sample: &SchedulersSample,
        config: &Config,
    ) -> Option<Candidate<SchedulersChange>> {
        let from = sample.utilisations.len();
        let load = mean(&sample.utilisations).max(sample.latest);
        let queueing = self.growing_queues(config);
        let too_few = self.too_few.sustained(Duration::ZERO);
        let signal = queueing.or(too_few).or(self.saturated.sustained(config.sustain))?;
        let wanted =
            ((from as f64 * load / TARGET_UTILISATION).ceil() as usize).max(sample.at_start);
        let count = wanted.min(sample.max).max(from + 1);
        let mut loads = sample.utilisations.clone();
        loads.resize(count, 0.0);
        let moves = even_out(&mut loads, &sample.movable);
        let cause = match queueing {
            Some(_) => {
                format!("{} actors wait for a turn, and their number grows", sample.run_queue)
            }
            None => {
                format!("they have been {} busy for {} s", percent(load), signal.held.as_secs())
            }
        };
        let text = format!("go from {from} to {count} schedulers: {cause}");
        let proposal = Proposal::new(Action::AddSchedulers, "schedulers", signal, text)
            .seeing(&[
                ("schedulers", from as f64),
                ("run_queue", sample.run_queue as f64),
                ("messages_per_second", sample.messages_per_second),
            ])
            .requiring(SafetyCheck::count_at_most("the number of threads", count, sample.max))
            .predicting(&[("schedulers", count as f64)])
            .expecting(Benefit::less("utilisation", load, load * from as f64 / count as f64));
        Some(proposal.by(SchedulersChange { count, moves }))
    }

    fn rebalance(
        &self,
        sample: &SchedulersSample,
        config: &Config,
    ) -> Option<Candidate<SchedulersChange>> {
        let signal = self.uneven.sustained(config.move_after)?;
        let mut loads = sample.utilisations.clone();
        let moves = even_out(&mut loads, &sample.movable);
        let text = format!(
            "move {} actors between schedulers: the busiest is {} busy, and the mean is {}",
            moves.len(),
            percent(busiest(&sample.utilisations)),
            percent(mean(&sample.utilisations)),
        );
        let before = variation(&sample.utilisations, config);
        let after = variation(&loads, config);
        let proposal = Proposal::new(Action::RebalanceActors, "schedulers", signal, text)
            .seeing(&[
                ("busiest_utilisation", busiest(&sample.utilisations)),
                ("movable_actors", sample.movable.len() as f64),
            ])
            .predicting(&[("busiest_utilisation", busiest(&loads))])
            .expecting(Benefit::less("variation", before, after).by_at_least(0.2));
        Some(proposal.by(SchedulersChange { count: loads.len(), moves }))
    }

    fn remove(
        &self,
        sample: &SchedulersSample,
        config: &Config,
    ) -> Option<Candidate<SchedulersChange>> {
        let signal = self.idle.sustained(config.sustain)?;
        let from = sample.utilisations.len();
        let load = mean(&sample.utilisations);
        let min = match config.schedulers_min {
            0 => sample.at_start.div_ceil(2),
            min => min,
        };
        let count = Some(from - from.div_ceil(4)).filter(|_| from > min)?.max(min);
        let after = load * from as f64 / count as f64;
        let text = format!(
            "go from {from} to {count} schedulers: they have been evenly {} busy for {} s",
            percent(load),
            signal.held.as_secs()
        );
        let proposal = Proposal::new(Action::RemoveSchedulers, "schedulers", signal, text)
            .seeing(&[("utilisation", load)])
            .requiring(SafetyCheck::at_most("their utilisation", after, TARGET_UTILISATION))
            .predicting(&[("utilisation", after)])
            .expecting(Benefit::less("schedulers", from as f64, count as f64));
        Some(proposal.by(SchedulersChange { count, moves: Vec::new() }))
    }

    fn review_addition(
        trial: &Trial<SchedulersChange>,
        sample: &SchedulersSample,
        config: &Config,
    ) -> TrialResult<SchedulersChange> {
        let from = trial.before("schedulers") as usize;
        let old = &sample.utilisations[..from.min(sample.utilisations.len())];
        let load = mean(&sample.utilisations);
        // Threads beyond the cores are busy too, but get no more done.
        let rate = trial.before("messages_per_second");
        let rates = Benefit::more("", rate, rate * trial.change.count as f64 / from as f64);
        let does_more = rates.share_reached(sample.messages_per_second) >= REACHED_MIN;
        // Those that the node began with return well before the others are saturated.
        let is_return = trial.change.count <= sample.at_start;
        let is_relieved = match is_return {
            true => trial.benefit.share_reached(mean(old)) >= REACHED_MIN,
            false => mean(old) < config.saturation,
        };
        let result = if does_more || is_relieved {
            trial.helped(load)
        } else if is_return {
            let reason = "they take no load off the others, but stay: the node began with them";
            trial.failed(load, reason, None, RETURN_COOLDOWN)
        } else {
            let undo = trial.change.undone(from.max(sample.at_start));
            trial.failed(load, "no more messages were handled", Some(undo), FIRST_COOLDOWN)
        };
        result.seeing(&[("messages_per_second", sample.messages_per_second)])
    }
}

impl Rule for SchedulersRule {
    type Sample = SchedulersSample;
    type Change = SchedulersChange;

    fn observe(&mut self, sample: &SchedulersSample, config: &Config, now: Instant) {
        let SchedulersSample { utilisations, latest, run_queue, .. } = sample;
        let is_uneven = variation(utilisations, config) >= config.imbalance
            && busiest(utilisations) > config.idle;
        self.saturated.record(*latest > config.saturation, now);
        self.too_few.record_strictly(
            utilisations.len() < sample.at_start && *latest > TARGET_UTILISATION,
            now,
        );
        self.uneven.record(is_uneven, now);
        self.idle.record(mean(utilisations) < config.idle && !is_uneven, now);

        let is_long = *run_queue >= config.run_queue * utilisations.len();
        if !self.queueing.is_active() {
            self.first_queue = *run_queue;
        }
        self.queueing.record(is_long && *run_queue * 10 >= self.last_queue * 9, now);
        self.last_queue = *run_queue;
    }

    fn propose(
        &self,
        sample: &SchedulersSample,
        config: &Config,
    ) -> Vec<Candidate<SchedulersChange>> {
        [Self::add, Self::rebalance, Self::remove]
            .iter()
            .filter_map(|rule| rule(self, sample, config))
            .collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<SchedulersChange>,
        sample: &SchedulersSample,
        config: &Config,
    ) -> Review<SchedulersChange> {
        let action = trial.proposal.action;
        let load = mean(&sample.utilisations);
        let are_too_few = action == Action::RemoveSchedulers && self.too_few.is_active();
        if trial.age.as_secs() <= SMOOTHED_OVER as u64 && !are_too_few {
            return None;
        }
        *self = Self { too_few: self.too_few, last_queue: self.last_queue, ..Self::default() };
        Some(match action {
            Action::AddSchedulers => Self::review_addition(trial, sample, config),
            Action::RemoveSchedulers if are_too_few => {
                let undo = trial.change.undone(trial.benefit.before as usize);
                let reason = format!("those that were left became {} busy", percent(sample.latest));
                trial.failed(sample.utilisations.len() as f64, &reason, Some(undo), config.sustain)
            }
            Action::RemoveSchedulers => {
                trial.helped(sample.utilisations.len() as f64).seeing(&[("utilisation", load)])
            }
            // The coefficient does not depend on the height of the load.
            _ => match variation(&sample.utilisations, config) {
                after if trial.benefit.share_reached(after) >= REACHED_MIN => trial.helped(after),
                after => {
                    let undo = trial.change.undone(trial.change.count);
                    let reason = "the schedulers are as uneven as before";
                    trial.failed(after, reason, Some(undo), FIRST_COOLDOWN)
                }
            },
        })
    }
}
