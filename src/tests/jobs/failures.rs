//! Jobs that fail, and nodes that die or stop under them.

use super::*;

const HOUR: Chore = Chore::Sleep(3_600_000);

#[test]
fn a_poison_job_ends_in_the_list_and_can_be_sent_again() {
    let (mut cluster, log) = working(1, |spec| spec);
    let poison = [Chore::Fail, Chore::Panic, Chore::FailForGood].map(|it| cluster.enqueue(it));
    let sound = cluster.enqueue_many(20, Chore::Sleep(10));
    let status = cluster.work_off();
    assert_eq!((status.dead, status.failed_attempts, log.succeeded()), (3, 7, sound));
    let dead = cluster.dead_jobs();
    let found = poison.map(|id| dead.iter().find(|it| it.id == id).unwrap());
    assert_eq!(
        found.map(|it| (it.job.clone().unwrap(), it.attempts, &*it.error)),
        [
            (Chore::Fail, 3, "no luck"),
            (Chore::Panic, 3, r#"the handler panicked: "an injected panic""#),
            (Chore::FailForGood, 1, "no hope"),
        ]
    );

    log.is_cured.store(true, Relaxed);
    let sent = cluster.with_chores(async move |queue| {
        let first = queue.retry(poison[0]).await.unwrap();
        (first, queue.retry(poison[0]).await.unwrap(), queue.retry_all().await.unwrap())
    });
    assert_eq!(sent, (true, false, 2));
    assert_eq!((cluster.work_off().finished, cluster.dead_jobs()), (23, vec![]));
    let runs = log.runs().into_iter().filter(|it| it.id == poison[0]);
    assert_eq!(runs.map(|it| it.attempt).collect::<Vec<_>>(), [1, 2, 3, 1]);
}

#[test]
fn many_dead_letters_are_paged_sent_again_once_and_discarded() {
    let (mut cluster, log) = idle(2, 2, |spec| spec.workers(64, 64));
    cluster.employ(0, &log);
    let jobs = cluster.enqueue_many(600, Chore::FailForGood);
    cluster.work_off();
    let listed = cluster.with_chores(async |queue| {
        let mut ids = Vec::new();
        while let page = queue.dead_letters(ids.last().copied(), 280).await.unwrap()
            && !page.is_empty()
        {
            assert_eq!(page.len(), 280.min(600 - ids.len()));
            ids.extend(page.iter().map(|it| it.id));
        }
        ids
    });
    assert!(listed.iter().eq(&jobs));
    assert_eq!(cluster.with_chores(async |queue| queue.retry_all().await.unwrap()), 600);
    assert_eq!((cluster.work_off().dead, log.runs().len()), (600, 1200));
    let discarded = cluster.with_chores(async move |queue| {
        (queue.discard(listed[7]).await.unwrap(), queue.discard_all().await.unwrap())
    });
    assert_eq!(discarded, (true, 599));

    let left = async |node: Node| {
        let mut records = 0;
        for lease in (0..2).filter_map(|shard| node.shards().serving(ShardId(shard))) {
            lease.settled().await.unwrap();
            records += lease.state().scan(crate::shard::Table::Jobs, &[], 4096).unwrap().len();
        }
        records
    };
    assert_eq!((0..3).map(|node| cluster.on(node, left)).sum::<usize>(), 2, "only the tallies");
}

#[test]
fn retries_wait_for_the_backoff() {
    let (mut cluster, log) =
        working(3, |spec| spec.attempts(3).backoff(Backoff::new(secs(2), secs(60))));
    cluster.enqueue(Chore::Fail);
    let [first, second, third] = [1, 2, 3].map(|runs| {
        cluster.await_run(&log, runs);
        cluster.now()
    });
    assert!((millis(900)..millis(2200)).contains(&(second - first)), "{:?}", second - first);
    assert!((millis(1900)..millis(4200)).contains(&(third - second)), "{:?}", third - second);
}

#[test]
fn an_attempt_that_hangs_is_cancelled_and_counts_as_failed() {
    let (mut cluster, log) = working(4, |spec| spec.timeout(secs(1)));
    cluster.enqueue(HOUR);
    cluster.work_off();
    assert_eq!(log.story(), [1, 2, 3].map(|attempt| (attempt, Some(false))));
    assert_eq!(cluster.dead_jobs()[0].error, "the attempt took longer than 1s");
}

#[test]
fn the_job_of_a_restarted_node_is_queued_again_long_before_its_lease_ends() {
    let (mut cluster, log) = working(5, |spec| spec.lease(secs(600)));
    cluster.enqueue(HOUR);
    for runs in 1..=3 {
        let node = cluster.await_run(&log, runs);
        let died = cluster.now();
        cluster.restart(node);
        cluster.wait("it is given up", |it| it.queue_status().failed_attempts == runs as u64);
        println!("given up after {:?}", cluster.now() - died);
        assert!(cluster.now() - died < secs(4), "{:?}", cluster.now() - died);
        cluster.on(node, async |node| node.ready(secs(30)).await.unwrap());
    }
    // So a job that kills every node that runs it ends in the list too.
    assert!(cluster.dead_jobs()[0].error.ends_with("died or stopped"));
}

#[test]
fn a_long_job_keeps_its_lease_through_a_failover_and_with_all_schedulers_blocked() {
    let (mut cluster, log) = idle(6, 1, |spec| spec.lease(secs(3)));
    let leader = cluster.leader_of("any");
    let worker = (leader + 1) % 3;
    cluster.employ(worker, &log);
    cluster.enqueue(Chore::Sleep(8000));
    cluster.await_run(&log, 1);
    cluster.crash(leader);
    assert_eq!(cluster.work_off().failed_attempts, 0);

    cluster.restart(leader);
    cluster.on(leader, async |_| ());
    cluster.settle();
    let leader = cluster.leader_of("any");
    (0..3).filter(|&node| node != worker).for_each(|node| cluster.employ(node, &log));
    cluster.enqueue_many(6, Chore::Spin(6000));
    let status = cluster.work_off();
    assert_eq!((status.finished, status.failed_attempts, log.runs().len()), (7, 0, 7));
    assert!(log.runs()[1..].iter().any(|run| run.node == leader));
}

#[test]
fn a_stopping_node_finishes_what_it_can_and_hands_back_the_rest_uncounted() {
    let (mut cluster, log) = idle(7, SHARDS, |spec| spec.stop_timeout(secs(2)));
    cluster.employ(2, &log);
    let short = cluster.enqueue(Chore::Sleep(1000));
    let long = cluster.enqueue(Chore::Sleep(5000));
    cluster.await_run(&log, 2);
    cluster.enqueue(Chore::Sleep(1));
    let began = cluster.now();
    cluster.shutdown(2);
    assert!(cluster.now() - began < secs(4), "{:?}", cluster.now() - began);
    assert_eq!((log.succeeded(), log.runs().len()), ([short].into(), 2));
    let status = cluster.queue_status();
    assert_eq!((status.finished, status.ready, status.failed_attempts), (1, 2, 0));

    cluster.employ(0, &log);
    assert_eq!(cluster.work_off().finished, 3);
    assert!(log.runs().iter().filter(|it| it.id == long).map(|it| it.attempt).eq([1, 1]));
}

#[test]
fn a_drained_node_still_reports_its_last_jobs() {
    let (mut cluster, log) = idle(9, SHARDS, |spec| spec.stop_timeout(secs(60)));
    cluster.employ(2, &log);
    cluster.enqueue_many(2, Chore::Sleep(8000));
    cluster.await_run(&log, 2);
    cluster.on(0, async |node| {
        node.drain_to_fewer_replicas(&name(2)).await.unwrap().finished().await.unwrap();
    });
    assert_eq!(log.running_on(2), 2);
    cluster.wait("it stops", |cluster| cluster.running() == [0, 1]);
    let status = cluster.queue_status();
    assert_eq!((status.finished, status.failed_attempts), (2, 0));
}

#[test]
fn a_partition_that_a_newer_release_wrote_is_left_as_it_is_and_the_others_go_on() {
    use crate::shard::{Table, Writes};

    let (mut cluster, log) = working(10, |spec| spec);
    let shard = cluster.shard_of("k");
    let leader = cluster.leader_of("k");
    cluster.on(leader, async move |node| {
        let mut writes = Writes::default();
        writes.put(Table::Jobs, b"chores\0t", vec![2].into());
        node.shards().serving(shard).unwrap().commit(writes).await.unwrap();
    });
    cluster.restart(leader);
    cluster.on(leader, async |node| node.ready(secs(30)).await.unwrap());
    let offer = async |queue: Queue<Chore>| queue.enqueue(&Chore::Sleep(1)).await;
    let refusals: Vec<_> = (0..SHARDS).filter_map(|_| cluster.with_chores(offer).err()).collect();
    assert!(matches!(&refusals[..], [it] if it.to_string().contains("version 2")), "{refusals:?}");
    cluster.wait("the others finish", |_| log.succeeded().len() == usize::from(SHARDS) - 1);
}

#[test]
fn a_job_that_the_code_cannot_read_is_kept_as_a_dead_letter() {
    let (mut cluster, _) = working(8, |spec| spec);
    let as_numbers = async |node: Node| {
        node.queues().get_as::<u32>("chores").unwrap().enqueue(&7).await.unwrap()
    };
    cluster.on(0, as_numbers);
    cluster.run_for(secs(1));
    assert_eq!(cluster.queue_status().unreadable, 1);
    let dead = cluster.dead_jobs().remove(0);
    assert!(dead.job.is_err() && dead.error.starts_with("cannot read the job"), "{dead:?}");
}
