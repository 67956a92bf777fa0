//! The keys of a scenario file, and their defaults.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{architect::Action, config::Config, placement::Site, sim::names::node_name};

/// A duration as people write it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(transparent)]
pub(crate) struct Span(#[serde(with = "crate::codec::units::duration")] pub(crate) Duration);

/// The whole file.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScenarioSpec {
    #[serde(default)]
    pub(crate) description: String,
    /// The phase with load and faults. It begins when the cluster has formed.
    pub(crate) duration: Span,
    #[serde(default)]
    pub(crate) cluster: Topology,
    /// For every node. Names, addresses, seeds and folders are the runner's to set.
    #[serde(default)]
    pub(crate) settings: Config,
    #[serde(default, rename = "workload")]
    pub(crate) workloads: Vec<Workload>,
    #[serde(default, rename = "fault")]
    pub(crate) faults: Vec<FaultSpec>,
    pub(crate) random: Option<RandomFaults>,
    #[serde(default)]
    pub(crate) expect: Expectations,
}

impl ScenarioSpec {
    pub(crate) fn has_workload(&self, kind: &str) -> bool {
        self.workloads.iter().any(|workload| workload.kind == kind)
    }

    /// The most keys that any workload of this kind has.
    pub(crate) fn most_keys(&self, kind: &str) -> usize {
        self.workloads.iter().filter(|it| it.kind == kind).map(|it| it.keys).max().unwrap_or(0)
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Topology {
    pub(crate) nodes: usize,
    /// In each region; 0 for none.
    pub(crate) zones: usize,
    /// 0 for none.
    pub(crate) regions: usize,
    /// Within a zone.
    pub(crate) round_trip: Span,
    /// Between zones of a region. By default the same as within one.
    pub(crate) zone_round_trip: Option<Span>,
    /// Between regions. By default the same as between zones.
    pub(crate) region_round_trip: Option<Span>,
}

impl Topology {
    /// Nodes are dealt round the regions, and within each round its zones.
    pub(crate) fn site(&self, node: usize) -> Site {
        let region = (self.regions > 0).then(|| format!("r{}", node % self.regions + 1));
        let zone = (self.zones > 0).then(|| {
            let zone = node / self.regions.max(1) % self.zones + 1;
            region.as_ref().map_or(format!("z{zone}"), |region| format!("{region}-z{zone}"))
        });
        Site { name: node_name(node), zone, region }
    }

    pub(crate) fn round_trip(&self, one: usize, other: usize) -> Duration {
        let one = self.site(one);
        let other = self.site(other);
        let regions = self.region_round_trip.filter(|_| one.region != other.region);
        let is_apart = one.zone != other.zone || one.region != other.region;
        regions.or(self.zone_round_trip.filter(|_| is_apart)).unwrap_or(self.round_trip).0
    }

    /// `settings`, with the node's name and place, and the addresses of the founders as its seeds.
    pub(crate) fn node_config(
        &self,
        settings: &Config,
        node: usize,
        address_of: &dyn Fn(usize) -> SocketAddr,
    ) -> Config {
        let mut config = settings.clone();
        let site = self.site(node);
        config.cluster.seeds = (0..self.nodes).map(|it| address_of(it).to_string()).collect();
        config.cluster.bootstrap_expect = self.nodes;
        config.node.name = site.name;
        config.node.zone = site.zone;
        config.node.region = site.region;
        config
    }
}

impl Default for Topology {
    fn default() -> Self {
        Self {
            nodes: 3,
            zones: 0,
            regions: 0,
            round_trip: Span(Duration::from_millis(2)),
            zone_round_trip: None,
            region_round_trip: None,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Workload {
    pub(crate) kind: String,
    /// Operations a second, over the whole cluster.
    pub(crate) rate: f64,
    #[serde(default)]
    pub(crate) shape: Shape,
    /// The highest rate of a shape that is not steady.
    pub(crate) peak: Option<f64>,
    /// When a surge or a ramp begins and ends.
    pub(crate) from: Option<Span>,
    pub(crate) until: Option<Span>,
    /// The length of a wave's day.
    pub(crate) period: Option<Span>,
    #[serde(default = "default_keys")]
    pub(crate) keys: usize,
    /// Zipf's exponent: 0 is even, and at 1 the first key gets twice the second's share.
    #[serde(default)]
    pub(crate) skew: f64,
    #[serde(default)]
    pub(crate) sleep_ms: u64,
    #[serde(default)]
    pub(crate) spin_ms: u64,
}

fn default_keys() -> usize {
    8
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Shape {
    #[default]
    Steady,
    Surge,
    Ramp,
    Wave,
}

/// A scripted fault. What it leaves out is drawn from the seed.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FaultSpec {
    pub(crate) at: Span,
    pub(crate) kind: FaultKind,
    /// By default, until the healing.
    #[serde(rename = "for")]
    pub(crate) lasts: Option<Span>,
    pub(crate) nodes: Option<Vec<String>>,
    pub(crate) to: Option<Vec<String>>,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) by: Option<Span>,
    pub(crate) behind: Option<bool>,
    pub(crate) percent: Option<f64>,
    pub(crate) count: Option<usize>,
    /// Whether it waits, from `at`, until all nodes say that they are ready.
    pub(crate) once_ready: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FaultKind {
    Crash,
    PowerLoss,
    Restart,
    Wipe,
    RollBack,
    Damage,
    Pause,
    Join,
    Drain,
    ZoneLoss,
    RegionLoss,
    Partition,
    OneWay,
    CutLink,
    Delay,
    Loss,
    Reorder,
    ClockSkew,
    ClockJump,
    ClockDrift,
    SlowDisk,
    HungDisk,
    SlowReads,
    SlowSnapshots,
    FailedSync,
    Panic,
}

impl FaultKind {
    #[rustfmt::skip]
    pub(crate) const ALL: [Self; 26] = [
        Self::Crash, Self::PowerLoss, Self::Restart, Self::Wipe, Self::Pause, Self::Join,
        Self::Drain, Self::ZoneLoss, Self::RegionLoss, Self::Partition, Self::OneWay,
        Self::CutLink, Self::Delay, Self::Loss, Self::Reorder, Self::ClockSkew, Self::ClockDrift,
        Self::SlowDisk, Self::FailedSync, Self::Panic, Self::RollBack, Self::Damage,
        Self::ClockJump, Self::HungDisk, Self::SlowReads, Self::SlowSnapshots,
    ];

    /// Whether its node has to be rebuilt from its peers.
    pub(crate) fn loses_folder(self) -> bool {
        matches!(self, Self::Wipe | Self::RollBack | Self::Damage)
    }

    /// As in a file.
    pub(crate) fn name(self) -> String {
        name_of(self)
    }

    /// The keys that it takes beside `at` and `kind`.
    pub(crate) fn keys(self) -> &'static [&'static str] {
        use FaultKind::*;
        match self {
            Crash | PowerLoss | Restart | Pause | HungDisk | FailedSync => &["for", "nodes"],
            RollBack => &["for", "nodes"],
            Wipe => &["for", "nodes", "once_ready"],
            Damage => &["nodes", "percent", "once_ready"],
            Join => &["count"],
            Drain | Panic => &["nodes"],
            ZoneLoss => &["for", "zone"],
            RegionLoss => &["for", "region"],
            Partition | OneWay | CutLink => &["for", "nodes", "to"],
            Delay | Reorder => &["for", "nodes", "to", "by"],
            Loss => &["for", "nodes", "to", "percent"],
            ClockSkew | ClockJump => &["for", "nodes", "by", "behind"],
            ClockDrift => &["for", "nodes", "percent"],
            SlowDisk | SlowReads => &["for", "nodes", "by"],
            SlowSnapshots => &["for", "by"],
        }
    }
}

/// Faults drawn from the seed.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RandomFaults {
    /// The mean time between two.
    pub(crate) every: Span,
    pub(crate) longest: Span,
    pub(crate) kinds: Vec<FaultKind>,
}

impl Default for RandomFaults {
    fn default() -> Self {
        let every = Span(Duration::from_secs(2));
        let longest = Span(Duration::from_secs(5));
        Self { every, longest, kinds: FaultKind::ALL.into() }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Expectations {
    /// From the healing until every node gets an answer from every counter.
    pub(crate) recovery: Span,
    /// From the healing until membership and placement have settled.
    pub(crate) convergence: Span,
    /// The longest that any counter operation may take, retries included, faults or not.
    pub(crate) answer_within: Option<Span>,
    /// From this far into each cut, a majority takes every write, and a minority none.
    pub(crate) majority_within: Option<Span>,
    /// From this far into a run on real processes, memory, disk and open files grow no more.
    pub(crate) level_after: Option<Span>,
    /// What the architect must have done, and verified.
    pub(crate) decisions: Vec<Action>,
}

impl Default for Expectations {
    fn default() -> Self {
        Self {
            recovery: Span(Duration::from_secs(10)),
            convergence: Span(Duration::from_secs(60)),
            answer_within: None,
            majority_within: None,
            level_after: None,
            decisions: Vec::new(),
        }
    }
}

/// A variant's name, as files and JSON spell it.
pub(crate) fn name_of(variant: impl Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().into()
}
