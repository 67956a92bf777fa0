//! The rules about the cluster, at their default thresholds.

use super::*;
use crate::{
    architect::{
        cluster::{
            leads::LeadsRule,
            lost_nodes::LostNodesRule,
            node_count::{NodeChange, NodeCountRule},
            read_replicas::ReadReplicasRule,
            region::RegionRule,
            roster_change::RosterChange,
            sample::{ClusterSample, ShardSample},
            wedged_nodes::WedgedNodesRule,
        },
        node_load::NodeLoad,
    },
    ids::{NodeName, ShardId},
    placement::Site,
};

pub(super) fn name(name: &str) -> NodeName {
    name.parse().unwrap()
}

/// Nodes a, b, c and so on, with one scheduler and a zone each. Each leads shards with so much
/// work, and the first three have all replicas.
pub(super) fn cluster(work: &[&[u32]]) -> ClusterSample {
    let names: Vec<_> = ('a'..).take(work.len()).map(|it| name(&it.to_string())).collect();
    let mut now = ClusterSample { replicas: 3, nodes_min: 3, ..ClusterSample::default() };
    for (node, shards) in names.iter().zip(work) {
        let hot = (now.shards.len() as u16..)
            .map(ShardId)
            .zip(shards.iter().copied())
            .filter(|it| it.1 > 0)
            .collect();
        let work = shards.iter().sum();
        now.nodes.insert(
            node.clone(),
            NodeLoad { schedulers: 1, work, is_pressed: work >= 85, hot, ..NodeLoad::default() },
        );
        now.shards.extend(
            shards
                .iter()
                .map(|_| ShardSample { leader: Some(node.clone()), voters: names[..3].into() }),
        );
        now.sites.push(Site { name: node.clone(), zone: Some(node.to_string()), region: None });
        now.members.insert(node.clone());
    }
    now
}

pub(super) fn node<'a>(now: &'a mut ClusterSample, node: &str) -> &'a mut NodeLoad {
    now.nodes.get_mut(&name(node)).unwrap()
}

pub(super) fn lose(now: &mut ClusterSample, node: &str) {
    now.nodes.remove(&name(node));
    now.gone.insert(name(node));
}

fn pin(shard: u16, to: &str) -> RosterChange {
    RosterChange::Pin(ShardId(shard), Some(name(to)))
}

#[tokio::test]
async fn the_lead_that_evens_things_most_moves_soon_under_pressure_and_later_without() {
    let mut bench = Bench::<LeadsRule>::new();
    assert_eq!(bench.acts_after(5, &cluster(&[&[50, 30, 10], &[20], &[]])).change, pin(0, "c"));
    let mut bench = Bench::<LeadsRule>::new();
    assert_eq!(bench.acts_after(15, &cluster(&[&[30, 20, 10], &[20], &[]])).change, pin(0, "c"));
    for even_or_idle in [cluster(&[&[30, 14], &[40], &[38]]), cluster(&[&[9, 9], &[], &[]])] {
        let mut bench = Bench::<LeadsRule>::new();
        assert!(bench.hold(100, &even_or_idle).is_none() && bench.outcomes().is_empty());
    }
}

#[tokio::test]
async fn a_move_is_judged_by_the_two_nodes_shares_whatever_the_height_of_the_load() {
    for (source, target, outcome) in [(90, 90, Outcome::Verified), (45, 2, Outcome::Reverted)] {
        let mut bench = Bench::<LeadsRule>::new();
        let mut now = cluster(&[&[45, 45], &[], &[90]]);
        assert_eq!(bench.acts_after(5, &now).change, pin(0, "b"));
        now.shards[0].leader = Some(name("b"));
        node(&mut now, "a").work = source;
        node(&mut now, "b").work = target;
        let undone = bench.hold(11, &now).map(|it| it.change);
        assert_eq!(
            undone,
            (outcome == Outcome::Reverted).then_some(RosterChange::Pin(ShardId(0), None))
        );
        assert!(bench.outcomes().contains(&(Action::MoveLead, outcome)));
    }
}

#[tokio::test]
async fn a_move_keeps_quorum_memory_and_the_budget() {
    let dangers: [(fn(&mut ClusterSample), _); 4] = [
        (|now| now.shards.iter_mut().for_each(|it| it.voters.truncate(2)), "only 1 of 2 voters"),
        (|_| (), ""),
        (|now| node(now, "d").memory = 81, "memory in use would be 0.81"),
        (|now| now.moves = 12, "budget of 12 moves"),
    ];
    for (endanger, words) in dangers {
        let mut now = cluster(&[&[45, 45], &[], &[90], &[]]);
        lose(&mut now, "b");
        endanger(&mut now);
        let mut bench = Bench::<LeadsRule>::new();
        assert_eq!(bench.hold(10, &now).is_some(), words.is_empty());
        assert!(
            bench.log.all().iter().any(|it| it.to_string().contains(words)),
            "{:#?}",
            bench.log.all()
        );
    }
}

