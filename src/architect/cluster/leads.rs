//! The rules that move leads off nodes with too much work or too many actors, and let them return.

use tokio::time::Instant;

use super::{
    Amendment, FIRST_HOLD, PATIENCE, SETTLE, Snapshot, mean,
    steady::Steady,
    summary::{LISTED_MAX, Summary},
};
use crate::{
    architect::{
        Action, Config,
        gate::{Benefit, Guard, Proposal, Signal, percent},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streaks,
    },
    ids::{NodeName, ShardId},
};

/// A node with more than this times the mean load gives some away. With the noise of the measure,
/// that keeps it within 1.25 times.
const EXCESS: f64 = 1.15;

/// A node that keeps up must be so for this many times `move_after`.
const UNHURRIED_FACTOR: u32 = 3;

/// A move must lower the busier node's load by this share, or it is not worth a pause. So a shard
/// that is too hot for any node stays where it is.
const GAIN_MIN: f64 = 0.05;

/// What is evened out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Measure {
    Work,
    Actors,
}

impl Measure {
    fn of_node(self, node: &Summary) -> f64 {
        self.on(node, if self == Self::Work { node.work } else { node.actors })
    }

    fn on(self, node: &Summary, amount: u32) -> f64 {
        if self == Self::Work { node.share(amount) } else { amount.into() }
    }

    fn shards(self, node: &Summary) -> &[(ShardId, u32)] {
        if self == Self::Work { &node.hot } else { &node.full }
    }
}

#[derive(Debug, Clone)]
pub(in crate::architect) struct Move {
    pub(in crate::architect) amendment: Amendment,
    shard: ShardId,
    pin_before: Option<NodeName>,
    /// The measure, the source, the target, and the sum of their loads before. `None` for a return.
    relief: Option<(Measure, NodeName, NodeName, f64)>,
}

#[derive(Default)]
pub(in crate::architect) struct Leads {
    steady: Steady,
    /// The last snapshot, with longer means.
    smoothed: Snapshot,
    pressed: Streaks<NodeName>,
    uneven: Streaks<NodeName>,
    crowded: Streaks<NodeName>,
    /// The node, and its key that no move can help.
    too_hot: Streaks<(NodeName, String)>,
    quiet: Streaks<ShardId>,
}

/// The move that leaves the busier of source and target with the least.
fn relieve(
    measure: Measure,
    from: &NodeName,
    signal: Signal,
    now: &Snapshot,
    config: &Config,
) -> Option<Plan<Move>> {
    let source = now.nodes.get(from)?;
    let before = measure.of_node(source);
    let led = measure.shards(source).iter().filter_map(|&(id, amount)| {
        Some((id, amount, now.shard(id).filter(|shard| shard.leader.as_ref() == Some(from))?))
    });
    let moves = led.flat_map(|(id, amount, shard)| {
        let targets = now.leaders().filter(|(to, it)| *to != from && it.load() < config.saturation);
        targets.map(move |(to, target)| {
            let left = before - measure.on(source, amount);
            let peak = left.max(measure.of_node(target) + measure.on(target, amount));
            // A lead that goes to a replica needs no copy.
            let cost = if shard.voters.contains(to) { 0.0 } else { before * GAIN_MIN };
            (peak + cost + measure.of_node(target) * 1e-3, peak, id, shard, to, target)
        })
    });
    // A pin replaces the replica that is least missed, so it costs no spread.
    let (_, peak, shard, replicas, to, target) =
        moves.min_by(|one, other| one.0.total_cmp(&other.0))?;

    let (figure, cause) = match measure {
        Measure::Work => {
            let mean = percent(mean(now.leaders().map(|(_, it)| it.load())));
            ("busiest_load", format!("{from} is {} busy, and the mean is {mean}", percent(before)))
        }
        Measure::Actors => ("most_actors", format!("{from} has {before} actors")),
    };
    let benefit = Benefit::less(figure, before, peak).by_at_least(GAIN_MIN);
    // The best of several useless moves changes with every sample.
    let name = if benefit.is_enough() { shard.to_string() } else { from.to_string() };
    let text = format!("move the lead of shard {shard} from {from} to {to}: {cause}");
    let proposal = Proposal::new(Action::MoveLead, name, signal, text)
        .seeing([("target_load", measure.of_node(target))])
        .guarded(now.guards(replicas, config))
        .guarded([Guard::AtMost {
            what: "the target's share of memory in use",
            value: target.memory_share(),
            limit: config.memory,
        }])
        .expecting(benefit);
    let relief = Some((measure, from.clone(), to.clone(), before + measure.of_node(target)));
    let amendment = Amendment::Pin(shard, Some(to.clone()));
    let pin_before = now.pins.get(&shard).cloned();
    Some((proposal, Some(Move { amendment, shard, pin_before, relief })))
}

impl Leads {
    fn returns(&self, now: &Snapshot, config: &Config) -> Option<Plan<Move>> {
        let is_calm =
            now.nodes.values().all(|it| !it.is_pressed && it.actors as usize <= config.actors / 2);
        let (&shard, signal) =
            self.quiet.sustained(config.return_after).next().filter(|_| is_calm)?;
        let text =
            format!("return the lead of shard {shard} to the ring's choice: it has gone quiet");
        let pins = now.pins.len() as f64;
        let proposal = Proposal::new(Action::ReturnLead, shard, signal, text)
            .seeing([("quiet_seconds", signal.held.as_secs_f64())])
            .guarded(now.guards(now.shard(shard)?, config))
            .expecting(Benefit::less("moved_leads", pins, pins - 1.0));
        let amendment = Amendment::Pin(shard, None);
        let pin_before = now.pins.get(&shard).cloned();
        Some((proposal, Some(Move { amendment, shard, pin_before, relief: None })))
    }
}

