//! From scripted and random faults to exact ones.

use std::{fmt, time::Duration};

use fastrand::Rng;

use super::{node_name, node_number};
use crate::sim::scenario::{FaultKind, FaultSpec, Random, Span, Spec};

/// Random joins stop here, so that a long run stays quick.
const RANDOM_JOINS_MAX: usize = 2;

/// Two clocks then differ by at most 4 %, and the lease allows for 5 %.
const RANDOM_DRIFT_PERCENT: f64 = 2.0;

/// From one node to another, in that direction only.
pub(crate) type Link = (usize, usize);

/// Faults may overlap: a node or a link is well again when the last of its faults has ended.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) from: Duration,
    pub(crate) until: Duration,
    /// Those that it strikes; for a fault of links, the near side.
    pub(crate) nodes: Vec<usize>,
    /// Empty unless it is a fault of links.
    pub(crate) links: Vec<Link>,
    pub(crate) effect: Effect,
}

/// A node that an effect takes down is started again when the fault ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    /// The process is killed, and its connections are closed.
    Crash,
    /// The machine goes silent, and its unsynced writes are lost.
    PowerLoss,
    /// A graceful stop.
    Stop,
    /// A crash, and the data folder is emptied.
    Wipe,
    Pause,
    Join,
    Drain,
    Cut,
    Delay(Duration),
    /// The share of packets, from 0 to 1.
    Loss(f64),
    /// Each packet is held for a random time up to this.
    Reorder(Duration),
    /// The wall clock is off by this many milliseconds.
    ClockSkew(i64),
    /// All clocks run faster by this share, or slower if it is negative.
    ClockDrift(f64),
    /// Each sync takes this long.
    SlowDisk(Duration),
    /// Writes fail, which must stop the node.
    FailedSync,
    /// A pool's worker panics.
    Panic,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |nodes: &[usize]| {
            nodes.iter().map(|&node| node_name(node).to_string()).collect::<Vec<_>>().join(" ")
        };
        write!(f, "{} {}", self.kind.name(), names(&self.nodes))?;
        let first = self.links.iter().filter(|(from, _)| Some(from) == self.nodes.first());
        match first.map(|&(_, to)| to).collect::<Vec<_>>()[..] {
            [] => {}
            ref far => write!(f, " to {}", names(far))?,
        }
        match self.effect {
            Effect::Delay(by) | Effect::Reorder(by) | Effect::SlowDisk(by) => {
                write!(f, " by {by:?}")
            }
            Effect::Loss(share) | Effect::ClockDrift(share) => write!(f, " {:.1} %", share * 100.0),
            Effect::ClockSkew(millis) => write!(f, " by {millis}ms"),
            _ => Ok(()),
        }
    }
}

pub(super) fn draw(spec: &Spec, rng: &mut Rng) -> Vec<Fault> {
    let mut wanted = spec.faults.clone();
    if let Some(random) = &spec.random {
        wanted.extend(random_faults(spec, random, rng));
    }
    wanted.sort_by_key(|fault| (fault.at, fault.kind != FaultKind::Join));
    let joins = wanted.iter().filter(|fault| fault.kind == FaultKind::Join);
    let all = spec.cluster.nodes + joins.map(|join| join.count.unwrap_or(1)).sum::<usize>();
    let mut stage =
        Stage { spec, all, next: spec.cluster.nodes, present: (0..spec.cluster.nodes).collect() };
    wanted.iter().map(|fault| stage.exact(fault, rng)).collect()
}

impl Spec {
    /// Whether the seed may add a fault of `kind` to `so_far` others. Only what a correct cluster
    /// survives: one wipe, where a majority of copies is left, and no drain below the replica count.
    pub(crate) fn may_draw(&self, kind: FaultKind, so_far: usize) -> bool {
        let (cluster, replicas) = (&self.cluster, self.settings.cluster.replicas);
        match kind {
            FaultKind::Wipe => replicas.min(cluster.nodes) >= 3 && so_far == 0,
            FaultKind::Join => so_far < RANDOM_JOINS_MAX,
            FaultKind::Drain => cluster.nodes > replicas.max(3) + so_far,
            FaultKind::ZoneLoss => cluster.zones > 0,
            FaultKind::RegionLoss => cluster.regions > 0,
            _ => cluster.nodes > 1 || !kind.keys().contains(&"to"),
        }
    }
}

fn random_faults(spec: &Spec, random: &Random, rng: &mut Rng) -> Vec<FaultSpec> {
    // Each seed leaves some kinds out, which makes pile-ups of the others far likelier.
    let mut kinds = random.kinds.clone();
    kinds.retain(|&kind| spec.may_draw(kind, 0));
    rng.shuffle(&mut kinds);
    kinds.truncate(rng.usize(kinds.len().div_ceil(3)..=kinds.len()));
    let (mut faults, mut at) = (Vec::<FaultSpec>::new(), Duration::ZERO);
    loop {
        at += up_to(random.every.0 * 2, rng);
        if at >= spec.duration.0 {
            return faults;
        }
        let count = |kind| {
            let of_kind = faults.iter().chain(&spec.faults).filter(|it| it.kind == kind);
            of_kind.map(|it| it.nodes.as_ref().map_or(1, Vec::len)).sum::<usize>()
        };
        let is_possible = |kind: &FaultKind| spec.may_draw(*kind, count(*kind));
        let possible: Vec<_> = kinds.iter().copied().filter(is_possible).collect();
        faults.extend(rng.choice(possible).map(|kind| FaultSpec {
            at: Span(at),
            kind,
            lasts: Some(Span(up_to(random.longest.0, rng))),
            nodes: None,
            to: None,
            zone: None,
            region: None,
            by: None,
            behind: Some(rng.bool()),
            percent: None,
            count: None,
        }));
    }
}

