//! One workflow, or one type, that misbehaves or is flooded costs only its own callers.

use futures_util::{FutureExt, future::join_all};
use tokio::time::Instant;

use super::*;
use crate::{
    actor::{CallError, Reason},
    sim::spend,
    workflow::{BlockCause, Filter, Troubled},
};

const OTHER: Workflow<u64, String> = Workflow::new("other");
const TEXT: Signal<String> = Signal::new("text");
const GO: Signal<()> = Signal::new("go");

/// Ids under which workflows of `kind` share the shard of `flow/1`.
fn neighbours(node: &Node, kind: &'static str) -> impl Iterator<Item = String> + use<> {
    let node = node.clone();
    let is_near =
        move |id: &String| node.shard_of(&format!("{kind}/{id}")) == node.shard_of("flow/1");
    (2u64..).map(|number| number.to_string()).filter(is_near)
}

/// The longest that one of twenty such workflows takes, a tenth of a second apart.
async fn slowest(node: &Node, workflow: Workflow<u64, String>, kind: &'static str) -> Duration {
    let mut slowest = Duration::ZERO;
    for id in neighbours(node, kind).skip(200).take(20) {
        let began = Instant::now();
        node.workflow(workflow, &id).run(&0).await.unwrap();
        slowest = slowest.max(began.elapsed());
        sleep(millis(100)).await;
    }
    slowest
}

async fn quick(ctx: Context, _: u64) -> Ended {
    ctx.activity(ACT, &chore("quick", Chore::Sleep(0))).await
}

fn is_shed<T>(outcome: &Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Call(CallError::NotDelivered((), Reason::MailboxFull))))
}

#[test]
fn code_that_blocks_is_named_and_costs_its_neighbours_neither_time_nor_a_lease() {
    let (mut cluster, log) = site(|node, _| {
        let flow = FLOW.runs(async |ctx, role| match role {
            0 => quick(ctx, 0).await,
            1 => ctx.activity(ACT, &chore("long", Chore::Sleep(20_000))).await,
            _ => {
                ctx.signal(GO).await?;
                spend(secs(15));
                quick(ctx, 0).await
            }
        });
        node.task_queue(TaskQueueSpec::new("default").lease(secs(3))).workflow(flow)
    });
    cluster.on(0, async |node| {
        let long = node.workflow(FLOW, &neighbours(&node, "flow").next().unwrap());
        long.start(&1).await.unwrap();
        let flow = node.workflow(FLOW, "1");
        flow.start(&2).await.unwrap();
        sleep(secs(1)).await;
        let began = Instant::now();
        flow.signal(GO, &()).await.unwrap();
        let slowest = slowest(&node, FLOW, "flow").await;
        assert!(slowest < millis(400), "{slowest:?}");
        let blockage = flow.describe().await.unwrap().blockage.unwrap();
        assert_eq!(blockage.cause, BlockCause::Blocking);
        assert_eq!(flow.result().await.unwrap(), "quick 1");
        assert!(began.elapsed() < secs(16), "the blocking call was replayed");
        assert_eq!(long.result().await.unwrap(), "long 1");
    });
    assert_eq!(log.story().matches("+long").count(), 1);
}

#[test]
fn a_type_whose_every_workflow_blocks_is_refused_alone_and_all_that_began_end() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(OTHER.runs(quick)).workflow(FLOW.runs(async |ctx, _| {
            spend(secs(15));
            Ok(ctx.id())
        }))
    });
    cluster.on(0, async |node| {
        node.workflow(OTHER, "first").run(&0).await.unwrap();
        let ids: Vec<_> = neighbours(&node, "flow").take(41).collect();
        let start = async |id: &String| node.workflow(FLOW, id).start(&0).await;
        assert!(join_all(ids[1..].iter().map(start)).await.iter().all(Result::is_ok));
        let slowest = slowest(&node, OTHER, "other").await;
        assert!(slowest < millis(400), "{slowest:?}");
        sleep(secs(8)).await;
        assert!(is_shed(&start(&ids[0]).await));
        for id in &ids[1..] {
            assert_eq!(node.workflow(FLOW, id).result().await.unwrap(), *id);
        }
    });
}

#[test]
fn a_workflow_whose_code_blocks_outlives_its_leader_and_can_be_terminated() {
    let (mut cluster, _) = running(async |ctx, _| {
        spend(secs(3600));
        Ok(ctx.id())
    });
    cluster.wait("it is named", |it| it.described().blockage.is_some());
    cluster.lose_flow_leader();
    cluster.run_for(secs(5));
    assert_eq!(cluster.described().summary.status, Status::Blocked);
    cluster.flow(async |flow| flow.terminate("").await.unwrap());
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::Terminated);
}

