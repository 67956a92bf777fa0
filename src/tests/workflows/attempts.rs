//! No compensation begins while its action runs, and no type of activity holds up another.

use super::*;
use crate::sim::spend;

const UNDONE: &str = "+charge -charge +refund -refund";

/// Runs on node `b` alone.
const CHARGE: Activity<(String, Chore), String> = ACT.queue("gpu").attempts(1);

const OTHER: Workflow<u64, String> = Workflow::new("other");

const QUICK: Activity<(), String> = Activity::new("quick");

async fn undoing(ctx: &Context, action: impl Future<Output = Ended>) -> Ended {
    ctx.saga(async |saga| {
        saga.compensate(ACT, &chore("refund", Chore::Sleep(10)))?;
        action.await
    })
    .await
}

async fn hanging(ctx: Context, charge: Activity<(String, Chore), String>) -> Ended {
    undoing(&ctx, ctx.activity(charge, &chore("charge", Chore::Hang(9)))).await
}

/// The workflow's shard is led by `leader`, and its charge has begun.
fn charging(
    leader: usize,
    describe: impl Fn(Builder, &Log) -> Builder + 'static,
) -> (Cluster, Log) {
    let (mut cluster, log) = site(move |node, log| {
        describe(node.task_queue(TaskQueueSpec::new("gpu").requires("gpu")), log)
    });
    cluster.pin("flow/1", leader);
    cluster.settle();
    cluster.start_flow();
    cluster.await_story(&log, "+charge");
    (cluster, log)
}

impl Cluster {
    /// An id for a workflow of the type `OTHER` on the shard of `flow/1`.
    fn neighbour(&mut self) -> String {
        self.on_any(async |node| {
            let is_near =
                |id: &String| node.shard_of(&format!("other/{id}")) == node.shard_of("flow/1");
            (0..).map(|id: u32| id.to_string()).find(is_near).unwrap()
        })
    }

    fn assert_undone_in_order(&mut self, log: &Log) {
        self.await_story(log, "-refund");
        assert_eq!(log.story(), UNDONE);
    }
}

#[test]
fn lost_datagrams_bring_no_refund() {
    for span in [1250, 20_000] {
        let (mut cluster, log) = charging(0, move |node, _| {
            node.workflow(FLOW.runs(async move |ctx, _| {
                let charge = ctx.activity(CHARGE, &chore("charge", Chore::Sleep(span + 2000)));
                undoing(&ctx, charge).await
            }))
        });
        cluster.lose_datagrams(millis(span));
        assert_eq!(
            (cluster.ended().ok(), &*log.story()),
            (Some("charge 1".into()), "+charge -charge")
        );
    }
}

#[test]
fn a_refund_waits_for_a_charge_that_is_cut_off_whoever_leads_and_however_clocks_drift() {
    for (leader, charge) in [(0, CHARGE), (1, CHARGE), (0, CHARGE.schedule_to_close(secs(1)))] {
        let (mut cluster, log) = charging(leader, move |node, _| {
            node.workflow(FLOW.runs(move |ctx, _| hanging(ctx, charge)))
        });
        for (host, drift) in cluster.world.hosts.iter_mut().zip([0.024, -0.024, 0.024]) {
            host.drift = drift;
        }
        cluster.isolate(1);
        cluster.assert_undone_in_order(&log);
    }
}

#[test]
fn a_refund_waits_for_a_charge_that_is_cut_off_and_is_cancelled_or_dropped() {
    for is_cancelled in [false, true] {
        let (mut cluster, log) = charging(0, move |node, _| {
            node.workflow(FLOW.runs(async move |ctx, _| {
                let limit = secs(if is_cancelled { 600 } else { 1 });
                let ended = ctx.timeout(limit, hanging(ctx.clone(), ACT.queue("gpu"))).await?;
                Ok(ended.unwrap_or_default())
            }))
        });
        cluster.isolate(1);
        if is_cancelled {
            cluster.flow(async |flow| flow.cancel().await.unwrap());
        }
        cluster.assert_undone_in_order(&log);
    }
}

#[test]
fn a_refund_waits_until_a_distant_node_has_heard_that_the_charge_is_over() {
    for (by_token, kind) in [(false, ErrorKind::ScheduleToClose), (true, ErrorKind::Failed)] {
        let charge = CHARGE.schedule_to_close(secs(if by_token { 600 } else { 2 }));
        let (mut cluster, log) = charging(0, move |node, _| {
            node.workflow(FLOW.runs(move |ctx, _| hanging(ctx, charge)))
        });
        [0, 2].into_iter().for_each(|node| cluster.delay(1, node, millis(150)));
        let token = log.runs()[0].token;
        if by_token {
            cluster.on(0, async move |node| {
                let all = node.workflows();
                all.fail_activity(token, ActivityError::fatal("declined")).await.unwrap();
                let second = all.complete_activity(token, &"paid").await;
                assert!(matches!(second, Err(Error::NoActivity)), "{second:?}");
            });
        }
        cluster.assert_undone_in_order(&log);
        assert_eq!(cluster.ended().unwrap_err().kind(), kind);
    }
}

