//! Addresses and calls across nodes.

use super::*;
use crate::{
    Error,
    actor::{CallError, Exit, Reason, Spec},
};

/// Starts a tally that is not sharded, registered under `key`.
fn spawn_on(cluster: &mut Cluster, node: usize, key: &'static str, witness: &Witness) {
    let witness = witness.clone();
    cluster.on(node, async move |node| {
        let home = node.name().clone();
        node.actors()
            .spawn(Spec::new(key, move || Tally::new(key, &home, &witness)))
            .await
            .unwrap();
    });
}

fn remote(node: &Node, on: usize, key: &str) -> TallyAddress {
    node.remote(&name(on), key)
}

#[test]
fn local_remote_and_sharded_addresses_travel_inside_messages() {
    let (mut cluster, witness) = cluster(1, 3);
    for (node, key) in ["on-a", "on-b", "on-c"].into_iter().enumerate() {
        spawn_on(&mut cluster, node, key, &witness);
    }
    let counts = cluster.on(0, async |node| {
        let mut counts = Vec::new();
        for to in
            [node.actors().lookup("on-a").unwrap(), remote(&node, 2, "on-c"), tally(&node, "k")]
        {
            counts.push(remote(&node, 1, "on-b").ask(Forward(to, 7)).await.ok().flatten());
        }
        counts
    });
    assert_eq!(counts, [Some(1); 3]);
    assert!(["on-a", "on-c", "k"].iter().all(|key| witness.of(key).added == [7]));
}

#[test]
fn a_full_mailbox_holds_up_only_those_who_write_to_it() {
    let (mut cluster, witness) = cluster(2, 2);
    spawn_on(&mut cluster, 1, "slow", &witness);
    spawn_on(&mut cluster, 1, "quick", &witness);
    let (accepted, waited) = cluster.on(0, async |node| {
        let slow = remote(&node, 1, "slow");
        let start = tokio::time::Instant::now();
        assert!(slow.tell(Misbehave::Sleep(secs(3))).await.is_ok());
        tokio::time::sleep(millis(100)).await;
        let accepted = (0..).take_while(|&n| slow.try_tell(Add(n)).is_ok()).count() as u64;
        remote(&node, 1, "quick").ask_within(Add(1), millis(100)).await.unwrap();
        slow.tell(Add(accepted)).await.unwrap();
        let waited = start.elapsed();
        slow.ask(Read).await.unwrap();
        (accepted, waited)
    });
    // 4 MiB, of which each takes 1 KiB and its body.
    assert!((4080..=4096).contains(&accepted), "{accepted}");
    assert!(waited >= secs(3));
    assert!(witness.of("slow").added.into_iter().eq(0..=accepted));
}

#[test]
fn senders_that_wait_for_room_get_it_in_their_order_and_one_that_gives_up_is_not_delivered() {
    const CALLS: u64 = 6000;
    let (mut cluster, witness) = cluster(2, 2);
    for (node, first) in [(0, 0), (1, CALLS)] {
        cluster.on(node, async move |node| {
            // Its shard is led by one of the two, so one sender is beside it and one is not.
            let slow = tally(&node, "slow");
            slow.tell(Misbehave::Sleep(secs(1))).await.ok().unwrap();
            let mut calls = tokio::task::JoinSet::new();
            for n in first..first + CALLS {
                let slow = slow.clone();
                calls.spawn_local(async move {
                    match n % CALLS {
                        2500 => {
                            let asked = slow.ask_within(Add(u64::MAX), millis(10)).await;
                            assert!(matches!(
                                asked,
                                Err(CallError::NotDelivered(_, Reason::MailboxFull))
                            ));
                        }
                        at if at % 3 == 0 => slow.tell(Add(n)).await.unwrap(),
                        _ => drop(slow.ask(Add(n)).await.unwrap()),
                    }
                });
                if n % 5 == 0 {
                    tokio::time::sleep(millis(1)).await;
                }
            }
            calls.join_all().await;
            slow.ask(Read).await.unwrap();
        });
    }
    let sent = (0..2 * CALLS).filter(|n| n % CALLS != 2500);
    let added = witness.of("slow").added;
    assert_eq!(added.iter().zip(sent).find(|(added, sent)| *added != sent), None);
    assert_eq!(added.len() as u64, 2 * CALLS - 2);
}

