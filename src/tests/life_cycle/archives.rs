//! Backups, and new clusters founded on backups and on survivors.

use std::{cell::Cell, path::Path};

use super::*;
use crate::{
    Error,
    backup::{ArchiveError, Backup},
    backup::{dump, fill},
    shard::{
        Lease,
        archive::{newest, verify},
    },
};

async fn read_out(mut backup: Backup) -> Result<Vec<u8>, ArchiveError> {
    let mut bytes = Vec::new();
    while let Some(chunk) = backup.chunk().await? {
        bytes.extend(chunk);
    }
    Ok(bytes)
}

fn backup(cluster: &mut Cluster, via: usize) -> Result<Vec<u8>, ArchiveError> {
    cluster.on(via, async |node| read_out(node.backup().await?).await)
}

fn dump_of(cluster: &Cluster, node: usize) -> Vec<u8> {
    offline(&cluster.disk(node), 0, async |store, env| {
        let mut bytes = Vec::new();
        dump(store, env, Path::new("folder"), &mut bytes).map(|()| bytes).unwrap()
    })
}

/// Only the first `readable` bytes of each archive can be read after it has been verified.
fn restore(
    cluster: &Cluster,
    node: usize,
    archives: &[&[u8]],
    readable: usize,
) -> Result<(), ArchiveError> {
    let mut config = Config::default();
    config.node.name = name(node);
    config.node.listen = ([192, 168, 0, node as u8 + 1], 7101).into();
    let verified: Vec<_> = archives.iter().map(|bytes| verify("file", *bytes).unwrap()).collect();
    let sources = archives.iter().zip(&verified);
    let sources =
        sources.map(|(bytes, it)| ("file".into(), it, &bytes[..readable.min(bytes.len())]));
    offline(&cluster.disk(node), 99, async |store, env| {
        fill(store, env, &config, sources.collect()).await
    })
}

/// A new cluster, which would have 64 shards if it went by its settings.
fn founded_on(archives: &[&[u8]], nodes: usize) -> Cluster {
    let mut cluster = Cluster::empty(50, nodes, Node::builder);
    (0..nodes).for_each(|_| _ = cluster.add());
    restore(&cluster, nodes - 1, archives, usize::MAX).unwrap();
    cluster.wait("all run", |cluster| cluster.running().len() == nodes);
    cluster.settle();
    cluster
}

fn terms(cluster: &mut Cluster) -> BTreeSet<u64> {
    let term = async |lease: Lease| Some(lease.term().0);
    (0..SHARDS).map(|shard| cluster.under_lease(ShardId(shard), term)).collect()
}

fn is_on_hold(cluster: &mut Cluster) -> bool {
    let is_on_hold = async |lease: Lease| Some(lease.is_on_hold());
    (0..SHARDS).any(|shard| cluster.under_lease(ShardId(shard), is_on_hold))
}

#[test]
fn a_backup_founds_a_cluster_of_any_size_on_later_terms() {
    let mut cluster = small(1, 3);
    let ledger = Ledger::kept_by(&mut cluster);
    cluster.fatten(ShardId(1));
    cluster.under_lease(ShardId(1), async |lease| {
        let mut writes = Writes::default();
        writes.put(Table::HandedOver, b"stale", Bytes::new());
        lease.commit(writes).await.ok()
    });
    ledger.check(&mut cluster);
    let before = cluster.stored();
    let archive = backup(&mut cluster, 0).unwrap();
    assert!(!is_on_hold(&mut cluster));
    let old_terms = terms(&mut cluster);

    for nodes in [1, 4] {
        let mut restored = founded_on(&[&archive], nodes);
        assert_eq!(restored.status(0).shards.len(), usize::from(SHARDS));
        if nodes > 1 {
            restored.crash(nodes - 1);
        }
        let after = restored.stored();
        assert!(before.iter().all(|(key, value)| after.get(key) == Some(value)));
        assert!(terms(&mut restored).first().unwrap() > &(old_terms.last().unwrap() + 1_000_000));
        let stale = async |lease: Lease| lease.state().get(Table::HandedOver, b"stale").ok();
        assert_eq!(restored.under_lease(ShardId(1), stale), None);
    }
}

#[test]
fn terms_rise_again_when_a_restored_cluster_is_restored() {
    let mut first = founded_on(&[&backup(&mut small(2, 1), 0).unwrap()], 1);
    let mut second = founded_on(&[&backup(&mut first, 0).unwrap()], 1);
    assert!(terms(&mut second).first().unwrap() > &(terms(&mut first).last().unwrap() + 1_000_000));
}

/// Each shard sends numbers to the next as an outbox would: the wire, and the receipts.
type Ring = Rc<[(Cell<u64>, Cell<u64>); SHARDS as usize]>;

