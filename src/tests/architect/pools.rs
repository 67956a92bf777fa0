//! Real pools under a node's architect, and its log.

use futures_util::future::join_all;
use tokio::sync::Semaphore;

use super::*;
use crate::{
    architect::{ApprovalError, Mode},
    pool::{self, PoolSpec},
};

/// Its jobs wait for something downstream, which has so many places.
struct Worker(Arc<Semaphore>);

#[derive(Message, Clone, Copy)]
#[rtype("()")]
enum Job {
    Wait(Duration),
    Compute(Duration),
}

impl AsyncActor for Worker {}

impl AsyncHandler<Job> for Worker {
    async fn handle(&mut self, job: Job, _: &mut Ctx<Self>) {
        let _place = self.0.acquire().await;
        match job {
            Job::Wait(span) => sleep(span).await,
            Job::Compute(span) => spend(span),
        }
    }
}

impl Cluster {
    fn hire(&mut self, on: usize, places: usize) {
        let places = Arc::new(Semaphore::new(places));
        let spec =
            PoolSpec::new("jobs", move || Async::new(Worker(places.clone()))).workers(2, 256);
        self.on(on, async |node| node.pools().spawn(spec).await.map(drop)).unwrap();
    }

    fn pool(&mut self, on: usize) -> pool::Status {
        self.on(on, async |node| node.pools().status().remove(0))
    }

    fn callers(&mut self, on: usize, count: usize, job: Job, span: Duration) {
        self.spawn(on, async move |node| {
            let end = Instant::now() + span;
            let call = async |_| {
                while Instant::now() < end {
                    assert!(jobs(&node).ask_within(job, secs(60)).await.is_ok());
                }
            };
            join_all((0..count).map(call)).await;
        });
    }

    /// The pool's size at each quarter of a second.
    fn sizes(&mut self, seconds: u64) -> Vec<usize> {
        (0..seconds * 4).map(|_| (self.run_for(millis(245)), self.pool(0).workers).1).collect()
    }
}

fn jobs(node: &Node) -> Address<Async<Worker>> {
    node.pools().lookup("jobs").unwrap()
}

#[test]
fn a_tenfold_surge_is_under_the_goal_within_five_seconds_and_the_workers_go_after() {
    let (mut cluster, _) = theatre_of(1, 1, |_| {});
    cluster.hire(0, 1000);
    let times = Arc::new(Mutex::new(Vec::new()));
    let load = |cluster: &mut Cluster, rate| {
        let times = times.clone();
        cluster.load(0, rate, async move |node, _| {
            let sent = Instant::now();
            assert!(jobs(&node).ask(Job::Wait(millis(50))).await.is_ok());
            times.lock().push(sent.elapsed());
        })
    };
    let _usual = load(&mut cluster, 30.0);
    cluster.run_for(secs(10));
    let usual = cluster.pool(0).workers;
    let surge = load(&mut cluster, 270.0);
    cluster.run_for(secs(4));
    for _ in 0..6 {
        times.lock().clear();
        cluster.run_for(secs(1));
        let mut times = times.lock().clone();
        times.sort();
        assert!(times[times.len() * 95 / 100] < millis(200), "{}", cluster.story());
    }
    drop(surge);
    cluster.run_for(secs(50));
    assert!(cluster.pool(0).workers <= usual + 1, "{}", cluster.story());
    assert!(
        cluster.decisions(Action::AddWorkers).iter().all(|it| it.outcome == Outcome::Verified),
        "{}",
        cluster.story()
    );
}

#[test]
fn flapping_scaler_a_steady_load_settles_the_size_and_a_worker_drains_before_it_goes() {
    let (mut cluster, _) = theatre_of(2, 1, |_| {});
    cluster.hire(0, 1000);
    let load = cluster.load(0, 30.0, async |node, drawn| {
        assert!(jobs(&node).ask(Job::Wait(millis(50 + (drawn * 100.0) as u64))).await.is_ok());
    });
    cluster.on(0, async |node| node.pools().resize("jobs", 100)).unwrap();
    cluster.run_for(secs(90));
    let mut sizes = cluster.sizes(100);
    sizes.dedup();
    assert!(sizes.len() <= 2 && sizes[0] <= 16, "{sizes:?} {}", cluster.story());
    drop(load);

    // These outlast the time that an actor has to stop.
    cluster.callers(0, 4, Job::Wait(secs(8)), millis(1));
    cluster.run_for(millis(500));
    cluster.on(0, async |node| node.pools().resize("jobs", 2)).unwrap();
    assert!(cluster.pool(0).retiring >= 2);
    cluster.run_for(secs(10));
    let pool = cluster.pool(0);
    assert_eq!((pool.completed, pool.panicked, pool.retiring), (pool.arrived, 0, 0));
}

#[test]
fn growth_is_rejected_for_jobs_that_compute_and_reverted_at_a_downstream_limit() {
    for (job, places, outcome) in [
        (Job::Compute(millis(10)), 1000, Outcome::Rejected),
        (Job::Wait(millis(20)), 4, Outcome::Reverted),
    ] {
        let (mut cluster, _) = theatre_of(3, 1, |_| {});
        cluster.hire(0, places);
        cluster.callers(0, 96, job, secs(60));
        cluster.run_for(secs(5));
        assert!(cluster.sizes(20).iter().all(|&size| size <= 8), "{}", cluster.story());
        cluster.decides(0, Action::AddWorkers, outcome);
    }
}

#[test]
fn a_recommendation_waits_for_approval_from_any_node_and_the_log_outlives_a_crash() {
    let (mut cluster, _) = theatre_of(4, 2, |config| config.architect.mode = Mode::Recommend);
    cluster.hire(1, 1000);
    cluster.callers(1, 50, Job::Wait(millis(100)), secs(30));
    let Decision { node, id, .. } = cluster.decides(3, Action::AddWorkers, Outcome::Recommended);
    cluster.run_for(secs(3));
    assert_eq!((cluster.pool(1).workers, &node), (2, &name(1)));

    let approve = |cluster: &mut Cluster, of, id| {
        cluster.on(0, async move |node| node.approve(&name(of), id).await)
    };
    assert!(matches!(approve(&mut cluster, 7, id), Err(ApprovalError::Unknown { .. })));
    approve(&mut cluster, 1, id).unwrap();
    let verified = cluster.decides(3, Action::AddWorkers, Outcome::Verified);
    assert_eq!((verified.id, cluster.pool(1).workers), (id, 8));

    cluster.run_for(secs(1));
    cluster.crash(1);
    cluster.restart(1);
    cluster.wait("it runs", |cluster| cluster.running().len() == 2);
    cluster.settle();
    let kept = cluster.decisions(Action::AddWorkers);
    assert_eq!(kept[0], verified);
    assert_eq!(approve(&mut cluster, 1, kept[1].id), Err(ApprovalError::Lapsed));
}
