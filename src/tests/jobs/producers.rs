//! Keys, delays, bounds and misuse.

use super::*;
use crate::actor::Reason;

fn keyed(cluster: &mut Cluster, node: usize, job: Chore, delay: u64) -> Result<JobId, Error> {
    cluster
        .on(node, async move |node| chores(&node).enqueue(&job).keyed("k").after(secs(delay)).await)
}

#[test]
fn a_key_makes_one_job_while_that_is_there_and_for_the_retention() {
    let (mut cluster, log) = working(1, |spec| spec);
    let id = keyed(&mut cluster, 0, Chore::Sleep(1), 0).unwrap();
    cluster.work_off();
    let leader = cluster.leader_of("k");
    cluster.crash(leader);
    let other = (leader + 1) % 3;
    assert_eq!(keyed(&mut cluster, other, Chore::Sleep(1), 5).unwrap(), id);
    let reused = keyed(&mut cluster, other, Chore::Sleep(2), 0);
    assert!(matches!(&reused, Err(Error::Call(it)) if *it.reason() == Reason::KeyReused));
    assert_eq!((cluster.work_off().enqueued, log.runs().len()), (1, 1));

    cluster.run_for(secs(50));
    keyed(&mut cluster, other, Chore::Sleep(2), 3600).expect("the key has been forgotten");
    cluster.run_for(secs(50));
    assert!(keyed(&mut cluster, other, Chore::Sleep(3), 0).is_err(), "its job is still there");
    keyed(&mut cluster, other, Chore::Sleep(2), 0).unwrap();
    assert_eq!((cluster.queue_status().enqueued, log.runs().len()), (2, 1));
}

#[test]
fn delayed_jobs_come_in_the_order_of_their_times_and_not_early() {
    let (mut cluster, log) = idle(2, 1, |spec| spec);
    cluster.employ(0, &log);
    let began = cluster.now();
    let [never, late, early] = [Duration::MAX, secs(3), secs(1)].map(|delay| {
        cluster
            .with_chores(async move |it| it.enqueue(&Chore::Sleep(0)).after(delay).await.unwrap())
    });
    for (runs, id, delay) in [(1, early, secs(1)), (2, late, secs(3))] {
        cluster.await_run(&log, runs);
        assert_eq!(log.runs()[runs - 1].id, id);
        assert!((delay..delay + millis(300)).contains(&(cluster.now() - began)));
    }
    assert!(cluster.queue_status().delayed == 1 && !log.succeeded().contains(&never));
}

#[test]
fn a_delay_holds_when_the_leader_whose_clock_was_ahead_dies() {
    let (mut cluster, log) = idle(3, 1, |spec| spec);
    let leader = cluster.leader_of("any");
    cluster.employ((leader + 1) % 3, &log);
    cluster.world.hosts[leader].set_skew(3_600_000);
    let began = cluster.now();
    cluster.with_chores(async |it| it.enqueue(&Chore::Sleep(0)).after(secs(5)).await.unwrap());
    cluster.crash(leader);
    cluster.await_run(&log, 1);
    assert!((secs(5)..secs(8)).contains(&(cluster.now() - began)), "{:?}", cluster.now() - began);
}

#[test]
fn a_full_queue_refuses_and_loses_nothing_and_its_capacity_can_change() {
    let (mut cluster, log) = idle(4, SHARDS, |spec| spec.capacity(12));
    let offer = async |queue: Queue<Chore>| queue.enqueue(&Chore::FailForGood).await;
    let mut accepted = cluster.enqueue_many(12, Chore::FailForGood);
    assert!(matches!(cluster.with_chores(offer), Err(Error::Full { .. })));
    assert!(matches!(keyed(&mut cluster, 1, Chore::FailForGood, 0), Err(Error::Full { .. })));

    cluster.with_chores(async |queue| queue.set_capacity(18).await.unwrap());
    accepted.insert(keyed(&mut cluster, 1, Chore::FailForGood, 0).expect("no refusal is kept"));
    cluster.with_chores(async |queue| queue.set_capacity(None).await.unwrap());
    cluster.employ(0, &log);
    assert_eq!(cluster.work_off().capacity, 12);
    assert!(cluster.dead_jobs().iter().map(|it| it.id).eq(accepted));
    assert!(matches!(cluster.with_chores(offer), Err(Error::Full { .. })), "the dead take room");
    cluster.with_chores(async |queue| queue.discard_all().await.unwrap());
    cluster.with_chores(offer).unwrap();
}

#[test]
fn the_largest_jobs_pass_even_when_they_fill_the_shards_log() {
    let (mut cluster, log) = idle(5, 1, |spec| spec.job_bytes(1 << 20).workers(12, 12));

    let accepted = cluster.enqueue_many(12, Chore::Carry("x".repeat((1 << 20) - 20)));
    cluster.employ(1, &log);
    assert_eq!((cluster.work_off().finished, log.succeeded()), (12, accepted));
}

#[test]
fn misuse_gets_an_error_that_names_its_cause() {
    let (mut cluster, log) = idle(6, SHARDS, |spec| spec.job_bytes(100).requires("gpu"));
    let errors = cluster.on(1, async move |node| {
        let queue = chores(&node);
        let small = Chore::Sleep(1);
        log.clone().work(node.clone(), 1).await.unwrap();
        [
            node.queue::<Chore>("chorse").map(drop),
            node.queue::<u8>("chores").map(drop),
            queue.enqueue(&Chore::Carry("x".repeat(100))).await.map(drop),
            queue.enqueue(&small).keyed("").await.map(drop),
            queue.enqueue(&small).keyed(&"k".repeat(1025)).await.map(drop),
            queue.set_capacity(0).await,
            log.work(node, 1).await,
        ]
    });
    let causes = [
        r#"there is no queue "chorse"; the queues are: chores"#,
        "not u8",
        r#"the job has 110 bytes, and queue "chores" takes at most 100"#,
        "the key has 0 bytes",
        "the key has 1025 bytes",
        "at least 1",
        r#""jobs.chores" already runs"#,
    ];
    for (error, cause) in errors.into_iter().zip(causes) {
        let error = error.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(cluster.queue_status().enqueued, 0);

    let mut cluster = site(7, 1, hosting(1, |spec| spec.requires("tpu")));
    cluster.settle();
    let refused = cluster.with_chores(async |queue| queue.enqueue(&Chore::Fail).await);
    assert!(matches!(refused, Err(Error::UnknownCapability { .. })), "{refused:?}");

    let error = site(8, 1, hosting(1, |spec| spec.capacity(0))).failure(0).to_string();
    assert_eq!(error, r#"queue "chores": `capacity` must be at least 1"#);
}
