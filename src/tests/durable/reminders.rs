//! Durable reminders.

use super::*;

fn remind(name: &str, seconds: u64, order: Order) -> Order {
    Order::Remind(name.into(), secs(seconds), Box::new(order))
}

#[test]
fn a_reminder_wakes_a_passivated_entity_once_on_time_although_its_leader_has_died() {
    let mut cluster = bank(1, 3);
    cluster.order(0, "k", remind("r", 10, Order::Send("witness".into(), Box::new(Order::Add(1)))));
    let set = cluster.now();
    let leader = cluster.leader_of("k");
    cluster.crash(leader);
    cluster.run_for(millis(9800) - (cluster.now() - set));
    assert_eq!(cluster.history("witness"), [0; 0]);
    cluster.run_for(millis(400));
    assert_eq!(cluster.history("witness"), [1]);
    cluster.restart(leader);
    cluster.run_for(secs(12));
    assert_eq!((cluster.history("witness"), cluster.records(Table::Due)), (vec![1], 0));
}

#[test]
fn reminders_are_replaced_and_cancelled_by_name_and_one_that_fails_holds_up_no_other() {
    let mut cluster = bank(2, 1);
    let orders = [
        remind("late", 4, Order::Add(4)),
        remind("moved", 9, Order::Add(9)),
        remind("gone", 1, Order::Add(1)),
    ];
    let changes = [
        remind("moved", 3, Order::Add(3)),
        Order::Cancel("gone".into()),
        remind("broken", 2, Order::Panic),
    ];
    orders.into_iter().chain(changes).for_each(|order| _ = cluster.order(0, "k", order));
    cluster.run_for(secs(20));
    assert_eq!(cluster.history("k"), [3, 4]);
    cluster.order(0, "k", Order::Cancel("broken".into()));
    assert_eq!(cluster.records(Table::Due), 0);
}

/// "Missed ticks".
#[test]
fn ticks_missed_while_the_cluster_was_down_come_as_one_that_counts_them() {
    let mut cluster = bank(3, 3);
    cluster.order(0, "k", Order::Every(secs(1)));
    let start = cluster.now();
    cluster.run_for(millis(3500));
    cluster.crash_and_restart_all(secs(30));
    cluster.run_for(millis(40_500) - (cluster.now() - start));
    let ticks = cluster.history("k");
    assert_eq!((&ticks[..3], ticks.iter().sum::<i64>()), (&[1; 3][..], 40));
    assert!(ticks[3] >= 30 && ticks[4..].iter().all(|tick| *tick == 1), "{ticks:?}");
}