#[test]
fn a_refund_waits_for_a_charge_that_blocks_its_scheduler_beyond_its_timeout() {
    const BLOCKS: Activity<(), String> = Activity::new("blocks").queue("gpu").attempts(1);
    let (mut cluster, log) = charging(0, |node, log| {
        let log = log.clone();
        let blocks = async move |_, ()| {
            log.story.lock().push("+charge".into());
            let _end = Finally(|| log.story.lock().push("-charge".into()));
            sleep(millis(100)).await;
            spend(secs(7));
            std::future::pending().await
        };
        node.activity(BLOCKS, blocks).workflow(FLOW.runs(async |ctx, _| {
            undoing(&ctx, ctx.activity(BLOCKS.start_to_close(secs(1)), &())).await
        }))
    });
    cluster.run_for(secs(5));
    let open = cluster.described().activities;
    assert_eq!(Vec::from_iter(open.iter().map(|it| &it.name)), ["blocks"]);
    cluster.assert_undone_in_order(&log);
    assert_eq!(cluster.ended().unwrap_err().kind(), ErrorKind::StartToClose);
}

#[test]
fn a_parent_s_refund_waits_for_the_charge_of_a_child_that_is_terminated() {
    let (mut cluster, log) = site(|node, _| {
        let charge =
            async |ctx: Context, _| ctx.activity(CHARGE, &chore("charge", Chore::Hang(9))).await;
        node.task_queue(TaskQueueSpec::new("gpu").requires("gpu"))
            .workflow(OTHER.runs(async |ctx, _| undoing(&ctx, ctx.child(FLOW, "1", &0)).await))
            .workflow(FLOW.runs(charge))
    });
    cluster.pin("flow/1", 0);
    cluster.settle();
    let id = cluster.neighbour();
    cluster.on(0, async move |node| node.workflow(OTHER, &id).start(&0).await.unwrap());
    cluster.await_story(&log, "+charge");
    cluster.isolate(1);
    cluster.flow(async |flow| flow.terminate("").await.unwrap());
    cluster.assert_undone_in_order(&log);
}

#[test]
fn a_refund_waits_for_the_charge_of_a_grandchild_whose_parent_has_ended() {
    const MIDDLE: Workflow<u64, String> = Workflow::new("middle");
    for is_terminated in [false, true] {
        let (mut cluster, log) = site(move |node, _| {
            let middle = async move |ctx: Context, _| {
                let limit = secs(if is_terminated { 600 } else { 1 });
                ctx.timeout(limit, ctx.child(OTHER, "1", &0)).await?;
                Err(WorkflowError::new("too slow"))
            };
            let charge = chore("charge", Chore::Sleep(3000));
            node.workflow(FLOW.runs(async |ctx, _| undoing(&ctx, ctx.child(MIDDLE, "1", &0)).await))
                .workflow(MIDDLE.runs(middle))
                .workflow(OTHER.runs(move |ctx: Context, _| ctx.activity(ACT, &charge)))
        });
        cluster.start_flow();
        cluster.await_story(&log, "+charge");
        if is_terminated {
            cluster.on(0, async |node| node.workflow(MIDDLE, "1").terminate("").await.unwrap());
        }
        cluster.assert_undone_in_order(&log);
    }
}

#[test]
fn a_refund_waits_for_the_process_of_a_node_that_leaves_with_its_charge_blocked() {
    const BLOCKS: Activity<(), String> = Activity::new("blocks").queue("gpu").attempts(1);
    let (mut cluster, log) = charging(0, |node, log| {
        let log = log.clone();
        let blocks = async move |_, ()| {
            log.story.lock().push("+charge".into());
            spend(secs(3600));
            std::future::pending().await
        };
        node.activity(BLOCKS, blocks)
            .workflow(FLOW.runs(async |ctx, _| undoing(&ctx, ctx.activity(BLOCKS, &())).await))
    });
    cluster.shutdown(1);
    cluster.run_for(secs(2));
    assert_eq!(log.story(), "+charge", "its process has a moment to exit");
    cluster.await_story(&log, "-refund");
}

