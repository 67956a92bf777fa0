//! A cluster grows and shrinks while it serves.

use std::cell::Cell;

use super::*;
use crate::{
    Error,
    cluster::{DrainError, DrainState, NodeState},
};

fn drain(cluster: &mut Cluster, via: usize, target: usize) {
    cluster.on(via, async move |node| {
        node.drain_to_fewer_replicas(&name(target)).await.unwrap().finished().await.unwrap();
    });
    cluster.wait("it stops", |cluster| !cluster.running().contains(&target));
}

fn begin(cluster: &mut Cluster, via: usize, target: usize) -> Result<DrainState, DrainError> {
    cluster.on(via, async move |node| Ok(node.drain(&name(target)).await?.status().state))
}

fn copies(cluster: &mut Cluster) -> BTreeSet<usize> {
    let status = cluster.status(cluster.running()[0]);
    status.shards.iter().map(|shard| shard.replicas.len()).collect()
}

#[test]
fn a_cluster_grows_from_one_node_to_six_and_shrinks_to_one_under_writes() {
    let mut cluster = small(1, 1);
    let ledger = Ledger::kept_by(&mut cluster);
    for _ in 1..6 {
        let node = cluster.grow();
        ledger.write_on(&mut cluster, node);
    }
    cluster.settle();
    assert_eq!(copies(&mut cluster), [3].into());
    cluster.fill_cache(0, 40);
    for node in 0..5 {
        drain(&mut cluster, 5, node);
        ledger.check(&mut cluster);
        assert_eq!(copies(&mut cluster), [3.min(5 - node)].into());
    }
    cluster.settle();
    assert_eq!(cluster.cached(5, 40), 40);
    cluster.crash(5);
    cluster.restart(5);
    ledger.write_on(&mut cluster, 5);
    ledger.check(&mut cluster);
}

#[test]
fn a_drained_node_stops_and_comes_back_only_with_an_empty_folder() {
    let mut cluster = small(2, 4);
    let ledger = Ledger::kept_by(&mut cluster);
    assert_eq!(begin(&mut cluster, 3, 3), Ok(DrainState::Draining));
    cluster.run_for(millis(100));
    assert_eq!(cluster.status(0).nodes[3].state, NodeState::Draining);
    assert!(cluster.hindrance(3).contains("being drained"));
    cluster.wait("it stops", |cluster| cluster.running().len() == 3);
    cluster.settle();
    let late = cluster.on(0, async |node| node.cancel_drain(&name(3)).await);
    assert_eq!(late, Err(DrainError::AlreadyRemoved(name(3))));

    cluster.restart(3);
    let error = cluster.failure(3);
    assert!(matches!(&error, Error::Refused(why) if why.contains("was drained")), "{error}");
    cluster.disk(3).wipe();
    cluster.restart(3);
    ledger.write_on(&mut cluster, 3);
    cluster.settle();
    ledger.check(&mut cluster);
}

#[test]
fn a_dead_node_is_drained_and_is_sent_away_when_it_returns() {
    for is_replaced_first in [false, true] {
        let patience = if is_replaced_first { secs(1) } else { secs(600) };
        let mut cluster =
            Cluster::new(3, 4, plain(move |config| config.architect.replace_after = patience));
        let ledger = Ledger::kept_by(&mut cluster);
        cluster.crash(1);
        if is_replaced_first {
            cluster.settle();
        }
        drain(&mut cluster, 0, 1);
        cluster.settle();
        cluster.restart(1);
        cluster.on(1, async |_| ());
        cluster.wait("it stops", |cluster| !cluster.running().contains(&1));
        cluster.settle();
        ledger.check(&mut cluster);
    }
}

#[test]
fn a_cancelled_drain_gives_the_node_its_share_back() {
    let mut cluster = small(4, 4);
    let ledger = Ledger::kept_by(&mut cluster);
    let before = cluster.status(0).shards;
    let drain = cluster.on(0, async |node| node.drain(&name(2)).await.unwrap());
    let held = drain.status().replicas;
    let waiting = cluster.spawn(0, async |_| drain.finished().await);
    cluster.wait("a replica has moved", |cluster| {
        cluster.on(1, async |node| node.drain_status(&name(2)).await.unwrap().replicas) < held
    });
    cluster.on(1, async |node| node.cancel_drain(&name(2)).await.unwrap());
    assert_eq!(cluster.join(waiting), Err(DrainError::Cancelled(name(2))));
    cluster.settle();
    assert_eq!(cluster.status(0).shards, before);
    ledger.check(&mut cluster);
}

#[test]
fn a_drain_that_would_cost_copies_or_the_cluster_is_refused() {
    let mut cluster = small(5, 4);
    assert!(matches!(begin(&mut cluster, 0, 9), Err(DrainError::UnknownNode { .. })));
    assert_eq!(
        [0, 1].map(|via| begin(&mut cluster, via, 3)),
        [const { Ok(DrainState::Draining) }; 2]
    );
    assert_eq!(begin(&mut cluster, 0, 2), Err(DrainError::TooFewNodes { left: 2, replicas: 3 }));
    let forced = cluster.on(0, async |node| {
        let force = async |n| node.drain_to_fewer_replicas(&name(n)).await.map(drop);
        [force(2).await, force(1).await, force(0).await]
    });
    assert_eq!(forced, [Ok(()), Ok(()), Err(DrainError::LastNode(name(0)))]);
    cluster.wait("three nodes leave at once", |cluster| cluster.running() == [0]);
    cluster.settle();
}

#[test]
fn a_drain_outlives_the_crash_of_all_nodes() {
    let mut cluster = small(6, 4);
    let ledger = Ledger::kept_by(&mut cluster);
    begin(&mut cluster, 0, 1).unwrap();
    cluster.run_for(millis(300));
    (0..4).for_each(|node| cluster.crash(node));
    (0..4).for_each(|node| cluster.restart(node));
    (0..4).for_each(|node| ledger.write_on(&mut cluster, node));
    cluster.wait("it stops", |cluster| cluster.running() == [0, 2, 3]);
    cluster.settle();
    ledger.check(&mut cluster);
}

#[test]
fn a_rolling_restart_raises_the_replicas() {
    let replicas = Rc::new(Cell::new(1));
    let configured = replicas.clone();
    let mut cluster = Cluster::new(7, 3, plain(move |it| it.cluster.replicas = configured.get()));
    let ledger = Ledger::kept_by(&mut cluster);
    assert_eq!(copies(&mut cluster), [1].into());
    replicas.set(3);
    for node in 0..3 {
        cluster.shutdown(node);
        cluster.restart(node);
        ledger.write_on(&mut cluster, node);
        cluster.settle();
    }
    assert_eq!(copies(&mut cluster), [3].into());
    cluster.crash(0);
    ledger.check(&mut cluster);
}
