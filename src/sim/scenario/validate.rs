//! What a scenario's types cannot express: ranges, names, and keys that depend on each other.

use std::{fmt::Debug, ops::RangeInclusive, time::Duration};

use super::{
    catalog::{BASIC_WORKLOADS, OTHER_WORKLOADS},
    format::{FaultKind, FaultSpec, ScenarioSpec, Shape, Workload},
};
use crate::{
    collections::VecSet,
    config::{Config, Document},
    sim::names::node_name,
};

/// Every node has a simulated address of its own in one /24.
const NODES_MAX: usize = 250;

/// A run keeps every operation and every sample in memory.
const OPERATIONS_MAX: f64 = 2e6;
const DURATION_MAX: Duration = Duration::from_secs(24 * 3600);

const MILLI: Duration = Duration::from_millis(1);

pub(super) struct ValidationError {
    /// Dotted, as in `fault.2.zone`.
    pub(super) path: String,
    pub(super) problem: String,
    pub(super) suggestion: String,
}

type Checked = Result<(), ValidationError>;

fn require(holds: bool, path: &str, problem: &str, suggestion: &str) -> Checked {
    if holds {
        return Ok(());
    }
    Err(ValidationError {
        path: path.into(),
        problem: problem.into(),
        suggestion: suggestion.into(),
    })
}

fn within<T: PartialOrd + Debug>(path: &str, value: T, range: RangeInclusive<T>) -> Checked {
    let suggestion = format!("use {:?} to {:?}", range.start(), range.end());
    require(range.contains(&value), path, &format!("{value:?} is out of range"), &suggestion)
}

fn one_of(path: &str, what: &str, given: &str, names: &[&str]) -> Checked {
    let problem = format!("there is no {what} `{given}`");
    require(names.contains(&given), path, &problem, &Document::suggest(given, names))
}

/// `own` are the names of the application's workloads.
pub(super) fn spec(spec: &ScenarioSpec, own: &[&str]) -> Checked {
    let ScenarioSpec { duration, cluster, settings, expect, .. } = spec;
    within("duration", duration.0, MILLI..=DURATION_MAX)?;
    within("cluster.nodes", cluster.nodes, 1..=100)?;
    within("cluster.zones", cluster.zones, 0..=cluster.nodes)?;
    within("cluster.regions", cluster.regions, 0..=cluster.nodes)?;
    for (key, span) in [
        ("round_trip", Some(cluster.round_trip)),
        ("zone_round_trip", cluster.zone_round_trip),
        ("region_round_trip", cluster.region_round_trip),
    ] {
        let range = Duration::ZERO..=settings.cluster.lease / 2;
        span.map_or(Ok(()), |span| within(&format!("cluster.{key}"), span.0, range))?;
    }
    for (key, span, is_spread, fix) in [
        ("zone", cluster.zone_round_trip, cluster.zones.max(cluster.regions) > 1, "set `zones`"),
        ("region", cluster.region_round_trip, cluster.regions > 1, "set `regions`"),
    ] {
        let path = format!("cluster.{key}_round_trip");
        let problem = format!("there is no second {key}");
        require(span.is_none() || is_spread, &path, &problem, fix)?;
    }
    let default = Config::default();
    for (key, is_unset) in [
        ("node", settings.node == default.node),
        ("http.listen", settings.http.listen == default.http.listen),
        ("cluster.seeds", settings.cluster.seeds.is_empty()),
        ("cluster.bootstrap_expect", settings.cluster.bootstrap_expect == 1),
    ] {
        let problem = format!("`{key}` is set for each node by the run");
        require(is_unset, &format!("settings.{key}"), &problem, "leave it out")?;
    }
    let mut operations = 0.0;
    for (at, it) in spec.workloads.iter().enumerate() {
        let path = |key: &str| format!("workload.{at}.{key}");
        workload(it, spec, own, path)?;
        operations += it.peak.unwrap_or(it.rate) * duration.0.as_secs_f64();
        let problem = format!("the run could have more than {OPERATIONS_MAX} operations");
        require(operations <= OPERATIONS_MAX, &path("rate"), &problem, "lower rates or duration")?;
    }
    for (at, it) in spec.faults.iter().enumerate() {
        fault(it, spec, |key| format!("fault.{at}.{key}"))?;
    }
    if let Some(random) = &spec.random {
        within("random.every", random.every.0, MILLI * 100..=DURATION_MAX)?;
        within("random.longest", random.longest.0, MILLI..=DURATION_MAX)?;
        require(
            random.kinds.iter().any(|&kind| spec.may_draw(kind, 0)),
            "random.kinds",
            "none of these can be drawn for this cluster",
            "leave it out for all",
        )?;
    }
    within("expect.recovery", expect.recovery.0, MILLI..=DURATION_MAX)?;
    within("expect.convergence", expect.convergence.0, MILLI..=DURATION_MAX)?;
    if let Some(from) = expect.level_after {
        within("expect.level_after", from.0, Duration::ZERO..=duration.0 - MILLI)?;
    }
    if expect.majority_within.is_some() {
        let is_fixed =
            !spec.faults.iter().any(|it| [FaultKind::Join, FaultKind::Drain].contains(&it.kind));
        require(
            spec.has_workload("counter")
                && is_fixed
                && spec.random.is_none()
                && cluster.nodes <= settings.cluster.replicas,
            "expect.majority_within",
            "it needs counters, and a fixed set of nodes that all hold every shard",
            "add a counter workload; use no more nodes than replicas, and no join, drain or [random]",
        )?;
    }
    require(
        expect.answer_within.is_none() || spec.has_workload("counter"),
        "expect.answer_within",
        "it is about counters, and no workload has any",
        "add a [[workload]] with kind = \"counter\"",
    )
}

