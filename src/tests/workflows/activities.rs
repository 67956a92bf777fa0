//! Retries, timeouts, lost workers and outside systems.

use super::*;

#[test]
fn attempts_share_a_key_and_only_a_final_error_or_the_last_one_reaches_the_code() {
    let (mut cluster, log) = running(async |ctx, _| {
        let retried = ctx.activity(ACT, &chore("a", Chore::Fail(3))).await?;
        let panicked = ctx.activity(ACT, &chore("b", Chore::Panic(2))).await?;
        let used_up = ctx.activity(ACT.attempts(2), &chore("c", Chore::Fail(9))).await.unwrap_err();
        let hopeless = ctx.activity(ACT, &chore("d", Chore::FailForGood)).await.unwrap_err();
        Ok(format!("{retried}, {panicked}, {used_up}, {hopeless}"))
    });
    assert_eq!(cluster.ended().unwrap(), "a 3, b 2, no luck, d has no hope");
    let runs = log.runs();
    assert_eq!(Vec::from_iter(runs.iter().map(|it| it.attempt)), [1, 2, 3, 1, 2, 1, 2, 1]);
    let keys = runs.chunk_by(|one, next| one.key == next.key).map(<[_]>::len);
    assert_eq!(Vec::from_iter(keys), [3, 2, 2, 1]);
    let queue =
        cluster.on(0, async |node| node.workflows().task_queue_status("default").await.unwrap());
    assert_eq!(
        (queue.enqueued, queue.finished, queue.failed_attempts, queue.running),
        (4, 4, 6, 0)
    );
}

#[test]
fn stale_result_of_a_paused_leader_is_refused_and_one_is_recorded() {
    let (mut cluster, log) = site(|node, _| {
        node.workflow(FLOW.runs(async |ctx, _| {
            let result = ctx.activity(ACT, &chore("a", Chore::Sleep(2500))).await?;
            ctx.sleep(secs(8)).await.map(|()| result)
        }))
    });
    cluster.start_flow();
    cluster.await_story(&log, "+a");
    let worker = log.runs()[0].node;
    cluster.pin("flow/1", worker);
    cluster.wait("the worker leads", |cluster| cluster.flow_leader() == worker);
    assert_eq!(log.story(), "+a");
    cluster.pause(worker);
    cluster.await_story(&log, "+a +a -a");
    cluster.resume(worker);
    assert_eq!(cluster.ended().unwrap(), "a 2");
    assert_eq!(log.story(), "+a +a -a -a");
    assert_eq!(cluster.recorded::<String>(EventKind::ActivityCompleted), ["a 2"]);
}

#[test]
fn sleeping_timeout_fires_although_the_workflow_was_evicted() {
    let (mut cluster, log) = site(|node, log| {
        let log = log.clone();
        node.workflow(FLOW.runs(async move |ctx, _| {
            let _dropped = Finally(|| log.story.lock().push("dropped".into()));
            let hangs = ACT.start_to_close(secs(9)).attempts(1);
            ctx.activity(hangs, &chore("a", Chore::Hang(9))).await
        }))
    });
    cluster.start_flow();
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::StartToClose);
    assert_eq!(log.story(), "+a dropped -a dropped");
    let history = cluster.flow(async |flow| flow.history().await.unwrap());
    assert_eq!(history.events().len(), 4, "eviction gives no command: {history:?}");
}

#[test]
fn stalled_stream_of_nine_goes_on_after_a_crash_and_keeps_its_order() {
    const GO: Signal<()> = Signal::new("go");
    let (mut cluster, _) = running(async |ctx, _| {
        let step =
            |n: u64| ctx.activity(ACT, &chore(&n.to_string(), Chore::Sleep(900 - n % 3 * 400)));
        let all: Vec<_> = stream::iter(0..9).map(step).buffered(3).collect().await;
        ctx.signal(GO).await?;
        all.into_iter().map(|it| Ok(it?[..1].to_owned())).collect()
    });
    for done in [2, 9] {
        cluster.wait("some have finished", |it| {
            it.recorded::<String>(EventKind::ActivityCompleted).len() >= done
        });
        cluster.lose_flow_leader();
    }
    cluster.flow(async |flow| flow.signal(GO, &()).await.unwrap());
    assert_eq!(cluster.ended().unwrap(), "012345678");
    let finished = cluster.recorded::<String>(EventKind::ActivityCompleted);
    assert_eq!((finished.len(), &*finished[0], &*finished[1]), (9, "2 1", "1 1"));
}

