//! The rules that add and remove schedulers, and even out their load.

use std::time::Duration;

use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    decision::figures,
    gate::{Benefit, Guard, Proposal, Signal, percent},
    governor::{Finding, Plan, Rule, Trial},
    streak::Streak,
};

/// Utilisation is a mean over this many seconds, which must pass before a change shows in full.
pub(in crate::architect) const SMOOTHED_OVER: usize = 4;

/// Schedulers are added until they would be this busy.
const AIM: f64 = 0.6;

/// Each move restarts an actor.
const MOVES_MAX: usize = 256;

/// The share of a predicted gain that must show.
const REACHED_MIN: f64 = 0.25;

const FIRST_HOLD: Duration = Duration::from_secs(30);

/// A return costs nothing that the node was not given, so the next need hardly wait.
const RETURN_HOLD: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub(in crate::architect) struct Snapshot {
    /// Of each scheduler that takes actors.
    pub(in crate::architect) utilisations: Vec<f64>,
    /// Their mean over the last second alone.
    pub(in crate::architect) latest: f64,
    pub(in crate::architect) run_queue: usize,
    pub(in crate::architect) messages_per_second: f64,
    /// The busiest of the actors that can be moved, busiest first.
    pub(in crate::architect) movable: Vec<Portion>,
    pub(in crate::architect) at_start: usize,
    pub(in crate::architect) max: usize,
}

