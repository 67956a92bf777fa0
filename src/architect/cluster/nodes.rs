//! The rules that work out how many nodes the cluster should have, and add or remove one.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{
    SETTLE, Snapshot, mean,
    strain::{AIM, SHARED_LOAD_MIN, STRAINS, Strain},
    summary::Summary,
};
use crate::{
    architect::{
        Action, Config,
        decision::figures,
        gate::{Benefit, Guard, Proposal, Signal, percent},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streak,
    },
    ids::NodeName,
};

/// How long a change in the number of nodes is given to show, unless `sustain` is shorter.
const EFFECT_AFTER: Duration = Duration::from_secs(60);

/// The share of the predicted fall in latency that must show.
const REACHED_MIN: f64 = 0.5;

/// After a removal that overloaded the others, no node goes for this many times `sustain`. That is
/// well beyond the time in which one is added again and found idle.
const REMOVAL_HOLD_FACTOR: u32 = 12;

/// Holds go by target, and one on a node's name would not outlast that node.
const TARGET: &str = "cluster";

fn total_load(now: &Snapshot) -> f64 {
    now.leaders().map(|(_, it)| it.load()).sum()
}

fn keeps_spread(node: &NodeName, now: &Snapshot) -> bool {
    let places = |without: Option<&NodeName>| {
        let sites = || now.sites.iter().filter(|site| Some(&site.name) != without);
        let regions = BTreeSet::from_iter(sites().map(|site| &site.region)).len();
        let zones = BTreeSet::from_iter(sites().map(|site| (&site.region, &site.zone))).len();
        (regions.min(now.replicas), zones.min(now.replicas))
    };
    places(Some(node)) == places(None)
}

/// For any drain of `node`, whatever the load.
fn drain_guards(node: &NodeName, now: &Snapshot) -> [Guard; 4] {
    let short = now.shards.iter().filter(|shard| {
        shard.voters.iter().filter(|voter| now.nodes.contains_key(*voter)).count() < now.replicas
    });
    let count = now.nodes.len();
    [
        Guard::at_most("the members that are down or leaving", now.members.len() - count, 0),
        Guard::at_most("the shards that lack a live replica", short.count(), 0),
        Guard::at_least("the number of nodes", count.saturating_sub(1), now.nodes_min),
        Guard::Spread { is_kept: keeps_spread(node, now) },
    ]
}

/// Why a newcomer that has not helped cannot be given back.
fn must_stay(node: &NodeName, now: &Snapshot) -> Option<String> {
    if now.ordered.as_ref() != Some(node) {
        return Some("it is not the node that was ordered".into());
    }
    if !now.removable.as_ref().is_some_and(|it| it.contains(node)) {
        return Some("the provisioner may not remove it".into());
    }
    drain_guards(node, now).iter().find_map(Guard::danger)
}

#[derive(Debug, Clone, PartialEq)]
pub(in crate::architect) enum Change {
    /// With the members before it.
    Add { strain: Strain, members: BTreeSet<NodeName> },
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
pub(in crate::architect) struct Nodes {
    strains: [Streak; STRAINS.len()],
    idle: Streak,
    /// Those that the streaks are about.
    members: BTreeSet<NodeName>,
}

impl Nodes {
    /// The number of nodes that the cluster should have.
    pub(in crate::architect) fn desired(&self, now: &Snapshot, config: &Config) -> usize {
        // A member that is down still counts, or a crash would ask for a smaller cluster.
        let present = now.sites.len().max(now.nodes_min);
        let more = self.needs(now, config).filter(|(.., (_, benefit, _))| benefit.is_enough());
        match more.map(|(.., (_, _, enough))| enough.max(now.nodes.len() + 1)).max() {
            Some(wanted) => wanted.min(config.nodes_max).max(present),
            None if self.remove(now, config).is_some_and(|(it, _)| it.is_safe()) => present - 1,
            None => present,
        }
    }

    /// The errand that the roster has for `node`, as a decision of this architect.
    pub(in crate::architect) fn inherit(
        node: &NodeName,
        members: Option<&BTreeSet<NodeName>>,
        now: &Snapshot,
    ) -> (Proposal, Change) {
        let (action, verb, benefit, change) = match members {
            Some(members) => {
                let count = members.len() as f64;
                let benefit = Benefit::more("nodes", count, count + 1.0);
                (Action::AddNode, "adding", benefit, Change::Await(members.clone()))
            }
            None => {
                let left = now.members.iter().filter(|it| *it != node).count() as f64;
                let benefit = Benefit::less("nodes", left + 1.0, left);
                (Action::RemoveNode, "removing", benefit, Change::Remove(node.clone()))
            }
        };
        let signal =
            Signal { held: Duration::ZERO, held_min: Duration::ZERO, samples: 0, samples_min: 0 };
        let text = format!("finish {verb} {node}: that was decided before, and is not over");
        (Proposal::new(action, TARGET, signal, text).expecting(benefit), change)
    }

