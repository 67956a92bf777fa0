//! The rule that sizes pools, stages and resource pools.

use super::{
    queue::{Load, Queue, Rate},
    *,
};
use crate::architect::sizing::{QueueSample, ServerKind, SizingRule};

fn story(bench: &Bench<SizingRule>) -> String {
    bench.log.all().iter().map(|it| format!("\n{}: {it}", it.outcome)).collect()
}

fn changes(sizes: &[usize]) -> usize {
    sizes.windows(2).filter(|pair| pair[0] != pair[1]).count()
}

#[tokio::test]
async fn callers_that_wait_are_met_within_seconds_as_predicted_and_the_workers_go_after() {
    let mut queue = Queue::new(1, Load::Closed(128), millis(20));
    let mut bench = Bench::new();
    queue.run(&mut bench, 30);
    assert!(queue.p95(2..3) < 200.0 && queue.p95(20..30) < 35.0, "{}", story(&bench));
    for decision in bench.log.all() {
        let error =
            decision.observed["jobs_per_second"] / decision.predicted["jobs_per_second"] - 1.0;
        assert!(decision.outcome == Outcome::Verified && error.abs() < 0.25, "{}", story(&bench));
    }
    assert_eq!(changes(&queue.run(&mut bench, 60)), 0, "{}", story(&bench));

    queue.load = Load::Closed(0);
    let sizes = queue.run(&mut bench, 50);
    assert!(sizes[76] >= 128 && queue.size == 2, "{}", story(&bench));
}

#[tokio::test]
async fn one_sample_is_no_evidence() {
    let mut queue = Queue::new(1, Load::Closed(1), millis(1));
    let mut bench = Bench::new();
    queue.run(&mut bench, 5);
    let burst = QueueSample { queued: 500, ..queue.tick() };
    assert!(bench.step(millis(250), &burst).is_empty());
    assert_eq!(changes(&queue.run(&mut bench, 1)), 0, "{}", story(&bench));
}

#[tokio::test]
async fn a_rising_load_gets_workers_before_anything_waits_long() {
    let load = Load::Open(|time| (100.0 + 15.0 * (time - 20.0).max(0.0)).min(1000.0), 1000.0);
    let mut queue = Queue::new(1, load, millis(50));
    let mut bench = Bench::new();
    queue.run(&mut bench, 90);
    let worst = (15..90).map(|second| queue.p95(second..second + 1)).fold(0.0, f64::max);
    assert!(worst < 200.0 && story(&bench).contains("and rising"), "{worst} {}", story(&bench));
}

#[tokio::test]
async fn under_a_steady_load_the_size_settles() {
    let loads: [(Rate, _); 4] =
        [(|_| 100.0, 20), (|_| 200.0, 80), (|_| 30.0, 150), (|_| 20.0, 1000)];
    let mut all = 0;
    for (seed, (rate, service)) in (0..5).flat_map(|seed| loads.map(|load| (seed, load))) {
        let mut queue = Queue::new(seed, Load::Open(rate, rate(0.0)), millis(service));
        let mut bench = Bench::new();
        queue.run(&mut bench, 600);
        let sizes = queue.run(&mut bench, 600);
        // Chance can still bring one burst that is worth a step up, and the steps back.
        assert!(changes(&sizes) <= 3, "{service} ms, seed {seed}: {}", story(&bench));
        all += changes(&sizes);
    }
    println!("{all} changes in 200 minutes");
    assert!(all <= 10);
}

#[tokio::test]
async fn jobs_that_compute_get_no_more_workers_than_help_and_the_log_says_so_once() {
    for schedulers in [2, 8] {
        let mut queue = Queue::new(1, Load::Closed(96), millis(5));
        let mut bench = Bench::new();
        queue.schedulers = Some(schedulers);
        let sizes = queue.run(&mut bench, 60);
        assert!(
            sizes[8..].iter().all(|size| (schedulers..=2 * schedulers).contains(size)),
            "{}",
            story(&bench)
        );
        let rejected = bench.log.all().iter().filter(|it| it.outcome == Outcome::Rejected).count();
        assert_eq!(rejected, 1, "{}", story(&bench));
        bench.said(Outcome::Rejected, "already fills all");
    }
}

