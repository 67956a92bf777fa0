//! The feed of a type's events.

use super::*;
use crate::entity::{Change, ChangeKind, Cursor, FeedError, Update};

/// Reads to the end, from a cursor that has been through JSON.
fn read(cluster: &mut Cluster, cursor: &mut Cursor) -> Result<Vec<Change<i64>>, FeedError> {
    let mut stored: Cursor = serde_json::from_str(&serde_json::to_string(cursor).unwrap()).unwrap();
    let (changes, moved) = cluster.on(cluster.running()[0], async move |node| {
        let mut all = Vec::new();
        loop {
            match node.entities::<Bank>().feed(&mut stored).await {
                Ok(page) if page.is_empty() => return (Ok(all), stored),
                Ok(page) => all.extend(page),
                Err(error) => return (Err(error), stored),
            }
        }
    });
    *cursor = moved;
    changes
}

fn event(change: &Change<i64>) -> Option<i64> {
    match change.kind {
        ChangeKind::Event(amount) => Some(amount),
        ChangeKind::Deleted => None,
        _ => panic!("{change:?}"),
    }
}

fn of(changes: &[Change<i64>], key: &str) -> Vec<(u64, Option<i64>)> {
    changes.iter().filter(|it| it.key == key).map(|it| (it.sequence, event(it))).collect()
}

#[test]
fn a_feed_resumes_across_a_failover_with_every_event_once_and_in_order() {
    let mut cluster = bank_with(1, 3, |accounts| accounts.feed(secs(3600)));
    let mut cursor = Cursor::default();
    cluster.on(0, async |node| {
        for n in 1..=2000 {
            account(&node, "k").tell(Order::Add(n)).await.unwrap();
        }
        account(&node, "k").ask(Order::Balance).await.unwrap().unwrap();
    });
    cluster.order(0, "other", Order::Add(1));
    let first = read(&mut cluster, &mut cursor).unwrap();
    assert!(of(&first, "k").into_iter().eq((1..=2000).map(|n| (n as u64, Some(n)))));
    assert_eq!(of(&first, "other"), [(1, Some(1))]);

    let leader = cluster.leader_of("k");
    cluster.crash(leader);
    cluster.order((leader + 1) % 3, "k", Order::Add(7));
    cluster.on((leader + 1) % 3, async |node| node.entities::<Bank>().delete("k").await.unwrap());
    let second = read(&mut cluster, &mut cursor).unwrap();
    assert_eq!((of(&second, "k"), second.len()), (vec![(2001, Some(7)), (2002, None)], 2));
}

#[test]
fn events_last_the_retention_and_a_cursor_that_has_missed_some_is_told() {
    let mut cluster = bank_with(2, 1, |accounts| accounts.feed(secs(30)));
    let mut slow = Cursor::default();
    let mut quick = Cursor::default();
    assert_eq!(read(&mut cluster, &mut slow).unwrap(), []);
    cluster.order(0, "k", Order::Add(1));
    cluster.run_for(secs(29));
    assert_eq!(read(&mut cluster, &mut quick).unwrap().len(), 1);
    cluster.order(0, "k", Order::Add(2));
    cluster.run_for(secs(15));
    assert!(matches!(read(&mut cluster, &mut slow), Err(FeedError::Expired)));
    for mut cursor in [quick, Cursor::default()] {
        assert_eq!(of(&read(&mut cluster, &mut cursor).unwrap(), "k"), [(2, Some(2))]);
    }
}

#[test]
fn a_type_without_a_feed_says_so() {
    assert!(matches!(read(&mut bank(3, 1), &mut Cursor::default()), Err(FeedError::NoFeed)));
}

#[test]
fn steady_traffic_on_a_feed_does_not_stop_keys_from_expiring() {
    let mut cluster = bank_with(4, 1, |accounts| accounts.feed(secs(1)));
    cluster.spawn(0, async |node| {
        for n in 0.. {
            account(&node, "k").keyed(&n.to_string()).ask(Order::Add(0)).await.unwrap().unwrap();
            account(&node, "k").keyed(&format!("d{n}")).ask(Order::Close).await.unwrap().unwrap();
            tokio::time::sleep(millis(15)).await;
        }
    });
    let mut most = 0;
    cluster.wait("old keys go", |cluster| {
        cluster.run_for(secs(5));
        let records = cluster.records(Table::Requests);
        most = most.max(records);
        records < most
    });
}

