//! Messages between entities.

use super::*;

pub(super) fn wait_for_delivery(cluster: &mut Cluster) {
    cluster.settle();
    cluster.wait("all is delivered", |cluster| {
        [Table::Outbox, Table::Inbox, Table::Parked, Table::Stalls]
            .into_iter()
            .all(|it| cluster.records(it) == 0)
    });
}

#[test]
fn transfers_keep_the_total_through_crashes_and_cuts() {
    let mut cluster = bank(1, 4);
    let stop = std::rc::Rc::new(std::cell::Cell::new(false));
    let stopped = stop.clone();
    let payers = cluster.spawn(3, async move |node| {
        let pay = async |from: u64| {
            let address = account(&node, &from.to_string());
            let mut rng = fastrand::Rng::with_seed(from);
            address.ask(Order::Add(100)).await.unwrap().unwrap();
            let mut paid = 0;
            while !stopped.get() {
                let transfer = Order::Transfer(rng.u64(0..10).to_string(), rng.i64(1..20));
                paid += usize::from(address.ask(transfer).await.unwrap().is_ok());
                tokio::time::sleep(millis(150)).await;
            }
            paid
        };
        join_all((0..10).map(pay)).await.into_iter().sum::<usize>()
    });
    cluster.torment([0, 1, 2]);
    stop.set(true);
    let paid = cluster.join(payers);
    wait_for_delivery(&mut cluster);
    let histories = cluster.on(0, async |node| {
        join_all((0..10).map(|n| account(&node, &n.to_string()).ask(History))).await
    });
    let amounts: Vec<_> = histories.into_iter().flat_map(Result::unwrap).collect();
    assert!(paid > 500);
    assert_eq!((amounts.iter().sum::<i64>(), amounts.len()), (1000, 10 + 2 * paid));
}

/// "Lost receipt": the source's leader dies after the target has taken the messages in, and before
/// it has trimmed them; its successor sends them again.
#[test]
fn a_message_whose_receipt_is_lost_is_handled_once() {
    let mut cluster = bank(2, 3);
    let source = cluster.leader_of("k");
    let to = ["x", "y", "z", "u", "v", "w"]
        .into_iter()
        .find(|key| cluster.leader_of(key) != source)
        .unwrap();
    let target = cluster.leader_of(to);
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(50)));
    cluster.on(source, async move |node| {
        join_all(
            (1..=3)
                .map(|n| account(&node, "k").ask(Order::Send(to.into(), Box::new(Order::Add(n))))),
        )
        .await
    });
    // The target has proposed them, and cannot have answered yet.
    let shard = cluster.shard_of(to);
    cluster.on(target, async move |node| {
        let lease = node.shards().serving(shard).unwrap();
        while tokio::time::timeout(millis(20), lease.settled()).await.is_ok() {
            tokio::time::sleep(millis(1)).await;
        }
    });
    cluster.crash(source);
    cluster.run_for(millis(700));
    let received =
        cluster.on(target, async move |node| account(&node, to).ask(History).await.unwrap());
    assert!(!received.is_empty(), "the first attempt did not arrive");
    cluster.restart(source);
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    wait_for_delivery(&mut cluster);
    assert_eq!(cluster.history(to), [1, 2, 3]);
}

#[test]
fn one_senders_messages_arrive_in_order_across_a_power_cut() {
    let mut cluster = bank(3, 3);
    cluster.on(0, async |node| {
        for n in 1..=2000 {
            account(&node, "k")
                .tell(Order::Send("to".into(), Box::new(Order::Add(n))))
                .await
                .unwrap();
        }
        account(&node, "k").ask(Order::Balance).await.unwrap().unwrap();
    });
    cluster.crash_and_restart_all(Duration::ZERO);
    wait_for_delivery(&mut cluster);
    assert!(cluster.history("to").into_iter().eq(1..=2000));
}

#[test]
fn an_effect_that_cannot_be_carried_out_fails_the_whole_command() {
    let mut cluster = bank(5, 1);
    cluster.order(0, "k", Order::Add(5));
    let refused = cluster
        .on(0, async |node| account(&node, "k").ask(Order::Transfer("x".repeat(2000), 1)).await);
    assert!(matches!(refused, Err(CallError::NotDelivered(_, Reason::TooLarge))));
    assert_eq!(cluster.history("k"), [5]);
}