#[tokio::test]
async fn growth_against_a_downstream_limit_is_reverted_and_tried_ever_more_seldom() {
    for seed in 0..10 {
        let mut queue = Queue::new(seed, Load::Closed(96), millis(20));
        let mut bench = Bench::new();
        queue.limit_downstream(4);
        queue.run(&mut bench, 30);
        let sizes = queue.run(&mut bench, 300);
        assert!(sizes.iter().all(|size| (4..=8).contains(size)), "{}", story(&bench));
        assert!(changes(&sizes) <= 6, "{}", story(&bench));
        bench.said(Outcome::Reverted, "something else limits them");

        // Other jobs are not held back by what these showed.
        queue.limit_downstream(0);
        queue.service *= 3;
        queue.run(&mut bench, 6);
        assert!(queue.size >= 56, "{}", story(&bench));
    }
}

#[tokio::test]
async fn a_load_that_falls_during_the_check_is_no_failure() {
    let load = Load::Open(|time| if (5.0..5.8).contains(&time) { 2000.0 } else { 50.0 }, 2000.0);
    let mut queue = Queue::new(1, load, millis(20));
    let mut bench = Bench::new();
    queue.run(&mut bench, 60);
    let outcomes = bench.outcomes();
    assert!(
        outcomes.len() >= 2 && outcomes.iter().all(|it| it.1 == Outcome::Verified),
        "{}",
        story(&bench)
    );
}

#[tokio::test]
async fn a_shrink_that_hurts_is_reverted() {
    let mut queue = Queue::new(1, Load::Open(|_| 100.0, 100.0), millis(50));
    let mut bench = Bench::<SizingRule>::new();
    queue.size = 40;
    while queue.size == 40 {
        let sample = queue.tick();
        queue.size = bench.step(millis(250), &sample).pop().map_or(40, |change| change.size);
    }
    // The same jobs a second, but in bursts.
    queue.load = Load::Open(|time| if time % 0.45 < 0.015 { 3000.0 } else { 0.0 }, 3000.0);
    queue.run(&mut bench, 3);
    assert_eq!(
        bench.outcomes()[0],
        (Action::RemoveWorkers, Outcome::Reverted),
        "{}",
        story(&bench)
    );
    assert!(queue.size >= 40, "{}", story(&bench));
}

#[tokio::test]
async fn jobs_that_come_in_bursts_get_more_workers_than_their_mean_load_needs() {
    let load = Load::Open(|time| if time % 2.0 < 0.1 { 2000.0 } else { 0.0 }, 2000.0);
    let mut queue = Queue::new(1, load, millis(50));
    let mut bench = Bench::new();
    queue.run(&mut bench, 900);
    assert!(queue.p95(300..900) < 400.0, "{} {}", queue.p95(300..900), story(&bench));
}

#[tokio::test]
async fn long_jobs_get_workers_before_the_first_has_ended() {
    let mut queue = Queue::new(1, Load::Closed(100), secs(60));
    let mut bench = Bench::new();
    queue.run(&mut bench, 10);
    assert!(queue.size >= 100 && queue.ended == 0, "{}", story(&bench));
}

#[tokio::test]
async fn a_resource_pool_over_90_percent_grows_and_at_its_maximum_a_replica_is_advised() {
    let mut queue = Queue::new(1, Load::Closed(37), millis(20));
    let mut bench = Bench::new();
    queue.kind = ServerKind::Resources;
    queue.size = 42;
    queue.max = 50;
    assert_eq!(changes(&queue.run(&mut bench, 10)), 0, "{}", story(&bench));
    queue.load = Load::Closed(39);
    queue.run(&mut bench, 10);
    assert_eq!(bench.outcomes(), [(Action::GrowResources, Outcome::Verified)], "{}", story(&bench));

    queue.load = Load::Closed(200);
    assert!(queue.run(&mut bench, 10).iter().all(|&size| size <= 50));
    let last: Vec<_> = bench
        .log
        .all()
        .into_iter()
        .filter(|it| it.is_current)
        .map(|it| (it.action, it.outcome))
        .collect();
    assert_eq!(
        last,
        [(Action::GrowResources, Outcome::Rejected), (Action::AdviseReplica, Outcome::Recommended)]
    );
}

#[tokio::test]
async fn growth_that_makes_a_resource_pool_sick_is_undone_and_held_back() {
    let mut queue = Queue::new(1, Load::Closed(128), millis(20));
    let mut bench = Bench::<SizingRule>::new();
    queue.kind = ServerKind::Resources;
    let grown = (0..40).find_map(|_| bench.step(millis(250), &queue.tick()).pop());
    queue.size = grown.unwrap().size;
    let sick = QueueSample { is_sick: true, ..queue.tick() };
    queue.size = bench.step(millis(250), &sick).pop().unwrap().size;
    assert_eq!(queue.size, 2);
    bench.said(Outcome::Reverted, "health check");
    assert!(queue.run(&mut bench, 30).iter().all(|&size| size == 2), "{}", story(&bench));
}
