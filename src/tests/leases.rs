//! Floods of writes, narrow links and stuck peers cost no lease, and hold up no other shard.

use std::{cell::RefCell, rc::Rc, sync::atomic::Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::{
    actor::{Failure, Reason},
    shard::{Lease, Table, Writes},
    sim::world::LinkFault,
};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

const SHARDS: u16 = 12;

/// Bytes a second.
const RATE: usize = 2 * MIB;

/// No layer above reads this table on a data shard.
const TABLE: Table = Table::Roster;

fn put(key: &[u8], value: Vec<u8>) -> Writes {
    let mut writes = Writes::default();
    writes.put(TABLE, key, value.into());
    writes
}

async fn commit_when_there_is_room(lease: &Lease, bytes: usize) {
    while let Err(failure) = lease.commit(put(b"filler", vec![0; bytes])).await {
        assert_eq!(failure, Failure::NotDelivered(Reason::MailboxFull));
        sleep(millis(20)).await;
    }
}

fn settled(seed: u64) -> Cluster {
    let (mut cluster, _) = cluster(seed, 3);
    cluster.run_for(secs(3));
    cluster
}

/// Numbered writes of 64 KiB.
#[derive(Clone, Default)]
struct Flood(Rc<RefCell<FloodRecord>>);

#[derive(Default)]
struct FloodRecord {
    proposed: u64,
    acknowledged: usize,
    /// The number of each shard's last acknowledged write.
    last: BTreeMap<ShardId, u64>,
    is_over: bool,
}

impl Flood {
    /// Proposes as much as the shard takes, whenever `node` serves it.
    fn start(&self, cluster: &mut Cluster, node: usize, shard: ShardId) {
        let record = self.0.clone();
        cluster.spawn(node, async move |node| {
            while !record.borrow().is_over {
                while let Some(lease) = node.shards().serving(shard) {
                    record.borrow_mut().proposed += 1;
                    let number = record.borrow().proposed;
                    let mut writes = put(b"filler", vec![0; 64 * KIB]);
                    writes.put(TABLE, b"number", number.to_be_bytes().to_vec().into());
                    let Ok(proposal) = lease.propose(writes) else { break };
                    let record = record.clone();
                    tokio::task::spawn_local(async move {
                        if proposal.await.is_ok() {
                            record.borrow_mut().acknowledged += 1;
                            record.borrow_mut().last.insert(shard, number);
                        }
                    });
                }
                sleep(millis(20)).await;
            }
        });
    }

    fn start_on_all_shards(&self, cluster: &mut Cluster, node: usize) {
        (0..SHARDS).for_each(|shard| self.start(cluster, node, ShardId(shard)));
    }

    fn bytes(&self) -> usize {
        self.0.borrow().acknowledged * 64 * KIB
    }
}

impl Cluster {
    fn leases_of(&mut self, node: usize) -> Vec<Lease> {
        self.on(node, async |node| {
            (0..SHARDS).filter_map(|shard| node.shards().serving(ShardId(shard))).collect()
        })
    }

    fn impair_links_from(&mut self, from: usize, fault: LinkFault) {
        let links = (0..4).filter(|&to| to != from).map(|to| ((from, to), fault));
        self.world.network.lock().link_faults.extend(links);
    }

    fn narrow_all_links(&mut self) {
        let narrow = LinkFault { rate: Some(RATE as u64), ..LinkFault::default() };
        (0..4).for_each(|from| self.impair_links_from(from, narrow));
    }

    fn bytes_sent(&self) -> usize {
        self.world.network.lock().stream_bytes as usize
    }

    /// The longest of ten small commits.
    fn commit_time(&mut self, node: usize, lease: Lease) -> Duration {
        self.on(node, async move |_| {
            let mut longest = Duration::ZERO;
            for _ in 0..10 {
                let began = Instant::now();
                lease.commit(put(b"small", vec![1])).await.unwrap();
                longest = longest.max(began.elapsed());
            }
            longest
        })
    }
}

#[test]
fn a_flood_over_narrow_links_costs_no_lease_and_no_readiness_and_fills_the_links() {
    let mut cluster = settled(1);
    let leases = [0, 1, 2].map(|node| cluster.leases_of(node));
    cluster.narrow_all_links();
    let flood = Flood::default();
    (0..3).for_each(|node| flood.start_on_all_shards(&mut cluster, node));
    for _ in 0..40 {
        cluster.run_for(millis(250));
        for (node, leases) in leases.iter().cloned().enumerate() {
            cluster.on(node, async move |node| {
                assert!(leases.iter().all(Lease::is_serving), "a lease was lost");
                assert_eq!(node.shards().unready(), None);
            });
        }
    }
    assert!(flood.bytes() > 3 * RATE * 10 * 8 / 10, "{}", flood.bytes());
}

/// Node 0 floods its shards. Its link to node 2 carries 16 MiB a second, and that to node 1 `rate`.
fn flood_with_a_slower_follower(rate: usize) -> (Cluster, Flood) {
    let mut cluster = settled(13);
    for (to, rate) in [(1, rate), (2, 16 * MIB)] {
        let narrow = LinkFault { rate: Some(rate as u64), ..LinkFault::default() };
        cluster.world.network.lock().link_faults.insert((0, to), narrow);
    }
    let flood = Flood::default();
    flood.start_on_all_shards(&mut cluster, 0);
    (cluster, flood)
}

#[test]
fn a_flood_goes_at_the_pace_of_a_voter_that_is_somewhat_slower_and_leaves_it_ready() {
    let (mut cluster, flood) = flood_with_a_slower_follower(8 * MIB);
    for _ in 0..32 {
        cluster.run_for(millis(250));
        assert_eq!(cluster.on(1, async |node| node.shards().unready()), None);
    }
    assert!((56 * MIB..84 * MIB).contains(&flood.bytes()), "{}", flood.bytes());
}

#[test]
fn a_voter_that_is_far_slower_does_not_set_the_pace() {
    let (mut cluster, flood) = flood_with_a_slower_follower(MIB / 2);
    // Each time that a snapshot has brought it up to date, it is waited for until it lags again.
    cluster.run_for(secs(12));
    assert!(flood.bytes() > 12 * 16 * MIB / 2, "{}", flood.bytes());
}

#[test]
fn a_flooded_shard_delays_neither_the_entries_nor_the_acknowledgements_of_others() {
    let mut cluster = settled(2);
    let busiest = (0..3).max_by_key(|&node| cluster.leads(node)).unwrap();
    let other = (busiest + 1) % 3;
    let leases = cluster.leases_of(busiest);
    let others_lease = cluster.leases_of(other).remove(0);
    // The other node's commits now need the flooded node's acknowledgements.
    cluster.crash((busiest + 2) % 3);
    cluster.run_for(secs(3));
    cluster.narrow_all_links();
    Flood::default().start(&mut cluster, busiest, leases[0].shard());
    cluster.run_for(secs(3));
    let beside = cluster.commit_time(busiest, leases[1].clone());
    assert!(beside < millis(600), "{beside:?}");
    let opposite = cluster.commit_time(other, others_lease);
    assert!(opposite < millis(50), "{opposite:?}");
}

#[test]
fn a_distant_link_carries_all_that_a_shard_may_leave_uncommitted_in_a_round_trip() {
    let mut cluster = settled(3);
    let shard = cluster.leases_of(0)[0].shard();
    (1..3).for_each(|other| cluster.delay(0, other, millis(100)));
    let flood = Flood::default();
    flood.start(&mut cluster, 0, shard);
    cluster.run_for(secs(2));
    let before = flood.bytes();
    cluster.run_for(secs(1));
    assert!(flood.bytes() - before >= 24 * MIB, "{}", flood.bytes() - before);
}

#[test]
fn a_burst_of_proposals_leaves_other_tasks_of_the_raft_thread_their_turns() {
    let mut cluster = settled(4);
    let lease = cluster.leases_of(0).remove(0);
    let most_at_once = cluster.on(0, async move |node| {
        let taken = || node.shards().activity().proposals.load(Relaxed);
        let mut seen = taken();
        let propose = || lease.propose(put(b"filler", vec![0; 64 * KIB])).ok();
        let end = seen + std::iter::from_fn(propose).count() as u64;
        let mut most = 0;
        while seen < end {
            tokio::task::yield_now().await;
            most = most.max(taken() - std::mem::replace(&mut seen, taken()));
        }
        most as usize
    });
    assert!(most_at_once * 64 * KIB <= 3 * MIB, "{most_at_once}");
}

#[test]
fn a_follower_whose_disk_hangs_is_sent_little_and_catches_up_later() {
    let mut cluster = settled(5);
    let leases = cluster.leases_of(0);
    cluster.hang_disk(1);
    let before = cluster.bytes_sent();
    let written = cluster.on(0, async move |_| {
        for round in 0..120 {
            let lease = &leases[round % leases.len()];
            commit_when_there_is_room(lease, 200 * KIB).await;
        }
        120 * 200 * KIB
    });
    let to_hung = cluster.bytes_sent() - before - written;
    assert!(to_hung < 10 * MIB, "{to_hung}");

    cluster.release_disk(1);
    cluster.crash(2);
    for lease in cluster.leases_of(0) {
        cluster.commit_time(0, lease);
    }
}

#[test]
fn a_follower_that_catches_up_over_a_narrow_link_is_sent_no_entry_over_and_over() {
    let mut cluster = settled(6);
    let leases = cluster.leases_of(0);
    cluster.cut(0, 1);
    cluster.run_for(secs(3));
    for lease in leases.clone() {
        let commit = async move |_| lease.commit(put(b"filler", vec![0; 400 * KIB])).await;
        cluster.on(0, commit).unwrap();
    }
    cluster.heal();
    cluster.impair_links_from(0, LinkFault { rate: Some(MIB as u64), ..LinkFault::default() });
    let before = cluster.bytes_sent();
    cluster.run_for(secs(6));
    let sent = cluster.bytes_sent() - before;
    let missed = leases.len() * 400 * KIB;
    assert!((missed..missed * 3 / 2).contains(&sent), "{sent} for {missed}");
}

#[test]
fn the_log_that_is_kept_for_a_slow_follower_takes_only_its_share_of_memory() {
    let mut cluster = Cluster::new(8, 3, Node::builder);
    cluster.run_for(secs(3));
    let lease = cluster.leases_of(0).remove(0);
    cluster.hang_disk(1);
    let writer = lease.clone();
    let memory = cluster.on(0, async move |node| {
        for _ in 0..200 {
            commit_when_there_is_room(&writer, 64 * KIB).await;
        }
        sleep(millis(200)).await;
        node.shards().replica_facts().iter().map(|it| it.log_memory_bytes).sum::<usize>()
    });
    assert!(memory < 5 * MIB, "{memory}");

    cluster.release_disk(1);
    cluster.crash(2);
    cluster.commit_time(0, lease);
    assert_eq!(cluster.on(1, async |node| node.shards().activity().snapshots.load(Relaxed)), 0);
}

#[test]
fn a_leader_whose_probes_pass_and_whose_entries_do_not_is_replaced_until_that_is_mended() {
    let mut cluster = settled(7);
    let shard = cluster.leases_of(0)[0].shard();
    lose_long_segments_of_leader(&mut cluster, shard, secs(18));
}

#[test]
fn snapshots_that_do_not_get_through_either_do_not_keep_that_leader() {
    let mut cluster = settled(7);
    let lease = cluster.leases_of(0).remove(0);
    let shard = lease.shard();
    cluster.cut(0, 2);
    cluster.run_for(secs(3));
    cluster.on(0, async move |_| {
        for _ in 0..8 {
            lease.commit(put(b"filler", vec![0; 200 * KIB])).await.unwrap();
            sleep(millis(100)).await;
        }
    });
    cluster.heal();
    lose_long_segments_of_leader(&mut cluster, shard, secs(25));
}

/// Node 0 leads `shard`, and another must do so within `limit`.
fn lose_long_segments_of_leader(cluster: &mut Cluster, shard: ShardId, limit: Duration) {
    let black_hole = LinkFault { segment_bytes_max: Some(8 * KIB), ..LinkFault::default() };
    cluster.impair_links_from(0, black_hole);
    cluster.run_for(secs(3));
    let commits = Rc::new(RefCell::new(Vec::new()));
    for node in 0..3 {
        let commits = commits.clone();
        cluster.spawn(node, async move |handle| {
            loop {
                if let Some(lease) = handle.shards().serving(shard)
                    && lease.commit(put(b"filler", vec![0; 16 * KIB])).await.is_ok()
                {
                    commits.borrow_mut().push(node);
                }
                sleep(millis(250)).await;
            }
        });
    }
    cluster.run_for(limit);
    assert!(!commits.take().is_empty(), "no other node took over");
    cluster.run_for(secs(20));
    assert!(commits.take().len() > 70, "the lead went back");

    cluster.heal();
    cluster.wait("it leads again", |_| commits.borrow().contains(&0));
}

#[test]
fn a_leader_that_was_paused_declines_no_lead() {
    stall_through_no_fault_of_the_links(true);
}

#[test]
fn a_leader_whose_peers_are_dead_or_have_hung_disks_declines_no_lead() {
    stall_through_no_fault_of_the_links(false);
}

fn stall_through_no_fault_of_the_links(is_paused: bool) {
    let mut cluster = settled(12);
    let others = [cluster.leader_of("k"), (cluster.leader_of("k") + 1) % 3];
    let leader = (others[0] + 2) % 3;
    let lease = cluster.leases_of(leader).remove(0);
    if is_paused {
        cluster.pause(leader);
        cluster.run_for(secs(17));
        cluster.resume(leader);
    } else {
        cluster.crash(others[0]);
        cluster.hang_disk(others[1]);
        let commit = async move |_| lease.commit(put(b"small", vec![1])).await;
        assert!(cluster.on(leader, commit).is_err());
        cluster.release_disk(others[1]);
        cluster.restart(others[0]);
    }
    let mended = cluster.now();
    cluster.settle();
    cluster.pin("k", leader);
    cluster.wait("it is handed a lead", |cluster| cluster.leader_of("k") == leader);
    assert!(cluster.now() - mended < secs(15), "{:?}", cluster.now() - mended);
}

/// Here probes, votes and claims pass the entries of their own shard by up to seconds.
#[test]
fn no_acknowledged_write_is_lost_when_leads_and_members_change_under_a_flood() {
    for seed in 0..2 {
        let (mut cluster, _) = cluster_with(seed, 3, |config| config.cluster.shards = 3);
        cluster.narrow_all_links();
        let flood = Flood::default();
        (0..3).for_each(|node| flood.start_on_all_shards(&mut cluster, node));
        for round in 0..6 {
            let node = cluster.rng().usize(0..3);
            match round % 3 {
                0 => cluster.pin("k", round / 3),
                1 => cluster.restart(node),
                _ => {
                    cluster.shutdown(node);
                    cluster.restart(node);
                }
            }
            if round % 3 > 0 {
                flood.start_on_all_shards(&mut cluster, node);
            }
            if round == 2 {
                let added = cluster.add();
                flood.start_on_all_shards(&mut cluster, added);
            }
            let span = cluster.rng().u64(500..2500);
            cluster.run_for(millis(span));
        }
        flood.0.borrow_mut().is_over = true;
        cluster.settle();
        let mut checked = 0;
        for node in 0..4 {
            for lease in cluster.leases_of(node) {
                let acknowledged = flood.0.borrow().last[&lease.shard()];
                let stored = cluster.on(node, async move |_| {
                    lease.settled().await.unwrap();
                    lease.state().get(TABLE, b"number").unwrap().unwrap()
                });
                assert!(stored[..] >= acknowledged.to_be_bytes()[..], "seed {seed}");
                checked += 1;
            }
        }
        assert_eq!(checked, 3);
    }
}

/// Proposes until the shard refuses, and returns how many it took.
fn fill(lease: &Lease, bytes: usize) -> usize {
    std::iter::from_fn(|| lease.propose(put(b"filler", vec![0; bytes])).ok()).count()
}

#[test]
fn a_shard_that_is_full_leaves_the_others_their_share_and_small_writes_some_room() {
    let mut cluster = settled(9);
    let busiest = (0..3).max_by_key(|&node| cluster.leads(node)).unwrap();
    let leases = cluster.leases_of(busiest);
    cluster.on(busiest, async move |_| {
        for _ in 0..2 {
            let taken = [0, 1, 2].map(|shard| fill(&leases[shard], 256 * KIB));
            assert_eq!(taken, [32, 16, 11], "8 MiB, a half of that and a third");
            assert!(leases[2].commit(put(b"small", vec![1])).await.is_ok());
            let settled = join_all(leases.iter().map(Lease::settled)).await;
            assert!(settled.iter().all(Result::is_ok));
            sleep(millis(50)).await;
        }
        let small = fill(&leases[0], 3 * KIB);
        assert!(small * 3 * KIB <= 8 * MIB, "small writes alone get no more than large ones");
    });
}

#[test]
fn a_lease_that_has_ended_reads_nothing_and_takes_no_room_from_others() {
    let mut cluster = settled(10);
    let leader = cluster.leader_of("k");
    let shard = cluster.shard_of("k");
    let old = cluster.on(leader, async move |node| node.shards().serving(shard).unwrap());
    cluster.pin("k", (leader + 1) % 3);
    cluster.wait("the lead moves", |cluster| cluster.leader_of("k") != leader);
    let other = cluster.leases_of(leader).remove(0);
    cluster.on(leader, async move |_| {
        fill(&old, 256 * KIB);
        assert_eq!(fill(&other, 256 * KIB), 32);
        let read = old.state().get(TABLE, b"filler").map_err(crate::runtime::unreadable);
        assert_eq!(read, Err(Failure::NotDelivered(Reason::Moved)));
    });
}

#[test]
fn snapshots_for_a_node_whose_disk_hangs_hold_up_none_for_another() {
    let mut cluster = settled(11);
    cluster.crash(2);
    cluster.run_for(secs(3));
    for node in 0..2 {
        for lease in cluster.leases_of(node) {
            cluster.on(node, async move |_| {
                for _ in 0..8 {
                    lease.commit(put(b"filler", vec![0; 100 * KIB])).await.unwrap();
                    sleep(millis(30)).await;
                }
            });
        }
    }
    cluster.isolate(2);
    cluster.restart(2);
    cluster.run_for(millis(500));
    cluster.hang_disk(2);
    cluster.heal();
    cluster.run_for(secs(5));

    let added = cluster.add();
    let installed = cluster.on(added, async |node| {
        let installed = || node.shards().activity().snapshots.load(Relaxed);
        let enough = async {
            while installed() < 6 {
                sleep(millis(50)).await;
            }
        };
        timeout(secs(8), enough).await.map_err(|_| installed())
    });
    assert_eq!(installed, Ok(()));
}
