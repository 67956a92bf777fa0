//! Replicas of one shard, with every message and every write in the test's hands.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use protobuf::Message as _;
use raft::eraftpb::{ConfChangeV2, Entry, EntryType};

use super::*;
use crate::{
    ids::StoreId,
    shard::{
        layout::{self, Position},
        lease::LeaseContext,
        members::{Peer, Target},
    },
    sim::{SimDisk, SimEnv},
};

const TIMING: Timing = Timing(Duration::from_secs(1));

struct Bench {
    /// By id, from 1. Those with higher ids are dead.
    replicas: Vec<Replica>,
    leases: LeaseContext,
    now: Moment,
}

fn node(id: u64) -> NodeName {
    format!("n{id}").parse().unwrap()
}

fn voters(count: u64) -> Members {
    let voters = (1..=count).map(|id| Peer { node: node(id), store: StoreId(id) }).collect();
    Members::founding(Target { voters, learners: Vec::new() })
}

impl Bench {
    /// The first `alive` replicas have the same members, and the same uncommitted entry.
    fn new(members: &Members, alive: u64, entry: &Entry) -> Self {
        let env = Arc::new(SimEnv::new(1));
        let now = Moment(0);
        let start = Position { index: entry.index - 1, term: entry.term };
        let term = start.term;
        let commit = start.index;
        let progress = Progress { term, vote: 0, commit, applied: start, compacted: start };
        let store = SimDisk::default().open(&*env);
        let replicas = (1..=alive).map(|id| {
            let mut log = Log::empty(ShardId(0), members, &progress);
            log.append(vec![entry.clone()], &mut Batch::default());
            let descriptor =
                Descriptor { id: ReplicaId(id), slot: Slot(id), members: members.clone() };
            Replica::new(ShardId(0), descriptor, progress, log, TIMING, now).unwrap()
        });
        let driver = tokio::sync::mpsc::unbounded_channel().0;
        Self {
            replicas: replicas.collect(),
            leases: LeaseContext { env, store, driver, busy_leases: Arc::default() },
            now,
        }
    }

    /// Lets `span` pass, ticks the replicas `ids` with one rank, and carries all that they cause.
    fn tick(&mut self, span: Duration, ids: &[usize]) {
        self.now = self.now + span;
        let now = self.now;
        let mut effects = Effects::default();
        ids.iter().for_each(|id| self.replicas[id - 1].tick(now, Some(0), &mut effects));
        self.carry(effects);
    }

    fn carry(&mut self, mut effects: Effects) {
        let now = self.now;
        while !std::mem::take(&mut effects.touched).is_empty() {
            for replica in &mut self.replicas {
                replica.collect(now, &self.leases, &mut effects).unwrap();
                for receipt in std::mem::take(&mut effects.round.receipts) {
                    replica.written(receipt, now, &mut effects);
                }
            }
            let packets = std::mem::take(&mut effects.outgoing).into_values();
            for (_, message) in packets.flat_map(|packet| packet.messages) {
                let message = message.into_raft().unwrap();
                let sender = node(message.from);
                if let Some(replica) = self.replicas.get_mut(message.to as usize - 1) {
                    replica.receive(message, &sender, now, &mut effects);
                }
            }
        }
    }
}