#[test]
fn a_slow_query_is_answered_and_holds_up_no_other_workflow() {
    const SLOW: Query<u64, u64> = Query::new("slow");
    let (mut cluster, _) = site(|node, _| {
        node.workflow(OTHER.runs(quick)).workflow(FLOW.runs(async |ctx, _| {
            ctx.on_query(SLOW, |number| {
                spend(millis(1500));
                number + 1
            });
            ctx.signal(TEXT).await
        }))
    });
    cluster.start_flow();
    cluster.on(0, async |node| {
        node.workflow(OTHER, "first").run(&0).await.unwrap();
        let flow = node.workflow(FLOW, "1");
        let (answer, slowest) = tokio::join!(flow.query(SLOW, &6), slowest(&node, OTHER, "other"));
        assert_eq!(answer.unwrap(), 7);
        assert!(slowest < millis(400), "{slowest:?}");
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_blocking_call_holds_up_no_other_workflow() {
    let (release, released) = crossbeam::channel::bounded::<()>(0);
    let folder = tempfile::tempdir().unwrap();
    let flow = FLOW.runs(async move |ctx, blocks| {
        if blocks == 1 {
            let _ = released.recv();
        }
        Ok(ctx.id())
    });
    let node = Node::builder(Config::standalone(&folder)).workflow(flow).start().await.unwrap();
    node.ready(secs(60)).await.unwrap();
    let blocking = node.workflow(FLOW, "1");
    blocking.start(&1).await.unwrap();
    let id = neighbours(&node, "flow").next().unwrap();
    assert_eq!(node.workflow(FLOW, &id).run(&0).await.unwrap(), id);
    while blocking.describe().await.unwrap().summary.status != Status::Blocked {
        sleep(millis(50)).await;
    }
    drop(release);
    assert_eq!(blocking.result().await.unwrap(), "1");
    node.shutdown().await.unwrap();
}

#[test]
fn a_type_that_is_started_faster_than_it_ends_is_refused_alone() {
    let (mut cluster, _) = site(|node, _| {
        let flow = FLOW.runs(async |ctx, _| ctx.activity(ACT, &chore("a", Chore::Sleep(10))).await);
        let queue = TaskQueueSpec::new("default").workers(4, 4);
        node.task_queue(queue).workflow(flow).workflow(OTHER.runs(quick))
    });
    cluster.on(0, async |node| {
        let first = node.workflow(FLOW, "1").keyed("once");
        first.start(&0).await.unwrap();
        let mut ids = neighbours(&node, "flow");
        let mut others = neighbours(&node, "other");
        let (mut accepted, mut refused) = (Vec::new(), Vec::new());
        for _ in 0..50 {
            let batch: Vec<_> = ids.by_ref().take(100).map(|id| node.workflow(FLOW, &id)).collect();
            let outcomes = join_all(batch.iter().map(|flow| flow.start(&0))).await;
            for (flow, outcome) in batch.into_iter().zip(outcomes) {
                assert!(outcome.is_ok() || is_shed(&outcome), "{outcome:?}");
                if outcome.is_ok() { &mut accepted } else { &mut refused }.push(flow);
            }
            first.start(&0).await.unwrap();
            let few: Vec<_> = others.by_ref().take(4).map(|id| node.workflow(OTHER, &id)).collect();
            assert!(join_all(few.iter().map(|it| it.start(&0))).await.iter().all(Result::is_ok));
            let backlog = node.workflows().task_queue_status("default").await.unwrap().ready;
            assert!(backlog < 1800, "{backlog}");
        }
        assert!(matches!(refused[0].describe().await, Err(Error::NotFound)));
        accepted.pop().unwrap().result().await.unwrap();
        refused[0].run(&0).await.unwrap();
    });
}

#[test]
fn a_queue_without_workers_keeps_out_only_the_type_that_fills_it() {
    let (mut cluster, _) = site(|node, _| {
        let stuck = ACT.queue("none");
        node.task_queue(TaskQueueSpec::new("none").requires("none").capacity(1))
            .workflow(
                FLOW.runs(async move |ctx, _| ctx.activity(stuck, &chore("a", Chore::Defer)).await),
            )
            .workflow(OTHER.runs(quick))
    });
    cluster.start_flow();
    cluster.run_for(secs(1));
    cluster.on(0, async |node| {
        let [flow, other] = ["flow", "other"].map(|kind| neighbours(&node, kind).next().unwrap());
        let flow = node.workflow(FLOW, &flow);
        assert!(is_shed(&flow.start(&0).await));
        // The next is refused without a call, and only for a moment.
        assert!(flow.start(&0).now_or_never().is_some_and(|it| is_shed(&it)));
        sleep(millis(200)).await;
        assert!(flow.start(&0).now_or_never().is_none());
        node.workflow(OTHER, &other).run(&0).await.unwrap();
    });
}

#[test]
fn a_flood_of_signals_is_slowed_and_refused_and_the_shard_keeps_its_latency() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(OTHER.runs(quick)).workflow(FLOW.runs(async |ctx, _| {
            let count = std::rc::Rc::new(std::cell::Cell::new(0));
            let counted = count.clone();
            ctx.on_signal(GO, move |()| {
                spend(Duration::from_micros(300));
                counted.set(counted.get() + 1);
            });
            ctx.signal(TEXT).await.map(|_| count.get().to_string())
        }))
    });
    cluster.start_flow();
    cluster.on(0, async |node| node.workflow(OTHER, "first").run(&0).await.unwrap());
    let flood = cluster.spawn(1, async |node| {
        let flow = node.workflow(FLOW, "1");
        join_all((0..5000).map(|_| flow.signal(GO, &()))).await
    });
    let slowest = cluster.on(0, async |node| slowest(&node, OTHER, "other").await);
    assert!(slowest < millis(200), "{slowest:?}");
    let outcomes = cluster.join(flood);
    let taken = outcomes.iter().filter(|it| it.is_ok()).count();
    let refused = outcomes.iter().filter(|it| is_shed(it)).count();
    assert!(taken > 1000 && refused > 0 && taken + refused == 5000, "{taken}, {refused}");
    cluster.flow(async |flow| flow.signal(TEXT, &String::new()).await.unwrap());
    assert_eq!(cluster.ended().unwrap(), taken.to_string());
}

