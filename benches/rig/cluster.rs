//! Starts our nodes, each of which is the benchmark's own program.

use std::{process::Command, time::Duration};

use super::{Process, Rig, free_port, program, secret};

/// A cluster on default settings, with a secret. Its nodes are called a, b and so on.
pub struct ClusterSpec {
    ports: Vec<u16>,
    variables: Vec<(&'static str, String)>,
    sync_delay: Duration,
}

impl ClusterSpec {
    pub fn nodes(count: usize) -> Self {
        let ports: Vec<_> = (0..count).map(|_| free_port()).collect();
        let seeds: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        let mut variables = vec![("GREENROOM_CLUSTER_SECRET", secret())];
        if count > 1 {
            variables.push(("GREENROOM_CLUSTER_SEEDS", seeds.join(",")));
            variables.push(("GREENROOM_CLUSTER_BOOTSTRAP_EXPECT", count.to_string()));
        }
        Self { ports, variables, sync_delay: Duration::ZERO }
    }

    pub fn shards(mut self, count: u16) -> Self {
        self.variables.push(("GREENROOM_CLUSTER_SHARDS", count.to_string()));
        self
    }

    pub fn settings(mut self, variables: &[(&'static str, &str)]) -> Self {
        self.variables.extend(variables.iter().map(|&(name, value)| (name, value.into())));
        self
    }

    pub fn sync_delay(self, sync_delay: Duration) -> Self {
        Self { sync_delay, ..self }
    }

    /// Returns when the cluster has settled.
    pub fn start(&self) -> Rig {
        let mut rig = Rig::empty();
        for &port in &self.ports {
            self.add(&mut rig, port);
        }
        rig.ask_all(&format!("settle {}", self.ports.len()));
        rig
    }

    /// Starts one more node, and returns when it has its share.
    pub fn join(&self, rig: &mut Rig) {
        self.add(rig, free_port());
        rig.ask_all(&format!("settle {}", rig.callers.len()));
    }

    fn add(&self, rig: &mut Rig, port: u16) {
        let name = ('a'..).nth(rig.callers.len()).unwrap().to_string();
        let mut command = own_program(self.sync_delay);
        command.envs(self.variables.iter().cloned());
        command.env("GREENROOM_NODE_NAME", &name);
        command.env("GREENROOM_NODE_LISTEN", format!("127.0.0.1:{port}"));
        command.env("GREENROOM_NODE_DATA_DIR", rig.folder().join(&name));
        rig.callers.push(Process::start(&format!("node {name}"), &mut command));
    }
}

impl Rig {
    /// Our actors without a node, and so without an architect.
    pub fn bare_actors() -> Self {
        let mut rig = Self::empty();
        rig.callers.push(Process::start("bare actors", own_program(Duration::ZERO).arg("bare")));
        rig
    }
}

/// Deaf to the settings of whoever runs the benchmark.
fn own_program(sync_delay: Duration) -> Command {
    let mut command = program(std::env::current_exe().unwrap(), sync_delay);
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("GREENROOM_") {
            command.env_remove(name);
        }
    }
    command.arg("node").env("NO_COLOR", "1");
    command
}
