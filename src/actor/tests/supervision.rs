use std::sync::atomic::{AtomicBool, Ordering};

use actix::{AsyncContext, Running};
use tokio::time::{Instant, timeout};

use super::*;
use crate::actor::{
    Async, AsyncActor, Backoff, Ctx, Exit, Restart, SpawnError, Strategy, Supervisor,
    SupervisorSpec,
};

/// Children `a`, `b` and `c`, with their starts taken off the log.
async fn tree(
    actors: &Actors,
    log: &Log,
    spec: SupervisorSpec,
) -> (Supervisor, Vec<Address<Probe>>) {
    let supervisor = actors.supervise(spec).unwrap();
    let mut children = Vec::new();
    for name in ["a", "b", "c"] {
        children.push(supervisor.spawn(log.spec(name)).await.unwrap());
    }
    assert_eq!(log.take(), ["a started", "b started", "c started"]);
    (supervisor, children)
}

#[tokio::test(start_paused = true)]
async fn each_strategy_restarts_its_children_in_order() {
    let table = [
        (Strategy::OneForOne, "b started"),
        (Strategy::RestForOne, "c stopped, b started, c started"),
        (Strategy::OneForAll, "c stopped, a stopped, a started, b started, c started"),
    ];
    for (strategy, expected) in table {
        simulate(async |actors| {
            let log = Log::default();
            let (_, children) =
                tree(&actors, &log, SupervisorSpec::new("s").strategy(strategy)).await;
            children[1].tell(crash()).await.unwrap();
            sleep(secs(1)).await;
            assert_eq!(log.take().join(", "), expected);
            for child in children {
                assert_eq!(child.ask(Add(1)).await, Ok(1));
            }
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_restart_policy_decides_who_comes_back() {
    let boom = || Some(Exit::Panicked("boom".to_owned()));
    let table = [
        (Restart::Permanent, quit(), None),
        (Restart::Permanent, crash(), None),
        (Restart::Transient, quit(), Some(Exit::Normal)),
        (Restart::Transient, crash(), None),
        (Restart::Temporary, quit(), Some(Exit::Normal)),
        (Restart::Temporary, crash(), boom()),
    ];
    for (restart, message, end) in table {
        simulate(async |actors| {
            let a = actors.spawn(Log::default().spec("a").restart(restart)).await.unwrap();
            a.tell(message).await.unwrap();
            assert_eq!(timeout(secs(1), a.watch()).await.ok(), end);
            assert_eq!(a.ask(Add(1)).await.is_ok(), end.is_none());
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn siblings_that_fail_together_cost_one_restart_and_temporary_ones_go() {
    simulate(async |actors| {
        let log = Log::default();
        let spec = SupervisorSpec::new("s").strategy(Strategy::OneForAll).intensity(1, secs(60));
        let (supervisor, children) = tree(&actors, &log, spec.restart(Restart::Temporary)).await;
        let brief = supervisor.spawn(log.spec("t").restart(Restart::Temporary)).await.unwrap();
        children.iter().for_each(|child| child.try_tell(crash()).unwrap());
        assert_eq!(brief.watch().await, Exit::Normal);
        sleep(secs(1)).await;
        assert_eq!(log.take(), ["t started", "t stopped", "a started", "b started", "c started"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn too_many_restarts_escalate_and_the_subtree_returns_with_its_mail() {
    simulate(async |actors| {
        let log = Log::default();
        let outer = SupervisorSpec::new("outer").intensity(1, secs(60)).restart(Restart::Temporary);
        let outer = actors.supervise(outer).unwrap();
        let inner = outer.supervise(SupervisorSpec::new("inner").intensity(1, secs(60))).unwrap();
        let a = inner.spawn(log.spec("a")).await.unwrap();
        let b = inner.spawn(log.spec("b")).await.unwrap();
        log.take();

        (0..2).for_each(|_| b.try_tell(crash()).unwrap());
        assert_eq!(b.ask(Add(1)).await, Ok(1));
        assert_eq!(log.take(), ["b started", "a stopped", "a started", "b started", "b 1"]);

        (0..2).for_each(|_| b.try_tell(crash()).unwrap());
        assert_eq!(outer.watch().await, Exit::Escalated("inner".to_owned()));
        assert_eq!(inner.watch().await, Exit::Escalated("b".to_owned()));
        assert_eq!(a.watch().await, Exit::Normal);
        assert_eq!(inner.spawn(log.spec("late")).await.unwrap_err(), SpawnError::Stopped);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn restarts_outside_the_window_are_forgiven() {
    simulate(async |actors| {
        let log = Log::default();
        let spec = SupervisorSpec::new("s").intensity(1, secs(10)).restart(Restart::Temporary);
        let (_, children) = tree(&actors, &log, spec).await;
        for _ in 0..5 {
            let began = Instant::now();
            children[0].tell(crash()).await.unwrap();
            assert_eq!(children[0].ask(Add(1)).await, Ok(1));
            assert!(began.elapsed() <= millis(10), "the backoff starts afresh too");
            sleep(secs(11)).await;
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_root_gives_up_only_for_a_critical_child() {
    simulate(async |actors| {
        let log = Log::default();
        let bystander = actors.spawn(log.spec("bystander")).await.unwrap();
        let ordinary = actors.spawn(log.spec("ordinary")).await.unwrap();
        let vital = actors.spawn(log.spec("vital").critical()).await.unwrap();
        (0..11).for_each(|_| ordinary.try_tell(crash()).unwrap());
        assert_eq!(ordinary.watch().await, Exit::Panicked("boom".to_owned()));
        (0..10).for_each(|_| vital.try_tell(crash()).unwrap());
        assert!(timeout(secs(10), actors.failed()).await.is_err());

        vital.try_tell(crash()).unwrap();
        assert_eq!(actors.failed().await, "vital");
        assert_eq!(bystander.watch().await, Exit::Normal);
        actors.shutdown().await;
    })
    .await;
}

/// Takes a second to start, and panics then if it is broken.
struct Sluggish(&'static str, Log, Arc<AtomicBool>);

impl AsyncActor for Sluggish {
    async fn started(&mut self, _: &mut Ctx<Self>) {
        sleep(secs(1)).await;
        assert!(!self.2.swap(false, Ordering::Relaxed));
        self.1.push(format!("{} started", self.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_child_starts_only_when_the_one_before_it_is_up() {
    simulate(async |actors| {
        let log = Log::default();
        let is_broken = Arc::new(AtomicBool::new(false));
        let spec = SupervisorSpec::new("s").strategy(Strategy::RestForOne);
        let supervisor = actors.supervise(spec).unwrap();
        let own = log.clone();
        let flag = Arc::clone(&is_broken);
        let first = move || Async::new(Sluggish("a", own.clone(), Arc::clone(&flag)));
        supervisor.spawn(Spec::new("a", first)).await.unwrap();
        supervisor.spawn(log.spec("b")).await.unwrap();
        is_broken.store(true, Ordering::Relaxed);
        supervisor.restart();
        sleep(secs(5)).await;
        assert_eq!(log.take(), ["a started", "b started", "b stopped", "a started", "b started"]);
    })
    .await;
}

struct Stubborn(Log);

impl Actor for Stubborn {
    type Context = Context<Self>;

    fn stopping(&mut self, _: &mut Context<Self>) -> Running {
        Running::Continue
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.0.push("stubborn stopped");
    }
}

#[tokio::test(start_paused = true)]
async fn a_child_that_will_not_stop_is_killed_at_its_deadline() {
    simulate(async |actors| {
        let log = Log::default();
        let waiting = actors.spawn(log.spec("waiting")).await.unwrap();
        let own = log.clone();
        let spec = Spec::unnamed(move || Stubborn(own.clone())).stop_timeout(secs(2));
        let stubborn = actors.spawn(spec).await.unwrap();
        hold(&waiting, secs(600)).await;
        let began = Instant::now();
        actors.shutdown().await;
        assert_eq!(began.elapsed(), millis(2000 + 2500));
        assert_eq!((stubborn.watch().await, waiting.watch().await), (Exit::Killed, Exit::Normal));
        assert_eq!(log.take(), ["waiting started", "waiting stopped"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_ends_by_its_deadline_however_many_children_are_slow() {
    simulate(async |actors| {
        let mut all = Vec::new();
        for _ in 0..100 {
            all.push(actors.spawn(Spec::unnamed(|| Stubborn(Log::default()))).await.unwrap());
        }
        let began = Instant::now();
        tokio::join!(actors.shutdown(), actors.shutdown());
        assert_eq!(began.elapsed(), secs(30));
        assert_eq!(all[0].watch().await, Exit::Killed);
        assert_eq!(actors.spawn(Log::default().spec("a")).await.unwrap_err(), SpawnError::Stopped);
    })
    .await;
}

struct Hanging;

impl Actor for Hanging {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.wait(wrap_future(std::future::pending()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_spawn_names_its_cause_and_frees_the_name() {
    simulate(async |actors| {
        let log = Log::default();
        let broken = actors.spawn(Spec::new("a", || -> Probe { panic!("no file") })).await;
        assert_eq!(broken.unwrap_err(), SpawnError::Panicked("no file".to_owned()));
        assert_eq!(
            actors.spawn(Spec::new("a", || Hanging)).await.unwrap_err(),
            SpawnError::Timeout
        );
        actors.spawn(log.spec("a")).await.unwrap();
        let twin = actors.spawn(log.spec("a")).await.unwrap_err();
        assert_eq!(twin, SpawnError::NameTaken("a".to_owned()));
        assert!(actors.lookup::<Probe>("a").is_some() && actors.lookup::<Hanging>("a").is_none());

        let supervisor = actors.supervise(SupervisorSpec::new("s")).unwrap();
        let long = Spec::new("x".repeat(256), log.probe("x"));
        let bad = [
            log.spec(""),
            log.spec("a\nb"),
            long,
            log.spec("b").mailbox(0),
            log.spec("c").critical(),
        ];
        for spec in bad {
            assert!(matches!(supervisor.spawn(spec).await, Err(SpawnError::Invalid(_))));
        }
        assert_eq!(actors.status().actors, 1);
    })
    .await;
}

#[test]
fn backoff_doubles_up_to_its_limit_with_jitter_in_the_upper_half() {
    let backoff = Backoff::new(millis(10), secs(1));
    for (attempt, full) in [(0, 10), (1, 20), (6, 640), (7, 1000), (u32::MAX, 1000)] {
        let mut random = fastrand::Rng::with_seed(1);
        let delays = Vec::from_iter((0..200).map(|_| backoff.delay(attempt, random.u64(..))));
        let least = *delays.iter().min().unwrap();
        let most = *delays.iter().max().unwrap();
        assert!(millis(full) / 2 <= least && most <= millis(full));
        assert!(most - least > millis(full) / 3);
    }
    assert_eq!(Backoff::new(Duration::ZERO, Duration::MAX).delay(3, 9), Duration::ZERO);
}
