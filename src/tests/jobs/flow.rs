//! Who takes which jobs, and what that costs.

use super::*;

fn pool_of(cluster: &mut Cluster, node: usize) -> crate::pool::Status {
    cluster.on(node, async |node| node.pools().status().remove(0))
}

#[test]
fn ten_thousand_jobs_all_finish_while_nodes_die() {
    let (mut cluster, log) =
        working(1, |spec| spec.workers(64, 64).attempts(10).backoff(Backoff::default()));
    let accepted = cluster.enqueue_many(10_000, Chore::Sleep(300));
    for node in [0, 1, 2, 0] {
        cluster.wait("it has jobs", |_| log.running_on(node) > 0);
        match node {
            1 => cluster.world.hosts[node].lose_power(),
            _ => cluster.crash(node),
        }
        cluster.run_for(secs(2));
        cluster.restart(node);
        cluster.on(node, async |node| node.ready(secs(30)).await.unwrap());
    }
    let status = cluster.work_off();
    assert_eq!((status.enqueued, status.finished, status.dead), (10_000, 10_000, 0));
    assert!(accepted.len() == 10_000 && log.succeeded() == accepted);
    let repeated = log.runs().len() - 10_000;
    println!("{repeated} attempts were repeated");
    assert!((4..=4 * 2 * 64).contains(&repeated), "only what the dead had runs again: {repeated}");
}

#[test]
fn a_node_four_times_slower_takes_about_a_quarter_as_many() {
    let (mut cluster, log) = idle(2, SHARDS, |spec| spec.workers(4, 4));
    for (node, slowness) in [(0, 1), (1, 1), (2, 4)] {
        let log = log.clone();
        cluster.on(node, async move |node| log.work(node, slowness).await.unwrap());
    }
    cluster.enqueue_many(450, Chore::Sleep(250));
    assert_eq!(cluster.work_off().finished, 450);
    let taken = [0, 1, 2].map(|node| log.runs().iter().filter(|it| it.node == node).count());
    println!("the nodes took {taken:?}");
    let share = taken[2] as f64 / ((taken[0] + taken[1]) as f64 / 2.0);
    assert!((0.22..0.31).contains(&share), "{taken:?}");
}

#[test]
fn a_busy_node_shows_demand_and_hoards_nothing() {
    let (mut cluster, log) = idle(3, SHARDS, |spec| spec);
    cluster.employ(0, &log);
    cluster.enqueue_many(2, Chore::Sleep(3_600_000));
    cluster.await_run(&log, 2);
    cluster.enqueue_many(30, Chore::Sleep(10));
    cluster.run_for(secs(1));
    let status = cluster.queue_status();
    let pool = pool_of(&mut cluster, 0);
    assert_eq!((status.ready, status.running, pool.busy), (30, 2, 2));
    assert!(pool.queued > 0 && status.longest_wait >= secs(1), "{pool:?} {status:?}");

    cluster.employ(2, &log);
    cluster.wait("the newcomer has run them all", |_| log.succeeded().len() == 30);
}

#[test]
fn the_architect_grows_the_pools_for_a_backlog() {
    let (mut cluster, _) = working(4, |spec| spec.workers(1, 32));
    cluster.enqueue_many(600, Chore::Sleep(2000));
    cluster.run_for(secs(5));
    assert_eq!([0, 1, 2].map(|node| pool_of(&mut cluster, node).workers), [32; 3]);
    // Jobs that began together end together, so at some moments many workers are between two.
    cluster.wait("the workers have jobs", |cluster| cluster.queue_status().running > 80);
}

#[test]
fn a_lone_job_begins_within_a_few_round_trips() {
    let (mut cluster, log) = working(5, |spec| spec);
    for runs in 1..=12 {
        cluster.enqueue(Chore::Sleep(1));
        cluster.run_for(millis(50));
        assert_eq!(log.runs().len(), runs);
        cluster.run_for(millis(100));
    }
    let turns: u64 = (0..3).map(|node| pool_of(&mut cluster, node).arrived).sum();
    assert_eq!(turns, 12, "one node is rung for each");
}

