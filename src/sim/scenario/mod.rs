//! The scenario file: a cluster, its load, its faults, and what is expected of it.

mod catalog;
mod format;
mod survivable;
#[cfg(test)]
mod tests;
mod validate;

use std::path::Path;

#[cfg(feature = "cli")]
pub(crate) use self::catalog::BASIC_WORKLOADS;
pub(crate) use self::{
    catalog::{OTHER_WORKLOADS, built_in},
    format::{
        FaultKind, FaultSpec, RandomFaults, ScenarioSpec, Shape, Span, Topology, Workload, name_of,
    },
    survivable::{SLOW_SNAPSHOT, snapshot_bytes},
};
use crate::config::{ConfigError, Document};

/// A checked scenario file. With a seed, it decides every fault and every call of a run.
#[derive(Debug, Clone)]
pub(crate) struct Scenario {
    /// Its file's name, without folder and extension.
    pub(crate) name: String,
    pub(crate) spec: ScenarioSpec,
}

impl Scenario {
    /// Reads a file. It may use the built-in workloads, and those named in `workloads`.
    ///
    /// # Errors
    /// Names the file and line, and suggests a fix.
    pub(crate) fn load(file: &Path, workloads: &[&str]) -> Result<Self, ConfigError> {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        Self::from_document(&name, &Document::read(file)?, workloads)
    }

    /// Like [`Scenario::load`], for a file's text.
    ///
    /// # Errors
    /// Names the line, and suggests a fix.
    pub(crate) fn parse(name: &str, text: &str, workloads: &[&str]) -> Result<Self, ConfigError> {
        Self::from_document(name, &Document::new(name, text), workloads)
    }

    fn from_document(
        name: &str,
        document: &Document,
        workloads: &[&str],
    ) -> Result<Self, ConfigError> {
        let spec: ScenarioSpec = document.parse()?;
        document.check("settings", &spec.settings)?;

        validate::spec(&spec, workloads)
            .map_err(|it| document.mistake(&it.path, &it.problem, &it.suggestion))?;
        Ok(Self { name: name.into(), spec })
    }
}
