//! `healthy` and `ready` mean that the next node may be taken away.

use super::*;
use crate::cluster::health::Health;

impl Cluster {
    fn judge(&mut self, node: usize) -> Health {
        self.on(node, async |node| node.health(secs(1), false).await)
    }

    fn verdict(&mut self, node: usize) -> String {
        self.judge(node).verdict.to_string()
    }

    /// Fails if one of `nodes` is unready at any time within `span`.
    fn assert_stay_ready(&mut self, nodes: &[usize], span: Duration) {
        let end = self.now() + span;
        while self.now() < end {
            for &node in nodes {
                assert_eq!(self.hindrance(node), "", "{} at {:?}", name(node), self.now());
            }
            self.run_for(millis(20));
        }
    }
}

/// Its shards take seconds to copy.
fn slow_to_copy(seed: u64, nodes: usize) -> Cluster {
    let mut cluster =
        Cluster::new(seed, nodes, plain(|config| config.cluster.snapshot_rate = 512 * 1024));
    (0..SHARDS).for_each(|shard| cluster.fatten(ShardId(shard)));
    cluster
}

#[test]
fn disks_can_be_replaced_one_by_one_as_soon_as_each_node_is_ready() {
    for nodes in [3, 5] {
        let mut cluster = slow_to_copy(1, nodes);
        let ledger = Ledger::kept_by(&mut cluster);
        for node in (0..nodes).rev() {
            cluster.wipe(node);
            cluster.restart(node);
            ledger.write_on(&mut cluster, node);
            cluster.on(node, async |node| node.ready(secs(60)).await).unwrap();
        }
        ledger.check(&mut cluster);
    }
}

#[test]
fn status_lists_no_replica_that_was_wiped() {
    let mut cluster = slow_to_copy(2, 3);
    cluster.wipe(2);
    cluster.restart(2);
    cluster.wait("it is admitted", |cluster| {
        let store = cluster.on(2, async |node| node.view().members[node.name()].store);
        cluster
            .on(0, async move |it| it.shards().roster().unwrap().members[&name(2)].store == store)
    });
    let shards = cluster.status(0).shards;
    assert!(shards.iter().all(|it| it.replicas == [name(0), name(1)]), "{shards:?}");
    // Until then, the shards that the wiped node led count as leaderless.
    cluster.wait("every shard has a leader", |cluster| cluster.judge(0).shards.leaderless == 0);
    assert_eq!(cluster.judge(0).shards.under_replicated, usize::from(SHARDS));
}

#[test]
fn a_frozen_disk_makes_its_node_unready_and_the_cluster_degraded_with_or_without_writes() {
    for has_writes in [true, false] {
        let mut cluster = small(3, 3);
        if has_writes {
            Ledger::kept_by(&mut cluster);
        }
        cluster.hang_disk(2);
        cluster.assert_stay_ready(&[0, 1], secs(20));
        let why = cluster.hindrance(2);
        assert!(why.contains("for its disk"), "{why:?}");
        let health = cluster.judge(0);
        assert_eq!(health.verdict.to_string(), "degraded");
        assert_eq!(health.shards.under_replicated, usize::from(SHARDS));

        cluster.release_disk(2);
        cluster.wait("it is healthy", |it| it.verdict(0) == "healthy");
    }
}

#[test]
fn a_node_is_unready_for_as_long_as_it_lags_although_it_was_ready_before() {
    let mut cluster = slow_to_copy(4, 3);
    cluster.isolate(2);
    // More than the logs keep.
    (0..SHARDS).for_each(|shard| cluster.fatten(ShardId(shard)));
    cluster.run_for(secs(3));
    cluster.heal();
    cluster.wait("it says that it lags", |it| it.hindrance(2).contains("behind"));
    assert_eq!(cluster.verdict(0), "degraded");
    cluster.wait("it is healthy", |it| it.verdict(0) == "healthy");
    let installed = cluster.on(2, async |node| node.snapshots_installed());
    assert_eq!(installed, u64::from(SHARDS));
}

