//! Users' values come back as they were written, or are refused before they are acknowledged.

mod application;
#[cfg(feature = "http")]
mod http;
mod limits;

use std::collections::{HashMap, HashSet};

use tokio::time::{sleep, timeout};

use self::application::*;
use super::*;
use crate::{
    actor::{CallError, Reason},
    codec::{shapes::*, value},
    entity::{ChangeKind, Cursor, Durable, Sourced},
    jobs,
    workflow::{self, Activity, Rehearsal, Workflow},
};

async fn held(node: &Node, key: &str) -> [Vec<Shape>; 2] {
    let whole = node.sharded::<Durable<Kept>>(key).ask(Order::Read).await;
    let sourced = node.sharded::<Sourced<Kept>>(key).ask(Order::Read).await;
    [whole.unwrap(), sourced.unwrap()]
}

/// Nothing stays in memory, so entities are read again and workflows are replayed.
fn restart_all(cluster: &mut Cluster) {
    cluster.running().into_iter().for_each(|node| cluster.crash(node));
    (0..3).for_each(|node| cluster.restart(node));
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
}

fn come_back_unchanged(shapes: Vec<Shape>) {
    let mut cluster = site();
    let all: Vec<_> = shapes.into_iter().zip(0..).map(|(it, at)| (at.to_string(), it)).collect();
    let written = all.clone();
    cluster.on(0, async move |node| {
        let topic = node.topic::<Shape>("news");
        let queue = node.queue("shapes").unwrap();
        let mut news = topic.subscribe().await.unwrap();
        for (key, shape) in &written {
            let entity = node.sharded::<Durable<Kept>>(key);
            entity.ask(Order::KeepAndPass(shape.clone())).await.unwrap();
            let echoed = node.sharded::<Async<Echo>>(key).ask(Shout(shape.clone())).await;
            assert_eq!(&echoed.unwrap(), shape);
            topic.publish(shape).await.unwrap();
            assert_eq!(&news.recv().await.unwrap().unwrap(), shape);
            queue.enqueue(shape).await.unwrap();
            node.workflow(RELAY, key).start(shape).await.unwrap();
        }
    });
    cluster.run_for(secs(3));
    let handed_over = all.clone();
    let leader = cluster.leader_of("0");
    cluster.shutdown(leader);
    cluster.wait("it has stopped", |cluster| cluster.running().len() == 2);
    cluster.on((leader + 1) % 3, async move |node| {
        for (key, shape) in handed_over {
            assert_eq!(node.sharded::<Async<Echo>>(&key).ask(Recall).await.unwrap(), Some(shape));
        }
    });
    restart_all(&mut cluster);
    cluster.on(1, async move |node| {
        let done = Arc::new(Mutex::new(Vec::new()));
        let noted = done.clone();
        let work = async move |job: Shape, _| {
            noted.lock().push(job);
            Ok(())
        };
        node.queue("shapes").unwrap().work(work).await.unwrap();
        let feed = node.entities::<Sourced<Kept>>().feed(&mut Cursor::default()).await.unwrap();
        sleep(secs(3)).await;
        for (key, shape) in all {
            assert_eq!(held(&node, &key).await, [[shape.clone()], [shape.clone()]]);
            assert!(done.lock().contains(&shape), "no job {shape:?}");
            let change = feed.iter().find(|it| it.key == key).unwrap();
            assert_eq!(change.kind, ChangeKind::Event(shape.clone()));
            let flow = node.workflow(RELAY, &key);
            assert_eq!(flow.query(MIRROR, &shape).await.unwrap(), shape);
            flow.signal(GO, &shape).await.unwrap();
            assert_eq!(flow.result().await.unwrap(), vec![shape; 3]);
        }
    });
}

#[test]
fn an_address_or_a_unit_in_a_tagged_or_flattened_value_comes_back() {
    let ip = [10, 0, 0, 7].into();
    let known = Known { id: Id(7), inner: Shape::Ip(ip) };
    come_back_unchanged(vec![
        Shape::Internal(Internal::LoggedIn { ip, nothing: () }.into()),
        Shape::Flattened(Flattened { known, others: HashMap::new() }.into()),
    ]);
}

#[test]
fn every_generated_shape_that_survives_json_comes_back_from_every_part() {
    // Publications and queries are not read back, so they have only the readable encoding.
    let is_readable = |it: &Shape| value::encode(it).is_ok_and(|it| value::is_readable(&it));
    let shapes = (0..).map(Shape::of_seed).filter(Shape::survives_json).filter(is_readable);
    come_back_unchanged(shapes.take(100).collect());
}

#[test]
fn what_json_cannot_hold_comes_back_too() {
    come_back_unchanged(vec![
        Shape::ByPair([((1, true), Shape::Empty)].into()),
        Shape::List(vec![Shape::Double(Double(f64::NAN)), Shape::Blob(vec![200; 50_000].into())]),
    ]);
}