#[test]
fn an_idle_queue_sends_nothing() {
    let bytes_in_ten_seconds = |cluster: &mut Cluster| {
        cluster.world.network.lock().stream_bytes = 0;
        cluster.run_for(secs(10));
        cluster.world.network.lock().stream_bytes
    };
    let mut without = site(6, 3, |mut config| {
        config.cluster.shards = SHARDS;
        Node::builder(config)
    });
    without.settle();
    let (mut with, _) = working(6, |spec| spec);
    with.enqueue_many(12, Chore::Sleep(1));
    with.with_chores(async |it| it.enqueue(&Chore::Fail).after(secs(3600)).await.unwrap());
    with.run_for(secs(2));
    let without = bytes_in_ten_seconds(&mut without);
    let with = bytes_in_ten_seconds(&mut with);
    println!("{with} bytes with a queue, {without} without");
    // The shards write their clocks until the jobs' request keys have expired.
    assert!(with < without + without / 20, "{with} bytes, and {without} without a queue");
}

#[test]
fn only_a_node_with_the_capability_runs_the_jobs_even_if_it_is_cut_from_their_shard() {
    let (mut cluster, log) = idle(7, SHARDS, |spec| spec.requires("gpu"));
    let shared = log.clone();
    let refused = cluster.on(0, async move |node| shared.work(node, 1).await);
    assert!(matches!(refused, Err(Error::LacksCapability { .. })), "{refused:?}");
    cluster.employ(1, &log);
    cluster.pin("any", 0);
    cluster.settle();
    cluster.cut(0, 1);
    cluster.run_for(secs(4));
    assert_eq!(cluster.leader_of("any"), 0);
    cluster.enqueue_many(12, Chore::Sleep(10));
    assert_eq!(cluster.work_off().finished, 12);
    assert!(log.runs().iter().all(|run| run.node == 1));
}

#[test]
fn a_pause_holds_jobs_back_and_outlives_the_leaders() {
    let (mut cluster, log) = working(8, |spec| spec);
    cluster.with_chores(async |queue| queue.pause().await.unwrap());
    cluster.enqueue_many(12, Chore::Sleep(10));
    (0..3).for_each(|node| cluster.restart(node));
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
    let status = cluster.queue_status();
    assert_eq!((status.ready, status.is_paused, log.runs().len()), (12, true, 0));
    cluster.with_chores(async |queue| queue.resume().await.unwrap());
    assert_eq!(cluster.work_off().finished, 12);
}

#[test]
fn a_backup_keeps_ready_delayed_running_and_dead_jobs() {
    let (mut cluster, log) = working(9, |spec| spec);
    let dead = cluster.enqueue(Chore::FailForGood);
    let mut jobs = cluster.enqueue_many(10, Chore::Sleep(2000));
    let delayed = async |it: Queue<Chore>| it.enqueue(&Chore::Sleep(1)).after(secs(3)).await;
    jobs.insert(cluster.with_chores(delayed).unwrap());
    cluster.await_run(&log, 7);
    let status = cluster.queue_status();
    assert_eq!([status.ready, status.delayed, status.running, status.dead], [4, 1, 6, 1]);
    let archive = cluster.on(0, async |node| {
        let mut backup = node.backup().await.unwrap();
        let mut bytes = Vec::new();
        while let Some(chunk) = backup.chunk().await.unwrap() {
            bytes.extend(chunk);
        }
        bytes
    });

    let mut restored = site(10, 1, hosting(64, |spec| spec));
    let log = Log::default();
    let mut config = Config::default();
    (config.node.name, config.node.listen) = (name(0), crate::sim::world::address(0));
    let contents = crate::shard::archive::verify("file", &archive[..]).unwrap();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let env = crate::sim::SimEnv::new(1);
        let store = restored.disk(0).open(&env);
        let sources = [("file".into(), &contents, &archive[..])];
        crate::backup::fill(&*store, &env, &config, sources.into()).await.unwrap();
        store.close().await;
    });
    restored.settle();
    restored.employ(0, &log);
    assert_eq!((restored.work_off().finished, log.succeeded()), (11, jobs));
    assert_eq!(restored.dead_jobs()[0].id, dead);
}
