//! Request keys and histories whose values an earlier release encoded: a backup in each of
//! `tests/fixtures/values-*`.

use std::{collections::HashSet, net::IpAddr, sync::LazyLock};

use actix::Message;
use serde::{Deserialize, Serialize};

use super::*;
use crate::{
    codec::{fixtures, shapes::Id},
    entity::{Command, Durable, Effects, State},
    jobs::QueueSpec,
    workflow::{Activity, Context, History, Signal, Workflow, WorkflowError},
};

/// Its fields are written differently for people and for machines.
#[derive(Debug, Clone, PartialEq, Message, Serialize, Deserialize)]
#[rtype("Vec<Visit>")]
struct Visit {
    id: Id,
    ip: IpAddr,
    score: f32,
}

fn visit(number: u8) -> Visit {
    Visit { id: Id(number.into()), ip: [10, 0, 0, number].into(), score: 0.1 }
}

#[derive(Default, Serialize, Deserialize)]
struct Visits(Vec<Visit>);

impl State for Visits {}

impl Command<Visit> for Visits {
    fn handle(&mut self, visit: Visit, _: &mut Effects<Durable<Self>>) -> Vec<Visit> {
        self.0.push(visit);
        self.0.clone()
    }
}

const TOUR: Workflow<Visit, Vec<Visit>> = Workflow::new("tour");
const NEXT: Signal<Visit> = Signal::new("next");
const GREET: Activity<(Visit, HashSet<Id>), Visit> = Activity::new("greet");
const UNDO: Activity<Visit, ()> = Activity::new("undo");

/// Its order is that of one process, so the release that writes a fixture can replay it.
static FRIENDS: LazyLock<HashSet<Id>> = LazyLock::new(|| (0..20).map(Id).collect());

/// Takes two signals. Its compensation is registered before the second, and runs after it.
async fn tour(ctx: Context, first: Visit) -> Result<Vec<Visit>, WorkflowError> {
    let greeted = ctx.activity(GREET, &(first.clone(), FRIENDS.clone())).await?;
    let mut all = ctx.call::<Durable<Visits>, _>(&ctx.id(), greeted).await?;
    let undone = ctx.saga(async |saga| {
        saga.compensate(UNDO, &first)?;
        all.extend([ctx.signal(NEXT).await?, ctx.signal(NEXT).await?]);
        Err::<(), _>(WorkflowError::new("undo it"))
    });
    undone.await.unwrap_err();
    Ok(all)
}

async fn start(config: Config) -> Node {
    let builder = Node::builder(config)
        .entity(Durable::<Visits>::named("visits").command::<Visit>("visit"))
        .queue(QueueSpec::<Visit>::new("visits"))
        .workflow(TOUR.runs(tour).retention(Duration::from_secs(100 * 365 * 24 * 3600)))
        .activity(GREET, async |_, (visit, _)| Ok(visit))
        .activity(UNDO, async |_, _| Ok(()));
    let node = builder.start().await.unwrap();
    node.ready(Duration::from_secs(150)).await.unwrap();
    node
}

/// Sends one request of each kind, always under the same key. The result says which were accepted.
async fn send_keyed(node: &Node, visit: Visit) -> [bool; 5] {
    let open = node.workflow(TOUR, "open");
    let ended = node.workflow(TOUR, "ended");
    let reply = node.sharded::<Durable<Visits>>("door").keyed("key").ask(visit.clone()).await;
    [
        reply.is_ok_and(|all| all == [visit.clone()]),
        node.queue("visits").unwrap().enqueue(&visit).keyed("key").await.is_ok(),
        open.keyed("start").start(&visit).await.is_ok(),
        open.keyed("signal").signal(NEXT, &visit).await.is_ok(),
        ended.keyed("both").signal_with_start(NEXT, &visit, &visit).await.is_ok(),
    ]
}

async fn write(fixture: &Path) {
    let scratch = TempDir::new().unwrap();
    let node = start(config(scratch.path().join("data"))).await;
    assert_eq!(send_keyed(&node, visit(1)).await, [true; 5]);
    let ended = node.workflow(TOUR, "ended");
    ended.signal(NEXT, &visit(2)).await.unwrap();
    ended.result().await.unwrap();
    fixtures::create(&fixture.join("history.json"), ended.history().await.unwrap().to_json());
    while node.workflow(TOUR, "open").describe().await.unwrap().signals_waiting > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    node.backup().await.unwrap().save(fixture.join("backup")).await.unwrap();
    node.shutdown().await.unwrap();
}

#[tokio::test]
async fn keys_and_histories_of_every_fixture_are_compared_in_the_encoding_that_was_recorded() {
    if let Some(new) = fixtures::wanted("values") {
        write(&new).await;
    }
    for fixture in fixtures::all("values") {
        let scratch = TempDir::new().unwrap();
        let config = config(scratch.path().join("data"));
        Archive::open(fixture.join("backup")).await.unwrap().restore(&config).await.unwrap();
        let node = start(config).await;
        assert_eq!(send_keyed(&node, visit(1)).await, [true; 5]);
        assert_eq!(send_keyed(&node, visit(9)).await, [false; 5]);
        assert_eq!(node.queue::<Visit>("visits").unwrap().status().await.unwrap().enqueued, 1);

        let exported = fs::read_to_string(fixture.join("history.json")).unwrap();
        assert_eq!(TOUR.runs(tour).replay(&History::from_json(&exported).unwrap()), Ok(()));
        let changed = TOUR.runs(async |ctx, _| tour(ctx, visit(9)).await);
        assert!(changed.replay(&History::from_json(&exported).unwrap()).is_err());

        let open = node.workflow(TOUR, "open");
        open.signal(NEXT, &visit(2)).await.unwrap();
        assert_eq!(open.describe().await.unwrap().blockage, None);
        assert_eq!(open.result().await.unwrap(), [1, 1, 2].map(visit));
        // Its history now has values of two releases.
        assert_eq!(TOUR.runs(tour).replay(&open.history().await.unwrap()), Ok(()));
        node.shutdown().await.unwrap();
    }
}
