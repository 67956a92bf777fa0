//! A thread with one run queue for all its actors.
//!
//! It works in rounds. Between two rounds tokio runs timers, sockets and detached tasks. Many
//! simulated schedulers share one thread, so the thread-local state is valid only within a round.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    future::poll_fn,
    io,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    task::Poll,
    time::Duration,
};

use crossbeam::{queue::SegQueue, utils::CachePadded};
use futures_util::{FutureExt, task::AtomicWaker};
use parking_lot::Mutex;
use slab::Slab;
use tokio::{task::coop, time::Instant};

use super::{
    SchedulerStatus, Status, catch_panic, drop_catching_panic,
    profile::{Profile, TurnSampler},
};
use crate::env::{BusyMeter, DeferredFlush, Env, Moment, Thread};

/// How often a scheduler's progress is sampled…
pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

/// …and how many samples are kept, so that utilisation covers the last 1 to 1.5 seconds.
const SAMPLES_KEPT: usize = 3;

/// Half of tokio's timer resolution, and a thousand times the cost of a break between rounds.
const ROUND: Duration = Duration::from_micros(500);

/// Reading the clock costs about as much as a message, so it is read after this many turns…
const TURNS_PER_READING: u32 = 4;

/// …and, in a long turn, after this many messages.
const MESSAGES_PER_READING: u32 = 32;

/// Waking a parked thread takes some 10 µs. While work keeps arriving within this time, the
/// scheduler waits for it awake.
const SPIN: Duration = Duration::from_micros(50);

/// About a microsecond of spinning, between which detached tasks and other threads get to run.
const SPINS_PER_BREAK: u32 = 64;

/// A receiver that keeps up with a stream from another thread takes a few messages at a time, and
/// both spend their time passing cache lines. With nothing else to do or send, it lets more gather…
const GATHER: Duration = Duration::from_micros(3);

/// …after a batch of this size. One message is no stream, and many are worth the trip.
const GATHER_AFTER: Range<u32> = 2..256;

/// No time passes within a simulated turn, so it ends after this many messages…
const SIMULATED_TURN: u32 = 64;

/// …and each turn and each message is charged this much.
const SIMULATED_COST: Duration = Duration::from_micros(1);

/// Charges are slept off in tokio's smallest step, so that time passes even under a flood.
const SIMULATED_ROUND: Duration = Duration::from_millis(1);

/// glibc grows a thread's heap by one system call for each page, which is a fifth of the cost of a
/// spawn. Asking for a block and freeing it untouched grows the heap for this many actors at once…
const ACTORS_PER_GROWTH: usize = 64;

/// …if the block is below the 128 KiB from which it would be mapped apart.
const GROWTH_BYTES: usize = 120 * 1024;

/// A slot that no actor has.
const NOBODY: u32 = u32::MAX;

/// An actor, as its scheduler sees it.
pub(super) trait Task {
    fn run(&mut self) -> Turn;

    /// Charges the actor with `time` of this scheduler.
    fn account(&self, time: Duration, profile: &Profile);
}

#[derive(Default)]
pub(super) struct Turn {
    pub(super) handled: u32,
    /// The change in the number of deferred replies.
    pub(super) deferred: isize,
    pub(super) ended: bool,
}

/// Makes a task for the given slot. It runs no user's code, so any thread may call it.
pub(super) type MakeTask = Box<dyn FnOnce(u32) -> Box<dyn Task> + Send>;

/// What other threads queue for a scheduler.
enum Injected {
    Run(u32),
    Adopt(MakeTask),
}

#[derive(Default)]
pub(super) struct Scheduler {
    /// From other threads, and from this one between rounds.
    injected: SegQueue<Injected>,
    parked: AtomicBool,
    closed: AtomicBool,
    waker: AtomicWaker,
    meter: OnceLock<Arc<BusyMeter>>,
    pub(super) actors: CachePadded<AtomicUsize>,
    counters: CachePadded<Counters>,
    pub(super) profile: Profile,
    samples: Mutex<VecDeque<Sample>>,
}