fn workload(
    it: &Workload,
    spec: &ScenarioSpec,
    own: &[&str],
    path: impl Fn(&str) -> String,
) -> Checked {
    let kind = &*it.kind;
    one_of(
        &path("kind"),
        "workload",
        kind,
        &[&BASIC_WORKLOADS, &OTHER_WORKLOADS[..], own].concat(),
    )?;
    // Plans and checkers know these by name, so the application's would never run.
    let is_hidden = BASIC_WORKLOADS.contains(&kind) && own.contains(&kind);
    let problem = format!("`{kind}` is built in, and the application has a workload of that name");
    require(!is_hidden, &path("kind"), &problem, "give the application's another name")?;
    within(&path("rate"), it.rate, 0.0..=1e6)?;
    within(&path("keys"), it.keys, 1..=100_000)?;
    within(&path("skew"), it.skew, 0.0..=10.0)?;
    within(&path("sleep_ms"), it.sleep_ms, 0..=600_000)?;
    within(&path("spin_ms"), it.spin_ms, 0..=600_000)?;
    let is_window = matches!(it.shape, Shape::Surge | Shape::Ramp);
    for (key, is_set, applies, to) in [
        ("peak", it.peak.is_some(), it.shape != Shape::Steady, "a surge, a ramp or a wave"),
        ("from", it.from.is_some(), is_window, "a surge or a ramp"),
        ("until", it.until.is_some(), is_window, "a surge or a ramp"),
        ("period", it.period.is_some(), it.shape == Shape::Wave, "a wave"),
        ("sleep_ms", it.sleep_ms > 0, it.kind == "jobs", "jobs"),
        ("spin_ms", it.spin_ms > 0, it.kind == "jobs" || it.kind == "room", "jobs and rooms"),
    ] {
        let problem = format!("`{key}` is only for {to}");
        require(applies || !is_set, &path(key), &problem, "leave it out")?;
    }
    let has_peak = it.shape == Shape::Steady || it.peak.is_some();
    require(has_peak, &path("shape"), "this shape needs a `peak`", "add its highest rate")?;
    it.peak.map_or(Ok(()), |peak| within(&path("peak"), peak, it.rate..=1e6))?;
    let from = it.from.unwrap_or_default().0;
    let end = spec.duration.0;
    within(&path("from"), from, Duration::ZERO..=end - MILLI)?;
    it.until.map_or(Ok(()), |until| within(&path("until"), until.0, from + MILLI..=end))?;
    it.period.map_or(Ok(()), |period| within(&path("period"), period.0, MILLI..=DURATION_MAX))
}

