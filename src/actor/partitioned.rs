//! A supervisor whose children are spread by key over partitions that fail apart.

use std::{fmt, sync::Arc, time::Duration};

use actix::{Actor, Context};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Actors, Address, Backoff, Exit, PartitionError, PartitionedStatus, SpawnError, Spec,
    Supervisor, SupervisorSpec, partitions::Partitions, supervisor_state::SupervisorState,
};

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
        self.min = min;
        self.max = max;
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
        spec.child_spec.key = xxh3_64(key.as_ref());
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
        spec.child_spec.key = xxh3_64(key.as_ref());
        self.supervisor.supervise(spec)
    }

    /// The index of the partition that `key` is in now.
    pub fn partition_of(&self, key: impl AsRef<[u8]>) -> usize {
        let hash = xxh3_64(key.as_ref());
        self.supervisor.state.partitions(|partitions| partitions.index(hash)).unwrap_or_default()
    }

    /// Changes the number of partitions. Every child is at once in the partition of its key, and
    /// none is restarted for that.
    ///
    /// # Errors
    /// If `partitions` is outside the bounds, or the supervisor has ended.
    pub fn resize(&self, partitions: usize) -> Result<(), PartitionError> {
        resize(&self.name, Some(&self.supervisor.state), partitions)
    }

    /// The state at this moment.
    pub fn status(&self) -> PartitionedStatus {
        self.supervisor.state.partitions(|partitions| partitions.status()).unwrap_or_default()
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
        let name = supervisor.child_spec.name.clone().unwrap_or_default();
        let intensity = supervisor.intensity.unwrap_or(self.system.default_intensity());
        let partitions = Partitions::new(&name, min, max, intensity, backoff)?;
        let supervisor = self.add_supervisor(supervisor, Some(partitions))?;
        self.system.partitioned.insert(&name, &supervisor.state);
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
        let running =
            self.system.partitioned.all().into_iter().filter(|it| !it.control.has_ended());
        running.filter_map(|state| state.partitions(|it| it.status())).collect()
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
        resize(name, self.system.partitioned.get(name).as_ref(), partitions)
    }
}

fn resize(
    name: &str,
    state: Option<&Arc<SupervisorState>>,
    count: usize,
) -> Result<(), PartitionError> {
    let running = state.filter(|state| !state.control.has_ended());
    let resized = running.and_then(|state| state.partitions(|it| it.resize(count)));
    resized.unwrap_or_else(|| Err(PartitionError::Unknown(name.to_owned())))
}
