//! Disks that lose their data, or some of it.

use super::*;
use crate::Error;

#[test]
fn a_wiped_and_a_corrupted_node_are_rebuilt_from_their_peers() {
    let mut cluster = small(1, 3);
    let ledger = Ledger::kept_by(&mut cluster);
    for (node, lose) in [SimDisk::wipe, SimDisk::corrupt].into_iter().enumerate() {
        ledger.check(&mut cluster);
        cluster.crash(node);
        lose(&cluster.disk(node));
        cluster.restart(node);
        ledger.write_on(&mut cluster, node);
        cluster.settle();
    }
    // Only rebuilt replicas are left.
    cluster.crash(2);
    ledger.check(&mut cluster);
}

#[test]
fn a_lone_node_with_a_damaged_folder_founds_no_empty_cluster() {
    let mut cluster = small(2, 1);
    cluster.crash(0);
    cluster.disk(0).corrupt();
    cluster.restart(0);
    cluster.run_for(secs(5));
    let why = cluster.hindrance(0);
    assert!(why.contains("damaged") && why.contains("greenroom restore"), "{why}");
}

#[test]
fn without_a_majority_nodes_wait_and_say_what_to_do() {
    let mut cluster = small(3, 3);
    let ledger = Ledger::kept_by(&mut cluster);
    (0..2).for_each(|node| cluster.crash(node));
    cluster.disk(1).wipe();
    cluster.restart(1);
    for node in [1, 2] {
        cluster.wait("it gives advice", |it| it.hindrance(node).contains("greenroom recover"));
    }
    // Shards are given up on one after another.
    let all = "4 of the shards (missing or without their data: a, b)";
    cluster.wait("it names all that is missing", |it| it.hindrance(2).contains(all));
    cluster.restart(0);
    (0..2).for_each(|node| ledger.write_on(&mut cluster, node));
    cluster.settle();
    ledger.check(&mut cluster);
}

/// Copies the node's folder, lets it live through `meanwhile`, and starts it on the copy.
fn put_back(cluster: &mut Cluster, node: usize, meanwhile: impl FnOnce(&mut Cluster)) {
    cluster.shutdown(node);
    let copy = cluster.copy_folder(node);
    cluster.restart(node);
    cluster.on(node, async |_| ());
    meanwhile(cluster);
    cluster.crash(node);
    cluster.disk(node).roll_back(&copy);
    cluster.restart(node);
}

fn assert_stays_out(cluster: &mut Cluster, node: usize) {
    for _ in 0..2 {
        let error = cluster.failure(node);
        assert!(matches!(&error, Error::Storage(why) if why.contains("old copy")), "{error}");
        // With no leader to tell it, it must know by itself.
        cluster.isolate(node);
        cluster.restart(node);
    }
    cluster.crash(node);
    cluster.heal();
}

#[test]
fn a_node_put_back_from_an_old_copy_stops_and_does_not_vote_again() {
    let mut cluster = small(4, 3);
    let ledger = Ledger::kept_by(&mut cluster);
    put_back(&mut cluster, 2, |cluster| {
        ledger.write_on(cluster, 2);
        cluster.settle();
        ledger.check(cluster);
    });
    assert_stays_out(&mut cluster, 2);
    cluster.disk(2).wipe();
    cluster.restart(2);
    ledger.write_on(&mut cluster, 2);
    cluster.settle();
    ledger.check(&mut cluster);
}

#[test]
fn a_copy_from_before_a_replica_was_made_does_not_get_that_replica_again() {
    let mut cluster = small(5, 3);
    // It has the charter, and is cut off before it is given any replica.
    let node = cluster.grow();
    while cluster.on(node, async |node| node.shard_of("k")).is_none() {}
    cluster.isolate(node);
    put_back(&mut cluster, node, |cluster| {
        cluster.heal();
        cluster.settle();
    });
    assert_stays_out(&mut cluster, node);
}