/// Its members are as of the store's last checkpoint, and it may have promised a leader since.
#[tokio::test(start_paused = true)]
async fn a_lone_voter_withholds_its_vote_after_a_start_if_its_log_changes_the_members() {
    for (entry_type, may_vote) in
        [(EntryType::EntryNormal, true), (EntryType::EntryConfChangeV2, false)]
    {
        let bench = Bench::new(
            &voters(1),
            1,
            &Entry { entry_type, index: 10, term: 3, ..Entry::default() },
        );
        assert_eq!(bench.replicas[0].timers.may_vote(bench.now), may_vote);
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_is_dropped_once_every_replica_has_it_and_not_before() {
    for (alive, compacted) in [(3, 11), (2, 9)] {
        let mut bench =
            Bench::new(&voters(3), alive, &Entry { index: 10, term: 3, ..Entry::default() });
        bench.tick(TIMING.0 * 3, &[1]);
        for _ in 0..3 {
            let mut effects = Effects::default();
            bench.replicas[0].probe(bench.now, &mut effects);
            bench.carry(effects);
        }
        assert!(bench.replicas.iter().all(|it| it.progress.applied.index == 11));
        assert!(
            bench.replicas.iter().all(|it| it.progress.compacted.index == compacted),
            "{alive}"
        );
    }
}

/// Replica 4 was swapping replica 1 out, and died when it had sent the end of the joint change.
#[tokio::test(start_paused = true)]
async fn a_leader_that_commits_its_own_demotion_steps_down_and_a_voter_takes_over() {
    let mut members = voters(4);
    members.outgoing = members.voters.clone();
    members.voters.remove(&ReplicaId(1));
    let leave_joint = Entry {
        entry_type: EntryType::EntryConfChangeV2,
        data: ConfChangeV2::default().write_to_bytes().unwrap().into(),
        index: 10,
        term: 3,
        ..Entry::default()
    };
    let mut bench = Bench::new(&members, 3, &leave_joint);

    bench.tick(TIMING.0 * 3, &[1]);
    let learners: BTreeSet<_> = bench.replicas[0].descriptor.members.learners().collect();
    assert_eq!(learners, [ReplicaId(1)].into(), "it was elected, and committed the change");
    assert!(!bench.replicas[0].is_leader());

    bench.tick(TIMING.0 * 3, &[2]);
    assert!(bench.replicas[1].is_leader() && !bench.replicas[1].descriptor.members.is_joint());
}

#[tokio::test(start_paused = true)]
async fn two_survivors_of_one_rank_and_in_step_elect_a_leader() {
    let mut bench = Bench::new(&voters(3), 2, &Entry { index: 10, term: 3, ..Entry::default() });
    while !bench.replicas.iter().any(Replica::is_leader) {
        assert!(bench.now < Moment(0) + TIMING.0 * 3, "the votes stay split");
        bench.tick(TIMING.0 / 40, &[1, 2]);
    }
    assert!(bench.replicas[0].raft.raft.term > 4, "the first vote was split");
}

#[tokio::test(start_paused = true)]
async fn a_change_of_members_is_synced_with_the_commit_index_that_came_with_it() {
    let mut bench = Bench::new(&voters(3), 1, &Entry { index: 10, term: 3, ..Entry::default() });
    let follower = &mut bench.replicas[0];
    let now = bench.now;
    let mut append = |after: u64, entry_type, commit| {
        let entry = |index| Entry { entry_type, index, term: 3, ..Entry::default() };
        let message = Message {
            msg_type: MessageType::MsgAppend,
            from: 2,
            to: 1,
            term: 3,
            log_term: 3,
            index: after,
            commit,
            entries: vec![entry(after + 1), entry(after + 2)].into(),
            ..Message::default()
        };
        let mut effects = Effects::default();
        follower.receive(message, &node(2), now, &mut effects);
        follower.collect(now, &bench.leases, &mut effects).unwrap();
        assert!(effects.round.batch.needs_sync());
        follower.logged.commit
    };
    assert_eq!(append(10, EntryType::EntryNormal, 11), 9, "after other entries it can wait");
    assert_eq!(append(12, EntryType::EntryConfChangeV2, 13), 13);
}

#[tokio::test(start_paused = true)]
async fn a_log_that_has_outgrown_memory_reads_the_same_also_after_a_restart() {
    use raft::{GetEntriesContext, Storage};

    let store = SimDisk::default().open(&SimEnv::new(1));
    let data = bytes::Bytes::from(vec![7; 100_000]);
    let entry = |index| Entry { index, term: index / 7, data: data.clone(), ..Entry::default() };
    let mut progress = Progress::default();
    let mut log = Log::empty(ShardId(0), &voters(3), &progress);
    let mut batch = Batch::default();
    log.append((1..=250).map(entry).collect(), &mut batch);
    log.evict(250);
    log.compact(20, 0, &mut batch);
    store.write(batch).await.unwrap();
    progress.applied = Position { index: 250, term: 250 / 7 };
    progress.commit = 250;
    progress.compacted = log.compacted();
    assert!((18..=20).contains(&progress.compacted.index));

    let mut restarted = Log::load(&*store, ShardId(0), &voters(3), &progress).unwrap();
    for log in [&mut log, &mut restarted] {
        assert!(!log.is_short());
        for index in progress.compacted.index + 1..=250 {
            let ask = |log: &Log| log.entries(index, 251, 1, GetEntriesContext::empty(true));
            if ask(log).is_err() {
                let [indexes] = log.start_reads().try_into().unwrap();
                let entries = layout::read_log(&*store, ShardId(0), indexes, RUN_BYTES);
                log.end_read(index, entries.unwrap());
            }
            let read = ask(log).unwrap();
            assert!(read[0] == entry(index) && log.term(index) == Ok(index / 7), "{index}");
        }
    }

    let mut batch = Batch::default();
    log.reset(Position::default(), &mut batch);
    store.write(batch).await.unwrap();
    assert!(store.entries(ShardId(0), 0..u64::MAX, 0).unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_stored_log_that_lacks_committed_entries_is_an_error_and_no_panic() {
    let store = SimDisk::default().open(&SimEnv::new(1));
    let mut batch = Batch::default();
    Descriptor { id: ReplicaId(1), slot: Slot(1), members: voters(3) }
        .write(ShardId(0), &mut batch);
    Progress { commit: 5, ..Progress::founding(1) }.write(ShardId(0), &mut batch);
    store.write(batch).await.unwrap();
    let error = Replica::load(&*store, ShardId(0), TIMING, Moment(0), &mut Effects::default())
        .err()
        .unwrap();
    assert!(error.to_string().contains("does not fit the record of its progress"), "{error}");
}

/// A read under that lease may have failed, and nothing that was concluded from it may commit.
#[tokio::test(start_paused = true)]
async fn a_proposal_is_refused_once_its_lease_is_over_although_its_replica_still_leads() {
    use crate::actor::{Failure, Reason};

    let mut bench = Bench::new(&voters(3), 3, &Entry { index: 10, term: 3, ..Entry::default() });
    bench.tick(TIMING.0 * 3, &[1]);
    let leader = &mut bench.replicas[0];
    let lease = leader.leading.as_ref().unwrap().lease.clone().unwrap();
    lease.end();
    let (reply, mut answer) = tokio::sync::oneshot::channel();
    leader.propose(
        lease.term(),
        Default::default(),
        crate::shard::lease::ProposalReply::Channel(reply),
    );
    assert_eq!(answer.try_recv(), Ok(Err(Failure::NotDelivered(Reason::Moved))));
}

#[tokio::test(start_paused = true)]
async fn a_lease_whose_replica_is_deleted_reads_nothing_rather_than_a_part() {
    use crate::shard::Table;

    let mut bench = Bench::new(&voters(3), 3, &Entry { index: 10, term: 3, ..Entry::default() });
    bench.tick(TIMING.0 * 3, &[1]);
    let lease = bench.replicas[0].leading.as_ref().unwrap().lease.clone().unwrap();
    let earlier = lease.state();
    bench.replicas.remove(0).destroy(&mut Effects::default());
    assert!(!lease.is_held());
    assert_eq!(earlier.get(Table::Heads, b"key"), Ok(None));
    assert!(lease.state().get(Table::Heads, b"key").is_err());
}