#[test]
fn the_cursor_of_another_type_is_refused() {
    let mut cluster = bank_with(2, 1, |it| it.feed(secs(30)));
    let mut own = Cursor::default();
    read(&mut cluster, &mut own).unwrap();
    let stored = serde_json::to_string(&own).unwrap().replace("account", "invoice");
    let refusal = read(&mut cluster, &mut serde_json::from_str(&stored).unwrap());
    assert!(matches!(refusal, Err(FeedError::OtherType(name)) if name == "invoice"));
}

#[test]
fn a_new_reader_is_told_that_events_have_expired_and_gets_the_rest() {
    let mut cluster = bank_with(5, 1, |accounts| accounts.feed(secs(30)));
    (1..=3).for_each(|n| _ = cluster.order(0, "k", Order::Add(n)));
    cluster.run_for(secs(45));
    cluster.order(0, "k", Order::Add(4));
    let mut cursor = Cursor::default();
    let kinds: Vec<_> =
        read(&mut cluster, &mut cursor).unwrap().into_iter().map(|it| it.kind).collect();
    assert_eq!(format!("{kinds:?}"), "[Expired, Event(4)]");
    assert_eq!(read(&mut cluster, &mut cursor).unwrap(), []);
}

#[test]
fn a_reader_is_told_of_the_events_of_a_time_without_a_feed() {
    let has_feed = std::rc::Rc::new(std::cell::Cell::new(false));
    let setting = has_feed.clone();
    let mut cluster = Cluster::new(6, 1, move |mut config| {
        config.cluster.shards = 2;
        let accounts = if setting.get() { accounts().feed(secs(3600)) } else { accounts() };
        Node::builder(config).entity(accounts)
    });
    let add_and_restart = |cluster: &mut Cluster, amount, with_feed| {
        cluster.order(0, "k", Order::Add(amount));
        has_feed.set(with_feed);
        cluster.crash_and_restart_all(secs(1));
    };
    add_and_restart(&mut cluster, 1, true);
    add_and_restart(&mut cluster, 2, true);
    let mut cursor = Cursor::default();
    let kinds: Vec<_> =
        read(&mut cluster, &mut cursor).unwrap().into_iter().map(|it| it.kind).collect();
    assert_eq!(format!("{kinds:?}"), "[Expired, Event(2)]");
    add_and_restart(&mut cluster, 3, false);
    add_and_restart(&mut cluster, 4, true);
    assert!(matches!(read(&mut cluster, &mut cursor), Err(FeedError::Expired)));
}

#[test]
fn a_projection_that_begins_with_the_states_is_exact_whatever_happens_meanwhile() {
    const KEYS: usize = 60;
    // Long keys make many pages.
    let key = |n: usize| format!("{n:01000}");
    let mut cluster = Cluster::new(7, 3, |mut config| {
        config.cluster.shards = 2;
        Node::builder(config).entity(accounts().snapshot_every(3).feed(secs(30)))
    });
    let all = KEYS * 10;
    let add_to_all = async move |node: Node| {
        let adds = (0..all).map(|n| account(&node, &key(n)).ask(Order::Add(n as i64 + 1)));
        assert!(join_all(adds).await.iter().all(Result::is_ok));
    };
    cluster.on(0, add_to_all);
    cluster.run_for(secs(45));
    cluster.on(0, add_to_all);

    let mut stored = serde_json::to_string(&Cursor::default()).unwrap();
    let mut projection = BTreeMap::<String, Vec<i64>>::new();
    let mut pages_of_states = 0;
    for round in 0.. {
        let mut cursor: Cursor = serde_json::from_str(&stored).unwrap();
        let (updates, cursor) = cluster.on(1, async move |node| {
            let accounts = node.entities::<Bank>();
            let updates = accounts.follow(&mut cursor).await.unwrap();
            if round == 0 {
                assert!(matches!(accounts.feed(&mut cursor).await, Err(FeedError::StatesRemain)));
            }
            (updates, cursor)
        });
        stored = serde_json::to_string(&cursor).unwrap();
        if updates.is_empty() {
            break;
        }
        pages_of_states += usize::from(updates.iter().any(|it| matches!(it, Update::State { .. })));
        for update in updates {
            match update {
                Update::State { key, sequence, state } => {
                    let history = state.unwrap().history;
                    assert_eq!(history.len() as u64, sequence);
                    assert_eq!(projection.insert(key, history), None);
                }
                Update::Change(change) => match event(&change) {
                    Some(amount) => projection.entry(change.key).or_default().push(amount),
                    None => assert!(projection.remove(&change.key).is_some()),
                },
            }
        }
        if round < 4 {
            let picks = [(); KEYS].map(|()| cluster.rng().usize(..all + KEYS));
            cluster.on(0, async move |node| {
                for (at, n) in picks.into_iter().enumerate() {
                    let address = account(&node, &key(n));
                    address.ask(Order::Add(7)).await.unwrap().unwrap();
                    if at % 4 == 0 {
                        address.ask(Order::Close).await.unwrap().unwrap();
                    }
                }
            });
        }
    }
    assert!(pages_of_states > 2);
    let truth = cluster.on(0, async move |node| {
        let read = async |n| (key(n), account(&node, &key(n)).ask(History).await.unwrap());
        join_all((0..all + KEYS).map(read)).await
    });
    assert!(projection.into_iter().eq(truth.into_iter().filter(|(_, it)| !it.is_empty())));
}

