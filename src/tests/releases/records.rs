//! The record of what is in use, and the nodes that it keeps out.

use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::*;
use crate::{
    backup::{dump, fill},
    jobs::{Attempt, JobError, QueueSpec},
    shard::archive::verify,
    tests::life_cycle::offline,
};

fn upgraded(seed: u64, nodes: usize) -> Fleet {
    let mut fleet = Fleet::new(seed, nodes, first);
    (0..nodes).for_each(|node| fleet.launch(node, with_coupons));
    fleet.wait("all run", |cluster| cluster.running().len() == nodes);
    fleet.settle();
    fleet.run_for(secs(1));
    fleet
}

fn control_voters(fleet: &mut Fleet) -> Vec<usize> {
    fleet.on(0, async |node| {
        node.shards().directory().claim(ShardId::CONTROL).unwrap().voters().map(number).collect()
    })
}

#[test]
fn an_old_release_is_refused_by_its_disk_or_else_by_the_cluster() {
    let mut fleet = upgraded(1, 3);
    fleet.crash(2);
    assert_eq!(
        fleet.add_to(0, "coupon", "a", 0).or_else(|_| fleet.add_to(0, "coupon", "a", 0)),
        Ok(0)
    );
    fleet.shutdown(1);
    fleet.isolate(1);
    fleet.launch(1, first);
    fleet.assert_refused(1, "entity:coupon");
    fleet.heal();
    fleet.launch(1, with_coupons);

    // Its disk knows nothing of the use.
    fleet.launch(2, first);
    fleet.assert_refused(2, "entity:coupon");
    fleet.install(3, first);
    let newcomer = fleet.add();
    fleet.assert_refused(newcomer, "entity:coupon");
    let members = fleet.on(0, async |node| node.shards().roster().unwrap().members.len());
    assert_eq!(members, 3);
}

async fn count_mail(node: Node, runs: Arc<AtomicUsize>) {
    let handler = move |_: u64, _: Attempt| {
        runs.fetch_add(1, Relaxed);
        std::future::ready(Ok::<(), JobError>(()))
    };
    node.queue::<u64>("mail").unwrap().work(handler).await.unwrap();
}

#[test]
fn an_old_node_that_is_new_or_was_removed_runs_no_job_before_it_is_refused() {
    let old: Release = |node| node.queue(QueueSpec::<u64>::new("mail"));
    let new: Release = |node| node.queue(QueueSpec::<u64>::new("mail").version(2));
    for was_member in [false, true] {
        let mut fleet = Fleet::new(7, 3 + usize::from(was_member), old);
        fleet.roll(0..3, new);
        if was_member {
            fleet.crash(3);
            fleet.run_for(secs(10));
            fleet.on(0, async |node| {
                node.drain(&name(3)).await.unwrap().finished().await.unwrap();
            });
            fleet.run_for(secs(1));
        }
        fleet.on(0, async |node| {
            for job in 0..12u64 {
                node.queue::<u64>("mail").unwrap().enqueue(&job).await.unwrap();
            }
        });

        // So the old node does not learn what is in use, while the leaders see it live.
        (0..3).for_each(|node| fleet.on(node, async |node| node.shards().ignore_roster_requests()));
        match was_member {
            true => fleet.restart(3),
            false => _ = fleet.add(),
        }
        let runs = Arc::new(AtomicUsize::new(0));
        let counted = runs.clone();
        fleet.spawn(3, async move |node| count_mail(node, counted).await);
        let end = fleet.now() + secs(5);
        while fleet.now() < end {
            fleet.world.step();
        }
        assert_eq!(runs.load(Relaxed), 0);

        fleet.restart(0);
        match was_member {
            true => fleet.wait("the removed node stops", |it| !it.running().contains(&3)),
            false => fleet.assert_refused(3, "version 2 of queue:mail (it reads up to 1)"),
        }
        assert_eq!(runs.load(Relaxed), 0);
        let counted = runs.clone();
        fleet.on(0, async move |node| count_mail(node, counted).await);
        fleet.wait("a new node runs them all", |_| runs.load(Relaxed) == 12);
    }
}

#[test]
fn a_member_that_is_down_holds_up_a_first_use_until_it_is_removed() {
    let mut fleet = Fleet::new(2, 4, first);
    fleet.roll(0..3, with_coupons);
    fleet.crash(3);
    fleet.run_for(secs(10));
    assert_eq!(fleet.add_to(0, "coupon", "a", 1), Err(lacked("entity:coupon", "d")));
    fleet.on(0, async |node| node.drain(&name(3)).await.unwrap().finished().await.unwrap());
    fleet.run_for(millis(500));
    assert_eq!(fleet.add_to(0, "coupon", "a", 1), Ok(1));
}

