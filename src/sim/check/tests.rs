//! Each checker, on a history that it must refuse.

use std::time::Duration;

use serde_json::json;

use super::*;
use crate::sim::{
    history::{CallOutcome, CallOutcome::*, CallRecord, Delivery, FIRST_ASKER, Survey},
    names::node_name,
    plan::OperationKind,
};

fn call(
    operation: u64,
    kind: OperationKind,
    began: u64,
    ended: u64,
    answer: CallOutcome,
) -> CallRecord {
    let [began, ended] = [began, ended].map(Duration::from_millis);
    CallRecord { operation, via: 0, key: 0, kind, began, ended, answer }
}

fn add(operation: u64, began: u64, ended: u64, answer: CallOutcome) -> CallRecord {
    call(operation, OperationKind::Add { n: 1, repeat: false }, began, ended, answer)
}

fn get(began: u64, ended: u64, value: u64) -> CallRecord {
    call(1_000_000 + began, OperationKind::Get, began, ended, Value(value))
}

fn delivery(activation: u64, number: u64) -> Delivery {
    Delivery { at: Duration::ZERO, key: 0, activation, sender: 0, number }
}

fn healthy() -> History {
    let cache = crate::cache::Status::default();
    let nodes = ["a", "b"].map(|name| {
        json!({"name": name, "state": "up", "actors": 0, "memory_bytes": 0, "uptime_seconds": 0,
            "cache": cache})
    });
    let view = json!({"node_count": 2, "all_connected": true, "total_actors": 0,
        "total_memory_bytes": 0, "nodes": nodes,
        "shards": [{"id": 0, "leader": "a", "replicas": ["a", "b"]}]});
    let members = vec![node_name(0), node_name(1)];
    let views =
        members.iter().map(|it| (it.clone(), serde_json::from_value(view.clone()).unwrap()));
    History {
        calls: vec![add(1, 0, 10, Value(1)), add(2, 20, 30, Value(2)), get(9000, 9001, 2)],
        deliveries: vec![delivery(7, 1), delivery(7, 2), delivery(3, 4)],
        recovered: Some(Duration::from_secs(1)),
        survey: Survey { views: views.collect(), members, ..Survey::default() },
        ..History::default()
    }
}

fn failed_with(expect: &str, spoil: impl FnOnce(&mut History)) -> Vec<String> {
    let text = "duration = '1s'\nworkload = [{kind='counter', rate=1}, {kind='room', rate=1}]";
    let scenario = Scenario::parse("test", &format!("{text}\n[expect]\n{expect}"), &[]).unwrap();
    let mut history = healthy();
    spoil(&mut history);
    all(&scenario, &RunPlan::new(&scenario, 1), &history)
        .into_iter()
        .filter(|it| !it.passed)
        .map(|it| it.name)
        .collect()
}

fn failed(spoil: impl FnOnce(&mut History)) -> Vec<String> {
    failed_with("", spoil)
}

#[test]
fn a_healthy_history_passes() {
    assert_eq!(failed_with("answer_within = '10ms'", |_| {}), [""; 0]);
}

#[test]
fn a_stale_read_and_a_read_from_the_future_are_not_linearizable() {
    assert_eq!(failed(|it| it.calls.push(get(31, 32, 1))), ["linearizable"]);
    assert_eq!(failed(|it| it.calls.push(get(11, 19, 2))), ["linearizable"]);
    assert!(failed(|it| it.calls.extend([get(21, 22, 1), get(23, 24, 2)])).is_empty());
    assert_eq!(failed(|it| it.calls.extend([get(21, 22, 2), get(23, 24, 1)])), ["linearizable"]);
}

#[test]
fn a_stale_read_is_found_among_a_thousand_overlapping_calls() {
    let busy = |it: &mut History| {
        it.calls
            .extend((3..500).flat_map(|n| [add(n, 900 - n, 1000 + n, Value(n)), get(n, 999, n)]));
        it.calls[2] = get(9000, 9001, 499);
    };
    assert!(failed(busy).is_empty());
    let stale = |it: &mut History| {
        busy(it);
        it.calls.push(get(2000, 2001, 63));
    };
    assert_eq!(failed(stale), ["linearizable"]);
}

