//! Local actors beside raw actix, on the same actors and the same work.
//!
//! `cargo bench --bench actors [-- NAME...]`. The two sides take turns, and each figure is a median.

use std::{
    process::Command,
    sync::{Arc, Mutex},
    time::Instant,
};

use actix::{fut::wrap_future, prelude::*};
use greenroom::actor::{Actors, Address, Config, Spec};
use tokio::sync::oneshot;

const RUNS: usize = 9;
const TELLS: u64 = 2_000_000;
const ASKS: u64 = 500_000;
const HOPS: u64 = 2_000_000;
const RING: u64 = 1_000;
const SPAWNS: u64 = 200_000;
const IDLERS: u64 = 1_000_000;

/// Makes a child process measure one side's memory, in a heap that no other run has used.
const IDLE_SIDE: &str = "--idle-side=";

type Measure = fn() -> f64;

const BENCHMARKS: [(&str, &str, usize, Measure, Measure); 6] = [
    ("tell", "ns", RUNS, || ours::tell(0), || raw::tell(false)),
    ("tell_threads", "ns", RUNS, || ours::tell(1), || raw::tell(true)),
    ("ask", "ns", RUNS, ours::ask, raw::ask),
    ("ring", "ns", RUNS, ours::ring, raw::ring),
    ("spawn", "ns", RUNS, ours::spawn, raw::spawn),
    ("idle_bytes", "B", 1, || in_child("ours"), || in_child("actix")),
];

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.first().and_then(|first| first.strip_prefix(IDLE_SIDE)) {
        Some("ours") => return println!("{}", ours::idle_bytes()),
        Some(_) => return println!("{}", raw::idle_bytes()),
        None => {}
    }
    // `cargo test --all-targets` runs this too, unoptimised and without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let wanted: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    println!("{:<13}{:>12}{:>12}{:>8}", "", "greenroom", "actix", "ratio");
    for (name, unit, runs, ours, actix) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|wanted| *wanted == name) {
            let (ours, actix) = (0..runs).map(|_| (ours(), actix())).unzip();
            let (ours, actix) = (median(ours), median(actix));
            println!("{name:<13}{ours:>9.0} {unit:<2}{actix:>9.0} {unit:<2}{:>8.2}", actix / ours);
        }
    }
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn in_child(side: &str) -> f64 {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.arg(format!("{IDLE_SIDE}{side}")).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().expect("the child failed")
}

fn resident_bytes() -> f64 {
    memory_stats::memory_stats().unwrap().physical_mem as f64
}

fn nanos_each(began: Instant, count: u64) -> f64 {
    began.elapsed().as_nanos() as f64 / count as f64
}

#[derive(Default)]
struct Counter(u64);

impl Actor for Counter {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype(u64)]
struct Add(u64);

impl Handler<Add> for Counter {
    type Result = u64;

    fn handle(&mut self, Add(number): Add, _: &mut Context<Self>) -> u64 {
        self.0 += number;
        self.0
    }
}

/// Passes a token on, adding its own number, until no hops are left.
struct Link<N> {
    number: u64,
    next: Option<N>,
}

trait Next: Unpin + Send + Sized + 'static {
    fn pass(&self, token: Token);
}

impl<N: Next> Actor for Link<N> {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("()")]
struct Connect<N>(N);

impl<N: Next> Handler<Connect<N>> for Link<N> {
    type Result = ();

    fn handle(&mut self, Connect(next): Connect<N>, _: &mut Context<Self>) {
        self.next = Some(next);
    }
}

#[derive(Message)]
#[rtype("()")]
struct Token {
    hops_left: u64,
    sum: u64,
    done: oneshot::Sender<u64>,
}

impl<N: Next> Handler<Token> for Link<N> {
    type Result = ();

    fn handle(&mut self, Token { hops_left, sum, done }: Token, _: &mut Context<Self>) {
        let sum = sum + self.number;
        match hops_left - 1 {
            0 => done.send(sum).unwrap(),
            hops_left => self.next.as_ref().unwrap().pass(Token { hops_left, sum, done }),
        }
    }
}

async fn circle(first: impl Next) -> f64 {
    let ((done, sum), began) = (oneshot::channel(), Instant::now());
    first.pass(Token { hops_left: HOPS, sum: 0, done });
    assert_eq!(sum.await.unwrap(), HOPS / RING * (0..RING).sum::<u64>());
    nanos_each(began, HOPS)
}

mod ours {
    use super::*;