#[test]
fn oversized_step_is_an_error_to_catch_and_is_not_retried_and_cancel_still_works() {
    let (mut cluster, log) = running(async |ctx, _| {
        let result = ctx.activity(ACT, &chore("a", Chore::Oversized)).await.unwrap_err();
        let input =
            ctx.activity(ACT, &chore(&"x".repeat(300_000), Chore::Sleep(0))).await.unwrap_err();
        assert_eq!([result.kind(), input.kind()], [ErrorKind::Limit; 2]);
        assert!(result.message().contains("the limit is 262144"), "{result}");
        ctx.sleep(secs(3600)).await.map(|()| String::new())
    });
    cluster.run_for(secs(3));
    cluster.flow(async |flow| flow.cancel().await.unwrap());
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!((cluster.described().summary.status, &*log.story()), (Status::Cancelled, "+a -a"));
}

#[test]
fn a_silent_attempt_is_cancelled_and_the_next_has_its_details() {
    let (mut cluster, log) = running(async |ctx, _| {
        let counted = ctx.activity(ACT.heartbeat(millis(600)), &chore("a", Chore::Count)).await?;
        let silent = ACT.heartbeat(millis(300)).attempts(1);
        let error = ctx.activity(silent, &chore("b", Chore::Hang(9))).await.unwrap_err();
        Ok(format!("{counted}, {:?}", error.kind()))
    });
    assert_eq!(cluster.ended().unwrap(), "from 4, Heartbeat");
    assert_eq!(log.story(), "+a -a +a -a +b -b");
}

#[test]
fn a_dead_node_s_attempt_is_retried_at_once_with_its_details() {
    let (mut cluster, log) = running(async |ctx, _| {
        let slow = ACT.backoff(Backoff::new(secs(600), secs(600)));
        ctx.activity(slow, &chore("a", Chore::Count)).await
    });
    cluster.run_for(secs(4));
    let killed = cluster.now();
    cluster.crash(log.runs()[0].node);
    cluster.wait("it is retried", |_| log.runs().len() == 2);
    assert!(cluster.now() - killed < millis(5500), "{:?}", cluster.now() - killed);
    assert_eq!(cluster.ended().unwrap(), "from 4");
}

#[test]
fn a_stopping_node_lets_its_attempt_finish() {
    let (mut cluster, log) =
        running(async |ctx, _| ctx.activity(ACT, &chore("a", Chore::Sleep(3000))).await);
    cluster.await_story(&log, "+a");
    cluster.shutdown(log.runs()[0].node);
    assert_eq!((&*cluster.ended().unwrap(), &*log.story()), ("a 1", "+a -a"));
}

#[test]
fn an_activity_runs_only_where_its_capability_is_and_times_out_waiting_or_in_all() {
    let (mut cluster, log) = site(|node, _| {
        node.task_queue(TaskQueueSpec::new("gpu").requires("gpu"))
            .task_queue(TaskQueueSpec::new("tpu").requires("tpu"))
            .workflow(FLOW.runs(async |ctx, _| {
                for _ in 0..5 {
                    ctx.activity(ACT.queue("gpu"), &chore("g", Chore::Sleep(0))).await?;
                }
                let nowhere = ACT.queue("tpu").schedule_to_start(secs(1));
                let unstarted =
                    ctx.activity(nowhere, &chore("t", Chore::Sleep(0))).await.unwrap_err();
                let bounded = ACT.schedule_to_start(millis(500)).schedule_to_close(secs(2));
                let unended = ctx.activity(bounded, &chore("h", Chore::Hang(9))).await.unwrap_err();
                ctx.sleep(millis(200)).await?;
                Ok(format!("{:?} {:?}", unstarted.kind(), unended.kind()))
            }))
    });
    cluster.start_flow();
    assert_eq!(cluster.ended().unwrap(), "ScheduleToStart ScheduleToClose");
    assert!(log.runs()[..5].iter().all(|run| run.node == 1));
    assert!(log.story().ends_with("-g +h -h"), "a timed-out attempt is cancelled: {}", log.story());
    let left = cluster.on(0, async |node| node.workflows().task_queue_status("tpu").await.unwrap());
    assert_eq!(left.ready, 0);
    let pools = cluster.on(1, async |node| node.pools().status());
    assert_eq!(
        Vec::from_iter(pools.iter().map(|it| &it.name)),
        ["workflows.default", "workflows.gpu"]
    );
}