#[test]
fn no_charge_overlaps_another_or_its_refund_under_random_faults() {
    for seed in 0..4 {
        let (mut cluster, log) = site(|node, _| {
            node.workflow(FLOW.runs(async |ctx, n| {
                let limit = secs(1 + n % 7);
                let charges =
                    [ACT.schedule_to_close(limit), ACT.start_to_close(limit).attempts(2), ACT];
                let order = ctx.saga(async |saga| {
                    saga.compensate(ACT, &chore(&format!("{n}r"), Chore::Sleep(10)))?;
                    let input = chore(&format!("{n}c"), Chore::Hang(u32::MAX));
                    ctx.activity(charges[n as usize % 3].start_to_close(limit), &input).await
                });
                Ok(ctx.timeout(secs(9), order).await?.unwrap_or_default())
            }))
        });
        let mut rng = fastrand::Rng::with_seed(seed);
        cluster.world.hosts.iter_mut().for_each(|host| host.drift = (rng.f64() - 0.5) * 0.048);
        for round in 0..6 {
            cluster.on(round % 3, async move |node| {
                for n in round as u64 * 7..round as u64 * 7 + 7 {
                    node.workflow(FLOW, &n.to_string()).start(&n).await.unwrap();
                }
            });
            cluster.run_for(millis(rng.u64(..1500)));
            let node = rng.usize(..3);
            let span = millis(rng.u64(1000..7000));
            match rng.u8(..5) {
                0 => cluster.lose_datagrams(span),
                1 => cluster.cut_one_way(node, (node + 1) % 3),
                2 => cluster.restart(node),
                3 => (0..3).for_each(|node| cluster.isolate(node)),
                _ => cluster.isolate(node),
            }
            cluster.run_for(span);
            cluster.heal();
            cluster.settle();
        }
        for n in 0..42 {
            cluster.await_story(&log, &format!("-{n}r"));
        }
        for n in 0..42 {
            let story = log.story.lock().clone();
            let own = story.iter().filter(|it| it[1..it.len() - 1] == n.to_string());
            let own: String = own.map(|it| it.replace(&n.to_string(), "")).collect();
            let rest = own.trim_start_matches("+c-c").trim_start_matches("+r-r");
            assert_eq!(rest, "", "seed {seed}, workflow {n}: {own}");
        }
    }
}

#[test]
fn an_attempt_keeps_its_claim_while_its_shard_s_workflows_are_blocked() {
    let (mut cluster, log) = site(|node, _| {
        let charge = async |ctx: Context, _| {
            ctx.activity(CHARGE, &chore("charge", Chore::Sleep(8000))).await
        };
        let blocks = async |_, _| {
            spend(secs(6));
            Ok(String::new())
        };
        node.task_queue(TaskQueueSpec::new("gpu").requires("gpu").lease(secs(3)))
            .workflow(FLOW.runs(charge))
            .workflow(OTHER.runs(blocks))
    });
    cluster.pin("flow/1", 0);
    cluster.settle();
    cluster.start_flow();
    cluster.await_story(&log, "+charge");
    let id = cluster.neighbour();
    cluster.spawn(0, async move |node| node.workflow(OTHER, &id).start(&0).await.is_ok());
    cluster.run_for(secs(7));
    assert_eq!((cluster.ended().ok(), &*log.story()), (Some("charge 1".into()), "+charge -charge"));
}

#[test]
fn an_unreadable_input_shows_at_once_and_waits_for_a_release_that_reads_it() {
    const OLD: Activity<u32, String> = Activity::new("parse");
    const NEW: Activity<String, String> = Activity::new("parse").attempts(1);
    let is_upgraded = Arc::new(AtomicBool::new(false));
    let release = is_upgraded.clone();
    let (mut cluster, _) = site(move |node, _| {
        let node = node.workflow(FLOW.runs(async |ctx, _| ctx.activity(NEW, &"text".into()).await));
        match release.load(Relaxed) {
            true => node.activity(NEW, async |ctx, text| Ok(format!("{text} {}", ctx.attempt()))),
            false => node.activity(OLD, async |_, _| Ok(String::new())),
        }
    });
    cluster.start_flow();
    cluster.run_for(millis(500));
    let described = cluster.described();
    assert_eq!(described.summary.status, Status::Running, "{described:?}");
    let error = described.activities[0].error.as_ref().unwrap();
    assert!(error.starts_with("cannot read the activity's input"), "{error}");

    cluster.lose_flow_leader();
    is_upgraded.store(true, Relaxed);
    let follower = (cluster.flow_leader() + 1) % 3;
    cluster.restart(follower);
    assert_eq!(cluster.ended().unwrap(), "text 1");
}

#[test]
fn a_type_of_activity_that_is_flooded_or_slow_holds_up_no_other() {
    for (workers, span) in [(1, 200), (16, 3_600_000)] {
        let (mut cluster, log) = site(move |node, _| {
            node.task_queue(TaskQueueSpec::new("default").workers(workers, workers))
                .activity(QUICK, async |_, ()| Ok(String::new()))
                .workflow(OTHER.runs(async |ctx, _| ctx.activity(QUICK, &()).await))
                .workflow(FLOW.runs(async move |ctx, _| {
                    let step = |_| ctx.activity(ACT, &chore("a", Chore::Sleep(span)));
                    Ok(stream::iter(0..300)
                        .map(step)
                        .buffer_unordered(300)
                        .count()
                        .await
                        .to_string())
                }))
        });
        cluster.start_flow();
        cluster.run_for(secs(1));
        assert!(log.runs().len() >= workers * 3 * 3 / 4, "the flood has most of the workers");
        let id = cluster.neighbour();
        let other = cluster.spawn(0, async move |node| {
            for id in [&id, "x", "y"] {
                node.workflow(OTHER, id).run(&0).await.unwrap();
            }
        });
        cluster.run_for(secs(2));
        assert!(other.is_done(), "with {workers} workers a node");
    }
}