impl Rule for Leads {
    type Snapshot = Snapshot;
    type Change = Move;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        self.smoothed = self.steady.smooth(snapshot);
        let snapshot = &self.smoothed;
        let running = || snapshot.nodes.iter().filter(|(_, it)| it.wedged_seconds == 0);
        let those = |holds: &dyn Fn(&Summary) -> bool| {
            Vec::from_iter(running().filter(|(_, it)| holds(it)).map(|(node, _)| node.clone()))
        };
        let fair = (mean(snapshot.leaders().map(|(_, it)| it.load())) * EXCESS).max(config.idle);
        self.pressed.note(those(&|it| it.is_pressed), now);
        self.uneven.note(those(&|it| it.load() > fair), now);
        self.crowded.note(those(&|it| it.actors as usize > config.actors), now);
        let too_hot = running().filter_map(|(node, it)| {
            let (key, work) = it.hot_key.as_ref()?;
            let fills_a_scheduler = f64::from(*work) / 100.0 >= config.saturation;
            (fills_a_scheduler || it.share(*work) > fair).then(|| (node.clone(), key.clone()))
        });
        self.too_hot.note(too_hot, now);

        let is_quiet = |shard: &&ShardId| {
            let leader =
                snapshot.shard(**shard).and_then(|it| snapshot.nodes.get(it.leader.as_ref()?));
            leader.is_some_and(|it| {
                it.hot.len() < LISTED_MAX && it.hot.iter().all(|(hot, _)| hot != *shard)
            })
        };
        self.quiet.note(snapshot.pins.keys().filter(is_quiet).copied(), now);
    }

    fn propose(&self, _: &Snapshot, config: &Config) -> Vec<Plan<Move>> {
        let now = &self.smoothed;
        let named = self.too_hot.sustained(config.move_after).filter_map(|((node, key), signal)| {
            let work = f64::from(now.nodes.get(node)?.hot_key.as_ref()?.1) / 100.0;
            let text = format!(
                "spread the load of {key:?} over several keys: its one actor takes {} of a scheduler on {node}, and no move can split that",
                percent(work)
            );
            Some((Proposal::new(Action::NameHotKey, key, signal, text).seeing([("schedulers_used", work)]), None))
        });
        let unhurried = self.uneven.sustained(config.move_after * UNHURRIED_FACTOR);
        let mut busy: Vec<_> = self.pressed.sustained(config.move_after).chain(unhurried).collect();
        busy.sort_by_key(|(node, _)| {
            (std::cmp::Reverse(now.nodes.get(*node).map(|it| it.work)), *node)
        });
        busy.dedup_by_key(|(node, _)| *node);
        let busy = busy.into_iter().map(|it| (Measure::Work, it));
        let crowded = self.crowded.sustained(config.move_after).map(|it| (Measure::Actors, it));
        let moves = busy
            .chain(crowded)
            .filter_map(|(measure, (node, signal))| relieve(measure, node, signal, now, config));
        named.chain(moves).chain(self.returns(now, config)).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Move>,
        _: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Move>> {
        let now = &self.smoothed;
        let Move { shard, pin_before, relief, .. } = trial.change.clone();
        let leader = now.shard(shard).and_then(|it| it.leader.as_ref());
        let Some((measure, from, to, sum_before)) = relief else {
            let has_returned =
                trial.has_settled(leader.is_some() && !now.pins.contains_key(&shard), SETTLE);
            let pins = now.pins.len() as f64;
            return match has_returned {
                true => Some(trial.helped(pins)),
                false => (trial.age >= PATIENCE)
                    .then(|| trial.failed(pins, "the lead did not return", None, FIRST_HOLD)),
            };
        };
        let undo = Move { amendment: Amendment::Pin(shard, pin_before), ..trial.change.clone() };
        let loads = now
            .nodes
            .get(&from)
            .zip(now.nodes.get(&to))
            .map(|(from, to)| [from, to].map(|it| measure.of_node(it)));
        let Some([source, target]) =
            loads.filter(|_| trial.has_settled(leader == Some(&to), SETTLE))
        else {
            let is_hopeless = trial.age >= PATIENCE || loads.is_none();
            return is_hopeless
                .then(|| trial.failed(f64::NAN, "the lead did not move", Some(undo), FIRST_HOLD));
        };
        // As if both together had as much as before.
        let scaled = source.max(target) * (sum_before / (source + target)).min(1e9);
        let is_over = measure == Measure::Work && source.max(target) < config.idle;
        if is_over || trial.benefit.share_reached(scaled) >= 0.25 {
            return Some(trial.helped(if is_over { source.max(target) } else { scaled }));
        }
        // Callers that were held up send more at first, and the measure has its noise.
        let is_sure = trial.has_settled(true, SETTLE * 2);
        is_sure.then(|| {
            trial.failed(scaled, "the two nodes are as uneven as before", Some(undo), FIRST_HOLD)
        })
    }
}