#[test]
fn an_outside_system_ends_an_activity_once_and_only_with_its_own_token() {
    let (mut cluster, log) = running(async |ctx, _| {
        let first = ctx.activity(ACT, &chore("a", Chore::Defer));
        let early = ctx.activity(ACT, &chore("b", Chore::Hang(9)));
        let (first, early) = futures_util::future::try_join(first, early).await?;
        let short = ACT.start_to_close(secs(1)).attempts(2);
        let late = ctx.activity(short, &chore("c", Chore::Defer)).await.unwrap_err();
        Ok(format!("{first} {early} {:?}", late.kind()))
    });
    cluster.wait("both have begun", |it| {
        it.described().activities.iter().any(|it| it.state == ActivityState::Outside)
    });
    cluster.wait("both have begun", |_| log.runs().len() == 2);
    let mut tokens = [0, 1].map(|at| log.runs()[at].token);
    tokens.rotate_left(usize::from(log.story().starts_with("+b")));
    cluster.on(0, async move |node| {
        let all = node.workflows();
        let [one, other] = tokens;
        let mixed = format!("{}{}", &one.to_string()[..32], &other.to_string()[32..]);
        let refused = all.complete_activity(mixed.parse().unwrap(), &"x").await;
        assert!(matches!(refused, Err(Error::NoActivity)));
        assert!(matches!(all.complete_activity(one, &7).await, Err(Error::Invalid(_))));
        assert!(!all.heartbeat_activity(one, &1).await.unwrap());
        all.fail_activity(one, ActivityError::retryable("again")).await.unwrap();
        all.complete_activity(other, &"early").await.unwrap();
        sleep(secs(1)).await;
    });
    assert_eq!((log.runs().len(), log.runs()[2].token), (3, tokens[0]));
    assert!(log.story().contains("-b"), "the running attempt is dropped");
    cluster.lose_flow_leader();
    cluster.on(0, async move |node| {
        node.workflows().complete_activity(tokens[0], &"first").await.unwrap();
        let again = node.workflows().complete_activity(tokens[0], &"second").await;
        assert!(matches!(again, Err(Error::NoActivity)));
    });
    assert_eq!(cluster.ended().unwrap(), "first early StartToClose");
}

#[test]
fn a_chain_of_activities_takes_one_commit_a_step_and_starves_no_other_shard() {
    let (mut cluster, _) = site(|node, _| {
        node.task_queue(TaskQueueSpec::new("gpu").requires("gpu").workers(1, 1)).workflow(
            FLOW.runs(async |ctx, steps| {
                for _ in 0..steps {
                    ctx.activity(ACT.queue("gpu"), &chore("a", Chore::Fail(0))).await?;
                }
                Ok(String::new())
            }),
        )
    });
    cluster.pin("flow/1", 1);
    cluster.settle();
    let start = cluster.now();
    cluster.flow(async |flow| flow.run(&100).await.unwrap());
    let step = (cluster.now() - start) / 100;
    let start = cluster.now();
    cluster.on(1, async |node| {
        for _ in 0..100 {
            node.workflow(FLOW, "1").retry().await.unwrap();
        }
    });
    let commit = (cluster.now() - start) / 100;
    assert!(step < commit * 3 / 2, "a step takes {step:?}, and a commit {commit:?}");

    cluster.on(0, async |node| {
        node.workflow(FLOW, "long").start(&10_000).await.unwrap();
        for id in 2..10 {
            node.workflow(FLOW, &id.to_string()).run(&1).await.unwrap();
        }
        assert!(node.workflow(FLOW, "long").describe().await.unwrap().events < 1000);
    });
}

#[test]
fn the_architect_grows_a_task_queue_s_pool_under_a_backlog() {
    let (mut cluster, _) = running(async |ctx, _| {
        let step = |_| ctx.activity(ACT, &chore("a", Chore::Sleep(2000)));
        Ok(stream::iter(0..2000).map(step).buffer_unordered(200).count().await.to_string())
    });
    cluster.wait("the pool has grown", |it| {
        it.on(0, async |node| node.pools().status()[0].workers) >= 32
    });
}
