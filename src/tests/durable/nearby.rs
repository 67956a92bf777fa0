//! Reads from the nearest replica.

use super::*;

/// The reply, and whether it came without a trip over the network.
fn nearby(cluster: &mut Cluster, from: usize, order: Order) -> (Option<i64>, bool) {
    cluster.on(from, async |node| {
        let start = tokio::time::Instant::now();
        let reply = account(&node, "k").nearby(millis(600)).ask_within(order, millis(400)).await;
        (reply.ok().and_then(Result::ok), start.elapsed() < millis(400))
    })
}

#[test]
fn a_replica_answers_reads_by_itself_for_as_long_as_it_is_fresh_enough() {
    let mut cluster = bank(1, 3);
    let follower = (cluster.leader_of("k") + 1) % 3;
    assert_eq!(
        nearby(&mut cluster, follower, Order::Add(5)).0,
        Some(5),
        "a write goes to the leader"
    );
    cluster.run_for(millis(600));
    cluster.isolate(follower);
    assert_eq!(nearby(&mut cluster, follower, Order::Balance), (Some(5), true));
    cluster.order((follower + 1) % 3, "k", Order::Add(1));
    cluster.run_for(millis(600));
    assert_eq!(nearby(&mut cluster, follower, Order::Balance).0, None, "a stale replica answered");
}

#[test]
fn reads_go_on_while_a_replica_is_promoted() {
    let mut cluster = bank(2, 3);
    let leader = cluster.leader_of("k");
    let follower = (leader + 1) % 3;
    cluster.order(follower, "k", Order::Add(5));
    cluster.run_for(millis(600));
    cluster.crash(leader);
    let read = cluster.on(follower, async |node| {
        account(&node, "k").nearby(secs(3)).ask_within(Order::Balance, millis(50)).await
    });
    assert_eq!(read, Ok(Ok(5)));
    assert_eq!(cluster.order(follower, "k", Order::Add(1)), 6);
}
