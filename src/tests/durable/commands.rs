//! Commands, replies and idempotency keys.

use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::entity::{Command, Durable};

#[test]
fn acknowledged_writes_survive_a_power_cut_of_all_nodes() {
    let mut cluster = bank(1, 3);
    (1..=25).for_each(|n| _ = cluster.order(n as usize % 3, "k", Order::Add(n)));
    cluster.crash_and_restart_all(Duration::ZERO);
    assert_eq!(cluster.history("k"), Vec::from_iter(1..=25));
}

#[test]
fn snapshots_let_old_events_go_and_passivation_frees_the_actor() {
    let mut cluster = bank(2, 1);
    let at_rest = cluster.status(0).total_actors;
    (1..=95).for_each(|n| _ = cluster.order(0, "k", Order::Add(n)));
    assert_eq!((cluster.records(Table::Events), cluster.status(0).total_actors), (4, at_rest + 1));
    cluster.run_for(secs(5));
    assert_eq!(cluster.status(0).total_actors, at_rest);
    assert_eq!(cluster.history("k"), Vec::from_iter(1..=95));
}

#[test]
fn commands_are_pipelined_and_replies_wait_for_the_commit_in_order() {
    let mut cluster = bank(3, 3);
    cluster.order(0, "k", Order::Add(0));
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(100)));
    let replies = cluster.on(0, async |node| {
        let start = tokio::time::Instant::now();
        let replies = std::cell::RefCell::new(Vec::new());
        // Every other one is a read, which must not tell of a write that may yet be lost.
        let ask = async |n: i64| {
            let order = if n % 2 == 0 { Order::Add(1) } else { Order::Balance };
            let balance = account(&node, "k").ask(order).await.unwrap().unwrap();
            replies.borrow_mut().push((n, balance, start.elapsed()));
        };
        futures_util::StreamExt::count(
            (0..100).map(ask).collect::<futures_util::stream::FuturesUnordered<_>>(),
        )
        .await;
        replies.into_inner()
    });
    assert!(replies.iter().map(|it| (it.0, it.1)).eq((0..100).map(|n| (n, n / 2 + 1))));
    assert!(replies[0].2 >= millis(100) && replies[99].2 < millis(500), "{:?}", replies[99]);
}

#[test]
fn reads_write_nothing() {
    let mut cluster = bank(4, 3);
    // The first call to a type records its use.
    cluster.order(0, "another", Order::Balance);
    cluster.run_for(secs(1));
    let proposals = |cluster: &mut Cluster| {
        let count = async |node: Node| node.shards().activity().proposals.load(Relaxed);
        [0, 1, 2].map(|node| cluster.on(node, count))
    };
    let before = proposals(&mut cluster);
    assert_eq!([0, 1, 2].map(|node| cluster.order(node, "k", Order::Balance)), [0; 3]);
    cluster.run_for(secs(15));
    assert_eq!(proposals(&mut cluster), before);
    assert_eq!(
        cluster.on(0, async |node| node.entities::<Bank>().list(None, 9).await.unwrap()),
        [""; 0]
    );
}

#[test]
fn a_deposed_leader_serves_no_stale_read() {
    let mut cluster = bank(5, 3);
    let old = cluster.leader_of("k");
    cluster.order(old, "k", Order::Add(1));
    cluster.isolate(old);
    cluster.order((old + 1) % 3, "k", Order::Add(1));
    let read = cluster.on(old, async |node| account(&node, "k").ask(Order::Balance).await);
    assert!(matches!(read, Err(CallError::NotDelivered(..))), "{read:?}");
}

#[test]
fn a_write_that_may_commit_is_never_reported_as_not_delivered() {
    let mut cluster = bank(6, 3);
    let leader = cluster.leader_of("k");
    cluster.order(leader, "k", Order::Add(1));
    cluster.isolate(leader);
    let write = cluster.on(leader, async |node| account(&node, "k").ask(Order::Add(1)).await);
    assert!(matches!(write, Err(CallError::OutcomeUnknown(_))), "{write:?}");
}

/// The callers' node is the fourth, and is never hit.
#[test]
fn retries_inside_the_cluster_apply_once_and_in_order() {
    for seed in 0..2 {
        let mut cluster = bank(seed, 4);
        let stop = std::rc::Rc::new(std::cell::Cell::new(false));
        let stopped = stop.clone();
        let writers = cluster.spawn(3, async move |node| {
            let write = async |key: usize| {
                let address = account(&node, &key.to_string());
                let mut sent = 0;
                while !stopped.get() {
                    address.tell(Order::Add(sent + 1)).await.unwrap();
                    address.ask(Order::Add(sent + 2)).await.unwrap().unwrap();
                    sent += 2;
                    tokio::time::sleep(millis(50)).await;
                }
                address.ask(History).await.unwrap().into_iter().eq(1..=sent)
            };
            join_all((0..8).map(write)).await
        });
        cluster.torment([0, 1, 2]);
        stop.set(true);
        assert_eq!(cluster.join(writers), [true; 8], "seed {seed}");
    }
}

