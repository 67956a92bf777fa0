//! Leaders that lack the task queue of an open activity.

use super::*;
use crate::{
    shard::Table,
    workflow::{BlockCause, Either, select},
};

/// With the task queue `old`, for as long as the flag says so when a node starts.
fn with_old_queue(
    code: impl AsyncFn(Context, u64) -> Ended + Clone + Send + Sync + 'static,
) -> (Cluster, Log, impl Fn(&mut Cluster, bool)) {
    let has_old = Arc::new(AtomicBool::new(true));
    let deployed = has_old.clone();
    let (cluster, log) = site(move |node, _| {
        let node = node.workflow(FLOW.runs(code.clone()).retention(secs(60)));
        if deployed.load(Relaxed) {
            node.task_queue(TaskQueueSpec::new("old"))
        } else {
            node.dropped("tasks:old")
        }
    });
    let deploy = move |cluster: &mut Cluster, with_old: bool| {
        has_old.store(with_old, Relaxed);
        (0..3).for_each(|node| cluster.crash(node));
        (0..3).for_each(|node| cluster.restart(node));
        cluster.settle();
    };
    (cluster, log, deploy)
}

#[test]
fn a_missing_queue_blocks_its_workflow_which_keeps_results_and_sets_no_alarm() {
    let (mut cluster, log, deploy) = with_old_queue(async |ctx, _| {
        let old = ACT.queue("old").schedule_to_close(secs(300));
        let stranded = ctx.activity(old, &chore("a", Chore::Hang(9)));
        match select(stranded, ctx.activity(ACT, &chore("b", Chore::Hang(2)))).await {
            Either::First(result) | Either::Second(result) => result,
        }
    });
    cluster.start_flow();
    cluster.wait("both have begun", |_| log.runs().len() == 2);
    deploy(&mut cluster, false);
    cluster.wait("the other's result is kept", |it| it.described().activities.len() == 1);
    let blockage = cluster.described().blockage.unwrap();
    assert_eq!((blockage.cause, blockage.step), (BlockCause::MissingCode, 1));
    assert!(blockage.detail.contains(r#"no task queue "old""#), "{blockage}");
    cluster.flow(async |flow| flow.cancel().await.unwrap());
    cluster.skip(secs(400));
    cluster.run_for(secs(2));
    assert_eq!(
        (cluster.described().summary.status, cluster.stored_in(Table::Due)),
        (Status::Blocked, 0)
    );
    deploy(&mut cluster, true);
    assert_eq!(cluster.ended().unwrap(), "b 2");
}

#[test]
fn a_task_that_a_termination_left_behind_reaches_no_later_workflow_of_that_id() {
    for how in [Chore::Defer, Chore::Hang(9)] {
        let (mut cluster, log, deploy) = with_old_queue(async move |ctx, life| match life {
            0 => ctx.activity(ACT.queue("old"), &chore("first", how)).await,
            _ => ctx.activity(ACT, &chore("second", Chore::Defer)).await,
        });
        cluster.start_flow();
        cluster.await_story(&log, "+first");
        cluster.run_for(millis(300));
        deploy(&mut cluster, false);
        assert_eq!(cluster.described().summary.status, Status::Blocked);
        cluster.flow(async |flow| flow.terminate("").await.unwrap());
        cluster.await_deletion();
        cluster.flow(async |flow| flow.start(&1).await.unwrap());
        cluster.await_story(&log, "-second");
        cluster.run_for(millis(300));

        deploy(&mut cluster, true);
        cluster.run_for(secs(1));
        let [first, second] = [0, 1].map(|at| log.runs()[at].token);
        let left = cluster.on(0, async move |node| {
            let refused = node.workflows().complete_activity(first, &"wrong").await;
            assert!(matches!(refused, Err(Error::NoActivity)));
            node.workflows().complete_activity(second, &"right").await.unwrap();
            node.workflows().task_queue_status("old").await.unwrap()
        });
        assert_eq!((&*cluster.ended().unwrap(), log.runs().len()), ("right", 2));
        assert_eq!((left.enqueued, left.finished), (1, 1));
    }
}
