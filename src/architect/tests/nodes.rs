//! What keeps the adding and removing of nodes safe.

use super::{
    cluster::{cluster, lose, name, node, provisioned},
    *,
};
use crate::architect::cluster::{
    Snapshot,
    nodes::{Change, Nodes},
};

fn adding() -> Bench<Nodes> {
    let mut bench = Bench::<Nodes>::new();
    bench.acts_after(300, &provisioned(&[&[90], &[90], &[90]]));
    bench
}

fn desired(bench: &Bench<Nodes>, now: &Snapshot) -> usize {
    bench.governed.rule.desired(now, &Config::default())
}

#[tokio::test]
async fn only_the_ordered_node_is_given_back_and_only_if_that_is_safe() {
    let dangers: [(fn(&mut Snapshot), _); 5] = [
        (|now| now.ordered = Some(name("auto-1")), "not the node that was ordered"),
        (|now| now.removable = Some([].into()), "may not remove"),
        (|now| lose(now, "b"), "down or leaving"),
        (|now| now.sites[1].zone = Some("a".into()), "zone"),
        (|now| lose(now, "d"), "has joined, but is down"),
    ];
    for (endanger, words) in dangers {
        let mut bench = adding();
        let mut now = provisioned(&[&[90], &[90], &[90], &[0]]);
        now.has_errand = true;
        endanger(&mut now);
        assert_eq!(bench.hold(Config::default().provision_timeout.as_secs() + 70, &now), None);
        bench.said(Outcome::Reverted, words);
    }
}

#[tokio::test]
async fn the_desired_count_outlasts_a_crash_and_pauses_after_each_change() {
    let mut bench = Bench::<Nodes>::new();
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
    let slow = |mut now: Snapshot, p95_ms| {
        (node(&mut now, "b").p95_ms, node(&mut now, "b").has_full_pool) = (p95_ms, true);
        now
    };
    for (work, p95_ms, is_kept) in [(30, 900, false), (30, 300, true), (70, 900, true)] {
        let mut bench = Bench::<Nodes>::new();
        bench.acts_after(300, &slow(provisioned(&[&[40], &[40], &[40]]), 900));
        let after = slow(provisioned(&[&[work], &[work], &[work], &[work]]), p95_ms);
        assert_eq!(bench.hold(62, &after), (!is_kept).then(|| Change::Remove(name("d"))));
        assert_eq!(bench.last().outcome == Outcome::Verified, is_kept);
    }
}

#[tokio::test]
async fn an_errand_of_another_architect_bars_new_ones_and_is_abandoned_if_no_node_joins() {
    let now = Snapshot { has_errand: true, ..provisioned(&[&[90], &[90], &[90]]) };
    let mut bench = Bench::<Nodes>::new();
    assert_eq!(bench.hold(400, &now), None);
    let inherited = Nodes::inherit(&name("d"), Some(&now.members), &now);
    bench.governed.adopt(inherited, (&mut bench.governor, bench.now));
    let patience = Config::default().provision_timeout.as_secs();
    assert_eq!(bench.acts_after(patience - 1, &now), Change::Abandon);
}

#[tokio::test]
async fn with_a_preferred_region_the_load_is_that_of_its_nodes() {
    let preferring = |mut now: Snapshot, from: usize| {
        now.lead_region = Some("near".into());
        now.sites[from..].iter_mut().for_each(|it| it.region = Some("near".into()));
        now
    };
    let busy = preferring(provisioned(&[&[0], &[0], &[0], &[0], &[100], &[100]]), 4);
    assert!(matches!(Bench::<Nodes>::new().acts_after(300, &busy), Change::Add { .. }));
    let needed = preferring(provisioned(&[&[0], &[0], &[0], &[0], &[0], &[0], &[75], &[75]]), 6);
    assert_eq!(Bench::<Nodes>::new().hold(400, &needed), None);
}

#[tokio::test]
async fn a_removal_that_overloads_the_rest_buys_nothing_and_holds_back_any_other() {
    let mut bench = Bench::<Nodes>::with(|config| config.off = [Action::AddNode].into());
    bench.acts_after(300, &provisioned(&[&[5], &[5], &[5], &[5]]));
    assert_eq!(bench.hold(400, &provisioned(&[&[90], &[90], &[90]])), None);
    bench.said(Outcome::Reverted, "overloaded");
    assert_eq!(bench.hold(2000, &provisioned(&[&[5], &[5], &[5], &[5], &[5]])), None);
}

#[tokio::test]
async fn an_addition_is_no_longer_awaited_once_another_architect_removes_a_node() {
    let mut bench = adding();
    let mut now = provisioned(&[&[10], &[10], &[10]]);
    now.has_errand = true;
    assert_eq!(bench.hold(5, &now), None);
    assert!(bench.governed.has_trials());
    now.removing = Some(name("d"));
    assert_eq!(bench.hold(1, &now), None);
    bench.said(Outcome::Reverted, "another architect has since decided to remove d");
    assert!(!bench.governed.has_trials());
}