#[test]
fn a_reader_that_is_ahead_of_a_restored_cluster_is_told_once() {
    let start = || bank_with(8, 1, |accounts| accounts.feed(secs(3600)));
    let mut lost = start();
    let mut cursor = Cursor::default();
    (1..=3).for_each(|n| _ = lost.order(0, "k", Order::Add(n)));
    assert_eq!(read(&mut lost, &mut cursor).unwrap().len(), 3);
    drop(lost);

    // As after a restore, it has the same beginning, and goes on in later terms.
    let mut restored = start();
    restored.order(0, "k", Order::Add(1));
    restored.crash_and_restart_all(secs(1));
    let told = read(&mut restored, &mut cursor).unwrap();
    assert!(told.into_iter().map(|it| it.kind).eq([ChangeKind::Undone]));
    restored.order(0, "k", Order::Add(9));
    let next = read(&mut restored, &mut cursor).unwrap();
    assert_eq!((of(&next, "k"), next.len()), (vec![(2, Some(9))], 1));
}

#[test]
fn beginning_with_the_states_does_not_read_through_the_feed() {
    let mut cluster = Cluster::new(9, 1, |mut config| {
        config.cluster.shards = 1;
        Node::builder(config).entity(accounts().feed(secs(3600)))
    });
    let (updates, questions) = cluster.on(0, async |node| {
        // Twenty pages of events.
        let address = account(&node, &"k".repeat(1000));
        for _ in 0..2500 {
            address.tell(Order::Add(1)).await.unwrap();
        }
        address.ask(Order::Balance).await.unwrap().unwrap();
        let before = node.actors().status().handled;
        let updates = node.entities::<Bank>().follow(&mut Cursor::default()).await.unwrap();
        (updates, node.actors().status().handled - before)
    });
    assert!(matches!(updates[..], [Update::State { sequence: 2500, .. }]));
    assert!(questions <= 2, "{questions}");
}

#[test]
fn a_feed_that_is_added_late_says_so_although_the_first_entity_has_no_events() {
    let has_feed = std::rc::Rc::new(std::cell::Cell::new(false));
    let setting = has_feed.clone();
    let mut cluster = Cluster::new(10, 1, move |mut config| {
        config.cluster.shards = 1;
        let accounts = accounts().snapshot_every(1);
        Node::builder(config).entity(if setting.get() {
            accounts.feed(secs(3600))
        } else {
            accounts
        })
    });
    cluster.order(0, "a", Order::Remind("later".into(), secs(9999), Box::new(Order::Balance)));
    cluster.order(0, "b", Order::Add(1));
    has_feed.set(true);
    cluster.crash_and_restart_all(secs(1));
    let told = read(&mut cluster, &mut Cursor::default()).unwrap();
    assert!(told.into_iter().map(|it| it.kind).eq([ChangeKind::Expired]));
}
