//! The rules that work out how many nodes the cluster should have, and add or remove one.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{SETTLE, Snapshot, mean, summary::Summary};
use crate::{
    architect::{
        Action, Config,
        decision::figures,
        gate::{Benefit, Guard, Proposal, Signal, number, percent},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streak,
    },
    ids::NodeName,
};

/// Nodes are wanted until each is this far within the threshold that was passed.
const AIM: f64 = 0.8;

/// Below this mean load, moving shards does more for a saturated node than a new one would.
const SHARED_LOAD_MIN: f64 = 0.6;

/// How long a change in the number of nodes is given to show, unless `sustain` is shorter.
const EFFECT_AFTER: Duration = Duration::from_secs(60);

/// What can call for another node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::architect) enum Strain {
    Utilisation,
    Latency,
    Memory,
    Actors,
}

const STRAINS: [Strain; 4] = [Strain::Utilisation, Strain::Latency, Strain::Memory, Strain::Actors];

/// How near the node is to the most that it can do.
fn occupancy(node: &Summary) -> f64 {
    if node.has_full_pool { 0.95 } else { node.load().min(0.95) }
}

impl Strain {
    fn holds(self, now: &Snapshot, config: &Config) -> bool {
        let mut nodes = now.nodes.values().filter(|it| it.wedged_seconds == 0);
        match self {
            Self::Utilisation => nodes.any(|it| it.load() > config.saturation),
            Self::Latency => nodes.any(|it| u128::from(it.p95_ms) > config.latency.as_millis()),
            Self::Memory => nodes.any(|it| it.needs_memory),
            Self::Actors => self.figure(now) > config.actors as f64,
        }
    }

    /// What a node has of the load that a newcomer would share.
    fn of_node(self, node: &Summary) -> f64 {
        match self {
            Self::Utilisation | Self::Latency => node.load(),
            Self::Memory => node.memory_share(),
            Self::Actors => node.actors.into(),
        }
    }

    fn figure(self, now: &Snapshot) -> f64 {
        match self {
            Self::Latency => now.nodes.values().map(|it| it.p95_ms).max().unwrap_or(0).into(),
            _ => mean(now.nodes.values().map(|it| self.of_node(it))),
        }
    }