struct Sample {
    at: Moment,
    busy: Duration,
    progress: u64,
    /// Samples in a row without progress. They are counted, since a pause of the process is no stall.
    stalls: u32,
}

/// Only the scheduler's own thread writes these.
#[derive(Default)]
struct Counters {
    queued: AtomicUsize,
    handled: AtomicU64,
    rounds: AtomicU64,
    deferred: AtomicUsize,
}

thread_local! {
    /// The address of the scheduler whose round this is, or zero.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    /// When the round is over; `None` in a simulation.
    static ROUND_ENDS: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The cost that handlers have declared in this simulated round.
    static SPENT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static QUEUE: RefCell<VecDeque<u32>> = const { RefCell::new(VecDeque::new()) };
}

/// Whether an actor that has taken this many messages in its turn should let others run.
#[inline]
pub(super) fn turn_is_over(taken: u32) -> bool {
    // Slow handlers are noticed at once, and fast ones pay for few readings.
    let is_due =
        taken.is_power_of_two() || (taken > 0 && taken.is_multiple_of(MESSAGES_PER_READING));
    let is_spent = || taken >= SIMULATED_TURN || SPENT.get() >= SIMULATED_ROUND;
    is_due && ROUND_ENDS.get().map_or_else(is_spent, has_passed)
}

/// Reads the clock within a real round, and sends the frames that have been held for long enough.
fn has_passed(ends: Instant) -> bool {
    let now = Instant::now();
    DeferredFlush::flush_if_due(now);
    now >= ends
}

/// Charges the simulated scheduler whose round this is, if there is one.
#[cfg(any(test, feature = "sim"))]
pub(crate) fn spend(cost: Duration) {
    if is_in_simulated_round() {
        SPENT.set(SPENT.get().saturating_add(cost));
    }
}

/// Runs users' code on a thread that is no scheduler, and says what it spent if that is simulated.
pub(crate) fn with_cost<T>(is_simulated: bool, code: impl FnOnce() -> T) -> (T, Duration) {
    // No scheduler has this address.
    CURRENT.set(usize::from(is_simulated));
    let output = code();
    CURRENT.set(0);
    (output, SPENT.take())
}

#[cfg(any(test, feature = "sim"))]
pub(crate) fn is_in_simulated_round() -> bool {
    CURRENT.get() != 0 && ROUND_ENDS.get().is_none()
}

impl Scheduler {
    pub(super) fn start(self: &Arc<Self>, env: &dyn Env, name: String) -> io::Result<Thread> {
        let shared = CloseOnDrop(Arc::clone(self));
        let simulated = env.is_simulated();
        let main = Box::new(move || match simulated {
            true => RunLoop::new(shared).run_simulated().boxed_local(),
            false => RunLoop::new(shared).run_real().boxed_local(),
        });
        // A thread that did not start has closed it, but a later one may.
        let thread = env.spawn_thread(name, main);
        let thread = thread.inspect_err(|_| self.closed.store(false, Ordering::SeqCst))?;
        self.meter.get_or_init(|| Arc::clone(thread.meter()));
        Ok(thread)
    }

    pub(super) fn has_thread(&self) -> bool {
        self.meter.get().is_some()
    }

    #[inline]
    pub(super) fn is_current(&self) -> bool {
        CURRENT.get() == std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub(super) fn enqueue(&self, slot: u32) {
        if self.is_current() {
            QUEUE.with_borrow_mut(|queue| queue.push_back(slot));
        } else {
            self.inject(Injected::Run(slot));
        }
    }

    pub(super) fn adopt(&self, make_task: MakeTask) {
        self.actors.fetch_add(1, Ordering::Relaxed);
        self.inject(Injected::Adopt(make_task));
        if self.closed.load(Ordering::SeqCst) {
            self.discard_injected();
        }
    }

    /// Ends the thread. The actors that remain are dropped without hooks.
    pub(super) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.waker.wake();
    }

