//! The rules that work out how many nodes the cluster should have, and add or remove one.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{
    bottleneck::{BOTTLENECKS, Bottleneck, Forecast},
    roster_change::SETTLE_TIME,
    sample::ClusterSample,
};
use crate::{
    architect::{
        Action, Config,
        condition::ConditionTracker,
        node_load::NodeLoad,
        proposal::{Benefit, Candidate, LoadSignal, Proposal, SafetyCheck, mean, percent},
        rule::{Review, Rule, Trial},
    },
    codec::units::duration,
    collections::VecSet,
    ids::NodeName,
};

/// How long a change in the number of nodes is given to show, unless `sustain` is shorter.
const EFFECT_AFTER: Duration = Duration::from_secs(60);

/// The share of the predicted fall in latency that must show.
const REACHED_MIN: f64 = 0.5;

/// After a removal that overloaded the others, no node goes for this many times `sustain`. That is
/// well beyond the time in which one is added again and found idle.
const REMOVAL_COOLDOWN_FACTOR: u32 = 12;

/// Cooldowns go by target, and one on a node's name would not outlast that node.
const TARGET: &str = "cluster";

fn total_load(cluster: &ClusterSample) -> f64 {
    cluster.leaders().map(|(_, it)| it.load()).sum()
}

fn keeps_spread(node: &NodeName, cluster: &ClusterSample) -> bool {
    let places = |without: Option<&NodeName>| {
        let mut regions = VecSet::new();
        let mut zones = VecSet::new();
        for site in cluster.sites.iter().filter(|site| Some(&site.name) != without) {
            regions.insert(&site.region);
            zones.insert((&site.region, &site.zone));
        }
        (regions.len().min(cluster.replicas), zones.len().min(cluster.replicas))
    };
    places(Some(node)) == places(None)
}

/// What must hold for any drain of `node`, whatever the load.
fn drain_safety(node: &NodeName, cluster: &ClusterSample) -> SafetyCheck {
    let short = cluster.shards.iter().filter(|shard| {
        shard.voters.iter().filter(|voter| cluster.nodes.contains_key(*voter)).count()
            < cluster.replicas
    });
    let count = cluster.nodes.len();
    let absent = cluster.members.len() - count;
    let left = count.saturating_sub(1);
    SafetyCheck::count_at_most("the members that are down or leaving", absent, 0)
        .and(SafetyCheck::count_at_most("the shards that lack a live replica", short.count(), 0))
        .and(SafetyCheck::count_at_least("the number of nodes", left, cluster.nodes_min))
        .and(SafetyCheck::spread(keeps_spread(node, cluster)))
}

