//! The load history that a cluster keeps, and the plans from it.
#![cfg(feature = "forecast")]

use std::time::SystemTime;

use super::*;
use crate::{
    actor::tests::{self as probe, Hold, Log},
    pool::PoolSpec,
};

/// Minutes must pass, so everything else is slow too.
fn calm_cluster() -> Cluster {
    let calm = |config: &mut Config| {
        (config.cluster.shards, config.cluster.lease) = (1, secs(5));
        config.cluster.gossip_interval = secs(1);
    };
    cluster_with(7, 3, calm).0
}

/// Keeps both workers of a pool busy, and an actor with 20 messages a second.
fn work(cluster: &mut Cluster, node: usize) {
    cluster.spawn(node, async |node| {
        let pool = PoolSpec::new("jobs", Log::default().probe("worker")).workers(2, 2);
        let jobs = node.pools().spawn(pool).await.unwrap();
        for _ in 0..2 {
            jobs.tell(Hold(secs(3600), 1)).await.unwrap();
        }
        let actor = node.actors().spawn(Log::default().spec("actor")).await.unwrap();
        let mut ticks = tokio::time::interval(millis(50));
        while actor.ask(probe::Add(1)).await.is_ok() {
            ticks.tick().await;
        }
    });
}

/// The measures of the latest hour.
fn latest(cluster: &mut Cluster, node: usize) -> BTreeMap<String, f64> {
    let text = cluster.on(node, async |node| node.load_history().await.unwrap().to_csv());
    let [head, last] = [text.lines().next(), text.lines().last()].map(|it| it.unwrap().split(','));
    head.zip(last).filter_map(|(name, value)| Some((name.into(), value.parse().ok()?))).collect()
}

#[test]
fn every_node_records_the_whole_cluster_and_one_that_is_cut_off_records_no_dip() {
    let mut cluster = calm_cluster();
    (0..3).for_each(|node| work(&mut cluster, node));
    cluster.run_for(secs(125) - cluster.now());
    for node in 0..3 {
        let hour = latest(&mut cluster, node);
        assert!((hour["pool:jobs"] - 6.0).abs() < 0.01, "{hour:?}");
        // The node's own actors may handle a few messages too.
        assert!((59.0..120.0).contains(&hour["load"]) && hour["actors"] >= 9.0, "{hour:?}");
    }
    let before = latest(&mut cluster, 2);
    cluster.isolate(2);
    cluster.run_for(secs(62));
    assert_eq!(latest(&mut cluster, 2), before);
}

#[test]
fn the_history_outlives_restarts_and_the_loss_of_the_node_that_recorded_it() {
    let mut cluster = calm_cluster();
    (0..3).for_each(|node| work(&mut cluster, node));
    // A month in which the pool, of six workers in all, grew from 2 busy ones to 5.
    cluster.on(0, async |node| {
        let now = node.actors().env().wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap();
        for hour in 0..30 * 24 {
            let time = now.as_secs() as i64 - hour * 3600;
            let busy = 5.0 - hour as f64 / 240.0;
            let sample = [("load".into(), 100.0), ("pool:jobs".into(), busy)].into();
            node.recorder().journal.add(time, &sample).await.unwrap();
        }
    });
    cluster.run_for(secs(65) - cluster.now());
    let plan = cluster.on(2, async |node| node.plan(1.0).await.unwrap());
    assert_eq!((plan.history_days, plan.nodes, plan.capacity["pool:jobs"]), (30, 3, 5.4));
    assert_eq!(plan.horizons[0].nodes.map(|nodes| nodes.expected), Some(4.0));
    let shortage = &plan.shortages[0];
    let hours = (shortage.expected_ms.unwrap() - plan.history_until_ms) / 3_600_000;
    assert!(shortage.measure == "pool:jobs" && (72..=120).contains(&hours), "{hours} {shortage:?}");

    let days = |cluster: &mut Cluster, node| {
        cluster.on(node, async |node| node.plan(1.0).await.unwrap().history_days)
    };
    cluster.wipe(0);
    (1..3).for_each(|node| cluster.shutdown(node));
    (0..3).for_each(|node| cluster.restart(node));
    assert_eq!([0, 1, 2].map(|node| days(&mut cluster, node)), [0, 30, 30]);
    cluster.run_for(secs(65));
    assert_eq!(days(&mut cluster, 0), 30);
}