#[tokio::test]
async fn a_key_too_hot_to_split_is_named_once_and_not_chased() {
    let mut bench = Bench::<LeadsRule>::new();
    let mut now = cluster(&[&[97, 1], &[], &[]]);
    node(&mut now, "a").hot_key = Some(("room/7".into(), 97));
    assert!(bench.hold(1000, &now).is_none());
    assert_eq!(
        bench.outcomes(),
        [(Action::NameHotKey, Outcome::Recommended), (Action::MoveLead, Outcome::Rejected)]
    );
    assert_eq!(bench.log.all()[0].target, "room/7");
}

#[tokio::test]
async fn a_lead_returns_only_when_its_shard_has_gone_quiet() {
    let pinned = |work| ClusterSample {
        pins: [(ShardId(0), name("b"))].into(),
        ..cluster(&[&[], &[work], &[]])
    };
    assert!(Bench::<LeadsRule>::new().hold(400, &pinned(10)).is_none());
    assert_eq!(
        Bench::<LeadsRule>::new().acts_after(300, &pinned(0)).change,
        RosterChange::Pin(ShardId(0), None)
    );
}

#[tokio::test]
async fn a_return_that_does_not_take_effect_is_not_verified() {
    let now =
        ClusterSample { pins: [(ShardId(0), name("b"))].into(), ..cluster(&[&[], &[0], &[]]) };
    let mut bench = Bench::<LeadsRule>::new();
    bench.acts_after(300, &now);
    assert!(bench.hold(121, &now).is_none());
    bench.said(Outcome::Reverted, "did not return");
}

#[tokio::test]
async fn over_500_000_actors_are_distributed_and_when_all_have_so_many_a_node_is_wanted() {
    let mut now = cluster(&[&[0, 0], &[0], &[0]]);
    node(&mut now, "a").full = vec![(ShardId(0), 300_000), (ShardId(1), 200_000)];
    node(&mut now, "a").actors = 500_000;
    node(&mut now, "b").actors = 100_000;
    assert!(Bench::<LeadsRule>::new().hold(60, &now).is_none());
    node(&mut now, "a").actors = 505_000;
    assert_eq!(Bench::<LeadsRule>::new().acts_after(5, &now).change, pin(0, "c"));

    now.nodes.values_mut().for_each(|it| it.actors = 700_000);
    let mut bench = Bench::<NodeCountRule>::new();
    assert!(bench.hold(302, &now).is_none());
    bench.said(Outcome::Recommended, "mean actors to go from 700000 to 525000");
    assert_eq!(bench.runner.rule.desired(&now, &Config::default()), 6);
    assert_eq!(bench.log.approve(1), Err(crate::architect::ApprovalError::Advice));
}

pub(super) fn provisioned(work: &[&[u32]]) -> ClusterSample {
    let now = cluster(work);
    ClusterSample { removable: Some(now.members.clone()), ordered: Some(name("d")), ..now }
}

#[tokio::test]
async fn a_saturated_cluster_gets_a_node_and_gives_it_back_if_that_takes_no_load() {
    for (after, is_kept) in [
        (provisioned(&[&[90], &[90], &[90], &[80]]), true),
        (provisioned(&[&[90], &[90], &[90], &[0]]), false),
    ] {
        let mut bench = Bench::<NodeCountRule>::new();
        assert!(matches!(
            bench.acts_after(300, &provisioned(&[&[90], &[90], &[90]])),
            NodeChange::Add { .. }
        ));
        assert_eq!(bench.hold(62, &after), (!is_kept).then(|| NodeChange::Remove(name("d"))));
        assert_eq!(
            bench.last().outcome,
            if is_kept { Outcome::Verified } else { Outcome::Reverted }
        );
    }
    let mut bench = Bench::<NodeCountRule>::new();
    assert!(bench.hold(400, &provisioned(&[&[90], &[10], &[10]])).is_none());
    bench.said(Outcome::Rejected, "too little");
}

#[tokio::test]
async fn a_provisioner_that_fails_is_quoted_and_not_asked_again_at_once() {
    let mut bench = Bench::<NodeCountRule>::new();
    let mut now = provisioned(&[&[90], &[90], &[90]]);
    bench.acts_after(300, &now);
    now.provision_error = Some("no quota".into());
    assert_eq!((bench.hold(1, &now), bench.hold(290, &now)), (Some(NodeChange::Abandon), None));
    bench.said(Outcome::Reverted, "no node joined: no quota");
}

#[tokio::test]
async fn latency_over_200_ms_for_five_minutes_scales_out_if_load_is_its_cause() {
    let slow = |p95_ms, has_full_pool| {
        let mut now = provisioned(&[&[25], &[25], &[25]]);
        node(&mut now, "b").p95_ms = p95_ms;
        node(&mut now, "b").has_full_pool = has_full_pool;
        now
    };
    assert!(Bench::<NodeCountRule>::new().hold(400, &slow(200, true)).is_none());
    assert!(matches!(
        Bench::<NodeCountRule>::new().acts_after(300, &slow(201, true)),
        NodeChange::Add { .. }
    ));
    let mut bench = Bench::<NodeCountRule>::new();
    assert!(bench.hold(400, &slow(900, false)).is_none());
    bench.said(Outcome::Rejected, "p95 ms");
}

