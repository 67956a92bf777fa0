//! The checkers can fail: each scenario passes, and fails once one guard is switched off.

use super::*;
use crate::{
    env::sabotage::{self, Guard},
    sim::{Scenario, Simulation, inject_panic},
};

fn failed_checks(simulation: &Simulation, text: &str, off: Option<Guard>) -> Vec<String> {
    let scenario = Scenario::parse("test", text, &["own"]).unwrap();
    let report = simulation.run_after(&scenario, 1, move |_| sabotage::switch_off(off));
    println!("{report}\n");
    report.checks.into_iter().filter(|check| !check.passed).map(|check| check.name).collect()
}

fn assert_caught(simulation: Simulation, text: &str, guard: Guard, by: &str) {
    assert_eq!(failed_checks(&simulation, text, None), [""; 0]);
    let failed = failed_checks(&simulation, text, Some(guard));
    assert!(failed.iter().any(|check| check == by), "{failed:?}");
}

#[test]
fn without_the_vote_rule_two_activations_take_messages() {
    let text = "duration = '3s'
        settings.cluster.shards = 12
        workload = [{ kind = 'room', rate = 400, keys = 16 }]
        fault = [
            { at = '1s', kind = 'cut_link', nodes = ['a'], to = ['b'] },
            { at = '1850ms', kind = 'partition', nodes = ['a'] },
        ]";
    assert_caught(Simulation::default(), text, Guard::VoteRule, "one_activation");
}

/// A node that syncs nothing else tries its disk once a second. The blackout comes between two such
/// trials, since one just before it would save every write.
#[test]
fn without_the_sync_a_blackout_loses_acknowledged_writes() {
    let text = "duration = '2s'
        settings.cluster.shards = 6
        workload = [{ kind = 'counter', rate = 50 }]
        fault = [{ at = '1500ms', kind = 'power_loss', nodes = ['a', 'b', 'c'] }]";
    assert_caught(Simulation::default(), text, Guard::Sync, "writes_once");
}

#[test]
fn without_deduplication_a_repeated_write_counts_twice() {
    let text = "duration = '2s'
        settings.cluster.shards = 6
        workload = [{ kind = 'counter', rate = 100 }]";
    assert_caught(Simulation::default(), text, Guard::Deduplication, "writes_once");
}

#[test]
fn without_a_look_at_the_replicas_a_wiped_node_is_called_ready() {
    let text = "duration = '6s'
        cluster.round_trip = '10ms'
        settings.cluster.shards = 12
        workload = [{ kind = 'counter', rate = 20 }]
        fault = [
            { at = '0s', kind = 'slow_disk', nodes = ['c'], by = '300ms' },
            { at = '0s', kind = 'wipe', nodes = ['c'], for = '100ms' },
        ]";
    assert_caught(Simulation::default(), text, Guard::Health, "ready_is_safe");
}

#[test]
fn without_a_look_at_the_replicas_a_cluster_with_a_hung_disk_is_called_healthy() {
    let text = "duration = '9s'
        cluster.round_trip = '10ms'
        settings.cluster.shards = 3
        workload = [{ kind = 'counter', rate = 10 }]
        fault = [{ at = '0s', kind = 'hung_disk', nodes = ['c'] }]";
    assert_caught(Simulation::default(), text, Guard::Health, "healthy_is_safe");
}

/// A write stalls, the lead leaves and comes back, and the write wakes. The restart at the end
/// shows what is stored.
#[test]
fn without_the_term_fence_a_stalled_write_undoes_later_ones() {
    let text = "duration = '20s'
        cluster.round_trip = '10ms'
        settings.cluster.shards = 1
        workload = [
            { kind = 'counter', rate = 0, shape = 'surge', peak = 50, until = '10s', keys = 1 },
            { kind = 'own', rate = 0, shape = 'surge', peak = 200, from = '500ms', until = '600ms' },
        ]
        fault = [
            { at = '1s', kind = 'partition', nodes = ['a'], for = '2s' },
            { at = '4s', kind = 'partition', nodes = ['b'], for = '2s' },
            { at = '7s', kind = 'partition', nodes = ['c'], for = '2s' },
            { at = '19s', kind = 'restart', nodes = ['a', 'b', 'c'] },
        ]";
    let simulation = Simulation::default().workload("own", async |_, _| {
        sabotage::stall_next_proposer(secs(17));
        Ok::<_, String>(())
    });
    assert_caught(simulation, text, Guard::TermFence, "writes_once");
}

#[test]
fn a_panic_that_tokio_swallows_fails_the_run_unless_it_was_injected() {
    let text = "duration = '500ms'
        cluster.nodes = 1
        workload = [{ kind = 'own', rate = 20 }]
        fault = [{ at = '0s', kind = 'panic' }]";
    let panicking = |panic: fn()| {
        Simulation::default().workload("own", async move |_, _| {
            tokio::spawn(async move { panic() }).await.err().map(drop).ok_or("it did not panic")
        })
    };
    assert!(failed_checks(&panicking(|| inject_panic()), text, None).is_empty());
    assert_eq!(failed_checks(&panicking(|| panic!("a bug")), text, None)[0], "no_panic");
}

#[test]
fn a_broken_invariant_fails_the_run() {
    let simulation = Simulation::default()
        .invariant("holds", async |_| Ok::<_, String>(()))
        .invariant("broken", async |_| Err("it is"));
    let text = "duration = '1ms'\ncluster.nodes = 1\nexpect.recovery = '1s'";
    assert_eq!(failed_checks(&simulation, text, None), ["broken"]);
}

#[test]
fn a_slow_disk_heals_with_its_fault_and_a_drain_may_leave_fewer_replicas() {
    let text = "duration = '1s'
        settings.cluster.shards = 3
        workload = [{ kind = 'counter', rate = 40 }]
        fault = [
            { at = '200ms', kind = 'slow_disk', nodes = ['a', 'b'], by = '30s', for = '200ms' },
            { at = '500ms', kind = 'drain', nodes = ['c'] },
        ]";
    assert_eq!(failed_checks(&Simulation::default(), text, None), [""; 0]);
}

#[test]
fn a_drain_waits_for_a_node_that_is_down_so_that_a_wipe_costs_no_majority() {
    let text = "duration = '8s'
        cluster = { nodes = 4, round_trip = '10ms' }
        settings = { cluster.shards = 3, architect.replace_after = '1s' }
        workload = [{ kind = 'counter', rate = 10 }]
        fault = [
            { at = '0s', kind = 'crash', nodes = ['d'] },
            { at = '5s', kind = 'drain', nodes = ['c'] },
            { at = '7500ms', kind = 'wipe', nodes = ['a'] },
        ]";
    assert_eq!(failed_checks(&Simulation::default(), text, None), [""; 0]);
}
