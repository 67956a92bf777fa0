//! The ranges of settings, and the rules between them.

use std::{fmt::Debug, ops::RangeInclusive, time::Duration};

use super::{
    Config,
    load::{Invalid, Settings},
};
use crate::architect;

pub(super) const MIB: u64 = 1024 * 1024;

/// Zones and regions travel in gossip and in the roster.
const LABEL_BYTES_MAX: usize = 128;

pub(super) fn invalid(
    key: &'static str,
    problem: impl Into<String>,
    suggestion: impl Into<String>,
) -> Result<(), Invalid> {
    Err(Invalid { key, problem: problem.into(), suggestion: suggestion.into() })
}

pub(super) fn within<T: PartialOrd + Debug>(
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

pub(super) fn label(key: &'static str, text: &str) -> Result<(), Invalid> {
    if (1..=LABEL_BYTES_MAX).contains(&text.len()) && !text.chars().any(char::is_control) {
        return Ok(());
    }
    invalid(
        key,
        "this is no usable name",
        format!("use 1 to {LABEL_BYTES_MAX} bytes without control characters"),
    )
}

impl Settings for Config {
    fn check(&self) -> Result<(), Invalid> {
        let Self { cluster, node, http, log, actors, entities, cache, architect } = self;
        let secs = Duration::from_secs;
        cluster.check(node.listen)?;
        node.check()?;
        http.check()?;
        log.check()?;
        if http.listen == node.listen && node.listen.port() != 0 {
            return invalid(
                "http.listen",
                "it is the same as node.listen",
                "give each its own port",
            );
        }
        if let Err((key, rule)) = actors.check().and_then(|()| cache.check()) {
            return invalid(key, format!("it {rule}"), "leave it out for the default");
        }
        within("entities.key_retention", entities.key_retention, secs(10)..=secs(365 * 24 * 3600))?;
        within("cache.memory_limit", cache.memory_limit, MIB..=MIB * MIB * 16)?;
        check_architect(architect)
    }
}

fn check_architect(config: &architect::Config) -> Result<(), Invalid> {
    let millis = Duration::from_millis;
    let secs = Duration::from_secs;
    let lists = [&config.off, &config.recommend, &config.apply];
    for (at, key) in [(1, "architect.recommend"), (2, "architect.apply")] {
        let is_named = |action: &&_| lists[..at].iter().any(|list| list.contains(action));
        if let Some(action) = lists[at].iter().find(is_named) {
            let suggestion = "name it in only one of off, recommend and apply";
            return invalid(key, format!("{action} has two modes"), suggestion);
        }
    }
    within("architect.saturation", config.saturation, 0.05..=1.0)?;
    within("architect.idle", config.idle, 0.01..=0.5)?;
    if config.idle >= config.saturation {
        let problem = format!("{} is not above architect.idle", config.saturation);
        return invalid("architect.saturation", problem, "raise it, or lower architect.idle");
    }
    within("architect.imbalance", config.imbalance, 0.01..=10.0)?;
    within("architect.run_queue", config.run_queue, 1..=1_000_000)?;
    within("architect.memory", config.memory, 0.1..=1.0)?;
    within("architect.actors", config.actors, 1..=1_000_000_000)?;
    within("architect.mailbox", config.mailbox, 1..=1_000_000_000)?;
    within("architect.mailbox_share", config.mailbox_share, 0.1..=1.0)?;
    within("architect.latency", config.latency, millis(1)..=secs(60))?;
    within("architect.resource_use", config.resource_use, 0.2..=1.0)?;
    within("architect.hot_reads", config.hot_reads, 1..=1_000_000_000)?;
    within("architect.stall_after", config.stall_after, secs(3)..=secs(3600))?;
    within("architect.nodes_min", config.nodes_min, 1..=1000)?;
    within("architect.nodes_max", config.nodes_max, config.nodes_min..=1000)?;
    within("architect.provision_timeout", config.provision_timeout, secs(1)..=secs(86_400))?;
    config.preferred_region.iter().try_for_each(|it| label("architect.preferred_region", it))?;
    let has_program = config.provision_command.first().is_some_and(|program| !program.is_empty());
    match config.provisioner == architect::ProvisionerKind::Command && !has_program {
        true => invalid(
            "architect.provisioner",
            "there is no command to run",
            "set architect.provision_command, such as [\"./scale.sh\"]",
        ),
        false => Ok(()),
    }
}