#[test]
fn asks_that_wait_for_room_under_lasting_overload_are_answered_or_not_delivered() {
    let (mut cluster, witness) = cluster(2, 2);
    spawn_on(&mut cluster, 1, "slow", &witness);
    let outcomes = cluster.on(0, async |node| {
        let mut calls = tokio::task::JoinSet::new();
        // Twice what it can do, for four times their deadline.
        for _ in 0..20_000 {
            for _ in 0..2 {
                let slow = remote(&node, 1, "slow");
                calls.spawn_local(async move { slow.ask(Misbehave::Sleep(millis(1))).await });
            }
            tokio::time::sleep(millis(1)).await;
        }
        calls.join_all().await
    });
    let answered = outcomes.iter().filter(|it| it.is_ok()).count();
    let unknown = outcomes.iter().filter(|it| matches!(it, Err(CallError::OutcomeUnknown(_))));
    let unknown = unknown.count();
    assert!(answered > 20_000 && unknown < 100, "{answered} answered, {unknown} unknown");
}

#[test]
fn a_sender_that_never_gives_up_on_a_lost_node_loses_one_window_of_tells_in_half_a_minute() {
    let (mut cluster, _) = cluster(4, 3);
    cluster.crash(1);
    cluster.run_for(secs(5));
    let accepted = cluster.on(0, async |node| {
        let lost = remote(&node, 1, "lost");
        let end = tokio::time::Instant::now() + secs(31);
        let mut accepted = 0;
        while tokio::time::Instant::now() < end {
            accepted += usize::from(lost.tell(Add(1)).await.is_ok());
        }
        accepted
    });
    assert!((8000..=2 * 4096).contains(&accepted), "{accepted}");
}

/// "Slow ask".
#[test]
fn an_ask_after_a_tell_takes_one_round_trip() {
    let (mut cluster, witness) = cluster(3, 2);
    spawn_on(&mut cluster, 1, "echo", &witness);
    let [alone, alternating] = [false, true].map(|with_tells| {
        cluster.on(0, async move |node| {
            let echo = remote(&node, 1, "echo");
            let start = tokio::time::Instant::now();
            for n in 0..300 {
                if with_tells {
                    echo.tell(Add(n)).await.unwrap();
                }
                echo.ask(Add(n)).await.unwrap();
            }
            start.elapsed()
        })
    });
    assert!(alternating < alone * 3 / 2, "{alternating:?} against {alone:?}");
}

/// "Endless call".
#[test]
fn a_call_to_a_node_that_dies_ends_with_its_outcome_unknown_and_later_ones_are_not_delivered() {
    let (mut cluster, witness) = cluster(4, 3);
    spawn_on(&mut cluster, 1, "doomed", &witness);
    let call = cluster.spawn(0, async |node| {
        remote(&node, 1, "doomed").ask(Misbehave::Sleep(secs(1))).await.err()
    });
    cluster.run_for(millis(100));
    cluster.crash(1);
    assert!(matches!(cluster.join(call), Some(CallError::OutcomeUnknown(Reason::Unreachable))));
    let (asked, letter) = cluster.on(0, async |node| {
        let doomed = remote(&node, 1, "doomed");
        let mut dead_letters = node.actors().dead_letters();
        doomed.tell(Add(1)).await.unwrap();
        (doomed.ask(Add(2)).await, dead_letters.recv().await.unwrap())
    });
    assert!(matches!(asked, Err(CallError::NotDelivered(Add(2), Reason::Unreachable))));
    assert_eq!(letter.reason, Reason::Unreachable);
}

