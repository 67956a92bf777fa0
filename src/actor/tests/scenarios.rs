//! Faults that users of other actor systems have met.

use actix::AsyncContext;
use tokio::time::Instant;

use super::*;
use crate::actor::{
    Async, AsyncActor, AsyncHandler, CallError, Ctx, Exit, Failure, Reason, SupervisorSpec,
};

/// Passes each `Add` on, and waits for the reply.
struct Asker(Address<Probe>);

impl AsyncActor for Asker {}

impl AsyncHandler<Add> for Asker {
    async fn handle(&mut self, add: Add, _: &mut Ctx<Self>) -> u64 {
        self.0.ask(add).await.unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn lost_mailbox_a_panic_costs_one_message_while_a_child_asks_its_parent() {
    simulate(async |actors| {
        let log = Log::default();
        let tree = actors.supervise(SupervisorSpec::new("tree")).unwrap();
        let parent = tree.spawn(log.spec("p")).await.unwrap();
        let target = parent.clone();
        let child = Spec::new("child", move || Async::new(Asker(target.clone())));
        let child = tree.spawn(child).await.unwrap();
        for number in 1..=100 {
            match number {
                10 => parent.try_tell(crash()).unwrap(),
                _ => parent.try_tell(Add(number)).unwrap(),
            }
        }
        assert_eq!(child.ask(Add(0)).await, Ok((11..=100).sum()));

        let handled = log.take().into_iter().filter_map(|event| event[2..].parse::<u64>().ok());
        assert!(handled.eq((1..10).chain(11..=100).chain([0])));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn starved_timers_a_flood_stops_neither_timers_nor_neighbours_nor_sampling() {
    fn flood() -> Run {
        run(|_, ctx| Address::of(ctx).unwrap().try_tell(flood()).unwrap())
    }

    simulate(async |actors| {
        let log = Log::default();
        let flooded = actors.spawn(log.spec("flooded").scheduler(0)).await.unwrap();
        let neighbour = actors.spawn(log.spec("neighbour").scheduler(0)).await.unwrap();
        let tick = |probe: &mut Probe, _: &mut _| probe.sum += 1;
        flooded.ask(run(move |_, ctx| _ = ctx.run_interval(millis(10), tick))).await.unwrap();
        (0..1000).for_each(|_| flooded.try_tell(flood()).unwrap());

        sleep(millis(100)).await;
        assert_eq!(neighbour.ask_within(Add(1), millis(2)).await, Ok(1));
        let status = actors.status();
        assert!(status.handled > 50_000 && status.deepest_mailbox >= 999, "{status:?}");
        assert!(status.schedulers[0].utilisation > 0.9 && status.schedulers[1].utilisation == 0.0);
        assert!(flooded.ask_within(Add(0), millis(3)).await.unwrap() >= 9);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn restart_storm_a_child_that_crashes_at_every_start_backs_off_alone() {
    simulate(async |actors| {
        let log = Log::default();
        let starts = Arc::new(Mutex::new(Vec::new()));
        let sibling = actors.spawn(log.spec("sibling")).await.unwrap();
        sibling.ask(Add(1)).await.unwrap();
        let probe = log.probe("storm");
        let times = Arc::clone(&starts);
        let factory = move || {
            let mut times = times.lock();
            times.push(Instant::now());
            assert!(times.len() == 1, "again");
            probe()
        };
        let storm = actors.spawn(Spec::new("storm", factory)).await.unwrap();
        storm.try_tell(crash()).unwrap();
        let queued = storm.ask_within(Add(1), secs(60)).await;
        assert_eq!(queued, Err(CallError::NotDelivered(Add(1), Reason::Stopped)));
        assert_eq!(storm.watch().await, Exit::Panicked("again".to_owned()));

        let starts = starts.lock().clone();
        assert_eq!(starts.len(), 11);
        for (attempt, pair) in starts.windows(2).enumerate() {
            let full = millis(10 << attempt).min(secs(2));
            assert!((full / 2..=full).contains(&(pair[1] - pair[0])), "attempt {attempt}");
        }
        assert_eq!(sibling.ask(Add(1)).await, Ok(2), "it was never restarted");
        actors.spawn(log.spec("storm")).await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn skipped_hooks_a_busy_tree_stops_children_first_in_reverse_each_once() {
    simulate(async |actors| {
        let log = Log::default();
        let mut all = vec![actors.spawn(log.spec("a")).await.unwrap()];
        let outer = actors.supervise(SupervisorSpec::new("outer")).unwrap();
        all.push(outer.spawn(log.spec("b")).await.unwrap());
        let inner = outer.supervise(SupervisorSpec::new("inner")).unwrap();
        all.push(inner.spawn(log.spec("c")).await.unwrap());
        all.push(inner.spawn(log.spec("d")).await.unwrap());
        all.push(outer.spawn(log.spec("e")).await.unwrap());
        all.push(actors.spawn(log.spec("f")).await.unwrap());
        for (address, span) in all.iter().zip([1, 30, 200, 900, 7, 400]) {
            while address.try_tell(Hold(millis(span), 0)).is_ok() {}
        }
        settle().await;

        let ended = async |name, supervisor: crate::actor::Supervisor| {
            assert_eq!(supervisor.watch().await, Exit::Normal);
            log.push(format!("{name} stopped"));
        };
        tokio::join!(biased; ended("inner", inner), ended("outer", outer), actors.shutdown());
        let events = log.take();
        let stopped = events.iter().filter_map(|event| event.strip_suffix(" stopped"));
        assert_eq!(Vec::from_iter(stopped), ["f", "e", "d", "c", "inner", "b", "outer", "a"]);
    })
    .await;
}

struct Parent(Log);

impl AsyncActor for Parent {
    async fn started(&mut self, _: &mut Ctx<Self>) {
        let child = Actors::current().unwrap().spawn(self.0.spec("child").scheduler(0)).await;
        child.unwrap().ask(Add(1)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn endless_call_an_actor_may_start_another_from_its_own_start() {
    simulate(async |actors| {
        let log = Log::default();
        let own = log.clone();
        let parent = Spec::new("parent", move || Async::new(Parent(own.clone()))).scheduler(0);
        actors.spawn(parent).await.unwrap();
        assert_eq!(log.take(), ["child started", "child 1"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn endless_call_ends_when_the_target_is_killed_or_by_its_deadline() {
    simulate(async |actors| {
        let a = actors.spawn(Log::default().spec("a")).await.unwrap();
        let began = Instant::now();
        let silent = a.ask(Defer(secs(600), 1)).await.unwrap_err();
        assert_eq!(Failure::from(silent), Failure::OutcomeUnknown(Reason::Timeout));
        assert_eq!(began.elapsed(), secs(5));

        let kill = async {
            sleep(secs(1)).await;
            a.kill();
        };
        let (killed, ()) = tokio::join!(biased; a.ask(Hold(secs(600), 1)), kill);
        assert_eq!(Failure::from(killed.unwrap_err()), Failure::OutcomeUnknown(Reason::Stopped));
        assert_eq!(began.elapsed(), secs(6));
    })
    .await;
}
