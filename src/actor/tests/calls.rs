use actix::AsyncContext;
use futures_util::future::{BoxFuture, join_all};
use tokio::time::{Instant, timeout};

use super::*;
use crate::actor::{CallError, Exit, Failure, Reason, Route};

#[tokio::test(start_paused = true)]
async fn a_full_mailbox_refuses_or_makes_senders_wait_in_order() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.spawn(log.spec("a").mailbox(2)).await.unwrap();
        hold(&a, secs(1)).await;
        a.try_tell(Add(1)).unwrap();
        a.try_tell(Add(2)).unwrap();
        assert_eq!(a.try_tell(Add(9)), Err(CallError::NotDelivered(Add(9), Reason::MailboxFull)));
        assert_eq!(a.mailbox_depth(), Some(2));

        let told = join_all((3..7).map(|number| a.tell(Add(number)))).await;
        assert!(told.iter().all(Result::is_ok));
        assert_eq!(a.ask(Add(7)).await, Ok(28));
        assert_eq!(log.take()[2..], ["a 1", "a 2", "a 3", "a 4", "a 5", "a 6", "a 7"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_sender_waits_for_room_only_until_its_deadline() {
    simulate(async |actors| {
        let a = actors.spawn(Log::default().spec("a").mailbox(1)).await.unwrap();
        hold(&a, secs(8)).await;
        a.try_tell(Add(1)).unwrap();
        let began = Instant::now();
        assert_eq!(a.tell(Add(2)).await, Err(CallError::NotDelivered(Add(2), Reason::MailboxFull)));
        assert_eq!(began.elapsed(), secs(5));
        let asked = a.ask_within(Add(4), secs(1)).await;
        assert_eq!(asked, Err(CallError::NotDelivered(Add(4), Reason::MailboxFull)));
        assert_eq!(a.ask(Add(8)).await, Ok(9), "those who left the line hold no room");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_ask_that_times_out_says_whether_it_may_have_run() {
    simulate(async |actors| {
        let a = actors.spawn(Log::default().spec("a")).await.unwrap();
        let running = a.ask_within(Hold(secs(3), 1), secs(1)).await.unwrap_err();
        assert_eq!(Failure::from(running), Failure::OutcomeUnknown(Reason::Timeout));
        let queued = a.ask_within(Add(2), secs(1)).await;
        assert_eq!(queued, Err(CallError::NotDelivered(Add(2), Reason::Timeout)));
        assert!(timeout(millis(1), a.ask(Add(4))).await.is_err());
        assert_eq!(a.ask_within(Add(8), Duration::MAX).await, Ok(9), "2 and 4 never ran");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_names_its_cause() {
    simulate(async |actors| {
        let a = actors.spawn(Log::default().spec("a")).await.unwrap();
        let panicked = Failure::OutcomeUnknown(Reason::Panicked);
        let (deferred, detached, crashed) =
            tokio::join!(biased; a.ask(Defer(secs(1), 1)), a.ask(Detach(secs(1), 2)), a.ask(crash()));
        assert_eq!(Failure::from(crashed.unwrap_err()), panicked);
        assert_eq!(Failure::from(deferred.unwrap_err()), panicked);
        assert_eq!(detached.unwrap(), 2, "a detached future outlives the instance");
        assert_eq!(Failure::from(a.ask(Detach(secs(1), 0)).await.unwrap_err()), panicked);

        let (deferred, _) = tokio::join!(biased; a.ask(Defer(secs(1), 1)), a.ask(quit()));
        assert_eq!(Failure::from(deferred.unwrap_err()), Failure::OutcomeUnknown(Reason::Stopped));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn stop_gets_past_a_full_mailbox_and_the_rest_become_dead_letters() {
    simulate(async |actors| {
        let log = Log::default();
        let mut dead = actors.dead_letters();
        let a = actors.spawn(log.spec("a").mailbox(2)).await.unwrap();
        hold(&a, secs(1)).await;
        a.try_tell(Add(1)).unwrap();
        let stop = async { a.stop() };
        let (queued, waiting, _) = tokio::join!(biased; a.ask(Add(2)), a.tell(Add(3)), stop);
        assert_eq!(queued, Err(CallError::NotDelivered(Add(2), Reason::Stopped)));
        assert_eq!(waiting, Err(CallError::NotDelivered(Add(3), Reason::Stopped)));
        assert_eq!(a.watch().await, Exit::Normal);
        assert_eq!(log.take(), ["a started", "a 0", "a stopped"]);

        let letter = dead.recv().await.unwrap();
        assert_eq!((&*letter.target, letter.reason), ("a", Reason::Stopped));
        assert!(letter.message_type.ends_with("Add"));
        assert_eq!(actors.status().dead_letters["stopped"], 2);
        assert!(actors.lookup::<Probe>("a").is_none());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn restart_gets_past_a_full_mailbox_and_keeps_it() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.spawn(log.spec("a").mailbox(1)).await.unwrap();
        hold(&a, secs(1)).await;
        a.try_tell(Add(1)).unwrap();
        a.restart();
        assert_eq!(a.ask(Add(2)).await, Ok(3));
        assert_eq!(log.take(), ["a started", "a 0", "a stopped", "a started", "a 1", "a 2"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_subscriber_misses_the_oldest_dead_letters_and_knows_it() {
    simulate(async |actors| {
        let mut dead = actors.dead_letters();
        (0..1030).for_each(|n| {
            actors.dead_letter(
                &n.to_string(),
                "Add",
                crate::actor::Failure::NotDelivered(Reason::Moved),
            )
        });
        assert_eq!(dead.recv().await.unwrap().target, "6");
        assert_eq!(dead.missed(), 6);
        assert_eq!(actors.status().dead_letters["moved"], 1030);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_plain_addr_survives_a_restart() {
    simulate(async |actors| {
        let a = actors.spawn(Log::default().spec("a")).await.unwrap();
        let (give, get) = tokio::sync::oneshot::channel();
        a.tell(run(|_, ctx| drop(give.send(ctx.address())))).await.unwrap();
        let plain = get.await.unwrap();
        assert_eq!(plain.send(Add(5)).await.unwrap(), 5);
        plain.do_send(crash());
        assert_eq!(plain.clone().recipient().send(Add(1)).await.unwrap(), 1);
        a.stop();
        a.watch().await;
        settle().await;
        assert!(!plain.connected());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_cancels_its_own_future_still_gets_mail() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.spawn(log.spec("a")).await.unwrap();
        a.ask(run(|_, ctx| assert!(ctx.cancel_future(ctx.handle())))).await.unwrap();
        assert_eq!(a.ask(Add(1)).await, Ok(1));
        assert_eq!(log.take(), ["a started", "a 1"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_plain_actor_finds_its_own_address_and_node() {
    simulate(async |actors| {
        let a = actors.spawn(Log::default().spec("a")).await.unwrap();
        let script = run(|_, ctx| {
            Address::of(ctx).unwrap().try_tell(Add(1)).unwrap();
            Actors::current().unwrap().lookup::<Probe>("a").unwrap().try_tell(Add(2)).unwrap();
        });
        a.ask(script).await.unwrap();
        assert_eq!(a.ask(Add(0)).await, Ok(3));
        assert!(Actors::current().is_none());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn status_shows_backlogs_and_deferred_replies() {
    simulate(async |actors| {
        let log = Log::default();
        let a = actors.spawn(log.spec("a")).await.unwrap();
        let b = actors.spawn(log.spec("b")).await.unwrap();
        a.tell(Detach(secs(1), 1)).await.unwrap();
        hold(&a, secs(1)).await;
        hold(&b, secs(1)).await;
        (0..5).for_each(|_| a.try_tell(Add(1)).unwrap());
        b.try_tell(Add(1)).unwrap();
        settle().await;
        let status = actors.status();
        assert_eq!((status.actors, status.mailbox_depth, status.deepest_mailbox), (2, 6, 5));
        assert_eq!((status.handled, status.deferred_replies), (3, 1));
        assert!(status.schedulers.iter().all(|scheduler| scheduler.actors == 1));

        sleep(secs(2)).await;
        let status = actors.status();
        assert_eq!((status.mailbox_depth, status.handled, status.deferred_replies), (0, 9, 0));
    })
    .await;
}

/// Doubles even numbers, and cannot be reached with odd ones.
struct Doubler;

impl Route for Doubler {
    fn try_tell(&self, message: &dyn std::any::Any) -> Result<(), Reason> {
        let even = message.downcast_ref::<Add>().filter(|Add(number)| number % 2 == 0);
        even.map(drop).ok_or(Reason::Unreachable)
    }

    fn tell(&self, message: &dyn std::any::Any) -> crate::actor::TellFuture<'_> {
        crate::actor::TellFuture::Left(std::future::ready(self.try_tell(message)))
    }

    fn ask(
        &self,
        message: &dyn std::any::Any,
        _: Option<Duration>,
    ) -> BoxFuture<'static, Result<Box<dyn std::any::Any + Send>, Failure>> {
        let reply = self.try_tell(message).map_err(Failure::NotDelivered);
        let reply = reply.map(|()| Box::new(message.downcast_ref::<Add>().unwrap().0 * 2) as _);
        Box::pin(std::future::ready(reply))
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        Box::pin(async { Exit::Unreachable })
    }

    fn describe(&self) -> String {
        "doubler".to_owned()
    }
}

#[tokio::test]
async fn a_routed_address_hands_back_what_its_route_refuses() {
    let far = Address::<Probe>::routed(Arc::new(Doubler));
    let refused = || CallError::NotDelivered(Add(1), Reason::Unreachable);
    assert_eq!(tokio::spawn(far.ask(Add(2))).await.unwrap(), Ok(4));
    assert_eq!(far.ask(Add(1)).await, Err(refused()));
    assert_eq!(far.try_tell(Add(1)), Err(refused()));
    assert_eq!(far.watch().await, Exit::Unreachable);
    assert_eq!((far.stop(), far.mailbox_depth(), far.local_id()), (false, None, None));
    assert_eq!(tokio::spawn(async move { far.tell(Add(1)).await }).await.unwrap(), Err(refused()));
}
