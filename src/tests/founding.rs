//! One cluster is founded, once, whatever happens meanwhile.

use super::*;
use crate::Error;

fn unready(cluster: &mut Cluster, node: usize) -> String {
    cluster.on(node, async |node| node.ready(Duration::ZERO).await.unwrap_err().to_string())
}

#[test]
fn a_silent_seed_blocks_founding_and_is_named() {
    let mut cluster = Cluster::empty(
        1,
        3,
        application(&Witness::default(), |config| config.cluster.bootstrap_expect = 2),
    );
    (0..3).for_each(|_| _ = cluster.add());
    cluster.crash(2);
    cluster.run_for(secs(10));
    let reason = unready(&mut cluster, 0);
    assert!(reason.contains("seed 192.168.0.3:7101 has not answered"), "{reason}");
    cluster.restart(2);
    cluster.settle();
}

#[test]
fn too_few_nodes_do_not_found() {
    let mut cluster = Cluster::empty(
        2,
        1,
        application(&Witness::default(), |config| config.cluster.bootstrap_expect = 3),
    );
    (0..2).for_each(|_| _ = cluster.add());
    cluster.run_for(secs(10));
    let reason = unready(&mut cluster, 1);
    assert!(reason.contains("2 of the 3 nodes"), "{reason}");
    cluster.add();
    cluster.settle();
}

#[test]
fn founding_survives_a_crash_or_a_wipe_at_any_step() {
    for seed in 0..18 {
        let mut cluster = Cluster::empty(seed, 3, application(&Witness::default(), |_| {}));
        for node in 0..3 {
            cluster.add();
            // Slow syncs spread the steps over the times at which a node is hit.
            cluster.disk(node).set_sync_latency(millis(150));
        }
        // The steps begin once the seeds have listened for an older cluster.
        let victim = seed as usize % 3;
        let delay = cluster.rng().u64(1500..2400);
        cluster.run_for(millis(delay));
        cluster.crash(victim);
        if seed % 2 == 0 {
            cluster.disk(victim).wipe();
        }
        (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(1)));
        cluster.restart(victim);
        cluster.wait("all run", |cluster| cluster.running().len() == 3);
        cluster.settle();
        cluster.fill_cache(0, 24);
        assert_eq!([1, 2].map(|node| cluster.cached(node, 24)), [24, 24], "seed {seed}");
    }
}

#[test]
fn a_wiped_majority_founds_no_second_cluster() {
    let (mut cluster, _) = cluster(3, 3);
    (0..3).for_each(|node| cluster.crash(node));
    for node in [0, 1] {
        cluster.disk(node).wipe();
        cluster.restart(node);
    }
    cluster.run_for(secs(10));
    assert!(unready(&mut cluster, 0).contains("has not answered"));
    cluster.restart(2);
    cluster.run_for(secs(10));
    assert!(unready(&mut cluster, 0).contains("has not been admitted"));
    assert!(
        cluster.status(2).shards.iter().all(|shard| shard.leader.is_none()),
        "a blank replica voted"
    );
}

#[test]
fn a_folder_refuses_another_name() {
    let renamed = std::rc::Rc::new(std::cell::Cell::new(false));
    let is_renamed = renamed.clone();
    let mut cluster = Cluster::new(4, 1, move |mut config| {
        if is_renamed.get() {
            config.node.name = name(9);
        }
        Node::builder(config)
    });
    cluster.shutdown(0);
    renamed.set(true);
    cluster.restart(0);
    let error = cluster.failure(0);
    assert!(
        matches!(&error, Error::Storage(cause) if cause.contains("belongs to node \"a\"")),
        "{error}"
    );
}