    /// Adds its own status, and its share of the totals, to the node's.
    pub(super) fn add_to(&self, status: &mut Status, now: Moment, is_removed: bool) {
        let samples = self.samples.lock();
        let busy = self.busy();
        let utilisation = samples.front().filter(|oldest| now > oldest.at).map_or(0.0, |oldest| {
            busy.saturating_sub(oldest.busy).div_duration_f64(now.since(oldest.at)).min(1.0)
        });
        let stall = samples.back().filter(|last| last.progress == self.progress());
        let actors = self.actors.load(Ordering::Relaxed);
        status.actors += actors;
        status.handled += self.counters.handled.load(Ordering::Relaxed);
        status.deferred_replies += self.counters.deferred.load(Ordering::Relaxed);
        status.schedulers.push(SchedulerStatus {
            busy,
            utilisation,
            run_queue: self.counters.queued.load(Ordering::Relaxed) + self.injected.len(),
            actors,
            is_removed,
            stalled: SAMPLE_INTERVAL * stall.map_or(0, |stall| stall.stalls),
        });
    }

    /// Moves the window of utilisation on, and says whether it is stalled.
    pub(super) fn sample(&self, now: Moment) -> bool {
        let mut samples = self.samples.lock();
        let busy = self.busy();
        let progress = self.progress();
        let stall = samples
            .back()
            .filter(|last| last.progress == progress && busy > last.busy + SAMPLE_INTERVAL / 2);
        let stalls = stall.map_or(0, |last| last.stalls + 1);
        // Detached tasks can keep a thread busy without blocking it. An empty turn shows which.
        if stalls > 0 && self.injected.is_empty() {
            self.inject(Injected::Run(NOBODY));
        }
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back(Sample { at: now, busy, progress, stalls });
        stalls > 0
    }

    fn busy(&self) -> Duration {
        self.meter.get().map_or(Duration::ZERO, |meter| meter.busy())
    }

    /// Stands still only while the thread is idle or blocked.
    fn progress(&self) -> u64 {
        self.counters.handled.load(Ordering::Relaxed) + self.counters.rounds.load(Ordering::Relaxed)
    }

    fn inject(&self, job: Injected) {
        // The queue's own operations are sequentially consistent too: either this sees `parked`,
        // or the scheduler sees the job.
        self.injected.push(job);
        if self.parked.load(Ordering::SeqCst) {
            self.waker.wake();
        }
    }

    /// A task that is dropped closes its mailbox and tells its watchers.
    fn discard_injected(&self) {
        while let Some(job) = self.injected.pop() {
            if let Injected::Adopt(make_task) = job {
                drop(make_task(0));
            }
        }
    }

    fn is_wanted(&self) -> bool {
        !self.injected.is_empty() || self.closed.load(Ordering::SeqCst)
    }

