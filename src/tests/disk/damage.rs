//! Damage under a running node.

use super::*;

/// Damages all that node 0 has stored, and makes `calls` by way of node 1. Returns how long they took.
fn under_damage(cluster: &mut Cluster, calls: impl AsyncFnOnce(Node) + 'static) -> Duration {
    // New leaders have nothing in memory.
    for node in 0..3 {
        cluster.shutdown(node);
        cluster.restart_and_settle(node);
    }
    cluster.run_for(secs(2));
    assert!(cluster.leads(0) > 0);
    let calls = cluster.spawn(1, async |node| {
        let started = tokio::time::Instant::now();
        calls(node).await;
        started.elapsed()
    });
    cluster.damage_disk(0, 1.0);
    cluster.assert_stops(0, "is damaged");
    cluster.join(calls)
}

#[test]
fn calls_that_meet_damage_are_served_by_the_good_copies_and_the_node_is_rebuilt() {
    let mut cluster = counters(1, 3);
    cluster.add_to_all(1, 5);
    under_damage(&mut cluster, async |node| assert_eq!(add_to_all(&node, 1).await, [6; COUNTERS]));
    cluster.restart_and_settle(0);
    // Nothing commits now without the rebuilt replicas.
    cluster.crash(1);
    assert_eq!(cluster.add_to_all(0, 1), 7);
}

#[test]
fn a_node_that_meets_damage_hands_over_its_leads_without_waiting_for_its_leases() {
    let mut cluster = counters(2, 3);
    cluster.add_to_all(1, 5);
    let took = under_damage(&mut cluster, async |node| drop(add_to_all(&node, 1).await));
    assert!(took < millis(500), "{took:?}");
}

#[test]
fn damage_blocks_no_workflow_and_refuses_no_job() {
    let mut cluster = counters(3, 3);
    let enqueue = async |node: &Node, n: u64| {
        let chores = node.queue::<u64>("chores").unwrap();
        chores.enqueue(&n).keyed(&n.to_string()).await.unwrap();
    };
    cluster.on(1, async move |node| {
        for n in 0..24 {
            node.workflow(WAITER, &n.to_string()).start(&()).await.unwrap();
            enqueue(&node, n).await;
        }
    });
    under_damage(&mut cluster, async move |node| {
        let finish = async |n: u64| {
            let waiter = node.workflow(WAITER, &n.to_string());
            waiter.signal(GO, &n).await.unwrap();
            assert_eq!(waiter.result().await.unwrap(), n);
        };
        tokio::join!(join_all((0..24).map(finish)), join_all((0..24).map(|n| enqueue(&node, n))));
    });
}

#[test]
fn damage_that_nobody_reads_is_found_and_mended() {
    let mut cluster = counters(4, 3);
    cluster.add_to_all(1, 5);
    cluster.damage_disk(2, 0.0);
    cluster.assert_stops(2, "is damaged");
    cluster.restart_and_settle(2);
    cluster.crash(0);
    assert_eq!(cluster.add_to_all(2, 1), 6);
}

#[test]
fn a_lone_node_that_met_damage_does_not_start_empty() {
    let mut cluster = counters(5, 1);
    cluster.add_to_all(0, 5);
    cluster.damage_disk(0, 1.0);
    cluster.assert_stops(0, "is damaged");
    cluster.restart(0);
    let waits = cluster.on(0, async |node| node.ready(secs(10)).await.unwrap_err());
    assert!(waits.to_string().contains("damaged"), "{waits}");
}
