//! A supervisor whose children are spread by key over partitions that fail apart.

use std::{fmt, sync::Arc, time::Duration};

use actix::{Actor, Context};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Actors, Address, Backoff, Exit, SpawnError, Spec, Supervisor, SupervisorSpec,
    backoff::Intensity, family::Family, partitions::Partitions,
};

/// Every status lists them all, and the architect reads one several times a second.
const PARTITIONS_MAX: usize = 1024;

/// How to partition a supervisor, and when a partition gives up.
#[derive(Debug, Clone)]
#[must_use]
pub struct PartitionedSpec {
    supervisor: SupervisorSpec,
    min: usize,
    max: usize,
    backoff: Backoff,
}

impl PartitionedSpec {
    /// A supervisor of 4 partitions, which can be resized up to 256. Its name must be unique among
    /// the node's actors and supervisors.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            supervisor: SupervisorSpec::new(name),
            min: 4,
            max: 256,
            backoff: Backoff::default(),
        }
    }

    /// It starts with `min` partitions, and can be resized up to `max`.
    pub fn partitions(mut self, min: usize, max: usize) -> Self {
        (self.min, self.max) = (min, max);
        self
    }

    /// After `max_restarts` of one partition's children within `window`, the next failure takes
    /// that partition down.
    pub fn intensity(mut self, max_restarts: u32, window: Duration) -> Self {
        self.supervisor = self.supervisor.intensity(max_restarts, window);
        self
    }

    /// The delays for which a partition stays down.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.backoff = backoff;
        self
    }
}

/// Why a partitioned supervisor was not started or resized.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PartitionError {
    /// The bounds are not `1 <= min <= max <= 1,024`.
    #[error(
        "supervisor {name:?} cannot have {min} to {max} partitions: it needs 1 <= min <= max <= \
         {PARTITIONS_MAX}"
    )]
    #[non_exhaustive]
    Bounds {
        /// The supervisor.
        name: String,
        /// The minimum that was asked for.
        min: usize,
        /// The maximum that was asked for.
        max: usize,
    },
    /// The number is outside the supervisor's bounds.
    #[error("supervisor {name:?} has {min} to {max} partitions, so it cannot have {wanted}")]
    #[non_exhaustive]
    Size {
        /// The supervisor.
        name: String,
        /// Its minimum.
        min: usize,
        /// Its maximum.
        max: usize,
        /// The number that was asked for.
        wanted: usize,
    },
    /// No partitioned supervisor of this name runs on the node.
    #[error("no partitioned supervisor named {0:?} runs on this node")]
    Unknown(String),
    /// The name or the intensity was refused, or its own supervisor is not running.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}

/// The state of a partitioned supervisor.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionedStatus {
    /// Unique on the node.
    pub name: String,
    /// The fewest partitions it may have.
    pub min: usize,
    /// The most partitions it may have.
    pub max: usize,
    /// All partitions together. Its counters run from the start, and only grow.
    pub total: PartitionStatus,
    /// Each partition. Their counters run from the last resize.
    pub partitions: Vec<PartitionStatus>,
}

/// The load and the failures of a partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// Its children, running or waiting to be restarted.
    pub children: usize,
    /// Restarts of children that had failed themselves.
    pub restarts: u64,
    /// The times that it gave up and was taken down.
    pub escalations: u64,
    /// Children that those escalations stopped, although they were running.
    pub bystanders: u64,
}

/// A supervisor for many independent children, which a key spreads over partitions.
///
/// Each partition has a restart budget of its own. One that has spent it stops its children, and
/// starts them again after a delay; no other partition notices, and the whole never gives up.
#[derive(Clone)]
pub struct PartitionedSupervisor {
    name: Arc<str>,
    supervisor: Supervisor,
}

impl PartitionedSupervisor {
    /// Adds an actor to the partition of `key`, and waits until it has started. Children with the
    /// same key always share a partition.
    ///
    /// # Errors
    /// A first start that fails is not retried, and costs the partition nothing.
    pub async fn spawn<A>(
        &self,
        key: impl AsRef<[u8]>,
        mut spec: Spec<A>,
    ) -> Result<Address<A>, SpawnError>
    where
        A: Actor<Context = Context<A>>,
    {
        spec.terms.key = xxh3_64(key.as_ref());
        self.supervisor.spawn(spec).await
    }

