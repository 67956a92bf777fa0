//! The scenario file: a cluster, its load, its faults, and what is expected of it.

mod format;
#[cfg(test)]
mod tests;
mod validate;

use std::path::Path;

pub(crate) use self::format::{
    FaultKind, FaultSpec, Random, Shape, Span, Spec, Topology, Workload,
};
use super::parts;
use crate::config::{ConfigError, Document};

/// The workloads that every runner has.
pub(crate) const WORKLOADS: [&str; 3] = ["counter", "room", "jobs"];

/// The name and the text of each file in `simulations`.
pub(crate) fn built_in() -> impl Iterator<Item = (&'static str, &'static str)> {
    CORE.iter().chain(parts::ALL.iter().flat_map(|part| part.scenarios)).copied()
}

const CORE: &[(&str, &str)] = files![
    "blackout",
    "cuts",
    "daily-wave",
    "disks",
    "everything",
    "failover",
    "hot-shard",
    "kills",
    "nodes-15",
    "nodes-5",
    "nodes-50",
    "random",
    "region-loss",
    "restart-then-crash",
    "rolling-restart",
    "soak",
    "split-brain",
    "surge",
    "upgrade",
    "zone-loss"
];

/// A checked scenario file. With a seed, it decides every fault and every call of a run.
#[derive(Debug, Clone)]
pub(crate) struct Scenario {
    name: String,
    pub(crate) spec: Spec,
}

impl Scenario {
    /// Reads a file. It may use the built-in workloads, and those named in `workloads`.
    ///
    /// # Errors
    /// Names the file and line, and suggests a fix.
    pub(crate) fn load(file: &Path, workloads: &[&str]) -> Result<Self, ConfigError> {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        Self::of(&name, &Document::read(file)?, workloads)
    }

    /// Like [`Scenario::load`], for a file's text.
    ///
    /// # Errors
    /// Names the line, and suggests a fix.
    pub(crate) fn parse(name: &str, text: &str, workloads: &[&str]) -> Result<Self, ConfigError> {
        Self::of(name, &Document::new(name, text), workloads)
    }

    /// Its file's name, without folder and extension.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// What it says of itself.
    pub(crate) fn description(&self) -> &str {
        &self.spec.description
    }

    fn of(name: &str, document: &Document, workloads: &[&str]) -> Result<Self, ConfigError> {
        let spec: Spec = document.parse()?;
        document.check("settings", &spec.settings)?;

        validate::spec(&spec, workloads)
            .map_err(|it| document.mistake(&it.path, &it.problem, &it.suggestion))?;
        Ok(Self { name: name.into(), spec })
    }
}
