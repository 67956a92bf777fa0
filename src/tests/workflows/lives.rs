//! Ids, timers, lists, retention, and changes of code.

use super::*;
use crate::workflow::{BlockCause, Filter, Warning};

const GO: Signal<()> = Signal::new("go");

#[test]
fn an_id_starts_once_until_its_retention_is_over_and_leaves_nothing_behind() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(
            FLOW.runs(async |ctx, _| {
                for _ in 0..30 {
                    ctx.activity(ACT, &chore("a", Chore::Sleep(0))).await?;
                }
                Ok(ctx.uuid())
            })
            .retention(secs(60)),
        )
    });
    let starts = [0, 1, 2]
        .map(|via| cluster.spawn(via, async |node| node.workflow(FLOW, "1").start(&0).await));
    let starts = starts.map(|start| cluster.join(start));
    assert_eq!(starts.iter().filter(|it| matches!(it, Err(Error::AlreadyStarted))).count(), 2);
    cluster.flow(async |flow| flow.signal(GO, &()).await.unwrap());
    let first = cluster.ended().unwrap();
    cluster.run_for(secs(58));
    assert!(matches!(cluster.flow(async |flow| flow.start(&0).await), Err(Error::AlreadyStarted)));

    let leader = cluster.flow_leader();
    let shard = cluster.shard_of("flow/1");
    let stored = move |cluster: &mut Cluster| {
        use crate::shard::Table::{Due, Events, Expiring, Heads, Jobs};
        let state =
            cluster.on(leader, async move |node| node.shards().replica_state(shard, secs(9)));
        let state = state.unwrap();
        [Heads, Events, Due, Expiring, Jobs]
            .map(|table| state.scan(table, &[], usize::MAX).unwrap().len())
    };
    assert!(stored(&mut cluster)[1] > 1, "it has pages, and a signal");
    // The partition's tally stays.
    cluster.wait("it is deleted", |cluster| stored(cluster) == [0, 0, 0, 0, 1]);
    assert_ne!(cluster.flow(async |flow| flow.run(&0).await.unwrap()), first);
}

#[test]
fn a_start_whose_leader_dies_is_not_refused_for_its_own_sake() {
    let (mut cluster, log) = site(|node, _| {
        node.workflow(FLOW.runs(async |ctx, _| {
            ctx.activity(ACT.queue("gpu"), &chore("a", Chore::Sleep(500))).await
        }))
        .task_queue(TaskQueueSpec::new("gpu").requires("gpu"))
    });
    cluster.pin("flow/1", 0);
    cluster.settle();
    let run = cluster.spawn(2, async |node| node.workflow(FLOW, "1").run(&0).await);
    cluster.await_story(&log, "+a");
    cluster.crash(0);
    assert_eq!((&*cluster.join(run).unwrap(), &*log.story()), ("a 1", "+a -a"));
}

#[test]
fn a_month_s_sleep_holds_no_memory_and_outlasts_a_crash_of_every_node() {
    let (mut cluster, log) = site(|node, log| {
        let log = log.clone();
        node.workflow(FLOW.runs(async move |ctx, _| {
            let _dropped = Finally(|| log.story.lock().push("dropped".into()));
            let before = ctx.now();
            let id = ctx.uuid();
            ctx.sleep(secs(30 * 86_400)).await?;
            Ok(format!(
                "{} {}",
                ctx.now().duration_since(before).unwrap().as_secs() / 86_400,
                id.len()
            ))
        }))
    });
    cluster.start_flow();
    cluster.run_for(secs(1));
    assert_eq!(log.story(), "dropped");
    (0..3).for_each(|node| cluster.crash(node));
    (0..3).for_each(|node| cluster.restart(node));
    cluster.settle();
    cluster.skip(secs(30 * 86_400 - 60));
    cluster.run_for(secs(2));
    assert_eq!((cluster.described().summary.status, &*log.story()), (Status::Running, "dropped"));
    cluster.skip(secs(30 * 86_400));
    assert_eq!(cluster.ended().unwrap(), "30 36");
}

