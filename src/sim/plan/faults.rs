//! Turns a scenario's scripted and random faults into exact ones: all that the file leaves open is
//! drawn from the seed.

use std::{fmt, time::Duration};

use fastrand::Rng;

use crate::{
    collections::{VecSet, sort_by_key},
    sim::{
        names::{Link, node_name, node_number},
        scenario::{FaultKind, FaultSpec, RandomFaults, SLOW_SNAPSHOT, ScenarioSpec, Span},
        world::EPOCH,
    },
};

/// Two clocks then differ by at most 4 %, and the lease allows for 5 %.
const RANDOM_DRIFT_PERCENT: f64 = 2.0;

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FaultEdge {
    Begin,
    End,
}

/// Faults may overlap: a node or a link is well again when the last of its faults has ended.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) from: Duration,
    pub(crate) until: Duration,
    /// The nodes that it affects. For a fault of links, those on the side that the file calls `nodes`.
    pub(crate) nodes: Vec<usize>,
    /// Empty unless it is a fault of links.
    pub(crate) links: Vec<Link>,
    pub(crate) effect: FaultEffect,
    /// It is put off until all nodes say that they are ready, and left out if they do not before
    /// the healing.
    pub(crate) once_ready: bool,
}

/// A node that an effect takes down is started again when the fault ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum FaultEffect {
    /// The process is killed, and its connections are closed.
    Crash,
    /// The machine goes silent, and its unsynced writes are lost.
    PowerLoss,
    /// A graceful stop.
    Stop,
    /// A crash, and the data folder is emptied.
    Wipe,
    /// A restart, then a crash, and the data folder is put back to what it was before the restart.
    RollBack,
    /// This share of the stored records can no longer be read.
    Damage(f64),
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
    /// No write ends.
    HungDisk,
    /// Each read takes this long.
    SlowReads(Duration),
    /// The first shard holds so much that its snapshot takes this long.
    SlowSnapshots(Duration),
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
        f.write_str(&self.kind.name())?;
        if !self.nodes.is_empty() {
            write!(f, " {}", names(&self.nodes))?;
        }
        let first = self.links.iter().filter(|(from, _)| Some(from) == self.nodes.first());
        match first.map(|&(_, to)| to).collect::<Vec<_>>()[..] {
            [] => {}
            ref far => write!(f, " to {}", names(far))?,
        }
        match self.effect {
            FaultEffect::Delay(by)
            | FaultEffect::Reorder(by)
            | FaultEffect::SlowDisk(by)
            | FaultEffect::SlowReads(by)
            | FaultEffect::SlowSnapshots(by) => {
                write!(f, " by {by:?}")
            }
            FaultEffect::Loss(share)
            | FaultEffect::ClockDrift(share)
            | FaultEffect::Damage(share) => {
                write!(f, " {:.1} %", share * 100.0)
            }
            FaultEffect::ClockSkew(millis) => write!(f, " by {millis}ms"),
            _ => Ok(()),
        }
    }
}

pub(super) fn draw(spec: &ScenarioSpec, rng: &mut Rng) -> Vec<Fault> {
    let mut wanted = spec.faults.clone();
    if let Some(random) = &spec.random {
        wanted.extend(random_faults(spec, random, rng));
    }
    sort_by_key(&mut wanted, |fault| (fault.at, fault.kind != FaultKind::Join));
    let joins = wanted.iter().filter(|fault| fault.kind == FaultKind::Join);
    let all = spec.cluster.nodes + joins.map(|join| join.count.unwrap_or(1)).sum::<usize>();
    let mut resolver = FaultResolver {
        spec,
        all,
        next: spec.cluster.nodes,
        present: (0..spec.cluster.nodes).collect(),
    };
    wanted.iter().map(|fault| resolver.resolve(fault, rng)).collect()
}

fn random_faults(spec: &ScenarioSpec, random: &RandomFaults, rng: &mut Rng) -> Vec<FaultSpec> {
    // Each seed leaves some kinds out, which makes pile-ups of the others far likelier.
    let mut kinds = random.kinds.clone();
    kinds.retain(|&kind| spec.may_draw(kind, 0));
    rng.shuffle(&mut kinds);
    kinds.truncate(rng.usize(kinds.len().div_ceil(3)..=kinds.len()));
    let mut faults = Vec::<FaultSpec>::new();
    let mut at = Duration::ZERO;
    loop {
        at += up_to(random.every.0 * 2, rng);
        if at >= spec.duration.0 {
            return faults;
        }
        let count = |kind: FaultKind| {
            let is_alike =
                |other: FaultKind| other == kind || other.loses_folder() && kind.loses_folder();
            let of_kind = faults.iter().chain(&spec.faults).filter(|it| is_alike(it.kind));
            of_kind.map(|it| it.nodes.as_ref().map_or(1, Vec::len)).sum::<usize>()
        };
        // Two wrong clocks of three would be a majority, and peers remember a wrong one for a while.
        let reading_lasts = spec.settings.cluster.lease * 2 + Duration::from_secs(2);
        let has_wrong_clock = faults.iter().any(|it| {
            it.kind == FaultKind::ClockJump
                && at < it.at.0 + it.lasts.unwrap_or_default().0 + reading_lasts
        });
        let is_possible = |&kind: &FaultKind| {
            spec.may_draw(kind, count(kind)) && !(kind == FaultKind::ClockJump && has_wrong_clock)
        };
        let has_loss = count(FaultKind::Wipe) > 0;
        let possible: Vec<_> = kinds.iter().copied().filter(is_possible).collect();
        faults.extend(rng.choice(possible).map(|kind| FaultSpec {
            // A roll-back needs a few quiet seconds, which are rare once faults have piled up.
            at: Span(if kind == FaultKind::RollBack && !has_loss { Duration::ZERO } else { at }),
            kind,
            // Slow snapshots matter only when another fault calls for one, so they last to the end.
            lasts: (kind != FaultKind::SlowSnapshots).then(|| Span(up_to(random.longest.0, rng))),
            nodes: None,
            to: None,
            zone: None,
            region: None,
            by: None,
            behind: Some(rng.bool()),
            percent: None,
            count: None,
            once_ready: Some(kind.loses_folder() && has_loss),
        }));
    }
}

