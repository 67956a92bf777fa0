//! Plans follow their scenarios and their seeds.

use super::*;
use crate::sim::{
    names::{node_name, node_number},
    scenario::FaultKind,
};

fn plan(text: &str, seed: u64) -> RunPlan {
    RunPlan::new(&Scenario::parse("test", &format!("duration = '30s'\n{text}"), &[]).unwrap(), seed)
}

#[test]
fn names_and_numbers_of_nodes_match() {
    assert_eq!([0, 25, 26, 52].map(|node| node_name(node).to_string()), ["a", "z", "aa", "ba"]);
    assert!((0..250).all(|node| node_number(node_name(node).as_str()) == node));
}

#[test]
fn seeds_draw_every_kind_of_fault_and_only_what_a_cluster_survives() {
    let text = "[cluster]\nnodes = 5\nzones = 2\nregions = 2\n\
                [settings.cluster]\nsnapshot_rate = '64KiB'\n[random]";
    let plans: Vec<_> = (0..200).map(|seed| plan(text, seed)).collect();
    assert!(plans[7] == plan(text, 7) && plans[7] != plans[8]);
    let count = |plan: &RunPlan, kind| plan.faults.iter().filter(|it| it.kind == kind).count();
    assert!(FaultKind::ALL.iter().all(|&kind| plans.iter().any(|plan| count(plan, kind) > 0)));
    for plan in &plans {
        let losses = plan.faults.iter().filter(|it| it.kind.loses_folder());
        assert!(losses.skip(1).all(|it| it.once_ready) && plan.members().len() >= 3);
        let jumps = Vec::from_iter(plan.faults.iter().filter(|it| it.kind == FaultKind::ClockJump));
        assert!(jumps.windows(2).all(|pair| pair[0].until < pair[1].from));
        assert!(plan.edges().iter().all(|(at, ..)| at.as_millis() <= 30_000));
    }
}

#[test]
fn a_partition_cuts_both_ways_and_a_one_way_cut_does_not() {
    let links = |kind| {
        plan(&format!("[[fault]]\nat = '1s'\nkind = '{kind}'\nnodes = ['b']"), 0).faults.remove(0)
    };
    assert_eq!(links("partition").links, [(1, 0), (1, 2), (0, 1), (2, 1)]);
    assert_eq!(links("one_way").to_string(), "one_way b to a c");
    assert_eq!((links("one_way").links.len(), links("cut_link").links.len()), (2, 2));
}

#[test]
fn load_follows_its_shape_and_its_skew() {
    let load =
        |keys| plan(&format!("[[workload]]\nkind = 'room'\nrate = 100\n{keys}"), 1).operations;
    for (shape, thirds) in [
        ("", [1000, 1000, 1000]),
        ("shape = 'surge'\npeak = 400\nfrom = '10s'\nuntil = '20s'", [1000, 4000, 1000]),
        ("shape = 'ramp'\npeak = 400", [1500, 2500, 3500]),
        ("shape = 'wave'\npeak = 400", [1880, 3740, 1880]),
    ] {
        let operations = load(shape);
        for (third, expected) in (0..).zip(thirds) {
            let count = operations.iter().filter(|it| it.at.as_secs() / 10 == third).count();
            assert!(count.abs_diff(expected) < expected / 10, "{shape}: {count} for {expected}");
        }
    }
    let hottest = load("keys = 2\nskew = 2").iter().filter(|it| it.key == 0).count();
    assert!(hottest.abs_diff(2400) < 200, "{hottest}");
}
