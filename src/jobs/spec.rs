//! The description of a queue.

use std::{
    any::{TypeId, type_name},
    fmt,
    marker::PhantomData,
    sync::Arc,
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    actor::Backoff,
    pool::PoolSpec,
    shard::{Format, Release},
};

/// A name is part of every stored key, and of routes of the HTTP API.
const NAME_BYTES_MAX: usize = 64;

/// Jobs are stored and copied in batches, which must stay small.
const JOB_BYTES_MAX: usize = 1024 * 1024;

/// A shorter lease could not be renewed in time.
const LEASE_MIN: Duration = Duration::from_secs(1);

/// Keeps deadlines within the clock's range.
const SPAN_MAX: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// A queue of jobs of type `J`, to be given to a node's builder. Every node must have the same
/// queues, also a node that neither enqueues nor runs their jobs.
#[must_use]
pub struct QueueSpec<J> {
    pub(crate) settings: QueueSettings,
    job: PhantomData<fn(J) -> J>,
}

/// A [`QueueSpec`] with the job's type erased.
#[derive(Debug)]
pub(crate) struct QueueSettings {
    pub(super) name: Arc<str>,
    /// For a task queue, the name that workflows know it by. Their service keeps its partitions.
    pub(super) task_queue: Option<Arc<str>>,
    pub(super) job: (TypeId, &'static str),
    pub(super) capability: Option<String>,
    pub(super) capacity: u64,
    pub(super) job_bytes: usize,
    pub(super) attempts: u32,
    pub(super) backoff: Backoff,
    pub(super) timeout: Duration,
    /// `None` for the default, which depends on the cluster's lease.
    pub(super) lease: Option<Duration>,
    pub(super) stop_timeout: Duration,
    pub(super) workers: (usize, usize),
    /// The version of the jobs that are enqueued.
    writes_version: u32,
    /// The highest that workers read.
    reads_version: u32,
}

impl<J: Serialize + DeserializeOwned + 'static> QueueSpec<J> {
    /// The name has 1 to 64 letters, digits, `-`, `_` or `.`. It is stored with every job, so it
    /// must never change. A node refuses to start with a name or a setting that cannot work.
    pub fn new(name: impl AsRef<str>) -> Self {
        let settings = QueueSettings {
            name: name.as_ref().into(),
            task_queue: None,
            job: (TypeId::of::<J>(), type_name::<J>()),
            capability: None,
            capacity: 1_000_000,
            job_bytes: 256 * 1024,
            attempts: 10,
            backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(100)),
            timeout: Duration::from_secs(600),
            lease: None,
            stop_timeout: Duration::from_secs(10),
            workers: (1, 64),
            writes_version: 1,
            reads_version: 1,
        };
        Self { settings, job: PhantomData }
    }

    /// A task queue of workflows.
    pub(crate) fn task_queue(name: &str) -> Self {
        let mut spec = Self::new(format!("workflows.{name}"));
        spec.settings.task_queue = Some(name.into());
        spec
    }

    /// The version of the jobs that this release enqueues: 1 by default. Raise it when an earlier
    /// release's workers could not run them; they are then refused until every node reads it.
    pub fn version(mut self, version: u32) -> Self {
        self.settings.writes_version = version;
        self
    }

    /// Says that this release's workers can run jobs up to a later `version` than it enqueues. The
    /// next release can then enqueue those from its first node on.
    pub fn reads_version(mut self, version: u32) -> Self {
        self.settings.reads_version = version;
        self
    }

    /// Runs its jobs only on nodes that have `capability` in `node.capabilities`.
    pub fn requires(mut self, capability: &str) -> Self {
        self.settings.capability = Some(capability.into());
        self
    }

    /// The bounds of its pool on this node: 1 to 64 workers by default.
    pub fn workers(mut self, min: usize, max: usize) -> Self {
        self.settings.workers = (min, max);
        self
    }

    /// The most attempts of one job: 10 by default.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.settings.attempts = attempts;
        self
    }

    /// The delay after an attempt that failed: by default 1 s, doubling to 100 s.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.settings.backoff = backoff;
        self
    }

    /// Cancels an attempt that takes longer, and counts it as failed: 10 minutes by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How long a shard waits for word from a node that has its jobs, before it queues them again:
    /// 4 s by default, or four times `cluster.lease` if that is more, and at least 1 s. Nodes renew by
    /// themselves, however long a job takes, and one that cannot drops its attempts in time.
    ///
    /// With a longer one, attempts outlast longer outages, and a dead node's jobs wait longer.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = Some(lease);
        self
    }

    /// How long running jobs may take to finish when their node stops gracefully: 10 s by default.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.settings.stop_timeout = timeout;
        self
    }

    /// The most jobs that it holds, dead letters included: a million by default. Each shard holds
    /// an equal part, rounded up. [`Queue::set_capacity`](super::Queue::set_capacity) overrides it.
    pub fn capacity(mut self, jobs: u64) -> Self {
        self.settings.capacity = jobs;
        self
    }

    /// The largest job, as CBOR: 256 KiB by default, and at most 1 MiB.
    pub fn job_bytes(mut self, bytes: usize) -> Self {
        self.settings.job_bytes = bytes;
        self
    }
}