async fn pass_on(node: &Node, shard: ShardId, ring: &Ring) {
    let out = &ring[shard.index()];
    let into = &ring[(shard.index() + ring.len() - 1) % ring.len()];
    let number = |n: u64| n.to_be_bytes().to_vec();
    loop {
        tokio::time::sleep(millis(1)).await;
        let Some(lease) = node.shards().serving(shard) else { continue };
        let sent = out.0.get() + 1;
        let seen = into.0.get();
        let mut writes = put(b"sent", number(sent));
        writes.put(TABLE, b"seen", number(seen).into());
        if !lease.is_on_hold() {
            writes.put(TABLE, b"trimmed", number(out.1.get()).into());
        }
        if lease.commit(writes).await.is_ok() && lease.is_held() {
            into.1.set(seen);
            if !lease.is_on_hold() {
                out.0.set(sent);
            }
        }
    }
}

#[test]
fn a_cut_taken_during_moves_and_crashes_loses_and_invents_no_message() {
    let mut cluster = small(3, 3);
    let ring = Ring::default();
    let join_ring = |cluster: &mut Cluster, node| {
        let ring = ring.clone();
        cluster.spawn(node, async move |node| {
            join_all((0..SHARDS).map(|shard| pass_on(&node, ShardId(shard), &ring))).await
        });
    };
    (0..3).for_each(|node| join_ring(&mut cluster, node));
    // Each of the two pins its view many commits after the other has asked.
    cluster.delay(0, 2, millis(60));
    cluster.run_for(millis(500));
    let mut archives = Vec::new();
    for round in 0..6 {
        match round {
            1 => {
                let node = cluster.grow();
                join_ring(&mut cluster, node);
            }
            3 => cluster.crash(1),
            4 => {
                cluster.restart(1);
                join_ring(&mut cluster, 1);
            }
            _ => cluster.run_for(millis(700)),
        }
        // Two at once, so that one's release must not end the other's hold.
        let both =
            [0, 2].map(|via| cluster.spawn(via, async |it| read_out(it.backup().await?).await));
        archives.extend(both.map(|task| cluster.join(task).unwrap()));
    }
    for archive in archives {
        let stored = founded_on(&[&archive], 1).stored();
        let read = |shard: u16, key: &'static str| {
            let value = &stored[&(ShardId(shard % SHARDS), key.into())];
            u64::from_be_bytes(value[..].try_into().unwrap())
        };
        for shard in 0..SHARDS {
            let flow = [read(shard, "trimmed"), read(shard + 1, "seen"), read(shard, "sent")];
            assert!(flow.is_sorted() && flow[2] > 1, "shard {shard}: {flow:?}");
        }
    }
}

#[test]
fn a_slow_backup_outlives_its_replicas_moving_away_and_keeps_its_rate() {
    const RATE: u64 = 1024 * 1024;
    let mut cluster = Cluster::new(4, 1, plain(|config| config.cluster.snapshot_rate = RATE));
    (0..SHARDS).for_each(|shard| cluster.fatten(ShardId(shard)));
    let before = cluster.stored();
    let backup = cluster.on(0, async |node| node.backup().await.unwrap());
    cluster.under_lease(ShardId(0), async |lease| lease.commit(put(b"later", "")).await.ok());
    (0..4).for_each(|_| _ = cluster.grow());
    cluster.settle();
    assert!(cluster.status(0).shards.iter().any(|shard| !shard.replicas.contains(&name(0))));
    cluster.run_for(secs(1));

    let began = cluster.now();
    let archive = cluster.on(0, async |_| read_out(backup).await.unwrap());
    assert!((cluster.now() - began).as_secs_f64() > archive.len() as f64 / RATE as f64 * 0.99);
    assert!(founded_on(&[&archive], 1).stored() == before);
}

#[test]
fn a_backup_that_loses_a_node_fails_and_another_succeeds() {
    let mut cluster = small(5, 3);
    let ledger = Ledger::kept_by(&mut cluster);
    ledger.check(&mut cluster);
    let broken = cluster.on(0, async |node| node.backup().await.unwrap());
    cluster.crash(1);
    cluster.restart(1);
    let error = cluster.on(0, async |_| read_out(broken).await.unwrap_err());
    assert!(matches!(&error, ArchiveError::Unavailable(why) if why.contains("node b")), "{error}");
    let before = ledger.acknowledged();
    assert_holds(&mut founded_on(&[&backup(&mut cluster, 0).unwrap()], 1), &before);
}

#[test]
fn the_holds_and_views_of_an_abandoned_backup_expire() {
    let mut cluster = small(6, 3);
    cluster.spawn(0, async |node| node.backup().await.map(drop));
    let is_held_here = async |node: Node| {
        (0..SHARDS).filter_map(|it| node.shards().serving(ShardId(it))).any(|it| it.is_on_hold())
    };
    while !cluster.on(1, is_held_here) {}
    cluster.crash(0);
    cluster.run_for(secs(2));
    assert!(is_on_hold(&mut cluster));
    cluster.run_for(secs(2));
    assert!(!is_on_hold(&mut cluster));

    let mut cluster = small(6, 1);
    let unread = cluster.on(0, async |node| node.backup().await.unwrap());
    cluster.run_for(secs(61));
    let error = cluster.on(0, async |_| read_out(unread).await.unwrap_err());
    assert!(error.to_string().contains("expired"), "{error}");
}

