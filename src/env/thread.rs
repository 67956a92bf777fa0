//! A thread that runs one future, with a private tokio runtime and actix system.

use std::{
    future::poll_fn,
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use actix::System;
use futures_util::{FutureExt, future::LocalBoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::{runtime::Runtime, sync::oneshot};

pub(crate) type ThreadMain = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// A running thread. Dropping the handle leaves it running.
pub(crate) struct Thread {
    ended: oneshot::Receiver<()>,
    handle: Option<JoinHandle<()>>,
    meter: Arc<BusyMeter>,
}

impl Thread {
    pub(super) fn real(name: String, main: ThreadMain) -> io::Result<Self> {
        let (end, ended) = oneshot::channel();
        let (report, built) = mpsc::sync_channel(1);
        let meter = Arc::<BusyMeter>::default();
        let thread_meter = Arc::clone(&meter);
        // The runtime is built on the thread, because it must not be dropped inside another.
        let handle = std::thread::Builder::new().name(name).spawn(move || {
            let _end = end;
            match metered_runtime(&thread_meter) {
                Ok(runtime) => {
                    let _ = report.send(Ok(()));
                    thread_meter.work();
                    run(runtime, main);
                    thread_meter.rest();
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        built.recv().map_err(io::Error::other)??;
        Ok(Self { ended, handle: Some(handle), meter })
    }

    /// Stands in for a thread with a task of the caller's `LocalSet`.
    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn simulated(main: ThreadMain) -> Self {
        let (end, ended) = oneshot::channel();
        tokio::task::spawn_local(async move {
            let _end = end;
            tokio::task::LocalSet::new().run_until(main()).await;
        });
        Self { ended, handle: None, meter: Arc::default() }
    }

    pub(crate) fn meter(&self) -> &Arc<BusyMeter> {
        &self.meter
    }

    /// Waits until the thread's future has ended or panicked, and its tasks are dropped.
    pub(crate) async fn join(self) {
        // Nothing is ever sent: the sender is dropped last, so the thread is about to exit.
        let _ = self.ended.await;
        if let Some(handle) = self.handle {
            let _ = handle.join();
        }
    }
}

/// Runs `main`, and then ends what would outlive the thread.
fn run(runtime: Runtime, main: ThreadMain) {
    let system = System::with_tokio_rt(|| runtime);
    let relay = Arc::<WakerRelay>::default();
    let runtime_side = Arc::clone(&relay);
    let waker = Waker::from(Arc::clone(&relay));
    // The panic hook reports a panic, and whoever waits for `main` notices it.
    let mut main = AssertUnwindSafe(main()).catch_unwind();
    let _ = system.block_on(poll_fn(move |cx| {
        runtime_side.0.register(cx.waker());
        main.poll_unpin(&mut Context::from_waker(&waker))
    }));
    relay.0.take();

    // As on plain actix, the arbiters that actors have started end with their system.
    System::current().stop();
    let (runtime, stopped) = system.into_parts();
    let _ = runtime.block_on(stopped);
    // Local tasks' wakers lead to the runtime's through their `LocalSet`, until a spawn uses that up.
    drop(runtime.spawn(async {}));
}

/// Stands between a thread's future and its runtime. The runtime's own waker keeps its file
/// descriptors open, and wakers stay in channels for as long as the host holds a node or an address.
#[derive(Default)]
struct WakerRelay(AtomicWaker);

impl Wake for WakerRelay {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake();
    }
}

fn metered_runtime(meter: &Arc<BusyMeter>) -> io::Result<Runtime> {
    let parked = Arc::clone(meter);
    let unparked = Arc::clone(meter);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(move || parked.rest())
        .on_thread_unpark(move || unparked.work())
        .build()
}

/// The time that a thread has not been parked. A simulated thread has only what it is charged.
#[derive(Default)]
pub(crate) struct BusyMeter(Mutex<BusyTime>);

#[derive(Default)]
struct BusyTime {
    /// Of the intervals that have ended.
    closed: Duration,
    open_since: Option<Instant>,
    /// When a simulated thread will have worked off what it was charged.
    paid_at: Option<tokio::time::Instant>,
}

impl BusyMeter {
    /// Includes the interval that is still open: a saturated thread never closes one.
    pub(crate) fn busy(&self) -> Duration {
        let reading = self.0.lock();
        let open = reading.open_since.map_or(Duration::ZERO, |since| since.elapsed());
        let owed = reading.paid_at.map_or(Duration::ZERO, |at| at - tokio::time::Instant::now());
        (reading.closed + open).saturating_sub(owed)
    }

    /// Counts `cost` as a simulated thread's work. `owed` is the part of all charges so far that
    /// lies in the future.
    pub(crate) fn charge(&self, cost: Duration, owed: Duration) {
        let mut reading = self.0.lock();
        reading.closed += cost;
        reading.paid_at = tokio::time::Instant::now().checked_add(owed);
    }

    /// Runs `wait`, a spin on a real thread, without counting it as work.
    pub(crate) fn exempt<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.rest();
        let outcome = wait();
        self.work();
        outcome
    }

    fn work(&self) {
        self.0.lock().open_since.get_or_insert_with(Instant::now);
    }

    fn rest(&self) {
        let mut reading = self.0.lock();
        if let Some(since) = reading.open_since.take() {
            reading.closed += since.elapsed();
        }
    }
}