#[test]
fn lag_that_all_nodes_share_leaves_them_ready() {
    let mut cluster = small(5, 3);
    Ledger::kept_by(&mut cluster);
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(secs(3)));
    cluster.assert_stay_ready(&[0, 1, 2], secs(20));
}

#[test]
fn moves_and_the_loss_of_a_peer_leave_a_node_ready() {
    let mut cluster = slow_to_copy(6, 3);
    Ledger::kept_by(&mut cluster);
    cluster.grow();
    cluster.assert_stay_ready(&[0, 1, 2], secs(15));
    cluster.settle();
    cluster.crash(0);
    cluster.assert_stay_ready(&[1, 2, 3], secs(75));
}

#[test]
fn disks_that_are_always_slow_are_never_healthy_and_unready_only_where_they_are_the_exception() {
    for (slow, ready) in [(&[2][..], &[0, 1][..]), (&[0, 1, 2], &[0, 1, 2])] {
        let mut cluster = small(10, 3);
        slow.iter().for_each(|&node| cluster.disk(node).set_sync_latency(secs(4)));
        cluster.assert_stay_ready(ready, secs(4));
        for _ in 0..50 {
            cluster.assert_stay_ready(ready, millis(200));
            assert_eq!(cluster.verdict(0), "degraded");
            assert_eq!(cluster.hindrance(2).is_empty(), ready.contains(&2));
        }
    }
}

#[test]
fn a_node_that_cannot_hear_a_live_leader_is_unready() {
    let mut cluster = small(11, 3);
    cluster.cut(0, 2);
    cluster.assert_stay_ready(&[1], secs(5));
    for node in [0, 2] {
        let why = cluster.hindrance(node);
        assert!(why.contains("behind"), "{why:?}");
    }
}

#[test]
fn the_survivors_of_five_stay_ready_for_the_shards_that_serve_and_health_gives_the_advice() {
    let mut cluster = Cluster::new(12, 5, plain(|config| config.cluster.shards = 24));
    [3, 4].into_iter().for_each(|node| cluster.crash(node));
    cluster.assert_stay_ready(&[0, 1, 2], secs(12));
    let reasons = cluster.judge(0).reasons;
    let advice = "(missing or without their data: d, e); start the missing nodes";
    assert!(reasons.iter().any(|it| it.contains(advice)), "{reasons:?}");
}

#[test]
fn a_cluster_that_grows_from_one_node_is_healthy_only_with_every_copy() {
    let mut cluster = Cluster::new(7, 1, |mut config| {
        // More than move at once.
        config.cluster.shards = 24;
        Node::builder(config)
    });
    let nodes = [cluster.grow(), cluster.grow()];
    for node in nodes {
        cluster.on(node, async |node| node.ready(secs(60)).await).unwrap();
    }
    cluster.crash(0);
    cluster.wait("every shard is served", |it| {
        it.status(1).shards.iter().all(|it| it.leader.as_ref().is_some_and(|it| *it != name(0)))
    });
}

#[test]
fn a_stray_clock_asks_for_attention_and_leaves_the_cluster_healthy() {
    let mut cluster = small(9, 3);
    cluster.set_clock(1, -90_500);
    cluster.run_for(secs(2));
    let health = cluster.judge(0);
    assert_eq!(health.attention, ["the clock of node b is 90s behind the cluster's"]);
    assert_eq!(health.verdict.to_string(), "healthy");
}

#[test]
fn nodes_that_are_all_there_give_no_advice_that_can_lose_data() {
    let mut cluster = small(8, 3);
    Ledger::kept_by(&mut cluster);
    // As under overload: every node is heard, and too late for any lease.
    for (one, other) in [(0, 1), (0, 2), (1, 2)] {
        cluster.delay(one, other, millis(550));
    }
    for _ in 0..300 {
        cluster.run_for(millis(100));
        for node in 0..3 {
            let why = cluster.hindrance(node);
            assert!(!why.contains("recover") && !why.contains("restore"), "{why}");
        }
    }
    let health = cluster.judge(0);
    assert_eq!(health.verdict.to_string(), "unavailable");
    assert!(health.reasons.iter().all(|it| !it.contains("recover")), "{health:?}");
}
