use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use actix::AsyncContext;
use tokio::time::Instant;

use super::*;
use crate::actor::{
    Async, AsyncActor, AsyncHandler, CallError, Ctx, Exit, Failure, Fence, Reason, RemoteDelivery,
};

#[derive(Default)]
struct TestFence(AtomicBool);

impl TestFence {
    fn shut(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Fence for TestFence {
    fn is_open(&self) -> bool {
        !self.0.load(Ordering::Relaxed)
    }
}

fn open() -> Arc<TestFence> {
    Arc::default()
}

struct TestDelivery {
    log: Log,
    number: u64,
    wants_reply: bool,
    takes: bool,
}

impl<M: actix::Message<Result = u64> + Send + 'static> RemoteDelivery<M>
    for (Option<M>, TestDelivery)
{
    fn wants_reply(&self) -> bool {
        self.1.wants_reply
    }

    fn take(&mut self) -> Option<M> {
        self.0.take().filter(|_| self.1.takes)
    }

    fn finish(self, outcome: Result<u64, Failure>) {
        self.1.log.push(format!("{}: {outcome:?}", self.1.number));
    }
}

fn runner(log: &Log, number: u64, wants_reply: bool) -> TestDelivery {
    TestDelivery { log: log.clone(), number, wants_reply, takes: true }
}

#[tokio::test(start_paused = true)]
async fn replies_and_refusals_arrive_in_order() {
    simulate(async |actors| {
        let heard = Log::default();
        let a = actors.activate(Log::default().probe("a"), open());
        assert!(a.deliver((Some(Add(1)), runner(&heard, 1, false))).is_ok());
        assert!(
            a.deliver((Some(Add(2)), TestDelivery { takes: false, ..runner(&heard, 2, true) }))
                .is_ok()
        );
        assert!(a.deliver((Some(Defer(millis(5), 4)), runner(&heard, 3, true))).is_ok());
        sleep(millis(10)).await;
        assert!(a.deliver((Some(Hold(secs(9), 8)), runner(&heard, 4, true))).is_ok());
        assert!(a.deliver((Some(Add(1)), runner(&heard, 5, false))).is_ok());
        settle().await;
        assert!(a.deliver((Some(Add(1)), runner(&heard, 6, true))).is_ok());
        a.kill();
        assert_eq!(a.watch().await, Exit::Killed);
        let expected = [
            "3: Ok(5)",
            "4: Err(OutcomeUnknown(Stopped))",
            "5: Err(NotDelivered(Moved))",
            "6: Err(NotDelivered(Moved))",
        ];
        assert_eq!(heard.take(), expected);
        assert!(matches!(
            a.deliver((Some(Add(1)), runner(&heard, 7, true))),
            Err((_, Reason::Stopped))
        ));
        assert!(actors.status().dead_letters.is_empty());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn deliveries_pass_the_capacity_by_a_bounded_amount() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.spawn(log.spec("a").mailbox(1)).await.unwrap();
        let deliveries = (0..270_000).map(|n| a.deliver((Some(Add(n)), runner(&log, n, false))));
        assert_eq!(deliveries.filter(Result::is_ok).count(), 262_145);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn deliveries_that_keep_a_mailbox_full_do_not_shut_out_this_nodes_senders() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.spawn(log.spec("a").mailbox(4)).await.unwrap();
        let deliver =
            || assert!(a.deliver((Some(Hold(millis(10), 0)), runner(&log, 0, false))).is_ok());
        (0..20).for_each(|_| deliver());
        let streaming = async {
            for _ in 0..1000 {
                sleep(millis(10)).await;
                deliver();
            }
        };
        let asking = async {
            for sum in 1..=5 {
                assert_eq!(a.ask(Add(1)).await, Ok(sum));
            }
        };
        tokio::join!(streaming, asking);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn nothing_runs_behind_a_shut_fence() {
    simulate(async |actors| {
        let log = Log::default();
        let fence = open();
        let a = actors.activate(log.probe("a"), fence.clone());
        let timed = actors.activate(log.probe("timed"), fence.clone());
        timed.ask(run(|_, ctx| _ = ctx.notify_later(Add(1), secs(1)))).await.unwrap();
        log.take();

        let shut = fence.clone();
        let script = run(move |_, ctx| {
            ctx.notify(Add(1));
            shut.shut();
        });
        a.try_tell(script).unwrap();
        assert_eq!(a.ask(Add(2)).await, Err(CallError::NotDelivered(Add(2), Reason::Moved)));
        assert_eq!(timed.watch().await, Exit::Killed);
        assert_eq!(actors.activate(log.probe("late"), fence).watch().await, Exit::Killed);
        assert_eq!(log.take(), [""; 0]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_activation_keeps_its_mailbox_through_a_panic() {
    simulate(async |actors| {
        let a = actors.activate(Log::default().probe("a"), open());
        a.try_tell(Add(1)).unwrap();
        a.try_tell(crash()).unwrap();
        a.try_tell(Add(2)).unwrap();
        assert_eq!(a.ask(Add(4)).await, Ok(6));
        assert_eq!(a.handled(), 4);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_activation_that_cannot_start_backs_off_and_ends() {
    simulate(async |actors| {
        let starts = Arc::new(AtomicU32::new(0));
        let counted = Arc::clone(&starts);
        let factory = move || -> Probe { panic!("{}", counted.fetch_add(1, Ordering::Relaxed)) };
        let a = actors.activate(factory, open());
        let began = Instant::now();
        assert_eq!(a.ask(Add(1)).await, Err(CallError::NotDelivered(Add(1), Reason::Panicked)));
        assert_eq!(starts.load(Ordering::Relaxed), 9);
        assert!(began.elapsed() > secs(1));
        assert_eq!(a.watch().await, Exit::Panicked("8".to_owned()));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn passivation_loses_no_message() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.activate(log.probe("a"), open());
        hold(&a, secs(1)).await;
        a.restart();
        a.try_tell(Add(1)).unwrap();
        a.try_tell(quit()).unwrap();
        assert_eq!(a.ask(Add(2)).await, Ok(2));
        a.passivate();
        assert_eq!(a.watch().await, Exit::Normal);
        assert!(a.is_closed());
        let life = |number| ["a started".to_owned(), format!("a {number}"), "a stopped".to_owned()];
        assert_eq!(log.take(), [life(0), life(1), life(2)].concat());
        assert_eq!(actors.status().actors, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn stop_with_sees_the_effect_of_deferred_work() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.activate(log.probe("a"), open());
        a.try_tell(Defer(secs(2), 4)).unwrap();
        a.try_tell(Defer(secs(60), 8)).unwrap();
        hold(&a, secs(1)).await;
        a.stop_with(|probe| probe.log.push(format!("hands over {}", probe.sum)));
        assert_eq!(a.ask(Add(1)).await, Err(CallError::NotDelivered(Add(1), Reason::Moved)));
        assert_eq!(a.watch().await, Exit::Normal);
        assert_eq!(log.take(), ["a started", "a 0", "a 4", "hands over 4", "a stopped"]);
    })
    .await;
}

struct Slow(Log, u64);

impl AsyncActor for Slow {
    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        sleep(secs(1)).await;
        self.0.push("stopped");
    }
}

impl AsyncHandler<Add> for Slow {
    async fn handle(&mut self, Add(number): Add, _: &mut Ctx<Self>) -> u64 {
        sleep(secs(3)).await;
        self.1 += number;
        self.1
    }
}

#[tokio::test(start_paused = true)]
async fn stop_with_waits_for_an_async_handler_and_watch_for_the_hook() {
    simulate(async |actors| {
        let log = Log::default();
        let own = log.clone();
        let a = actors.activate(move || Async::new(Slow(own.clone(), 0)), open());
        a.try_tell(Add(5)).unwrap();
        settle().await;
        a.stop_with(|actor| {
            let Slow(log, sum) = actor.state_mut().unwrap();
            log.push(format!("hands over {sum}"));
        });
        assert_eq!(a.watch().await, Exit::Normal);
        assert_eq!(log.take(), ["hands over 5", "stopped"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_simulated_crash_runs_no_hook_and_ends_every_wait() {
    let log = Log::default();
    let mut left = Vec::new();
    simulate(async |actors| {
        left.push(actors.spawn(log.spec("a")).await.unwrap());
        left.push(actors.activate(log.probe("unborn"), open()));
    })
    .await;
    assert_eq!(log.take(), ["a started"]);
    for address in left {
        assert_eq!(address.watch().await, Exit::Killed);
        assert_eq!(
            address.ask(Add(1)).await,
            Err(CallError::NotDelivered(Add(1), Reason::Stopped))
        );
    }
}
