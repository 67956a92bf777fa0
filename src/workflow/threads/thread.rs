//! One thread for workflows' code: its queue, and the machines that live on it.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{CodeOwner, STUCK_AFTER, job::Job};
use crate::env::Env;

/// The [weight](Job::weight) of the jobs that may wait, beyond which no workflow is replayed here.
const QUEUE_BYTES_MAX: usize = 32 * 1024 * 1024;

/// Dropping a machine is not worth waking the thread for. It looks for those this often.
const DROP_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it ends the thread, once that has returned from its job.
pub(super) struct CodeThread {
    shared: Arc<Shared>,
    machines_made: AtomicU64,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    added: Notify,
}

#[derive(Default)]
struct Queue {
    items: VecDeque<(CodeOwner, Item)>,
    bytes: usize,
    /// Whose code runs, and since when.
    running: Option<(CodeOwner, Instant)>,
    is_closed: bool,
}

enum Item {
    Job(Box<Job>),
    /// Of the machine with this number. Its destructors are users' code too.
    Drop(u64),
}

impl CodeThread {
    pub(super) fn start(env: &dyn Env) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let theirs = shared.clone();
        let is_simulated = env.is_simulated();
        let main = Box::new(move || serve(theirs, is_simulated).boxed_local());
        env.spawn_thread("greenroom-flows".into(), main)?;
        Ok(Self { shared, machines_made: AtomicU64::new(0) })
    }

    pub(super) fn new_machine_number(&self) -> u64 {
        self.machines_made.fetch_add(1, Relaxed)
    }

    /// Returns for how long the job that runs has done so.
    pub(super) fn push(&self, owner: CodeOwner, job: Box<Job>) -> Duration {
        let mut queue = self.shared.queue.lock();
        queue.bytes += job.weight();
        queue.items.push_back((owner, Item::Job(job)));
        queue.running.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }

    pub(super) fn wake(&self) {
        self.shared.added.notify_one();
    }

    pub(super) fn drop_machine(&self, owner: CodeOwner, number: u64) {
        self.shared.queue.lock().items.push_back((owner, Item::Drop(number)));
    }

    pub(super) fn drop_jobs(&self) {
        let mut queue = self.shared.queue.lock();
        queue.items.retain(|(_, item)| matches!(item, Item::Drop(_)));
        queue.bytes = 0;
    }

    pub(super) fn has_room(&self) -> bool {
        self.shared.queue.lock().bytes < QUEUE_BYTES_MAX
    }

    pub(super) fn is_busy(&self) -> bool {
        self.running().is_some()
    }

    pub(super) fn stuck_on(&self) -> Option<CodeOwner> {
        self.running().filter(|(_, since)| since.elapsed() >= STUCK_AFTER).map(|(owner, _)| owner)
    }

    /// `None` unless it runs that workflow's code now.
    pub(super) fn running_for(&self, owner: CodeOwner) -> Option<Duration> {
        self.running().filter(|(it, _)| *it == owner).map(|(_, since)| since.elapsed())
    }

    fn running(&self) -> Option<(CodeOwner, Instant)> {
        self.shared.queue.lock().running
    }
}

impl Drop for CodeThread {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closed = true;
        self.wake();
    }
}

impl Queue {
    fn begin_next(&mut self, now: Instant) -> Option<Item> {
        let (owner, item) = self.items.pop_front()?;
        if let Item::Job(job) = &item {
            self.bytes -= job.weight();
        }
        self.running = Some((owner, now));
        Some(item)
    }
}

async fn serve(shared: Arc<Shared>, is_simulated: bool) {
    let sandbox = Rc::default();
    let mut machines = BTreeMap::new();
    let mut drops = tokio::time::interval(DROP_INTERVAL);
    drops.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    // What simulated code has spent, and has not been slept off yet.
    let mut owed = Duration::ZERO;
    while !shared.queue.lock().is_closed {
        let began = Instant::now();
        let Some(item) = shared.queue.lock().begin_next(began) else {
            tokio::select! {
                biased;
                () = shared.added.notified() => {}
                _ = drops.tick(), if !machines.is_empty() => {}
            }
            continue;
        };
        let work = || match item {
            Item::Job(job) => job.run(&mut machines, &sandbox),
            Item::Drop(number) => machines.remove(&number).and(None),
        };
        let (reply, cost) = crate::actor::with_cost(is_simulated, work);
        owed += cost;
        if let whole @ 1.. = owed.as_millis() as u64 {
            owed -= Duration::from_millis(whole);
            sleep(Duration::from_millis(whole)).await;
        }
        shared.queue.lock().running = None;
        if let Some(reply) = reply {
            reply.send(began.elapsed());
        }
    }
}
