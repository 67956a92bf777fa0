//! Leases, failover and moves.

use futures_util::future::join_all;

use super::*;
use crate::{
    Error,
    actor::{CallError, Failure, Reason},
    shard::{Table, Writes},
};

#[test]
fn three_nodes_on_default_settings_form_a_cluster_and_fail_over() {
    let mut cluster = Cluster::new(1, 3, Node::builder);
    assert!([0, 1, 2].iter().all(|&node| (18..=24).contains(&cluster.leads(node))));
    cluster.fill_cache(0, 300);
    cluster.run_for(secs(1));

    cluster.crash(1);
    let crashed = cluster.now();
    assert_eq!(cluster.cached(2, 300), 300);
    assert!(cluster.now() - crashed < millis(1500), "{:?}", cluster.now() - crashed);

    cluster.restart(1);
    cluster.wait("it leads again", |cluster| cluster.leads(1) >= 18);
    assert_eq!(cluster.cached(1, 300), 300);
}

#[test]
fn a_fourth_node_gets_its_share_and_no_value_is_lost() {
    let mut cluster = Cluster::new(2, 3, Node::builder);
    cluster.fill_cache(0, 500);
    let joined = cluster.now();
    let _ = cluster.add();
    cluster.wait("it runs", |cluster| cluster.running().len() == 4);
    cluster.settle();
    assert!(cluster.now() - joined < secs(60));
    assert!((0..4).all(|node| cluster.leads(node) <= 20));
    assert_eq!(cluster.cached(3, 500), 500);
    cluster.wait("moved copies are dropped", |cluster| {
        cluster.status(0).nodes.iter().map(|node| node.cache.entries).sum::<usize>() == 1500
    });
}

