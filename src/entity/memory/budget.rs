//! Counts a node's activations, and says whether there is memory for another.
//!
//! That is asked twice. When a call arrives, it is refused cheaply if the answer is already no.
//! Just before the factory runs, on the scheduler, the process is measured: however many calls
//! arrive at once, each activation then sees what those before it have taken.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{MemoryLimits, ceiling::Ceiling};
use crate::{
    actor::{Fence, LeaseInfo, Reason},
    env::SharedEnv,
    shard::Lease,
};

/// What an idle actor takes, by the benchmark.
pub(crate) const ACTOR_BYTES: u64 = 1500;

/// Measuring costs more than a start. It is put off for as many as would fit if each took as much
/// as the largest entity…
const LARGE_ACTOR_BYTES: u64 = 4 * 1024 * 1024;

/// …and for at most this many.
const UNMEASURED_STARTS_MAX: u64 = 1024;

/// A node counts as refusing for this long after it last did.
const REFUSING_FOR: Duration = Duration::from_secs(10);

pub(crate) struct MemoryBudget {
    env: SharedEnv,
    running: AtomicUsize,
    /// Stands in for the rest of the process, where the system does not tell its size.
    known_bytes: AtomicU64,
    /// Starts until the next measurement. There is none before the limits are known.
    unmeasured: AtomicI64,
    /// Spares the locks while memory is ample.
    is_short: AtomicBool,
    pub(super) ceiling: Mutex<Ceiling>,
    last_refusal: Mutex<Option<Instant>>,
    room_wanted: Notify,
}

impl MemoryBudget {
    pub(crate) fn new(env: SharedEnv) -> Arc<Self> {
        Arc::new(Self {
            env,
            running: 0.into(),
            known_bytes: 0.into(),
            unmeasured: i64::MAX.into(),
            is_short: false.into(),
            ceiling: Mutex::default(),
            last_refusal: Mutex::default(),
            room_wanted: Notify::new(),
        })
    }

    /// The size of the process. Where the system does not tell, what is known must do.
    pub(crate) fn used(&self) -> u64 {
        match self.env.memory_bytes() {
            0 => self.known_bytes.load(Relaxed) + self.running() as u64 * ACTOR_BYTES,
            resident => resident,
        }
    }

    pub(crate) fn set_known_bytes(&self, bytes: u64) {
        self.known_bytes.store(bytes, Relaxed);
    }

    pub(crate) fn set_limits(&self, limits: MemoryLimits) {
        self.ceiling.lock().limits = limits;
        self.measure();
    }

    /// Resolves when an activation was asked for while memory was short.
    pub(crate) async fn room_wanted(&self) {
        self.room_wanted.notified().await;
    }

    pub(crate) fn is_refusing(&self) -> bool {
        self.last_refusal.lock().is_some_and(|at| at.elapsed() < REFUSING_FOR)
    }

    pub(super) fn running(&self) -> usize {
        self.running.load(Relaxed)
    }

    fn measure(&self) {
        let used = self.used();
        let mut ceiling = self.ceiling.lock();
        ceiling.observe(used, self.running(), Instant::now());
        self.is_short.store(ceiling.is_short(), Relaxed);
        let unmeasured = (ceiling.room() / LARGE_ACTOR_BYTES).min(UNMEASURED_STARTS_MAX);
        self.unmeasured.store(unmeasured as i64, Relaxed);
    }
}

/// What has become of one type's activations on one node.
pub(in crate::entity) struct TypeCounts {
    budget: Arc<MemoryBudget>,
    running: AtomicUsize,
    /// States that should have been handed over, and are gone.
    pub(in crate::entity) lost: AtomicU64,
    /// Stopped before their own idle time.
    pub(in crate::entity) shed: AtomicU64,
    pub(in crate::entity) refused: AtomicU64,
}

impl TypeCounts {
    pub(in crate::entity) fn new(budget: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            running: 0.into(),
            lost: 0.into(),
            shed: 0.into(),
            refused: 0.into(),
        })
    }

    /// Whether one more may start, as of the last measurement.
    pub(in crate::entity) fn admit(&self) -> Result<(), Reason> {
        let budget = &self.budget;
        if !budget.is_short.load(Relaxed) {
            return Ok(());
        }
        budget.room_wanted.notify_one();
        if budget.ceiling.lock().admits(budget.running(), self.running.load(Relaxed)) {
            return Ok(());
        }
        self.refused.fetch_add(1, Relaxed);
        *budget.last_refusal.lock() = Some(Instant::now());
        Err(Reason::MemoryFull)
    }
}

/// Counts one activation as running, from [`Self::start`] until it is dropped.
pub(in crate::entity) struct Counted {
    pub(in crate::entity) counts: Arc<TypeCounts>,
    has_started: bool,
}

impl Counted {
    pub(in crate::entity) fn new(counts: &Arc<TypeCounts>) -> Self {
        Self { counts: counts.clone(), has_started: false }
    }

    pub(in crate::entity) fn start(&mut self) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.counts.running.fetch_add(1, Relaxed);
            self.counts.budget.running.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if self.has_started {
            self.counts.running.fetch_sub(1, Relaxed);
            self.counts.budget.running.fetch_sub(1, Relaxed);
        }
    }
}

/// Holds activations to their shard's lease, and to the node's memory.
pub(in crate::entity) struct ActivationFence {
    pub(in crate::entity) lease: Lease,
    pub(in crate::entity) counts: Arc<TypeCounts>,
    pub(in crate::entity) may_refuse: bool,
}

impl Fence for ActivationFence {
    fn is_open(&self) -> bool {
        self.lease.is_open()
    }

    fn lease_info(&self) -> Option<LeaseInfo> {
        self.lease.lease_info()
    }

    fn admit(&self) -> Result<(), Reason> {
        let budget = &self.counts.budget;
        if budget.unmeasured.fetch_sub(1, Relaxed) <= 0 {
            budget.measure();
        }
        if self.may_refuse {
            return self.counts.admit();
        }
        if budget.is_short.load(Relaxed) {
            budget.room_wanted.notify_one();
        }
        Ok(())
    }

    fn count_shed(&self) {
        self.counts.shed.fetch_add(1, Relaxed);
    }
}
