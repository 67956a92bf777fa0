//! What ends an attempt, and what does not.

use super::*;

const HOUR: Chore = Chore::Sleep(3_600_000);

impl Cluster {
    /// Gossip's datagrams are lost from now on, while connections work.
    pub(in crate::tests) fn lose_datagrams(&mut self, span: Duration) {
        let before = std::mem::take(&mut self.world.network.lock().datagram_bytes_max);
        self.run_for(span);
        self.world.network.lock().datagram_bytes_max = before;
    }

    /// Has `node` take jobs as numbers, which no chore is.
    fn employ_other_release(&mut self, node: usize) {
        self.on(node, async |node| {
            let queue = node.queues().get_as::<u32>("chores").unwrap();
            queue.work(async |_, _| Ok(())).await.unwrap();
        });
    }
}

#[test]
fn lost_datagrams_end_no_attempt() {
    for span in [1250, 2500, 30_000] {
        let (mut cluster, log) = working(1, |spec| spec.attempts(1));
        cluster.enqueue_many(6, Chore::Sleep(span + 2000));
        cluster.await_run(&log, 6);
        cluster.lose_datagrams(millis(span));
        let status = cluster.work_off();
        assert_eq!((status.finished, status.dead, log.runs().len()), (6, 0, 6), "{span} ms");
    }
}

#[test]
fn a_node_that_gossip_suspects_is_still_given_jobs() {
    let (mut cluster, log) = idle(2, SHARDS, |spec| spec);
    cluster.employ(1, &log);
    cluster.world.network.lock().datagram_bytes_max = 0;
    cluster.run_for(secs(4));
    cluster.enqueue_many(12, Chore::Sleep(10));
    cluster.run_for(secs(1));
    assert_eq!(log.succeeded().len(), 12);
}

#[test]
fn a_node_that_is_cut_off_drops_its_attempt_before_the_next_begins() {
    for is_leader in [false, true] {
        let (mut cluster, log) = idle(3, 1, |spec| spec);
        let worker = (cluster.leader_of("any") + usize::from(!is_leader)) % 3;
        for (node, host) in cluster.world.hosts.iter_mut().enumerate() {
            host.drift = if node == worker { -0.024 } else { 0.024 };
        }
        cluster.employ(worker, &log);
        cluster.enqueue(HOUR);
        cluster.await_run(&log, 1);
        (0..3).filter(|&node| node != worker).for_each(|node| cluster.employ(node, &log));
        cluster.isolate(worker);
        while log.running_on(worker) == 1 {
            assert_eq!(log.runs().len(), 1, "two attempts run at once");
            cluster.run_for(millis(5));
        }
        cluster.await_run(&log, 2);
    }
}

#[test]
fn a_dead_node_s_job_starts_again_in_about_five_seconds() {
    for is_leader in [false, true] {
        let (mut cluster, log) = idle(4, 1, |spec| spec);
        let worker = (cluster.leader_of("any") + usize::from(!is_leader)) % 3;
        cluster.employ(worker, &log);
        cluster.enqueue(HOUR);
        cluster.await_run(&log, 1);
        (0..3).filter(|&node| node != worker).for_each(|node| cluster.employ(node, &log));
        cluster.world.hosts[worker].lose_power();
        let died = cluster.now();
        cluster.await_run(&log, 2);
        let waited = cluster.now() - died;
        println!("started again after {waited:?}; the node led the shard: {is_leader}");
        assert!(waited < millis(5500), "{waited:?}");
    }
}

#[test]
fn an_attempt_outlives_its_shard_s_leader_and_its_link_to_the_leader() {
    let faults: [fn(&mut Cluster, usize, usize); 3] = [
        |cluster, leader, _| cluster.world.hosts[leader].lose_power(),
        |cluster, leader, _| cluster.pause(leader),
        Cluster::cut,
    ];
    for (seed, fault) in (5..).zip(faults) {
        let (mut cluster, log) = idle(seed, 1, |spec| spec);
        let leader = cluster.leader_of("any");
        let worker = (leader + 1) % 3;
        cluster.employ(worker, &log);
        cluster.enqueue(Chore::Sleep(12_000));
        cluster.await_run(&log, 1);
        cluster.run_for(millis(400));
        fault(&mut cluster, leader, worker);
        assert_eq!((cluster.work_off().failed_attempts, log.story()), (0, vec![(1, Some(true))]));
    }
}

