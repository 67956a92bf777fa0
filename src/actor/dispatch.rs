//! What a pool implements to match the jobs in a shared mailbox with its workers.

/// Workers are known by their ids.
pub(crate) trait Dispatch: Send + Sync {
    fn job_arrived(&self);

    /// Whether there is a job for this worker. If not, it is idle until the pool wakes it.
    fn claim_job(&self, worker: u64) -> bool;

    fn job_ended(&self, worker: u64, end: JobEnd);

    /// The worker has no job, and cannot take one until it claims again.
    fn worker_unavailable(&self, worker: u64);

    fn worker_ended(&self, worker: u64);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum JobEnd {
    Completed,
    /// It panicked, or was cut off.
    Failed,
    /// Its sender had given up before it began.
    Withdrawn,
}