#[test]
fn changed_code_blocks_one_workflow_which_loses_nothing_and_resumes_on_corrected_code() {
    let release = Arc::new(Mutex::new(1));
    let deployed = release.clone();
    let (mut cluster, log) = site(move |node, _| {
        let release = *deployed.lock();
        node.workflow(FLOW.runs(async move |ctx, _| {
            let is_new = release == 2 || (release >= 3 && ctx.patched("rename"));
            let first = ctx
                .activity(ACT, &chore(if is_new { "new" } else { "old" }, Chore::Sleep(0)))
                .await?;
            ctx.signal(GO).await?;
            if release == 3 {
                inject_panic();
            }
            ctx.signal(GO).await.map(|()| first)
        }))
    });
    let deploy = |cluster: &mut Cluster, number| {
        *release.lock() = number;
        for node in 0..3 {
            cluster.shutdown(node);
            cluster.restart(node);
            cluster.settle();
        }
    };
    cluster.start_flow();
    cluster.wait("it waits", |it| it.described().events == 3);
    deploy(&mut cluster, 2);
    for id in ["1", "2"] {
        cluster.on(0, async move |node| {
            node.workflow(FLOW, id).signal_with_start(GO, &(), &0).await.unwrap();
            node.workflow(FLOW, id).signal(GO, &()).await.unwrap();
        });
    }
    assert_eq!(
        cluster.on(0, async |node| node.workflow(FLOW, "2").result().await.unwrap()),
        "new 1"
    );
    let blocked = cluster.described();
    let blockage = blocked.blockage.unwrap();
    assert_eq!(
        (blocked.summary.status, blockage.cause, blockage.step),
        (Status::Blocked, BlockCause::Mismatch, 1)
    );
    assert!(blockage.recorded.unwrap().contains("old") && blockage.asked.unwrap().contains("new"));
    assert!(blockage.fix.contains("ctx.patched"));

    deploy(&mut cluster, 3);
    let blocked = cluster.described();
    assert_eq!((blocked.blockage.unwrap().cause, blocked.signals_waiting), (BlockCause::Panic, 2));
    deploy(&mut cluster, 4);
    assert_eq!((&*cluster.ended().unwrap(), &*log.story()), ("old 1", "+old -old +new -new"));
}

#[test]
fn results_that_arrive_while_it_is_blocked_are_given_in_order_when_an_operator_retries() {
    let (mut cluster, log) = site(|node, log| {
        let is_cured = log.is_cured.clone();
        node.workflow(FLOW.runs(async move |ctx, _| {
            let step = |n: u64| ctx.activity(ACT, &chore(&n.to_string(), Chore::Sleep(n * 200)));
            let mut all = stream::iter([3, 1, 2]).map(step).buffer_unordered(3);
            let mut order = Vec::new();
            while let Some(result) = all.next().await {
                if !is_cured.load(Relaxed) {
                    inject_panic();
                }
                order.push(result?);
            }
            Ok(order.join(", "))
        }))
    });
    cluster.start_flow();
    cluster.run_for(secs(2));
    let query = cluster.flow(async |flow| flow.query(Query::<(), ()>::new("any"), &()).await);
    assert!(matches!(query, Err(Error::Blocked(_))));
    log.is_cured.store(true, Relaxed);
    cluster.flow(async |flow| flow.retry().await.unwrap());
    assert_eq!(cluster.ended().unwrap(), "1 1, 2 1, 3 1");
}

