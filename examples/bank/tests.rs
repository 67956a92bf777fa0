//! Ordinary tests against three simulated nodes. No real time is waited for.

use std::time::Duration;

use greenroom::sim::{Cluster, Probe};

use super::{
    account::{Credit, PayLater},
    *,
};

fn bank() -> Cluster {
    Cluster::new(7, 3, |mut config| {
        config.cluster.shards = 4;
        account::describe(Node::builder(config))
    })
}

fn balances(cluster: &mut Cluster, via: usize) -> [u64; 2] {
    [0, 1]
        .map(|it| cluster.on(via, async move |node| account(&node, it).ask(Balance).await.unwrap()))
}

fn thirty() -> Pay {
    Pay { to: "1".into(), amount: 30 }
}

#[test]
fn a_payment_that_is_retried_through_a_partition_is_made_once() {
    let (mut cluster, receipts) = (bank(), Probe::new());
    cluster.isolate(0);
    for via in [0, 1] {
        let receipts = receipts.clone();
        cluster.spawn(via, async move |node| {
            while account(&node, 0).keyed("invoice-1").ask(thirty()).await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            receipts.record(via);
        });
    }
    assert_eq!(cluster.expect(&receipts), 1);
    cluster.run_for(Duration::from_secs(10));
    assert!(receipts.take_all().is_empty(), "a node that is alone confirms nothing");

    cluster.heal();
    assert_eq!(cluster.expect(&receipts), 0);
    assert_eq!(balances(&mut cluster, 0), [70, 130]);
}

#[test]
fn an_order_outlives_a_crash_of_every_node_and_is_paid_on_time() {
    let mut cluster = bank();
    let order = PayLater { after: Duration::from_secs(60), payment: thirty() };
    cluster.on(0, async |node| account(&node, 0).ask(order).await.unwrap());
    let due = cluster.now() + Duration::from_secs(60);
    (0..3).for_each(|node| cluster.restart(node));

    cluster.run_for(Duration::from_secs(58));
    assert_eq!(balances(&mut cluster, 2), [100, 100]);
    cluster.wait("it is paid", |cluster| balances(cluster, 2) == [70, 130]);
    assert!(cluster.now() < due + Duration::from_secs(2));
}

#[test]
fn the_total_survives_a_storm() {
    for seed in 0..2 {
        let report = simulation().play("storm", seed).unwrap();
        assert!(report.passed, "{report}");
    }
}

#[test]
fn the_simulator_catches_a_bank_that_credits_without_a_debit() {
    let careless = simulation()
        .workload("payments", async |node, _| account(&node, 0).ask(Credit { amount: 1 }).await);
    let report = careless.play("storm", 0).unwrap();
    let failed = report.checks.iter().filter(|check| !check.passed).map(|check| &*check.name);
    assert_eq!(failed.collect::<Vec<_>>(), ["total"]);
}