    /// Adds a supervisor to the partition of `key`.
    ///
    /// # Errors
    /// If its name is taken or not valid, or this supervisor is not running.
    pub fn supervise(
        &self,
        key: impl AsRef<[u8]>,
        mut spec: SupervisorSpec,
    ) -> Result<Supervisor, SpawnError> {
        spec.terms.key = xxh3_64(key.as_ref());
        self.supervisor.supervise(spec)
    }

    /// The index of the partition that `key` is in now.
    pub fn partition_of(&self, key: impl AsRef<[u8]>) -> usize {
        let hash = xxh3_64(key.as_ref());
        self.supervisor.family.partitions(|partitions| partitions.index(hash)).unwrap_or_default()
    }

    /// Changes the number of partitions. Every child is at once in the partition of its key, and
    /// none is restarted for that.
    ///
    /// # Errors
    /// If `partitions` is outside the bounds, or the supervisor has ended.
    pub fn resize(&self, partitions: usize) -> Result<(), PartitionError> {
        resize(&self.name, Some(&self.supervisor.family), partitions)
    }

    /// The state at this moment.
    pub fn status(&self) -> PartitionedStatus {
        self.supervisor.family.partitions(|partitions| partitions.status()).unwrap_or_default()
    }

    /// Stops its children, last first, and ends it.
    pub fn stop(&self) {
        self.supervisor.stop();
    }

    /// Resolves when it has ended for good, after its children.
    pub fn watch(&self) -> impl Future<Output = Exit> + Send + use<> {
        self.supervisor.watch()
    }
}

impl fmt::Debug for PartitionedSupervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PartitionedSupervisor({:?})", self.name)
    }
}

impl Supervisor {
    /// Adds a partitioned supervisor, which has no children yet.
    ///
    /// # Errors
    /// If the specification cannot work, its name is taken, or this supervisor is not running.
    pub fn supervise_partitioned(
        &self,
        spec: PartitionedSpec,
    ) -> Result<PartitionedSupervisor, PartitionError> {
        let PartitionedSpec { supervisor, min, max, backoff } = spec;
        let name = supervisor.terms.name.clone().unwrap_or_default();
        if !(1 <= min && min <= max && max <= PARTITIONS_MAX) {
            return Err(PartitionError::Bounds { name: name.to_string(), min, max });
        }
        let intensity = supervisor.intensity.unwrap_or_else(|| Intensity::default_of(&self.actors));
        let partitions = Partitions::new(&name, (min, max), intensity, backoff);
        let supervisor = self.add_supervisor(supervisor, Some(partitions))?;
        self.actors.core.root.list_partitioned(&name, &supervisor.family);
        Ok(PartitionedSupervisor { name, supervisor })
    }
}

impl Actors {
    /// Adds a partitioned supervisor to the root supervisor.
    ///
    /// # Errors
    /// If the specification cannot work, its name is taken, or the node is shutting down.
    pub fn supervise_partitioned(
        &self,
        spec: PartitionedSpec,
    ) -> Result<PartitionedSupervisor, PartitionError> {
        self.root().supervise_partitioned(spec)
    }

    /// The state of each partitioned supervisor on the node, by name.
    pub(crate) fn partitioned(&self) -> Vec<PartitionedStatus> {
        let families = self.core.root.partitioned();
        families.iter().filter_map(|(_, family)| family.partitions(|it| it.status())).collect()
    }

    /// As [`PartitionedSupervisor::resize`], by name.
    ///
    /// # Errors
    /// If there is no such supervisor, or `partitions` is outside its bounds.
    pub(crate) fn resize_partitioned(
        &self,
        name: &str,
        partitions: usize,
    ) -> Result<(), PartitionError> {
        let families = self.core.root.partitioned();
        let found = families.iter().find(|(listed, _)| **listed == *name);
        resize(name, found.map(|(_, family)| family), partitions)
    }
}

fn resize(name: &str, family: Option<&Arc<Family>>, count: usize) -> Result<(), PartitionError> {
    let running = family.filter(|family| !family.has_ended());
    let resized = running.and_then(|family| family.partitions(|it| it.resize(count)));
    resized.unwrap_or_else(|| Err(PartitionError::Unknown(name.to_owned())))
}
