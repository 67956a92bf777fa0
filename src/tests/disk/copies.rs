//! Folders that are put back from a copy.

use super::*;
use crate::{
    shard::{Table, Writes},
    sim::FolderCopy,
};

/// Only nodes 0 and 2 get a write. Then all stop, and node 2 gets `copy` back.
fn write_and_roll_back(cluster: &mut Cluster, copy: &FolderCopy) {
    cluster.shutdown(1);
    assert_eq!(cluster.add_to_all(0, 1), 1);
    // Node 0 learns, and stores, that all of it is committed.
    cluster.run_for(secs(1));
    cluster.shutdown(0);
    cluster.roll_back(2, copy);
}

/// Node 2 has had one more start since this copy, which both its peers saw.
fn old_copy(cluster: &mut Cluster) -> FolderCopy {
    cluster.shutdown(2);
    let copy = cluster.copy_folder(2);
    cluster.restart_and_settle(2);
    copy
}

#[test]
fn a_copy_from_before_a_start_that_a_peer_saw_is_refused_and_undoes_nothing() {
    let mut cluster = counters(1, 3);
    let copy = old_copy(&mut cluster);
    write_and_roll_back(&mut cluster, &copy);
    cluster.restart(1);
    cluster.restart(2);
    cluster.assert_stops(2, "old copy");
    cluster.restart(0);
    assert_eq!(cluster.add_to_all(1, 0), 1);

    cluster.wipe(2);
    cluster.restart_and_settle(2);
    assert_eq!(cluster.add_to_all(2, 1), 2);
}

#[test]
fn an_old_copy_is_refused_however_often_it_was_started_alone() {
    let mut cluster = counters(2, 3);
    let copy = old_copy(&mut cluster);
    write_and_roll_back(&mut cluster, &copy);
    for _ in 0..3 {
        cluster.restart(2);
        cluster.run_for(secs(1));
    }
    cluster.restart(1);
    cluster.assert_stops(2, "old copy");
}

#[test]
fn a_crash_at_any_moment_of_a_start_never_makes_a_folder_look_old() {
    let mut cluster = counters(3, 3);
    for pause in (0..20).chain((20..400).step_by(20)) {
        cluster.restart(2);
        cluster.run_for(millis(pause));
        cluster.crash(2);
    }
    cluster.restart_and_settle(2);
    assert_eq!(cluster.add_to_all(2, 1), 1);
}

#[test]
fn a_node_that_is_told_to_drop_what_was_committed_stops_and_keeps_it() {
    let mut cluster = counters(4, 3);
    // No start follows this copy, so nothing tells it from the folder.
    let copy = cluster.copy_folder(2);
    write_and_roll_back(&mut cluster, &copy);
    cluster.restart(1);
    cluster.restart(2);
    assert_eq!(cluster.add_to_all(1, 0), 0, "the two know nothing of the write");
    assert_stops_and_keeps_the_write(&mut cluster);
}

#[test]
fn no_snapshot_replaces_committed_writes_that_it_lacks() {
    let mut cluster = counters_in(1, 5, 3);
    let copy = cluster.copy_folder(2);
    write_and_roll_back(&mut cluster, &copy);
    cluster.restart(1);
    cluster.restart(2);
    assert_eq!(cluster.add_to_all(1, 0), 0, "the two know nothing of the write");
    // The log grows past that of node 0, and loses its start.
    let leader = cluster.leader_of("0");
    cluster.on(leader, async |node| {
        let lease = node.shards().serving(ShardId(0)).unwrap();
        for _ in 0..200 {
            let mut writes = Writes::default();
            // No layer above reads this table on a data shard.
            writes.put(Table::Roster, b"filler", vec![0; 10_000].into());
            lease.commit(writes).await.unwrap();
        }
    });
    cluster.run_for(secs(2));
    assert_stops_and_keeps_the_write(&mut cluster);
}

fn assert_stops_and_keeps_the_write(cluster: &mut Cluster) {
    for _ in 0..2 {
        cluster.restart(0);
        cluster.assert_stops(0, "committed");
    }
    let dump = life_cycle::offline(&cluster.disk(0), 0, async |store, env| {
        let mut dump = Vec::new();
        crate::backup::dump(store, env, "folder".as_ref(), &mut dump).unwrap();
        dump
    });
    let mut dump = crate::shard::archive::Reader::open("dump", &dump[..]).unwrap();
    let pairs = std::iter::from_fn(|| dump.next_pairs().unwrap()).flat_map(|(_, pairs)| pairs);
    assert_eq!(pairs.filter(|(key, _)| key[0] == Table::Heads as u8).count(), COUNTERS);
}