    async fn park(&self) {
        poll_fn(|cx| {
            self.waker.register(cx.waker());
            self.parked.store(true, Ordering::SeqCst);
            if self.is_wanted() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.parked.store(false, Ordering::Relaxed);
    }

    /// Waits for [`GATHER`], so that the next batch is larger.
    fn gather(&self) {
        if let Some(meter) = self.meter.get()
            && self.injected.len() <= 1
            && !DeferredFlush::is_holding()
        {
            let until = Instant::now() + GATHER;
            meter.exempt(|| {
                while Instant::now() < until {
                    std::hint::spin_loop();
                }
            });
        }
    }

    /// Spins for a moment, which is not work, and says whether a job came.
    fn spin(&self, give_way: bool) -> bool {
        let spin = || {
            if give_way {
                std::thread::yield_now();
            }
            (0..SPINS_PER_BREAK).any(|_| {
                std::hint::spin_loop();
                self.is_wanted()
            })
        };
        self.meter.get().is_some_and(|meter| meter.exempt(spin))
    }
}

/// Closes the scheduler however its thread ends, even before it began.
struct CloseOnDrop(Arc<Scheduler>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
        self.0.discard_injected();
    }
}

/// The part of a scheduler that only its own thread touches.
struct RunLoop {
    shared: CloseOnDrop,
    /// By slot.
    tasks: Slab<Box<dyn Task>>,
    queue: VecDeque<u32>,
    /// Turns and messages since it was last reset.
    work: u32,
    /// Whether the last round ran far over: then every turn is timed, as in a simulation.
    overran: bool,
    sampler: TurnSampler,
}

/// One by one: a second destructor that panicked while the first unwound would abort the process.
impl Drop for RunLoop {
    fn drop(&mut self) {
        self.tasks.drain().for_each(drop_catching_panic);
    }
}

impl RunLoop {
    fn new(shared: CloseOnDrop) -> Self {
        let tasks = Slab::new();
        let queue = VecDeque::new();
        Self { shared, tasks, queue, work: 0, overran: false, sampler: TurnSampler::new() }
    }

    async fn run_real(mut self) {
        let shared = Arc::clone(&self.shared.0);
        let mut spinning_pays = false;
        let mut ends = Instant::now() + ROUND;
        while !shared.closed.load(Ordering::Relaxed) {
            self.work = 0;
            let is_idle = self.round(Some(ends));
            if is_idle {
                DeferredFlush::flush();
            }
            let mut now = Instant::now();
            if is_idle {
                DeferredFlush::begin(now)
            } else {
                DeferredFlush::flush_if_due(now)
            }
            self.overran = now > ends + ROUND;
            if !is_idle || now >= ends {
                tokio::task::yield_now().await;
                ends = Instant::now() + ROUND;
                if !is_idle {
                    continue;
                }
            }
            // Work that comes at once belongs to the same round.
            if spinning_pays && shared.spin(false) {
                continue;
            }
            let idle_since = now;
            while spinning_pays && now - idle_since < SPIN {
                tokio::task::yield_now().await;
                if shared.is_wanted() || shared.spin(true) {
                    break;
                }
                now = Instant::now();
            }
            shared.park().await;
            now = Instant::now();
            DeferredFlush::begin(now);
            // Twice as long, because this wait may include the waking of both ends.
            spinning_pays = now - idle_since < 2 * SPIN;
            if now >= ends {
                tokio::task::yield_now().await;
                ends = Instant::now() + ROUND;
            }
        }
        DeferredFlush::flush();
    }