#[test]
fn large_signals_that_wait_are_bounded_in_bytes_and_room_returns_as_they_are_taken() {
    let (mut cluster, _) = running(async |ctx, _| {
        loop {
            ctx.signal(GO).await?;
            ctx.signal(TEXT).await?;
        }
    });
    cluster.flow(async |flow| {
        let text = "x".repeat(250 * 1024);
        for _ in 0..131 {
            flow.signal(TEXT, &text).await.unwrap();
        }
        assert!(matches!(flow.signal(TEXT, &text).await, Err(Error::Full)));
        flow.signal(GO, &()).await.unwrap();
        flow.signal(TEXT, &text).await.unwrap();
        assert!(matches!(flow.signal(TEXT, &text).await, Err(Error::Full)));
    });
}

#[test]
fn a_listing_reads_a_bounded_part_and_says_where_to_go_on() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(FLOW.runs(async |ctx, number| match number % 1000 {
            0 => Err(WorkflowError::new("rare")),
            _ => Ok(ctx.id()),
        }))
    });
    cluster.on(0, async |node| {
        let start = async |n: u64| node.workflow(FLOW, &n.to_string()).start(&n).await.unwrap();
        stream::iter(0..5000).map(start).buffer_unordered(200).count().await;
        let filter = Filter::default().status(Status::Failed);
        let list = async |after: Option<&str>| node.workflows().list(&filter, after, 100).await;
        let mut page = list(None).await.unwrap();
        let mut found = page.workflows.len();
        assert!(page.next.is_some(), "one call has read all");
        while let Some(after) = page.next {
            page = list(Some(&after)).await.unwrap();
            found += page.workflows.len();
        }
        assert_eq!(found, 5);

        let began = Instant::now();
        let crowd = join_all((0..24).map(|_| list(None))).await;
        assert!(crowd.iter().all(Result::is_ok) && began.elapsed() < secs(3));
        let mob = join_all((0..300).map(|_| list(None))).await;
        assert!(mob.iter().any(is_shed) && mob.iter().all(|it| it.is_ok() || is_shed(it)));
    });
}

#[test]
fn each_leader_counts_its_blocked_workflows_and_failed_compensations_also_after_a_failover() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(OTHER.runs(async |_, _| inject_panic())).workflow(FLOW.runs(
            async |ctx, _| {
                ctx.saga(async |saga| {
                    saga.compensate(ACT, &chore("a", Chore::FailForGood))?;
                    saga.compensate(ACT, &chore("b", Chore::FailForGood))?;
                    Err(WorkflowError::new("no"))
                })
                .await
            },
        ))
    });
    let counted = |cluster: &mut Cluster| -> [Troubled; 2] {
        cluster.run_for(secs(3));
        let leader = cluster.flow_leader();
        let attention = cluster.on(leader, async |node| node.workflows().attention());
        [attention.blocked, attention.failed_compensations]
    };
    cluster.start_flow();
    let began = cluster.on(0, async |node| {
        let ids: Vec<_> = neighbours(&node, "other").take(150).collect();
        for id in &ids {
            node.workflow(OTHER, id).start(&0).await.unwrap();
        }
        node.workflow(OTHER, &ids[0]).describe().await.unwrap().summary.started_ms
    });
    for _ in 0..2 {
        let [blocked, failed] = counted(&mut cluster);
        assert_eq!((blocked.count, blocked.examples.len()), (150, 5));
        assert!(blocked.oldest_ms.unwrap().abs_diff(began) < 100);
        assert_eq!((failed.count, &*failed.examples), (1, &["flow/1".to_owned()][..]));
        cluster.lose_flow_leader();
    }
    cluster.on(0, async |node| {
        node.workflow(FLOW, "1").dismiss_compensations().await.unwrap();
        let id = neighbours(&node, "other").next().unwrap();
        node.workflow(OTHER, &id).terminate("").await.unwrap();
    });
    assert_eq!(counted(&mut cluster).map(|it| it.count), [149, 0]);
    let everywhere = (0..3).map(|node| cluster.on(node, async |it| it.workflows().attention()));
    assert_eq!(everywhere.map(|it| it.blocked.count).sum::<u64>(), 149);
}