/// Why a newcomer that has not helped cannot be given back.
fn must_stay(node: &NodeName, cluster: &ClusterSample) -> Option<String> {
    if cluster.ordered.as_ref() != Some(node) {
        return Some("it is not the node that was ordered".into());
    }
    if !cluster.removable.as_ref().is_some_and(|it| it.contains(node)) {
        return Some("the provisioner may not remove it".into());
    }
    drain_safety(node, cluster).violation
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum NodeChange {
    /// Add a node to these members.
    Add { bottleneck: Bottleneck, members: BTreeSet<NodeName> },
    /// Wait for the node that another architect has added to these members.
    Await(BTreeSet<NodeName>),
    /// Drain it, and give it back.
    Remove(NodeName),
    /// End its drain.
    Keep(NodeName),
    /// Give back the node that was last asked for, which has not joined.
    Abandon,
}

#[derive(Default)]
pub(crate) struct NodeCountRule {
    bottlenecks: [ConditionTracker; BOTTLENECKS.len()],
    idle: ConditionTracker,
    /// The members at the time when those conditions were tracked.
    members: BTreeSet<NodeName>,
}

impl NodeCountRule {
    /// The number of nodes that the cluster should have.
    pub(crate) fn desired(&self, cluster: &ClusterSample, config: &Config) -> usize {
        // A member that is down still counts, or a crash would ask for a smaller cluster.
        let present = cluster.sites.len().max(cluster.nodes_min);
        let helpful = self.sustained(cluster, config).filter(|(.., it)| it.benefit.is_enough());
        let is_safe = |it: Candidate<NodeChange>| it.proposal.safety.violation.is_none();
        match helpful.map(|(.., it)| it.nodes_needed.max(cluster.nodes.len() + 1)).max() {
            Some(wanted) => wanted.min(config.nodes_max).max(present),
            None if self.remove(cluster, config).is_some_and(is_safe) => present - 1,
            None => present,
        }
    }

    /// Makes a decision of this architect out of what the roster records: that `node` is being
    /// added to `members`, or else removed.
    pub(crate) fn inherit(
        node: &NodeName,
        members: Option<&BTreeSet<NodeName>>,
        cluster: &ClusterSample,
    ) -> (Proposal, NodeChange) {
        let (action, verb, benefit, change) = match members {
            Some(members) => {
                let count = members.len() as f64;
                let benefit = Benefit::more("nodes", count, count + 1.0);
                (Action::AddNode, "adding", benefit, NodeChange::Await(members.clone()))
            }
            None => {
                let left = cluster.members.iter().filter(|it| *it != node).count() as f64;
                let benefit = Benefit::less("nodes", left + 1.0, left);
                (Action::RemoveNode, "removing", benefit, NodeChange::Remove(node.clone()))
            }
        };
        let text = format!("finish {verb} {node}: that was decided before, and is not over");
        (Proposal::new(action, TARGET, LoadSignal::default(), text).expecting(benefit), change)
    }

    fn sustained(
        &self,
        cluster: &ClusterSample,
        config: &Config,
    ) -> impl Iterator<Item = (Bottleneck, LoadSignal, Forecast)> {
        BOTTLENECKS.into_iter().zip(&self.bottlenecks).filter_map(move |(bottleneck, tracker)| {
            // The node has already waited, and memory does not.
            let needed =
                if bottleneck == Bottleneck::Memory { config.move_after } else { config.sustain };
            Some((bottleneck, tracker.sustained(needed)?, bottleneck.forecast(cluster, config)))
        })
    }

    fn add(&self, cluster: &ClusterSample, config: &Config) -> Option<Candidate<NodeChange>> {
        let (bottleneck, signal, Forecast { cause, benefit, .. }) =
            self.sustained(cluster, config).min_by_key(|(.., it)| !it.benefit.is_enough())?;
        let count = cluster.nodes.len();
        let desired = self.desired(cluster, config);
        let text = format!("add a node to the {count} there are: {cause}");
        let members = cluster.members.clone();
        let safety =
            SafetyCheck::count_at_most("the number of nodes", members.len() + 1, config.nodes_max);
        let proposal = Proposal::new(Action::AddNode, TARGET, signal, text)
            .seeing(&[("nodes", count as f64), ("total_load", total_load(cluster))])
            .requiring(safety)
            .predicting(&[("nodes", count as f64 + 1.0), ("desired_nodes", desired as f64)])
            .expecting(benefit);
        let change = cluster.removable.is_some().then_some(NodeChange::Add { bottleneck, members });
        Some(Candidate { proposal, change })
    }

    fn remove(&self, cluster: &ClusterSample, config: &Config) -> Option<Candidate<NodeChange>> {
        let signal = self.idle.sustained(config.sustain)?;
        let count = cluster.nodes.len();
        let may_lead = |node: &NodeName| cluster.leaders().any(|(it, _)| it == node);
        let candidates = cluster
            .nodes
            .keys()
            .filter(|node| cluster.removable.as_ref().is_none_or(|it| it.contains(*node)));
        // Names that end in a number go from the highest.
        let node = candidates.filter(|_| count > cluster.nodes_min).max_by_key(|node| {
            (keeps_spread(node, cluster), !may_lead(node), node.as_str().len(), *node)
        })?;
        let after = |bottleneck: Bottleneck| {
            let sharers = bottleneck.sharers(cluster);
            let left = sharers.iter().filter(|(it, _)| *it != node).count();
            bottleneck.figure(cluster) * sharers.len() as f64 / left as f64
        };
        let safety = BOTTLENECKS.into_iter().filter_map(|it| it.leaves_room(after(it), config));
        let load = Bottleneck::Utilisation.figure(cluster);
        let text = format!(
            "drain and remove {node}: the nodes have been {} busy for {} s",
            percent(load),
            signal.held.as_secs()
        );
        let proposal = Proposal::new(Action::RemoveNode, TARGET, signal, text)
            .seeing(&[("mean_utilisation", load)])
            .requiring(safety.fold(drain_safety(node, cluster), SafetyCheck::and))
            .predicting(&[("mean_utilisation", after(Bottleneck::Utilisation))])
            .expecting(Benefit::less("nodes", count as f64, count as f64 - 1.0));
        let change = cluster.removable.is_some().then(|| NodeChange::Remove(node.clone()));
        Some(Candidate { proposal, change })
    }

    fn judge(
        &self,
        trial: &mut Trial<NodeChange>,
        cluster: &ClusterSample,
        config: &Config,
    ) -> Review<NodeChange> {
        let settle = config.sustain.clamp(SETTLE_TIME * 2, EFFECT_AFTER);
        let cooldown = config.sustain;
        let is_late = || format!("it took over {}", duration::format(config.provision_timeout));
        let failure = cluster
            .provision_error
            .clone()
            .or((trial.age >= config.provision_timeout).then(is_late));
        let ordered = cluster.ordered.as_ref().filter(|node| cluster.members.contains(*node));
        // The provisioner may have chosen another name, so any new member may be its node.
        let newcomer = |before: &BTreeSet<NodeName>| {
            ordered.or(cluster.members.iter().find(|node| !before.contains(*node)))
        };
        match trial.change.clone() {
            // While this trial lasts, its architect would not take that removal over.
            NodeChange::Add { .. } | NodeChange::Await(_) if let Some(node) = &cluster.removing => {
                let reason = format!("another architect has since decided to remove {node}");
                Some(trial.failed(f64::NAN, &reason, None, cooldown))
            }
            NodeChange::Add { members, .. } | NodeChange::Await(members)
                if newcomer(&members).is_none() =>
            {
                let reason = format!("no node joined: {}", failure?);
                Some(trial.failed(f64::NAN, &reason, Some(NodeChange::Abandon), cooldown))
            }
            NodeChange::Await(_) => Some(trial.helped(cluster.members.len() as f64)),
            NodeChange::Add { bottleneck, members } => {
                let node = newcomer(&members)?;
                let Some(load) = cluster.nodes.get(node) else {
                    let reason = format!("{node} has joined, but is down or leaving: {}", failure?);
                    return Some(trial.failed(f64::NAN, &reason, None, cooldown));
                };
                let has_leads = cluster.leads_of(node) > 0 || trial.age >= config.provision_timeout;
                let observed = Some(bottleneck.figure(cluster))
                    .filter(|_| trial.has_settled(has_leads, settle))?;
                // The load may have grown as fast as the cluster.
                let (has_helped, flaw) = if bottleneck == Bottleneck::Latency {
                    let rise = total_load(cluster) / trial.before("total_load").max(0.01);
                    let reached = trial.benefit.share_reached(observed / rise.max(1.0));
                    (reached >= REACHED_MIN, "has not lowered the latency")
                } else {
                    let share = bottleneck.of_node(load);
                    let takes_load = share > 0.0 && share >= bottleneck.mean(cluster) / 2.0;
                    (takes_load, "takes none of the load")
                };
                if has_helped || !bottleneck.holds(cluster, config) {
                    return Some(trial.helped(observed));
                }
                if ordered.is_none() && failure.is_none() {
                    // The node that was ordered may still come.
                    trial.effective_at = None;
                    return None;
                }
                let (reason, undo) = match must_stay(node, cluster) {
                    Some(why) => (format!("{node} {flaw}, but stays: {why}"), None),
                    None => (format!("{node} {flaw}"), Some(NodeChange::Remove(node.clone()))),
                };
                Some(trial.failed(observed, &reason, undo, cooldown * 2))
            }
            NodeChange::Remove(node)
                if cluster.members.contains(&node) || cluster.provision_error.is_some() =>
            {
                let undo = cluster.members.contains(&node).then(|| NodeChange::Keep(node.clone()));
                let reason = format!("{node} was not given back: {}", failure?);
                Some(trial.failed(cluster.nodes.len() as f64, &reason, undo, cooldown))
            }
            NodeChange::Remove(_) => {
                let count =
                    Some(cluster.nodes.len()).filter(|_| trial.has_settled(true, settle))?;
                let is_overloaded =
                    self.bottlenecks.iter().any(|it| it.sustained(config.move_after).is_some());
                let result = if is_overloaded {
                    // A new machine is for `add_node` to buy, through the gate and in its own mode.
                    let reason = "the others are overloaded, which is left to add_node";
                    trial.failed(count as f64, reason, None, cooldown * REMOVAL_COOLDOWN_FACTOR)
                } else if self.bottlenecks.iter().any(ConditionTracker::is_active) {
                    return None;
                } else {
                    trial.helped(count as f64)
                };
                let load = Bottleneck::Utilisation.figure(cluster);
                Some(result.seeing(&[("mean_utilisation", load)]))
            }
            NodeChange::Keep(_) | NodeChange::Abandon => None,
        }
    }
}

impl Rule for NodeCountRule {
    type Sample = ClusterSample;
    type Change = NodeChange;

    fn observe(&mut self, cluster: &ClusterSample, config: &Config, now: Instant) {
        // Every step needs evidence from the cluster as it is now, whoever has changed it.
        if self.members != cluster.members {
            *self = Self { members: cluster.members.clone(), ..Self::default() };
        }
        for (bottleneck, tracker) in BOTTLENECKS.into_iter().zip(&mut self.bottlenecks) {
            tracker.record(bottleneck.holds(cluster, config), now);
        }
        let is_idle = Bottleneck::Utilisation.figure(cluster) < config.idle
            && mean(cluster.nodes.values().map(NodeLoad::load)) < config.idle
            && cluster.nodes.values().all(|it| !it.has_full_pool && it.wedged_seconds == 0);
        self.idle.record(is_idle && !self.bottlenecks.iter().any(ConditionTracker::is_active), now);
    }

    fn propose(&self, cluster: &ClusterSample, config: &Config) -> Vec<Candidate<NodeChange>> {
        let candidate = self.add(cluster, config).or_else(|| self.remove(cluster, config));
        candidate.filter(|it| it.change.is_none() || !cluster.is_provisioning).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<NodeChange>,
        cluster: &ClusterSample,
        config: &Config,
    ) -> Review<NodeChange> {
        let result = self.judge(trial, cluster, config)?;
        // The next step needs evidence from the cluster as it is now.
        *self = Self::default();
        Some(result)
    }
}