#[test]
fn fresh_nodes_that_start_first_wait_for_the_restored_one() {
    let mut old = small(7, 1);
    old.fatten(ShardId(0));
    let archive = backup(&mut old, 0).unwrap();
    let mut cluster = Cluster::empty(7, 3, plain(|config| config.cluster.bootstrap_expect = 1));
    (0..3).for_each(|_| _ = cluster.add());
    cluster.crash(2);
    cluster.run_for(secs(5));
    assert!(cluster.hindrance(0).contains("no cluster yet"));

    restore(&cluster, 2, &[&archive], archive.len() / 2).unwrap_err();
    cluster.restart(2);
    let error = cluster.failure(2);
    assert!(error.to_string().contains("a restore that was cut short"), "{error}");

    cluster.disk(2).wipe();
    restore(&cluster, 2, &[&archive], usize::MAX).unwrap();
    cluster.restart(2);
    cluster.on(2, async |_| ());
    cluster.settle();
    assert!(cluster.stored() == old.stored());
}

#[test]
fn a_lone_survivor_keeps_writes_that_are_only_in_its_log_and_shuts_out_the_lost() {
    let mut cluster = small(8, 3);
    // With one node down, every acknowledged write is on both of the others.
    cluster.crash(0);
    let ledger = Ledger::kept_by(&mut cluster);
    cluster.run_for(secs(2));
    ledger.check(&mut cluster);
    let old_terms = terms(&mut cluster);
    let shard = (0..SHARDS)
        .map(ShardId)
        .find(|&shard| cluster.on(1, async move |node| node.shards().serving(shard).is_some()));
    let shard = shard.unwrap();
    let gone = Bytes::from("~");
    cluster.under_lease(shard, async |lease| lease.commit(put(b"~", "")).await.ok());
    cluster.run_for(millis(300));
    cluster.on(1, async move |node| {
        let mut writes = put(b"last", "");
        writes.delete(TABLE, b"~");
        node.shards().serving(shard).unwrap().commit(writes).await.unwrap();
    });
    [1, 2].into_iter().for_each(|node| cluster.crash(node));

    let survivor = dump_of(&cluster, 2);
    cluster.disk(2).wipe();
    restore(&cluster, 2, &[&survivor], usize::MAX).unwrap();
    cluster.restart(2);
    assert_holds(&mut cluster, &ledger.acknowledged());
    let stored = cluster.stored();
    assert!(stored.contains_key(&(shard, "last".into())) && !stored.contains_key(&(shard, gone)));
    assert!(terms(&mut cluster).first().unwrap() > &(old_terms.last().unwrap() + 1_000_000));

    cluster.restart(1);
    let error = cluster.failure(1);
    assert!(matches!(&error, Error::Refused(why) if why.contains("another cluster")), "{error}");
    cluster.disk(1).wipe();
    cluster.restart(1);
    cluster.on(1, async |_| ());
    cluster.settle();
}

#[test]
fn recovery_takes_each_shard_from_its_newest_survivor_and_names_those_with_none() {
    let mut cluster = small(9, 5);
    let ledger = Ledger::kept_by(&mut cluster);
    ledger.check(&mut cluster);
    let placed = cluster.status(0).shards;
    let early = ledger.acknowledged();
    cluster.run_for(millis(200));
    let behind = number(&placed[0].replicas[0]);
    let ahead = number(&placed[0].replicas[1]);
    cluster.crash(behind);
    cluster.run_for(secs(2));
    ledger.check(&mut cluster);
    (0..5).for_each(|node| cluster.crash(node));

    let has = |node, shard: ShardId| placed[shard.index()].replicas.contains(&name(node));
    let dumps = [behind, ahead].map(|node| dump_of(&cluster, node));
    let alone = newest(&[&verify("", &dumps[0][..]).unwrap()]).unwrap();
    assert!(alone.contains(&None));
    assert!((0..).map(ShardId).zip(alone).all(|(shard, it)| it.is_some() == has(behind, shard)));

    // Where the dead node had a vote, no write was acknowledged without the other survivor.
    let mut surviving = ledger.acknowledged();
    surviving.retain(|write| match (has(behind, write.0), has(ahead, write.0)) {
        (true, true) => true,
        (false, false) => false,
        _ => early.contains(write),
    });
    for order in [[0, 1], [1, 0]] {
        assert_holds(&mut founded_on(&order.map(|at| &dumps[at][..]), 1), &surviving);
    }

    let foreign = verify("", &backup(&mut small(10, 1), 0).unwrap()[..]).unwrap();
    let mixed = newest(&[&verify("", &dumps[0][..]).unwrap(), &foreign]);
    assert!(mixed.unwrap_err().to_string().contains("different clusters"));
}
