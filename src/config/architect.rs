//! The ranges of the `[architect]` section, and the rules between its keys.

use std::time::Duration;

use super::{
    check::{invalid, label, within},
    error::Invalid,
};
use crate::architect;

pub(super) fn check(config: &architect::Config) -> Result<(), Invalid> {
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
    if config.provisioner == architect::ProvisionerKind::Command && !has_program {
        let suggestion = r#"set architect.provision_command, such as ["./scale.sh"]"#;
        return invalid("architect.provisioner", "there is no command to run", suggestion);
    }
    Ok(())
}