fn up_to(limit: Duration, rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(1..=limit.as_millis() as u64))
}

/// The nodes, as joins and drains change them.
struct Stage<'a> {
    spec: &'a Spec,
    /// Counts those that have yet to join: a partition must hold for them too.
    all: usize,
    next: usize,
    present: Vec<usize>,
}

impl Stage<'_> {
    fn exact(&mut self, fault: &FaultSpec, rng: &mut Rng) -> Fault {
        use FaultKind as Kind;
        let mut by =
            |limit| fault.by.map_or_else(|| up_to(Duration::from_millis(limit), rng), |by| by.0);
        let effect = match fault.kind {
            Kind::Crash => Effect::Crash,
            Kind::PowerLoss | Kind::ZoneLoss | Kind::RegionLoss => Effect::PowerLoss,
            Kind::Restart => Effect::Stop,
            Kind::Wipe => Effect::Wipe,
            Kind::Pause => Effect::Pause,
            Kind::Join => Effect::Join,
            Kind::Drain => Effect::Drain,
            Kind::Partition | Kind::OneWay | Kind::CutLink => Effect::Cut,
            Kind::Delay => Effect::Delay(by(400)),
            Kind::Reorder => Effect::Reorder(by(200)),
            Kind::SlowDisk => Effect::SlowDisk(by(1500)),
            Kind::ClockSkew => {
                let sign = if fault.behind == Some(true) { -1 } else { 1 };
                Effect::ClockSkew(sign * by(600_000).as_millis() as i64)
            }
            Kind::Loss => Effect::Loss(fault.percent.unwrap_or(rng.f64() * 30.0) / 100.0),
            Kind::ClockDrift => {
                let drawn = (rng.f64() * 2.0 - 1.0) * RANDOM_DRIFT_PERCENT;
                Effect::ClockDrift(fault.percent.unwrap_or(drawn) / 100.0)
            }
            Kind::FailedSync => Effect::FailedSync,
            Kind::Panic => Effect::Panic,
        };
        let nodes = self.victims(fault, rng);
        let links = self.links(fault, &nodes, rng);
        let (from, end) = (fault.at.0, self.spec.duration.0);
        let until = match fault.kind.keys().contains(&"for") {
            true => fault.lasts.map_or(end, |lasts| end.min(from + lasts.0)),
            false => from,
        };
        Fault { kind: fault.kind, from, until, nodes, links, effect }
    }

    fn victims(&mut self, fault: &FaultSpec, rng: &mut Rng) -> Vec<usize> {
        let far = numbers(&fault.to).unwrap_or_default();
        let mut drawn: Vec<_> =
            self.present.iter().copied().filter(|it| !far.contains(it)).collect();
        rng.shuffle(&mut drawn);
        let site = |node: &usize| self.spec.cluster.site(*node);
        let mut nodes = match fault.kind {
            FaultKind::Join => {
                let first = self.next;
                self.next += fault.count.unwrap_or(1);
                self.present.extend(first..self.next);
                (first..self.next).collect()
            }
            FaultKind::ZoneLoss => {
                let zone = fault.zone.clone().or_else(|| site(drawn.first()?).zone);
                drawn.into_iter().filter(|node| site(node).zone == zone).collect()
            }
            FaultKind::RegionLoss => {
                let region = fault.region.clone().or_else(|| site(drawn.first()?).region);
                drawn.into_iter().filter(|node| site(node).region == region).collect()
            }
            kind => numbers(&fault.nodes).unwrap_or_else(|| {
                let minority = rng.usize(1..=(drawn.len() / 2).max(1));
                drawn.truncate(if kind == FaultKind::Partition { minority } else { 1 });
                drawn
            }),
        };
        if fault.kind == FaultKind::Drain {
            self.present.retain(|node| !nodes.contains(node));
        }
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn links(&self, fault: &FaultSpec, near: &[usize], rng: &mut Rng) -> Vec<Link> {
        if !fault.kind.keys().contains(&"to") {
            return Vec::new();
        }
        let is_far = |node: &usize| !near.contains(node);
        let far = numbers(&fault.to).unwrap_or_else(|| match fault.kind {
            FaultKind::CutLink => {
                let others: Vec<_> = self.present.iter().copied().filter(is_far).collect();
                rng.choice(others).into_iter().collect()
            }
            _ => (0..self.all).filter(is_far).collect(),
        });
        let out = near.iter().flat_map(|&from| far.iter().map(move |&to| (from, to)));
        let back = out.clone().map(|(from, to)| (to, from));
        out.chain(back.filter(|_| fault.kind != FaultKind::OneWay)).collect()
    }
}

fn numbers(names: &Option<Vec<String>>) -> Option<Vec<usize>> {
    names.as_ref().map(|names| names.iter().map(|name| node_number(name)).collect())
}
