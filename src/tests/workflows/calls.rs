//! Calls to an entity that cannot handle them, and targets that are behind.

use super::*;
use crate::{
    entity::{Command, Durable, Effects, State},
    env::sabotage::{self, Guard},
    workflow::Warning,
};

#[derive(Default, Serialize, Deserialize)]
struct Till(u64);

impl State for Till {}

/// Adds to the total, and gives that. With the flag it fails on a node that is not cured.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Pay(u64, bool);

thread_local! {
    /// A simulated cluster runs on its test's thread.
    static IS_CURED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Command<Pay> for Till {
    fn handle(&mut self, Pay(amount, fails): Pay, _: &mut Effects<Durable<Self>>) -> u64 {
        if fails && !IS_CURED.get() {
            inject_panic();
        }
        self.0 += amount;
        self.0
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Slow;

impl State for Slow {}

impl Command<Pay> for Slow {
    fn handle(&mut self, Pay(amount, _): Pay, _: &mut Effects<Durable<Self>>) -> u64 {
        crate::sim::spend(secs(4));
        amount
    }
}

/// A saga that pays 5, and gives up after as many milliseconds as its input says.
fn paying(fails: bool) -> (Cluster, Log) {
    IS_CURED.set(false);
    site(move |node, _| {
        let flow = FLOW.runs(async move |ctx, limit| {
            ctx.saga(async |saga| {
                saga.compensate(ACT, &chore("undo", Chore::Sleep(0)))?;
                let call = ctx.call::<Durable<Till>, _>("till", Pay(5, fails));
                let total = ctx.timeout(millis(limit), call).await?;
                total.map(|it| it.to_string()).ok_or_else(|| WorkflowError::new("too late"))
            })
            .await
        });
        node.entity(Durable::<Till>::named("till").command::<Pay>("pay")).workflow(flow)
    })
}

fn start_paying(limit: Duration) -> (Cluster, Log) {
    let (mut cluster, log) = paying(true);
    cluster.flow(async move |flow| flow.start(&(limit.as_millis() as u64)).await.unwrap());
    (cluster, log)
}

/// Once a call that is still parked would have been applied.
fn total_after_cure(cluster: &mut Cluster) -> u64 {
    IS_CURED.set(true);
    cluster.run_for(secs(15));
    cluster.on_any(async |node| {
        node.sharded::<Durable<Till>>("till").ask(Pay(0, false)).await.unwrap()
    })
}

fn await_end(cluster: &mut Cluster) -> Ended {
    cluster.wait("it has ended", |it| it.described().summary.status.has_ended());
    cluster.ended()
}

#[test]
fn a_call_that_fails_is_described_with_its_error_and_corrected_code_applies_it() {
    let (mut cluster, log) = start_paying(secs(3600));
    cluster.run_for(secs(2));
    cluster.lose_flow_leader();
    let [call] = &cluster.described().calls[..] else { panic!("one call is pending") };
    assert_eq!((&*call.entity, &*call.key, &*call.command), ("till", "till", "pay"));
    assert!(call.error.as_ref().unwrap().contains("an injected panic"), "{call:?}");
    assert_eq!(total_after_cure(&mut cluster), 5);
    assert_eq!((&*cluster.ended().unwrap(), &*log.story()), ("5", ""));
    assert_eq!(cluster.described().calls, []);
}

#[test]
fn a_cancellation_withdraws_a_call_for_good_and_the_compensations_run() {
    let (mut cluster, log) = start_paying(secs(3600));
    cluster.run_for(secs(2));
    cluster.flow(async |flow| flow.cancel().await.unwrap());
    assert_eq!(await_end(&mut cluster).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!((&*log.story(), total_after_cure(&mut cluster)), ("+undo -undo", 0));
}

#[test]
fn a_timeout_withdraws_a_call_for_good_and_the_compensations_run() {
    let (mut cluster, log) = start_paying(secs(2));
    assert_eq!(await_end(&mut cluster).unwrap_err().message(), "too late");
    assert_eq!((&*log.story(), total_after_cure(&mut cluster)), ("+undo -undo", 0));
}

#[test]
fn a_call_that_an_earlier_release_could_not_take_back_is_withdrawn_on_replay() {
    sabotage::switch_off(Some(Guard::Withdrawal));
    let (mut cluster, log) = start_paying(secs(2));
    cluster.run_for(secs(5));
    assert_eq!((cluster.described().summary.status, &*log.story()), (Status::Running, ""));
    cluster.lose_flow_leader();
    sabotage::switch_off(None);
    assert_eq!(await_end(&mut cluster).unwrap_err().message(), "too late");
    assert_eq!((&*log.story(), total_after_cure(&mut cluster)), ("+undo -undo", 0));
}

#[test]
fn a_parent_s_compensation_waits_for_the_outcome_of_its_child_s_call() {
    const CHILD: Workflow<u64, String> = Workflow::new("child");
    let (mut cluster, log) = site(|node, _| {
        let child = CHILD.runs(async |ctx, key| {
            let key = char::from(key as u8).to_string();
            // The entity is busy for a while after it has replied.
            ctx.call::<Durable<Slow>, _>(&key, Pay(0, false)).await?;
            ctx.timeout(millis(100), ctx.call::<Durable<Slow>, _>(&key, Pay(5, false))).await?;
            Err(WorkflowError::new("too late"))
        });
        let parent = FLOW.runs(async |ctx, key| {
            ctx.saga(async |saga| {
                saga.compensate(ACT, &chore("undo", Chore::Sleep(0)))?;
                ctx.child(CHILD, "1", &key).await
            })
            .await
        });
        node.entity(Durable::<Slow>::named("slow").command::<Pay>("pay"))
            .workflow(child)
            .workflow(parent)
    });
    // The entity's node is busy for as long as its handler, so the workflows are kept off it.
    let taken = ["flow/1", "child/1"].map(|key| cluster.shard_of(key));
    let key = ["a", "b", "c", "d", "e"]
        .into_iter()
        .find(|key| !taken.contains(&cluster.shard_of(key)))
        .unwrap();
    for (key, node) in [("flow/1", 0), ("child/1", 0), (key, 1)] {
        cluster.pin(key, node);
    }
    cluster.settle();
    cluster.flow(async move |flow| flow.start(&key.as_bytes()[0].into()).await.unwrap());
    cluster.run_for(secs(2));
    let child = cluster.on(0, async |node| node.workflow(CHILD, "1").describe().await.unwrap());
    assert_eq!((child.summary.status, child.calls.len()), (Status::Failed, 1));
    assert_eq!(cluster.recorded::<(String, Chore)>(EventKind::ActivityScheduled).len(), 0);
    assert_eq!(await_end(&mut cluster).unwrap_err().message(), "too late");
    assert_eq!(log.story(), "+undo -undo");
}

#[test]
fn a_termination_withdraws_a_call_for_good() {
    let (mut cluster, _) = start_paying(secs(3600));
    cluster.run_for(secs(2));
    cluster.flow(async |flow| flow.terminate("").await.unwrap());
    cluster.run_for(secs(1));
    assert_eq!(total_after_cure(&mut cluster), 0);
}

#[test]
fn a_call_that_an_operator_discards_fails_its_step() {
    let (mut cluster, log) = start_paying(secs(3600));
    cluster.run_for(secs(2));
    cluster.on(0, async |node| {
        let parked = node.parked().list(None, 10).await.unwrap().messages;
        assert!(node.parked().discard(&parked[0].id).await.unwrap());
    });
    assert_eq!(await_end(&mut cluster).unwrap_err().kind(), ErrorKind::Failed);
    assert_eq!((&*log.story(), total_after_cure(&mut cluster)), ("+undo -undo", 0));
}

#[test]
fn a_withdrawal_that_comes_too_late_learns_that_the_call_was_applied() {
    let (mut cluster, log) = paying(false);
    cluster.flow(async |flow| flow.start(&1).await.unwrap());
    assert_eq!(await_end(&mut cluster).unwrap_err().message(), "too late");
    assert_eq!(cluster.recorded::<u64>(EventKind::EntityReplied), [5]);
    assert_eq!((&*log.story(), total_after_cure(&mut cluster)), ("+undo -undo", 5));
}

#[test]
fn workflows_that_fill_another_with_signals_are_held_back_alone_and_lose_none() {
    const SENDER: Workflow<u64, String> = Workflow::new("sender");
    const TEXT: Signal<String> = Signal::new("text");
    let (mut cluster, _) = site(|node, _| {
        let sender = SENDER.runs(async |ctx, left| {
            if left == 0 {
                return Ok(ctx.id());
            }
            ctx.send_signal(FLOW, "1", TEXT, &"x".repeat(250 * 1024))?;
            ctx.sleep(millis(20)).await?;
            ctx.continue_as_new(SENDER, &(left - 1)).await
        });
        node.workflow(sender).workflow(FLOW.runs(async |ctx, left| {
            if ctx.run() == 1 {
                ctx.signal(Signal::<()>::new("go")).await?;
                // Its signal is parked, and its end must pass that.
                ctx.child(SENDER, "child", &1).await?;
            }
            ctx.signal(TEXT).await?;
            if left == 1 { Ok(ctx.id()) } else { ctx.continue_as_new(FLOW, &(left - 1)).await }
        }))
    });
    let sender = |cluster: &mut Cluster| {
        cluster.on(0, async |node| node.workflow(SENDER, "1").describe().await.unwrap())
    };
    cluster.flow(async |flow| flow.start(&341).await.unwrap());
    cluster.on(0, async |node| node.workflow(SENDER, "1").start(&340).await.unwrap());
    cluster.run_for(secs(30));
    assert!(sender(&mut cluster).warnings.contains(&Warning::HeldBack));
    assert_eq!(cluster.described().signals_waiting, 262);
    cluster.on(0, async |node| node.workflow(SENDER, "2").run(&0).await.unwrap());
    cluster.flow(async |flow| flow.signal(Signal::new("go"), &()).await.unwrap());
    assert_eq!(await_end(&mut cluster).unwrap(), "1");
    assert!(!sender(&mut cluster).warnings.contains(&Warning::HeldBack));
}
