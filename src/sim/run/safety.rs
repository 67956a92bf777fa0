//! Records what the cluster says of its health, beside what is true.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, VecDeque},
    rc::Rc,
    time::Duration,
};

use crate::{
    cluster::health::HealthVerdict,
    ids::ShardId,
    shard::Holding,
    sim::{
        check::health::weakness,
        history::{Look, Safety},
        plan::node_name,
        world::World,
    },
};

/// A verdict costs two calls to every node.
const LOOKS_A_VERDICT: usize = 3;

/// The highest index that any replica had applied, by shard.
type Commits = BTreeMap<ShardId, u64>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ailment {
    HungDisk,
    CutFrom(usize),
}

pub(super) struct Observer {
    /// How long a fault that gives no sign may go unnoticed.
    notice: Duration,
    safety: Safety,
    /// When each question was asked that has been answered with `healthy` since the last step.
    healthy: Rc<RefCell<Vec<Duration>>>,
    /// Of the last `notice`, and one look more.
    commits: VecDeque<(Duration, Commits)>,
    ailing_since: BTreeMap<(usize, Ailment), Duration>,
    /// By node: its process, and what had been committed before it, until that process is ready.
    owed: BTreeMap<usize, (u64, Option<Commits>)>,
}

impl Observer {
    pub(super) fn new(lease: Duration) -> Self {
        Self {
            // Twice the lag that a node allows, since it measures one wait after another.
            notice: lease.max(Duration::from_secs(1)) * 9 / 2,
            safety: Safety::default(),
            healthy: Rc::default(),
            commits: VecDeque::new(),
            ailing_since: BTreeMap::new(),
            owed: BTreeMap::new(),
        }
    }

    /// `removed` are the nodes that have been drained.
    pub(super) fn step(&mut self, world: &World, removed: &BTreeSet<usize>, now: Duration) {
        self.safety.healthy.extend(self.healthy.take().into_iter().map(|asked| (asked, now)));
        if self.safety.looks.last().is_some_and(|look| now < look.at + Look::EVERY) {
            return;
        }
        self.look(world, removed, now);
        let looks = self.safety.looks.len();
        if looks.is_multiple_of(LOOKS_A_VERDICT) {
            let healthy = self.healthy.clone();
            world.hosts[looks / LOOKS_A_VERDICT % world.hosts.len()].spawn(async move |node| {
                if node.health(Duration::ZERO, false).await.verdict == HealthVerdict::Healthy {
                    healthy.borrow_mut().push(now);
                }
            });
        }
    }

    pub(super) fn finish(self) -> Safety {
        self.safety
    }

    fn look(&mut self, world: &World, removed: &BTreeSet<usize>, now: Duration) {
        let hosts = || world.hosts.iter().enumerate();
        let held: Vec<_> = hosts()
            .filter_map(|(node, host)| Some((node, host.peek(|it| it.shards().holdings())?)))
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
        self.note_ailments(world, now);

        let wanted = |shard| rosters.iter().map(|it| it.voters_wanted(shard)).min().unwrap_or(0);
        let (_, long_committed) = &self.commits[0];
        let is_sound = |node: usize, replica: &Holding| {
            let votes_here = |other: usize| {
                let is_voter =
                    |it: &Holding| it.shard == replica.shard && replica.voters.contains(&it.id);
                replicas.iter().any(|(on, it)| *on == other && is_voter(it))
            };
            let is_struck = |(&(ailing, ailment), &since): (&(usize, Ailment), &Duration)| {
                ailing == node
                    && now - since >= self.notice
                    && match ailment {
                        Ailment::HungDisk => true,
                        Ailment::CutFrom(other) => votes_here(other),
                    }
            };
            let keeps_up = now < self.notice
                || long_committed.get(&replica.shard).is_none_or(|&it| replica.persisted >= it);
            keeps_up && !self.ailing_since.iter().any(is_struck)
        };
        self.safety.looks.push(Look {
            at: now,
            all_ready: hosts().all(|(node, _)| ready.contains(&node) || removed.contains(&node)),
            missing: weakness(shards(), &replicas, |_| 0, |_, _| true),
            unsound: weakness(shards(), &replicas, wanted, is_sound),
        });
    }

    /// When a process first says ready, its voters must have all that was committed before it.
    fn check_first_readiness(
        &mut self,
        world: &World,
        ready: &BTreeSet<usize>,
        replicas: &[(usize, &Holding)],
        now: Duration,
    ) {
        for (node, host) in world.hosts.iter().enumerate() {
            let (process, owed) = self.owed.entry(node).or_default();
            if std::mem::replace(process, host.starts) != host.starts {
                *owed = self.commits.back().map(|(_, commits)| commits.clone());
            }
            let Some(owed) = owed.take_if(|_| ready.contains(&node)) else { continue };
            let lacks = |(on, it): &&(usize, &Holding)| {
                *on == node
                    && it.voters.contains(&it.id)
                    && owed.get(&it.shard) > Some(&it.persisted)
            };
            if let Some((_, Holding { shard, .. })) = replicas.iter().find(lacks) {
                let why =
                    format!("{} said ready, and lacked writes of shard {shard}", node_name(node));
                self.safety.ready_too_soon.push((now, why));
            }
        }
    }

    fn note_commits(&mut self, replicas: &[(usize, &Holding)], now: Duration) {
        let mut commits = self.commits.back().map(|(_, it)| it.clone()).unwrap_or_default();
        for (_, replica) in replicas {
            let highest = commits.entry(replica.shard).or_default();
            *highest = replica.applied.max(*highest);
        }
        self.commits.push_back((now, commits));
        while self.commits.get(1).is_some_and(|(at, _)| *at + self.notice <= now) {
            self.commits.pop_front();
        }
    }

    fn note_ailments(&mut self, world: &World, now: Duration) {
        let hung = (0..world.hosts.len()).filter(|&node| world.hosts[node].disk.is_hung());
        let network = world.network.lock();
        let cuts = network.troubles.iter().filter(|(_, trouble)| trouble.loss >= 1.0);
        let cuts = cuts.map(|(&(from, to), _)| (from, Ailment::CutFrom(to)));
        let since = |it| (it, self.ailing_since.get(&it).copied().unwrap_or(now));
        self.ailing_since =
            hung.map(|node| (node, Ailment::HungDisk)).chain(cuts).map(since).collect();
    }
}