    fn needs(
        &self,
        now: &Snapshot,
        config: &Config,
    ) -> impl Iterator<Item = (Strain, Signal, (String, Benefit, usize))> {
        STRAINS.into_iter().zip(&self.strains).filter_map(move |(strain, streak)| {
            // The node has already waited, and memory does not.
            let needed = if strain == Strain::Memory { config.move_after } else { config.sustain };
            Some((strain, streak.sustained(needed)?, strain.forecast(now, config)))
        })
    }

    fn add(&self, now: &Snapshot, config: &Config) -> Option<Plan<Change>> {
        let needs = self.needs(now, config);
        let (strain, signal, (cause, benefit, _)) =
            needs.min_by_key(|(.., (_, it, _))| !it.is_enough())?;
        let count = now.nodes.len();
        let desired = self.desired(now, config);
        let proposal = Proposal::new(
            Action::AddNode,
            TARGET,
            signal,
            format!("add a node to the {count} there are: {cause}"),
        )
        .seeing([("nodes", count as f64), ("total_load", total_load(now))])
        .guarded([Guard::at_most("the number of nodes", now.members.len() + 1, config.nodes_max)])
        .predicting([("nodes", count as f64 + 1.0), ("desired_nodes", desired as f64)])
        .expecting(benefit);
        let members = now.members.clone();
        Some((proposal, now.removable.as_ref().map(|_| Change::Add { strain, members })))
    }

    fn remove(&self, now: &Snapshot, config: &Config) -> Option<Plan<Change>> {
        let signal = self.idle.sustained(config.sustain)?;
        let count = now.nodes.len();
        let may_lead = |node: &NodeName| now.leaders().any(|(it, _)| it == node);
        let candidates = now
            .nodes
            .keys()
            .filter(|node| now.removable.as_ref().is_none_or(|it| it.contains(*node)));
        // Names that end in a number go from the highest.
        let node = candidates.filter(|_| count > now.nodes_min).max_by_key(|node| {
            (keeps_spread(node, now), !may_lead(node), node.as_str().len(), *node)
        })?;
        let after = |strain: Strain| {
            let bearers = strain.bearers(now);
            let left = bearers.iter().filter(|(it, _)| *it != node).count();
            strain.figure(now) * bearers.len() as f64 / left as f64
        };
        let load = Strain::Utilisation.figure(now);
        let text = format!(
            "drain and remove {node}: the nodes have been {} busy for {} s",
            percent(load),
            signal.held.as_secs()
        );
        let proposal = Proposal::new(Action::RemoveNode, TARGET, signal, text)
            .seeing([("mean_utilisation", load)])
            .guarded(drain_guards(node, now))
            .guarded([
                Guard::AtMost {
                    what: "the mean utilisation",
                    value: after(Strain::Utilisation),
                    limit: SHARED_LOAD_MIN,
                },
                Guard::AtMost {
                    what: "the share of memory in use",
                    value: after(Strain::Memory),
                    limit: config.memory * AIM,
                },
                Guard::AtMost {
                    what: "each node's actors",
                    value: after(Strain::Actors),
                    limit: config.actors as f64 * AIM,
                },
            ])
            .predicting([("mean_utilisation", after(Strain::Utilisation))])
            .expecting(Benefit::less("nodes", count as f64, count as f64 - 1.0));
        Some((proposal, now.removable.as_ref().map(|_| Change::Remove(node.clone()))))
    }