#[test]
fn an_attempt_outlives_a_slow_move_and_the_slow_failover_of_a_long_cluster_lease() {
    let mut cluster = site(11, 3, |mut config| {
        config.cluster.lease = secs(5);
        config.cluster.hand_over_timeout = secs(60);
        config.actors.stop_timeout = secs(60);
        hosting(1, |spec| spec)(config).sharded(tallies(&Witness::default()))
    });
    cluster.settle();
    let leader = cluster.leader_of("any");
    let [worker, successor] = [1, 2].map(|step| (leader + step) % 3);
    let log = Log::default();
    cluster.employ(worker, &log);
    cluster.enqueue(Chore::Sleep(40_000));
    cluster.await_run(&log, 1);
    cluster.spawn(leader, async |node| {
        tally(&node, "any").ask(Misbehave::Sleep(secs(22))).await.is_ok()
    });
    cluster.run_for(millis(100));
    let began = cluster.now();
    cluster.pin("any", successor);
    cluster.wait("it has moved", |cluster| cluster.leads(successor) == 1);
    let took = cluster.now() - began;
    assert!(took > secs(20), "a move of {took:?} does not outlast a lease");
    cluster.world.hosts[successor].lose_power();
    cluster.wait("the attempt ends", |_| log.running_on(worker) == 0);
    assert_eq!(log.story(), [(1, Some(true))]);
}

#[test]
fn a_claim_lasts_as_long_as_its_own_node_was_told_whatever_the_leader_s_setting() {
    let mut cluster = site(8, 3, |config| match config.node.name == name(1) {
        true => hosting(1, |spec| spec.lease(secs(20)))(config),
        false => hosting(1, |spec| spec.lease(secs(1)))(config),
    });
    cluster.settle();
    cluster.pin("any", 0);
    cluster.settle();
    let log = Log::default();
    cluster.employ(1, &log);
    cluster.enqueue(Chore::Sleep(12_000));
    cluster.await_run(&log, 1);
    cluster.isolate(1);
    cluster.crash(0);
    cluster.restart(0);
    cluster.run_for(secs(8));
    cluster.heal();
    assert_eq!((cluster.work_off().failed_attempts, log.story()), (0, vec![(1, Some(true))]));
}

#[test]
fn an_unreadable_job_says_so_at_once_and_goes_to_the_first_node_that_can_read_it() {
    let (mut cluster, log) = idle(9, SHARDS, |spec| spec.backoff(Backoff::default()).attempts(10));
    (0..2).for_each(|node| cluster.employ_other_release(node));
    let jobs = cluster.enqueue_many(20, Chore::Sleep(10));
    cluster.run_for(secs(1));
    let dead = cluster.dead_jobs();
    assert_eq!(dead.len(), 20);
    assert!(dead.iter().all(|it| it.error.starts_with("cannot read the job")), "{dead:?}");

    let turns = |it: &mut Cluster| it.on(0, async |node| node.pools().status()[0].arrived);
    let before = turns(&mut cluster);
    cluster.run_for(secs(5));
    assert_eq!(turns(&mut cluster), before, "a node tries each of them once");

    let discarded = dead[0].id;
    assert!(cluster.with_chores(async move |queue| queue.discard(discarded).await.unwrap()));
    cluster.restart(2);
    cluster.employ(2, &log);
    cluster.wait("they have run", |it| it.queue_status().finished == 19);
    assert!(log.succeeded().iter().eq(jobs.iter().filter(|id| **id != discarded)));
    let status = cluster.queue_status();
    assert_eq!((status.dead, status.failed_attempts), (0, 0));
}

#[test]
fn a_node_that_cannot_read_a_job_uses_up_none_of_its_attempts() {
    let (mut cluster, log) = idle(10, SHARDS, |spec| spec.attempts(1));
    (0..2).for_each(|node| cluster.employ_other_release(node));
    cluster.employ(2, &log);
    let jobs = cluster.enqueue_many(60, Chore::Sleep(50));
    cluster.run_for(secs(5));
    assert_eq!((cluster.queue_status().dead, log.succeeded()), (0, jobs));
}
