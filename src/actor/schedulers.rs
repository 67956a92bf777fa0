//! A node's schedulers, and which of them each actor runs on.
//!
//! Those that take new actors are always the first few. One that is removed keeps its thread, and
//! whatever still runs there: no count tells when the last task spawned on it has ended. Parked, it
//! costs nothing, and it is the first to be added again.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::scheduler::Scheduler;
use crate::env::{Env, Moment, Thread};

/// Where an actor wants to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Affinity {
    /// Anywhere. It changes its scheduler only when it restarts on one that was removed.
    Anywhere,
    /// Anywhere, and it may be restarted elsewhere to even out the load.
    Movable,
    /// On the scheduler with this index, modulo their number.
    Index(usize),
    /// On the dedicated scheduler, which no user's actor shares.
    Dedicated,
}

pub(super) struct Schedulers {
    /// As many as there may ever be, and then the dedicated one.
    all: Box<[Arc<Scheduler>]>,
    /// For each that may take actors, as of the last sample.
    are_stalled: Box<[AtomicBool]>,
    online: AtomicUsize,
    next: AtomicUsize,
    /// `None` once they are closed.
    threads: Mutex<Option<Vec<Thread>>>,
}

impl Schedulers {
    pub(super) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self {
            all: (0..=most).map(|_| Arc::default()).collect(),
            are_stalled: (0..most).map(|_| false.into()).collect(),
            online: AtomicUsize::new(0),
            next: AtomicUsize::new(0),
            threads: Mutex::new(Some(Vec::new())),
        })
    }

    pub(super) fn online(&self) -> usize {
        self.online.load(Relaxed)
    }

    /// Those that have a thread, removed ones included, without the dedicated one.
    pub(super) fn started(&self) -> impl Iterator<Item = &Arc<Scheduler>> {
        self.all[..self.dedicated_index()].iter().take_while(|scheduler| scheduler.has_thread())
    }

    /// Also those without a thread, so that one which starts later has an idle past.
    pub(super) fn sample(&self, now: Moment) {
        for (scheduler, is_stalled) in self.all.iter().zip(&self.are_stalled) {
            is_stalled.store(scheduler.sample(now), Relaxed);
        }
    }

    pub(super) fn resize(&self, env: &dyn Env, count: usize) -> io::Result<()> {
        if !(1..=self.dedicated_index()).contains(&count) {
            let most = self.dedicated_index();
            let cause = format!("a node has 1 to {most} schedulers, so it cannot have {count}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        (0..count).try_for_each(|index| self.start(env, index, format!("greenroom-{index}")))?;
        self.online.store(count, Relaxed);
        Ok(())
    }

    pub(super) fn start_dedicated(&self, env: &dyn Env) -> io::Result<()> {
        self.start(env, self.dedicated_index(), "greenroom-apart".to_owned())
    }

    pub(super) fn location(self: &Arc<Self>, affinity: Affinity) -> Location {
        let index = match affinity {
            Affinity::Anywhere | Affinity::Movable => self.round_robin(),
            Affinity::Index(index) => index % self.online(),
            Affinity::Dedicated => self.dedicated_index(),
        };
        Location {
            schedulers: Arc::clone(self),
            at: AtomicU64::new((index as u64) << u32::BITS),
            is_fixed: matches!(affinity, Affinity::Index(_) | Affinity::Dedicated),
            is_movable: affinity == Affinity::Movable,
        }
    }

    /// Ends the threads, and returns them.
    pub(super) fn close(&self) -> Vec<Thread> {
        let threads = self.threads.lock().take();
        self.all.iter().for_each(|scheduler| scheduler.close());
        threads.unwrap_or_default()
    }

    fn dedicated_index(&self) -> usize {
        self.all.len() - 1
    }

    /// Passes over those that a handler blocks, unless that is all of them.
    fn round_robin(&self) -> usize {
        let online = self.online();
        let next = || self.next.fetch_add(1, Relaxed) % online;
        let mut turns = std::iter::repeat_with(&next).take(online);
        turns.find(|&index| !self.are_stalled[index].load(Relaxed)).unwrap_or_else(&next)
    }

    fn start(&self, env: &dyn Env, index: usize, name: String) -> io::Result<()> {
        let mut threads = self.threads.lock();
        let threads = threads.as_mut().ok_or_else(|| io::Error::other("the node is stopping"))?;
        if !self.all[index].has_thread() {
            threads.push(self.all[index].start(env, name)?);
        }
        Ok(())
    }
}

/// Where an actor runs: a scheduler, and a slot there.
pub(super) struct Location {
    schedulers: Arc<Schedulers>,
    /// The index and the slot in one word, so that a sender never sees half of a move.
    at: AtomicU64,
    is_fixed: bool,
    pub(super) is_movable: bool,
}

impl Location {
    #[inline]
    pub(super) fn enqueue(&self) {
        let at = self.at.load(Relaxed);
        self.schedulers.all[(at >> u32::BITS) as usize].enqueue(at as u32);
    }

    pub(super) fn index(&self) -> usize {
        (self.at.load(Relaxed) >> u32::BITS) as usize
    }

    pub(super) fn scheduler(&self) -> &Scheduler {
        self.scheduler_at(self.index())
    }

    pub(super) fn scheduler_at(&self, index: usize) -> &Scheduler {
        &self.schedulers.all[index]
    }

    /// Called by that scheduler, before the actor's first turn there.
    pub(super) fn set(&self, index: usize, slot: u32) {
        self.at.store((index as u64) << u32::BITS | u64::from(slot), Relaxed);
    }

    /// Where the next instance should start, if not here.
    pub(super) fn next_index(&self, wanted: Option<usize>) -> Option<usize> {
        let online = self.schedulers.online();
        let is_removed = !self.is_fixed && self.index() >= online;
        let wanted = wanted.filter(|&index| index < online);
        let next = wanted.or_else(|| is_removed.then(|| self.schedulers.round_robin()));
        next.filter(|&index| index != self.index())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use crate::{
        actor::{Actors, Async, AsyncActor, Config, MoveHandle, Spec, spend, tests::*},
        pool::{PoolSpec, Pools},
    };

    fn spread(actors: &Actors) -> Vec<usize> {
        actors.status().schedulers.iter().map(|scheduler| scheduler.actors).collect()
    }

    fn mover(actors: &Actors) -> MoveHandle {
        actors.take_usage().into_iter().find_map(|usage| usage.mover).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn an_actor_that_moves_under_load_finishes_its_work_and_loses_no_message() {
        simulate(async |actors| {
            let log = Log::default();
            actors.take_usage();
            let probe = actors.spawn(log.spec("p").movable()).await.unwrap();
            let mover = mover(&actors);
            let deferred = probe.ask(Defer(millis(5), 1000));
            let sending = async {
                for number in 0..500 {
                    probe.tell(Add(number)).await.unwrap();
                    if number % 100 == 50 {
                        mover.move_to(1 - spread(&actors)[1]);
                    } else if number % 10 == 0 {
                        sleep(millis(1)).await;
                    }
                }
            };
            assert!(tokio::join!(deferred, sending).0.is_ok());
            settle().await;
            let log = log.take();
            let numbers = log.iter().filter_map(|line| line[2..].parse::<u64>().ok());
            assert!(numbers.filter(|&number| number != 1000).eq(0..500));
            assert_eq!(log.iter().filter(|line| *line == "p started").count(), 6);
            assert_eq!(spread(&actors), [0, 1]);
        })
        .await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn moves_between_real_threads_race_with_senders_and_lose_nothing() {
        let actors = Actors::start(Config { schedulers: 3, ..Config::default() }).unwrap();
        let log = Log::default();
        let probe = actors.spawn(log.spec("p").movable().mailbox(8)).await.unwrap();
        let mover = std::sync::Arc::downgrade(&actors.system.root.children_from(0)[0].control);
        let mover = MoveHandle(mover);
        let senders = (0..3).map(|sender| {
            let probe = probe.clone();
            let mover = mover.clone();
            tokio::spawn(async move {
                for number in 0..3000 {
                    probe.tell(Add(number * 3 + sender)).await.unwrap();
                    if number % 10 == 0 {
                        mover.move_to((number + sender) as usize % 3);
                    }
                }
            })
        });
        futures_util::future::try_join_all(senders).await.unwrap();
        probe.ask(run(|_, _| ())).await.ok().unwrap();
        actors.shutdown().await;

        let log = log.take();
        let numbers: Vec<_> = log.iter().filter_map(|line| line[2..].parse::<u64>().ok()).collect();
        for sender in 0..3 {
            assert!(numbers.iter().filter(|it| *it % 3 == sender).map(|it| it / 3).eq(0..3000));
        }
        assert!(log.iter().filter(|line| *line == "p started").count() > 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_removed_scheduler_finishes_what_it_began_and_takes_nothing_new() {
        struct Idle;
        impl AsyncActor for Idle {}

        simulate(async |actors| {
            let log = Log::default();
            let pools = Pools::new(&actors);
            let spec = PoolSpec::new("pool", log.probe("worker")).workers(2, 2);
            let pool = pools.spawn(spec).await.unwrap();
            actors.spawn(log.spec("first")).await.unwrap();
            let second = actors.spawn(log.spec("second")).await.unwrap();
            let job = || pool.ask(Hold(secs(60), 1));
            let begun = tokio::spawn(second.ask(Detach(secs(2), 7)));
            let jobs = [job(), job()].map(tokio::spawn);
            settle().await;

            actors.set_schedulers(1).unwrap();
            pools.resize("pool", 2).unwrap();
            actors.spawn(Spec::unnamed(|| Async::new(Idle)).scheduler(1)).await.unwrap();
            assert_eq!(spread(&actors), [4, 2]);
            assert_eq!(begun.await.unwrap().unwrap(), 7);
            second.restart();
            sleep(secs(60)).await;
            assert_eq!((spread(&actors), pools.status()[0].completed), (vec![5, 0], 2));
            drop(jobs);

            assert!(actors.set_schedulers(0).is_err() && actors.set_schedulers(3).is_err());
            actors.set_schedulers(2).unwrap();
            pools.resize("pool", 2).unwrap();
            settle().await;
            assert_eq!(spread(&actors), [4, 1]);
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn new_actors_keep_off_a_blocked_scheduler_until_it_runs_again() {
        simulate(async |actors| {
            let log = Log::default();
            let blocked = actors.spawn(log.spec("blocked")).await.unwrap();
            blocked.tell(run(|_, _| spend(secs(10)))).await.unwrap();
            sleep(secs(2)).await;
            for name in ["a", "b", "c", "d"] {
                actors.spawn(log.spec(name)).await.unwrap();
            }
            assert_eq!(spread(&actors), [1, 4]);
            sleep(secs(10)).await;
            for name in ["e", "f"] {
                actors.spawn(log.spec(name)).await.unwrap();
            }
            assert_eq!(spread(&actors), [2, 5]);
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_blocked_scheduler_counts_as_stalled() {
        simulate(async |actors| {
            let log = Log::default();
            let blocked = actors.spawn(log.spec("blocked")).await.unwrap();
            let busy = actors.spawn(log.spec("busy")).await.unwrap();
            blocked.tell(run(|_, _| spend(secs(10)))).await.unwrap();
            (0..100).for_each(|_| busy.try_tell(run(|_, _| spend(millis(100)))).unwrap());
            let stalls = || Vec::from_iter(actors.status().schedulers.iter().map(|it| it.stalled));
            sleep(secs(5)).await;
            assert!(stalls()[0] >= secs(4) && stalls()[1].is_zero(), "{:?}", stalls());
            assert!(actors.wedged_for().is_zero());
            sleep(secs(6)).await;
            assert_eq!(stalls(), [secs(0); 2]);
        })
        .await;
    }
}