/// The first changes nothing, and so leaves no record. The second commits. Both answers are lost.
#[test]
fn a_repeated_command_that_had_no_effect_does_not_undo_a_later_one() {
    for key in [None, Some("key")] {
        let mut cluster = bank(13, 3);
        let leader = cluster.leader_of("k");
        let caller = (leader + 1) % 3;
        // A slow write before them holds their answers back.
        cluster.order(caller, "k", Order::Add(0));
        (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(100)));
        let calls = cluster.spawn(caller, async move |node| {
            let plain = account(&node, "k");
            let last = key.map_or(plain.clone(), |key| plain.keyed(key));
            join_all([plain.ask(Order::Add(0)), plain.ask(Order::Empty), last.ask(Order::Add(5))])
                .await
        });
        cluster.run_for(millis(50));
        cluster.crash(leader);
        assert_eq!(cluster.join(calls)[2], Ok(Ok(5)));
        assert_eq!(cluster.order(caller, "k", Order::Balance), 5);
    }
}

type Reply = Result<Result<i64, String>, CallError<Order>>;

fn keyed(cluster: &mut Cluster, from: usize, request: &'static str, order: Order) -> Reply {
    cluster.on(from, async move |node| account(&node, "k").keyed(request).ask(order).await)
}

#[test]
fn a_key_gets_the_first_reply_again_also_a_refusal_and_from_another_leader() {
    let mut cluster = bank(7, 3);
    let refused = Ok(Err("overdrawn".to_owned()));
    assert_eq!(keyed(&mut cluster, 0, "take", Order::Add(-5)), refused);
    assert_eq!(keyed(&mut cluster, 0, "give", Order::Add(7)), Ok(Ok(7)));
    let leader = cluster.leader_of("k");
    for from in [leader, (leader + 1) % 3] {
        assert_eq!(keyed(&mut cluster, from, "give", Order::Add(7)), Ok(Ok(7)));
        assert_eq!(keyed(&mut cluster, from, "take", Order::Add(-5)), refused);
        assert_eq!(
            keyed(&mut cluster, from, "give", Order::Add(8)).unwrap_err().reason(),
            &Reason::KeyReused
        );
        cluster.crash(leader);
    }
    assert_eq!(cluster.history("k"), [7]);
}

#[test]
fn a_key_lasts_its_retention_and_then_its_record_goes() {
    let mut cluster = bank(8, 1);
    for _ in 0..3 {
        // Each round meets the generations in another phase.
        let first = keyed(&mut cluster, 0, "once", Order::Add(1));
        cluster.run_for(secs(20));
        assert_eq!(keyed(&mut cluster, 0, "once", Order::Add(1)), first);
        cluster.order(0, "k", Order::Add(0));
        cluster.wait("the records go", |cluster| {
            cluster.records(Table::Requests) + cluster.records(Table::Calls) == 0
        });
    }
    assert_eq!(cluster.order(0, "k", Order::Balance), 3);
}

/// "Clock skew".
#[test]
fn wall_clocks_that_jump_by_three_minutes_change_no_member_lease_deadline_or_key() {
    let mut cluster = bank(14, 3);
    let leader = cluster.leader_of("k");
    let caller = (leader + 1) % 3;
    assert_eq!(keyed(&mut cluster, caller, "once", Order::Add(1)), Ok(Ok(1)));
    let terms = |cluster: &mut Cluster| {
        cluster.on(0, async |node| {
            let claim = |shard| node.shards().directory().claim(shard).unwrap().term;
            node.shards().roster().unwrap().shards().map(claim).collect::<Vec<_>>()
        })
    };
    let before = terms(&mut cluster);
    for shift in [180_000, -180_000] {
        cluster.world.hosts[leader].set_skew(shift);
        cluster.world.hosts[caller].set_skew(-shift);
        for _ in 0..14 {
            cluster.run_for(millis(500));
            assert!(
                cluster
                    .status(caller)
                    .nodes
                    .iter()
                    .all(|it| it.state == crate::cluster::NodeState::Up)
            );
            assert_eq!(keyed(&mut cluster, caller, "once", Order::Add(1)), Ok(Ok(1)));
        }
    }
    assert_eq!(terms(&mut cluster), before);

    // A node whose clock has gone back starts again, and a call without a majority still ends.
    cluster.crash(leader);
    cluster.restart(leader);
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
    cluster.isolate(caller);
    let asked = cluster.now();
    assert!(keyed(&mut cluster, caller, "late", Order::Add(1)).is_err());
    assert!((secs(5)..millis(5100)).contains(&(cluster.now() - asked)));
}

#[test]
fn time_spent_down_does_not_count_against_a_key() {
    let mut cluster = bank(9, 1);
    assert_eq!(keyed(&mut cluster, 0, "once", Order::Add(1)), Ok(Ok(1)));
    cluster.crash_and_restart_all(secs(100));
    cluster.run_for(secs(15));
    assert_eq!(keyed(&mut cluster, 0, "once", Order::Add(1)), Ok(Ok(1)));
}

