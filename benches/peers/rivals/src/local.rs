//! The work within one process, for any actor library.

use std::{thread, time::Instant};

use tokio::sync::{mpsc, oneshot};

use crate::work::{WorkOrder, answer, nanos_each, produce, resident_bytes};

/// On one thread a sender yields this often, which keeps an unbounded queue in the cache.
const BURST: u64 = 1024;

/// The address of an actor that adds up numbers.
pub trait Counter: Clone + Send + Sync + 'static {
    /// Runs `work` on this thread, in a task, which wakes faster than a future that is blocked on.
    fn run<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
        crate::one_thread().block_on(async { tokio::spawn(work).await.unwrap() })
    }

    fn spawn() -> impl Future<Output = Self> + Send;

    /// By the library's fastest way, which has no bound.
    fn tell(&self, number: u64);

    /// The reply is the sum so far.
    fn ask(&self, number: u64) -> impl Future<Output = u64> + Send;

    fn ring(_hops: u64, _size: u64) -> f64 {
        panic!("this library is no peer for the ring")
    }
}

pub fn serve<C: Counter>(mut orders: mpsc::Receiver<WorkOrder>) {
    while let Some(order) = orders.blocking_recv() {
        answer(&match order.parts() {
            ("settle", _) => Vec::new(),
            ("tell", &[count]) => vec![C::run(tell::<C>(count))],
            ("tell_threads", &[count]) => vec![tell_threads::<C>(count)],
            ("tell_many", &[count, producers]) => vec![C::run(tell_many::<C>(count, producers))],
            ("ask", &[count]) => vec![C::run(ask::<C>(count))],
            ("ring", &[hops, size]) => vec![C::ring(hops, size)],
            ("spawn", &[count]) => C::run(spawn::<C>(count)),
            _ => order.refuse(),
        });
    }
}

async fn started<C: Counter>() -> C {
    let counter = C::spawn().await;
    assert_eq!(counter.ask(0).await, 0);
    counter
}

async fn tell<C: Counter>(count: u64) -> f64 {
    let counter = started::<C>().await;
    let began = Instant::now();
    for number in 0..count {
        counter.tell(number);
        if number % BURST == 0 {
            tokio::task::yield_now().await;
        }
    }
    assert_eq!(counter.ask(0).await, (0..count).sum::<u64>());
    nanos_each(began, count)
}

fn tell_threads<C: Counter>(count: u64) -> f64 {
    let ((send, counter), (stop, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
    let host = thread::spawn(|| {
        C::run(async {
            let _ = send.send(started::<C>().await);
            let _ = stopped.await;
        });
    });
    let nanos = C::run(async move {
        let counter = counter.await.unwrap();
        let began = Instant::now();
        (0..count).for_each(|number| counter.tell(number));
        assert_eq!(counter.ask(0).await, (0..count).sum::<u64>());
        nanos_each(began, count)
    });
    drop(stop);
    host.join().unwrap();
    nanos
}

async fn tell_many<C: Counter>(count: u64, producers: u64) -> f64 {
    let counter = started::<C>().await;
    let each = count / producers;
    let began = Instant::now();
    let producer = || {
        let counter = counter.clone();
        async move { (0..each).for_each(|number| counter.tell(number)) }
    };
    produce(producers, producer).await;
    assert_eq!(counter.ask(0).await, producers * (0..each).sum::<u64>());
    nanos_each(began, producers * each)
}

async fn ask<C: Counter>(count: u64) -> f64 {
    let counter = started::<C>().await;
    let began = Instant::now();
    for sum in 1..=count {
        assert_eq!(counter.ask(1).await, sum);
    }
    nanos_each(began, count)
}

async fn spawn<C: Counter>(count: u64) -> Vec<f64> {
    let before = resident_bytes("self");
    let began = Instant::now();
    let mut counters = Vec::with_capacity(count as usize);
    for _ in 0..count {
        counters.push(C::spawn().await);
    }
    // Tasks first run in the order they were spawned, so the last one's reply means all started.
    counters.last().unwrap().ask(0).await;
    let nanos = nanos_each(began, count);
    for counter in &counters {
        assert_eq!(counter.ask(1).await, 1);
    }
    vec![nanos, (resident_bytes("self") - before) / count as f64]
}