fn up_to(limit: Duration, rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(1..=limit.as_millis() as u64))
}

/// Makes faults exact in the order of their times, and follows which nodes there are by then.
struct FaultResolver<'a> {
    spec: &'a ScenarioSpec,
    /// Counts those that have yet to join: a partition must hold for them too.
    all: usize,
    /// The number of the next node to join.
    next: usize,
    present: Vec<usize>,
}

impl FaultResolver<'_> {
    fn resolve(&mut self, fault: &FaultSpec, rng: &mut Rng) -> Fault {
        use FaultKind as Kind;
        let mut by =
            |limit| fault.by.map_or_else(|| up_to(Duration::from_millis(limit), rng), |by| by.0);
        let sign = if fault.behind == Some(true) { -1 } else { 1 };
        let effect = match fault.kind {
            Kind::Crash => FaultEffect::Crash,
            Kind::PowerLoss | Kind::ZoneLoss | Kind::RegionLoss => FaultEffect::PowerLoss,
            Kind::Restart => FaultEffect::Stop,
            Kind::Wipe => FaultEffect::Wipe,
            Kind::RollBack => FaultEffect::RollBack,
            Kind::Damage => FaultEffect::Damage(fault.percent.unwrap_or(rng.f64() * 100.0) / 100.0),
            Kind::Pause => FaultEffect::Pause,
            Kind::Join => FaultEffect::Join,
            Kind::Drain => FaultEffect::Drain,
            Kind::Partition | Kind::OneWay | Kind::CutLink => FaultEffect::Cut,
            Kind::Delay => FaultEffect::Delay(by(400)),
            Kind::Reorder => FaultEffect::Reorder(by(200)),
            Kind::SlowDisk => FaultEffect::SlowDisk(by(1500)),
            Kind::HungDisk => FaultEffect::HungDisk,
            Kind::SlowReads => FaultEffect::SlowReads(by(10)),
            Kind::SlowSnapshots => {
                FaultEffect::SlowSnapshots(fault.by.map_or(SLOW_SNAPSHOT, |by| by.0))
            }
            Kind::ClockSkew => FaultEffect::ClockSkew(sign * by(600_000).as_millis() as i64),
            Kind::ClockJump => {
                let drawn = match rng.u8(..3) {
                    // Forward to about 2090, or back to 1970.
                    0 => EPOCH,
                    _ => DAY * rng.u32(4..=60),
                };
                FaultEffect::ClockSkew(sign * fault.by.map_or(drawn, |by| by.0).as_millis() as i64)
            }
            Kind::Loss => FaultEffect::Loss(fault.percent.unwrap_or(rng.f64() * 30.0) / 100.0),
            Kind::ClockDrift => {
                let drawn = (rng.f64() * 2.0 - 1.0) * RANDOM_DRIFT_PERCENT;
                FaultEffect::ClockDrift(fault.percent.unwrap_or(drawn) / 100.0)
            }
            Kind::FailedSync => FaultEffect::FailedSync,
            Kind::Panic => FaultEffect::Panic,
        };
        let nodes = self.victims(fault, rng);
        let links = self.links(fault, &nodes, rng);
        let from = fault.at.0;
        let end = self.spec.duration.0;
        let until = match fault.kind.keys().contains(&"for") {
            true => fault.lasts.map_or(end, |lasts| end.min(from + lasts.0)),
            false => from,
        };
        let once_ready = fault.once_ready == Some(true) || effect == FaultEffect::RollBack;
        Fault { kind: fault.kind, from, until, nodes, links, effect, once_ready }
    }

    fn victims(&mut self, fault: &FaultSpec, rng: &mut Rng) -> Vec<usize> {
        let far = numbers(&fault.to).unwrap_or_default();
        let mut drawn: Vec<_> =
            self.present.iter().copied().filter(|it| !far.contains(it)).collect();
        rng.shuffle(&mut drawn);
        let site = |node: &usize| self.spec.cluster.site(*node);
        let nodes: Vec<_> = match fault.kind {
            FaultKind::Join => {
                let first = self.next;
                self.next += fault.count.unwrap_or(1);
                self.present.extend(first..self.next);
                (first..self.next).collect()
            }
            FaultKind::SlowSnapshots => Vec::new(),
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
        VecSet::from_iter(nodes).to_vec()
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