#[test]
fn a_command_that_panics_leaves_nothing_and_its_neighbours_in_the_pipeline_commit() {
    let mut cluster = bank(10, 3);
    let replies = cluster.on(0, async |node| {
        join_all([Order::Add(1), Order::Panic, Order::Add(2)].map(|it| account(&node, "k").ask(it)))
            .await
    });
    assert_eq!(replies, [Ok(Ok(1)), Err(CallError::OutcomeUnknown(Reason::Panicked)), Ok(Ok(3))]);
    cluster.run_for(secs(1));
    assert_eq!((cluster.history("k"), cluster.history("bystander")), (vec![1, 2], vec![]));
}

#[test]
fn entities_are_listed_in_pages_and_deleted() {
    let mut cluster = bank(11, 3);
    let listed = cluster.on(0, async |node| {
        join_all((0..50).map(|n| account(&node, &format!("{n:02}")).ask(Order::Add(1)))).await;
        account(&node, "07").ask(Order::Add(1)).await.unwrap().unwrap();
        account(&node, "07").ask(Order::Every(secs(1))).await.unwrap().unwrap();
        let catalog = node.entities::<Bank>();
        let mut keys = Vec::<String>::new();
        assert_eq!([catalog.delete("07").await, catalog.delete("07").await], [Ok(true), Ok(false)]);
        while let page = catalog.list(keys.last().map(String::as_str), 7).await.unwrap()
            && !page.is_empty()
        {
            keys.extend(page);
        }
        keys.sort();
        keys
    });
    assert!(listed.into_iter().eq((0..50).filter(|n| *n != 7).map(|n| format!("{n:02}"))));
    cluster.run_for(secs(3));
    assert_eq!([Table::Events, Table::Due].map(|table| cluster.records(table)), [0, 0]);
    assert_eq!(cluster.order(1, "07", Order::Add(5)), 5);
}

#[derive(Default, Serialize, Deserialize)]
struct Note(String);

impl State for Note {}

/// Appends the text that many times. The text `!` panics after it is appended.
#[derive(Debug, PartialEq, Message, Serialize, Deserialize)]
#[rtype(usize)]
struct Append(String, usize);

impl Command<Append> for Note {
    fn handle(&mut self, Append(text, times): Append, _: &mut Effects<Durable<Self>>) -> usize {
        self.0 += &text.repeat(times);
        if text == "!" {
            crate::sim::inject_panic()
        }
        self.0.len()
    }
}

#[test]
fn a_simple_state_is_saved_when_it_changes_and_a_failed_command_is_undone() {
    let mut cluster = Cluster::new(12, 1, |mut config| {
        config.cluster.shards = 2;
        Node::builder(config).entity(Durable::<Note>::named("note").command::<Append>("append"))
    });
    let append = |cluster: &mut Cluster, text: &'static str, times| {
        let asked = cluster.on(0, async move |node| {
            node.sharded::<Durable<Note>>("k").ask(Append(text.into(), times)).await
        });
        asked.map_err(|error| error.reason().clone())
    };
    assert_eq!((append(&mut cluster, "", 0), cluster.records(Table::Heads)), (Ok(0), 0));
    assert_eq!(append(&mut cluster, "ab", 1), Ok(2));
    assert_eq!(append(&mut cluster, "!", 1), Err(Reason::Panicked));
    assert_eq!(append(&mut cluster, "x", 5_000_000), Err(Reason::TooLarge));
    assert_eq!(append(&mut cluster, "c", 1), Ok(3));
    cluster.crash_and_restart_all(Duration::ZERO);
    assert_eq!(append(&mut cluster, "", 0), Ok(3));
}

#[test]
fn a_first_attempt_that_arrives_after_its_repeat_is_not_applied_again() {
    let mut cluster = bank(1, 1);
    let attempt = |cluster: &mut Cluster, amount: i64, finished_below, is_repeat| {
        cluster.on(0, async move |node| {
            account(&node, "k").attempt(
                &Order::Add(amount),
                amount as u64,
                finished_below,
                is_repeat,
            );
        });
        // Long enough for the entity to be passivated, and so to forget.
        cluster.run_for(secs(5));
    };
    cluster.order(0, "k", Order::Balance);
    attempt(&mut cluster, 1, 0, true);
    attempt(&mut cluster, 1, 0, false);
    assert_eq!(cluster.history("k"), [1]);

    // Only a relay can bring a first attempt to a later term.
    attempt(&mut cluster, 2, 0, true);
    cluster.crash_and_restart_all(secs(1));
    cluster.order(0, "k", Order::Balance);
    attempt(&mut cluster, 2, 0, false);
    attempt(&mut cluster, 3, 0, false);
    assert_eq!(cluster.history("k"), [1, 2, 3]);

    // Their records are overwritten once the caller has finished with them, also across leaders.
    (4..8).for_each(|amount| attempt(&mut cluster, amount, amount as u64, false));
    assert!(cluster.records(Table::Calls) <= 6);
    cluster.crash_and_restart_all(secs(1));
    cluster.order(0, "k", Order::Balance);
    [6, 5, 7].into_iter().for_each(|amount| attempt(&mut cluster, amount, 0, false));
    assert_eq!(cluster.history("k"), [1, 2, 3, 4, 5, 6, 7]);
}