    fn judge(
        &self,
        trial: &mut Trial<Change>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Change>> {
        let settle = config.sustain.clamp(SETTLE * 2, EFFECT_AFTER);
        let hold = config.sustain;
        let is_late =
            || format!("it took over {}", humantime::format_duration(config.provision_timeout));
        let failure =
            now.provision_error.clone().or((trial.age >= config.provision_timeout).then(is_late));
        let ordered = now.ordered.as_ref().filter(|node| now.members.contains(*node));
        // The provisioner may have chosen another name, so any new member may be its node.
        let newcomer = |before: &BTreeSet<NodeName>| {
            ordered.or(now.members.iter().find(|node| !before.contains(*node)))
        };
        match trial.change.clone() {
            // While this trial lasts, its architect would not take that removal over.
            Change::Add { .. } | Change::Await(_) if let Some(node) = &now.removing => {
                let reason = format!("another architect has since decided to remove {node}");
                Some(trial.failed(f64::NAN, reason, None, hold))
            }
            Change::Add { members, .. } | Change::Await(members)
                if newcomer(&members).is_none() =>
            {
                let reason = format!("no node joined: {}", failure?);
                Some(trial.failed(f64::NAN, reason, Some(Change::Abandon), hold))
            }
            Change::Await(_) => Some(trial.helped(now.members.len() as f64)),
            Change::Add { strain, members } => {
                let node = newcomer(&members)?;
                let Some(summary) = now.nodes.get(node) else {
                    let reason = format!("{node} has joined, but is down or leaving: {}", failure?);
                    return Some(trial.failed(f64::NAN, reason, None, hold));
                };
                let has_leads = now.leads_of(node) > 0 || trial.age >= config.provision_timeout;
                let observed =
                    Some(strain.figure(now)).filter(|_| trial.has_settled(has_leads, settle))?;
                // The load may have grown as fast as the cluster.
                let (has_helped, flaw) = if strain == Strain::Latency {
                    let rise = total_load(now) / trial.proposal.evidence["total_load"].max(0.01);
                    let reached = trial.benefit.share_reached(observed / rise.max(1.0));
                    (reached >= REACHED_MIN, "has not lowered the latency")
                } else {
                    let share = strain.of_node(summary);
                    (share > 0.0 && share >= strain.mean(now) / 2.0, "takes none of the load")
                };
                if has_helped || !strain.holds(now, config) {
                    return Some(trial.helped(observed));
                }
                if ordered.is_none() && failure.is_none() {
                    // The node that was ordered may still come.
                    trial.shown_at = None;
                    return None;
                }
                let (reason, undo) = match must_stay(node, now) {
                    Some(why) => (format!("{node} {flaw}, but stays: {why}"), None),
                    None => (format!("{node} {flaw}"), Some(Change::Remove(node.clone()))),
                };
                Some(trial.failed(observed, reason, undo, hold * 2))
            }
            Change::Remove(node)
                if now.members.contains(&node) || now.provision_error.is_some() =>
            {
                let undo = now.members.contains(&node).then(|| Change::Keep(node.clone()));
                failure.map(|why| {
                    trial.failed(
                        now.nodes.len() as f64,
                        format!("{node} was not given back: {why}"),
                        undo,
                        hold,
                    )
                })
            }
            Change::Remove(_) => {
                let count = Some(now.nodes.len()).filter(|_| trial.has_settled(true, settle))?;
                let is_overloaded =
                    self.strains.iter().any(|it| it.sustained(config.move_after).is_some());
                // A new machine is for `add_node` to buy, through the gate and in its own mode.
                let finding = match is_overloaded {
                    true => trial.failed(
                        count as f64,
                        "the others are overloaded, which is left to add_node",
                        None,
                        hold * REMOVAL_HOLD_FACTOR,
                    ),
                    false if self.strains.iter().all(Streak::is_broken) => {
                        trial.helped(count as f64)
                    }
                    false => return None,
                };
                Some(
                    finding
                        .seeing(figures([("mean_utilisation", Strain::Utilisation.figure(now))])),
                )
            }
            Change::Keep(_) | Change::Abandon => None,
        }
    }
}

impl Rule for Nodes {
    type Snapshot = Snapshot;
    type Change = Change;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        // Every step needs evidence from the cluster as it is now, whoever has changed it.
        if self.members != snapshot.members {
            *self = Self { members: snapshot.members.clone(), ..Self::default() };
        }
        for (strain, streak) in STRAINS.into_iter().zip(&mut self.strains) {
            streak.note(strain.holds(snapshot, config), now);
        }
        let is_idle = Strain::Utilisation.figure(snapshot) < config.idle
            && mean(snapshot.nodes.values().map(Summary::load)) < config.idle
            && snapshot.nodes.values().all(|it| !it.has_full_pool && it.wedged_seconds == 0);
        self.idle.note(is_idle && self.strains.iter().all(Streak::is_broken), now);
    }

    fn propose(&self, now: &Snapshot, config: &Config) -> Vec<Plan<Change>> {
        let plan = self.add(now, config).or_else(|| self.remove(now, config));
        plan.filter(|(_, change)| change.is_none() || !now.has_errand).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Change>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Change>> {
        // The next step needs evidence from the cluster as it is now.
        self.judge(trial, now, config).inspect(|_| *self = Self::default())
    }
}