#[test]
fn a_watcher_hears_of_a_stop_and_of_a_lost_node_but_not_of_a_brief_cut() {
    let (mut cluster, witness) = cluster(5, 3);
    spawn_on(&mut cluster, 1, "stops", &witness);
    spawn_on(&mut cluster, 1, "lost", &witness);
    let [stops, lost] = ["stops", "lost"]
        .map(|key| cluster.spawn(0, async move |node| remote(&node, 1, key).watch().await));
    cluster.run_for(secs(1));
    cluster.cut(0, 1);
    cluster.run_for(secs(3));
    cluster.heal();
    cluster.run_for(secs(5));
    assert!(!stops.is_done() && !lost.is_done());
    cluster.on(1, async |node| node.actors().lookup::<Async<Tally>>("stops").unwrap().stop());
    assert_eq!(cluster.join(stops), Exit::Normal);
    cluster.crash(1);
    assert_eq!(cluster.join(lost), Exit::Unreachable);
}

#[derive(Message)]
#[rtype("()")]
struct Unlisted;

impl AsyncHandler<Unlisted> for Tally {
    async fn handle(&mut self, _: Unlisted, _: &mut Ctx<Self>) {}
}

#[test]
fn mistakes_come_back_with_the_message_and_their_cause() {
    let (mut cluster, _) = cluster(6, 2);
    let reasons = cluster.on(0, async |node| {
        [
            tally(&node, "k").ask(Unlisted).await.unwrap_err().map_message(drop),
            remote(&node, 1, "nobody").ask(Add(1)).await.unwrap_err().map_message(drop),
            tally(&node, &"k".repeat(2000)).ask(Add(1)).await.unwrap_err().map_message(drop),
        ]
    });
    for (error, cause) in
        reasons.iter().zip(["does not list", "has no tally \"nobody\"", "too large"])
    {
        assert!(
            matches!(error, CallError::NotDelivered(..)) && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn conflicting_protocols_are_refused_at_start() {
    type Named = Protocol<Async<Tally>>;
    type Mistake = fn(Builder) -> Builder;
    let mistakes: [(Mistake, &str); 3] = [
        (|it| it.protocol(Named::new("a/b")), "is no name"),
        (|it| it.protocol(Named::new("one")).protocol(Named::new("two")), "has two protocols"),
        (|it| it.protocol(Named::new("one").message::<Add>("m").message::<Read>("m")), "twice"),
    ];
    for (mistake, cause) in mistakes {
        let mut cluster = Cluster::empty(7, 1, move |config| mistake(Node::builder(config)));
        cluster.add();
        let error = cluster.failure(0);
        assert!(matches!(&error, Error::Protocol(text) if text.contains(cause)), "{error}");
    }
}

/// Starts a tally by a tell and watches it, in one turn. Replies whether it ends within a second.
#[derive(Message)]
#[rtype(bool)]
struct StartAndWatch(TallyAddress);

impl AsyncHandler<StartAndWatch> for Tally {
    async fn handle(&mut self, StartAndWatch(other): StartAndWatch, _: &mut Ctx<Self>) -> bool {
        assert!(other.try_tell(Add(1)).is_ok());
        tokio::time::timeout(secs(1), other.watch()).await.is_ok()
    }
}

#[test]
fn a_watch_does_not_overtake_the_tell_that_starts_its_actor() {
    let (mut cluster, witness) = cluster(1, 2);
    spawn_on(&mut cluster, 0, "watcher", &witness);
    let ended = cluster.on(0, async |node| {
        let watcher = node.actors().lookup::<Async<Tally>>("watcher").unwrap();
        let mut ended = Vec::new();
        for key in (0..12).map(|key| key.to_string()) {
            let has_ended = watcher.ask(StartAndWatch(tally(&node, &key))).await.ok();
            ended.push((tally(&node, &key).ask(Read).await.ok().map(|it| it.0), has_ended));
        }
        ended
    });
    assert!(ended.iter().any(|(home, _)| *home == Some(name(1))), "{ended:?}");
    assert!(ended.iter().all(|(_, has_ended)| *has_ended == Some(false)), "{ended:?}");
}