#[test]
fn tokio_s_timers_and_tasks_and_an_unknown_queue_block_with_an_explanation() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(FLOW.runs(async |ctx, how| {
            match how {
                0 => sleep(secs(1)).await,
                1 => tokio::spawn(async {}).await.unwrap(),
                2 => tokio::task::spawn_local(async {}).await.unwrap(),
                3 => drop(
                    crate::workflow::select(
                        tokio::task::spawn_local(async {}),
                        ctx.activity(ACT, &chore("a", Chore::Hang(9))),
                    )
                    .await,
                ),
                _ => drop(ctx.activity(ACT.queue("typo"), &chore("a", Chore::Sleep(0))).await),
            }
            Ok(String::new())
        }))
    });
    for (how, detail) in
        (0..).zip(["tokio timer", "tokio task", "waits for something", "woken by", "no task queue"])
    {
        let blockage = cluster.on(0, async move |node| {
            let flow = node.workflow(FLOW, &how.to_string());
            flow.start(&how).await.unwrap();
            sleep(millis(1500)).await;
            flow.describe().await.unwrap().blockage.unwrap()
        });
        assert!(blockage.detail.contains(detail), "{blockage}");
    }
    let panics = cluster.panics();
    assert!(!panics.is_empty(), "tokio's timer is found by its panic");
    assert!(panics.iter().all(|it| it.contains("timers are disabled")), "{panics:?}");
}

#[test]
fn endless_history_is_warned_of_long_before_its_limit_which_the_code_can_catch() {
    let (mut cluster, _) = site(|node, _| {
        node.workflow(
            FLOW.runs(async |ctx, _| {
                let mut days = 0;
                loop {
                    match ctx.sleep(secs(86_400)).await {
                        Ok(()) => days += 1,
                        Err(error) => return Ok(format!("{days} {:?}", error.kind())),
                    }
                }
            })
            .history_limit(60),
        )
    });
    cluster.start_flow();
    let mut warned = None;
    for day in 1..=30 {
        cluster.skip(secs(day * 86_401));
        cluster.wait("the day's poll", |it| it.described().events > 2 * day);
        let is_warned = cluster.described().warnings == [Warning::LongHistory];
        warned = warned.or(is_warned.then_some(day));
    }
    assert_eq!((warned, &*cluster.ended().unwrap()), (Some(5), "30 Limit"));
}

#[test]
fn a_list_is_filtered_and_paged_and_a_full_queue_refuses_starts() {
    let (mut cluster, _) = site(|node, _| {
        node.task_queue(TaskQueueSpec::new("none").requires("none").capacity(1)).workflow(
            FLOW.runs(async |ctx, n| match n {
                1000 => ctx.activity(ACT.queue("none"), &chore("a", Chore::Sleep(0))).await,
                _ if n % 2 == 0 => Ok(String::new()),
                _ => ctx.signal(GO).await.map(|()| String::new()),
            }),
        )
    });
    cluster.on(0, async |node| {
        let start = async |n: u64| node.workflow(FLOW, &format!("{}/{n}", n % 3)).start(&n).await.unwrap();
        stream::iter(0..900).map(start).buffer_unordered(100).count().await;
        let count = async |filter: Filter, limit| {
            let mut ids = std::collections::BTreeSet::new();
            let mut after = None;
            loop {
                let page = node.workflows().list(&filter, after.as_deref(), limit).await.unwrap();
                assert!(page.workflows.len() <= limit);
                assert!(page.workflows.into_iter().all(|it| ids.insert(it.id)));
                after = page.next;
                if after.is_none() {
                    return ids.len();
                }
            }
        };
        let all = Filter::default;
        assert_eq!((count(all(), 70).await, count(all(), 1000).await), (900, 900));
        assert_eq!(count(all().status(Status::Running), 50).await, 450);
        assert_eq!(count(all().kind("flow").id_prefix("1/").status(Status::Completed), 25).await, 150);
        let epoch = std::time::SystemTime::UNIX_EPOCH;
        assert_eq!((count(all().started_before(epoch), 9).await, count(all().started_from(epoch), 900).await), (0, 900));

        let mut refusals = Vec::new();
        for n in 0..7 {
            refusals.extend(node.workflow(FLOW, &format!("job-{n}")).start(&1000).await.err());
        }
        assert!(matches!(&refusals[0], Error::Call(error) if *error.reason() == crate::actor::Reason::MailboxFull));
    });
}
