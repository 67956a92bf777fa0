//! The workloads and the scenarios that are built in, by name.

/// The workloads whose operations are planned one by one, and that every runner has.
pub(crate) const BASIC_WORKLOADS: [&str; 3] = ["counter", "room", "jobs"];

/// Those that `workloads::equip` adds to a simulation, in the order in which a report lists their checks.
pub(crate) const OTHER_WORKLOADS: [&str; 17] = [
    "database_read",
    "database_write",
    "database_resize",
    "hot_table",
    "near_reads",
    "queries",
    "slow_stage",
    "failing_child",
    "cache_tiers",
    "cache_split",
    "queue",
    "pipeline",
    "crash_loop",
    "routed",
    "timers",
    "sagas",
    "messages",
];

/// The name and the text of each file in `simulations`.
pub(crate) fn built_in() -> impl Iterator<Item = (&'static str, &'static str)> {
    macro_rules! files {
        ($($name:literal),*) => {
            [$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/simulations/", $name, ".toml")))),*]
        };
    }
    files![
        "blackout",
        "busy-database",
        "cache-split",
        "cache-tiers",
        "cuts",
        "daily-wave",
        "disks",
        "everything",
        "failing-child",
        "failover",
        "hot-shard",
        "hot-table",
        "job-queue",
        "kills",
        "near-cache",
        "nodes-15",
        "nodes-5",
        "nodes-50",
        "partitioned-supervisors",
        "pipelines",
        "random",
        "region-loss",
        "resource-pools",
        "restart-then-crash",
        "rolling-restart",
        "routing",
        "sagas",
        "slow-stage",
        "soak",
        "split-brain",
        "surge",
        "upgrade",
        "zone-loss"
    ]
    .into_iter()
}