/// Either the old node is in and the type is not used, or the type is used and the node is out.
#[test]
fn a_first_use_races_with_an_old_node_that_restarts_or_joins() {
    for is_new in [false, true] {
        let mut outcomes = std::collections::BTreeSet::new();
        for (seed, lead) in (0..).zip([0, 300, 2000]) {
            let mut fleet = upgraded(seed, 3);
            let control = |node: Node| node.shards().directory().claim(ShardId::CONTROL).unwrap();
            let caller = fleet.on(0, async move |node| number(&control(node).leader));
            let key = fleet.led_by(caller, "a");
            let old = if is_new { 3 } else { (caller + 1) % 3 };
            fleet.install(old, first);
            match is_new {
                true => _ = fleet.add(),
                false => fleet.restart(old),
            }
            let work = async move |node: Node| {
                tokio::time::sleep(millis(lead)).await;
                call(&node, ("coupon", key), "add", 1).await
            };
            let added = fleet.spawn(caller, work);
            let mut refusal = None;
            let mut has_led = false;
            for _ in 0..4000 {
                fleet.world.step();
                let host = &mut fleet.world.hosts[old];
                let leads =
                    |node: &Node| (0..6).any(|it| node.shards().serving(ShardId(it)).is_some());
                has_led |= host.peek(leads) == Some(true);
                refusal = refusal.or(host.outcome.take());
            }
            let added = fleet.join(added);
            let in_use = fleet.in_use("entity:coupon");
            match refusal {
                Some(refusal) => {
                    assert!(matches!(refusal, Err(Error::Refused(_))), "{refusal:?}");
                    assert!(in_use.is_some() && !has_led);
                }
                None => assert!(in_use.is_none() && added.is_err(), "{added:?}"),
            }
            outcomes.insert(in_use.is_some());
        }
        assert_eq!(outcomes.len(), 2, "each side must win once");
    }
}

#[test]
fn without_a_control_leader_known_types_are_served_but_not_by_a_node_that_has_gone_back() {
    let mut fleet = upgraded(3, 5);
    let voters = control_voters(&mut fleet);
    let others: Vec<_> = (0..5).filter(|node| !voters.contains(node)).collect();
    let same = others[0];
    let back = others[1];
    let replicas = |fleet: &mut Fleet, key| {
        let shard = fleet.shard_of(key);
        fleet.status(0).shards[shard.index()].replicas.iter().map(number).collect::<Vec<_>>()
    };
    let has_both =
        |key: &&'static str| others.iter().all(|it| replicas(&mut fleet, key).contains(it));
    let key = KEYS.into_iter().find(has_both).expect("some shard is on both nodes without a vote");
    voters.iter().for_each(|node| fleet.crash(*node));
    fleet.restart(same);
    fleet.launch(back, first);
    fleet.run_for(secs(8));

    assert_eq!(fleet.add_to(back, "number", key, 1), Ok(1));
    let shard = fleet.shard_of(key);
    assert!(fleet.on(same, async move |node| node.shards().serving(shard).is_some()));
    let unready = fleet.on(back, async |node| node.ready(Duration::ZERO).await.unwrap_err());
    assert!(unready.to_string().contains("reads less than its last one"), "{unready}");
    let waited = fleet.add_to(same, "coupon", key, 1).unwrap_err().to_string();
    assert!(waited.contains("the first use of entity:coupon must be recorded"), "{waited}");

    voters.iter().for_each(|node| fleet.restart(*node));
    fleet.wait("all run", |cluster| cluster.running().len() == 5);
    fleet.settle();
}

#[test]
fn a_type_can_be_dropped_and_then_forgotten_and_its_data_stays() {
    let mut fleet = Fleet::new(4, 3, with_coupons);
    assert_eq!(fleet.add_to(0, "coupon", "a", 7), Ok(7));
    fleet.shutdown(0);
    fleet.launch(0, first);
    fleet.assert_refused(0, "entity:coupon");

    let dropping: Release = |node| first(node).dropped("entity:coupon");
    fleet.launch(0, dropping);
    fleet.roll([1], dropping);
    assert_eq!(fleet.in_use("entity:coupon"), Some(1));
    fleet.roll([2], dropping);
    assert_eq!((fleet.format("entity:coupon"), fleet.format("command:coupon/add")), (None, None));
    fleet.roll([0], first);
    fleet.roll(0..3, with_coupons);
    assert_eq!(fleet.add_to(0, "coupon", "a", 1), Ok(8));
}

#[test]
fn backups_and_dumps_keep_the_record() {
    let mut fleet = upgraded(5, 3);
    assert_eq!(fleet.add_to(0, "coupon", "a", 7), Ok(7));
    let backup = fleet.on(1, async |node| {
        let mut backup = node.backup().await.unwrap();
        let mut bytes = Vec::new();
        while let Some(chunk) = backup.chunk().await.unwrap() {
            bytes.extend(chunk);
        }
        bytes
    });
    fleet.shutdown(2);
    let dumped = offline(&fleet.disk(2), 0, async |store, env| {
        let mut bytes = Vec::new();
        dump(store, env, Path::new("folder"), &mut bytes).map(|()| bytes).unwrap()
    });
    for archive in [backup, dumped] {
        let mut restored = Fleet::new(6, 1, first);
        restored.wipe(0);
        let mut config = Config::default();
        let contents = verify("file", &archive[..]).unwrap();
        (config.node.name, config.node.listen) = (name(0), ([192, 168, 0, 1], 7101).into());
        offline(&restored.disk(0), 99, async |store, env| {
            fill(store, env, &config, vec![("file".into(), &contents, &archive[..])]).await.unwrap()
        });
        restored.restart(0);
        restored.assert_refused(0, "entity:coupon");
        restored.launch(0, with_coupons);
        restored.settle();
        assert_eq!(restored.add_to(0, "coupon", "a", 1), Ok(8));
    }
}

#[test]
fn no_backup_is_taken_while_a_leader_does_not_say_what_is_in_use() {
    let mut fleet = Fleet::new(8, 3, first);
    fleet.led_by(1, "a");
    fleet.on(1, async |node| node.shards().ignore_roster_requests());
    let refusal = fleet.on(0, async |node| node.backup().await.map(drop).unwrap_err().to_string());
    assert!(refusal.contains("node b did not say which formats are in use"), "{refusal}");

    fleet.roll([1], first);
    assert!(fleet.on(0, async |node| node.backup().await.is_ok()));
}
