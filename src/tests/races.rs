//! Scripted orders of events that random faults seldom reach.

use super::*;

/// One follower stops hearing the leader and campaigns, while the other's last answer still keeps
/// the lease going. Only that one's refusal to vote prevents a second lease.
#[test]
fn a_replica_that_has_confirmed_a_lease_elects_nobody_while_it_runs() {
    let (mut cluster, _) = cluster(1, 3);
    let leader = cluster.leader_of("k");
    let challenger = (leader + 1) % 3;
    cluster.cut(leader, challenger);
    cluster.run_for(millis(850));
    cluster.isolate(leader);
    let shard = cluster.shard_of("k");
    let serves = |cluster: &mut Cluster, node| {
        cluster.on(node, async move |node| node.shards().serving(shard).is_some())
    };
    assert!(serves(&mut cluster, leader), "the lease ended before the challenge");
    cluster.wait("another node serves", |cluster| {
        (0..3).any(|node| node != leader && serves(cluster, node))
    });
    assert!(!serves(&mut cluster, leader), "two nodes hold the lease");
}

#[test]
fn tells_from_three_nodes_wait_for_room_in_a_small_mailbox() {
    let (mut cluster, witness) = cluster_with(5, 3, |config| config.actors.mailbox_capacity = 16);
    cluster.on(0, async |node| tally(&node, "k").tell(Misbehave::Sleep(secs(1))).await.unwrap());
    cluster.run_for(millis(50));
    let senders = [0, 1, 2].map(|from| {
        cluster.spawn(from, async |node| {
            for n in 0..2000 {
                tally(&node, "k").tell(Add(n)).await.unwrap();
            }
        })
    });
    senders.into_iter().for_each(|sender| cluster.join(sender));
    cluster.run_for(secs(3));
    assert_eq!(witness.of("k").added.len(), 6000);
}

#[test]
fn a_shard_fails_over_although_every_sync_is_slow() {
    let mut stuck = Vec::new();
    for latency in [600, 2000] {
        let (mut cluster, _) = cluster(2, 3);
        let leader = cluster.leader_of("k");
        let shard = cluster.shard_of("k");
        (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(latency)));
        cluster.crash(leader);
        let is_served = (0..30).any(|_| {
            cluster.run_for(secs(1));
            cluster.running().into_iter().any(|node| {
                cluster.on(node, async move |node| node.shards().serving(shard).is_some())
            })
        });
        stuck.extend((!is_served).then_some(latency));
    }
    assert!(stuck.is_empty(), "no leader in 30 s with syncs of {stuck:?} ms");
}

#[test]
fn a_founder_whose_data_is_unreadable_founds_no_second_cluster() {
    let (mut cluster, _) = cluster(3, 1);
    for nodes in 2..=3 {
        cluster.add();
        cluster.wait("all run", |cluster| cluster.running().len() == nodes);
        cluster.settle();
    }
    cluster.fill_cache(1, 24);
    cluster.run_for(millis(200));
    cluster.crash(0);
    cluster.disk(0).corrupt();
    cluster.run_for(secs(3));
    cluster.restart(0);
    cluster.run_for(secs(5));
    assert_eq!([1, 0].map(|node| cluster.cached(node, 24)), [24, 24]);
}

#[test]
fn an_actor_that_waits_for_a_neighbour_in_its_shard_keeps_its_state_in_a_move() {
    let (mut cluster, _) = cluster(4, 3);
    let next = (cluster.leader_of("k") + 1) % 3;
    cluster.on(next, async |node| {
        let mut keys = (0..).map(|n| n.to_string());
        let neighbour = keys.find(|key| node.shard_of(key) == node.shard_of("k")).unwrap();
        let actor = tally(&node, "k");
        let neighbour = tally(&node, &neighbour);
        actor.ask(Add(1)).await.unwrap();
        neighbour.tell(Misbehave::Sleep(secs(1))).await.unwrap();
        actor.tell(Forward(neighbour, 1)).await.unwrap();
    });
    cluster.run_for(millis(50));
    cluster.pin("k", next);
    cluster.settle();
    let read = cluster.on(next, async |node| tally(&node, "k").ask(Read).await.unwrap());
    assert_eq!(read, (name(next), 1));
}
