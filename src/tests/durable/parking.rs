//! Messages and reminders whose handlers fail.

use super::{messages::wait_for_delivery, *};
use crate::entity::{Command, Durable, ParkedMessage};

impl Cluster {
    /// In pages of two.
    fn parked(&mut self) -> Vec<ParkedMessage> {
        self.on(self.running()[0], async |node| {
            let mut page = node.parked().list(None, 2).await.unwrap();
            let mut all = page.messages;
            while let Some(next) = page.next {
                page = node.parked().list(Some(&next), 2).await.unwrap();
                all.extend(page.messages);
            }
            all
        })
    }

    fn discard(&mut self, message: &ParkedMessage) -> bool {
        let id = message.id.clone();
        self.on(0, async move |node| node.parked().discard(&id).await.unwrap())
    }

    fn send_all(&mut self, from: &'static str, to: &str, orders: impl IntoIterator<Item = Order>) {
        orders.into_iter().for_each(|order| _ = self.order(0, from, send(to, order)));
        self.run_for(secs(1));
    }
}

#[test]
fn a_message_that_keeps_failing_holds_up_only_its_senders_later_messages_to_that_entity() {
    let mut cluster = bank(1, 3);
    cluster.send_all("k", "shop", [Order::Add(1), Order::Buggy(2), Order::Add(3)]);
    cluster.send_all("other", "shop", [Order::Add(10)]);
    cluster.send_all("k", "shop", [Order::Add(4)]);
    cluster.send_all("k", "well", [Order::Add(5)]);
    assert_eq!((cluster.history("shop"), cluster.history("well")), (vec![1, 10], vec![5]));

    cluster.crash_and_restart_all(secs(1));
    cluster.send_all("k", "shop", [Order::Add(5)]);
    cluster.run_for(secs(60));
    assert_eq!(cluster.history("shop"), [1, 10]);

    IS_FIXED.set(true);
    cluster.run_for(secs(11));
    assert_eq!(cluster.history("shop"), [1, 10, 2, 3, 4, 5]);
    wait_for_delivery(&mut cluster);
}

#[derive(Default, Serialize, Deserialize)]
struct Notebook(Vec<String>);

impl State for Notebook {}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype(usize)]
enum Note {
    Write(usize),
    Dictate(usize),
    Count,
}

impl Command<Note> for Notebook {
    fn handle(&mut self, note: Note, effects: &mut Effects<Durable<Self>>) -> usize {
        match note {
            Note::Write(bytes) => self.0.push("x".repeat(bytes)),
            Note::Dictate(bytes) => effects.send::<Durable<Self>, _>("book", Note::Write(bytes)),
            Note::Count => {}
        }
        self.0.len()
    }
}

#[test]
fn a_message_that_would_pass_the_limit_of_the_state_holds_up_no_other_sender() {
    let mut cluster = Cluster::new(2, 1, |config| {
        Node::builder(config).entity(Durable::<Notebook>::named("notebook").command::<Note>("note"))
    });
    let notes = cluster.on(0, async |node| {
        let notebook = |key| node.sharded::<Durable<Notebook>>(key);
        for (from, bytes) in [("a", 1), ("a", 5 << 20), ("a", 1), ("b", 1), ("b", 1)] {
            notebook(from).ask(Note::Dictate(bytes)).await.unwrap();
        }
        tokio::time::sleep(secs(1)).await;
        notebook("book").ask(Note::Count).await.unwrap()
    });
    assert_eq!(notes, 3);
    assert_eq!(cluster.parked()[0].error, Reason::TooLarge.to_string());
}