#[test]
fn a_write_of_unknown_outcome_may_count_and_a_refused_one_may_not() {
    let ends_at = |value, answer| {
        failed(|it| {
            it.calls.splice(2.., [add(3, 40, 50, answer), get(90, 91, value)]).for_each(drop)
        })
    };
    assert!(ends_at(2, Unknown).is_empty() && ends_at(3, Unknown).is_empty());
    assert_eq!(ends_at(4, Unknown), ["linearizable", "writes_once"]);
    assert_eq!(ends_at(3, Refused), ["linearizable", "writes_once"]);
}

#[test]
fn a_lost_write_and_a_doubled_one_are_caught() {
    assert_eq!(failed(|it| it.calls[2].answer = Value(1)), ["linearizable", "writes_once"]);
    assert_eq!(failed(|it| it.calls.push(add(1, 40, 50, Value(3)))), ["writes_once"]);
    assert!(failed(|it| it.calls.push(add(1, 40, 50, Value(1)))).is_empty());
}

#[test]
fn two_activations_and_messages_out_of_order_are_caught() {
    assert_eq!(failed(|it| it.deliveries.push(delivery(7, 5))), ["one_activation"]);
    assert_eq!(failed(|it| it.deliveries.push(delivery(3, 3))), ["sender_order"]);
    assert_eq!(failed(|it| it.deliveries.push(delivery(3, 4))), ["sender_order"]);
}

#[test]
fn a_cluster_that_has_not_converged_is_caught() {
    let spoils: [fn(&mut Survey); 7] = [
        |it| it.at = Duration::from_secs(61),
        |it| it.views.truncate(1),
        |it| it.members.truncate(1),
        |it| it.views[1].1.nodes[0].state = crate::cluster::NodeState::Suspect,
        |it| it.views[1].1.shards[0].leader = Some(node_name(1)),
        |it| it.views.iter_mut().for_each(|(_, view)| view.shards[0].replicas.truncate(1)),
        |it| it.ideal = Some(vec![vec![node_name(1), node_name(0)]]),
    ];
    for spoil in spoils {
        assert_eq!(failed(|it| spoil(&mut it.survey)), ["convergence"]);
    }
}

#[test]
fn missed_expectations_and_panics_are_caught() {
    assert_eq!(failed(|it| it.recovered = None), ["recovery"]);
    assert_eq!(failed_with("recovery = '999ms'", |_| {}), ["recovery"]);
    assert_eq!(failed_with("answer_within = '9ms'", |_| {}), ["answer_within"]);
    assert_eq!(failed_with("decisions = ['move_lead']", |_| {}), ["decisions"]);
    assert_eq!(failed(|it| it.failures.push("a panicked".into())), ["no_panic"]);
}

#[test]
fn a_workload_that_only_fails_is_caught_though_its_closing_call_is_answered() {
    let job = |began, answer| {
        call(began, OperationKind::Run { sleep_ms: 0, spin_ms: 0 }, began, 999, answer)
    };
    let jobs = |first| {
        failed(|it| {
            it.healed = Duration::from_millis(500);
            it.calls.extend([job(100, first), job(200, Refused), job(600, Done)]);
        })
    };
    assert!(jobs(Done).is_empty());
    assert_eq!(jobs(Unknown), ["progress"]);
}

#[test]
fn an_answer_that_the_room_contradicts_is_caught_and_so_is_no_order_to_judge() {
    let asked = |answer, is_handled: bool| {
        failed(|it| {
            it.calls.push(call(9, OperationKind::Play { spin_ms: 0 }, 0, 1, answer));
            it.deliveries
                .extend(is_handled.then(|| Delivery { sender: FIRST_ASKER + 9, ..delivery(3, 0) }));
        })
    };
    assert!([asked(Done, true), asked(Refused, false), asked(Unknown, true)].concat().is_empty());
    assert_eq!([asked(Refused, true), asked(Done, false)], [["honest_answers"]; 2]);
    assert_eq!(failed(|it| it.deliveries.truncate(1)), ["sender_order"]);
}
