//! Signals, queries and continue-as-new.

use std::{cell::RefCell, rc::Rc};

use super::*;
use crate::workflow::{Warning, select};

const NUMBER: Signal<u64> = Signal::new("number");
const GO: Signal<()> = Signal::new("go");
const SEEN: Query<(), Vec<u64>> = Query::new("seen");

#[test]
fn lost_signals_none_of_ten_thousand_across_continue_as_new_and_failovers() {
    let (mut cluster, _) = running(async |ctx, mut next| {
        while next < 10_000 {
            let number = ctx.signal(NUMBER).await?;
            if number != next {
                return Err(WorkflowError::new(format!("{number} came in place of {next}")));
            }
            next += 1;
            if next % 500 == 0 {
                // This future is given a signal and never reads it, so the next run must.
                let mut unread = Box::pin(ctx.signal(NUMBER));
                select(&mut unread, std::future::ready(())).await;
                ctx.sleep(millis(20)).await?;
                return ctx.continue_as_new(FLOW, &next).await;
            }
        }
        Ok(format!("{next} in {} runs", ctx.run()))
    });
    let leader = cluster.flow_leader();
    let sender = cluster.spawn((leader + 1) % 3, async |node| {
        let flow = node.workflow(FLOW, "1");
        let send = async |number| flow.signal(NUMBER, &number).await.unwrap();
        stream::iter(0..10_000).map(send).buffered(30).count().await
    });
    cluster.run_for(secs(2));
    assert!(!sender.is_done());
    cluster.lose_flow_leader();
    assert_eq!(cluster.join(sender), 10_000);
    assert_eq!(cluster.ended().unwrap(), "10000 in 21 runs");
    assert_eq!(cluster.described().signals_waiting, 0);
}

#[test]
fn early_signals_are_kept_in_order_and_a_query_sees_them_even_after_the_end() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(FLOW.runs(async |ctx, _| {
            let seen = Rc::new(RefCell::new(Vec::new()));
            let shown = seen.clone();
            let kept = seen.clone();
            ctx.on_query(SEEN, move |()| shown.borrow().clone());
            ctx.signal(GO).await?;
            ctx.on_signal(NUMBER, move |number| kept.borrow_mut().push(number));
            let is_full =
                ctx.timeout(secs(600), ctx.wait_until(|| seen.borrow().len() > 600)).await?;
            Ok(format!("{is_full:?}"))
        }))
    });
    cluster.flow(async |flow| {
        assert!(matches!(flow.signal(NUMBER, &0).await, Err(Error::NotFound)));
        let send = async |number| flow.signal_with_start(NUMBER, &number, &0).await.unwrap();
        let started: Vec<_> = stream::iter(0..600).map(send).buffered(100).collect().await;
        assert!(started[0] && !started[1..].contains(&true));
        flow.signal(Signal::new("number"), &"no number".to_owned()).await.unwrap();
        assert!(flow.query(SEEN, &()).await.unwrap().is_empty());
        assert_eq!(flow.describe().await.unwrap().signals_waiting, 601);
        flow.signal(GO, &()).await.unwrap();
        assert_eq!(flow.query(SEEN, &()).await.unwrap(), Vec::from_iter(0..600));
        let unknown = flow.query(Query::<(), ()>::new("other"), &()).await.unwrap_err();
        assert!(unknown.to_string().ends_with("it has: seen"), "{unknown}");
        for _ in 0..2 {
            flow.keyed("last").signal(NUMBER, &600).await.unwrap();
        }
        assert!(matches!(flow.signal(NUMBER, &601).await, Err(Error::Ended)));
    });
    assert_eq!(cluster.ended().unwrap(), "Some(())");
    cluster.lose_flow_leader();
    assert_eq!(
        cluster.flow(async |flow| flow.query(SEEN, &()).await.unwrap()),
        Vec::from_iter(0..=600)
    );
    assert_eq!(cluster.described().warnings, [Warning::BadSignal]);
}

#[test]
fn a_workflow_refuses_signals_beyond_its_bounds_and_keeps_the_rest() {
    let (mut cluster, _) = running(async |ctx, _| Ok(ctx.signal(NUMBER).await?.to_string()));
    cluster.flow(async |flow| {
        let named = |n: usize| Signal::<()>::new(n.to_string().leak());
        let send = async |n| flow.signal(named(n), &()).await;
        let sent: Vec<_> = stream::iter(0..130).map(send).buffered(130).collect().await;
        assert!(sent[..128].iter().all(Result::is_ok) && matches!(sent[128], Err(Error::Full)));
        // The one that it waits for needs no room.
        flow.signal(NUMBER, &7).await.unwrap();
    });
    assert_eq!((&*cluster.ended().unwrap(), cluster.described().signals_waiting), ("7", 128));
}

#[test]
fn a_cancellation_outlasts_continue_as_new_and_an_old_run_s_steps_reach_no_new_one() {
    let (mut cluster, log) = running(async |ctx, run| match run {
        0 => {
            let late = ctx.activity(ACT, &chore("late", Chore::Sleep(1000)));
            select(late, ctx.sleep(millis(300))).await;
            ctx.continue_as_new(FLOW, &1).await
        }
        1 => {
            assert_eq!(ctx.activity(ACT, &chore("new", Chore::Sleep(1500))).await?, "new 1");
            let cancelled = ctx.wait_until(|| false).await;
            assert_eq!(ctx.continue_as_new(FLOW, &2).await.map(drop), cancelled);
            ctx.shielded().continue_as_new(FLOW, &2).await
        }
        _ => ctx.sleep(secs(3600)).await.map(|()| String::new()),
    });
    cluster.await_story(&log, "-new");
    cluster.run_for(millis(200));
    cluster.flow(async |flow| flow.cancel().await.unwrap());
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(cluster.described().run, 3);
}

#[test]
fn a_workflow_that_never_waits_holds_up_no_other_and_can_be_terminated() {
    let (mut cluster, _) = running(async |ctx, run| ctx.continue_as_new(FLOW, &(run + 1)).await);
    cluster.wait("it has given way twice", |cluster| cluster.described().run > 600);
    cluster.flow(async |flow| flow.terminate("").await.unwrap());
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::Terminated);
}

#[test]
fn a_skipped_signal_is_in_the_history_and_its_warning_outlasts_the_run() {
    let (mut cluster, _) = running(async |ctx, _| {
        let number = ctx.signal(NUMBER).await?;
        ctx.continue_as_new(FLOW, &number).await
    });
    cluster.flow(async |flow| flow.signal(Signal::new("number"), &"one".to_owned()).await.unwrap());
    assert_eq!(cluster.recorded::<String>(EventKind::SignalReceived), ["one"]);
    assert_eq!(cluster.described().warnings, [Warning::BadSignal]);
    cluster.flow(async |flow| flow.signal(NUMBER, &1).await.unwrap());
    let next = cluster.described();
    assert_eq!((next.run, &*next.warnings), (2, &[Warning::BadSignal][..]));
}
