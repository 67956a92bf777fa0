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
