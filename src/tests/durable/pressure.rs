//! An entity that gets more messages than it can handle.

use std::{cell::Cell, rc::Rc};

use tokio::time::{Instant, sleep};

use super::{messages::wait_for_delivery, *};

#[test]
fn a_hot_receiver_slows_and_then_refuses_its_own_senders_and_delays_no_stranger() {
    let mut cluster = bank(1, 1);
    cluster.disk(0).set_sync_latency(millis(20));
    let (paid, refused, slowest) = cluster.on(0, async |node| {
        let ends = Instant::now() + secs(5);
        let (paid, refused) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
        let pay_shop = async |n: usize| {
            while Instant::now() < ends {
                let order = Order::SendPadded("shop".into(), 32 * 1024);
                match account(&node, &n.to_string()).ask(order).await {
                    Ok(_) => paid.set(paid.get() + 1),
                    Err(CallError::NotDelivered(_, Reason::MailboxFull)) => {
                        refused.set(refused.get() + 1);
                        sleep(millis(100)).await;
                    }
                    Err(other) => panic!("{other}"),
                }
            }
        };
        let pay_stranger = async |n: usize| {
            let to = format!("stranger {n}");
            let mut slowest = Duration::ZERO;
            let mut balance = 0;
            while Instant::now() < ends {
                let began = Instant::now();
                account(&node, &format!("payer {n}")).ask(send(&to, Order::Add(1))).await.unwrap().unwrap();
                balance += 1;
                while account(&node, &to).ask(Order::Balance).await.unwrap() != Ok(balance) {
                    sleep(millis(20)).await;
                }
                slowest = slowest.max(began.elapsed());
            }
            slowest
        };
        let (_, waits) = tokio::join!(biased; join_all((0..150).map(pay_shop)), join_all((0..20).map(pay_stranger)));
        (paid.get(), refused.get(), waits.into_iter().max().unwrap())
    });
    assert!(slowest < secs(1), "a stranger waited {slowest:?}");
    assert!(refused > 0 && (500..2000).contains(&paid), "{paid} paid, and {refused} were refused");
    cluster.disk(0).set_sync_latency(Duration::ZERO);
    wait_for_delivery(&mut cluster);
    assert_eq!(cluster.order(0, "shop", Order::Balance), paid);
}

#[test]
fn a_burst_from_one_sender_is_paced_and_not_refused() {
    let mut cluster = bank(2, 1);
    cluster.disk(0).set_sync_latency(millis(20));
    cluster.on(0, async |node| {
        let payer = account(&node, "k");
        for n in 1..=4000 {
            payer.tell(send("shop", Order::Add(n))).await.unwrap();
        }
        payer.ask(Order::Balance).await.unwrap().unwrap();
    });
    wait_for_delivery(&mut cluster);
    let history = cluster.history("shop");
    assert_eq!((history.len(), history.iter().zip(1..).find(|(it, n)| *it != n)), (4000, None));
}