#[tokio::test]
async fn a_node_that_needs_memory_gets_another_without_the_long_wait() {
    let mut now = provisioned(&[&[0], &[0], &[0]]);
    node(&mut now, "a").memory = 90;
    node(&mut now, "a").needs_memory = true;
    assert!(matches!(Bench::<NodeCountRule>::new().acts_after(5, &now), NodeChange::Add { .. }));
}

#[tokio::test]
async fn an_idle_cluster_gives_back_a_node_but_keeps_its_replicas_zones_and_room() {
    let idle = || provisioned(&[&[5], &[5], &[5], &[5]]);
    let mut bench = Bench::<NodeCountRule>::new();
    assert_eq!(bench.acts_after(300, &idle()), NodeChange::Remove(name("d")));
    assert!(bench.hold(1000, &provisioned(&[&[5], &[5], &[5]])).is_none());
    assert_eq!(bench.outcomes(), [(Action::RemoveNode, Outcome::Verified)]);

    let dangers: [(fn(&mut ClusterSample), _); 3] = [
        (
            |now| (now.sites[1].zone, now.removable) = (Some("a".into()), Some([name("d")].into())),
            "zone",
        ),
        (|now| now.nodes.values_mut().for_each(|it| it.memory = 50), "memory"),
        (|now| _ = now.members.insert(name("e")), "down or leaving"),
    ];
    for (endanger, words) in dangers {
        let mut bench = Bench::<NodeCountRule>::new();
        let mut now = idle();
        endanger(&mut now);
        assert!(bench.hold(400, &now).is_none());
        bench.said(Outcome::Rejected, words);
        assert_eq!(bench.runner.rule.desired(&now, &Config::default()), 4);
    }
}

#[tokio::test]
async fn a_node_is_replaced_when_it_has_stayed_gone_and_another_can_take_its_replicas() {
    let whole = cluster(&[&[0], &[0], &[0]]);
    let mut bench = Bench::<LostNodesRule>::new();
    let mut small = whole.clone();
    let mut large = cluster(&[&[0], &[0], &[0], &[]]);
    [&mut small, &mut large].into_iter().for_each(|now| lose(now, "c"));
    assert!(bench.hold(50, &large).or(bench.hold(1, &whole)).or(bench.hold(59, &large)).is_none());
    assert!(bench.hold(100, &small).is_none());
    assert_eq!(bench.hold(1, &large), Some(RosterChange::Retire(name("c"))));
    assert_eq!(
        bench.outcomes(),
        [Outcome::Rejected, Outcome::Pending].map(|it| (Action::ReplaceNode, it))
    );
}

#[tokio::test]
async fn a_message_that_wedges_every_node_is_not_passed_round() {
    let mut bench = Bench::<WedgedNodesRule>::new();
    let mut now = cluster(&[&[0], &[0], &[0]]);
    node(&mut now, "a").wedged_seconds = 9;
    assert_eq!(bench.hold(1, &now), None);
    node(&mut now, "a").wedged_seconds = 10;
    assert_eq!(bench.hold(1, &now), Some(RosterChange::Shun(name("a"), true)));
    now.shunned.insert(name("a"));
    node(&mut now, "b").wedged_seconds = 10;
    assert_eq!(bench.hold(60, &now), None);
    bench.said(Outcome::Rejected, "nodes that still run would be 1");
}

#[tokio::test]
async fn a_preferred_region_without_nodes_is_refused() {
    let mut bench =
        Bench::<RegionRule>::with(|config| config.preferred_region = Some("mars".into()));
    assert_eq!(bench.hold(60, &cluster(&[&[0], &[0], &[0]])), None);
    bench.said(Outcome::Rejected, "its live nodes would be 0");
}

#[tokio::test]
async fn the_end_of_a_preference_is_verified_only_when_the_roster_shows_it() {
    let with = |region: Option<&str>| ClusterSample {
        lead_region: region.map(String::from),
        ..cluster(&[&[0], &[0], &[0]])
    };
    for (after, outcome) in [(None, Outcome::Verified), (Some("near"), Outcome::Reverted)] {
        let mut bench = Bench::<RegionRule>::new();
        assert_eq!(bench.acts_after(5, &with(Some("near"))), RosterChange::Region(None));
        assert_eq!(bench.hold(121, &with(after)), None);
        assert_eq!(bench.outcomes(), [(Action::PreferRegion, outcome)]);
    }
}

#[tokio::test]
async fn a_read_replica_that_takes_no_reads_is_removed_again() {
    let mut bench = Bench::<ReadReplicasRule>::new();
    let mut now = cluster(&[&[0], &[], &[], &[]]);
    node(&mut now, "d").reads = vec![(ShardId(0), 99, 99)];
    assert_eq!(bench.hold(60, &now), None);
    node(&mut now, "d").reads = vec![(ShardId(0), 100, 100)];
    assert_eq!(bench.acts_after(5, &now), RosterChange::Reader(ShardId(0), name("d"), true));
    now.readers.insert((ShardId(0), name("d")));
    assert_eq!(bench.acts_after(119, &now), RosterChange::Reader(ShardId(0), name("d"), false));
}
