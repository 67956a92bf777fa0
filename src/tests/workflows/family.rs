//! Children, entities, and other workflows.

use super::*;
use crate::entity::{Command, Durable, Effects, State};

const CHILD: Workflow<u64, String> = Workflow::new("child");
const NUMBER: Signal<u64> = Signal::new("number");

#[derive(Default, Serialize, Deserialize)]
struct Till(u64);

impl State for Till {}

/// Counts, and has the workflow `child/sum` hear of it, which the first count starts.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Ring;

impl Command<Ring> for Till {
    fn handle(&mut self, _: Ring, effects: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += 1;
        effects.start_workflow(CHILD, "sum", &self.0);
        effects.signal_workflow(CHILD, "sum", NUMBER, &self.0);
        self.0
    }
}

#[test]
fn lost_receipt_repeats_no_call_to_an_entity_and_no_signal_from_one() {
    let (mut cluster, _) = site(|node, _| {
        node.entity(Durable::<Till>::named("till").command::<Ring>("ring"))
            .workflow(FLOW.runs(async |ctx, _| {
                for expected in 1..=200 {
                    assert_eq!(ctx.call::<Durable<Till>, _>("till", Ring).await?, expected);
                }
                Ok("done".into())
            }))
            .workflow(CHILD.runs(async |ctx, first| {
                let mut all = Vec::new();
                while let Some(number) = ctx.timeout(secs(3600), ctx.signal(NUMBER)).await? {
                    all.push(number);
                }
                Ok(format!("{first} {}", all == Vec::from_iter(1..=200)))
            }))
    });
    assert_ne!(cluster.shard_of("flow/1"), cluster.shard_of("till"));
    cluster.pin("flow/1", 0);
    cluster.pin("till", 1);
    cluster.settle();
    cluster.start_flow();
    // Messages arrive, and their acknowledgements are lost, in one direction and then the other.
    for (round, (from, to)) in (0..).zip([(1, 0), (0, 1), (1, 0), (0, 1)]) {
        cluster.run_for(millis(300 + round * 35));
        assert_eq!(cluster.described().summary.status, Status::Running);
        cluster.cut_one_way(from, to);
        cluster.run_for(secs(3));
        cluster.heal();
    }
    assert_eq!(cluster.ended().unwrap(), "done");
    cluster.run_for(secs(2));
    cluster.skip(secs(7200));
    assert_eq!(
        cluster.on(2, async |node| node.workflow(CHILD, "sum").result().await.unwrap()),
        "1 true"
    );
}

fn with_children(
    code: impl AsyncFn(Context, u64) -> Ended + Clone + Send + Sync + 'static,
) -> (Cluster, Log) {
    site(move |node, _| {
        node.workflow(FLOW.runs(code.clone())).workflow(CHILD.runs(async |ctx, how| match how {
            0 => Ok(ctx.id()),
            1 => Err(WorkflowError::new("the child has failed")),
            _ => {
                let number = ctx.signal(NUMBER).await;
                ctx.shielded().activity(ACT, &chore(&ctx.id(), Chore::Sleep(300))).await?;
                Ok(number?.to_string())
            }
        }))
    })
}

fn child_status(cluster: &mut Cluster, id: &'static str) -> Status {
    cluster
        .on(0, async move |node| node.workflow(CHILD, id).describe().await.unwrap().summary.status)
}

#[test]
fn a_parent_gets_each_child_s_end_and_touches_no_stranger_that_has_the_id() {
    let (mut cluster, _) = with_children(async |ctx, _| {
        let result = ctx.child(CHILD, "good", &0).await?;
        let failure = ctx.child(CHILD, "bad", &1).await.unwrap_err();
        let taken = ctx.child(CHILD, "stranger", &0).await.unwrap_err();
        crate::workflow::select(ctx.child(CHILD, "stranger", &0), std::future::ready(())).await;
        ctx.start(CHILD, "detached", &2)?;
        ctx.send_signal(CHILD, "detached", NUMBER, &7)?;
        Ok(format!("{result}, {failure}, {:?}", taken.kind()))
    });
    cluster.on(0, async |node| node.workflow(CHILD, "stranger").start(&2).await.unwrap());
    cluster.start_flow();
    assert_eq!(cluster.ended().unwrap(), "good, the child has failed, AlreadyStarted");
    cluster.run_for(secs(1));
    assert_eq!(
        cluster.on(0, async |node| node.workflow(CHILD, "detached").result().await.unwrap()),
        "7"
    );
    assert_eq!(child_status(&mut cluster, "stranger"), Status::Running);
}

#[test]
fn a_cancelled_parent_waits_for_its_child_to_clean_up_and_a_terminated_one_cancels_it() {
    let (mut cluster, log) =
        with_children(async |ctx, _| ctx.child(CHILD, &format!("of-{}", ctx.id()), &2).await);
    cluster.start_flow();
    cluster.flow(async |flow| flow.cancel().await.unwrap());
    assert_eq!(
        (cluster.ended().unwrap_err().kind(), &*log.story()),
        (ErrorKind::Cancelled, "+of-1 -of-1")
    );
    cluster.on(0, async |node| {
        node.workflow(FLOW, "2").start(&0).await.unwrap();
        node.workflow(FLOW, "2").terminate("").await.unwrap();
    });
    cluster.await_story(&log, "-of-2");
    cluster.wait("the child is cancelled", |it| child_status(it, "of-2") == Status::Cancelled);
}

#[test]
fn no_number_of_signals_by_mail_keeps_out_a_child_s_end_and_all_are_deleted() {
    let (mut cluster, _) = site(|node, _| {
        let parent = FLOW.runs(async |ctx, _| ctx.child(CHILD, "talker", &0).await);
        node.workflow(parent.retention(secs(60))).workflow(CHILD.runs(async |ctx, _| {
            for number in 0..20_100 {
                ctx.send_signal(FLOW, "1", NUMBER, &number)?;
                if number % 1000 == 0 {
                    ctx.sleep(millis(1)).await?;
                }
            }
            Ok("all sent".into())
        }))
    });
    cluster.start_flow();
    cluster.wait("it has ended", |it| it.described().summary.status.has_ended());
    assert_eq!(
        (&*cluster.ended().unwrap(), cluster.described().signals_waiting),
        ("all sent", 20_100)
    );
    cluster.await_deletion();
    cluster.wait("nothing is left", |it| it.stored_in(crate::shard::Table::Events) == 0);
}
