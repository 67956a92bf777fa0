use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::*;
use crate::actor::{
    Actors, Address, CallError, Exit, Failure, Reason, SpawnError,
    tests::{Add, Defer, Detach, Hold, Log, Probe, crash, millis, run, secs, settle, simulate},
};

async fn start(actors: &Actors, log: &Log, min: usize, max: usize) -> (Pools, Address<Probe>) {
    let pools = Pools::new(actors);
    let jobs = pools.spawn(PoolSpec::new("jobs", log.probe("w")).workers(min, max)).await.unwrap();
    (pools, jobs)
}

fn status(pools: &Pools) -> Status {
    pools.status().pop().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_worker_is_busy_until_it_has_replied_in_whatever_form() {
    simulate(async |actors| {
        let (pools, jobs) = start(&actors, &Log::default(), 2, 2).await;
        let began = Instant::now();
        for _ in 0..2 {
            jobs.tell(Detach(secs(1), 1)).await.unwrap();
            jobs.tell(Defer(secs(1), 1)).await.unwrap();
            jobs.tell(Hold(secs(1), 1)).await.unwrap();
        }
        sleep(millis(500)).await;
        let Status { busy, queued, busy_time, waiting_time, .. } = status(&pools);
        assert_eq!((busy, queued, busy_time, waiting_time), (2, 4, secs(1), secs(2)));
        assert_eq!(actors.status().mailbox_depth, 4);

        jobs.ask(Add(0)).await.unwrap();
        assert_eq!(began.elapsed(), secs(3));
        settle().await;
        let Status { arrived, completed, busy, busy_time, waiting_time, .. } = status(&pools);
        assert_eq!((arrived, completed, busy), (7, 7, 0));
        assert_eq!((busy_time, waiting_time), (secs(6), millis(8500)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn jobs_that_panic_fail_alone_however_many_there_are() {
    simulate(async |actors| {
        let (pools, jobs) = start(&actors, &Log::default(), 2, 2).await;
        let slow = tokio::spawn(jobs.ask(Detach(secs(1), 7)));
        settle().await;
        let began = Instant::now();
        for _ in 0..50 {
            let failure = Failure::from(jobs.ask(crash()).await.unwrap_err());
            assert_eq!(failure, Failure::OutcomeUnknown(Reason::Panicked));
            assert_eq!(jobs.ask(Add(1)).await, Ok(1), "the state is new");
        }
        assert!(began.elapsed() < millis(5), "the next job waits for no backoff");
        assert!(jobs.ask(Detach(millis(1), 0)).await.is_err());
        assert_eq!(slow.await.unwrap().unwrap(), 7);
        settle().await;
        let Status { workers, completed, panicked, .. } = status(&pools);
        assert_eq!((workers, completed, panicked), (2, 51, 51));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn new_workers_take_the_backlog_and_spread_over_the_schedulers() {
    simulate(async |actors| {
        let (pools, jobs) = start(&actors, &Log::default(), 1, 8).await;
        let began = Instant::now();
        let grow = async { pools.resize("jobs", 8).unwrap() };
        let asks = join_all((0..8).map(|_| jobs.ask(Detach(secs(1), 1))));
        assert!(tokio::join!(biased; asks, grow).0.iter().all(Result::is_ok));
        assert_eq!(began.elapsed(), secs(1));
        let spread = || Vec::from_iter(actors.status().schedulers.iter().map(|it| it.actors));
        assert_eq!(spread(), [4, 4]);
        pools.resize("jobs", 2).unwrap();
        settle().await;
        assert_eq!(spread(), [1, 1]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_removed_worker_finishes_its_job_however_long_it_takes() {
    simulate(async |actors| {
        let log = Log::default();
        let (pools, jobs) = start(&actors, &log, 1, 3).await;
        pools.resize("jobs", 3).unwrap();
        let asks = join_all((0..3).map(|_| jobs.ask_within(Defer(secs(60), 1), secs(90))));
        let shrink = async {
            settle().await;
            log.take();
            pools.resize("jobs", 1).unwrap();
            let Status { workers, retiring, busy, .. } = status(&pools);
            assert_eq!((workers, retiring, busy), (1, 2, 3));
        };
        assert!(tokio::join!(biased; asks, shrink).0.iter().all(Result::is_ok));
        settle().await;
        assert_eq!(log.take().iter().filter(|event| *event == "w stopped").count(), 2);
        assert_eq!((status(&pools).retiring, actors.status().actors), (0, 1));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn retiring_workers_and_their_replacements_never_run_more_than_the_maximum() {
    simulate(async |actors| {
        let (pools, jobs) = start(&actors, &Log::default(), 1, 2).await;
        pools.resize("jobs", 2).unwrap();
        (0..4).for_each(|_| jobs.try_tell(Detach(secs(1), 1)).unwrap());
        settle().await;
        pools.resize("jobs", 1).unwrap();
        pools.resize("jobs", 2).unwrap();
        settle().await;
        assert_eq!((status(&pools).busy, status(&pools).queued), (2, 2));
        sleep(secs(2)).await;
        assert_eq!(status(&pools).completed, 4);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_job_does_not_wait_for_a_worker_that_is_occupied_with_its_own_timer() {
    simulate(async |actors| {
        use actix::AsyncContext;
        let (_pools, jobs) = start(&actors, &Log::default(), 2, 2).await;
        jobs.ask(run(|_, ctx| _ = ctx.notify_later(Hold(secs(60), 0), secs(1)))).await.unwrap();
        sleep(secs(2)).await;
        for _ in 0..4 {
            assert!(jobs.ask(Add(1)).await.is_ok());
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_shared_mailbox_is_bounded_and_skips_jobs_whose_callers_gave_up() {
    simulate(async |actors| {
        let pools = Pools::new(&actors);
        let spec = PoolSpec::new("jobs", Log::default().probe("w")).mailbox(1);
        let jobs = pools.spawn(spec).await.unwrap();
        jobs.tell(Hold(secs(2), 0)).await.unwrap();
        let late = jobs.ask_within(Add(1), secs(1)).await;
        assert_eq!(late, Err(CallError::NotDelivered(Add(1), Reason::Timeout)));
        assert_eq!(jobs.try_tell(Add(2)).unwrap_err().reason(), &Reason::MailboxFull);
        assert_eq!(jobs.ask(Add(4)).await, Ok(4));
        assert_eq!(status(&pools).withdrawn, 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_stops_with_its_node_after_the_jobs_in_hand() {
    simulate(async |actors| {
        let log = Log::default();
        let (pools, jobs) = start(&actors, &log, 1, 1).await;
        jobs.restart();
        settle().await;
        let stop = async {
            settle().await;
            actors.shutdown().await;
        };
        let (running, queued, ()) =
            tokio::join!(biased; jobs.ask(Defer(secs(1), 1)), jobs.ask(Add(2)), stop);
        assert_eq!(running.unwrap(), 1);
        assert_eq!(queued, Err(CallError::NotDelivered(Add(2), Reason::Stopped)));
        assert_eq!(jobs.watch().await, Exit::Normal);
        assert_eq!(log.take(), ["w started", "w stopped", "w started", "w 1", "w stopped"]);
        assert_eq!(pools.status(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_broken_factory_fails_the_first_start_and_is_retried_later_on() {
    simulate(async |actors| {
        let pools = Pools::new(&actors);
        let is_broken = Arc::new(AtomicBool::new(true));
        let spec = || {
            let probe = Log::default().probe("w");
            let is_broken = Arc::clone(&is_broken);
            let factory = move || {
                assert!(!is_broken.load(Ordering::Relaxed), "no database");
                probe()
            };
            PoolSpec::new("jobs", factory).workers(2, 2)
        };
        let error = pools.spawn(spec()).await.unwrap_err();
        assert_eq!(error, Error::Spawn(SpawnError::Panicked("no database".to_owned())));
        assert_eq!((pools.status().len(), actors.status().actors), (0, 0));

        is_broken.store(false, Ordering::Relaxed);
        let jobs = pools.spawn(spec()).await.unwrap();
        is_broken.store(true, Ordering::Relaxed);
        (0..2).for_each(|_| jobs.try_tell(crash()).unwrap());
        sleep(secs(60)).await;
        is_broken.store(false, Ordering::Relaxed);
        assert_eq!(jobs.ask(Add(1)).await, Ok(1));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn bad_bounds_sizes_and_names_are_refused_with_their_cause() {
    simulate(async |actors| {
        let log = Log::default();
        let (pools, _) = start(&actors, &log, 2, 4).await;
        for (min, max) in [(0, 1), (3, 2), (1, usize::MAX)] {
            let spawned = pools.spawn(PoolSpec::new("bad", log.probe("w")).workers(min, max)).await;
            assert_eq!(spawned.unwrap_err(), Error::Bounds { name: "bad".to_owned(), min, max });
        }
        let twin = pools.spawn(PoolSpec::new("jobs", log.probe("w"))).await.unwrap_err();
        assert_eq!(twin.to_string(), r#"an actor named "jobs" already runs on this node"#);
        let too_few = pools.resize("jobs", 1).unwrap_err().to_string();
        assert_eq!(too_few, r#"pool "jobs" has 2 to 4 workers, so it cannot have 1"#);
        assert_eq!(pools.resize("job", 2), Err(Error::Unknown("job".to_owned())));

        actors.spawn(log.spec("single")).await.unwrap();
        assert!(pools.lookup::<Probe>("single").is_none());
        assert_eq!(pools.lookup::<Probe>("jobs").unwrap().ask(Add(1)).await, Ok(1));
    })
    .await;
}