#[test]
fn a_minority_takes_no_message_and_the_majority_takes_all() {
    let (mut cluster, witness) = cluster(3, 3);
    let lonely = cluster.leader_of("k");
    cluster.on(lonely, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
    cluster.isolate(lonely);
    cluster.run_for(secs(1));
    let refused = cluster.spawn(lonely, async |node| tally(&node, "k").ask(Add(2)).await);
    cluster.on((lonely + 1) % 3, async |node| tally(&node, "k").ask(Add(3)).await.unwrap());
    assert!(matches!(
        cluster.join(refused),
        Err(CallError::NotDelivered(Add(2), Reason::NoLeader))
    ));
    assert_eq!(witness.of("k").added, [1, 3]);
}

#[test]
fn one_cut_link_deposes_no_leader_and_calls_are_relayed() {
    let (mut cluster, witness) = cluster(4, 3);
    let leader = cluster.leader_of("k");
    let caller = (leader + 1) % 3;
    cluster.on(caller, async |node| tally(&node, "k").ask(Add(0)).await.unwrap());
    cluster.cut(leader, caller);
    cluster.run_for(secs(3));
    let read = cluster.on(caller, async |node| {
        for n in 1..100 {
            tally(&node, "k").tell(Add(n)).await.unwrap();
        }
        tally(&node, "k").ask(Read).await.unwrap()
    });
    assert_eq!(read, (name(leader), 100));
    assert_eq!(witness.of("k").added, Vec::from_iter(0..100));
}

/// Every node writes to every key all the time, so any overlap of two leases would be seen.
#[test]
fn activations_never_overlap_through_cuts_crashes_and_moves() {
    for seed in 0..3 {
        let (mut cluster, witness) = cluster_with(seed, 3, |config| config.cluster.shards = 3);
        let write = async |node: Node| {
            // One key of each shard, so that every node has an activation to lose.
            let key_of = |shard| {
                let mut keys = (0..).map(|key: u32| key.to_string());
                keys.find(|key| crate::placement::shard_of(key.as_bytes(), 3) == ShardId(shard))
            };
            let tallies = [0, 1, 2].map(|shard| tally(&node, &key_of(shard).unwrap()));
            for n in 0.. {
                tallies.iter().for_each(|tally| _ = tally.try_tell(Add(n)));
                tokio::time::sleep(millis(20)).await;
            }
        };
        (0..3).for_each(|node| _ = cluster.spawn(node, write));
        for round in 0..12 {
            let node = cluster.rng().usize(0..3);
            let span = cluster.rng().u64(200..3000);
            match round % 4 {
                0 => cluster.isolate(node),
                1 => cluster.cut(node, (node + 1) % 3),
                2 => {
                    // Only its own lease keeps the leader going; its last voter forgets its promise.
                    cluster.cut(node, (node + 1) % 3);
                    cluster.run_for(secs(2));
                    cluster.isolate(node);
                    cluster.crash((node + 2) % 3);
                    cluster.restart((node + 2) % 3);
                    cluster.spawn((node + 2) % 3, write);
                }
                _ => {
                    cluster.shutdown(node);
                    cluster.restart(node);
                    cluster.spawn(node, write);
                }
            }
            cluster.run_for(millis(span));
            cluster.heal();
            cluster.run_for(millis(span));
        }
        cluster.settle();
        assert!(witness.of("0").activations > 1);
        assert_eq!(witness.overlaps(), 0, "seed {seed}");
    }
}

fn put(key: &[u8], bytes: usize) -> Writes {
    let mut writes = Writes::default();
    writes.put(Table::HandedOver, key, vec![7; bytes].into());
    writes
}

/// Commits 2 MB to the shard of `k`, which is more than its log keeps.
fn commit_much(cluster: &mut Cluster) {
    let leader = cluster.leader_of("k");
    let shard = cluster.shard_of("k");
    cluster.on(leader, async move |node| {
        let lease = node.shards().serving(shard).unwrap();
        for n in 0..20 {
            let commits = (0..10).map(|m| lease.commit(put(&[b'~', n, m], 10_000)));
            assert!(join_all(commits).await.iter().all(Result::is_ok));
        }
    });
}

fn stored_on(cluster: &mut Cluster, node: usize) -> usize {
    let shard = cluster.shard_of("k");
    cluster.pin("k", node);
    cluster.wait("the lead moves", |cluster| {
        cluster.on(node, async move |node| node.shards().serving(shard).is_some())
    });
    cluster.on(node, async move |node| {
        let lease = node.shards().serving(shard).unwrap();
        lease.state().scan(Table::HandedOver, b"~", usize::MAX).unwrap().len()
    })
}

#[test]
fn a_replica_that_missed_the_log_or_lost_its_disk_is_rebuilt_from_a_snapshot() {
    for wipe in [false, true] {
        let (mut cluster, _) = cluster(5, 3);
        let away = (cluster.leader_of("k") + 1) % 3;
        cluster.crash(away);
        cluster.run_for(secs(2));
        commit_much(&mut cluster);
        if wipe {
            cluster.disk(away).wipe();
        }
        cluster.restart(away);
        assert_eq!(stored_on(&mut cluster, away), 200);
    }
}

#[test]
fn committed_data_survives_a_crash_of_all_nodes() {
    let (mut cluster, _) = cluster(6, 3);
    commit_much(&mut cluster);
    let heir = (cluster.leader_of("k") + 1) % 3;
    (0..3).for_each(|node| cluster.crash(node));
    (0..3).for_each(|node| cluster.restart(node));
    cluster.settle();
    assert_eq!(stored_on(&mut cluster, heir), 200);
}

#[test]
fn a_proposal_under_an_old_lease_is_refused_although_its_node_leads_again() {
    let (mut cluster, _) = cluster(7, 3);
    let leader = cluster.leader_of("k");
    let shard = cluster.shard_of("k");
    let old = cluster.on(leader, async move |node| node.shards().serving(shard).unwrap());
    stored_on(&mut cluster, (leader + 1) % 3);
    stored_on(&mut cluster, leader);
    let outcome = cluster.on(leader, async move |_| old.commit(put(b"~", 1)).await);
    assert_eq!(outcome, Err(Failure::NotDelivered(Reason::Moved)));
}

#[test]
fn a_cluster_grows_from_one_node() {
    let (mut cluster, _) = cluster(8, 1);
    cluster.fill_cache(0, 50);
    for nodes in 2..=5 {
        cluster.add();
        cluster.wait("all run", |cluster| cluster.running().len() == nodes);
        cluster.settle();
    }
    cluster.run_for(secs(1));
    cluster.crash(0);
    assert_eq!(cluster.cached(4, 50), 50);
}

#[test]
fn a_slow_sync_costs_no_lease() {
    let (mut cluster, witness) = cluster(9, 3);
    let leader = cluster.leader_of("k");
    let shard = cluster.shard_of("k");
    cluster.on(leader, async |node| tally(&node, "k").ask(Add(1)).await.unwrap());
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(secs(2)));
    cluster.on(leader, async move |node| {
        node.shards().serving(shard).unwrap().commit(put(b"~", 1)).await.unwrap()
    });
    assert_eq!(cluster.on(leader, async |node| tally(&node, "k").ask(Add(2)).await.unwrap()), 2);
    assert_eq!(witness.of("k").activations, 1);
}

#[test]
fn a_failed_write_stops_the_node() {
    let (mut cluster, _) = cluster(10, 3);
    let leader = cluster.leader_of("k");
    let shard = cluster.shard_of("k");
    cluster.disk(leader).fail_writes();
    cluster.spawn(leader, async move |node| {
        node.shards().serving(shard).unwrap().commit(put(b"~", 1)).await
    });
    assert!(matches!(cluster.failure(leader), Error::Storage(_)));
    // A call that left before the others saw its connections close would have an unknown outcome.
    cluster.run_for(millis(50));
    cluster.fill_cache((leader + 1) % 3, 24);
}
