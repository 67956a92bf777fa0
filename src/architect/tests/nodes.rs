//! What keeps the adding and removing of nodes safe.

use super::{
    cluster::{cluster, lose, name, node, provisioned},
    *,
};
use crate::architect::cluster::{
    node_count::{NodeChange, NodeCountRule},
    sample::ClusterSample,
};

fn adding() -> Bench<NodeCountRule> {
    let mut bench = Bench::<NodeCountRule>::new();
    bench.acts_after(300, &provisioned(&[&[90], &[90], &[90]]));
    bench
}

fn desired(bench: &Bench<NodeCountRule>, now: &ClusterSample) -> usize {
    bench.runner.rule.desired(now, &Config::default())
}

#[tokio::test]
async fn only_the_ordered_node_is_given_back_and_only_if_that_is_safe() {
    let dangers: [(fn(&mut ClusterSample), _); 5] = [
        (|now| now.ordered = Some(name("auto-1")), "not the node that was ordered"),
        (|now| now.removable = Some([].into()), "may not remove"),
        (|now| lose(now, "b"), "down or leaving"),
        (|now| now.sites[1].zone = Some("a".into()), "zone"),
        (|now| lose(now, "d"), "has joined, but is down"),
    ];
    for (endanger, words) in dangers {
        let mut bench = adding();
        let mut now = provisioned(&[&[90], &[90], &[90], &[0]]);
        now.is_provisioning = true;
        endanger(&mut now);
        assert_eq!(bench.hold(Config::default().provision_timeout.as_secs() + 70, &now), None);
        bench.said(Outcome::Reverted, words);
    }
}

#[tokio::test]
async fn the_desired_count_outlasts_a_crash_and_pauses_after_each_change() {
    let mut bench = Bench::<NodeCountRule>::new();
    let mut now = cluster(&[&[5], &[5], &[5], &[5], &[5]]);
    bench.hold(302, &now);
    assert_eq!(desired(&bench, &now), 4);
    now.shards[0].voters.pop();
    assert_eq!(desired(&bench, &now), 5);
    lose(&mut now, "e");
    assert_eq!(desired(&bench, &now), 5);

    let now = cluster(&[&[5], &[5], &[5], &[5]]);
    bench.hold(290, &now);
    assert_eq!(desired(&bench, &now), 4);
    bench.hold(12, &now);
    assert_eq!(desired(&bench, &now), 3);
}

#[tokio::test]
async fn a_node_for_latency_is_judged_by_latency_allowing_for_more_load() {
    let slow = |mut now: ClusterSample, p95_ms| {
        node(&mut now, "b").p95_ms = p95_ms;
        node(&mut now, "b").has_full_pool = true;
        now
    };
    for (work, p95_ms, is_kept) in [(30, 900, false), (30, 300, true), (70, 900, true)] {
        let mut bench = Bench::<NodeCountRule>::new();
        bench.acts_after(300, &slow(provisioned(&[&[40], &[40], &[40]]), 900));
        let after = slow(provisioned(&[&[work], &[work], &[work], &[work]]), p95_ms);
        assert_eq!(bench.hold(62, &after), (!is_kept).then(|| NodeChange::Remove(name("d"))));
        assert_eq!(bench.last().outcome == Outcome::Verified, is_kept);
    }
}

#[tokio::test]
async fn provisioning_by_another_architect_bars_new_ones_and_is_abandoned_if_no_node_joins() {
    let now = ClusterSample { is_provisioning: true, ..provisioned(&[&[90], &[90], &[90]]) };
    let mut bench = Bench::<NodeCountRule>::new();
    assert_eq!(bench.hold(400, &now), None);
    let (proposal, change) = NodeCountRule::inherit(&name("d"), Some(&now.members), &now);
    bench.runner.adopt(proposal, change, &bench.gate);
    let patience = Config::default().provision_timeout.as_secs();
    assert_eq!(bench.acts_after(patience - 1, &now), NodeChange::Abandon);
}

#[tokio::test]
async fn with_a_preferred_region_the_load_is_that_of_its_nodes() {
    let preferring = |mut now: ClusterSample, from: usize| {
        now.lead_region = Some("near".into());
        now.sites[from..].iter_mut().for_each(|it| it.region = Some("near".into()));
        now
    };
    let busy = preferring(provisioned(&[&[0], &[0], &[0], &[0], &[100], &[100]]), 4);
    assert!(matches!(Bench::<NodeCountRule>::new().acts_after(300, &busy), NodeChange::Add { .. }));
    let needed = preferring(provisioned(&[&[0], &[0], &[0], &[0], &[0], &[0], &[75], &[75]]), 6);
    assert_eq!(Bench::<NodeCountRule>::new().hold(400, &needed), None);
}

#[tokio::test]
async fn a_removal_that_overloads_the_rest_buys_nothing_and_holds_back_any_other() {
    let mut bench = Bench::<NodeCountRule>::with(|config| config.off = [Action::AddNode].into());
    bench.acts_after(300, &provisioned(&[&[5], &[5], &[5], &[5]]));
    assert_eq!(bench.hold(400, &provisioned(&[&[90], &[90], &[90]])), None);
    bench.said(Outcome::Reverted, "overloaded");
    assert_eq!(bench.hold(2000, &provisioned(&[&[5], &[5], &[5], &[5], &[5]])), None);
}

#[tokio::test]
async fn an_addition_is_no_longer_awaited_once_another_architect_removes_a_node() {
    let mut bench = adding();
    let mut now = provisioned(&[&[10], &[10], &[10]]);
    now.is_provisioning = true;
    assert_eq!(bench.hold(5, &now), None);
    assert!(bench.runner.has_trials());
    now.removing = Some(name("d"));
    assert_eq!(bench.hold(1, &now), None);
    bench.said(Outcome::Reverted, "another architect has since decided to remove d");
    assert!(!bench.runner.has_trials());
}
