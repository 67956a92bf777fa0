//! The feed of a type's events.

use super::*;
use crate::entity::{Change, ChangeKind, Cursor, FeedError};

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
        ChangeKind::Unreadable(_) => panic!("{change:?}"),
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
    let (mut slow, mut quick) = (Cursor::default(), Cursor::default());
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
    let (mut cluster, mut own) = (bank_with(2, 1, |it| it.feed(secs(30))), Cursor::default());
    read(&mut cluster, &mut own).unwrap();
    let stored = serde_json::to_string(&own).unwrap().replace("account", "invoice");
    let refusal = read(&mut cluster, &mut serde_json::from_str(&stored).unwrap());
    assert!(matches!(refusal, Err(FeedError::OtherType(name)) if name == "invoice"));
}