#[test]
fn an_operator_lists_retries_and_discards() {
    let mut cluster = bank(3, 3);
    cluster.send_all(
        "k",
        "shop",
        [Order::Panic, Order::Add(1), Order::Buggy(2), Order::Add(3), Order::Add(4)],
    );
    cluster.run_for(secs(30));
    let parked = cluster.parked();
    let first = &parked[0];
    assert_eq!((&*first.to.kind, &*first.to.key, &*first.message), ("account", "shop", "order"));
    assert_eq!(first.from.as_ref().unwrap().key, "k");
    assert!(first.attempts > 5 && first.error.contains("panicked"), "{first:?}");
    assert_eq!((parked.len(), parked[2].attempts, &*parked[2].body), (5, 0, r#"{"Buggy":2}"#));

    assert!(cluster.discard(&parked[3]) && cluster.discard(first) && !cluster.discard(first));
    cluster.run_for(secs(30));
    assert_eq!(cluster.history("shop"), [1]);

    IS_FIXED.set(true);
    let id = parked[4].id.clone();
    assert!(cluster.on(1, async move |node| node.parked().retry(&id).await.unwrap()));
    cluster.run_for(millis(100));
    assert_eq!(cluster.history("shop"), [1, 2, 4]);
    assert!(cluster.parked().is_empty() && !cluster.discard(&parked[2]));
    let refused = cluster.on(0, async |node| node.parked().discard("99-0-0-0-0").await);
    assert!(matches!(refused, Err(CallError::NotDelivered((), Reason::Unknown(_)))));
}

#[test]
fn a_discard_that_is_repeated_after_a_failover_gives_its_first_answer() {
    let mut cluster = bank(4, 3);
    cluster.send_all("k", "shop", [Order::Panic]);
    let id = cluster.parked()[0].id.clone();
    for _ in 0..2 {
        let id = id.clone();
        assert!(
            cluster.on(0, async move |node| node.parked().keyed("x").discard(&id).await.unwrap())
        );
        cluster.crash_and_restart_all(Duration::ZERO);
    }
}

#[test]
fn a_new_release_delivers_at_once_what_many_senders_have_parked() {
    let mut cluster = bank(5, 1);
    cluster.on(0, async |node| {
        let pay =
            async |n: i64| account(&node, &n.to_string()).ask(send("shop", Order::Buggy(1))).await;
        join_all((0..200).map(pay)).await.into_iter().for_each(|it| _ = it.unwrap());
    });
    cluster.run_for(secs(20));
    assert_eq!(cluster.records(Table::Parked), 200);
    IS_FIXED.set(true);
    cluster.crash_and_restart_all(Duration::ZERO);
    cluster.run_for(secs(1));
    assert_eq!(cluster.history("shop").len(), 200);
}

#[test]
fn past_the_bound_of_parked_bytes_only_that_sender_to_that_target_is_refused() {
    let mut cluster = bank(6, 1);
    cluster.send_all("k", "shop", [Order::Buggy(1)]);
    let accepted = cluster.on(0, async |node| {
        for accepted in 0..100 {
            let sent = account(&node, "k").ask(send("shop", padded(250_000, Order::Add(1)))).await;
            if matches!(sent, Err(CallError::NotDelivered(_, Reason::MailboxFull))) {
                return accepted;
            }
            tokio::time::sleep(millis(50)).await;
        }
        panic!("25 MB were parked");
    });
    assert!((33..40).contains(&accepted), "{accepted}");
    cluster.send_all("other", "shop", [Order::Add(7)]);
    cluster.send_all("k", "well", [Order::Add(8)]);
    assert_eq!((cluster.history("shop"), cluster.history("well")), (vec![7], vec![8]));

    IS_FIXED.set(true);
    wait_for_delivery(&mut cluster);
    cluster.send_all("k", "shop", [Order::Add(9)]);
    assert_eq!(cluster.history("shop").len(), 3 + accepted);
}

#[test]
fn a_reminder_that_fails_is_parked_and_delays_no_other() {
    let mut cluster = bank(7, 1);
    let remind =
        |name: &str, seconds, order| Order::Remind(name.into(), secs(seconds), Box::new(order));
    let names = [
        ("fixed", Order::Buggy(1)),
        ("discarded", Order::Buggy(2)),
        ("cancelled", Order::Buggy(3)),
    ];
    names.into_iter().for_each(|(name, order)| _ = cluster.order(0, "k", remind(name, 1, order)));
    cluster.order(0, "k", remind("sound", 40, Order::Add(4)));
    cluster.run_for(millis(40_200));
    assert_eq!(cluster.history("k"), [4]);

    let parked = cluster.parked();
    assert_eq!(parked.len(), 3);
    assert!(
        cluster.discard(
            parked.iter().find(|it| it.from.as_ref().unwrap().key == "discarded").unwrap()
        )
    );
    cluster.order(0, "k", Order::Cancel("cancelled".into()));
    IS_FIXED.set(true);
    wait_for_delivery(&mut cluster);
    cluster.crash_and_restart_all(Duration::ZERO);
    cluster.run_for(secs(20));
    assert_eq!((cluster.history("k"), cluster.records(Table::Due)), (vec![4, 1], 0));
}

#[test]
fn parked_messages_keep_their_order_through_crashes_and_cuts() {
    let mut cluster = bank(8, 4);
    let senders = cluster.spawn(3, async |node| {
        let pay = async |from: i64| {
            for n in 0..60 {
                let amount = from * 1000 + n;
                let order = if n % 20 == from { Order::Buggy(amount) } else { Order::Add(amount) };
                account(&node, &from.to_string()).ask(send("shop", order)).await.unwrap().unwrap();
                IS_FIXED.set(n % 7 == 0);
                tokio::time::sleep(millis(300)).await;
            }
        };
        join_all((1..6).map(pay)).await;
    });
    cluster.torment([0, 1, 2]);
    cluster.join(senders);
    IS_FIXED.set(true);
    wait_for_delivery(&mut cluster);
    let history = cluster.history("shop");
    for from in 1..6 {
        assert!(history.iter().filter(|it| *it / 1000 == from).map(|it| it % 1000).eq(0..60));
    }
}

#[test]
fn retries_for_many_senders_on_a_slow_disk_leave_the_others_their_pace() {
    let mut cluster = bank(9, 1);
    cluster.on(0, async |node| {
        let jam =
            async |n: i64| account(&node, &n.to_string()).ask(send("shop", Order::Buggy(1))).await;
        join_all((0..300).map(jam)).await.into_iter().for_each(|it| _ = it.unwrap());
    });
    cluster.run_for(secs(1));
    cluster.disk(0).set_sync_latency(millis(20));
    cluster.on(0, async |node| {
        for _ in 0..400 {
            account(&node, "k").tell(send("shop", Order::Add(1))).await.unwrap();
        }
    });
    cluster.run_for(secs(1));
    assert_eq!(cluster.history("shop").len(), 400);
}