/// An actor's share of its scheduler.
#[derive(Debug, Clone, Copy)]
pub(in crate::architect) struct Portion {
    pub(in crate::architect) actor: u64,
    pub(in crate::architect) scheduler: usize,
    pub(in crate::architect) share: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub(in crate::architect) struct Change {
    pub(in crate::architect) count: usize,
    /// Each actor, from and to.
    pub(in crate::architect) moves: Vec<(u64, usize, usize)>,
}

impl Change {
    fn undone(&self, count: usize) -> Self {
        Self {
            count,
            moves: self.moves.iter().map(|&(actor, from, to)| (actor, to, from)).collect(),
        }
    }
}

#[derive(Default)]
pub(in crate::architect) struct Schedulers {
    saturated: Streak,
    /// Run queues are long, and no shorter than in the last sample; and their length at first.
    queueing: (Streak, usize),
    last_queue: usize,
    /// Busier than they would be with those that were removed.
    missed: Streak,
    uneven: Streak,
    idle: Streak,
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

fn busiest(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

/// The coefficient of variation. Below the idle threshold that takes the mean's place, since 1 %
/// beside 2 % is no imbalance.
fn variation(values: &[f64], config: &Config) -> f64 {
    let middle = mean(values);
    let squares: Vec<_> = values.iter().map(|value| (value - middle).powi(2)).collect();
    mean(&squares).sqrt() / middle.max(config.idle)
}

/// Moves each actor, the busiest first, to the emptiest scheduler, if that narrows their gap.
fn even_out(loads: &mut [f64], movable: &[Portion]) -> Vec<(u64, usize, usize)> {
    let mut moves = Vec::new();
    for &Portion { actor, scheduler: from, share } in movable {
        let to = (0..loads.len()).min_by(|&a, &b| loads[a].total_cmp(&loads[b])).unwrap_or(from);
        if moves.len() < MOVES_MAX
            && loads.get(from).is_some_and(|load| load - loads[to] > 1.25 * share)
        {
            (loads[from], loads[to]) = (loads[from] - share, loads[to] + share);
            moves.push((actor, from, to));
        }
    }
    moves
}

impl Schedulers {
    /// Whether run queues have been long and growing.
    pub(in crate::architect) fn is_queueing(&self, config: &Config) -> Option<Signal> {
        self.queueing.0.sustained(config.move_after).filter(|_| self.last_queue > self.queueing.1)
    }

    fn add(&self, now: &Snapshot, config: &Config) -> Option<Plan<Change>> {
        let from = now.utilisations.len();
        let load = mean(&now.utilisations).max(now.latest);
        let queueing = self.is_queueing(config);
        let missed = self.missed.sustained(Duration::ZERO);
        let signal = queueing.or(missed).or(self.saturated.sustained(config.sustain))?;
        let wanted = ((from as f64 * load / AIM).ceil() as usize).max(now.at_start);
        let count = wanted.min(now.max).max(from + 1);
        let mut loads = now.utilisations.clone();
        loads.resize(count, 0.0);
        let moves = even_out(&mut loads, &now.movable);
        let cause = match queueing {
            Some(_) => format!("{} actors wait for a turn, and their number grows", now.run_queue),
            None => {
                format!("they have been {} busy for {} s", percent(load), signal.held.as_secs())
            }
        };
        let text = format!("go from {from} to {count} schedulers: {cause}");
        let proposal = Proposal::new(Action::AddSchedulers, "schedulers", signal, text)
            .seeing([
                ("schedulers", from as f64),
                ("run_queue", now.run_queue as f64),
                ("messages_per_second", now.messages_per_second),
            ])
            .guarded([Guard::at_most("the number of threads", count, now.max)])
            .predicting([("schedulers", count as f64)])
            .expecting(Benefit::less("utilisation", load, load * from as f64 / count as f64));
        Some((proposal, Some(Change { count, moves })))
    }

    fn rebalance(&self, now: &Snapshot, config: &Config) -> Option<Plan<Change>> {
        let signal = self.uneven.sustained(config.move_after)?;
        let mut loads = now.utilisations.clone();
        let moves = even_out(&mut loads, &now.movable);
        let text = format!(
            "move {} actors between schedulers: the busiest is {} busy, and the mean is {}",
            moves.len(),
            percent(busiest(&now.utilisations)),
            percent(mean(&now.utilisations)),
        );
        let before = variation(&now.utilisations, config);
        let after = variation(&loads, config);
        let proposal = Proposal::new(Action::RebalanceActors, "schedulers", signal, text)
            .seeing([
                ("busiest_utilisation", busiest(&now.utilisations)),
                ("movable_actors", now.movable.len() as f64),
            ])
            .predicting([("busiest_utilisation", busiest(&loads))])
            .expecting(Benefit::less("variation", before, after).by_at_least(0.2));
        Some((proposal, Some(Change { count: loads.len(), moves })))
    }

    fn remove(&self, now: &Snapshot, config: &Config) -> Option<Plan<Change>> {
        let signal = self.idle.sustained(config.sustain)?;
        let from = now.utilisations.len();
        let load = mean(&now.utilisations);
        let min = match config.schedulers_min {
            0 => now.at_start.div_ceil(2),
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
            .seeing([("utilisation", load)])
            .guarded([Guard::AtMost { what: "their utilisation", value: after, limit: AIM }])
            .predicting([("utilisation", after)])
            .expecting(Benefit::less("schedulers", from as f64, count as f64));
        Some((proposal, Some(Change { count, moves: Vec::new() })))
    }

    fn review_addition(trial: &Trial<Change>, now: &Snapshot, config: &Config) -> Finding<Change> {
        let from = trial.proposal.evidence["schedulers"] as usize;
        let old = &now.utilisations[..from.min(now.utilisations.len())];
        let load = mean(&now.utilisations);
        // Threads beyond the cores are busy too, but get no more done.
        let rate = trial.proposal.evidence["messages_per_second"];
        let rates = Benefit::more("", rate, rate * trial.change.count as f64 / from as f64);
        let does_more = rates.share_reached(now.messages_per_second) >= REACHED_MIN;
        // Those that the node began with return well before the others are saturated.
        let is_return = trial.change.count <= now.at_start;
        let is_relieved = match is_return {
            true => trial.benefit.share_reached(mean(old)) >= REACHED_MIN,
            false => mean(old) < config.saturation,
        };
        let finding = if does_more || is_relieved {
            trial.helped(load)
        } else if is_return {
            let reason = "they take no load off the others, but stay: the node began with them";
            trial.failed(load, reason, None, RETURN_HOLD)
        } else {
            let undo = trial.change.undone(from.max(now.at_start));
            trial.failed(load, "no more messages were handled", Some(undo), FIRST_HOLD)
        };
        finding.seeing(figures([("messages_per_second", now.messages_per_second)]))
    }
}

impl Rule for Schedulers {
    type Snapshot = Snapshot;
    type Change = Change;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        let Snapshot { utilisations, latest, run_queue, .. } = snapshot;
        let is_uneven = variation(utilisations, config) >= config.imbalance;
        self.saturated.note(*latest > config.saturation, now);
        self.missed.note_strictly(utilisations.len() < snapshot.at_start && *latest > AIM, now);
        self.uneven.note(is_uneven && busiest(utilisations) > config.idle, now);
        self.idle.note(
            mean(utilisations) < config.idle
                && (!is_uneven || busiest(utilisations) <= config.idle),
            now,
        );

        let is_long = *run_queue >= config.run_queue * utilisations.len();
        if self.queueing.0.is_broken() {
            self.queueing.1 = *run_queue;
        }
        self.queueing.0.note(is_long && *run_queue * 10 >= self.last_queue * 9, now);
        self.last_queue = *run_queue;
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<Change>> {
        [Self::add, Self::rebalance, Self::remove]
            .iter()
            .filter_map(|rule| rule(self, snapshot, config))
            .collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Change>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Change>> {
        let action = trial.proposal.action;
        let load = mean(&now.utilisations);
        let is_missed = action == Action::RemoveSchedulers && !self.missed.is_broken();
        if trial.age.as_secs() <= SMOOTHED_OVER as u64 && !is_missed {
            return None;
        }
        (self.saturated, self.uneven, self.idle, self.queueing.0) = Default::default();
        Some(match action {
            Action::AddSchedulers => Self::review_addition(trial, now, config),
            Action::RemoveSchedulers if is_missed => {
                let undo = trial.change.undone(trial.benefit.before as usize);
                let reason = format!("those that were left became {} busy", percent(now.latest));
                trial.failed(now.utilisations.len() as f64, reason, Some(undo), config.sustain)
            }
            Action::RemoveSchedulers => {
                trial.helped(now.utilisations.len() as f64).seeing(figures([("utilisation", load)]))
            }
            // The coefficient does not depend on the height of the load.
            _ => match variation(&now.utilisations, config) {
                after if trial.benefit.share_reached(after) >= REACHED_MIN => trial.helped(after),
                after => {
                    let undo = trial.change.undone(trial.change.count);
                    trial.failed(
                        after,
                        "the schedulers are as uneven as before",
                        Some(undo),
                        FIRST_HOLD,
                    )
                }
            },
        })
    }
}
