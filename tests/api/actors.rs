//! Actors and pools on real threads. These tests wait for conditions, never for a span of time.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc,
    },
    time::Duration,
};

use actix::prelude::*;
use futures_util::future::join_all;
use greenroom::{
    actor::{Actors, Address, CallError, Config, Exit, Reason, Spec, Status},
    pool::{PoolSpec, Pools},
};
use tokio::sync::oneshot;

/// Longer than any loaded machine stalls.
const PATIENCE: Duration = Duration::from_secs(60);

fn config(schedulers: usize) -> Config {
    let mut config = Config::default();
    config.schedulers = schedulers;
    config.ask_timeout = PATIENCE;
    config
}

async fn until(actors: &Actors, holds: impl Fn(&Status) -> bool) {
    let polling = async {
        while !holds(&actors.status()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, polling)
        .await
        .unwrap_or_else(|_| panic!("{:?}", actors.status()));
}

/// The next number that it expects from each sender.
#[derive(Default)]
struct Probe([u32; 4]);

impl Actor for Probe {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("[u32; 4]")]
struct Numbered(usize, u32);

impl Handler<Numbered> for Probe {
    type Result = MessageResult<Numbered>;

    fn handle(
        &mut self,
        Numbered(sender, number): Numbered,
        _: &mut Context<Self>,
    ) -> Self::Result {
        assert_eq!(self.0[sender], number);
        self.0[sender] += 1;
        MessageResult(self.0)
    }
}

#[derive(Message)]
#[rtype("()")]
struct Run(Box<Script>);

type Script = dyn FnOnce(&mut Context<Probe>) + Send;

fn run(script: impl FnOnce(&mut Context<Probe>) + Send + 'static) -> Run {
    Run(Box::new(script))
}

impl Handler<Run> for Probe {
    type Result = ();

    fn handle(&mut self, Run(script): Run, ctx: &mut Context<Self>) {
        script(ctx);
    }
}

/// Blocks the probe's scheduler until the returned sender is dropped.
async fn block(probe: &Address<Probe>) -> mpsc::Sender<()> {
    let ((release, released), (enter, entered)) = (mpsc::channel(), oneshot::channel());
    let script = run(move |_| {
        enter.send(()).unwrap();
        released.recv().unwrap_err();
    });
    probe.tell(script).await.unwrap();
    entered.await.unwrap();
    release
}

#[tokio::test(flavor = "multi_thread")]
async fn senders_on_many_threads_keep_their_order_through_a_small_mailbox() {
    let actors = Actors::start(config(2)).unwrap();
    let probe = actors.spawn(Spec::unnamed(Probe::default).mailbox(8)).await.unwrap();
    let senders = (0..3).map(|sender| {
        let probe = probe.clone();
        tokio::spawn(async move {
            for number in 0..10_000 {
                match number % 100 {
                    0 => _ = probe.ask(Numbered(sender, number)).await.unwrap(),
                    _ => probe.tell(Numbered(sender, number)).await.unwrap(),
                }
                assert!(probe.mailbox_depth() <= Some(8));
            }
        })
    });
    join_all(senders).await.into_iter().for_each(Result::unwrap);
    assert_eq!(probe.ask(Numbered(3, 0)).await.unwrap(), [10_000, 10_000, 10_000, 1]);
    actors.shutdown().await;
}

#[actix::test]
async fn actors_start_inside_an_actix_system_and_know_its_runtime() {
    let actors = Actors::start(config(1)).unwrap();
    let probe = actors.spawn(Spec::unnamed(Probe::default)).await.unwrap();
    let (send, ran_on) = oneshot::channel();
    let script = run(|_| {
        // An actor's scheduler has a system of its own, so plain actix calls work there.
        assert!(Probe::default().start().connected());
        let task = async { send.send(std::thread::current().id()) };
        Actors::current().unwrap().host_runtime().spawn(task);
    });
    probe.ask(script).await.unwrap();
    assert_eq!(ran_on.await.unwrap(), std::thread::current().id());
    actors.shutdown().await;
}

#[tokio::test]
async fn a_blocked_scheduler_shows_as_busy_with_its_queue_and_stops_no_supervisor() {
    let actors = Actors::start(config(2)).unwrap();
    let spawn = |index| actors.spawn(Spec::unnamed(Probe::default).scheduler(index));
    let (blocker, behind, free) = tokio::try_join!(spawn(0), spawn(0), spawn(1)).unwrap();
    let release = block(&blocker).await;
    (0..5).for_each(|number| behind.try_tell(Numbered(0, number)).unwrap());
    let status = actors.status();
    assert_eq!((status.schedulers[0].run_queue, status.deepest_mailbox), (1, 5));

    free.tell(run(|_| panic!("boom"))).await.unwrap();
    assert_eq!(free.ask(Numbered(0, 0)).await.unwrap(), [1, 0, 0, 0]);
    let utilisation = |status: &Status, index: usize| status.schedulers[index].utilisation;
    until(&actors, |status| utilisation(status, 0) > 0.95 && utilisation(status, 1) < 0.2).await;
    drop(release);
    until(&actors, |status| status.mailbox_depth == 0 && utilisation(status, 0) < 0.2).await;
    actors.shutdown().await;
}

#[tokio::test]
async fn a_flood_starves_neither_timers_nor_neighbours() {
    fn flood() -> Run {
        run(|ctx| Address::of(ctx).unwrap().try_tell(flood()).unwrap())
    }

    let actors = Actors::start(config(1)).unwrap();
    let flooded = actors.spawn(Spec::unnamed(Probe::default)).await.unwrap();
    let neighbour = actors.spawn(Spec::unnamed(Probe::default)).await.unwrap();
    (0..500).for_each(|_| flooded.try_tell(flood()).unwrap());
    let (fire, fired) = oneshot::channel();
    let timer = |_: &mut Probe, _: &mut _| fire.send(()).unwrap();
    flooded.tell(run(|ctx| _ = ctx.run_later(Duration::from_millis(5), timer))).await.unwrap();
    tokio::time::timeout(PATIENCE, fired).await.unwrap().unwrap();
    neighbour.ask(Numbered(0, 0)).await.unwrap();
    assert!(flooded.mailbox_depth() >= Some(499));
    actors.shutdown().await;
}

#[tokio::test]
async fn shutdown_leaves_no_thread() {
    struct Mark(Arc<AtomicUsize>);

    impl Drop for Mark {
        fn drop(&mut self) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    thread_local!(static MARK: std::cell::Cell<Option<Mark>> = const { std::cell::Cell::new(None) });

    let (actors, exited) = (Actors::start(config(3)).unwrap(), Arc::new(AtomicUsize::new(0)));
    let mut probes = Vec::new();
    for _ in 0..3 {
        let probe = actors.spawn(Spec::unnamed(Probe::default)).await.unwrap();
        let mark = Mark(Arc::clone(&exited));
        probe.ask(run(|_| MARK.set(Some(mark)))).await.unwrap();
        probes.push(probe);
    }
    actors.shutdown().await;
    assert_eq!(exited.load(Ordering::SeqCst), 3);
    assert_eq!(probes[0].watch().await, Exit::Normal);
    let late = probes[0].try_tell(Numbered(0, 0));
    assert!(matches!(late, Err(CallError::NotDelivered(_, Reason::Stopped))));
}

#[tokio::test]
async fn shutdown_returns_even_if_a_handler_never_does() {
    let mut config = config(1);
    config.stop_timeout = Duration::from_millis(10);
    config.shutdown_timeout = Duration::from_millis(10);
    let actors = Actors::start(config).unwrap();
    let probe = actors.spawn(Spec::unnamed(Probe::default)).await.unwrap();
    let release = block(&probe).await;
    tokio::time::timeout(PATIENCE, actors.shutdown()).await.unwrap();
    drop(release);
    tokio::time::timeout(PATIENCE, probe.watch()).await.unwrap();
}

#[tokio::test]
async fn a_panic_in_a_destructor_takes_no_neighbour_along() {
    struct Bomb(Arc<AtomicBool>);

    impl Actor for Bomb {
        type Context = Context<Self>;
    }

    impl Drop for Bomb {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
            panic!("boom");
        }
    }

    let (actors, went_off) = (Actors::start(config(1)).unwrap(), Arc::new(AtomicBool::new(false)));
    let neighbour = actors.spawn(Spec::unnamed(Probe::default)).await.unwrap();
    let flag = Arc::clone(&went_off);
    let bomb = actors.spawn(Spec::unnamed(move || Bomb(Arc::clone(&flag)))).await.unwrap();
    bomb.stop();
    bomb.watch().await;
    assert!(went_off.load(Ordering::SeqCst));
    neighbour.ask(Numbered(0, 0)).await.unwrap();
    actors.shutdown().await;
}

#[tokio::test]
async fn jobs_that_block_run_side_by_side() {
    let actors = Actors::start(config(2)).unwrap();
    let spec = PoolSpec::new("jobs", Probe::default).workers(2, 2);
    let jobs = Pools::new(&actors).spawn(spec).await.unwrap();
    for _ in 0..50 {
        let barrier = Arc::new(Barrier::new(2));
        let meet = |barrier: Arc<Barrier>| jobs.ask(run(move |_| _ = barrier.wait()));
        tokio::try_join!(meet(Arc::clone(&barrier)), meet(barrier)).unwrap();
    }
    actors.shutdown().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pool_that_is_resized_under_load_runs_each_job_once() {
    let actors = Actors::start(config(2)).unwrap();
    let (pools, ran) = (Pools::new(&actors), Arc::new(AtomicUsize::new(0)));
    let spec = PoolSpec::new("jobs", Probe::default).workers(1, 16).mailbox(4);
    let jobs = pools.spawn(spec).await.unwrap();
    let callers = (0..8).map(|caller| {
        let (pools, jobs, ran) = (pools.clone(), jobs.clone(), Arc::clone(&ran));
        tokio::spawn(async move {
            for job in 0..500 {
                pools.resize("jobs", 1 + (caller + job) % 16).unwrap();
                let ran = Arc::clone(&ran);
                jobs.ask(run(move |_| _ = ran.fetch_add(1, Ordering::SeqCst))).await.unwrap();
            }
        })
    });
    join_all(callers).await.into_iter().for_each(Result::unwrap);
    assert_eq!(ran.load(Ordering::SeqCst), 4000);
    pools.resize("jobs", 1).unwrap();
    until(&actors, |status| status.actors == 1 && pools.status()[0].completed == 4000).await;
    actors.shutdown().await;
}

#[test]
fn settings_that_cannot_work_are_refused_with_their_key() {
    let refusal = |toml| Actors::start(toml::from_str(toml).unwrap()).unwrap_err().to_string();
    assert_eq!(refusal("mailbox_capacity = 0"), "`actors.mailbox_capacity` must be more than zero");
    assert_eq!(refusal("schedulers = 5000"), "`actors.schedulers` must be at most 1024");
    assert_eq!(refusal("ask_timeout = '1s'"), "actors must be started inside a tokio runtime");
    assert!(toml::from_str::<Config>("scheduler = 1").is_err());
}
