//! Values that fit their limits only in the compact encoding, and histories that hold them.

use super::*;
use crate::{
    codec::cbor,
    workflow::{Context, History},
};

/// About 37 bytes each, and 17 in the compact encoding. Each call gives another order.
fn ids(count: u128) -> Shape {
    Shape::Set((0..count).map(Id).collect())
}

#[test]
fn a_keyed_retry_of_a_shrunk_value_is_the_same_request() {
    site().on(0, async |node| {
        let flow = node.workflow(RELAY, "1");
        for _ in 0..2 {
            flow.keyed("start").start(&ids(10_000)).await.unwrap();
        }
        for _ in 0..2 {
            flow.keyed("signal").signal(GO, &ids(10_000)).await.unwrap();
        }
    });
}

#[test]
fn a_keyed_retry_of_a_shrunk_job_is_the_same_request() {
    site().on(0, async |node| {
        let queue = node.queue::<Shape>("shapes").unwrap();
        let Err(jobs::Error::TooLarge { limit, .. }) = queue.enqueue(&ids(70_000)).await else {
            panic!("it fits");
        };
        let enqueue = || queue.enqueue(&ids(limit as u128 / 25)).keyed("once");
        assert_eq!(enqueue().await.unwrap(), enqueue().await.unwrap());
    });
}

#[test]
fn a_workflow_calls_an_entity_with_a_large_command_and_gets_a_large_reply() {
    site().on(0, async |node| {
        let flow = node.workflow(RELAY, "1");
        flow.signal_with_start(GO, &Shape::Empty, &ids(10_000)).await.unwrap();
        // Its result holds the value twice.
        let error = flow.result().await.unwrap_err().to_string();
        assert!(error.contains("the workflow's result has"), "{error}");
        assert_eq!(RELAY.runs(relay).replay(&flow.history().await.unwrap()), Ok(()));
    });
}

#[test]
fn reminders_mail_and_publications_take_as_many_ids_as_in_format_1() {
    site().on(0, async |node| {
        let entity = node.sharded::<Durable<Kept>>("key");
        entity.ask(Order::KeepAndPass(ids(30_000))).await.unwrap();
        let topic = node.topic::<Shape>("news");
        let mut news = topic.subscribe().await.unwrap();
        topic.publish(&ids(30_000)).await.unwrap();
        assert!(news.recv().await.unwrap().unwrap() == ids(30_000));
        sleep(secs(3)).await;
        assert!(held(&node, "key").await == [[ids(30_000)], [ids(30_000)]]);
    });
}

#[test]
fn a_state_is_shrunk_to_leave_room_for_its_reminders() {
    site().on(0, async |node| {
        let entity = node.sharded::<Durable<Kept>>("key");
        let text = Shape::Text("x".repeat(3_100_000));
        entity.ask(Order::Keep(text)).await.unwrap();
        entity.ask(Order::KeepAndPass(ids(18_000))).await.unwrap();
    });
}

const FLOW: Workflow<(), ()> = Workflow::new("flow");

#[test]
fn a_new_history_with_a_shrunk_set_replays() {
    const STEP: Activity<Shape, ()> = Activity::new("step");
    let code = async |ctx: Context, ()| ctx.activity(STEP, &ids(10_000)).await;
    Rehearsal::new(FLOW, code).activity(STEP, |_| Ok(())).start(&()).finish().unwrap();
}

/// Replays `Order::Keep(shape())` against the call as format 1 recorded it.
fn replays_from_format_1(shape: fn() -> Shape) {
    let code = |shape: fn() -> Shape| {
        async move |ctx: Context, ()| {
            ctx.call::<Durable<Kept>, _>("key", Order::Keep(shape())).await?;
            Ok(())
        }
    };
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|it| format!("{it:02x}")));
    let history = serde_json::json!([
        {
            "event": "started", "name": "flow", "step": 1, "time_ms": 1, "raw": "f6", "format": 1,
            "opening": {"run": 1, "seed": [1, 1, 1, 1], "history_limit": 100},
        },
        {
            "event": "entity_called", "name": "whole/order", "target": "key", "step": 1,
            "time_ms": 1, "raw": hex(&cbor::encode(&Order::Keep(shape())).unwrap()),
        },
    ]);
    let history = History::from_json(&history.to_string()).unwrap();
    let spec = FLOW.runs(code(shape));
    assert_eq!(spec.replay(&history), Ok(()));
    site().on(0, async move |node| assert_eq!(spec.replay_on(node.workflows(), &history), Ok(())));
}

#[test]
fn a_large_call_of_format_1_replays() {
    replays_from_format_1(|| ids(10_000));
    replays_from_format_1(|| Shape::List(vec![Shape::Double(Double(0.0)); 20_000]));
    replays_from_format_1(|| {
        let peer = Some(Peer { ip: [10, 0, 0, 7].into(), detail: Shape::Empty });
        Shape::Visit(Visit { ids: vec![Id(7); 10_000], peer }.into())
    });
}

#[test]
fn a_call_of_format_1_that_its_entity_could_not_read_replays() {
    replays_from_format_1(unreadable);
}
