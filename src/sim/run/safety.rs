//! Records what the cluster says of its health, beside what is true.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use crate::{
    cluster::health::HealthVerdict,
    collections::VecMap,
    ids::ShardId,
    shard::ReplicaFacts,
    sim::{
        check::health::first_weak_shard,
        history::{SafetyLog, SafetySample},
        names::node_name,
        world::{Task, World},
    },
};

/// Asking a node for the health of the cluster costs two calls to every node.
const SAMPLES_A_QUESTION: usize = 3;

/// The highest index that any replica had applied, by shard.
type Commits = VecMap<ShardId, u64>;

/// A fault of which a node gets no error, so that it learns of it only by waiting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SilentFault {
    HungDisk,
    CutFrom(usize),
}

#[derive(Default)]
pub(super) struct SafetyMonitor {
    /// How long a fault that gives no sign may go unnoticed.
    detection_time: Duration,
    pub(super) safety: SafetyLog,
    /// The questions of health that are open, and when each was asked. `true` stands for `healthy`.
    questions: Vec<(Duration, Task<bool>)>,
    /// As of each sample in the last `detection_time`, and of the one before those.
    commits: VecDeque<(Duration, Commits)>,
    faulty_since: VecMap<(usize, SilentFault), Duration>,
    /// By node: the number of its process and, until that is ready, what was committed before it started.
    catch_up_targets: VecMap<usize, (u64, Option<Commits>)>,
}

impl SafetyMonitor {
    pub(super) fn new(lease: Duration) -> Self {
        Self {
            // Twice the lag that a node allows, since it measures one wait after another.
            detection_time: lease.max(Duration::from_secs(1)) * 9 / 2,
            ..Self::default()
        }
    }

    /// `removed` are the nodes that have been drained.
    pub(super) fn step(&mut self, world: &World, removed: &BTreeSet<usize>, now: Duration) {
        for (asked, answer) in self.questions.extract_if(.., |(_, task)| task.has_ended()) {
            if answer.into_result() == Some(true) {
                self.safety.healthy.push((asked, now));
            }
        }
        if self.safety.samples.last().is_some_and(|sample| now < sample.at + SafetySample::INTERVAL)
        {
            return;
        }
        self.sample(world, removed, now);
        let samples = self.safety.samples.len();
        if samples.is_multiple_of(SAMPLES_A_QUESTION) {
            let host = &world.hosts[samples / SAMPLES_A_QUESTION % world.hosts.len()];
            let answer = host.spawn(async |node| {
                node.health(Duration::ZERO, false).await.verdict == HealthVerdict::Healthy
            });
            self.questions.push((now, answer));
        }
    }

    fn sample(&mut self, world: &World, removed: &BTreeSet<usize>, now: Duration) {
        let hosts = || world.hosts.iter().enumerate();
        let held: Vec<_> = hosts()
            .filter_map(|(node, host)| Some((node, host.peek(|it| it.shards().replica_facts())?)))
            .collect();
        let replicas: Vec<_> =
            held.iter().flat_map(|(node, all)| all.iter().map(|it| (*node, it))).collect();
        let rosters: Vec<_> =
            hosts().filter_map(|(_, host)| host.peek(|it| it.shards().roster())?).collect();
        let Some(roster) = rosters.first() else { return };
        let shards = || roster.shards().chain([ShardId::CONTROL]);

        let ready: BTreeSet<_> = hosts()
            .filter(|(_, host)| !host.paused)
            .filter(|(_, host)| host.peek(|it| it.shards().unready().is_none()) == Some(true))
            .map(|(node, _)| node)
            .collect();
        self.check_first_readiness(world, &ready, &replicas, now);
        self.note_commits(&replicas, now);
        self.note_silent_faults(world, now);

        let wanted = |shard| rosters.iter().map(|it| it.voters_wanted(shard)).min().unwrap_or(0);
        let (_, long_committed) = &self.commits[0];
        let is_sound = |node: usize, replica: &ReplicaFacts| {
            let votes_here = |other: usize| {
                let is_voter = |it: &ReplicaFacts| {
                    it.shard == replica.shard && replica.voters.contains(&it.id)
                };
                replicas.iter().any(|(on, it)| *on == other && is_voter(it))
            };
            let is_overdue = |(&(faulty, fault), &since): (&(usize, SilentFault), &Duration)| {
                faulty == node
                    && now - since >= self.detection_time
                    && match fault {
                        SilentFault::HungDisk => true,
                        SilentFault::CutFrom(other) => votes_here(other),
                    }
            };
            let keeps_up = now < self.detection_time
                || long_committed.get(&replica.shard).is_none_or(|&it| replica.persisted >= it);
            keeps_up && !self.faulty_since.iter().any(is_overdue)
        };
        self.safety.samples.push(SafetySample {
            at: now,
            all_ready: hosts().all(|(node, _)| ready.contains(&node) || removed.contains(&node)),
            missing: first_weak_shard(shards(), &replicas, &|_| 0, &|_, _| true),
            unsound: first_weak_shard(shards(), &replicas, &wanted, &is_sound),
        });
    }

    /// When a process first says ready, its voters must have all that was committed before it.
    fn check_first_readiness(
        &mut self,
        world: &World,
        ready: &BTreeSet<usize>,
        replicas: &[(usize, &ReplicaFacts)],
        now: Duration,
    ) {
        for (node, host) in world.hosts.iter().enumerate() {
            let (process, target) = self.catch_up_targets.entry(node).or_default();
            if std::mem::replace(process, host.starts) != host.starts {
                *target = self.commits.back().map(|(_, commits)| commits.clone());
            }
            let Some(target) = target.take_if(|_| ready.contains(&node)) else {
                continue;
            };
            let lacks = |(on, it): &&(usize, &ReplicaFacts)| {
                *on == node
                    && it.voters.contains(&it.id)
                    && target.get(&it.shard) > Some(&it.persisted)
            };
            if let Some((_, ReplicaFacts { shard, .. })) = replicas.iter().find(lacks) {
                let why =
                    format!("{} said ready, and lacked writes of shard {shard}", node_name(node));
                self.safety.ready_too_soon.push((now, why));
            }
        }
    }

    fn note_commits(&mut self, replicas: &[(usize, &ReplicaFacts)], now: Duration) {
        let mut commits = self.commits.back().map(|(_, it)| it.clone()).unwrap_or_default();
        for (_, replica) in replicas {
            let highest = commits.entry(replica.shard).or_default();
            *highest = replica.applied.max(*highest);
        }
        self.commits.push_back((now, commits));
        while self.commits.get(1).is_some_and(|(at, _)| *at + self.detection_time <= now) {
            self.commits.pop_front();
        }
    }

    fn note_silent_faults(&mut self, world: &World, now: Duration) {
        let hung = (0..world.hosts.len()).filter(|&node| world.hosts[node].disk.is_hung());
        let network = world.network.lock();
        let cuts = network.link_faults.iter().filter(|(_, link_fault)| link_fault.loss >= 1.0);
        let cuts = cuts.map(|(&(from, to), _)| (from, SilentFault::CutFrom(to)));
        let since = |it| (it, self.faulty_since.get(&it).copied().unwrap_or(now));
        self.faulty_since =
            hung.map(|node| (node, SilentFault::HungDisk)).chain(cuts).map(since).collect();
    }
}