impl<J> fmt::Debug for QueueSpec<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueSpec").field(&self.settings).finish()
    }
}

impl QueueSettings {
    /// The name under which its service finds its partitions.
    pub(super) fn partition_name(&self) -> &Arc<str> {
        self.task_queue.as_ref().unwrap_or(&self.name)
    }

    pub(super) fn pool_name(&self) -> String {
        if self.task_queue.is_some() {
            self.name.to_string()
        } else {
            format!("jobs.{}", self.name)
        }
    }

    /// What keeps `all` from being one node's queues, if anything does.
    pub(super) fn check(all: &[Self]) -> Result<(), String> {
        for (at, settings) in all.iter().enumerate() {
            if all[..at].iter().any(|other| other.name == settings.name) {
                return Err(format!("two queues are named {:?}", settings.name));
            }
            if let Some(fault) = settings.fault() {
                return Err(format!("queue {:?}: {fault}", settings.name));
            }
        }
        Ok(())
    }

    pub(crate) fn describe(&self, release: &mut Release) {
        let writes = self.writes_version;
        release.add(Format::queue(&self.name), self.reads_version.max(writes), Some(writes));
    }

    fn fault(&self) -> Option<String> {
        let is_plain = self.name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
        let (min, max) = self.workers;
        Some(if !is_plain || !(1..=NAME_BYTES_MAX).contains(&self.name.len()) {
            format!("a name has 1 to {NAME_BYTES_MAX} letters, digits, '-', '_' or '.'")
        } else if self.capability.as_ref().is_some_and(String::is_empty) {
            "the capability that it `requires` must have a name".into()
        } else if self.capacity == 0 {
            "`capacity` must be at least 1".into()
        } else if !(1..=JOB_BYTES_MAX).contains(&self.job_bytes) {
            format!("`job_bytes` must be from 1 to {JOB_BYTES_MAX}")
        } else if self.attempts == 0 {
            "`attempts` must be at least 1".into()
        } else if self.timeout.is_zero() || self.timeout > SPAN_MAX {
            "`timeout` must be more than zero, and at most a year".into()
        } else if self.lease.is_some_and(|lease| !(LEASE_MIN..=SPAN_MAX).contains(&lease)) {
            format!("`lease` must be from {LEASE_MIN:?} to a year")
        } else if self.stop_timeout > SPAN_MAX {
            "`stop_timeout` must be at most a year".into()
        } else {
            PoolSpec::new(self.pool_name(), || ()).workers(min, max).check().err()?.to_string()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_that_cannot_work_is_named() {
        let spec = || QueueSpec::<u8>::new("mail");
        assert_eq!(QueueSettings::check(&[spec().settings]), Ok(()));
        assert!(
            QueueSettings::check(&[spec().settings, spec().settings])
                .unwrap_err()
                .contains("two queues")
        );
        for (spec, cause) in [
            (QueueSpec::new(""), "a name has"),
            (QueueSpec::new("a\0b"), "a name has"),
            (spec().requires(""), "`requires`"),
            (spec().capacity(0), "`capacity`"),
            (spec().job_bytes(0), "`job_bytes`"),
            (spec().job_bytes(JOB_BYTES_MAX + 1), "`job_bytes`"),
            (spec().attempts(0), "`attempts`"),
            (spec().timeout(Duration::ZERO), "`timeout`"),
            (spec().timeout(Duration::MAX), "`timeout`"),
            (spec().lease(Duration::from_millis(999)), "`lease`"),
            (spec().stop_timeout(Duration::MAX), "`stop_timeout`"),
            (spec().workers(0, 4), "0 to 4 workers"),
        ] {
            let error = QueueSettings::check(&[spec.settings]).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
