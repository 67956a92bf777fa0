//! The ranges of settings, and the rules between them.

use std::{fmt::Debug, ops::RangeInclusive, time::Duration};

use super::{
    Config,
    load::{Invalid, Settings},
};

const MIB: u64 = 1024 * 1024;

/// Each shard is a key in its leader's gossip, and a Raft group to keep alive.
const SHARDS_MAX: u16 = 512;

/// Zones and regions travel in gossip and in the roster.
const LABEL_BYTES_MAX: usize = 128;

/// They travel in one value of gossip.
const CAPABILITIES_MAX: usize = 32;

fn invalid(
    key: &'static str,
    problem: impl Into<String>,
    suggestion: impl Into<String>,
) -> Result<(), Invalid> {
    Err(Invalid { key, problem: problem.into(), suggestion: suggestion.into() })
}

fn within<T: PartialOrd + Debug>(
    key: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    if range.contains(&value) {
        return Ok(());
    }
    invalid(
        key,
        format!("{value:?} is out of range"),
        format!("use {:?} to {:?}", range.start(), range.end()),
    )
}

fn label(key: &'static str, text: &str) -> Result<(), Invalid> {
    if (1..=LABEL_BYTES_MAX).contains(&text.len()) && !text.chars().any(char::is_control) {
        return Ok(());
    }
    invalid(
        key,
        "this is no usable name",
        format!("use 1 to {LABEL_BYTES_MAX} bytes without control characters"),
    )
}

fn is_host_and_port(seed: &str) -> bool {
    let is_host = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    match seed.parse::<std::net::SocketAddr>() {
        Ok(address) => address.port() != 0,
        Err(_) => seed.rsplit_once(':').is_some_and(|(host, port)| {
            is_host(host) && port.parse::<u16>().is_ok_and(|it| it != 0)
        }),
    }
}

impl Settings for Config {
    fn check(&self) -> Result<(), Invalid> {
        let Self { cluster, node, http, actors, entities, cache, architect } = self;
        let (millis, secs) = (Duration::from_millis, Duration::from_secs);
        label("cluster.name", &cluster.name)?;
        if let Some(seed) = cluster.seeds.iter().find(|seed| !is_host_and_port(seed)) {
            return invalid(
                "cluster.seeds",
                format!("{seed:?} is no host and port"),
                "write it like \"127.0.0.1:7101\"",
            );
        }
        within("cluster.bootstrap_expect", cluster.bootstrap_expect, 1..=100)?;
        within("cluster.replicas", cluster.replicas, 1..=9)?;
        within("cluster.shards", cluster.shards, 1..=SHARDS_MAX)?;
        within("cluster.lease", cluster.lease, millis(500)..=secs(60))?;
        within("cluster.gossip_interval", cluster.gossip_interval, millis(50)..=secs(10))?;
        within("cluster.hand_over_timeout", cluster.hand_over_timeout, millis(100)..=secs(600))?;
        within("cluster.snapshot_rate", cluster.snapshot_rate, MIB / 16..=MIB * MIB)?;

        node.zone.iter().try_for_each(|zone| label("node.zone", zone))?;
        node.region.iter().try_for_each(|region| label("node.region", region))?;
        within("node.capabilities", node.capabilities.len(), 0..=CAPABILITIES_MAX)?;
        node.capabilities.iter().try_for_each(|it| label("node.capabilities", it))?;
        if node.data_dir.as_os_str().is_empty() {
            return invalid("node.data_dir", "it is empty", "name a folder, such as \"data/a\"");
        }
        for (key, address) in [("node.listen", node.listen), ("http.listen", http.listen)] {
            if !address.ip().is_loopback() {
                let problem =
                    format!("{address} is beyond loopback, and connections are not authenticated");
                return invalid(key, problem, format!("use \"127.0.0.1:{}\"", address.port()));
            }
        }
        if let Some(address) = node.advertise.filter(|it| it.ip().is_unspecified()) {
            return invalid(
                "node.advertise",
                format!("no node can connect to {address}"),
                "give the address that others see",
            );
        }
        if http.listen == node.listen && node.listen.port() != 0 {
            return invalid(
                "http.listen",
                "it is the same as node.listen",
                "give each its own port",
            );
        }
        within("http.body_limit", http.body_limit, 1024..=8 * MIB)?;
        if let Err((key, rule)) = actors.check().and_then(|()| cache.check()) {
            return invalid(key, format!("it {rule}"), "leave it out for the default");
        }
        within("entities.key_retention", entities.key_retention, secs(10)..=secs(365 * 24 * 3600))?;
        within("cache.memory_limit", cache.memory_limit, MIB..=MIB * MIB * 16)?;
        within("architect.saturation", architect.saturation, 0.05..=1.0)
    }
}
