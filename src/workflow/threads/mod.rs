//! The threads that run workflows' code, so that code which blocks holds up no shard and no actor.
//!
//! A call that blocks cannot be interrupted, and a workflow's futures cannot leave their thread. So
//! a thread that is stuck is left to its workflow. The others lose only what replay gives back.
//!
//! All types share a few threads. A type whose code has been slow gets threads of its own for a
//! while: one, and another for each that is stuck.

mod job;
mod thread;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

pub(super) use self::job::{
    CodeOwner, Effect, JobOutcome, MachineHandle, PendingJob, Replay, Work,
};
use self::thread::CodeThread;
use crate::{collections::VecMap, env::SharedEnv, ids::ShardId};

/// A thread that has had one job for this long is stuck. A busy machine rarely keeps a thread
/// waiting for as long.
const STUCK_AFTER: Duration = Duration::from_millis(200);

/// A job that takes this long is slow. A usual one takes microseconds.
const SLOW_JOB: Duration = Duration::from_millis(10);

/// A slow job is held against its type for this many times as long as it took…
const PENALTY_FACTOR: u32 = 10;

/// …and a type that owes this much is kept off the shared threads. It can owe five times as much.
const PENALTY_APART: Duration = Duration::from_secs(2);

/// Threads of one type. While all are stuck, its other workflows wait.
const OWN_THREADS_MAX: usize = 32;

/// How long a shard waits for jobs on a shared thread, so that their commands join its entry…
pub(super) const SHARED_PATIENCE: Duration = Duration::from_millis(50);

/// …and for those of a slow type.
const OWN_PATIENCE: Duration = Duration::from_millis(2);

/// One node's. A thread ends once neither this nor any machine needs it.
pub(super) struct CodeThreads {
    env: SharedEnv,
    threads: Mutex<Threads>,
}

struct Threads {
    /// Each serves a share of the shards, and is started when it is first needed.
    shared: Vec<Option<Arc<CodeThread>>>,
    slow_types: VecMap<&'static str, SlowType>,
}

struct SlowType {
    /// When its penalty is paid off.
    paid_at: Instant,
    threads: Vec<Arc<CodeThread>>,
}

impl CodeThreads {
    pub(super) fn new(env: SharedEnv, shared: usize) -> Self {
        let threads = Threads { shared: vec![None; shared], slow_types: VecMap::new() };
        Self { env, threads: Mutex::new(threads) }
    }

    /// Whether a new workflow of this type would find a thread.
    pub(super) fn has_room(&self, kind: &'static str, shard: ShardId) -> bool {
        self.choose(kind, shard).is_some()
    }

    /// A place for a machine that has yet to be replayed. `None` if its type has no room, or if an
    /// earlier job of this workflow still has a thread.
    pub(super) fn place(&self, owner: CodeOwner, shard: ShardId) -> Option<MachineHandle> {
        let thread = self.choose(owner.kind, shard)?;
        self.running_for(owner).is_none().then(|| MachineHandle::new(thread, owner))
    }

    /// For how long the workflow's code has held a thread of its type, if it does.
    pub(super) fn running_for(&self, owner: CodeOwner) -> Option<Duration> {
        let threads = self.threads.lock();
        threads.slow_types.get(owner.kind)?.threads.iter().find_map(|it| it.running_for(owner))
    }

    /// Whether the machine should get its next job where it is, and not be replayed elsewhere.
    pub(super) fn may_stay(&self, machine: &MachineHandle) -> bool {
        let is_in_the_way = || {
            let threads = self.threads.lock();
            threads.is_apart(machine.owner.kind) && threads.is_shared(&machine.thread)
        };
        !(machine.thread.stuck_on().is_some() || (machine.is_slow && is_in_the_way()))
    }

    /// `replay` is for a machine that has just been placed. The job begins once its thread is
    /// [woken](PendingJob::wake).
    pub(super) fn submit(
        &self,
        machine: MachineHandle,
        replay: Option<Replay>,
        work: Work,
    ) -> PendingJob {
        let is_shared = self.threads.lock().is_shared(&machine.thread);
        machine.submit(replay, work, if is_shared { SHARED_PATIENCE } else { OWN_PATIENCE })
    }

    /// Ends a job that [is ready](PendingJob::is_ready).
    pub(super) fn finish(&self, job: PendingJob) -> JobOutcome {
        let kind = job.owner().kind;
        let (outcome, took) = job.finish();
        if took >= SLOW_JOB {
            self.threads.lock().penalise(kind, took);
        }
        outcome
    }

    /// For a job that is late. If its thread is stuck, the jobs that wait there are lost, and are
    /// then given to another.
    pub(super) fn inspect(&self, job: &PendingJob) {
        self.threads.lock().leave_if_stuck(job.thread());
    }

    /// Ends the threads that slow types no longer need.
    pub(super) fn trim(&self) {
        let now = Instant::now();
        self.threads.lock().slow_types.retain(|_, it| {
            it.threads.retain(|thread| Arc::strong_count(thread) > 1 || thread.is_busy());
            it.paid_at > now || !it.threads.is_empty()
        });
    }

    fn choose(&self, kind: &'static str, shard: ShardId) -> Option<Arc<CodeThread>> {
        let threads = &mut *self.threads.lock();
        let index = shard.index() % threads.shared.len();
        if let Some(shared) = threads.shared[index].clone() {
            threads.leave_if_stuck(&shared);
        }
        let thread = if threads.is_apart(kind) {
            let own = &mut threads.slow_types.get_mut(kind)?.threads;
            match own.iter().find(|it| it.stuck_on().is_none()).cloned() {
                Some(thread) => thread,
                None if own.len() >= OWN_THREADS_MAX => return None,
                None => self.start().inspect(|thread| own.push(thread.clone()))?,
            }
        } else {
            match &mut threads.shared[index] {
                Some(thread) => thread.clone(),
                vacant => vacant.insert(self.start()?).clone(),
            }
        };
        thread.has_room().then_some(thread)
    }

    fn start(&self) -> Option<Arc<CodeThread>> {
        let failed = |error: &std::io::Error| {
            tracing::error!(%error, "workflows wait, since no thread can be started for their code");
        };
        CodeThread::start(&*self.env).inspect_err(failed).ok().map(Arc::new)
    }
}

impl Threads {
    fn is_shared(&self, thread: &Arc<CodeThread>) -> bool {
        self.shared.iter().flatten().any(|it| Arc::ptr_eq(it, thread))
    }

    /// A type also stays apart while any of its threads is stuck, or it could take ever more.
    fn is_apart(&self, kind: &str) -> bool {
        self.slow_types.get(kind).is_some_and(|it| {
            it.paid_at >= Instant::now() + PENALTY_APART
                || it.threads.iter().any(|thread| thread.stuck_on().is_some())
        })
    }

    fn penalise(&mut self, kind: &'static str, took: Duration) -> &mut SlowType {
        let now = Instant::now();
        let new = || SlowType { paid_at: now, threads: Vec::new() };
        let slow = self.slow_types.entry(kind).or_insert_with(new);
        slow.paid_at = (slow.paid_at.max(now) + took * PENALTY_FACTOR).min(now + 5 * PENALTY_APART);
        slow
    }

    fn leave_if_stuck(&mut self, thread: &Arc<CodeThread>) {
        let Some(owner) = thread.stuck_on() else { return };
        thread.drop_jobs();
        let mut slots = self.shared.iter_mut();
        if let Some(thread) = slots.find_map(|slot| slot.take_if(|it| Arc::ptr_eq(it, thread))) {
            self.penalise(owner.kind, STUCK_AFTER).threads.push(thread);
        }
    }
}
