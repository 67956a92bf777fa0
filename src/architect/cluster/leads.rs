//! The rules that move leads off nodes with too much work or too many actors, and let them return.

use std::cmp::Reverse;

use tokio::time::Instant;

use super::{
    roster_change::{EFFECT_TIMEOUT, FIRST_COOLDOWN, RosterChange, SETTLE_TIME},
    sample::ClusterSample,
    smoothing::WorkSmoother,
};
use crate::{
    architect::{
        Action, Config,
        condition::ConditionTrackers,
        node_load::{LISTED_MAX, NodeLoad},
        proposal::{Benefit, Candidate, LoadSignal, Proposal, SafetyCheck, mean, percent},
        rule::{Review, Rule, Trial},
    },
    collections::VecMap,
    ids::{NodeName, ShardId},
};

/// A node with more than this times the mean load gives some away. With the noise of the measure,
/// that keeps it within 1.25 times.
const EXCESS: f64 = 1.15;

/// A node that has more than its share, but keeps up, gives some away only after this many times
/// `move_after`.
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
    fn of_node(self, node: &NodeLoad) -> f64 {
        self.on(node, if self == Self::Work { node.work } else { node.actors })
    }

    fn on(self, node: &NodeLoad, amount: u32) -> f64 {
        if self == Self::Work { node.share(amount) } else { amount.into() }
    }

    fn shards(self, node: &NodeLoad) -> &[(ShardId, u32)] {
        if self == Self::Work { &node.hot } else { &node.full }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct LeadMove {
    pub(crate) change: RosterChange,
    shard: ShardId,
    pin_before: Option<NodeName>,
    /// `None` for a return to the ring's choice.
    relief: Option<Relief>,
}

/// What a move is to even out.
#[derive(Debug, Clone)]
struct Relief {
    measure: Measure,
    from: NodeName,
    to: NodeName,
    /// Of the two nodes' loads.
    sum_before: f64,
}

#[derive(Default)]
pub(crate) struct LeadsRule {
    smoother: WorkSmoother,
    /// The last sample, with longer means.
    smoothed: ClusterSample,
    pressed: ConditionTrackers<NodeName>,
    uneven: ConditionTrackers<NodeName>,
    crowded: ConditionTrackers<NodeName>,
    /// The node, and its key that no move can help.
    too_hot: ConditionTrackers<(NodeName, String)>,
    /// Pinned shards that have no work to speak of.
    quiet: ConditionTrackers<ShardId>,
}

/// The move that leaves the busier of source and target with the least.
fn relieve(
    measure: Measure,
    from: &NodeName,
    signal: LoadSignal,
    cluster: &ClusterSample,
    config: &Config,
) -> Option<Candidate<LeadMove>> {
    let source = cluster.nodes.get(from)?;
    let before = measure.of_node(source);
    let mut best = None;
    let mut best_score = f64::INFINITY;
    for &(shard, amount) in measure.shards(source) {
        let led = cluster.shard(shard).filter(|it| it.leader.as_ref() == Some(from));
        let Some(replicas) = led else { continue };
        let targets =
            cluster.leaders().filter(|(to, it)| *to != from && it.load() < config.saturation);
        for (to, target) in targets {
            let left = before - measure.on(source, amount);
            let peak = left.max(measure.of_node(target) + measure.on(target, amount));
            // A lead that goes to a replica needs no copy.
            let cost = if replicas.voters.contains(to) { 0.0 } else { before * GAIN_MIN };
            let score = peak + cost + measure.of_node(target) * 1e-3;
            if score < best_score {
                best_score = score;
                best = Some((peak, shard, to));
            }
        }
    }
    // A pin replaces the replica that is least missed, so it costs no spread.
    let (peak, shard, to) = best?;
    let target = &cluster.nodes[to];

    let (figure, cause) = match measure {
        Measure::Work => {
            let mean = percent(mean(cluster.leaders().map(|(_, it)| it.load())));
            ("busiest_load", format!("{from} is {} busy, and the mean is {mean}", percent(before)))
        }
        Measure::Actors => ("most_actors", format!("{from} has {before} actors")),
    };
    let benefit = Benefit::less(figure, before, peak).by_at_least(GAIN_MIN);
    // The best of several useless moves changes with every sample.
    let name = if benefit.is_enough() { shard.to_string() } else { from.to_string() };
    let text = format!("move the lead of shard {shard} from {from} to {to}: {cause}");
    let proposal = Proposal::new(Action::MoveLead, name, signal, text)
        .seeing(&[("target_load", measure.of_node(target))])
        .requiring(cluster.move_safety(cluster.shard(shard)?, config))
        .requiring(SafetyCheck::at_most(
            "the target's share of memory in use",
            target.memory_share(),
            config.memory,
        ))
        .expecting(benefit);
    let sum_before = before + measure.of_node(target);
    let relief = Some(Relief { measure, from: from.clone(), to: to.clone(), sum_before });
    let change = RosterChange::Pin(shard, Some(to.clone()));
    let pin_before = cluster.pins.get(&shard).cloned();
    Some(proposal.by(LeadMove { change, shard, pin_before, relief }))
}

impl LeadsRule {
    fn return_lead(&self, cluster: &ClusterSample, config: &Config) -> Option<Candidate<LeadMove>> {
        let is_calm = cluster
            .nodes
            .values()
            .all(|it| !it.is_pressed && it.actors as usize <= config.actors / 2);
        let (&shard, signal) =
            self.quiet.sustained(config.return_after).next().filter(|_| is_calm)?;
        let text =
            format!("return the lead of shard {shard} to the ring's choice: it has gone quiet");
        let pins = cluster.pins.len() as f64;
        let proposal = Proposal::new(Action::ReturnLead, shard, signal, text)
            .seeing(&[("quiet_seconds", signal.held.as_secs_f64())])
            .requiring(cluster.move_safety(cluster.shard(shard)?, config))
            .expecting(Benefit::less("moved_leads", pins, pins - 1.0));
        let change = RosterChange::Pin(shard, None);
        let pin_before = cluster.pins.get(&shard).cloned();
        Some(proposal.by(LeadMove { change, shard, pin_before, relief: None }))
    }
}

impl Rule for LeadsRule {
    type Sample = ClusterSample;
    type Change = LeadMove;

    fn observe(&mut self, cluster: &ClusterSample, config: &Config, now: Instant) {
        self.smoothed = self.smoother.smooth(cluster);
        let cluster = &self.smoothed;
        let running = || cluster.nodes.iter().filter(|(_, it)| it.wedged_seconds == 0);
        let those = |holds: &dyn Fn(&NodeLoad) -> bool| {
            Vec::from_iter(running().filter(|(_, it)| holds(it)).map(|(node, _)| node.clone()))
        };
        let fair = (mean(cluster.leaders().map(|(_, it)| it.load())) * EXCESS).max(config.idle);
        self.pressed.record(those(&|it| it.is_pressed), now);
        self.uneven.record(those(&|it| it.load() > fair), now);
        self.crowded.record(those(&|it| it.actors as usize > config.actors), now);
        let too_hot = running().filter_map(|(node, it)| {
            let (key, work) = it.hot_key.as_ref()?;
            let fills_a_scheduler = f64::from(*work) / 100.0 >= config.saturation;
            (fills_a_scheduler || it.share(*work) > fair).then(|| (node.clone(), key.clone()))
        });
        self.too_hot.record(too_hot.collect(), now);

        let is_quiet = |shard: &&ShardId| {
            let leader =
                cluster.shard(**shard).and_then(|it| cluster.nodes.get(it.leader.as_ref()?));
            leader.is_some_and(|it| {
                it.hot.len() < LISTED_MAX && it.hot.iter().all(|(hot, _)| hot != *shard)
            })
        };
        self.quiet.record(cluster.pins.keys().filter(is_quiet).copied().collect(), now);
    }

    fn propose(&self, _: &ClusterSample, config: &Config) -> Vec<Candidate<LeadMove>> {
        let cluster = &self.smoothed;
        let named =
            self.too_hot.sustained(config.move_after).filter_map(|((node, key), signal)| {
                let &(_, work) = cluster.nodes.get(node)?.hot_key.as_ref()?;
                let work = f64::from(work) / 100.0;
                let text = format!(
                    "spread the load of {key:?} over several keys: its one actor takes {} of a \
                 scheduler on {node}, and no move can split that",
                    percent(work)
                );
                let proposal = Proposal::new(Action::NameHotKey, key, signal, text);
                Some(proposal.seeing(&[("schedulers_used", work)]).into_advice())
            });
        let unhurried = self.uneven.sustained(config.move_after * UNHURRIED_FACTOR);
        // The busiest first, and each once.
        let mut busy = VecMap::new();
        for (node, signal) in self.pressed.sustained(config.move_after).chain(unhurried) {
            let work = cluster.nodes.get(node).map(|it| it.work);
            busy.entry((Reverse(work), node)).or_insert((node, signal));
        }
        let busy = busy.into_values().map(|it| (Measure::Work, it));
        let crowded = self.crowded.sustained(config.move_after).map(|it| (Measure::Actors, it));
        let moves = busy.chain(crowded).filter_map(|(measure, (node, signal))| {
            relieve(measure, node, signal, cluster, config)
        });
        named.chain(moves).chain(self.return_lead(cluster, config)).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<LeadMove>,
        _: &ClusterSample,
        config: &Config,
    ) -> Review<LeadMove> {
        let cluster = &self.smoothed;
        let LeadMove { shard, pin_before, relief, .. } = trial.change.clone();
        let leader = cluster.shard(shard).and_then(|it| it.leader.as_ref());
        let Some(Relief { measure, from, to, sum_before }) = relief else {
            let has_returned = trial
                .has_settled(leader.is_some() && !cluster.pins.contains_key(&shard), SETTLE_TIME);
            let pins = cluster.pins.len() as f64;
            return trial.helps_if(has_returned, pins, "the lead did not return", None);
        };
        let undo =
            LeadMove { change: RosterChange::Pin(shard, pin_before), ..trial.change.clone() };
        let load_of = |node| cluster.nodes.get(node).map(|it| measure.of_node(it));
        let loads = load_of(&from).zip(load_of(&to));
        let Some((source, target)) =
            loads.filter(|_| trial.has_settled(leader == Some(&to), SETTLE_TIME))
        else {
            let is_hopeless = trial.age >= EFFECT_TIMEOUT || loads.is_none();
            return is_hopeless.then(|| {
                trial.failed(f64::NAN, "the lead did not move", Some(undo), FIRST_COOLDOWN)
            });
        };
        // As if both together had as much as before.
        let scaled = source.max(target) * (sum_before / (source + target)).min(1e9);
        let is_over = measure == Measure::Work && source.max(target) < config.idle;
        if is_over || trial.benefit.share_reached(scaled) >= 0.25 {
            return Some(trial.helped(if is_over { source.max(target) } else { scaled }));
        }
        // Callers that were held up send more at first, and the measure has its noise.
        let is_sure = trial.has_settled(true, SETTLE_TIME * 2);
        is_sure.then(|| {
            trial.failed(
                scaled,
                "the two nodes are as uneven as before",
                Some(undo),
                FIRST_COOLDOWN,
            )
        })
    }
}