    /// Its name, what one more node should make of it, and the nodes that would end it.
    fn forecast(self, now: &Snapshot, config: &Config) -> (String, Benefit, usize) {
        let (count, before) = (now.nodes.len() as f64, self.figure(now));
        let (thinned, enough) =
            (count / (count + 1.0), |limit: f64| (count * before / (limit * AIM)).ceil() as usize);
        match self {
            Self::Utilisation => {
                let after = if before < SHARED_LOAD_MIN { before } else { before * thinned };
                let cause =
                    format!("a node is saturated, and the mean utilisation is {}", percent(before));
                (cause, Benefit::less("mean_utilisation", before, after), enough(config.saturation))
            }
            Self::Latency => {
                // The time in a queue goes with 1 / (1 − occupancy). Time that is not spent in one stays.
                let busy = now.nodes.values().max_by_key(|it| it.p95_ms).map_or(0.0, occupancy);
                let after = before * (1.0 - busy) / (1.0 - busy * thinned);
                let cause = format!(
                    "one message in twenty takes over {} ms on a node that is {} busy",
                    number(before),
                    percent(busy)
                );
                (cause, Benefit::less("p95_ms", before, after).by_at_least(0.2), 0)
            }
            Self::Memory => {
                let cause = "a node has freed what it can, and is still short of memory".into();
                (
                    cause,
                    Benefit::less("mean_memory_share", before, before * thinned),
                    enough(config.memory),
                )
            }
            Self::Actors => {
                let cause = format!("the nodes have {} actors each", number(before));
                (
                    cause,
                    Benefit::less("mean_actors", before, before * thinned),
                    enough(config.actors as f64),
                )
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(in crate::architect) enum Change {
    /// With the members before it.
    Add { strain: Strain, members: BTreeSet<NodeName> },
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
}

impl Nodes {
    /// The number of nodes that the cluster should have.
    pub(in crate::architect) fn desired(&self, now: &Snapshot, config: &Config) -> usize {
        let present = now.nodes.len().max(now.nodes_min);
        let more = self.needs(now, config).filter(|(.., (_, benefit, _))| benefit.is_enough());
        match more.map(|(.., (_, _, enough))| enough.max(now.nodes.len() + 1)).max() {
            Some(wanted) => wanted.min(config.nodes_max).max(present),
            None if self.remove(now, config).is_some_and(|(it, _)| it.is_safe()) => present - 1,
            None => present,
        }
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
        let (count, desired) = (now.nodes.len(), self.desired(now, config));
        let proposal = Proposal::new(
            Action::AddNode,
            "cluster",
            signal,
            format!("add a node to the {count} there are: {cause}"),
        )
        .seeing([("nodes", count as f64)])
        .guarded([Guard::at_most("the number of nodes", now.members.len() + 1, config.nodes_max)])
        .predicting([("nodes", count as f64 + 1.0), ("desired_nodes", desired as f64)])
        .expecting(benefit);
        let members = now.members.clone();
        Some((proposal, now.removable.as_ref().map(|_| Change::Add { strain, members })))
    }

    fn remove(&self, now: &Snapshot, config: &Config) -> Option<Plan<Change>> {
        let (signal, count) = (self.idle.sustained(config.sustain)?, now.nodes.len());
        let places = |without: Option<&NodeName>| {
            let sites = || now.sites.iter().filter(|site| Some(&site.name) != without);
            let regions = BTreeSet::from_iter(sites().map(|site| &site.region)).len();
            let zones = BTreeSet::from_iter(sites().map(|site| (&site.region, &site.zone))).len();
            (regions.min(now.replicas), zones.min(now.replicas))
        };
        let is_kept = |node| places(Some(node)) == places(None);
        let candidates = now
            .nodes
            .keys()
            .filter(|node| now.removable.as_ref().is_none_or(|it| it.contains(*node)));
        // Names that end in a number go from the highest.
        let node = candidates
            .filter(|_| count > now.nodes_min)
            .max_by_key(|node| (is_kept(node), node.as_str().len(), *node))?;
        let after = |strain: Strain| strain.figure(now) * count as f64 / (count - 1) as f64;
        let load = Strain::Utilisation.figure(now);
        let text = format!(
            "drain and remove {node}: the nodes have been {} busy for {} s",
            percent(load),
            signal.held.as_secs()
        );
        let proposal = Proposal::new(Action::RemoveNode, node, signal, text)
            .seeing([("mean_utilisation", load)])
            .guarded([
                Guard::at_most(
                    "the members that are down or leaving",
                    now.members.len() - count,
                    0,
                ),
                Guard::Quorum { live: count - 1, voters: now.replicas },
                Guard::Spread { is_kept: is_kept(node) },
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
        trial: &mut Trial<Change>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Change>> {
        let (settle, hold) = (config.sustain.clamp(SETTLE * 2, EFFECT_AFTER), config.sustain);
        let is_late =
            || format!("it took over {}", humantime::format_duration(config.provision_timeout));
        let failure =
            now.provision_error.clone().or((trial.age >= config.provision_timeout).then(is_late));
        match trial.change.clone() {
            Change::Add { strain, members } => {
                let Some((node, newcomer)) =
                    now.nodes.iter().find(|(node, _)| !members.contains(*node))
                else {
                    return failure.map(|why| {
                        trial.failed(
                            f64::NAN,
                            format!("no node joined: {why}"),
                            Some(Change::Abandon),
                            hold,
                        )
                    });
                };
                let has_leads = now.leads_of(node) > 0 || trial.age >= config.provision_timeout;
                let observed =
                    Some(strain.figure(now)).filter(|_| trial.has_settled(has_leads, settle))?;
                // The load may have grown as fast as the cluster.
                let carries = strain.of_node(newcomer)
                    >= mean(now.nodes.values().map(|it| strain.of_node(it))) / 2.0;
                let is_over = !strain.holds(now, config);
                Some(match is_over || (carries && strain.of_node(newcomer) > 0.0) {
                    true => trial.helped(observed),
                    false => {
                        let undo = Change::Remove(node.clone());
                        trial.failed(
                            observed,
                            format!("{node} takes none of the load"),
                            Some(undo),
                            hold * 2,
                        )
                    }
                })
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
                let finding = match STRAINS.into_iter().find(|strain| strain.holds(now, config)) {
                    Some(strain) => {
                        let undo = Change::Add { strain, members: now.members.clone() };
                        trial.failed(
                            count as f64,
                            "the others are overloaded",
                            Some(undo),
                            hold * 2,
                        )
                    }
                    None => trial.helped(count as f64),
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
        for (strain, streak) in STRAINS.into_iter().zip(&mut self.strains) {
            streak.note(strain.holds(snapshot, config), now);
        }
        let is_idle = Strain::Utilisation.figure(snapshot) < config.idle
            && snapshot.nodes.values().all(|it| !it.has_full_pool);
        self.idle.note(is_idle && self.strains.iter().all(Streak::is_broken), now);
    }

    fn propose(&self, now: &Snapshot, config: &Config) -> Vec<Plan<Change>> {
        let plan = self.add(now, config).or_else(|| self.remove(now, config));
        // Whoever gives a node back must outlive its drain, so the leader leaves its own to another.
        let decider = match &plan {
            Some((_, Some(Change::Remove(node)))) if now.control_leader.as_ref() == Some(node) => {
                now.nodes.keys().find(|other| *other != node)
            }
            _ => now.control_leader.as_ref(),
        };
        plan.filter(|_| decider == now.me.as_ref()).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Change>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Change>> {
        // The next step needs evidence from the cluster as it is now.
        Self::judge(trial, now, config).inspect(|_| *self = Self::default())
    }
}