    /// Runs `work` inside an actor on the first scheduler.
    fn drive<F>(schedulers: usize, work: impl FnOnce(Actors) -> F + Send + 'static) -> f64
    where
        F: Future<Output = f64> + 'static,
    {
        struct Driver(Option<ResponseFuture<()>>);

        impl Actor for Driver {
            type Context = Context<Self>;

            fn started(&mut self, ctx: &mut Context<Self>) {
                ctx.spawn(wrap_future(self.0.take().unwrap()));
            }
        }

        let host = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        host.block_on(async {
            let mut config = Config::default();
            config.schedulers = schedulers;
            let (actors, (send, figure)) = (Actors::start(config).unwrap(), oneshot::channel());
            let once = Arc::new(Mutex::new(Some((work, send))));
            let driver = move || {
                let (work, send) = once.lock().unwrap().take().expect("the benchmark panicked");
                let work = work(Actors::current().unwrap());
                Driver(Some(Box::pin(async { send.send(work.await).unwrap() })))
            };
            actors.spawn(Spec::unnamed(driver).scheduler(0)).await.unwrap();
            let figure = figure.await.unwrap();
            actors.shutdown().await;
            figure
        })
    }

    pub(super) fn tell(scheduler: usize) -> f64 {
        drive(scheduler + 1, async move |actors| {
            let spec = Spec::unnamed(Counter::default).scheduler(scheduler);
            let (counter, began) = (actors.spawn(spec).await.unwrap(), Instant::now());
            for number in 0..TELLS {
                counter.tell(Add(number)).await.unwrap();
            }
            assert_eq!(counter.ask(Add(0)).await.unwrap(), (0..TELLS).sum::<u64>());
            nanos_each(began, TELLS)
        })
    }

    pub(super) fn ask() -> f64 {
        drive(1, async |actors| {
            let counter = actors.spawn(Spec::unnamed(Counter::default)).await.unwrap();
            let began = Instant::now();
            for count in 1..=ASKS {
                assert_eq!(counter.ask(Add(1)).await.unwrap(), count);
            }
            nanos_each(began, ASKS)
        })
    }

    struct Hosted(Address<Link<Hosted>>);

    impl Next for Hosted {
        fn pass(&self, token: Token) {
            self.0.try_tell(token).unwrap();
        }
    }

    pub(super) fn ring() -> f64 {
        drive(1, async |actors| {
            let mut links = Vec::new();
            for number in 0..RING {
                let spec = Spec::unnamed(move || Link { number, next: None });
                links.push(actors.spawn(spec).await.unwrap());
            }
            for (link, next) in links.iter().zip(links.iter().cycle().skip(1)) {
                link.ask(Connect(Hosted(next.clone()))).await.unwrap();
            }
            circle(Hosted(links[0].clone())).await
        })
    }

    async fn spawn_many(actors: &Actors, count: u64) -> Vec<Address<Counter>> {
        let mut counters = Vec::with_capacity(count as usize);
        for _ in 0..count {
            counters.push(actors.spawn(Spec::unnamed(Counter::default)).await.unwrap());
        }
        counters
    }

    async fn check(counters: &[Address<Counter>]) {
        for counter in counters {
            assert_eq!(counter.ask(Add(1)).await.unwrap(), 1);
        }
    }

    pub(super) fn spawn() -> f64 {
        drive(1, async |actors| {
            let began = Instant::now();
            let counters = spawn_many(&actors, SPAWNS).await;
            let figure = nanos_each(began, SPAWNS);
            check(&counters).await;
            figure
        })
    }

    pub(super) fn idle_bytes() -> f64 {
        drive(1, async |actors| {
            let before = resident_bytes();
            let counters = spawn_many(&actors, IDLERS).await;
            check(&counters).await;
            (resident_bytes() - before) / IDLERS as f64
        })
    }
}

mod raw {
    use super::*;

    /// `do_send` is actix's fastest way to send, and has no bound. On one thread the sender yields
    /// as often as our default mailbox makes it, which keeps actix's queue in the cache.
    pub(super) fn tell(across_threads: bool) -> f64 {
        System::new().block_on(async {
            let arbiter = across_threads.then(Arbiter::new);
            let handle = arbiter.as_ref().map_or_else(Arbiter::current, Arbiter::handle);
            let counter = Counter::start_in_arbiter(&handle, |_| Counter::default());
            counter.send(Add(0)).await.unwrap();
            let began = Instant::now();
            for number in 0..TELLS {
                counter.do_send(Add(number));
                if !across_threads && number % 1024 == 0 {
                    tokio::task::yield_now().await;
                }
            }
            assert_eq!(counter.send(Add(0)).await.unwrap(), (0..TELLS).sum::<u64>());
            let figure = nanos_each(began, TELLS);
            if let Some(arbiter) = arbiter {
                arbiter.stop();
                arbiter.join().unwrap();
            }
            figure
        })
    }

    /// In a task, which wakes faster than the future that a system blocks on.
    fn drive(work: impl Future<Output = f64> + 'static) -> f64 {
        System::new().block_on(async { actix::spawn(work).await.unwrap() })
    }

    pub(super) fn ask() -> f64 {
        drive(async {
            let (counter, began) = (Counter::default().start(), Instant::now());
            for count in 1..=ASKS {
                assert_eq!(counter.send(Add(1)).await.unwrap(), count);
            }
            nanos_each(began, ASKS)
        })
    }

    struct Plain(Addr<Link<Plain>>);

    impl Next for Plain {
        fn pass(&self, token: Token) {
            self.0.do_send(token);
        }
    }

    pub(super) fn ring() -> f64 {
        drive(async {
            let links: Vec<_> =
                (0..RING).map(|number| Link { number, next: None }.start()).collect();
            for (link, next) in links.iter().zip(links.iter().cycle().skip(1)) {
                link.send(Connect(Plain(next.clone()))).await.unwrap();
            }
            circle(Plain(links[0].clone())).await
        })
    }

    /// Tasks first run in the order they were spawned, so the last one's reply means all started.
    async fn spawn_many(count: u64) -> Vec<Addr<Counter>> {
        let counters: Vec<_> = (0..count).map(|_| Counter::default().start()).collect();
        counters.last().unwrap().send(Add(0)).await.unwrap();
        counters
    }

    async fn check(counters: &[Addr<Counter>]) {
        for counter in counters {
            assert_eq!(counter.send(Add(1)).await.unwrap(), 1);
        }
    }

    pub(super) fn spawn() -> f64 {
        drive(async {
            let began = Instant::now();
            let counters = spawn_many(SPAWNS).await;
            let figure = nanos_each(began, SPAWNS);
            check(&counters).await;
            figure
        })
    }

    pub(super) fn idle_bytes() -> f64 {
        drive(async {
            let before = resident_bytes();
            let counters = spawn_many(IDLERS).await;
            check(&counters).await;
            (resident_bytes() - before) / IDLERS as f64
        })
    }
}