fn fault(it: &FaultSpec, spec: &ScenarioSpec, path: impl Fn(&str) -> String) -> Checked {
    let late = "this is not before the end of `duration`, when all faults heal";
    require(it.at < spec.duration, &path("at"), late, "make it earlier, or the run longer")?;
    for (key, is_set) in [
        ("for", it.lasts.is_some()),
        ("nodes", it.nodes.is_some()),
        ("to", it.to.is_some()),
        ("zone", it.zone.is_some()),
        ("region", it.region.is_some()),
        ("by", it.by.is_some()),
        ("behind", it.behind.is_some()),
        ("percent", it.percent.is_some()),
        ("count", it.count.is_some()),
        ("once_ready", it.once_ready.is_some()),
    ] {
        let problem = format!("a `{}` has no `{key}`", it.kind.name());
        let suggestion = format!("its keys are at, {}", it.kind.keys().join(", "));
        require(!is_set || it.kind.keys().contains(&key), &path(key), &problem, &suggestion)?;
    }

    it.count.map_or(Ok(()), |count| within(&path("count"), count, 1..=NODES_MAX))?;
    let joins = spec.faults.iter().filter(|join| join.kind == FaultKind::Join && join.at <= it.at);
    let joined: usize = joins.map(|join| join.count.unwrap_or(1).min(NODES_MAX)).sum();
    let nodes = spec.cluster.nodes + joined;
    let crowded = format!("the cluster would have more than {NODES_MAX} nodes");
    require(nodes <= NODES_MAX, &path("count"), &crowded, "let fewer join")?;
    let names: Vec<_> = (0..nodes).map(node_name).collect();
    let names: Vec<_> = names.iter().map(|name| name.as_str()).collect();
    for (key, list) in [("nodes", &it.nodes), ("to", &it.to)] {
        let Some(list) = list else { continue };
        require(!list.is_empty(), &path(key), "it is empty", "name a node, or leave it out")?;
        list.iter().try_for_each(|name| one_of(&path(key), "node", name, &names))?;
    }
    for (key, list) in [("nodes", &it.nodes), ("to", &it.to)] {
        let is_named = |name: &&str| list.iter().flatten().any(|it| it == name);
        let has_far_side =
            !it.kind.keys().contains(&"to") || nodes > 1 && !names.iter().all(is_named);
        require(has_far_side, &path(key), "no node is left for the other side", "leave one out")?;
    }
    it.lasts.map_or(Ok(()), |lasts| within(&path("for"), lasts.0, MILLI..=DURATION_MAX))?;
    let is_apart = it.to.iter().flatten().all(|to| !it.nodes.iter().flatten().any(|it| it == to));
    require(is_apart, &path("to"), "a node is on both sides", "name it only once")?;

    let sites: Vec<_> = (0..spec.cluster.nodes).map(|node| spec.cluster.site(node)).collect();
    let zones = sites.iter().filter_map(|site| site.zone.as_deref()).collect::<VecSet<_>>();
    let regions = sites.iter().filter_map(|site| site.region.as_deref()).collect();
    for (kind, key, given, all) in [
        (FaultKind::ZoneLoss, "zone", &it.zone, zones),
        (FaultKind::RegionLoss, "region", &it.region, regions),
    ] {
        let problem = format!("there are no {key}s");
        let fix = format!("set `{key}s` in [cluster]");
        require(it.kind != kind || !all.is_empty(), &path("kind"), &problem, &fix)?;
        given.iter().try_for_each(|given| one_of(&path(key), key, given, &all))?;
    }
    let years = if it.kind == FaultKind::ClockJump { 100 } else { 1 };
    it.by.map_or(Ok(()), |by| within(&path("by"), by.0, MILLI..=DURATION_MAX * 365 * years))?;
    require(
        it.kind != FaultKind::SlowSnapshots || spec.can_slow_snapshots(it.by),
        &path("kind"),
        "a snapshot that takes so long would hold more than 4 MiB",
        "set snapshot_rate = \"64KiB\" in [settings.cluster], or a shorter `by`",
    )?;
    let range = if it.kind == FaultKind::ClockDrift { -50.0..=50.0 } else { 0.0..=100.0 };
    it.percent.map_or(Ok(()), |percent| within(&path("percent"), percent, range))
}
