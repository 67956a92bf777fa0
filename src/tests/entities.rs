//! Sharded actors.

use futures_util::future::join_all;

use super::*;
use crate::actor::{CallError, Exit, Reason};

#[test]
fn every_node_reaches_the_same_activation() {
    let (mut cluster, witness) = cluster(1, 3);
    assert_eq!(witness.of("k").activations, 0);
    let counts = [0, 1, 2]
        .map(|from| cluster.on(from, async |node| tally(&node, "k").ask(Add(1)).await.unwrap()));
    assert_eq!((counts, witness.of("k").activations), ([1, 2, 3], 1));
}

#[test]
fn an_idle_actor_is_passivated_unless_it_opts_out() {
    for (idle, stops) in [(Some(secs(10)), 1), (None, 0)] {
        let witness = Witness::default();
        let seen = witness.clone();
        let mut cluster = Cluster::new(2, 1, move |config| {
            Node::builder(config).sharded(tallies(&seen).passivate_after(idle))
        });
        for _ in 0..3 {
            cluster.on(0, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
            cluster.run_for(secs(8));
        }
        assert_eq!(witness.of("k").stops, 0);
        cluster.run_for(secs(5));
        assert_eq!(witness.of("k").stops, stops);
        let count = cluster.on(0, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
        assert_eq!(count, if stops == 1 { 1 } else { 4 });
    }
}

#[test]
fn a_handler_in_progress_is_not_idle() {
    let witness = Witness::default();
    let seen = witness.clone();
    let mut cluster = Cluster::new(2, 1, move |config| {
        Node::builder(config).sharded(tallies(&seen).passivate_after(secs(1)))
    });
    let slept = cluster.on(0, async |node| {
        tally(&node, "k").ask_within(Misbehave::Sleep(secs(20)), secs(30)).await.is_ok()
    });
    assert!(slept);
    assert_eq!(witness.of("k").stops, 0);
}

/// "Twin on join".
#[test]
fn two_nodes_join_while_a_thousand_keys_take_writes_and_counts_are_exact() {
    let (mut cluster, witness) = cluster(3, 3);
    let writers = [0, 1].map(|from| {
        cluster.spawn(from, async |node| {
            let write = async |key: u64| {
                let address = tally(&node, &key.to_string());
                for _ in 0..10 {
                    tokio::time::sleep(millis(500 + key % 500)).await;
                    address.ask(Add(1)).await.unwrap();
                }
            };
            join_all((0..1000).map(write)).await;
        })
    });
    cluster.run_for(secs(1));
    (0..2).for_each(|_| _ = cluster.add());
    writers.into_iter().for_each(|writer| cluster.join(writer));
    assert!(cluster.leads(3) + cluster.leads(4) > 0, "nothing moved during the writes");
    cluster.settle();
    let counts = cluster.on(4, async |node| {
        join_all((0..1000).map(|key| tally(&node, &key.to_string()).ask(Read))).await
    });
    assert!(counts.into_iter().all(|read| read.is_ok_and(|(_, count)| count == 20)));
    assert_eq!(witness.overlaps(), 0);
}

/// "Lost at hand-off".
#[test]
fn numbered_tells_are_all_handled_in_order_while_the_shard_moves_ten_times() {
    let (mut cluster, witness) = cluster(4, 3);
    let stop = std::rc::Rc::new(std::cell::Cell::new(false));
    let stopped = stop.clone();
    let sender = cluster.spawn(0, async move |node| {
        let address = tally(&node, "k");
        let mut sent = 0;
        while !stopped.get() {
            address.tell(Add(sent)).await.unwrap();
            // Keeps a few in the mailbox at any time.
            address
                .tell(Misbehave::Sleep(millis(2)))
                .await
                .unwrap_or_else(|error| panic!("{error}"));
            sent += 1;
        }
        assert_eq!(address.ask(Read).await.unwrap().1, sent);
        sent
    });
    let first = cluster.leader_of("k");
    for hop in 1..=10 {
        cluster.pin("k", (first + hop) % 3);
        cluster.settle();
    }
    stop.set(true);
    let sent = cluster.join(sender);
    assert_eq!(witness.of("k").activations, 11);
    assert!(witness.of("k").added.into_iter().eq(0..sent));
}

/// "Early successor".
#[test]
fn a_successor_waits_for_a_slow_actor_and_starts_with_its_final_state() {
    let (mut cluster, witness) = cluster(5, 3);
    let leader = cluster.leader_of("k");
    let caller = (leader + 1) % 3;
    cluster.on(caller, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
    let slow = cluster
        .spawn(caller, async |node| tally(&node, "k").ask(Misbehave::Sleep(secs(2))).await.is_ok());
    cluster.run_for(millis(50));
    cluster.shutdown(leader);
    assert!(cluster.join(slow));
    cluster.run_for(millis(200));
    assert_eq!(
        (witness.of("k").stops, witness.of("k").activations),
        (1, 2),
        "it starts without a message"
    );
    assert_eq!(cluster.on(caller, async |node| tally(&node, "k").ask(Read).await.unwrap().1), 1);
}

#[test]
fn an_actor_that_never_stops_is_killed_and_its_shard_moves() {
    let (mut cluster, _) = cluster(6, 3);
    let next = (cluster.leader_of("k") + 1) % 3;
    let stuck = cluster.spawn(next, async |node| {
        tally(&node, "k").ask_within(Misbehave::Sleep(secs(999)), secs(999)).await.err()
    });
    cluster.pin("k", next);
    assert!(matches!(cluster.join(stuck), Some(CallError::OutcomeUnknown(_))));
    assert_eq!(
        cluster.on(next, async |node| tally(&node, "k").ask(Read).await.unwrap()),
        (name(next), 0)
    );
}

#[test]
fn handed_over_state_is_resumed_only_once() {
    let (mut cluster, _) = cluster(7, 3);
    let first = cluster.leader_of("k");
    cluster.on(first, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
    cluster.pin("k", (first + 1) % 3);
    cluster.settle();
    assert_eq!(cluster.on(first, async |node| tally(&node, "k").ask(Add(1)).await.unwrap()), 2);
    cluster.crash((first + 1) % 3);
    cluster.run_for(secs(2));
    assert_eq!(cluster.on(first, async |node| tally(&node, "k").ask(Read).await.unwrap().1), 0);
}

#[test]
fn calls_wait_through_a_failover() {
    let (mut cluster, witness) = cluster(8, 3);
    let leader = cluster.leader_of("k");
    cluster.crash(leader);
    cluster.run_for(millis(800));
    cluster.on((leader + 1) % 3, async |node| {
        tally(&node, "k").tell(Add(1)).await.unwrap();
        tally(&node, "k").ask(Add(2)).await.unwrap();
    });
    assert_eq!(witness.of("k").added, [1, 2]);
}

/// "Restart storm".
#[test]
fn an_entity_that_crashes_at_every_start_backs_off_and_its_siblings_live() {
    let (mut cluster, witness) = cluster(9, 1);
    let errors = cluster.on(0, async |node| {
        let mut errors = 0;
        for _ in 0..1000 {
            let _ = tally(&node, "broken").try_tell(Add(1));
            errors += u64::from(tally(&node, "fine").ask(Add(1)).await.is_err());
            tokio::time::sleep(millis(10)).await;
        }
        errors
    });
    assert_eq!(errors, 0);
    assert!(
        (2..100).contains(&witness.of("broken").activations),
        "{}",
        witness.of("broken").activations
    );
}

/// "Lost mailbox", across nodes.
#[test]
fn a_panic_fails_one_message_and_the_rest_follow_in_order() {
    let (mut cluster, witness) = cluster(10, 3);
    let caller = (cluster.leader_of("k") + 1) % 3;
    let panicked = cluster.on(caller, async |node| {
        let address = tally(&node, "k");
        let adds = async {
            (0..99).for_each(|n| address.try_tell(Add(n)).unwrap());
            address.ask(Read).await.unwrap();
        };
        tokio::join!(biased; address.ask(Misbehave::Panic), adds).0.err()
    });
    assert!(matches!(panicked, Some(CallError::OutcomeUnknown(Reason::Panicked))));
    assert!(witness.of("k").added.into_iter().eq(0..99));
}

#[test]
fn watching_a_sharded_actor_tells_when_its_activation_ends() {
    let (mut cluster, _) = cluster(11, 3);
    let other = (cluster.leader_of("k") + 1) % 3;
    cluster.on(other, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
    let watch = cluster.spawn(other, async |node| tally(&node, "k").watch().await);
    cluster.run_for(secs(2));
    assert!(!watch.is_done());
    cluster.pin("k", other);
    assert_eq!(cluster.join(watch), Exit::Normal);
}

#[test]
fn state_is_handed_over_while_its_shard_has_no_room_for_writes() {
    let (mut cluster, _) = cluster(4, 3);
    let add = async |node: Node| tally(&node, "k").ask(Add(1)).await.unwrap();
    assert_eq!(cluster.on(0, add), 1);
    cluster.run_for(secs(10));
    let leader = cluster.leader_of("k");
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(100)));
    let _flood = cluster.spawn(leader, async |node| {
        let lease = node.shards().serving(node.shard_of("k").unwrap()).unwrap();
        let mut writes = crate::shard::Writes::default();
        writes.put(crate::shard::Table::Remembered, b"flood", vec![0; 256 * 1024].into());
        while lease.is_serving() {
            while lease.propose(writes.clone()).is_ok() {}
            tokio::time::sleep(millis(1)).await;
        }
    });
    cluster.run_for(millis(10));
    cluster.shutdown(leader);
    assert_eq!(cluster.on((leader + 1) % 3, add), 2);
}
