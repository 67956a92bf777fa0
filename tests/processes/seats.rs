//! The tutorial's service, `examples/seats`, on three processes of which one is killed.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    harness::{Client, Node, until},
    releases::{await_ready, launch, programs},
};

/// Four for each seat, of which some have a bad card.
const BOOKINGS: usize = 48;

fn seat(id: usize) -> String {
    format!("{}A", id % 12 + 1)
}

/// Does not wait for the answer.
fn send(node: &Node, id: usize) -> Client {
    let card = if id.is_multiple_of(5) { "expired" } else { "good" };
    let mut client = node.client();
    let body = json!({ "seat": seat(id), "card": card }).to_string();
    let length = body.len();
    let head =
        format!("PUT /bookings/{id}\nContent-Type: application/json\nContent-Length: {length}");
    client.send((client.compose(&head) + &body).as_bytes());
    client
}

/// Whether the booking has a ticket.
fn outcome(mut client: Client) -> Result<bool, String> {
    let answer = client.receive();
    match answer.status {
        200 => Ok(true),
        409 if answer.text().contains("refused") => Ok(false),
        503 | 504 => Err(answer.text()),
        _ => panic!("{}", answer.text()),
    }
}

fn read(node: &Node, head: &str) -> Value {
    until(|| {
        let answer = node.client().ask(head, "");
        (answer.status == 200)
            .then(|| serde_json::from_slice(&answer.body).unwrap())
            .ok_or(answer.text())
    })
}

#[test]
fn no_seat_is_lost_or_sold_twice_when_a_process_is_killed() {
    let ([program], nodes) = (programs(["seats"]), ["a", "b", "c"].map(Node::new));
    let seeds = nodes.each_ref().map(|node| node.peers);
    let mut processes = nodes.each_ref().map(|node| {
        node.configure(&seeds, 3);
        launch(&program, node, &[])
    });
    nodes.iter().zip(&mut processes).for_each(|(node, process)| await_ready(node, process));

    // The node that has confirmed one booking dies amid the others, a third of which it has taken.
    assert!(until(|| outcome(send(&nodes[0], 1))));
    let mut open: Vec<_> = (0..BOOKINGS).map(|id| send(&nodes[id % 3], id)).collect();
    let first_answer = outcome(open.remove(0));
    assert_ne!(first_answer, Ok(true), "its card is bad");
    assert_eq!(processes[0].end_with(Signal::KILL), None);

    // Every client asks again, at a node that is left.
    let mut sold = BTreeMap::new();
    for id in 0..BOOKINGS {
        let has_ticket = until(|| outcome(send(&nodes[1 + id % 2], id)));
        let paid = read(&nodes[1], &format!("POST /v1/entities/payment/{id}/paid"));
        assert_eq!(paid != 0, has_ticket, "booking {id} has paid {paid}");
        if has_ticket {
            assert_eq!(sold.insert(seat(id), id.to_string()), None, "sold again to {id}");
        }
    }
    assert_eq!(sold[&seat(1)], "1");
    for seat in (0..12).map(seat) {
        let holder = &read(&nodes[2], &format!("GET /seats/{seat}"))["booking"];
        assert_eq!(*holder, json!(sold.get(&seat)), "seat {seat}");
    }
}
