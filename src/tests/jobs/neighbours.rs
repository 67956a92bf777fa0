//! Floods of jobs, and who suffers from them. Slow reads stand in for the cost of a call.

use futures_util::future::join_all;

use super::*;

const STEP: Duration = Duration::from_millis(20);

/// Counts the enqueues that have begun, and those that have ended.
#[derive(Clone, Default)]
struct Offers(Arc<Mutex<(usize, usize)>>);

impl Cluster {
    /// For `span`, has the nodes enqueue as many jobs as `wanted` says, whether or not the earlier
    /// calls have ended. It is given the time and the number offered so far.
    fn offer(&mut self, span: Duration, wanted: impl Fn(Duration, usize) -> usize) -> Offers {
        let offers = Offers::default();
        let began = self.now();
        while self.now() < began + span {
            let jobs = wanted(self.now() - began, offers.0.lock().0) / 3;
            for host in &self.world.hosts {
                let offers = offers.clone();
                offers.0.lock().0 += jobs;
                host.spawn(async move |node| {
                    let enqueue = async |_| {
                        let _ = chores(&node).enqueue(&Chore::Sleep(10)).await;
                        offers.0.lock().1 += 1;
                    };
                    join_all((0..jobs).map(enqueue)).await;
                });
            }
            self.run_for(STEP);
        }
        offers
    }
}

#[test]
fn workers_keep_their_pace_under_ten_times_as_many_jobs_as_they_finish() {
    let (mut cluster, log) = idle(1, SHARDS, |spec| spec.workers(32, 32));
    cluster.enqueue_many(1500, Chore::Sleep(10));
    for node in 0..3 {
        cluster.slow_reads(node, millis(1));
        cluster.employ(node, &log);
    }
    let runs = || log.runs.lock().len();
    let mut keep_up = |span| {
        let start = runs();
        cluster.offer(span, |_, offered| (runs() - start).saturating_sub(offered));
        runs() - start
    };
    keep_up(secs(1));
    let sustained = keep_up(secs(3)) / 3;
    let before = runs();

    let due = |time: Duration| sustained * 10 * time.as_millis() as usize / 1000;
    let offers = cluster.offer(secs(6), |time, offered| due(time).saturating_sub(offered));
    let flooded = (runs() - before) / 6;
    let (offered, ended) = *offers.0.lock();
    let waiting = offered - ended;
    println!("{sustained} jobs a second, and {flooded} in the flood; {waiting} of {offered} wait");
    assert!(flooded * 5 >= sustained * 4, "{flooded} of {sustained}");
    assert!(waiting < 3 * 4500, "{waiting} calls wait");
}

#[test]
fn a_flooded_queue_holds_up_no_other() {
    let mut cluster =
        site(2, 3, |config| hosting(1, |spec| spec)(config).queue(QueueSpec::<u8>::new("quiet")));
    cluster.settle();
    let leader = cluster.leader_of("any");
    cluster.slow_reads(leader, Duration::from_micros(100));
    let took = cluster.on((leader + 1) % 3, async |node| {
        let flooded = chores(&node);
        let flood = join_all((0..5000).map(|_| flooded.enqueue(&Chore::Sleep(1)).into_future()));
        let other = async {
            sleep(millis(50)).await;
            let began = tokio::time::Instant::now();
            node.queue::<u8>("quiet").unwrap().enqueue(&1).await.unwrap();
            began.elapsed()
        };
        tokio::join!(flood, other).1
    });
    assert!(took < millis(200), "{took:?}");
}