    async fn run_simulated(mut self) {
        let shared = Arc::clone(&self.shared.0);
        let mut instant = Instant::now();
        let mut owed = Duration::ZERO;
        self.overran = true;
        while !shared.closed.load(Ordering::Relaxed) {
            // Time that has passed meanwhile was time to work in.
            let before = std::mem::replace(&mut instant, Instant::now());
            owed = owed.saturating_sub(instant - before);
            self.work = 0;
            let is_idle = self.round(None);
            DeferredFlush::flush();
            let cost = SIMULATED_COST * self.work + SPENT.take();
            owed += cost;
            if let Some(meter) = shared.meter.get() {
                meter.charge(cost, owed);
            }
            if owed >= SIMULATED_ROUND {
                tokio::time::sleep(Duration::from_millis(owed.as_millis() as u64)).await;
            } else if is_idle {
                shared.park().await;
            } else {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Takes from both queues in turn, until they are empty or the round is over. Says whether
    /// they are empty.
    fn round(&mut self, ends: Option<Instant>) -> bool {
        CURRENT.set(Arc::as_ptr(&self.shared.0).addr());
        ROUND_ENDS.set(ends);
        DeferredFlush::set_deferring(true);
        QUEUE.with_borrow_mut(|queue| std::mem::swap(queue, &mut self.queue));
        let mut read_at = self.work;
        let is_idle = loop {
            let injected = &self.shared.0.injected;
            let job = if injected.is_empty() { None } else { injected.pop() };
            let from_afar = job.map(|job| self.slot_of(job)).map(|slot| self.turn(slot));
            let from_here = QUEUE.with_borrow_mut(VecDeque::pop_front).map(|slot| self.turn(slot));
            match (from_afar, from_here) {
                (None, None) => break true,
                (Some(handled), None) if ends.is_some() && GATHER_AFTER.contains(&handled) => {
                    self.shared.0.gather();
                }
                _ => {}
            }
            let is_over = match ends {
                // A turn and its message count as two.
                Some(ends) if self.overran || self.work - read_at >= 2 * TURNS_PER_READING => {
                    read_at = self.work;
                    has_passed(ends)
                }
                Some(_) => false,
                None => SIMULATED_COST * self.work + SPENT.get() >= SIMULATED_ROUND,
            };
            // All actors share this task's budget with tokio; without any, none can make progress.
            if is_over || !coop::has_budget_remaining() {
                break false;
            }
        };
        QUEUE.with_borrow_mut(|queue| std::mem::swap(queue, &mut self.queue));
        let counters = &self.shared.0.counters;
        counters.queued.store(self.queue.len(), Ordering::Relaxed);
        counters.rounds.store(counters.rounds.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        CURRENT.set(0);
        DeferredFlush::set_deferring(false);
        is_idle
    }

    fn slot_of(&mut self, job: Injected) -> u32 {
        match job {
            Injected::Run(slot) => slot,
            Injected::Adopt(make_task) => {
                let slot = self.tasks.vacant_key();
                if slot == self.tasks.len() && slot % ACTORS_PER_GROWTH == ACTORS_PER_GROWTH - 1 {
                    drop(std::hint::black_box(Vec::<u8>::with_capacity(GROWTH_BYTES)));
                }
                let slot = u32::try_from(slot).expect("memory runs out before slots do");
                self.tasks.insert(make_task(slot));
                slot
            }
        }
    }

    /// Returns the number of messages handled. The slot may have changed hands since it was
    /// queued; a needless turn does no harm.
    #[inline]
    fn turn(&mut self, slot: u32) -> u32 {
        let Some(task) = self.tasks.get_mut(slot as usize) else { return 0 };
        let counters = &self.shared.0.counters;
        counters.queued.store(QUEUE.with_borrow(VecDeque::len), Ordering::Relaxed);
        // Long turns can afford the clock.
        let weight = if self.overran { Some(1) } else { self.sampler.next() };
        let stopwatch = weight.map(|weight| (weight, Instant::now(), SPENT.get()));
        // Tasks catch their actors' panics. This keeps one of ours from taking the others along.
        let turn = catch_panic(|| task.run()).unwrap_or(Turn { ended: true, ..Turn::default() });
        if let Some((weight, began, spent)) = stopwatch {
            let time = match ROUND_ENDS.get() {
                Some(_) => began.elapsed(),
                None => SIMULATED_COST * (1 + turn.handled) + (SPENT.get() - spent),
            };
            self.sampler.learn(time);
            task.account(time * weight, &self.shared.0.profile);
        }
        self.work += 1 + turn.handled;
        let handled = counters.handled.load(Ordering::Relaxed) + u64::from(turn.handled);
        counters.handled.store(handled, Ordering::Relaxed);
        if turn.deferred != 0 {
            let deferred = counters.deferred.load(Ordering::Relaxed);
            let deferred = deferred.saturating_add_signed(turn.deferred);
            counters.deferred.store(deferred, Ordering::Relaxed);
        }
        if turn.ended {
            drop_catching_panic(self.tasks.remove(slot as usize));
        }
        turn.handled
    }
}
