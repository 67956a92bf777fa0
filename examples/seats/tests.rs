//! The service on three simulated nodes. `tests/processes/seats.rs` runs it on real ones.

use greenroom::sim::Cluster;

use super::{seat::Release, *};

fn cluster() -> Cluster {
    Cluster::new(7, 3, |mut config| {
        config.cluster.shards = 4;
        booking::describe(Node::builder(config))
    })
}

fn order(seat: &str, card: &str) -> Order {
    Order { seat: seat.into(), card: card.into() }
}

async fn holder(node: Node) -> Option<String> {
    node.sharded::<Durable<Seat>>("12A").ask(Holder).await.unwrap()
}

#[test]
fn a_booking_ends_although_its_node_dies_half_way() {
    let mut cluster = cluster();
    cluster.spawn(0, async |node| node.workflow(BOOKING, "first").run(&order("12A", "good")).await);
    cluster.wait("the seat is held", |cluster| cluster.on(1, holder).is_some());
    cluster.crash(0);

    let ticket = cluster.on(1, async |node| node.workflow(BOOKING, "first").result().await);
    assert_eq!(ticket.unwrap(), "seat 12A, booking first");
    cluster.on(2, books_agree).unwrap();
}

#[test]
fn a_booking_that_is_refused_leaves_nothing_behind() {
    let mut cluster = cluster();
    for (id, seat, card, outcome) in [
        ("declined", "12A", "expired", "the card was declined"),
        ("first", "12A", "good", "seat 12A, booking first"),
        ("second", "12A", "good", "seat 12A is taken"),
        ("astray", "01A", "good", "there is no seat 01A"),
        ("far astray", "1234A", "good", "a seat is named like 12A"),
    ] {
        let run = async move |node: Node| node.workflow(BOOKING, id).run(&order(seat, card)).await;
        let said = cluster.on(0, run).unwrap_or_else(|error| error.to_string());
        assert!(said.ends_with(outcome), "{said}");
    }
    assert_eq!(cluster.on(1, holder).unwrap(), "first");
    cluster.on(2, books_agree).unwrap();
}

#[test]
fn the_check_finds_a_seat_that_was_sold_twice() {
    let mut cluster = cluster();
    cluster.on(0, async |node| {
        node.workflow(BOOKING, "first").run(&order("12A", "good")).await.unwrap();
        node.sharded::<Durable<Seat>>("12A").ask(Release("first".into())).await.unwrap();
        node.workflow(BOOKING, "second").run(&order("12A", "good")).await.unwrap();
    });
    let error = cluster.on(1, books_agree).unwrap_err().to_string();
    assert!(error.ends_with(r#"seated: {"second"}"#), "{error}");
}

#[test]
fn the_books_agree_after_a_storm() {
    let report = simulation().play("storm", 7).unwrap();
    assert!(report.passed, "{report}");
}
