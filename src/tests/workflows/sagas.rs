//! Compensations under cancellation, failure and failover.

use super::*;

/// `reserve`, then `charge` as given, then `fulfil`.
async fn order(ctx: Context, charge: Activity<(String, Chore), String>, how: [Chore; 2]) -> Ended {
    ctx.saga(async |saga| {
        saga.compensate(ACT, &chore("release", Chore::Sleep(10)))?;
        ctx.activity(ACT, &chore("reserve", Chore::Sleep(10))).await?;
        saga.compensate(ACT, &chore("refund", how[1]))?;
        ctx.activity(charge, &chore("charge", how[0])).await?;
        saga.compensate(ACT, &chore("cancel", Chore::Sleep(10)))?;
        ctx.activity(ACT, &chore("fulfil", Chore::Sleep(10))).await
    })
    .await
}

const UNDONE: &str = "+reserve -reserve +charge -charge +refund -refund +release -release";

#[test]
fn cancelled_saga_refunds_only_after_charge_has_ended_timed_out_or_stopped() {
    let bounded = ACT.start_to_close(secs(3));
    for (charge, how, completed) in
        [(ACT, Chore::Sleep(3000), 4), (bounded, Chore::Hang(9), 3), (ACT, Chore::Beat, 3)]
    {
        let (mut cluster, log) = running(move |ctx, _| order(ctx, charge, [how, Chore::Sleep(10)]));
        cluster.await_story(&log, "+charge");
        cluster.flow(async |flow| flow.cancel().await.unwrap());
        assert!(log.story().ends_with("+charge"));
        // The new leader must know that it waits for the attempt, and must not retry it.
        let elsewhere = (cluster.flow_leader() + 1) % 3;
        cluster.pin("flow/1", elsewhere);
        assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(
            (&*log.story(), cluster.described().summary.status),
            (UNDONE, Status::Cancelled)
        );
        assert_eq!(cluster.recorded::<String>(EventKind::ActivityCompleted).len(), completed);
    }
}

#[test]
fn a_cancellation_between_two_attempts_ends_the_retries() {
    let slow = ACT.backoff(Backoff::new(secs(4), secs(4)));
    let (mut cluster, log) =
        running(move |ctx, _| order(ctx, slow, [Chore::Fail(9), Chore::Sleep(10)]));
    cluster.await_story(&log, "-charge");
    cluster.run_for(millis(200));
    let waiting = cluster.described().activities.remove(0);
    assert_eq!(
        (waiting.state, waiting.attempt, waiting.error),
        (ActivityState::Waiting, 2, Some("no luck".into()))
    );
    cluster.flow(async |flow| flow.cancel().await.unwrap());
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::Cancelled);
    cluster.run_for(secs(5));
    assert_eq!(log.story(), UNDONE);
}

#[test]
fn a_saga_that_loses_a_race_is_undone_before_its_workflow_ends() {
    let (mut cluster, log) = running(async |ctx, _| {
        let order = order(ctx.clone(), ACT, [Chore::Sleep(3000), Chore::Sleep(10)]);
        Ok(ctx.timeout(secs(1), order).await?.unwrap_or("too slow".into()))
    });
    cluster.run_for(millis(1500));
    let elsewhere = (cluster.flow_leader() + 1) % 3;
    cluster.pin("flow/1", elsewhere);
    assert_eq!((&*cluster.ended().unwrap(), &*log.story()), ("too slow", UNDONE));
}

#[test]
fn a_failed_compensation_skips_none_hides_nothing_and_waits_for_an_operator() {
    let (mut cluster, log) = site(|node, _| {
        let code = |ctx, _| order(ctx, ACT, [Chore::FailForGood; 2]);
        node.workflow(FLOW.runs(code).retention(secs(60)))
    });
    cluster.start_flow();
    assert_eq!(
        (cluster.ended().unwrap_err().message(), &*log.story()),
        ("charge has no hope", UNDONE)
    );
    cluster.run_for(secs(62));
    cluster.lose_flow_leader();
    let listed = cluster.on(0, async |node| {
        let filter = crate::workflow::Filter::default().with_failed_compensations();
        node.workflows().list(&filter, None, 10).await.unwrap().workflows
    });
    assert_eq!((listed.len(), listed[0].failed_compensations), (1, 1));
    let failed = cluster.described().activities.remove(0);
    assert_eq!(
        (failed.state, failed.error),
        (ActivityState::Failed, Some("refund has no hope".into()))
    );

    assert_eq!(cluster.flow(async |flow| flow.retry().await.unwrap()), 1);
    cluster.wait("it fails again", |it| it.described().summary.failed_compensations == 1);
    let history = cluster.flow(async |flow| flow.history().await.unwrap());
    let same_code = FLOW.runs(|ctx, _| order(ctx, ACT, [Chore::FailForGood; 2]));
    assert_eq!(
        (same_code.replay(&history), history.events().last().unwrap().kind()),
        (Ok(()), EventKind::ActivityFailed)
    );

    log.is_cured.store(true, Relaxed);
    assert_eq!(cluster.flow(async |flow| flow.retry().await.unwrap()), 1);
    cluster.await_deletion();
    assert_eq!(log.story(), format!("{UNDONE} +refund -refund +refund -refund"));
    let runs = log.runs();
    assert!(runs[2].key == runs[4].key && runs[2].key == runs[5].key);
}

#[test]
fn termination_runs_no_code_and_drops_the_attempt() {
    let (mut cluster, log) = running(|ctx, _| order(ctx, ACT, [Chore::Hang(9), Chore::Sleep(10)]));
    cluster.await_story(&log, "+charge");
    cluster.flow(async |flow| flow.terminate("by hand").await.unwrap());
    let error = cluster.ended().unwrap_err();
    assert_eq!(
        (error.kind(), error.message()),
        (ErrorKind::Terminated, "it was terminated: by hand")
    );
    cluster.run_for(millis(300));
    assert_eq!(log.story(), "+reserve -reserve +charge -charge");
    assert!(matches!(cluster.flow(async |flow| flow.cancel().await), Err(Error::Ended)));
}

#[test]
fn a_worker_that_is_cut_off_drops_its_attempt_when_its_lease_ends() {
    let (mut cluster, log) = site(|node, _| {
        let charge = ACT.queue("gpu").attempts(1);
        node.task_queue(TaskQueueSpec::new("gpu").requires("gpu").lease(secs(3))).workflow(
            FLOW.runs(move |ctx, _| order(ctx, charge, [Chore::Hang(9), Chore::Sleep(10)])),
        )
    });
    cluster.pin("flow/1", 0);
    cluster.settle();
    cluster.start_flow();
    cluster.await_story(&log, "+charge");
    cluster.run_for(secs(4));
    assert!(log.story().ends_with("+charge"), "a lease that is renewed ends nothing");
    cluster.isolate(1);
    cluster.run_for(millis(3100));
    assert!(log.story().contains("-charge"), "{}", log.story());
    cluster.heal();
    assert!(cluster.ended().is_err());
    assert_eq!(log.story(), UNDONE);
}
