//! A replica catches up, however long its snapshot takes.

use super::*;

const SHARD: ShardId = ShardId(0);

const MIB: u64 = 1024 * 1024;

impl Node {
    pub(super) fn snapshots_installed(&self) -> u64 {
        self.shards().activity().snapshots.load(std::sync::atomic::Ordering::Relaxed)
    }
}

impl Cluster {
    fn store_values(&mut self, shard: ShardId, count: u32, bytes: usize) {
        for key in 0..count {
            self.under_lease(shard, async move |lease| {
                lease.commit(put(&key.to_be_bytes(), vec![1; bytes])).await.ok()
            });
        }
    }

    fn commit_everywhere(&mut self, shards: u16) {
        for shard in (0..shards).map(ShardId) {
            self.under_lease(shard, async |lease| {
                let commit = lease.commit(put(b"after", ""));
                tokio::time::timeout(secs(1), commit).await.ok()?.ok()
            });
        }
    }
}

fn with_rate(seed: u64, shards: u16, rate: u64) -> Cluster {
    let adjust = move |config: &mut Config| {
        config.cluster.shards = shards;
        config.cluster.snapshot_rate = rate;
    };
    Cluster::new(seed, 3, plain(adjust))
}

/// One shard whose leader is returned, then a follower that lacks 6 MB of it, then the other.
fn with_a_follower_away(seed: u64, rate: u64) -> (Cluster, [usize; 3]) {
    let mut cluster = with_rate(seed, 1, rate);
    let leader = number(cluster.status(0).shards[0].leader.as_ref().unwrap());
    let [away, other] = [(leader + 1) % 3, (leader + 2) % 3];
    cluster.crash(away);
    cluster.run_for(secs(2));
    cluster.store_values(SHARD, 60, 100_000);
    (cluster, [leader, away, other])
}

#[test]
fn one_snapshot_is_enough_although_the_log_outgrows_memory_meanwhile() {
    let (mut cluster, [leader, away, other]) = with_a_follower_away(1, MIB / 2);
    let last = Rc::new(RefCell::new(0_u64));
    let acknowledged = last.clone();
    cluster.spawn(leader, async move |node| {
        let lease = node.shards().serving(SHARD).unwrap();
        for round in 1_u64.. {
            let mut writes = put(b"hot", vec![0; 100_000]);
            writes.put(TABLE, format!("round {round}").as_bytes(), Bytes::new());
            lease.commit(writes).await.unwrap();
            acknowledged.replace(round);
            tokio::time::sleep(millis(100)).await;
        }
    });
    cluster.restart(away);
    cluster.on(away, async |node| node.ready(secs(60)).await).unwrap();
    assert!(*last.borrow() > 200, "more than 16 MiB were written meanwhile");

    // Writes now need the replica that was away.
    cluster.crash(other);
    let before = *last.borrow();
    cluster.run_for(secs(2));
    assert!(*last.borrow() > before + 10);
    assert_eq!(cluster.on(away, async |node| node.snapshots_installed()), 1);

    cluster.crash(leader);
    cluster.restart(other);
    let keys = cluster.under_lease(SHARD, async |lease| {
        lease.settled().await.ok()?;
        lease.state().scan(TABLE, &[], usize::MAX).ok()
    });
    let rounds = keys.iter().filter(|(key, _)| key.starts_with(b"round")).count();
    assert!(rounds as u64 >= *last.borrow());
}

#[test]
fn two_live_nodes_recover_although_their_snapshots_take_a_minute() {
    let mut cluster = with_rate(2, 16, MIB / 2);
    cluster.shutdown(2);
    (0..16).for_each(|shard| cluster.store_values(ShardId(shard), 20, 100_000));
    cluster.crash(1);
    cluster.restart(2);
    cluster.commit_everywhere(16);
    assert_eq!(cluster.on(2, async |node| node.snapshots_installed()), 16);
}

#[test]
fn a_snapshot_outlives_terms_and_connections() {
    let (mut cluster, [leader, away, other]) = with_a_follower_away(3, MIB / 2);
    cluster.crash(other);
    cluster.restart(away);
    // The snapshot takes 24 s, and neither a term nor a connection lasts half as long.
    for _ in 0..5 {
        cluster.run_for(secs(8));
        cluster.cut(leader, away);
        cluster.run_for(secs(3));
        cluster.heal();
    }
    assert_eq!(cluster.on(away, async |node| node.snapshots_installed()), 1);
    cluster.commit_everywhere(1);
}

#[test]
fn a_snapshot_ends_although_its_rate_puts_long_pauses_between_its_parts() {
    let mut cluster = with_rate(4, 1, MIB / 16);
    cluster.store_values(SHARD, 2, 1_000_000);
    cluster.wipe(2);
    cluster.restart(2);
    let has_replica = |node: Node| node.shards().shape(SHARD).is_some();
    cluster.wait("it has a replica", |it| it.on(2, async move |node| has_replica(node)));
}
