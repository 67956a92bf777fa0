//! The `[architect]` section.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::Action;
use crate::codec::units::{duration, size};

/// What the architect does with a decision that has passed the gate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// Nothing, not even a record.
    Off,
    /// Records it, and acts only when an operator approves.
    Recommend,
    /// Acts.
    #[default]
    Apply,
}

/// The provisioners that need no code.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProvisionerKind {
    /// Nodes are only recommended, unless the builder was given a
    /// [`Provisioner`](super::Provisioner).
    #[default]
    None,
    /// Runs [`provision_command`](Config::provision_command).
    Command,
    /// Starts this program's `node` command on this machine.
    Local,
}

/// The `[architect]` section. Give all nodes the same, since any may decide for the cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// For every action that none of the next three lists names.
    pub mode: Mode,
    /// Actions that are never considered.
    pub off: Vec<Action>,
    /// Actions that wait for approval.
    pub recommend: Vec<Action>,
    /// Actions that are taken.
    pub apply: Vec<Action>,

    /// The mean utilisation of a node's schedulers from which it counts as saturated: 0.85.
    pub saturation: f64,
    /// The mean utilisation below which it counts as idle: 0.2.
    pub idle: f64,
    /// The coefficient of variation of that utilisation from which actors are rebalanced: 0.15.
    pub imbalance: f64,
    /// The actors waiting for each scheduler from which run queues count as long: 64.
    pub run_queue: usize,
    /// The share of the available memory from which a node frees some: 0.8.
    pub memory: f64,
    /// The memory that the process should stay within, if that is less than the machine and its
    /// control groups allow. The default, 0, sets none. Near it, new sharded actors and entities
    /// replace the idlest, or are refused.
    #[serde(with = "size")]
    pub memory_limit: u64,
    /// The most actors that a node should have: 500,000.
    pub actors: usize,
    /// The depth above which a mailbox is named: 10,000.
    pub mailbox: usize,
    /// The share of its capacity from which a smaller mailbox is named: 0.8.
    pub mailbox_share: f64,
    /// The goal for the 95th percentile of the time from sending a message until it has been
    /// handled: 200 ms.
    #[serde(with = "duration")]
    pub latency: Duration,
    /// The share of a resource pool in use above which it grows: 0.9.
    pub resource_use: f64,
    /// The reads a second from one node to one shard that earn it a read replica: 100.
    pub hot_reads: u64,

    /// How long a slow signal must last, such as utilisation or latency: 5 min.
    #[serde(with = "duration")]
    pub sustain: Duration,
    /// How long an urgent signal must last, such as a saturated node with work waiting: 5 s.
    #[serde(with = "duration")]
    pub move_after: Duration,
    /// How long a shard must be quiet before its lead returns or its read replica goes: 5 min.
    #[serde(with = "duration")]
    pub return_after: Duration,
    /// How long workers and the like must have been spare before they are removed: 20 s.
    #[serde(with = "duration")]
    pub shrink_after: Duration,
    /// How long a node must be gone before its replicas are placed elsewhere: 1 min. Set it above
    /// the time that a restart takes.
    #[serde(with = "duration")]
    pub replace_after: Duration,
    /// How long a scheduler must be blocked before that is reported: 10 s. A node on which all are
    /// loses its leads.
    #[serde(with = "duration")]
    pub stall_after: Duration,

    /// The most leads and read replicas that are moved in a minute: 12.
    pub moves_per_minute: usize,
    /// The fewest schedulers. The default, 0, means half of those at the start.
    pub schedulers_min: usize,
    /// The size up to which a near cache grows: 256 MiB.
    #[serde(with = "size")]
    pub near_cache_max: u64,
    /// The region whose nodes lead the shards.
    pub preferred_region: Option<String>,

    /// The fewest nodes. There are never fewer than `cluster.replicas` or
    /// `cluster.bootstrap_expect`.
    pub nodes_min: usize,
    /// The most nodes that the architect asks for: 16.
    pub nodes_max: usize,
    /// Who adds and removes nodes.
    pub provisioner: ProvisionerKind,
    /// The program and the arguments of the provisioner `command`. No shell reads them.
    pub provision_command: Vec<String>,
    /// Where the provisioner `local` keeps its nodes. By default it is beside `node.data_dir`.
    pub provision_dir: Option<PathBuf>,
    /// How long a node may take to join or to be drained: 10 min.
    #[serde(with = "duration")]
    pub provision_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let secs = Duration::from_secs;
        Self {
            mode: Mode::Apply,
            off: Vec::new(),
            recommend: Vec::new(),
            apply: Vec::new(),
            saturation: 0.85,
            idle: 0.2,
            imbalance: 0.15,
            run_queue: 64,
            memory: 0.8,
            memory_limit: 0,
            actors: 500_000,
            mailbox: 10_000,
            mailbox_share: 0.8,
            latency: Duration::from_millis(200),
            resource_use: 0.9,
            hot_reads: 100,
            sustain: secs(300),
            move_after: secs(5),
            return_after: secs(300),
            shrink_after: secs(20),
            replace_after: secs(60),
            stall_after: secs(10),
            moves_per_minute: 12,
            schedulers_min: 0,
            near_cache_max: 256 * 1024 * 1024,
            preferred_region: None,
            nodes_min: 1,
            nodes_max: 16,
            provisioner: ProvisionerKind::None,
            provision_command: Vec::new(),
            provision_dir: None,
            provision_timeout: secs(600),
        }
    }
}

impl Config {
    /// The mode in force for `action`.
    pub(crate) fn mode_of(&self, action: Action) -> Mode {
        let lists = [
            (&self.off, Mode::Off),
            (&self.recommend, Mode::Recommend),
            (&self.apply, Mode::Apply),
        ];
        lists.iter().find(|(list, _)| list.contains(&action)).map_or(self.mode, |(_, mode)| *mode)
    }
}