#[track_caller]
fn names_the_field(place: &str, error: impl ToString) {
    assert!(error.to_string().contains(CAUSE), "{place}: {}", error.to_string());
}

#[test]
fn a_command_that_leaves_something_unreadable_is_refused_with_its_path_and_not_applied() {
    site().on(0, async |node| {
        let whole = node.sharded::<Durable<Kept>>("key");
        for place in ["state", "message", "reminder", "start", "signal", "reply"] {
            let error = whole.ask(Order::Spoil(place.into())).await.expect_err(place);
            assert!(matches!(error, CallError::NotDelivered(_, Reason::Encoding(_))), "{error}");
            names_the_field(place, error);
        }
        let event = node.sharded::<Sourced<Kept>>("key").ask(Order::Spoil("event".into())).await;
        names_the_field("event", event.unwrap_err());
        assert_eq!(held(&node, "key").await, [[], []]);
    });
}

#[test]
fn a_job_a_start_or_a_signal_that_cannot_be_read_back_is_refused_with_its_path() {
    site().on(0, async |node| {
        let queue = node.queue("shapes").unwrap();
        let flow = node.workflow(RELAY, "1");
        names_the_field("job", queue.enqueue(&unreadable()).await.unwrap_err());
        assert_eq!(queue.status().await.unwrap().enqueued, 0);
        names_the_field("start", flow.start(&unreadable()).await.unwrap_err());
        flow.start(&Shape::Empty).await.unwrap();
        names_the_field("signal", flow.signal(GO, &unreadable()).await.unwrap_err());
        let echo = node.sharded::<Async<Echo>>("key");
        names_the_field("tell", echo.tell(Shout(unreadable())).await.unwrap_err());
    });
}

#[test]
fn a_workflow_records_nothing_that_cannot_be_read_back_and_names_the_field() {
    site().on(0, async |node| {
        for place in ["activity's input", "compensation", "child", "signal", "command", "result"] {
            let flow = node.workflow(SPOILER, place);
            flow.start(&place.into()).await.unwrap();
            let blockage = flow.describe().await.unwrap().blockage.expect(place);
            assert_eq!(blockage.cause, workflow::BlockCause::Unreadable, "{blockage}");
            names_the_field(place, blockage);
            assert!(flow.history().await.unwrap().events().len() <= 1, "{place}");
        }
        let flow = node.workflow(SPOILER, "last");
        let ended = timeout(secs(9), flow.run(&"activity's result".into())).await.unwrap();
        names_the_field("activity's result", ended.unwrap_err());
    });
}

/// Each call gives an equal value, in another order.
fn unordered() -> Shape {
    let map = Shape::ByNumber((0..20).map(|key| (key, Shape::Empty)).collect());
    Shape::List(vec![map, Shape::Set((0..20).map(Id).collect())])
}

#[test]
fn equal_maps_and_sets_are_the_same_request_and_a_reordered_list_is_another() {
    site().on(0, async |node| {
        let entity = node.sharded::<Durable<Kept>>("key").keyed("once");
        let queue = node.queue("shapes").unwrap();
        let flow = node.workflow(RELAY, "1");
        for _ in 0..3 {
            assert_eq!(entity.ask(Order::Keep(unordered())).await.unwrap(), []);
            queue.enqueue(&unordered()).keyed("once").await.unwrap();
            flow.keyed("start").start(&unordered()).await.unwrap();
            flow.keyed("signal").signal(GO, &unordered()).await.unwrap();
        }
        assert_eq!(queue.status().await.unwrap().enqueued, 1);

        let Shape::List(items) = unordered() else { unreachable!() };
        let other = Shape::List(items.into_iter().rev().collect());
        let refused = entity.ask(Order::Keep(other.clone())).await.unwrap_err();
        assert_eq!(refused.reason(), &Reason::KeyReused);
        let refused = queue.enqueue(&other).keyed("once").await;
        assert!(matches!(refused, Err(jobs::Error::Call(it)) if *it.reason() == Reason::KeyReused));
        let refused = flow.keyed("start").start(&other).await;
        assert!(
            matches!(refused, Err(workflow::Error::Call(it)) if *it.reason() == Reason::KeyReused)
        );
    });
}

#[test]
fn a_hash_set_in_an_input_replays_and_a_reordered_list_is_named_as_the_cause() {
    const FLOW: Workflow<(), ()> = Workflow::new("flow");
    const STEP: Activity<(HashSet<u8>, Vec<u8>), ()> = Activity::new("step");
    let code = |list: [u8; 2]| {
        async move |ctx: workflow::Context, ()| {
            ctx.activity(STEP, &((0..20).collect(), list.into())).await
        }
    };
    let history =
        Rehearsal::new(FLOW, code([1, 2])).activity(STEP, |_| Ok(())).start(&()).history();
    assert_eq!(FLOW.runs(code([1, 2])).replay(&history), Ok(()));
    let blockage = FLOW.runs(code([2, 1])).replay(&history).unwrap_err();
    assert!(blockage.detail.contains("only in the order of a sequence"), "{blockage}");
}
