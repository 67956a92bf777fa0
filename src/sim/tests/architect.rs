//! The architect, acting on a running cluster.

use futures_util::future::join_all;

use super::*;
use crate::{
    architect::{Action, Decision, Outcome},
    pool::PoolSpec,
};

fn decisions(cluster: &mut Cluster, action: Action) -> Vec<Decision> {
    let mut all = cluster.on(cluster.running()[0], async |node| node.decisions().await);
    all.retain(|decision| decision.action == action);
    all
}

#[test]
fn a_surge_multiplies_workers_and_they_go_when_it_is_over() {
    let (mut cluster, witness) = cluster(1, 1);
    let slowest = cluster.on(0, async move |node| {
        let spec = PoolSpec::new("jobs", move || Tally::new("worker", &name(0), &witness));
        let (pool, start) =
            (node.pools().spawn(spec.workers(2, 256)).await.unwrap(), tokio::time::Instant::now());
        let call = async |_| {
            let mut slowest = Duration::ZERO;
            while start.elapsed() < secs(10) {
                let sent = tokio::time::Instant::now();
                assert!(pool.ask(Misbehave::Sleep(millis(20))).await.is_ok());
                slowest =
                    if sent - start < secs(4) { slowest } else { slowest.max(sent.elapsed()) };
            }
            slowest
        };
        join_all((0..128).map(call)).await.into_iter().max().unwrap()
    });
    assert!(slowest < millis(50), "{slowest:?}");
    let grown = decisions(&mut cluster, Action::AddWorkers);
    assert!(
        grown.len() <= 4 && grown.iter().all(|it| it.outcome == Outcome::Verified),
        "{grown:?}"
    );
    assert_eq!(grown[0].evidence["mailbox_depth"], 126.0);

    cluster.run_for(secs(45));
    assert_eq!(cluster.on(0, async |node| node.cluster_pools().await)[0].workers, 2);
}

#[test]
fn a_lost_nodes_replicas_are_placed_once_there_is_a_node_for_them() {
    let (mut cluster, _) = cluster_with(2, 3, |config| config.architect.replace_after = secs(5));
    cluster.fill_cache(0, 100);
    cluster.run_for(secs(1));
    cluster.crash(2);
    cluster.run_for(secs(15));
    let rejected = decisions(&mut cluster, Action::ReplaceNode);
    assert_eq!(rejected.iter().map(|it| it.outcome).collect::<Vec<_>>(), [Outcome::Rejected]);

    cluster.add();
    cluster.wait("its replicas are placed", |cluster| {
        decisions(cluster, Action::ReplaceNode)
            .iter()
            .any(|it| it.outcome == Outcome::Verified && it.target == "c")
    });
    cluster.settle();
    cluster.crash(0);
    assert_eq!(cluster.cached(3, 100), 100);

    // The retired node may come back, and is then a new member.
    cluster.restart(0);
    cluster.restart(2);
    cluster.wait("all run", |cluster| cluster.running().len() == 4);
    cluster.settle();
    assert_eq!(cluster.cached(2, 100), 100);
}
